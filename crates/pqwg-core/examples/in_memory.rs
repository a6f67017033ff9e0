//! Connects two peers through a post-quantum handshake, with no socket and no root.

use std::error::Error;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use pqwg_core::{Change, Device, Now, Output, Path, PeerConfig, PrivateKey, Suite};

fn main() -> Result<(), Box<dyn Error>> {
    let now = Now::new(Duration::ZERO, SystemTime::now());
    let keys = [random()?, random()?].map(|bytes| PrivateKey::from_bytes(Suite::default(), bytes));
    let addresses: [SocketAddr; 2] = ["192.0.2.1:51820".parse()?, "192.0.2.2:51820".parse()?];
    let devices = [Device::new(random()?), Device::new(random()?)];
    let mut outputs = [Output::new(), Output::new()];

    for (us, them) in [(0, 1), (1, 0)] {
        let mut peer = PeerConfig::new(keys[them].public_key());
        peer.endpoint = Some(addresses[them]);
        peer.allowed_ips.push(format!("10.0.0.{}/32", them + 1).parse()?);
        let change = Change::new().set_private_key(keys[us].clone()).set_peer(peer);
        devices[us].apply(change, now, &mut outputs[us])?;
    }

    // An IPv4 packet from 10.0.0.1 to 10.0.0.2. It waits, and starts the handshake.
    let header = [0x45, 0, 0, 25, 0, 0, 0, 0, 64, 253, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
    let packet = [&header[..], b"hello"].concat();
    devices[0].seal([&packet[..]], now, &mut outputs[0]);

    // A real loop would also call `handle_timeout`, for retries, keepalives and rekeys.
    let mut received = Vec::new();
    for (us, them) in [(0, 1), (1, 0), (0, 1)] {
        while devices[us].run_handshake(now, &mut outputs[us]) {}
        let datagrams = outputs[us].transmits().flat_map(|transmit| transmit.datagrams());
        for mut datagram in datagrams.map(<[u8]>::to_vec).collect::<Vec<_>>() {
            println!("{} sends {} bytes", addresses[us], datagram.len());
            let arrival = (Path::new(addresses[us]), &mut datagram[..]);
            devices[them].open([arrival], now, &mut outputs[them], |_peer, packet| {
                received.push(packet.to_vec());
            });
        }
        outputs[us].clear();
    }

    assert_eq!(received, [packet]);
    println!("the packet crossed an {} tunnel", Suite::default());
    Ok(())
}

fn random() -> std::io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    std::io::Read::read_exact(&mut std::fs::File::open("/dev/urandom")?, &mut bytes)?;
    Ok(bytes)
}
