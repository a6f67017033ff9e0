//! The answers to `get=1` and `status=1`, a page of peers at a time.

use std::fmt::{self, Write};
use std::time::UNIX_EPOCH;

use pqwg_core::PresharedKey;
use zeroize::Zeroizing;

use crate::PeerStatus;
use crate::runtime::{Overview, Page};
use crate::status::json;

/// Upper bounds on the text of the interface, of a peer and of a prefix. A string that grew would
/// leave copies of keys in freed memory.
const INTERFACE_ROOM: usize = 256;
const PEER_ROOM: usize = 512;
const PREFIX_ROOM: usize = 56;

#[derive(Clone, Copy)]
pub(super) enum Listing {
    Get,
    Status,
}

impl Listing {
    pub fn head(self, overview: &Overview) -> Zeroizing<String> {
        let status = &overview.status;
        if let Listing::Status = self {
            return format!("status={}", json::head(status, overview.classical_peers)).into();
        }
        let mut text = Zeroizing::new(String::with_capacity(INTERFACE_ROOM));
        // A post-quantum seed is not an X25519 key, and `wg` would take it for one.
        if let Some(key) = &overview.classical_key {
            // X25519 ignores these bits, and WireGuard gives the key back without them.
            let mut clamped = Zeroizing::new([0; 32]);
            clamped.copy_from_slice(key.expose_bytes());
            clamped[0] &= 0xf8;
            clamped[31] = clamped[31] & 0x7f | 0x40;
            push_key(&mut text, "private_key", &clamped);
        }
        let _ = writeln!(text, "listen_port={}", status.listen_port);
        if let Some(fwmark) = status.fwmark {
            let _ = writeln!(text, "fwmark={fwmark}");
        }
        text
    }

    /// `listed` is how many peers came before.
    pub fn page(self, page: &Page, listed: usize) -> Zeroizing<String> {
        let peers = page.peers.iter().map(|(peer, _)| peer);
        if let Listing::Status = self {
            return json::peers(peers, listed).into();
        }
        let room = peers.map(|peer| PEER_ROOM + PREFIX_ROOM * peer.allowed_ips.len()).sum();
        let mut text = Zeroizing::new(String::with_capacity(room));
        for (peer, preshared_key) in &page.peers {
            let _ = push_peer(&mut text, peer, preshared_key.as_ref());
        }
        text
    }

    pub fn tail(self) -> String {
        match self {
            Listing::Get => "errno=0\n\n".to_owned(),
            Listing::Status => format!("{}\nerrno=0\n\n", json::TAIL),
        }
    }
}

fn push_peer(text: &mut String, peer: &PeerStatus, key: Option<&PresharedKey>) -> fmt::Result {
    push_key(text, "public_key", peer.fingerprint.as_bytes());
    push_key(text, "preshared_key", key.map_or(&[0; 32], PresharedKey::expose_bytes));
    text.push_str("protocol_version=1\n");
    if peer.suite.is_post_quantum() {
        writeln!(text, "suite={}", peer.suite)?;
    }
    if let Some(endpoint) = peer.endpoint {
        writeln!(text, "endpoint={endpoint}")?;
    }
    let handshake = peer.last_handshake.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let handshake = handshake.unwrap_or_default();
    writeln!(text, "last_handshake_time_sec={}", handshake.as_secs())?;
    writeln!(text, "last_handshake_time_nsec={}", handshake.subsec_nanos())?;
    writeln!(text, "tx_bytes={}\nrx_bytes={}", peer.tx_bytes, peer.rx_bytes)?;
    let keepalive = peer.persistent_keepalive.unwrap_or_default().as_secs();
    writeln!(text, "persistent_keepalive_interval={keepalive}")?;
    peer.allowed_ips.iter().try_for_each(|prefix| writeln!(text, "allowed_ip={prefix}"))
}

fn push_key(text: &mut String, name: &str, key: &[u8; 32]) {
    let mut digits = Zeroizing::new([0; 64]);
    let digits = base16ct::lower::encode_str(key, &mut *digits).expect("32 bytes make 64 digits");
    text.extend([name, "=", digits, "\n"]);
}
