//! The value of `Invitation`: the token, and then what its client is told, or else `used`.
//!
//! ```text
//! pqwg1-… address=10.8.0.2 route=10.8.0.0/24 dns=10.8.0.1 mtu=1400 kill-switch
//! ```

use pqwg_core::{ClientSettings, Invitation, Token};

use super::error::Error;
use super::text::{Text, is_blank};
use super::time;

const USED: &str = "used";
const KILL_SWITCH: &str = "kill-switch";

pub(crate) fn parse(value: &str) -> Result<Invitation, Error> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::new(format!(
            "{cause}; remove this line and its peer, and run `pqwgd peer invite` again"
        ))
    };
    let mut words = value.split(is_blank).filter(|word| !word.is_empty());
    let token: Token = words.next().unwrap_or_default().parse().map_err(|it| damaged(&it))?;
    let mut invitation = Invitation::new(token, ClientSettings::default());
    for word in words {
        read_word(word, &mut invitation)
            .ok_or_else(|| damaged(&"what follows the token is damaged"))?;
    }
    check(&invitation.settings)?;
    Ok(invitation)
}

fn read_word(word: &str, Invitation { settings, is_used, .. }: &mut Invitation) -> Option<()> {
    match word.split_once('=') {
        Some(("address", value)) => settings.addresses.push(value.parse().ok()?),
        Some(("route", value)) => settings.routes.push(value.parse().ok()?),
        Some(("dns", value)) => settings.name_servers.push(value.parse().ok()?),
        Some(("mtu", value)) => settings.mtu = Some(value.parse().ok()?),
        None if word == KILL_SWITCH => settings.kill_switch = true,
        None if word == USED => *is_used = true,
        _ => return None,
    }
    Some(())
}

pub(crate) fn check(settings: &ClientSettings) -> Result<(), Error> {
    if settings.fits() {
        return Ok(());
    }
    let limit = ClientSettings::MAX_ITEMS;
    Err(Error::new(format!(
        "an invitation has room for {limit} addresses, routes and name servers"
    )))
}

pub(crate) fn to_text(invitation: &Invitation) -> Text {
    Text::from_iter([&*invitation.token.expose_text(), &words(invitation)])
}

pub(super) fn without_token(invitation: &Invitation) -> String {
    let (suite, expires) = (invitation.token.suite(), time::to_text(invitation.token.expires()));
    format!("(hidden; {suite}, until {expires}){}", words(invitation))
}

/// Each with a space before it.
fn words(Invitation { settings, is_used, .. }: &Invitation) -> String {
    (settings.addresses.iter().map(|it| format!(" address={it}")))
        .chain(settings.routes.iter().map(|it| format!(" route={it}")))
        .chain(settings.name_servers.iter().map(|it| format!(" dns={it}")))
        .chain(settings.mtu.map(|it| format!(" mtu={it}")))
        .chain(settings.kill_switch.then(|| format!(" {KILL_SWITCH}")))
        .chain(is_used.then(|| format!(" {USED}")))
        .collect()
}
