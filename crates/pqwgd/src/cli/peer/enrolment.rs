//! What `peer add` and `peer invite` share: a peer's place on the hub, and its own file.

use std::time::{Duration, SystemTime};

use pqwg_core::{
    ClientSettings, PeerKey, Prefix, PresharedKey, PrivateKey, PublicKey, Suite, Token,
};

use super::{addresses, find, routes, unknown};
use crate::cli::args::PeerAddArgs;
use crate::cli::{Outcome, keys, output, qr, reload, wrong_usage};
use crate::config::editor::{self, FileEditor};
use crate::config::{Address, Endpoint, Escaped, Interface, Peer, Text, time, writer};

/// Short enough for the NATs in common use. It also makes a client call as soon as it starts, so
/// that the hub can reach it.
const KEEPALIVE: Duration = Duration::from_secs(25);

/// A hub that is being edited for one peer.
pub(super) struct Enrolment<'a> {
    args: &'a PeerAddArgs,
    pub editor: FileEditor,
    /// The peer that is replaced.
    pub known: Option<usize>,
    pub endpoint: Endpoint,
    pub settings: ClientSettings,
}

impl<'a> Enrolment<'a> {
    /// `None` if there is nothing to do.
    pub fn begin(args: &'a PeerAddArgs) -> Outcome<Option<Self>> {
        let file = Escaped(args.config.display());
        let mut editor = FileEditor::open(&args.config)?;
        editor.config().warnings().iter().for_each(output::warn);
        let known = find(editor.config(), &args.config, &args.name)?;
        match known {
            Some(_) if args.if_absent => {
                output::note(format_args!("{} is a peer already.", args.name));
                drop(editor);
                return reload::if_running(&args.config).map(|()| None);
            }
            Some(_) if !args.replace => {
                let advice = "choose another name, or give it new keys with --replace";
                return Err(format!(
                    "{file}: there is already a peer named {}; {advice}",
                    args.name
                )
                .into());
            }
            None if args.replace => return Err(unknown(&args.config, &args.name).into()),
            _ => {}
        }
        if args.expires.and_then(|it| it.0).is_some_and(|expires| expires <= SystemTime::now()) {
            return Err(wrong_usage("--expires is in the past; a date means its start, in UTC"));
        }
        let (endpoint, settings) =
            place(&mut editor, args, known).map_err(|it| format!("{file}: {it}"))?;
        Ok(Some(Enrolment { args, editor, known, endpoint, settings }))
    }

    /// The suite that was asked for, or the peer's so far, or else the hub's usual one.
    pub fn suite(&self) -> Suite {
        let hub = self.editor.config();
        let former = self.known.map(|index| hub.peers[index].suite());
        let is_in_use = |suite| hub.peers.iter().any(|peer| peer.suite() == suite);
        // A key that is only there for invitations says nothing.
        let suites = hub.interface.private_keys.iter().map(PrivateKey::suite).enumerate();
        let mut suites =
            suites.filter(|&(place, it)| it != Token::CARRIER || place == 0 || is_in_use(it));
        let first = suites.find(|(_, suite)| suite.is_post_quantum()).map(|(_, suite)| suite);
        let usual = first.unwrap_or_default();
        let upgrade = hub.interface.upgrade_to.filter(|&suite| usual.can_move_to(suite));
        self.args.suite.or(former).or(upgrade).unwrap_or(usual)
    }

    /// The hub's public key in `suite`. A hub that has none gets one.
    pub fn hub_key(&mut self, suite: Suite) -> Outcome<PublicKey> {
        let hub = self.editor.config();
        if let Some(key) = hub.interface.private_key(suite) {
            return Ok(keys::public_key(key, "the hub's"));
        }
        keys::refuse_key_from_hook(hub, suite).map_err(|it| self.in_file(it))?;
        let key = crate::generate_key(suite)?;
        self.editor.add_private_key(&key)?;
        Ok(keys::public_key(&key, "the hub's"))
    }

    pub fn in_file(&self, error: impl std::fmt::Display) -> String {
        format!("{}: {error}", Escaped(self.args.config.display()))
    }

    /// The peer's section, with `key` and a new preshared key.
    pub fn section(&self, key: PeerKey) -> Outcome<Peer> {
        let mut peer = match self.known {
            Some(index) => self.editor.config().peers[index].clone(),
            None => Peer {
                name: Some(self.args.name.clone()),
                allowed_ips: self.settings.addresses.iter().map(|&it| Prefix::from(it)).collect(),
                ..Peer::new(key.clone())
            },
        };
        peer.set_keys(pqwg_core::PeerKeys::new(key));
        peer.invitation = None;
        peer.preshared_key = Some(crate::generate_preshared_key()?);
        peer.expires = self.args.expires.map_or(peer.expires, |it| it.0);
        Ok(peer)
    }

    /// `text` exists nowhere else, so the hub changes only once that has been delivered.
    pub fn commit(mut self, peer: &Peer, text: &str, verb: &str) -> Outcome {
        let args = self.args;
        match self.known {
            Some(index) => self.editor.update_peer(index, peer),
            None => self.editor.add_peer(peer),
        }
        .map_err(|error| self.in_file(error))?;
        super::warn_if_refused(peer, &args.name);

        let code = args.qr.then(|| qr::draw(text)).transpose()?;
        let mut written = None;
        self.editor.commit_after(|| -> Outcome {
            let delivered = match args.output.as_deref().filter(|&path| path != "-") {
                Some(path) => {
                    editor::create(path, text).map(|it| written = Some(it)).map_err(Into::into)
                }
                None => output::print_secret(text),
            };
            let state =
                if args.replace { "the peer keeps its old keys" } else { "the peer was not added" };
            Ok(delivered.map_err(|error| format!("{error}; {state}"))?)
        })?;
        if let Some(file) = written {
            file.keep();
        }
        if let Some(code) = code {
            output::note(&*code);
        }

        let addresses: Vec<String> =
            self.settings.addresses.iter().map(ToString::to_string).collect();
        let (name, suite, addresses) = (&args.name, peer.suite(), addresses.join(" and "));
        let until =
            args.expires.and_then(|it| it.0).map(|it| format!(", until {}", time::to_text(it)));
        let until = until.unwrap_or_default();
        output::note(format_args!("{verb} {name} ({suite}) at {addresses}{until}."));
        Ok(())
    }
}

pub(super) fn reload_hub(args: &PeerAddArgs) -> Outcome {
    if args.replace { reload::to_cut_off(&args.config) } else { reload::if_running(&args.config) }
}

/// Where the client finds the hub, and how it is to set itself up.
fn place(
    editor: &mut FileEditor,
    args: &PeerAddArgs,
    known: Option<usize>,
) -> Outcome<(Endpoint, ClientSettings)> {
    let endpoint = public_endpoint(&editor.config().interface)?;
    let mut settings = ClientSettings::default();
    settings.addresses = match known {
        Some(index) => addresses::of_peer(editor.config(), &editor.config().peers[index]),
        None => addresses::allocate(editor, &args.address)?,
    };
    if settings.addresses.is_empty() {
        return Err(format!("{} has no address of its own in AllowedIPs", args.name).into());
    }
    let hub = &editor.config().interface;
    routes::warn_if_not_forwarded(hub, &settings.addresses, &args.route, &endpoint);
    settings.routes = routes::for_client(hub, &args.route, &endpoint);
    settings.name_servers = args.dns.clone();
    settings.mtu = hub.mtu;
    settings.kill_switch = args.kill_switch;
    Ok((endpoint, settings))
}

fn public_endpoint(hub: &Interface) -> Outcome<Endpoint> {
    let endpoint = hub.public_endpoint.clone().ok_or(
        "clients need to know what to dial; add `PublicEndpoint = HOST:PORT` to [Interface]",
    )?;
    if hub.listen_port.is_none() {
        let advice = format!("add `ListenPort = {}` to [Interface]", endpoint.port());
        return Err(format!("a hub needs a fixed port; {advice}").into());
    }
    if endpoint.has_tcp() && hub.listen_tcp.is_none() {
        output::warn(
            "PublicEndpoint has tcp://, but without ListenTCP this hub takes no connection",
        );
    }
    Ok(endpoint)
}

/// A client's whole configuration. `client` has its keys, unless they are in `key_file`.
pub fn client_file(
    client: Interface,
    key_file: Option<&str>,
    (hub, preshared_key, endpoint): (PublicKey, Option<PresharedKey>, Endpoint),
    settings: &ClientSettings,
) -> Text {
    let host = |&ip| Address::new(ip, Prefix::from(ip).length());
    let client = Interface {
        addresses: settings.addresses.iter().filter_map(host).collect(),
        dns_servers: settings.name_servers.clone(),
        mtu: settings.mtu,
        kill_switch: settings.kill_switch,
        ..client
    };
    let hub = Peer {
        // A `wireguard` client's file has none of our additions unless asked, so any WireGuard reads it.
        name: hub.suite().is_post_quantum().then(|| "hub".to_owned()),
        preshared_key,
        endpoint: Some(endpoint),
        allowed_ips: settings.routes.clone(),
        persistent_keepalive: Some(KEEPALIVE),
        ..Peer::new(hub)
    };
    Text::from_iter([&*writer::section(&client, key_file), "\n", &writer::section(&hub, None)])
}
