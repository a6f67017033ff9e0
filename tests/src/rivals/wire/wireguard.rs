//! Any WireGuard daemon. Removing and adding the client's peer ends its session, and then one
//! packet into the tunnel, the probe, starts a handshake.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use crate::{Capture, Host, Keys, Packet};
use base64ct::{Base64, Encoding};

use super::{Cable, Contender, Family, Handshake, LIMIT};
use crate::rivals::daemons::{Daemon, Tunnel};

const PROBE_ADDRESS: &str = "10.0.0.1:9";
const PROBE_PORT: u16 = 9;
const TRANSPORT: u8 = 4;
const EMPTY_TRANSPORT_LEN: usize = 32;

/// A tunnel, and the means to watch its handshakes.
pub struct WireGuard {
    tunnel: Tunnel,
    is_classical: bool,
    endpoint: SocketAddr,
    cable: Cable,
    client_tun: Capture,
    server_tun: Capture,
    sender: UdpSocket,
    receiver: UdpSocket,
}

impl WireGuard {
    /// Starts `daemon` on two new hosts.
    pub fn start(daemon: Daemon, family: Family) -> WireGuard {
        let tunnel = daemon.connect(family);
        let pair = &tunnel.pair;
        let free = "nothing else runs on the host";
        let receiver = pair.a.enter(|| UdpSocket::bind(PROBE_ADDRESS)).expect(free);
        receiver.set_read_timeout(Some(LIMIT)).expect("the limit is not zero");
        let sender = pair.b.enter(|| UdpSocket::bind("10.0.0.2:0")).expect(free);
        WireGuard {
            is_classical: !daemon.suite().is_post_quantum(),
            endpoint: family.endpoint(),
            cable: Cable::new(pair),
            client_tun: pair.b.capture("wg0"),
            server_tun: pair.a.capture("wg0"),
            sender,
            receiver,
            tunnel,
        }
    }
}

impl Contender for WireGuard {
    fn reset(&mut self) {
        let pair = &self.tunnel.pair;
        let endpoint = self.endpoint;
        renew_peer(&pair.b, &pair.a_keys, &format!("endpoint={endpoint}\nallowed_ip=10.0.0.1/32"));
        // Classical servers limit each peer's handshakes, boringtun-cli to ten a second.
        if self.is_classical {
            renew_peer(&pair.a, &pair.b_keys, "allowed_ip=10.0.0.2/32");
        } else {
            // So does pqwgd, to a hundred, but a renewed peer would have its key loaded anew.
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn handshake(&mut self) -> Option<Handshake> {
        let _stale = (self.cable.datagrams(), self.client_tun.packets(), self.server_tun.packets());
        self.sender.send_to(b"ping", PROBE_ADDRESS).ok()?;
        self.receiver.recv(&mut [0; 4]).ok()?;
        let entered = self.client_tun.udp(PROBE_PORT).first()?.time;
        let delivered = self.server_tun.udp(PROBE_PORT).first()?.time;

        let mut packets = self.cable.datagrams();
        let is_transport = |packet: &Packet| packet.payload.first() == Some(&TRANSPORT);
        // The server's keepalives belong to older sessions.
        packets.retain(|packet| !(packet.outgoing && is_transport(packet)));
        // The client's first packet after RespHello needs the session keys, and confirms them.
        let confirmation = packets.iter().rposition(|packet| packet.outgoing)? + 1;
        packets.truncate(confirmation + 1);
        let confirmation = packets.get_mut(confirmation)?;
        let keyed = confirmation.time;
        if self.is_classical {
            confirmation.payload.truncate(EMPTY_TRANSPORT_LEN);
        }
        Handshake::new(&packets, [entered, keyed], delivered)
    }
}

/// Removes a peer through the control socket, and adds it again with `settings`.
fn renew_peer(host: &Host, peer: &Keys, settings: &str) {
    let peer = hex::encode(Base64::decode_vec(&peer.fingerprint).expect("a fingerprint is base64"));
    host.enter(|| {
        for change in ["remove=true", settings] {
            let mut answer = String::new();
            UnixStream::connect("/var/run/wireguard/wg0.sock")
                .and_then(|mut socket| {
                    socket
                        .write_all(format!("set=1\npublic_key={peer}\n{change}\n\n").as_bytes())?;
                    BufReader::new(socket).read_line(&mut answer)
                })
                .expect("the daemon is still running");
            assert_eq!(answer, "errno=0\n", "the daemon refused {change:?}");
        }
    });
}
