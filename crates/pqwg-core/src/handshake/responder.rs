//! The responder reads InitHello and writes RespHello.

use super::inputs::link;
use super::{
    Outcome, Pair, Purpose, ResponderCoins, Role, TRUNCATED, Transcript, absorb_x25519, conclude,
    dh,
};
use crate::crypto::kem::Encapsulation;
use crate::crypto::symmetric::Hash;
use crate::crypto::{Secret, x25519};
use crate::keys::{Id, Identity};
use crate::time::Timestamp;
use crate::{DropCause, PresharedKey, wire};

/// An InitHello, read as far as the identity that it claims.
pub struct Introduced<'a> {
    pub id_i: Id,
    transcript: Transcript<&'a [u8]>,
    e_i: Option<x25519::Public>,
    epk: Option<&'a [u8]>,
}

/// An InitHello, read to its end. In a PQ suite it may still be a forgery.
pub struct Checked<'a> {
    pub timestamp: Timestamp,
    /// The mac1 key of the RespHello, and of the InitConf.
    pub mac_key: Secret,
    transcript: Transcript,
    e_i: Option<x25519::Public>,
    epk: Option<&'a [u8]>,
    link: Secret,
}

impl<'a> Introduced<'a> {
    pub fn read(
        local: &Identity,
        purpose: Purpose,
        init_hello: &'a [u8],
    ) -> Result<Introduced<'a>, DropCause> {
        let suite = local.public.suite();
        let mut transcript = Transcript::start(suite, purpose, local.public.id()).read(init_hello);

        let e_i = absorb_x25519(suite, &mut transcript)?;
        let epk = suite
            .row()
            .ephemeral
            .map(|kem| transcript.absorb(kem.public_len()).ok_or(TRUNCATED))
            .transpose()?;
        if let Some((kem, secret)) = suite.row().to_responder.zip(local.kem.as_ref()) {
            let ct1 = transcript.absorb(kem.ciphertext_len()).ok_or(TRUNCATED)?;
            transcript.mix(&*secret.decapsulate(ct1).ok_or(TRUNCATED)?);
        }
        if let (Some(s_r), Some(e_i)) = (&local.x25519, &e_i) {
            transcript.mix(&*dh(s_r, e_i)?);
        }
        let id_i = transcript.open().ok_or(DropCause::BadHandshake)?;

        Ok(Introduced { id_i, transcript, e_i, epk })
    }

    /// Takes the secrets that we share with the peer that `id_i` names, but not its public key,
    /// which may be costly to load.
    pub fn check(
        self,
        local: &Identity,
        static_dh: Option<&Secret>,
        preshared_key: Option<&PresharedKey>,
    ) -> Result<Checked<'a>, DropCause> {
        let Introduced { id_i, mut transcript, e_i, epk } = self;
        let suite = local.public.suite();
        let link = link(suite, preshared_key, &id_i, local.public.id());

        if let Some(static_dh) = static_dh {
            transcript.mix(&static_dh[..]);
        }
        let (mac_key, cause) = if suite.is_post_quantum() {
            (transcript.mix_link(&link), DropCause::WrongPresharedKey)
        } else {
            (wire::mac1_key(&id_i).into(), DropCause::BadHandshake)
        };
        let timestamp = Timestamp(transcript.open().ok_or(cause)?);

        Ok(Checked { timestamp, mac_key, transcript: transcript.end_message().0, e_i, epk, link })
    }
}

impl Checked<'_> {
    /// `H` after `seal(now)`, by which a repeated InitHello is known.
    pub fn transcript_hash(&self) -> Hash {
        self.transcript.hash
    }

    /// Returns RespHello's body. `to_initiator` is `(ct3, shk3)`, in the suites that have it.
    pub fn respond(
        self,
        pair: &Pair,
        coins: ResponderCoins,
        to_initiator: Option<Encapsulation>,
    ) -> Result<(Vec<u8>, Outcome), DropCause> {
        let row = pair.suite().row();
        let e_r = row.x25519.then(|| x25519::KeyPair::new(&coins.e_r));
        let mut transcript = self.transcript.write();

        if let Some(e_r) = &e_r {
            transcript.absorb(&e_r.public);
        }
        if let Some((kem, epk)) = row.ephemeral.zip(self.epk) {
            let Encapsulation { ciphertext: ct2, shared: shk2 } =
                &kem.encapsulate(epk, &coins.encaps).ok_or(DropCause::MalformedKey)?;
            transcript.absorb(ct2);
            transcript.mix(&shk2[..]);
        }
        if let Some(Encapsulation { ciphertext: ct3, shared: shk3 }) = &to_initiator {
            transcript.absorb_masked(ct3);
            transcript.mix(&shk3[..]);
        }
        if let (Some(e_r), Some(e_i), Some(s_i)) = (&e_r, &self.e_i, &pair.remote.x25519) {
            transcript.mix(&*dh(e_r, e_i)?);
            transcript.mix(&*dh(e_r, s_i)?);
        }
        transcript.mix_and_hash(&self.link);
        transcript.seal(&[]);

        let (transcript, body) = transcript.end_message();
        Ok((body, conclude(pair.suite(), transcript, Role::Responder)))
    }
}
