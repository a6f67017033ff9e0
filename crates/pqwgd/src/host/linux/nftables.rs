//! Tables of the `inet` family as values, and their encoding for nf_tables. The numbers are those
//! of linux/netfilter/nf_tables.h.

use std::io;

use pqwg_core::Prefix;
use rustix::io::Errno;

use super::netlink::{APPEND, CREATE, DUMP, Message, Socket, octets};

/// `NFT_TABLE_F_OWNER`, since Linux 5.12.
const OWNED: u32 = 2;

/// Every test loads one register and compares it.
const REGISTER: u32 = libc::NFT_REG_1 as u32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Chain {
    pub name: &'static str,
    /// The netfilter hook and priority, unless the chain is only jumped to.
    pub hook: Option<(i32, i32)>,
    pub rules: Vec<Vec<Term>>,
}

/// A test or an action within a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Term {
    Is(Field, Vec<u8>),
    IsNot(Field, Vec<u8>),
    DestinationIn(Prefix),
    SetMark(u32),
    SetConnectionMark(u32),
    Accept,
    Drop,
    Jump(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Family,
    Protocol,
    Mark,
    ConnectionMark,
    InputName,
    OutputName,
    OutputKind,
    /// How the routing table classes the source address.
    SourceType,
    /// The transport header, from this offset.
    Transport(u32),
}

pub(super) struct Nftables(Socket);

impl Nftables {
    pub fn new() -> io::Result<Self> {
        Socket::new(Some(rustix::net::netlink::NETFILTER)).map(Self)
    }

    /// Makes or replaces a table in one step. No other program can touch an `owned` table, and it
    /// ends with this socket.
    pub fn replace(&mut self, table: &str, owned: bool, chains: &[Chain]) -> io::Result<()> {
        let create =
            request(libc::NFT_MSG_NEWTABLE, CREATE, table).be32(2, if owned { OWNED } else { 0 });
        let mut changes = vec![create.clone(), request(libc::NFT_MSG_DELTABLE, 0, table), create];
        changes.extend(chains.iter().map(|chain| new_chain(table, chain)));
        for chain in chains {
            changes.extend(chain.rules.iter().map(|terms| new_rule(table, chain.name, terms)));
        }
        self.commit(changes)
    }

    pub fn remove(&mut self, table: &str) -> io::Result<()> {
        match self.exists(table) {
            true => self.commit(vec![request(libc::NFT_MSG_DELTABLE, 0, table)]),
            false => Ok(()),
        }
    }

    pub fn exists(&mut self, table: &str) -> bool {
        self.0.query(request(libc::NFT_MSG_GETTABLE, 0, table), |_| Some(())).is_ok()
    }

    pub fn count_rules(&mut self, table: &str) -> io::Result<usize> {
        Ok(self.0.query(request(libc::NFT_MSG_GETRULE, DUMP, table), |_| Some(()))?.len())
    }

    fn commit(&mut self, mut changes: Vec<Message>) -> io::Result<()> {
        let bracket =
            |kind| Message::new(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
        changes.insert(0, bracket(libc::NFNL_MSG_BATCH_BEGIN));
        changes.push(bracket(libc::NFNL_MSG_BATCH_END));
        match self.0.execute(&changes)?.first() {
            None => Ok(()),
            Some((_, Errno::NOENT | Errno::OPNOTSUPP)) => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "this kernel lacks a part of nftables",
            )),
            Some(&(_, error)) => Err(error.into()),
        }
    }
}

/// Tables, chains and rules all name their table in attribute 1.
fn request(kind: i32, flags: u16, table: &str) -> Message {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    Message::new(kind, flags, &[libc::NFPROTO_INET as u8, 0, 0, 0]).text(1, table)
}

fn new_chain(table: &str, chain: &Chain) -> Message {
    const NAME: u16 = 3;
    const HOOK: u16 = 4;
    const TYPE: u16 = 7;
    let message = request(libc::NFT_MSG_NEWCHAIN, CREATE, table).text(NAME, chain.name);
    let Some((hook, priority)) = chain.hook else { return message };
    message.nested(HOOK, |m| m.be32(1, hook as u32).be32(2, priority as u32)).text(TYPE, "filter")
}

fn new_rule(table: &str, chain: &str, terms: &[Term]) -> Message {
    const CHAIN: u16 = 2;
    const EXPRESSIONS: u16 = 4;
    request(libc::NFT_MSG_NEWRULE, CREATE | APPEND, table)
        .text(CHAIN, chain)
        .nested(EXPRESSIONS, |m| terms.iter().fold(Expressions(m), Expressions::term).0)
}

/// A rule's list of expressions. In each, the attribute numbers follow the order of the
/// `NFTA_<NAME>_*` constants, which the comments repeat.
struct Expressions(Message);

impl Expressions {
    fn term(self, term: &Term) -> Self {
        match term {
            Term::Is(field, value) => {
                self.load(*field, value.len()).compare(libc::NFT_CMP_EQ, value)
            }
            Term::IsNot(field, value) => {
                self.load(*field, value.len()).compare(libc::NFT_CMP_NEQ, value)
            }
            Term::DestinationIn(prefix) => self.destination_in(*prefix),
            // DREG, KEY, SREG
            Term::SetMark(mark) => (self.constant(*mark))
                .push("meta", |m| m.be32(2, libc::NFT_META_MARK as u32).be32(3, REGISTER)),
            // DREG, KEY, DIRECTION, SREG
            Term::SetConnectionMark(mark) => (self.constant(*mark))
                .push("ct", |m| m.be32(2, libc::NFT_CT_MARK as u32).be32(4, REGISTER)),
            Term::Accept => self.verdict(|m| m.be32(1, libc::NF_ACCEPT as u32)),
            Term::Drop => self.verdict(|m| m.be32(1, libc::NF_DROP as u32)),
            Term::Jump(chain) => self.verdict(|m| m.be32(1, libc::NFT_JUMP as u32).text(2, chain)),
        }
    }

    fn load(self, field: Field, length: usize) -> Self {
        const META_OIFKIND: i32 = 27;
        const FIB_RESULT_ADDRTYPE: u32 = 3;
        const FIB_F_SADDR: u32 = 1;
        // DREG, KEY
        let key = |key: i32| move |m: Message| m.be32(1, REGISTER).be32(2, key as u32);
        match field {
            Field::Family => self.push("meta", key(libc::NFT_META_NFPROTO)),
            Field::Protocol => self.push("meta", key(libc::NFT_META_L4PROTO)),
            Field::Mark => self.push("meta", key(libc::NFT_META_MARK)),
            Field::InputName => self.push("meta", key(libc::NFT_META_IIFNAME)),
            Field::OutputName => self.push("meta", key(libc::NFT_META_OIFNAME)),
            Field::OutputKind => self.push("meta", key(META_OIFKIND)),
            Field::ConnectionMark => self.push("ct", key(libc::NFT_CT_MARK)),
            // DREG, RESULT, FLAGS
            Field::SourceType => self.push("fib", |m| {
                m.be32(1, REGISTER).be32(2, FIB_RESULT_ADDRTYPE).be32(3, FIB_F_SADDR)
            }),
            Field::Transport(offset) => {
                self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, length)
            }
        }
    }

    fn destination_in(self, prefix: Prefix) -> Self {
        let (family, offset) = match prefix.address().is_ipv6() {
            false => (libc::NFPROTO_IPV4, 16),
            true => (libc::NFPROTO_IPV6, 24),
        };
        let list = self.term(&Term::Is(Field::Family, vec![family as u8]));
        if prefix.length() == 0 {
            return list;
        }
        let network = octets(prefix.address());
        let mask = (u128::MAX << (128 - prefix.length())).to_be_bytes();
        let length = network.len();
        // SREG, DREG, LEN, MASK, XOR
        let masked = |m: Message| {
            let m = m.be32(1, REGISTER).be32(2, REGISTER).be32(3, length as u32);
            m.nested(4, |m| m.bytes(1, &mask[..length]))
                .nested(5, |m| m.bytes(1, &[0; 16][..length]))
        };
        list.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length)
            .push("bitwise", masked)
            .compare(libc::NFT_CMP_EQ, &network)
    }

    /// DREG, BASE, OFFSET, LEN
    fn payload(self, base: i32, offset: u32, length: usize) -> Self {
        self.push("payload", |m| {
            m.be32(1, REGISTER).be32(2, base as u32).be32(3, offset).be32(4, length as u32)
        })
    }

    /// SREG, OP, DATA
    fn compare(self, operator: i32, value: &[u8]) -> Self {
        self.push("cmp", |m| {
            m.be32(1, REGISTER).be32(2, operator as u32).nested(3, |m| m.bytes(1, value))
        })
    }

    /// DREG, DATA
    fn constant(self, value: u32) -> Self {
        self.push("immediate", |m| m.be32(1, REGISTER).nested(2, |m| m.u32(1, value)))
    }

    /// DREG, DATA; within that VERDICT; within that CODE, CHAIN
    fn verdict(self, verdict: impl FnOnce(Message) -> Message) -> Self {
        self.push("immediate", |m| {
            m.be32(1, libc::NFT_REG_VERDICT as u32).nested(2, |m| m.nested(2, verdict))
        })
    }

    /// LIST_ELEM; within that NAME, DATA
    fn push(self, name: &str, data: impl FnOnce(Message) -> Message) -> Self {
        Self(self.0.nested(1, |m| m.text(1, name).nested(2, data)))
    }
}
