//! The table of settings: what each is called, where it stands, and how it is read and written.
//!
//! A new setting is a field in `model` and a row here. The parser, the checks, the editor,
//! `SaveConfig` and the normal form all follow the table.

use derive_more::Display;

use super::error::{Error, without_keys};
use super::parser::{self, Parser};
use super::text::Text;
use super::writer::{self, lines, list, secrets};
use super::{Escaped, Interface, Peer, Table, invitation, keys, name, time, validate, values};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Section {
    Interface,
    Peer,
}

/// The typed values of a section.
pub(crate) trait Model {
    const SECTION: Section;

    /// Refuses a value that the field's type can hold, but `setting` may not have.
    fn check(&self, setting: Setting) -> Result<(), Error>;

    /// The value of each line that `setting` has in a file.
    fn written(&self, setting: Setting) -> Vec<Text>;

    /// The same for the normal form, which holds no secret.
    fn shown(&self, setting: Setting) -> Vec<Text>;
}

/// A row starts with the setting's name as in the file, and goes on with any of these:
///
/// - `(field, parse, format)`, where the last line wins. The value is checked once it is read.
/// - `: hook(field)`, for commands.
/// - Expressions in braces: `read` for one line, and `write`, `show` and `check` for [`Model`].
macro_rules! settings {
    (|$parser:ident, $value:ident| $([$section:ident as $model:ident] $(
        $setting:ident $(($field:ident, $parse:expr, $format:expr))? $(: hook($hook:ident))? $({
            $(read: $read:expr;)? $(write: $write:expr;)? $(show: $show:expr;)? $(check: $check:expr;)?
        })?
    )*)*) => {
        #[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
        #[allow(clippy::upper_case_acronyms)]
        pub(crate) enum Setting { $($($setting,)*)* }

        impl Setting {
            pub(super) const ALL: &[Self] = &[$($(Self::$setting,)*)*];

            pub(super) fn name(self) -> &'static str {
                match self { $($(Self::$setting => stringify!($setting),)*)* }
            }

            pub(super) fn section(self) -> Section {
                match self { $($(Self::$setting)|* => Section::$section,)* }
            }

            pub(super) fn read(
                self, $value: &str, $parser: &mut Parser, $($model: &mut $section),*
            ) -> Result<(), Error> {
                self.refuse_quotes($value)?;
                match self { $($(Self::$setting => {
                    $($model.$field = $parse(&self.trim($value))?; $model.check(self)?;)?
                    $($model.$hook.extend(values::text($value)?);)?
                    $($($read;)?)?
                })*)* }
                Ok(())
            }
        }

        $(impl Model for $section {
            const SECTION: Section = Section::$section;

            fn check(&self, setting: Setting) -> Result<(), Error> {
                let $model = self;
                match setting {
                    $($(Setting::$setting => each(&$model.$hook, validate::hook),)?)*
                    $($($(Setting::$setting => $check,)?)?)*
                    _ => Ok(()),
                }
            }

            fn written(&self, setting: Setting) -> Vec<Text> {
                let $model = self;
                match setting {
                    $($(Setting::$setting => $format(&$model.$field),)?)*
                    $($($(Setting::$setting => $write,)?)?)*
                    _ => Vec::new(),
                }
            }

            fn shown(&self, setting: Setting) -> Vec<Text> {
                let $model = self;
                match setting {
                    $($(Setting::$setting => hooks(&$model.$hook),)?)*
                    $($($(Setting::$setting => $show,)?)?)*
                    _ => self.written(setting),
                }
            }
        })*
    };
}

settings! {
    |parser, value|

    [Interface as interface]
    PrivateKey {
        read: parser.set_private_key(interface, keys::private_key(value)?);
        write: secrets(interface.private_keys.iter().map(|key| key.expose_text()));
        show: lines(interface.private_keys.iter().map(writer::hidden_private_key));
        check: validate::one_key_per_suite(&interface.private_keys);
    }
    PrivateKeyFile {
        read: {
            let key = parser.read_secret_file(value, keys::private_key)?;
            parser.set_private_key(interface, key)
        };
    }
    OldPrivateKey {
        read: parser.add_old_private_key(interface, keys::private_key(value)?)?;
        write: secrets(interface.old_private_keys.iter().map(|key| key.expose_text()));
        show: lines(interface.old_private_keys.iter().map(writer::hidden_private_key));
        check: validate::old_keys(&interface.old_private_keys);
    }
    OldPrivateKeyFile {
        read: {
            let key = parser.read_secret_file(value, keys::private_key)?;
            parser.add_old_private_key(interface, key)?
        };
    }
    KeyUpdates(key_updates, values::switch, |on: &bool| lines(on.then_some("on")))
    UpgradeTo(upgrade_to, values::suite, lines) { check: validate::upgrade(interface.upgrade_to); }
    ListenPort(listen_port, values::listen_port, lines)
    ListenTCP(listen_tcp, values::listen_tcp, lines)
    FwMark(fwmark, values::fwmark, |mark: &Option<_>| lines(mark.map(|it| format!("{it:#x}"))))
    Address {
        read: interface.addresses.extend(values::items(value, str::parse::<super::Address>)?);
        write: list(&interface.addresses);
    }
    DNS {
        read: values::add_dns(value, interface)?;
        write: writer::dns(interface);
        check: each(&interface.dns_search, validate::search_domain);
    }
    MTU(mtu, values::mtu, lines) { check: validate::mtu(interface.mtu); }
    Table(table, values::table, |table| lines((table != &Table::Auto).then_some(table))) {
        check: validate::table(&interface.table);
    }
    PreUp: hook(pre_up)
    PostUp: hook(post_up)
    PreDown: hook(pre_down)
    PostDown: hook(post_down)
    SaveConfig(save_config, values::switch, |on: &bool| lines(on.then_some("true")))
    KillSwitch(kill_switch, values::switch, |on: &bool| lines(on.then_some("on")))
    KillSwitchAllow {
        read: {
            interface.kill_switch_allow.extend(values::items(value, values::destination)?);
            validate::destinations(&interface.kill_switch_allow)?
        };
        write: list(&interface.kill_switch_allow);
        check: validate::destinations(&interface.kill_switch_allow);
    }
    Gateway(gateway, values::gateway, lines)
    Include { read: parser.include(values::path(value)?); }
    Metrics(metrics, values::metrics, lines)
    PublicEndpoint {
        read: parser.set_public_endpoint(value)?;
        write: lines(&interface.public_endpoint);
        check: validate::endpoint(&interface.public_endpoint);
    }
    User(user, values::text, lines) { check: each(&interface.user, validate::user); }

    [Peer as peer]
    Name(name, values::text, |it: &Option<String>| lines(it.as_deref().map(name::as_value))) {
        show: lines(peer.name.as_ref().map(Escaped));
        check: each(&peer.name, validate::peer_name);
    }
    PublicKey {
        read: parser.set_public_key(keys::public_key(value)?.into())?;
        write: writer::inline_public_key(peer.open_invitation().is_none().then_some(&peer.key));
        show: lines(peer.open_invitation().is_none().then(|| writer::short_public_key(&peer.key)));
    }
    PublicKeyFile { read: parser.read_public_key_file(value)?; }
    OwnKey(own_key, keys::fingerprint, lines)
    NextPublicKey {
        read: parser::set_next_key(peer, keys::public_key(value)?.into())?;
        write: writer::inline_public_key(peer.next_key.as_ref());
        show: lines(peer.next_key.as_ref().map(writer::short_public_key));
        check: validate::next_key(peer);
    }
    NextPublicKeyFile { read: parser::set_next_key(peer, parser.index_public_key(value)?)?; }
    NextOwnKey(next_own_key, keys::fingerprint, lines)
    PresharedKey {
        read: peer.preshared_key = Some(keys::preshared_key(value)?);
        write: secrets(peer.preshared_key.as_ref().map(|key| key.expose_text()));
        show: lines(peer.preshared_key.as_ref().map(|_| "(hidden)"));
    }
    PresharedKeyFile {
        read: peer.preshared_key = Some(parser.read_secret_file(value, keys::preshared_key)?);
    }
    AllowedIPs {
        read: parser.pending.allowed.add(value)?;
        write: list(&peer.allowed_ips);
        check: validate::totals(1, peer.allowed_ips.len());
    }
    DisallowedIPs { read: parser.pending.disallowed.add(value)?; }
    Endpoint {
        read: peer.endpoint = Some(value.parse()?);
        write: lines(&peer.endpoint);
        check: validate::endpoint(&peer.endpoint);
    }
    PersistentKeepalive(persistent_keepalive, values::keepalive, writer::seconds)
    Expires(expires, time::parse, |it: &Option<_>| lines(it.map(time::to_text))) {
        check: time::check(peer.expires);
    }
    Disabled(disabled, values::switch, |on: &bool| lines(on.then_some("true")))
    Invitation {
        read: peer.invitation = Some(invitation::parse(value)?.into());
        write: peer.invitation.iter().map(|it| invitation::to_text(it)).collect();
        show: lines(peer.invitation.as_deref().map(invitation::without_token));
    }
}

fn each<'a>(
    texts: impl IntoIterator<Item = &'a String>,
    check: fn(&str) -> Result<(), Error>,
) -> Result<(), Error> {
    texts.into_iter().try_for_each(|text| check(text))
}

/// Hooks are shown, but only an export writes them. One such as `wg set %i private-key <(echo …)` holds a key.
fn hooks(commands: &[String]) -> Vec<Text> {
    lines(commands.iter().map(|command| Escaped(without_keys(command))))
}

impl Setting {
    pub(super) fn of(section: Section) -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(move |setting| setting.section() == section)
    }

    /// Whether the value is a command, a path or a name, in which any character may stand.
    fn takes_any_text(self) -> bool {
        use Setting::*;
        matches!(self, PreUp | PostUp | PreDown | PostDown | Include | User | Name)
            || self.name().ends_with("File")
    }

    fn refuse_quotes(self, value: &str) -> Result<(), Error> {
        if value.starts_with(['"', '\'', '“', '‘']) && !self.takes_any_text() {
            return Err(Error::new("the value is in quotes; remove the quotes"));
        }
        Ok(())
    }

    /// wg drops white space anywhere in a value.
    fn trim(self, value: &str) -> Text {
        if self.takes_any_text() { Text::from_iter([value]) } else { Text::without_blanks(value) }
    }

    /// Whether it is `other`, or gives the same in a file.
    pub(super) fn stands_for(self, other: Self) -> bool {
        self == other || self.name().strip_suffix("File") == Some(other.name())
    }
}
