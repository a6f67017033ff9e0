//! The layouts of control messages. Decoding checks every key and length.

use std::net::IpAddr;

use super::Refusal;
use super::parts::Bytes;
use crate::crypto::symmetric::Mac;
use crate::wire::Hello;
use crate::{ClientSettings, Fingerprint, Prefix, PresharedKey, PublicKey, Suite};

/// Tells which answer a response is for.
pub type Reference = [u8; 8];

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Ready,
    Offer(PublicKey),
    Answer { key: PublicKey, to: Fingerprint, init_hello: Vec<u8> },
    Response { reference: Reference, resp_hello: Vec<u8> },
    Confirmation(Mac),
    Retired(Fingerprint),
    Refusal(Suite, Refusal),
    Join,
    Welcome { hub: Fingerprint, preshared_key: Option<PresharedKey>, settings: ClientSettings },
}

const READY: u8 = 1;
const OFFER: u8 = 2;
const ANSWER: u8 = 3;
const RESPONSE: u8 = 4;
const CONFIRMATION: u8 = 5;
const RETIRED: u8 = 6;
const REFUSAL: u8 = 7;
const JOIN: u8 = 8;
const WELCOME: u8 = 9;

// The items of a welcome.
const PRESHARED_KEY: u8 = 1;
const ADDRESS: u8 = 2;
const ROUTE: u8 = 3;
const NAME_SERVER: u8 = 4;
const MTU: u8 = 5;
const KILL_SWITCH: u8 = 6;

impl Message {
    pub fn encode(&self) -> Bytes {
        let join = |fields: &[&[u8]]| Bytes::new(fields.concat());
        match self {
            Message::Ready => join(&[&[READY]]),
            Message::Offer(key) => join(&[&[OFFER, key.suite().code()], key.as_bytes()]),
            Message::Answer { key, to, init_hello } => {
                join(&[&[ANSWER, key.suite().code()], key.as_bytes(), to.as_bytes(), init_hello])
            }
            Message::Response { reference, resp_hello } => {
                join(&[&[RESPONSE], reference, resp_hello])
            }
            Message::Confirmation(tag) => join(&[&[CONFIRMATION], tag]),
            Message::Retired(key) => join(&[&[RETIRED], key.as_bytes()]),
            Message::Refusal(suite, why) => join(&[&[REFUSAL, suite.code(), *why as u8]]),
            Message::Join => join(&[&[JOIN]]),
            Message::Welcome { hub, preshared_key, settings } => {
                let secret = match preshared_key {
                    Some(key) => join(&[&[PRESHARED_KEY, 32], key.expose_bytes()]),
                    None => Bytes::default(),
                };
                join(&[&[WELCOME], hub.as_bytes(), &secret, &items(settings)])
            }
        }
    }

    /// `None` if it is malformed, or of a kind or suite that we don't know.
    pub fn decode(bytes: &[u8]) -> Option<Message> {
        let (&kind, mut rest) = bytes.split_first()?;
        let rest = &mut rest;
        let message = match kind {
            READY => Message::Ready,
            OFFER => Message::Offer(public_key(rest)?),
            ANSWER => {
                let (key, to) = (public_key(rest)?, fingerprint(rest)?);
                let init_hello = rest.split_off(..Hello::Init.layout(key.suite()).body_len)?;
                Message::Answer { key, to, init_hello: init_hello.to_vec() }
            }
            RESPONSE => {
                let reference = array(rest)?;
                Message::Response { reference, resp_hello: std::mem::take(rest).to_vec() }
            }
            CONFIRMATION => Message::Confirmation(array(rest)?),
            RETIRED => Message::Retired(fingerprint(rest)?),
            REFUSAL => {
                let [suite, why] = array(rest)?;
                let why = Refusal::ALL.get(usize::from(why)).unwrap_or(&Refusal::Other);
                Message::Refusal(Suite::from_code(suite)?, *why)
            }
            JOIN => Message::Join,
            WELCOME => welcome(rest)?,
            _ => return None,
        };
        rest.is_empty().then_some(message)
    }
}

fn array<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

fn fingerprint(rest: &mut &[u8]) -> Option<Fingerprint> {
    array(rest).map(Fingerprint::from_bytes)
}

fn public_key(rest: &mut &[u8]) -> Option<PublicKey> {
    let suite = Suite::from_code(*rest.split_off_first()?)?;
    PublicKey::from_bytes(suite, rest.split_off(..suite.public_key_len())?).ok()
}

fn items(settings: &ClientSettings) -> Vec<u8> {
    let octets = |address: IpAddr| match address {
        IpAddr::V4(v4) => v4.octets().to_vec(),
        IpAddr::V6(v6) => v6.octets().to_vec(),
    };
    let route = |route: &Prefix| [vec![route.length()], octets(route.address())].concat();
    let ClientSettings { addresses, routes, name_servers, mtu, kill_switch } = settings;
    (addresses.iter().map(|&it| (ADDRESS, octets(it))))
        .chain(routes.iter().map(|it| (ROUTE, route(it))))
        .chain(name_servers.iter().map(|&it| (NAME_SERVER, octets(it))))
        .chain(mtu.map(|mtu| (MTU, mtu.to_be_bytes().to_vec())))
        .chain(kill_switch.then(|| (KILL_SWITCH, Vec::new())))
        .flat_map(|(kind, value)| [vec![kind, value.len() as u8], value].concat())
        .collect()
}

fn welcome(rest: &mut &[u8]) -> Option<Message> {
    let address = |octets: &[u8]| {
        let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
    };
    let (hub, mut preshared_key, mut settings) =
        (fingerprint(rest)?, None, ClientSettings::default());
    while !rest.is_empty() {
        let [kind, len] = array(rest)?;
        let value = rest.split_off(..usize::from(len))?;
        match kind {
            PRESHARED_KEY => preshared_key = Some(PresharedKey::from_ref(value.try_into().ok()?)),
            ADDRESS => settings.addresses.push(address(value)?),
            ROUTE => settings.routes.push(Prefix::new(address(value.get(1..)?)?, value[0])?),
            NAME_SERVER => settings.name_servers.push(address(value)?),
            MTU => settings.mtu = Some(u16::from_be_bytes(value.try_into().ok()?)),
            KILL_SWITCH => settings.kill_switch = true,
            _ => {}
        }
    }
    settings.fits().then_some(Message::Welcome { hub, preshared_key, settings })
}
