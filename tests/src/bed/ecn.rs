//! A check of ECN that works between any two WireGuards.

use crate::{Host, Pair};

const NOT_ECT: u8 = 0;
const ECT_1: u8 = 1;
const ECT_0: u8 = 2;
const CE: u8 = 3;

impl Pair {
    /// Requires that a packet's ECN field shows on its datagram, and that what the network does to
    /// that shows on the delivered packet: both ways, and in both IP versions. The tunnel must be up.
    #[track_caller]
    pub fn assert_ecn_passes(&self) {
        let cases = [
            (NOT_ECT, CE, NOT_ECT),
            (ECT_0, CE, CE),
            (ECT_1, CE, CE),
            (ECT_0, ECT_1, ECT_1),
            (ECT_0, NOT_ECT, ECT_0),
        ];
        for (from, to, host) in [(&self.b, &self.a, 1), (&self.a, &self.b, 2)] {
            for (sent, changed_to, delivered) in cases {
                // Recent kernels don't let nftables write to an IPv6 header's first bytes.
                let rule = format!("PREROUTING -i eth0 -p udp -j TOS --set-tos {changed_to}/3");
                let edit = |verb| {
                    to.run(&format!(
                        "for it in iptables ip6tables; do $it -t mangle {verb} {rule}; done"
                    ))
                };
                edit("-A");
                for target in [format!("10.0.0.{host}"), format!("fd00::{host}")] {
                    let case = format!("{sent} changed to {changed_to}, for {target}");
                    assert_eq!(fields(from, to, &target, sent), [[sent], [delivered]], "{case}");
                }
                edit("-D");
            }
        }
    }
}

/// The ECN fields of a ping as it arrives, outside and inside the tunnel.
#[track_caller]
fn fields(from: &Host, to: &Host, target: &str, ecn: u8) -> [Vec<u8>; 2] {
    let captures = ["eth0", "wg0"].map(|link| to.capture(link));
    from.run(&format!("ping -c 1 -W 10 -s 600 -Q {ecn} {target}"));
    captures.map(|capture| {
        let packets = capture.packets().into_iter();
        packets.filter(|it| !it.outgoing && it.payload.len() >= 600).map(|it| it.ecn).collect()
    })
}
