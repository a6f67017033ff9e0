//! The initiator writes InitHello and reads RespHello.

use super::inputs::link;
use super::{Ephemeral, Outcome, Pair, Role, TRUNCATED, Transcript, absorb_x25519, conclude, dh};
use crate::crypto::kem::{Encapsulation, EphemeralSecret};
use crate::crypto::{Secret, x25519};
use crate::keys::Identity;
use crate::time::Timestamp;
use crate::{DropCause, wire};

/// An attempt whose InitHello is written.
pub struct Initiator {
    transcript: Transcript,
    e_i: Option<x25519::KeyPair>,
    esk: Option<EphemeralSecret>,
    link: Secret,
}

pub struct InitHello {
    pub body: Vec<u8>,
    /// The mac1 key of the RespHello, and of the InitConf.
    pub mac_key: Secret,
}

/// Why a RespHello failed.
pub struct Refused {
    pub cause: DropCause,
    /// In `wireguard` anyone who knows our key can send a RespHello, so a bad one must leave the
    /// attempt answerable. In a PQ suite `esk` is spent, and this is `None`.
    pub still_waiting: Option<Box<Initiator>>,
}

impl Initiator {
    /// `to_responder` is `(ct1, shk1)`, in the suites that have it.
    pub fn start(
        pair: &Pair,
        ephemeral: Ephemeral,
        to_responder: Option<Encapsulation>,
        now: Timestamp,
    ) -> Result<(Box<Initiator>, InitHello), DropCause> {
        let (id_i, id_r) = (pair.local.public.id(), &pair.remote.id);
        let Ephemeral { x25519: e_i, kem } = ephemeral;
        let (epk, esk) = kem.unzip();
        let link = link(pair.suite(), pair.preshared_key, id_i, id_r);
        let mut transcript = Transcript::start(pair.suite(), pair.purpose, id_r).write();

        if let Some(e_i) = &e_i {
            transcript.absorb(&e_i.public);
        }
        if let Some(epk) = epk {
            transcript.absorb(&epk);
        }
        if let Some(Encapsulation { ciphertext: ct1, shared: shk1 }) = &to_responder {
            transcript.absorb(ct1);
            transcript.mix(&shk1[..]);
        }
        if let Some((e_i, s_r)) = e_i.as_ref().zip(pair.remote.x25519.as_ref()) {
            transcript.mix(&*dh(e_i, s_r)?);
        }
        transcript.seal(id_i);
        if let Some(static_dh) = pair.static_dh {
            transcript.mix(&static_dh[..]);
        }
        let mac_key = if pair.suite().is_post_quantum() {
            transcript.mix_link(&link)
        } else {
            wire::mac1_key(id_i).into()
        };
        transcript.seal(&now.0);

        let (transcript, body) = transcript.end_message();
        Ok((Box::new(Initiator { transcript, e_i, esk, link }), InitHello { body, mac_key }))
    }

    /// An answer is now unlikely, and thousands of attempts may be waiting for one.
    pub fn shrink(&mut self) {
        self.esk.iter_mut().for_each(EphemeralSecret::shrink);
    }

    pub fn finish(
        mut self: Box<Self>,
        local: &Identity,
        resp_hello: &[u8],
    ) -> Result<Outcome, Refused> {
        let esk = self.esk.take();
        let reusable = esk.is_none();
        self.read_resp_hello(esk, local, resp_hello)
            .map_err(|cause| Refused { cause, still_waiting: reusable.then_some(self) })
    }

    fn read_resp_hello(
        &self,
        esk: Option<EphemeralSecret>,
        local: &Identity,
        body: &[u8],
    ) -> Result<Outcome, DropCause> {
        let suite = local.public.suite();
        let mut transcript = self.transcript.clone().read(body);

        let e_r = absorb_x25519(suite, &mut transcript)?;
        if let Some((kem, esk)) = suite.row().ephemeral.zip(esk) {
            let ct2 = transcript.absorb(kem.ciphertext_len()).ok_or(TRUNCATED)?;
            transcript.mix(&*esk.decapsulate(ct2).ok_or(TRUNCATED)?);
        }
        if let Some((kem, secret)) = suite.row().to_initiator.zip(local.kem.as_ref()) {
            let ct3 = transcript.absorb_masked(kem.ciphertext_len()).ok_or(TRUNCATED)?;
            transcript.mix(&*secret.decapsulate(&ct3).ok_or(TRUNCATED)?);
        }
        if let (Some(e_i), Some(s_i), Some(e_r)) = (&self.e_i, &local.x25519, &e_r) {
            transcript.mix(&*dh(e_i, e_r)?);
            transcript.mix(&*dh(s_i, e_r)?);
        }
        transcript.mix_and_hash(&self.link);
        // A PQ suite proved `link` in mac1. In `wireguard` this is the first use of `psk`.
        let cause = if suite.is_post_quantum() {
            DropCause::BadHandshake
        } else {
            DropCause::WrongPresharedKey
        };
        transcript.open::<0>().ok_or(cause)?;

        Ok(conclude(suite, transcript.end_message().0, Role::Initiator))
    }
}
