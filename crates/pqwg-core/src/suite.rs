//! The nine suites, as rows of one table (protocol section 1).

use std::{fmt, str::FromStr};

use crate::crypto::kem::{EphemeralKem, StaticKem};
use crate::crypto::mlkem::MlKem;
use crate::crypto::x25519;
use crate::keys::KeyError;
use crate::wire::Hello;

/// Which steps of the handshake run, and with which primitives.
///
/// A peer's public key fixes its suite. Nothing is negotiated, and nothing falls back.
///
/// ```
/// use pqwg_core::Suite;
///
/// let suite: Suite = "l3-mlkem768".parse()?;
/// assert_eq!(suite, Suite::default());
/// assert_eq!(suite.init_hello_sizes(), [1232, 1228]);
/// # Ok::<(), pqwg_core::KeyError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Suite {
    /// `wireguard`: plain WireGuard, with no post-quantum protection.
    WireGuard,
    /// `pqwg`: PQ-WireGuard, on Classic McEliece and Dagger. See [`Suite::uses_mceliece`].
    Pqwg,
    /// `pqwg-x25519`: PQ-WireGuard with X25519 as a classical backstop.
    PqwgX25519,
    /// `l1-mlkem768`: recorded traffic stays secret from a quantum computer.
    L1MlKem768,
    /// `l2-mlkem768`: so does the initiator's identity.
    L2MlKem768,
    /// `l3-mlkem768`: both sides are also authenticated against a quantum computer.
    #[default]
    L3MlKem768,
    /// `l1-mlkem1024`: level 1 with ML-KEM-1024.
    L1MlKem1024,
    /// `l2-mlkem1024`: level 2 with ML-KEM-1024.
    L2MlKem1024,
    /// `l3-mlkem1024`: level 3 with ML-KEM-1024.
    L3MlKem1024,
}

/// One row of the table. `None` and `false` skip a step.
pub(crate) struct Row {
    pub name: &'static str,
    /// The second byte of every handshake datagram. Plain WireGuard has none.
    pub number: Option<u8>,
    pub x25519: bool,
    pub ephemeral: Option<EphemeralKem>,
    pub to_responder: Option<StaticKem>,
    pub to_initiator: Option<StaticKem>,
}

pub(crate) const SUITE_COUNT: usize = 9;

#[rustfmt::skip]
const TABLE: [Row; SUITE_COUNT] = {
    const DAGGER: Option<EphemeralKem> = Some(EphemeralKem::Dagger);
    const E768: Option<EphemeralKem> = Some(EphemeralKem::MlKem(MlKem::K768));
    const E1024: Option<EphemeralKem> = Some(EphemeralKem::MlKem(MlKem::K1024));
    const MCELIECE: Option<StaticKem> = Some(StaticKem::McEliece);
    const S768: Option<StaticKem> = Some(StaticKem::MlKem(MlKem::K768));
    const S1024: Option<StaticKem> = Some(StaticKem::MlKem(MlKem::K1024));
    [
        Row { name: "wireguard",    number: None,    x25519: true,  ephemeral: None,   to_responder: None,     to_initiator: None },
        Row { name: "pqwg",         number: Some(0), x25519: false, ephemeral: DAGGER, to_responder: MCELIECE, to_initiator: MCELIECE },
        Row { name: "pqwg-x25519",  number: Some(1), x25519: true,  ephemeral: DAGGER, to_responder: MCELIECE, to_initiator: MCELIECE },
        Row { name: "l1-mlkem768",  number: Some(2), x25519: true,  ephemeral: E768,   to_responder: None,     to_initiator: None },
        Row { name: "l2-mlkem768",  number: Some(3), x25519: true,  ephemeral: E768,   to_responder: S768,     to_initiator: None },
        Row { name: "l3-mlkem768",  number: Some(4), x25519: true,  ephemeral: E768,   to_responder: S768,     to_initiator: S768 },
        Row { name: "l1-mlkem1024", number: Some(5), x25519: true,  ephemeral: E1024,  to_responder: None,     to_initiator: None },
        Row { name: "l2-mlkem1024", number: Some(6), x25519: true,  ephemeral: E1024,  to_responder: S1024,    to_initiator: None },
        Row { name: "l3-mlkem1024", number: Some(7), x25519: true,  ephemeral: E1024,  to_responder: S1024,    to_initiator: S1024 },
    ]
};

impl Row {
    /// What an X25519 public key adds to a key or a message of this suite.
    pub fn x25519_len(&self) -> usize {
        if self.x25519 { x25519::PUBLIC_LEN } else { 0 }
    }

    /// Whether it has X25519, its level, and the size of its KEMs.
    fn strength(&self) -> [u8; 3] {
        let kems =
            [self.ephemeral.is_some(), self.to_responder.is_some(), self.to_initiator.is_some()];
        let size = match self.ephemeral {
            None => 0,
            Some(EphemeralKem::Dagger) => 1,
            Some(EphemeralKem::MlKem(MlKem::K768)) => 2,
            Some(EphemeralKem::MlKem(MlKem::K1024)) => 3,
        };
        [self.x25519.into(), kems.into_iter().map(u8::from).sum(), size]
    }
}

impl Suite {
    /// Every suite, in the order of the specification.
    pub const ALL: &'static [Suite] = &[
        Suite::WireGuard,
        Suite::Pqwg,
        Suite::PqwgX25519,
        Suite::L1MlKem768,
        Suite::L2MlKem768,
        Suite::L3MlKem768,
        Suite::L1MlKem1024,
        Suite::L2MlKem1024,
        Suite::L3MlKem1024,
    ];

    pub(crate) fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    pub(crate) fn from_number(number: u8) -> Option<Suite> {
        Suite::ALL.iter().copied().find(|suite| suite.row().number == Some(number))
    }

    /// Its byte in control messages and tokens.
    pub(crate) fn code(self) -> u8 {
        self.row().number.unwrap_or(u8::MAX)
    }

    /// `None` too for a suite whose keys are too large for a control message.
    pub(crate) fn from_code(code: u8) -> Option<Suite> {
        Suite::ALL.iter().copied().find(|suite| suite.code() == code && !suite.uses_mceliece())
    }

    /// The name that keys, configuration files and the specification use.
    pub fn name(self) -> &'static str {
        self.row().name
    }

    /// True for every suite but [`Suite::WireGuard`].
    pub fn is_post_quantum(self) -> bool {
        self.row().number.is_some()
    }

    /// Whether the suite's static keys are Classic McEliece keys.
    ///
    /// Those are half a megabyte long, and the scheme lost much of its security margin in 2026.
    pub fn uses_mceliece(self) -> bool {
        self.row().to_responder == Some(StaticKem::McEliece)
    }

    /// Whether a link may move from this suite to `next`. A move never drops X25519, lowers the
    /// level, or goes to a smaller KEM. The Classic McEliece suites are level 3, and below 768.
    pub fn can_move_to(self, next: Suite) -> bool {
        self.row().strength().iter().zip(next.row().strength()).all(|(&now, next)| now <= next)
    }

    /// The length of a public key, in bytes.
    pub fn public_key_len(self) -> usize {
        let row = self.row();
        row.x25519_len() + row.to_responder.map_or(0, StaticKem::public_len)
    }

    /// The UDP payload of each datagram of an InitHello, in bytes.
    pub fn init_hello_sizes(self) -> Vec<usize> {
        Hello::Init.layout(self).datagram_lens().collect()
    }

    /// The UDP payload of each datagram of a RespHello, in bytes.
    pub fn resp_hello_sizes(self) -> Vec<usize> {
        Hello::Resp.layout(self).datagram_lens().collect()
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Suite {
    type Err = KeyError;

    /// Reads a suite's name, in any letter case.
    fn from_str(name: &str) -> Result<Suite, KeyError> {
        let named = |suite: &Suite| suite.name().eq_ignore_ascii_case(name);
        Suite::ALL.iter().copied().find(named).ok_or(KeyError::UnknownSuite)
    }
}
