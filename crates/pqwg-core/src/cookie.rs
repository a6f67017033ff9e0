//! WireGuard's cookies: proof that a sender can receive at its source address.

use std::net::{IpAddr, SocketAddr};

use chacha20poly1305::{AeadInOut, KeyInit, XChaCha20Poly1305};

use crate::crypto::Secret;
use crate::crypto::symmetric::{Mac, hash, mac};
use crate::keys::Id;
use crate::limits::COOKIE_LIFETIME;
use crate::time::Moment;
use crate::wire::{Cookie, CookieReply, Sid};

/// Seals the cookie replies that the owner of one id sends.
#[derive(Clone, Copy)]
pub struct CookieKey([u8; 32]);

impl CookieKey {
    pub fn new(id: &Id) -> CookieKey {
        CookieKey(hash(&[b"cookie--", id]))
    }

    /// `mac1` is that of datagram 0 of the message that `receiver` sent.
    pub fn seal(&self, cookie: &Cookie, receiver: Sid, nonce: [u8; 24], mac1: &Mac) -> CookieReply {
        let mut sealed = [0; 32];
        let (text, tag) = sealed.split_at_mut(cookie.len());
        text.copy_from_slice(cookie);
        let result = self.cipher().encrypt_inout_detached((&nonce).into(), mac1, text.into());
        tag.copy_from_slice(&result.expect("a cookie is far below the cipher's length limit"));
        CookieReply { receiver, nonce, sealed }
    }

    pub fn open(&self, reply: &CookieReply, mac1: &Mac) -> Option<Cookie> {
        let CookieReply { nonce, sealed, .. } = reply;
        let (mut cookie, tag): (Cookie, &[u8; 16]) = (*sealed.first_chunk()?, sealed.last_chunk()?);
        let text = (&mut cookie[..]).into();
        self.cipher().decrypt_inout_detached(nonce.into(), mac1, text, tag.into()).ok()?;
        Some(cookie)
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new((&self.0).into())
    }
}

/// Derives each source's cookie from a secret that changes every two minutes.
#[derive(Default)]
pub struct CookieIssuer {
    secret: Secret,
    expires: Moment,
}

impl CookieIssuer {
    pub fn cookie_for(
        &mut self,
        source: SocketAddr,
        now: Moment,
        fresh: impl FnOnce() -> Secret,
    ) -> Cookie {
        if now >= self.expires {
            *self = CookieIssuer { secret: fresh(), expires: now + COOKIE_LIFETIME };
        }
        let address = match source.ip() {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        let mut message = [0; 18];
        message[..16].copy_from_slice(&address.octets());
        message[16..].copy_from_slice(&source.port().to_be_bytes());
        mac(&self.secret, &message)
    }
}
