//! The cable between the demo's namespaces, made without `ip`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::{self, netdevice};

const NAME: &str = "eth0";
const VETH_INFO_PEER: u16 = 1;
const HEADER_LEN: usize = 16;

/// Makes a pair with one end in this thread's namespace and the other in `far`.
pub fn create(far: BorrowedFd<'_>) -> io::Result<()> {
    let end = |more: Vec<u8>| [link(0, 0), attribute(libc::IFLA_IFNAME, NAME), more].concat();
    let far_end = end(attribute(libc::IFLA_NET_NS_FD, far.as_raw_fd().to_ne_bytes()));
    let kind = [
        attribute(libc::IFLA_INFO_KIND, "veth"),
        attribute(libc::IFLA_INFO_DATA, attribute(VETH_INFO_PEER, far_end)),
    ];
    request(libc::RTM_NEWLINK, &end(attribute(libc::IFLA_LINKINFO, kind.concat())))
}

/// Gives this namespace's end an address in a /24, and brings it up.
pub fn raise(ip: Ipv4Addr) -> io::Result<()> {
    let index = netdevice::name_to_index(any_socket()?, NAME)?;
    let ifaddrmsg = [[libc::AF_INET as u8, 24, 0, 0], index.to_ne_bytes()].concat();
    request(libc::RTM_NEWADDR, &[ifaddrmsg, attribute(libc::IFA_LOCAL, ip.octets())].concat())?;
    request(libc::RTM_SETLINK, &link(index, libc::IFF_UP as u32))
}

/// The kernel drops packets until it has noticed the carrier, which would spoil the first timing.
pub fn wait_for_carrier() -> io::Result<()> {
    let (socket, deadline) = (any_socket()?, Instant::now() + Duration::from_secs(2));
    // SAFETY: all zeros is a valid `ifreq`.
    let mut query: libc::ifreq = unsafe { std::mem::zeroed() };
    query.ifr_name.iter_mut().zip(NAME.bytes()).for_each(|(slot, byte)| *slot = byte as _);
    while Instant::now() < deadline {
        // SAFETY: this request reads the name from the `ifreq`, and fills in its flags.
        let flags = unsafe {
            libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS as _, &mut query);
            query.ifr_ifru.ifru_flags
        };
        if i32::from(flags) & libc::IFF_RUNNING != 0 {
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn any_socket() -> io::Result<OwnedFd> {
    Ok(net::socket(net::AddressFamily::INET, net::SocketType::DGRAM, None)?)
}

/// An `ifinfomsg` that turns `flags` on.
fn link(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let length = 4 + value.as_ref().len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value.as_ref()].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn request(kind: u16, body: &[u8]) -> io::Result<()> {
    let length = (HEADER_LEN + body.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body];
    let socket = net::socket(net::AddressFamily::NETLINK, net::SocketType::RAW, None)?;
    rustix::io::write(&socket, &message.concat())?;

    // The acknowledgement is a header, then zero or a negated error number.
    let mut reply = [0; HEADER_LEN + 4];
    rustix::io::read(&socket, &mut reply)?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
