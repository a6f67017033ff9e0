//! Just enough of DNS (RFC 1035) to ask a recursive server for a name's addresses.
//!
//! A forged answer can only misdirect a handshake, which then fails.

use std::net::IpAddr;

const TYPE_A: u16 = 1;
const TYPE_AAAA: u16 = 28;
const CLASS_IN: u16 = 1;
const HEADER_LEN: usize = 12;
const IS_RESPONSE: u16 = 0x8000;
const IS_TRUNCATED: u16 = 0x0200;
const WANT_RECURSION: u16 = 0x0100;

/// The bytes to send.
#[derive(Clone)]
pub struct Query(pub Vec<u8>);

#[derive(Debug, PartialEq, Eq)]
pub struct Answer {
    pub addresses: Vec<IpAddr>,
    /// The server left out what did not fit, which may be all of them.
    pub is_truncated: bool,
}

impl Answer {
    pub fn may_have_addresses(&self) -> bool {
        self.is_truncated || !self.addresses.is_empty()
    }
}

impl Query {
    /// Returns `None` if DNS can't carry `name`.
    pub fn new(id: u16, name: &str, ipv6: bool) -> Option<Self> {
        let mut bytes = [id, WANT_RECURSION, 1, 0, 0, 0].map(u16::to_be_bytes).concat();
        for label in name.strip_suffix('.').unwrap_or(name).split('.') {
            bytes.push(u8::try_from(label.len()).ok().filter(|length| (1..64).contains(length))?);
            bytes.extend(label.as_bytes());
        }
        bytes.push(0);
        let kind = if ipv6 { TYPE_AAAA } else { TYPE_A };
        bytes.extend([kind, CLASS_IN].map(u16::to_be_bytes).concat());
        Some(Self(bytes))
    }

    /// `None` unless `response` answers this query.
    pub fn answer(&self, response: &[u8]) -> Option<Answer> {
        let (echo, mut records) = response.split_at_checked(self.0.len())?;
        let field = |at: usize| u16::from_be_bytes([echo[at], echo[at + 1]]);
        let same_question = echo[HEADER_LEN..].eq_ignore_ascii_case(&self.0[HEADER_LEN..]);
        if echo[..2] != self.0[..2] || field(2) & IS_RESPONSE == 0 || !same_question {
            return None;
        }
        // The server follows aliases for us, so every address in the answer is the name's.
        let addresses =
            (0..field(6)).map_while(|_| take_record(&mut records)).filter_map(|(kind, data)| {
                match kind {
                    TYPE_A => <[u8; 4]>::try_from(data).ok().map(IpAddr::from),
                    TYPE_AAAA => <[u8; 16]>::try_from(data).ok().map(IpAddr::from),
                    _ => None,
                }
            });
        Some(Answer { addresses: addresses.collect(), is_truncated: field(2) & IS_TRUNCATED != 0 })
    }
}

/// The next record's type and data.
fn take_record<'a>(bytes: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    // A name is labels, then the empty label or a two-byte pointer.
    while let length @ 1..0xc0 = *bytes.first()? {
        bytes.split_off(..1 + usize::from(length))?;
    }
    bytes.split_off(..if bytes[0] == 0 { 1 } else { 2 })?;
    let fixed = bytes.split_off(..10)?;
    let data = bytes.split_off(..usize::from(u16::from_be_bytes([fixed[8], fixed[9]])))?;
    Some((u16::from_be_bytes([fixed[0], fixed[1]]), data))
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;

    pub fn response(query: &Query, answers: u8, records: &[u8]) -> Vec<u8> {
        let mut bytes = [&query.0, records].concat();
        (bytes[2], bytes[7]) = (0x81, answers);
        bytes
    }

    #[test]
    fn an_alias_leads_to_the_address() {
        let query = Query::new(0x1234, "vpn.test", false).unwrap();
        assert_eq!(query.0, b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x03vpn\x04test\0\0\x01\0\x01");
        let alias = b"\xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x04\x01a\xc0\x10";
        let address = b"\x01a\xc0\x10\0\x01\0\x01\0\0\0\x3c\0\x04\xc0\0\x02\x07";
        let response = response(&query, 2, &[&alias[..], address].concat());
        let addresses = vec![[192, 0, 2, 7].into()];
        assert_eq!(query.answer(&response), Some(Answer { addresses, is_truncated: false }));

        assert_eq!(query.answer(&query.0), None);
        for (id, name) in [(0x1235, "vpn.test"), (0x1234, "vpm.test")] {
            assert_eq!(Query::new(id, name, false).unwrap().answer(&response), None);
        }
    }

    proptest! {
        #[test]
        fn any_records_are_safe_to_read(answers: u8, records: Vec<u8>) {
            let query = Query::new(1, "vpn.test", true).unwrap();
            let found = query.answer(&response(&query, answers, &records)).unwrap();
            prop_assert!(found.addresses.len() <= records.len() / 15);
        }
    }
}
