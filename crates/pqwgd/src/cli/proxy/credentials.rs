//! A user name and password, which are wiped, never shown, and compared in constant time.

use std::fmt;
use std::sync::Arc;

use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

/// As much as SOCKS5 can carry of each.
const MAX_LENGTH: usize = 255;

/// Each of the two behind its length and padded, so that a comparison does not tell the lengths.
#[derive(Clone)]
pub struct Credentials(Arc<Zeroizing<Vec<u8>>>);

impl Credentials {
    /// `None` if either is too long.
    pub fn new(user: &[u8], password: &[u8]) -> Option<Credentials> {
        let mut padded = Zeroizing::new(vec![0; 2 * (1 + MAX_LENGTH)]);
        for (room, part) in padded.chunks_mut(1 + MAX_LENGTH).zip([user, password]) {
            room[0] = u8::try_from(part.len()).ok()?;
            room[1..=part.len()].copy_from_slice(part);
        }
        Some(Credentials(Arc::new(padded)))
    }

    pub fn admit(&self, user: &[u8], password: &[u8]) -> bool {
        Credentials::new(user, password).is_some_and(|given| given.0.ct_eq(&self.0).into())
    }

    pub fn has_password(&self) -> bool {
        self.0[1 + MAX_LENGTH] > 0
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(hidden)")
    }
}

#[test]
fn only_the_same_user_and_password_are_admitted() {
    let credentials = Credentials::new(b"ann", b"secret").unwrap();
    assert!(credentials.admit(b"ann", b"secret"));
    let long = "s".repeat(256);
    for (user, password) in
        [("ann", "secre"), ("ann", "secret\0"), ("anns", "ecret"), ("", ""), ("ann", &long)]
    {
        assert!(!credentials.admit(user.as_bytes(), password.as_bytes()), "{user} {password}");
    }
}
