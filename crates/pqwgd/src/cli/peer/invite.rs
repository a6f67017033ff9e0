//! `peer invite`.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use pqwg_core::{Invitation, Suite, Token};

use super::enrolment::{Enrolment, reload_hub};
use crate::cli::args::PeerAddArgs;
use crate::cli::{Outcome, output, wrong_usage};
use crate::config::{Escaped, Text, invitation, time};

const LONGEST: Duration = Duration::from_secs(366 * 86_400);

pub fn invite(args: &PeerAddArgs, valid_for: Duration) -> Outcome {
    if args.public_key_file.is_some() {
        return Err(wrong_usage(
            "a client whose public key you have needs no token; use `peer add`",
        ));
    }
    if args.suite.is_some_and(Suite::uses_mceliece) {
        return Err(wrong_usage(
            "Classic McEliece keys are too large for an invitation; use `peer add`",
        ));
    }
    if !(Duration::from_secs(1)..=LONGEST).contains(&valid_for) {
        return Err(wrong_usage(
            "--valid-for takes a span from a second to a year, such as 24h or 7d",
        ));
    }
    let Some(mut enrolment) = Enrolment::begin(args)? else { return Ok(()) };
    invitation::check(&enrolment.settings)?;
    let file = enrolment.editor.file_of_peer(enrolment.known);
    if file.metadata()?.mode() & 0o004 != 0 {
        let cause = "anybody can read it, and could use the token; run `chmod 600` on it";
        return Err(format!("{}: {cause}", Escaped(file.display())).into());
    }
    let suite = Some(enrolment.suite()).filter(|it| !it.uses_mceliece()).unwrap_or_default();
    let mut carrier = enrolment.hub_key(suite)?;
    if suite != Token::CARRIER {
        carrier = enrolment.hub_key(Token::CARRIER)?;
    }

    // A token counts whole seconds.
    let expires = SystemTime::now() + valid_for + Duration::from_secs(1);
    let (endpoint, seed) =
        (enrolment.endpoint.to_string().replace(' ', ""), crate::random_bytes()?);
    let token = Token::new(&carrier, &endpoint, suite, expires, &seed).ok_or_else(|| {
        enrolment.in_file("a token takes 512 ASCII characters of PublicEndpoint; use its xn-- form, or shorten it")
    })?;
    let mut peer = enrolment.section(token.guest_key().into())?;
    peer.invitation = Some(Invitation::new(token.clone(), enrolment.settings.clone()).into());

    enrolment.commit(&peer, &Text::from_iter([&*token.expose_text(), "\n"]), "Invited")?;
    output::note(format_args!(
        "The token works once, until {}, while this hub runs. Pass it on in secret. On the client:\n  \
         pqwgd join /etc/wireguard/wg0.conf",
        time::to_text(token.expires())
    ));
    reload_hub(args)
}
