//! `wireguard` peers against wireguard-go.

use pqwg_tests::{Keys, Pair};

use crate::inspect::wg_peer;

#[test]
#[ignore = "needs root"]
fn either_side_initiates_over_either_family() {
    for (we_initiate, endpoint, has_preshared_key) in [
        (true, "192.0.2.1:51820", false),
        (true, "[2001:db8::1]:51820", true),
        (false, "192.0.2.1:51820", true),
        (false, "[2001:db8::1]:51820", false),
    ] {
        let pair = Pair::new("wireguard");
        let (mut a_conf, mut b_conf) = (pair.a_conf(), pair.b_conf().set("Endpoint", endpoint));
        if has_preshared_key {
            let key = Keys::generate("wireguard").private;
            (a_conf, b_conf) = (a_conf.set("PresharedKey", &key), b_conf.set("PresharedKey", &key));
        }
        let _daemons = match we_initiate {
            true => [pair.a.start_wireguard_go("wg0", a_conf), pair.b.start_pqwgd("wg0", b_conf)],
            false => [pair.a.start_pqwgd("wg0", a_conf), pair.b.start_wireguard_go("wg0", b_conf)],
        };
        pair.b.wait_for_ping("10.0.0.1");
        assert_eq!(wg_peer(&pair.b, "endpoints", &pair.a_keys).unwrap(), endpoint);

        // The least and the greatest packet, and the lengths on either side of a padding boundary.
        for (target, sizes) in [("10.0.0.2", [0, 4, 5, 1392]), ("fd00::2", [0, 16, 17, 1372])] {
            sizes
                .iter()
                .for_each(|size| pair.a.wait_for_ping(&format!("-M do -s {size} {target}")));
        }
        for (address, direction) in [("10.0.0.1", ""), ("fd00::1", "-R")] {
            let stream = pair.b.iperf3(&pair.a, address, &format!("-n 8M -i 0.1 {direction}"));
            assert!(stream.bytes > 1 << 20, "{}", stream.report["end"]);
        }
    }
}
