//! What files mean.

use pqwgd::config::{Endpoint, Table};

use super::*;

#[test]
fn a_file_in_normal_form_reads_back_but_for_its_secrets() {
    let config = parse(EVERYTHING);
    let fingerprint = private(Suite::default(), 5).public_key().fingerprint();
    let expected = EVERYTHING
        .replace("<private>", "(hidden)")
        .replace("<pq-private>", "l3-mlkem768:(hidden)")
        .replace("<psk>", "(hidden)")
        .replace("<pq-public>", &format!("l3-mlkem768:(fingerprint {fingerprint})"));
    assert_eq!(config.to_string(), fill(&expected));
    assert_eq!(
        config.interface.private_keys,
        [private(Suite::WireGuard, 1), private(Suite::default(), 4)]
    );
    assert_eq!(config.interface.dns_search, ["corp.example"]);
    assert_eq!(warnings(&config), [""; 0]);
    assert_no_secret(&format!("{config} {config:?}"));
}

#[test]
fn the_last_scalar_wins_and_lists_accumulate_across_reopened_sections() {
    let config = parse(
        "[Interface]\nListenPort=1\nAddress=10.0.0.1/24\nDNS=1.1.1.1\nFwMark=7\nTable=off\nPrivateKey=<private>
         [Peer]\nPublicKey=<public>\nAllowedIPs=10.1.2.3/16,\nAllowedIPs=\nAllowedIPs=::1 +10.9.9.9
         PersistentKeepalive=5\nPersistentKeepalive=OFF
         [interface]\nListenPort=2\nAddress=10.0.1.1 10.0.2.1/255.255.254.0\nDNS=lan\nFwMark=Off\nTable=main",
    );
    let expected = "[Interface]\nPrivateKey = (hidden)\nListenPort = 2\n\
                    Address = 10.0.0.1/24, 10.0.1.1/32, 10.0.2.1/23\nDNS = 1.1.1.1, lan\nTable = main\n\n\
                    [Peer]\nPublicKey = <public>\nAllowedIPs = 10.1.0.0/16, ::1/128, 10.9.9.9/32\n";
    assert_eq!(config.to_string(), fill(expected));
}

#[test]
fn a_minus_takes_a_prefix_back_and_a_name_server_may_have_a_zone() {
    let config = parse(
        "[Interface]\nPrivateKey=<private>\nDNS=fe80::1%wg0\n[Peer]\nPublicKey=<public>
         AllowedIPs=10.1.0.0/16,10.2.0.0/16\nAllowedIPs=-10.1.0.0/16,-10.3.0.0/16,10.3.0.0/16",
    );
    assert!(config.to_string().ends_with("AllowedIPs = 10.2.0.0/16, 10.3.0.0/16\n"));
    assert!(config.to_string().contains("DNS = fe80::1\n"));
}

/// A pass over the list for each line would take hours.
#[test]
fn prefixes_may_be_taken_back_over_300_000_lines() {
    let lines = |sign, numbers: std::ops::Range<u32>| -> String {
        numbers.map(|n| format!("AllowedIPs = {sign}{}\n", std::net::Ipv4Addr::from(n))).collect()
    };
    let text = EVERYTHING.to_owned() + &lines('+', 0..300_001) + &lines('-', 0..300_000);
    let (done, result) = std::sync::mpsc::channel();
    std::thread::spawn(move || done.send(parse(&text)).unwrap());
    let config = result.recv_timeout(std::time::Duration::from_secs(300)).unwrap();
    assert!(config.to_string().contains("AllowedIPs = 192.168.0.0/16, 0.4.147.224/32\n"));
}

#[test]
fn white_space_is_dropped_anywhere_as_wg_drops_it() {
    let key = fill("<private>");
    let spaced = format!(
        "[ Inter face ]\nPrivate Key = {} {}\nListen Port = 51 820\n[Peer]#x\nPublicKey=<public>\n\
         Allowed IPs = 10.0.0.0 / 8 ,, ::/0\nEndpoint = 192.0.2.1 : 7 # home",
        &key[..9],
        &key[9..]
    );
    let plain = "[Interface]\nPrivateKey=<private>\nListenPort=51820\n[Peer]\nPublicKey=<public>\n\
                 AllowedIPs=10.0.0.0/8,::/0\nEndpoint=192.0.2.1:7";
    assert_same(&parse(&spaced), &parse(plain));
}

#[test]
fn empty_values_that_wg_quick_takes_mean_the_default() {
    let config =
        parse("[Interface]\nAddress=\nDNS=\nMTU=\nTable=\nPostUp=\nListenPort=0\nFwMark=0");
    assert_eq!(config.interface.table, Table::Auto);
    assert_eq!(config.to_string(), "[Interface]\n");
}

#[test]
fn endpoints() {
    let address = |text: &str| Endpoint::Address(text.parse().unwrap());
    let name = |host: &str| Endpoint::Name { host: host.into(), port: 7 };
    for (text, expected) in [
        ("192.0.2.1:7", address("192.0.2.1:7")),
        ("[2001:db8::1]:7", address("[2001:db8::1]:7")),
        ("2001:db8::1:7", address("[2001:db8::1]:7")),
        ("[fe80::1%3]:7", address("[fe80::1%3]:7")),
        ("[fe80::1%eth0]:7", name("fe80::1%eth0")),
        ("vpn_1.example.com.:7", name("vpn_1.example.com.")),
    ] {
        assert_eq!(text.parse().as_ref(), Ok(&expected));
        assert_eq!(expected.to_string().parse(), Ok(expected));
    }
    for text in [
        "",
        "host",
        "host:",
        ":7",
        "2001:db8::1",
        "[::1]",
        "192.0.2.256:7",
        "quic://host:7",
        "host:+7",
    ] {
        assert!(text.parse::<Endpoint>().is_err(), "{text}");
    }
}

#[test]
fn an_endpoint_is_a_list_however_it_is_typed_and_a_second_line_replaces_it() {
    for list in ["a:1,tcp://[::1]:2", "a:1 TCP://[::1]:2", "udp://a:1 , tcp:// [::1] : 2/,"] {
        let config = parse(&format!(
            "[Interface]\nPrivateKey=<private>\n[Peer]\nPublicKey=<public>\nEndpoint=b:3, c:4\nEndpoint={list}"
        ));
        assert!(config.to_string().ends_with("Endpoint = a:1, tcp://[::1]:2\n"), "{config}");
    }
    let hub = parse("[Interface]\nPublicEndpoint = a tcp://a, b:9\nListenPort = 7\nListenTCP = 8");
    assert!(hub.to_string().ends_with("ListenTCP = 8\nPublicEndpoint = a:7, tcp://a:8, b:9\n"));
}

#[test]
fn a_public_endpoint_defaults_to_the_listening_port() {
    for (host, expected) in
        [("hub", "hub:7"), ("2001:db8::1", "[2001:db8::1]:7"), ("[::1]:9", "[::1]:9")]
    {
        let config = parse(&format!("[Interface]\nPublicEndpoint = {host}\nListenPort = 7"));
        assert_eq!(config.interface.public_endpoint.unwrap().to_string(), expected);
    }
}

fn cut(allowed: &str, disallowed: &str) -> Vec<String> {
    let text = format!(
        "[Interface]\nPrivateKey=<private>\n[Peer]\nDisallowedIPs={disallowed}\nPublicKey=<public>\nAllowedIPs={allowed}"
    );
    parse(&text).peers[0].allowed_ips.iter().map(ToString::to_string).collect()
}

#[test]
fn disallowed_prefixes_are_cut_out() {
    assert_eq!(cut("10.0.0.0/24", "10.0.0.64/26"), ["10.0.0.0/26", "10.0.0.128/25"]);
    assert_eq!(cut("10.0.0.0/24, ::/0", "0.0.0.0/0"), ["::/0"]);
    assert_eq!(cut("0.0.0.0/0, ::/0", "8000::/1"), ["0.0.0.0/0", "::/1"]);
    assert_eq!(cut("::/0", "::/0"), [""; 0]);
    assert_eq!(cut("0.0.0.0/0", "255.255.255.255").len(), 32);
    assert_eq!(cut("::/0", "::").len(), 128);
}

#[test]
fn exceptions_to_no_kill_switch_draw_a_warning() {
    let said = warnings(&parse("[Interface]\nKillSwitchAllow = lan"));
    assert_eq!(said, ["KillSwitchAllow has no effect without `KillSwitch = on`"]);
}

#[test]
fn doubtful_files_that_wg_quick_takes_draw_warnings() {
    let config = parse(
        "[Interface]\nPostUp = wg set %i private-key <(echo <private>)
         [Peer]\nPublicKey=<public>\nAllowedIPs=10.0.0.2, 10.0.0.3
         [Peer]\nPublicKey=<public2>\nAllowedIPs=10.0.0.2",
    );
    let [no_key, shared] = &warnings(&config)[..] else { panic!("{:?}", config.warnings()) };
    assert!(no_key.starts_with("line 3: this peer's suite is wireguard"), "{no_key}");
    assert!(
        shared.starts_with("line 3: this peer loses 10.0.0.2/32 to the peer at line 6"),
        "{shared}"
    );
    assert_eq!(config.peers[0].allowed_ips, ["10.0.0.3".parse().unwrap()]);
    assert!(config.to_string().contains("private-key <(echo (hidden))"), "{config}");
}

#[test]
fn warnings_are_bounded() {
    let config = parse(&format!("[Interface]\n{}", fill("PrivateKey=<private>\n").repeat(1001)));
    assert_eq!(config.warnings().len(), 51);
    assert_eq!(config.warnings()[50].to_string(), "and 950 more warnings");
}

#[test]
fn a_name_cannot_steer_the_terminal() {
    let config = parse(
        "[Interface]\nPrivateKey=<private>\n[Peer]\nPublicKey=<public>\nName=a\x1b[2J\u{202e}b",
    );
    assert!(config.to_string().contains(r"Name = a\u{1b}[2J\u{202e}b"), "{config}");
}

#[test]
fn one_line_may_hold_130_000_prefixes() {
    let list = |last: u32| {
        (0..130_000u32).map(move |n| format!("{},", std::net::Ipv4Addr::from(n << 8 | last)))
    };
    let (allowed, disallowed): (String, String) =
        (list(0).map(|ip| ip.replace(',', "/31,")).collect(), list(1).collect());
    let left = cut(&allowed, &disallowed);
    assert_eq!((left.len(), &*left[129_999]), (130_000, "1.251.207.0/32"));
}

#[test]
fn a_hook_keeps_its_hash_signs() {
    let config = parse("[Interface]\nPostUp = echo ${#x} '#' # why\r\nPreUp = # none\n");
    assert_eq!(config.interface.post_up, ["echo ${#x} '#' # why"]);
    assert_eq!(config.interface.pre_up, [""; 0]);
}
