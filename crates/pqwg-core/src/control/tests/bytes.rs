//! Messages and their parts, whole and damaged.

use proptest::prelude::*;

use crate::control::message::Message;
use crate::control::parts::{Assembly, Part, split};
use crate::control::probe::Probe;
use crate::tests::network::key;
use crate::{ClientSettings, PresharedKey, Refusal, Suite};

fn samples() -> Vec<Message> {
    let (public, suite) = (key(Suite::L3MlKem1024, 0).public_key(), Suite::L3MlKem1024);
    let init_hello = vec![7; crate::wire::Hello::Init.layout(suite).body_len];
    let settings = ClientSettings {
        addresses: vec!["10.0.0.2".parse().unwrap()],
        routes: vec!["2001:db8::/32".parse().unwrap(); ClientSettings::MAX_ITEMS - 2],
        name_servers: vec!["fd00::1".parse().unwrap()],
        mtu: Some(1280),
        kill_switch: true,
    };
    let (name, preshared_key) = (public.fingerprint(), Some(PresharedKey::from_bytes([9; 32])));
    vec![
        Message::Ready,
        Message::Offer(public.clone()),
        Message::Answer { key: public, to: name, init_hello },
        Message::Response { reference: [1; 8], resp_hello: vec![2; 3184] },
        Message::Confirmation([3; 16]),
        Message::Retired(name),
        Message::Refusal(Suite::WireGuard, Refusal::KeyInUse),
        Message::Join,
        Message::Welcome { hub: name, preshared_key, settings },
    ]
}

#[test]
fn every_message_fits_the_narrowest_path_and_survives_padding_and_reordering() {
    for message in samples() {
        let (mut assembly, mut joined) = (Assembly::default(), None);
        for mut part in split(&message.encode()).collect::<Vec<_>>().into_iter().rev() {
            assert!(!matches!(part[0] >> 4, 4 | 6) && joined.is_none());
            let padded = part.len().next_multiple_of(16);
            part.resize(padded, 0);
            assert!(40 + 8 + 32 + part.len() <= 1280);
            joined = assembly.add(&Part::parse(&part).unwrap());
        }
        assert_eq!(Message::decode(&joined.unwrap()), Some(message));
    }
}

#[test]
fn suites_without_room_in_a_message_and_unknown_kinds_are_not_read() {
    let mceliece = [&[2, 0][..], &vec![0; Suite::Pqwg.public_key_len()]].concat();
    for bytes in [&[][..], &[0], &[200, 1, 2], &[1, 0], &mceliece] {
        assert_eq!(Message::decode(bytes), None);
    }
    let unknown_reason = Message::Refusal(Suite::L3MlKem768, Refusal::Other);
    assert_eq!(Message::decode(&[7, 4, 99]), Some(unknown_reason));
}

proptest! {
    #[test]
    fn a_damaged_message_is_refused_or_reads_as_one_that_we_could_send(
        which in any::<prop::sample::Index>(),
        damage in prop::collection::vec((0..80usize, any::<u8>()), 1..4),
        cut in 0..4usize,
    ) {
        let mut bytes = which.get(&samples()).encode();
        for (at, byte) in damage {
            let at = at % bytes.len();
            bytes[at] = byte;
        }
        if let Some(message) = Message::decode(&bytes[..bytes.len().saturating_sub(cut)]) {
            prop_assert_eq!(Message::decode(&message.encode()), Some(message));
        }
    }

    #[test]
    fn any_parts_in_any_order_join_into_a_message_of_the_length_that_they_name(
        headers in prop::collection::vec((0..10u8, prop::sample::select(&[0, 1, 1192, 1193, 2500, 9536, 9537][..]), 0..2u8), 1..20),
    ) {
        let mut assembly = Assembly::default();
        for (index, len, id) in headers {
            let packet = [&[1, index][..], &u16::to_be_bytes(len), &[id; 4], &[5; 1192]].concat();
            if let Some(message) = Part::parse(&packet).and_then(|part| assembly.add(&part)) {
                prop_assert_eq!(&*message, &vec![5; len.into()]);
            }
        }
    }
}

#[test]
fn probes_have_the_bytes_of_the_specification() {
    let request = (Probe::Request { serial: 7 }, "01000005b4de8b250a00000007");
    let answer = (Probe::Echo { serial: 7, length: 1452 }, "010000074cd609f80b0000000705ac");
    for (probe, bytes) in [request, answer] {
        assert_eq!(hex::encode(probe.encode()), bytes);
        assert_eq!(Probe::decode(&[probe.encode(), vec![0; 1400]].concat()), Some(probe));
    }
}
