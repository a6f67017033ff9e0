//! The inner handshake, by which both sides show that they hold the keys of a new pair.

use zeroize::Zeroizing;

use super::NewPair;
use crate::crypto::Secret;
use crate::crypto::symmetric::{Mac, kdf1, mac};
use crate::handshake::{
    Ephemeral, Initiator, Introduced, Pair, Purpose, Remote, ResponderCoins, dh,
};
use crate::peer_keys::PairName;
use crate::time::Timestamp;
use crate::{PresharedKey, PrivateKey};

/// The model check puts ideal cryptography in place of [`Handshakes`].
pub trait Prover {
    type Initiator;

    /// Returns the body of an InitHello.
    fn start(&mut self, pair: &NewPair) -> Option<(Self::Initiator, Vec<u8>)>;

    /// Returns the body of a RespHello, and the confirmation to expect.
    fn respond(&mut self, pair: &NewPair, init_hello: &[u8]) -> Option<(Vec<u8>, Mac)>;

    /// Returns the confirmation to send.
    fn finish(
        &mut self,
        pair: &NewPair,
        initiator: Self::Initiator,
        resp_hello: &[u8],
    ) -> Option<Mac>;
}

pub struct Handshakes<'a> {
    private_keys: Vec<PrivateKey>,
    /// Ties the proof to the link that carries it, so that no peer can relay another's.
    binding: PresharedKey,
    random: &'a mut dyn FnMut() -> Secret,
}

impl<'a> Handshakes<'a> {
    pub fn new(
        private_keys: Vec<PrivateKey>,
        (current, preshared_key): (PairName, Option<&PresharedKey>),
        random: &'a mut dyn FnMut() -> Secret,
    ) -> Handshakes<'a> {
        let psk = preshared_key.map_or(&[0; 32], PresharedKey::expose_bytes);
        let (lesser, greater) = (current.own.min(current.theirs), current.own.max(current.theirs));
        let binding = kdf1(psk, &[b"pqwg v1 proof", lesser.as_bytes(), greater.as_bytes()]);
        Handshakes { private_keys, binding: PresharedKey::from_bytes(*binding), random }
    }

    fn private_key(&self, pair: &NewPair) -> Option<&PrivateKey> {
        let is_named = |key: &&PrivateKey| key.public_key().fingerprint() == pair.own;
        self.private_keys.iter().find(is_named).filter(|key| key.suite() == pair.theirs.suite())
    }

    fn with_keys<T>(&self, pair: &NewPair, step: impl FnOnce(&Pair) -> Option<T>) -> Option<T> {
        let (local, remote) = (self.private_key(pair)?.identity(), Remote::new(&pair.theirs)?);
        let static_dh = dh(local.x25519.as_ref()?, remote.x25519.as_ref()?).ok()?;
        step(&Pair {
            purpose: Purpose::Proof,
            local,
            remote: &remote,
            static_dh: Some(&static_dh),
            preshared_key: Some(&self.binding),
        })
    }
}

impl Prover for Handshakes<'_> {
    type Initiator = Box<Initiator>;

    fn start(&mut self, pair: &NewPair) -> Option<(Box<Initiator>, Vec<u8>)> {
        let [e_i, d, z, r_i] = [(); 4].map(|()| (self.random)());
        let mut keygen = Zeroizing::new([0; 64]);
        keygen[..32].copy_from_slice(&*d);
        keygen[32..].copy_from_slice(&*z);
        self.with_keys(pair, |keys| {
            let ephemeral = Ephemeral::new(keys.suite(), &e_i, &keygen);
            let to_responder = keys.remote.encapsulate(keys.local, &r_i);
            let (initiator, hello) =
                Initiator::start(keys, ephemeral, to_responder, Timestamp::default()).ok()?;
            Some((initiator, hello.body))
        })
    }

    fn respond(&mut self, pair: &NewPair, init_hello: &[u8]) -> Option<(Vec<u8>, Mac)> {
        let [e_r, encaps, r_r] = [(); 3].map(|()| (self.random)());
        self.with_keys(pair, |keys| {
            let introduced = Introduced::read(keys.local, Purpose::Proof, init_hello).ok();
            let checked = introduced
                .filter(|it| it.id_i == keys.remote.id)?
                .check(keys.local, keys.static_dh, keys.preshared_key)
                .ok()?;
            let to_initiator = keys
                .suite()
                .row()
                .to_initiator
                .and_then(|_| keys.remote.encapsulate(keys.local, &r_r));
            let (body, outcome) =
                checked.respond(keys, ResponderCoins { e_r, encaps }, to_initiator).ok()?;
            Some((body, confirmation(&outcome.receive_key)))
        })
    }

    fn finish(
        &mut self,
        pair: &NewPair,
        initiator: Box<Initiator>,
        resp_hello: &[u8],
    ) -> Option<Mac> {
        let outcome = initiator.finish(self.private_key(pair)?.identity(), resp_hello).ok()?;
        Some(confirmation(&outcome.send_key))
    }
}

/// It stands for InitConf, which `wireguard` lacks. The transport keys have no other use.
fn confirmation(initiator_sends: &Secret) -> Mac {
    mac(initiator_sends, b"pqwg v1 confirmation")
}
