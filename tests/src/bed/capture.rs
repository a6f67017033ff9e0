//! Packet capture, by a packet socket. The kernel queues each packet before it passes it on, so
//! whatever has been sent or received is already there to read.

use std::ffi::CString;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, SystemTime};

use crate::Host;

/// The socket's buffer, which bounds what a capture holds between reads.
const BUFFER: libc::c_int = 64 << 20;

/// Asks when the kernel saw the packet that was last read. The libc crate lacks it.
const SIOCGSTAMPNS: libc::Ioctl = 0x8907;

/// A capture of the IP packets on one link, in both directions.
pub struct Capture {
    socket: OwnedFd,
}

/// One captured IP packet. A batch that the link has yet to segment shows as one large packet.
#[derive(Clone, Debug)]
pub struct Packet {
    /// When the kernel saw it.
    pub time: SystemTime,
    /// Whether the capturing host sent it.
    pub outgoing: bool,
    /// Its source, with port 0 unless it is UDP or TCP.
    pub source: SocketAddr,
    /// Its destination, likewise.
    pub destination: SocketAddr,
    /// The protocol number, or for IPv6 the first next header.
    pub protocol: u8,
    /// Its ECN field.
    pub ecn: u8,
    /// What follows the UDP header, or for other protocols the IP header.
    pub payload: Vec<u8>,
}

impl Host {
    /// Starts to capture on `link`.
    #[track_caller]
    pub fn capture(&self, link: &str) -> Capture {
        match self.enter(|| open(link)) {
            Ok(socket) => Capture { socket },
            Err(error) => panic!("[{}] cannot capture on {link}: {error}", self.name()),
        }
    }
}

impl Capture {
    /// The packets since the last call, in order.
    pub fn packets(&self) -> Vec<Packet> {
        let mut packets = Vec::new();
        let mut buffer = vec![0u8; 1 << 17];
        loop {
            let mut from = link_address(0);
            let mut from_length = size_of_val(&from) as libc::socklen_t;
            // SAFETY: each pointer comes with the length of what it points to.
            let length = unsafe {
                libc::recvfrom(
                    self.socket.as_raw_fd(),
                    buffer.as_mut_ptr().cast(),
                    buffer.len(),
                    libc::MSG_DONTWAIT,
                    (&raw mut from).cast(),
                    &mut from_length,
                )
            };
            let Ok(length) = usize::try_from(length) else { return packets };
            if matches!(u16::from_be(from.sll_protocol).into(), libc::ETH_P_IP | libc::ETH_P_IPV6) {
                let outgoing = from.sll_pkttype == libc::PACKET_OUTGOING;
                let time = last_timestamp(&self.socket).expect("a packet has just been read");
                packets.extend(Packet::parse(&buffer[..length], outgoing, time));
            }
        }
    }

    /// The UDP packets to or from `port` since the last read. Drops the others.
    pub fn udp(&self, port: u16) -> Vec<Packet> {
        let mut packets = self.packets();
        packets.retain(|packet| packet.is_udp(port));
        packets
    }
}

impl Packet {
    /// Whether this is UDP to or from `port`.
    pub fn is_udp(&self, port: u16) -> bool {
        i32::from(self.protocol) == libc::IPPROTO_UDP
            && (self.source.port() == port || self.destination.port() == port)
    }

    fn parse(bytes: &[u8], outgoing: bool, time: SystemTime) -> Option<Self> {
        fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
            bytes.get(at..)?.first_chunk().copied()
        }
        let first = *bytes.first()?;
        let (source, destination, protocol, body) = if first >> 4 == 4 {
            let address = |at| field::<4>(bytes, at).map(IpAddr::from);
            (address(12)?, address(16)?, bytes[9], bytes.get(usize::from(first & 15) * 4..)?)
        } else {
            let address = |at| field::<16>(bytes, at).map(IpAddr::from);
            (address(8)?, address(24)?, bytes[6], &bytes[40..])
        };
        let port = |at| field(body, at).map_or(0, u16::from_be_bytes);
        let (ports, payload) = match protocol.into() {
            libc::IPPROTO_UDP => ((port(0), port(2)), body.get(8..).unwrap_or(&[])),
            libc::IPPROTO_TCP => ((port(0), port(2)), body),
            _ => ((0, 0), body),
        };
        Some(Self {
            time,
            outgoing,
            source: (source, ports.0).into(),
            destination: (destination, ports.1).into(),
            protocol,
            ecn: if first >> 4 == 4 { bytes[1] & 3 } else { bytes[1] >> 4 & 3 },
            payload: payload.to_vec(),
        })
    }
}

fn last_timestamp(socket: &OwnedFd) -> Option<SystemTime> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: this request writes one timespec.
    let known = unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGSTAMPNS, &raw mut time) } == 0;
    known.then(|| SystemTime::UNIX_EPOCH + Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

fn link_address(index: u32) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}

fn open(link: &str) -> io::Result<OwnedFd> {
    let check = |failed: bool| if failed { Err(io::Error::last_os_error()) } else { Ok(()) };
    let (name, buffer) = (CString::new(link)?, BUFFER);
    // SAFETY: `name` is a C string, each other pointer comes with the length of what it points
    // to, and the descriptor is new and has no other owner.
    unsafe {
        let index = libc::if_nametoindex(name.as_ptr());
        check(index == 0)?;
        let fd = libc::socket(libc::AF_PACKET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0);
        check(fd < 0)?;
        let socket = OwnedFd::from_raw_fd(fd);
        // The first request turns timestamps on.
        last_timestamp(&socket);
        let size = (&raw const buffer).cast();
        check(libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, size, 4) != 0)?;
        let address = link_address(index);
        check(libc::bind(fd, (&raw const address).cast(), size_of_val(&address) as u32) != 0)?;
        Ok(socket)
    }
}
