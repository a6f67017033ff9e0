//! `peer invite` and `join`.

use std::thread;
use std::time::Duration;

use pqwg_tests::{Host, Outcome, Pair, Process, wait_until};

use super::{first_peer, restart};

fn hub() -> (Pair, Process) {
    let pair = Pair::new("wireguard");
    pair.a.run("pqwgd init wg0.conf --address 10.0.0.1/24 --endpoint 192.0.2.1");
    let daemon = restart(&pair.a);
    (pair, daemon)
}

fn invite(pair: &Pair, options: &str) {
    let token = pair.a.run(&format!("pqwgd peer invite --config wg0.conf alice {options}"));
    assert!(token.len() <= 200 && token.lines().count() == 1, "{token}");
    pair.b.write("token", token);
}

fn join(client: &Host, arguments: &str) -> Outcome {
    client.try_run(&format!("pqwgd join {arguments} <token"))
}

#[track_caller]
fn assert_refused(outcome: Outcome, words: &str) {
    assert!(!outcome.success() && outcome.stderr.contains(words), "{outcome}");
}

#[test]
#[ignore = "needs root"]
fn a_token_works_once_needs_no_root_and_moves_no_private_key() {
    let (pair, hub) = hub();
    invite(&pair, "");
    assert_eq!(first_peer(&pair.a)["reason"], "invited");
    pair.b.run(
        "mkdir -m 777 /run/home; cp $(command -v pqwgd) /etc/pqwgd
         setpriv --reuid 65534 --regid 65534 --clear-groups /etc/pqwgd join /run/home/wg0.conf <token
         test \"$(ls -A /run/home)\" = wg0.conf; test $(stat --format %a /run/home/wg0.conf) = 600
         install -m 600 /run/home/wg0.conf wg0.conf",
    );
    assert_refused(join(&pair.b, "other.conf"), "has been used");
    let _client = restart(&pair.b);
    pair.b.wait_for_ping("10.0.0.1");
    assert_eq!(first_peer(&pair.a)["suite"], "l3-mlkem768");
    wait_until("the invitation has ended", || pair.a.read("wg0.conf").contains(" used"));
    assert_refused(join(&pair.b, "other.conf"), "has been used");
    assert!(join(&pair.b, "wg0.conf").success() && !pair.b.exists("other.conf"));

    let secret = pair.b.run("sed -n 's/^PrivateKey.*://p' wg0.conf");
    assert!(secret.len() > 40 && !pair.a.read("wg0.conf").contains(secret.trim()));
    assert!(
        !hub.log().contains("pqwg1-") && !pair.a.run("pqwgd check -c wg0.conf").contains("pqwg1-")
    );

    // As after a theft.
    invite(&pair, "--replace --suite l3-mlkem1024");
    assert!(!pair.b.can_ping("10.0.0.1"));
    pair.b.run("rm wg0.conf; pqwgd join wg0.conf <token; pqwgd reload wg0");
    pair.b.wait_for_ping("10.0.0.1");
}

#[test]
#[ignore = "needs root"]
fn a_default_route_and_name_servers_need_consent() {
    let (pair, _hub) = hub();
    for (flag, is_taken) in [("", false), ("--yes", true)] {
        pair.a.run("pqwgd peer remove --config wg0.conf alice --if-present");
        invite(&pair, "--route 0.0.0.0/0,192.168.7.0/24 --dns 10.0.0.1 --kill-switch");
        let joined = join(&pair.b, &format!("wg0.conf {flag}"));
        assert!(joined.success() && joined.stderr.contains("DNS = 10.0.0.1"), "{joined}");
        let file = pair.b.run("cat wg0.conf; rm wg0.conf");
        assert!(file.contains("192.168.7.0/24"));
        assert_eq!(
            ["0.0.0.0/0", "DNS", "KillSwitch"].map(|it| file.contains(it)),
            [is_taken; 3],
            "{file}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn what_is_pasted_around_a_token_answers_no_question() {
    let (pair, hub) = hub();
    invite(&pair, "--dns 10.0.0.1");
    // The hub stands still, so that the last piece comes after the token and before the question.
    pair.b.write("hub.pid", hub.network_id().to_string());
    pair.b.run(
        r#"shown() { until grep -q "$1" screen; do sleep 0.05; done; }
           touch screen
           kill -STOP "$(cat hub.pid)"
           {
               shown Paste; printf '\n%s' "$(cat token)"
               shown 'not a whole'; printf '\n\nRegards,\n'
               sleep 1; echo 'Your hub'; shown 'Your hub'; kill -CONT "$(cat hub.pid)"
               shown agree; echo y
           } | script --quiet --return --flush --command 'pqwgd join wg0.conf' screen"#,
    );
    assert!(pair.b.read("wg0.conf").contains("DNS = 10.0.0.1"));
}

#[test]
#[ignore = "needs root"]
fn it_survives_lost_replies_and_a_kill_on_either_side() {
    let (pair, hub) = hub();
    invite(&pair, "");
    // Of all that the hub sends, only the welcome is of this length.
    pair.b.run(
        "nft 'add table inet loss; add chain inet loss in { type filter hook input priority 0; }
              add rule inet loss in udp length 104-200 drop'",
    );
    let joining = pair.b.spawn("pqwgd join wg0.conf <token");
    hub.wait_for_log("has taken up its invitation");
    joining.kill();
    assert!(!pair.b.exists("wg0.conf"));
    hub.kill();
    pair.b.run("nft flush ruleset");

    let joining = pair.b.spawn("pqwgd join wg0.conf <token");
    thread::sleep(Duration::from_millis(300));
    let _hub = restart(&pair.a);
    assert!(joining.finish().success());
    let _client = restart(&pair.b);
    pair.b.wait_for_ping("10.0.0.1");
}

#[test]
#[ignore = "needs root"]
fn an_open_invitation_outlasts_a_rotation_and_then_expires() {
    let (pair, _hub) = hub();
    invite(&pair, "");
    pair.a.run("pqwgd key rotate wg0; pqwgd key rotate wg0 --suite l1-mlkem768");
    let report = pair.a.run("pqwgd key retire wg0");
    assert!(report.contains("Removed the l3") && report.contains("Kept the l1"), "{report}");
    assert!(join(&pair.b, "wg0.conf").success());

    invite(&pair, "--replace --valid-for 1s");
    wait_until("it has expired", || first_peer(&pair.a)["reason"] == "invitation_expired");
    assert_refused(join(&pair.b, "late.conf"), "expired");
}
