//! A peer with a session that says what it likes, for the fuzz target and its seeded twin; and the
//! short cuts of the datagram targets.

use std::time::{Duration, SystemTime};

use crate::control::parts;
use crate::{Change, Device, KeyUpdate, Now, Output, PeerConfig, PrivateKey, Suite};

struct Link {
    devices: [Device; 2],
    /// Each side's keys, the oldest first.
    keys: [Vec<PrivateKey>; 2],
    time: Duration,
}

/// Runs a script in which either side of a link sends any control message or part, rotates its key,
/// or waits. Panics if a side takes a key that its peer does not hold, or a weaker one.
pub fn run_control_script(mut script: &[u8]) {
    let mut link = Link::new();
    while let Some(&[action, len]) = script.split_off(..2) {
        let (side, len) = (usize::from(action & 1), usize::from(len).min(script.len()));
        let mut bytes = script.split_off(..len).unwrap_or_default().to_vec();
        match action >> 1 & 7 {
            0 => link.say(side, vec![bytes]),
            1 => link.rotate(side, Suite::ALL[[0, 3, 4, 6][len % 4]]),
            2 => link.wait(Duration::from_millis(100) * len as u32),
            // Long messages are mostly zeros, which is a well-formed ML-KEM key.
            long => {
                let extra = [0, 0, 1184, 1292, 2476 + 1184][usize::from(long - 3)];
                bytes.resize(len + extra, 0);
                link.say(side, parts::split(&bytes).map(|part| part.to_vec()).collect());
            }
        }
    }
}

/// The mac1 key of the RespHello or InitConf of the handshake that `device` calls `sid`.
#[cfg(fuzzing)]
pub fn mac_key(device: &Device, sid: [u8; 4]) -> Option<[u8; 32]> {
    use crate::session_index::Slot;
    let slot = device.session_index.read().get(sid)?;
    match slot {
        Slot::Attempt(peer) => Some(**peer.state.lock().retries.attempt(sid)?.mac_key),
        Slot::Answered(answered) => Some(*answered.mac_key),
        Slot::Session(..) => None,
    }
}

/// As if a flood had just ended.
#[cfg(fuzzing)]
pub fn put_under_load(device: &Device, now: Now) {
    device.admission.lock().note_load(now.monotonic);
}

impl Link {
    fn new() -> Link {
        let keys = [1, 2].map(|byte| vec![PrivateKey::from_bytes(Suite::WireGuard, [byte; 32])]);
        let mut link =
            Link { devices: [[1; 32], [2; 32]].map(Device::new), keys, time: Duration::ZERO };
        for side in 0..2 {
            let mut peer = PeerConfig::new(link.keys[1 - side][0].public_key());
            peer.endpoint = Some(([192, 0, 2, 1], 1).into());
            peer.has_fixed_endpoint = side == 1;
            peer.persistent_keepalive = Some(Duration::from_secs(25));
            let change = Change::new().set_private_key(link.keys[side][0].clone());
            link.apply(side, change.set_key_updates(true).set_peer(peer));
        }
        link
    }

    fn say(&mut self, side: usize, packets: Vec<Vec<u8>>) {
        self.act(side, |device, now, out| {
            let peer = device.tables.read().peers.values().next().cloned();
            device
                .lock(&peer.expect("each side has its peer"), now, out)
                .send_plain(packets.iter());
        });
    }

    fn rotate(&mut self, side: usize, suite: Suite) {
        let old = self.keys[side].clone();
        if old.iter().filter(|key| key.suite() == suite).count() < PrivateKey::MAX_PER_SUITE {
            let key = PrivateKey::from_bytes(suite, [(64 * side + 8 + old.len()) as u8; 32]);
            self.keys[side].push(key.clone());
            let change = Change::new().set_old_private_keys(old).set_private_key(key);
            self.apply(side, change.set_upgrade(Some(suite)));
        }
    }

    fn wait(&mut self, time: Duration) {
        self.time += time;
        (0..2).for_each(|side| {
            self.act(side, |device, now, out| _ = device.handle_timeout(now, out))
        });
    }

    fn apply(&mut self, side: usize, change: Change) {
        self.act(side, |device, now, out| device.apply(change, now, out).expect("it is valid"));
    }

    fn act(&mut self, side: usize, call: impl FnOnce(&Device, Now, &mut Output)) {
        let (now, mut out) =
            (Now::new(self.time, SystemTime::UNIX_EPOCH + self.time), Output::new());
        call(&self.devices[side], now, &mut out);
        self.settle(side, now, out);
    }

    /// Does all that follows from a call, on both sides.
    fn settle(&mut self, side: usize, now: Now, mut out: Output) {
        let device = &self.devices[side];
        while device.run_handshake(now, &mut out) {}
        let updates = device.key_updates(now, &mut out);

        for update in updates {
            match update {
                KeyUpdate::Confirmed { peer, keys } | KeyUpdate::Proposed { peer, keys } => {
                    let before = self.devices[side].peers(now).remove(0).config.key.suite();
                    for key in keys.next_key.iter().chain([&keys.key]) {
                        let is_held = self.keys[1 - side]
                            .iter()
                            .any(|held| Some(held.public_key()) == key.load());
                        assert!(is_held && before.can_move_to(key.suite()));
                    }
                    self.apply(side, Change::new().set_peer_keys(peer, keys));
                }
                KeyUpdate::KeyWanted { suite, .. } => self.rotate(side, suite),
            }
        }
        for transmit in out.transmits() {
            for mut datagram in transmit.datagrams().map(<[u8]>::to_vec) {
                self.act(1 - side, |device, now, out| {
                    device.open([(transmit.path, &mut datagram[..])], now, out, |_, _| {});
                });
            }
        }
    }
}

#[test]
fn a_message_of_no_parts_sends_nothing() {
    let mut link = Link::new();
    let sent = |link: &Link| {
        link.devices[1].peers(Now::new(link.time, SystemTime::UNIX_EPOCH))[0].tx_bytes
    };
    let before = sent(&link);
    link.say(1, Vec::new());
    assert!(before > 0 && sent(&link) == before);
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig::with_cases(64))]

    #[test]
    fn no_script_makes_a_side_take_a_key_that_its_peer_lacks(
        steps in proptest::collection::vec((0..16u8, 0..10u8, 0..8u8, proptest::sample::select(&[1, 3, 17, 33, 34, 66, 174][..])), 1..12),
    ) {
        let step = |(action, kind, suite, len): (u8, u8, u8, u8)| {
            let mut bytes = vec![action, len, kind, suite.wrapping_sub(1)];
            bytes.resize(2 + usize::from(len), 9);
            bytes
        };
        run_control_script(&steps.into_iter().flat_map(step).collect::<Vec<u8>>());
    }
}
