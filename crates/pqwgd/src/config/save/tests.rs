use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use pqwg_core::{PresharedKey, PrivateKey, PublicKey, Suite};

use super::*;

/// `<N>` stands for the 32-byte key that is all Ns.
fn fill(text: &str) -> String {
    (1..=9).fold(text.to_owned(), |text, n| {
        text.replace(&format!("<{n}>"), &PresharedKey::from_bytes([n; 32]).expose_text())
    })
}

fn peer(n: u8) -> Peer {
    Peer::new(PublicKey::from_bytes(Suite::WireGuard, &[n; 32]).unwrap())
}

/// Loads `wg0.conf`, the first of `files`, and saves a change after it has become `meanwhile`.
/// Returns all the files as they then are.
fn saved(files: &[(&str, &str)], meanwhile: &str, change: impl FnOnce(&mut Config)) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), fill(text)).unwrap());
    let path = folder.path().join("wg0.conf");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    let mut live = Config::load(&path).unwrap();
    live.interface.save_config = true;
    let baseline = live.clone();
    fs::write(&path, fill(meanwhile)).unwrap();
    change(&mut live);
    save(&path, &live, Some(&baseline), &HashSet::new()).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), files.len());
    files.iter().map(|(name, _)| fs::read_to_string(folder.path().join(name)).unwrap()).collect()
}

const FILE: &str = "\
# The office.
[Interface]
  listenport=1 # opened in the firewall
PrivateKeyFile = key
FwMark = 7 # for QoS
PostUp = true

# Alice.
[Peer]
PublicKey = <2>
AllowedIPs = 10.0.0.0/24
DisallowedIPs = 10.0.0.128/25
Endpoint = alice.example:7

[Peer]
# Bob.
PublicKey = <3>

# Carol.
[Peer]
PublicKey = <4>
AllowedIPs = 10.4.0.0/24
AllowedIPs = 10.4.1.0/24
DisallowedIPs = 10.4.0.1";

#[test]
fn what_has_not_changed_is_not_touched() {
    assert_eq!(saved(&[("wg0.conf", FILE), ("key", "<1>")], FILE, |_| {})[0], fill(FILE));
}

#[test]
fn changes_go_where_the_settings_stood() {
    let expected = "\
# The office.
[Interface]
  ListenPort = 2 # opened in the firewall
PrivateKey = <9>
# for QoS
PostUp = true
MTU = 1400

# Alice.
[Peer]
PublicKey = <2>
AllowedIPs = 10.0.0.0/25, 10.9.0.0/16
DisallowedIPs = 10.0.0.128/25
Endpoint = alice.example:7
PresharedKey = <8>

# Carol.
[Peer]
PublicKey = <4>
AllowedIPs = 10.4.0.1/32
Endpoint = 192.0.2.4:7

[Peer]
Name = a\\n[Peer] _
PersistentKeepalive = 25
PublicKey = <5>
";
    for ending in ["\n", "\r\n"] {
        let file = FILE.replace('\n', ending);
        let files = saved(&[("wg0.conf", &file), ("key", "<1>")], &file, |live| {
            live.interface.private_keys = vec![PrivateKey::from_bytes(Suite::WireGuard, [9; 32])];
            live.interface.listen_port = Some(2);
            live.interface.fwmark = None;
            live.interface.mtu = Some(1400);
            live.peers[0].endpoint = "192.0.2.2:7".parse().ok();
            live.peers[0].preshared_key = Some(PresharedKey::from_bytes([8; 32]));
            live.peers[0].allowed_ips.push("10.9.0.0/16".parse().unwrap());
            live.peers[2].endpoint = "192.0.2.4:7".parse().ok();
            live.peers[2].allowed_ips = vec!["10.4.0.1".parse().unwrap()];
            live.peers[1] = peer(5);
            live.peers[1].name = Some("a\n[Peer] #".into());
            live.peers[1].persistent_keepalive = Some(Duration::from_secs(25));
        });
        assert_eq!(files, [fill(expected).replace('\n', ending), fill("<1>")]);
    }
}

#[test]
fn included_peers_stay_in_their_files() {
    let main = "[Interface]\nPrivateKey = <1>\nInclude = *.peer\n";
    let files = [
        ("wg0.conf", main),
        ("a.peer", "[Peer]\nPublicKey = <2>\n"),
        ("b.peer", "# Bob.\n[Peer]\nPublicKey = <3>\n"),
    ];
    let after = saved(&files, main, |live| {
        live.peers.truncate(1);
        live.peers[0].endpoint = "192.0.2.2:7".parse().ok();
    });
    assert_eq!(after, [main, files[1].1, "# Bob.\n"].map(fill));
}

fn merged(before: &str, meanwhile: &str, change: impl FnOnce(&mut Config)) -> String {
    saved(&[("wg0.conf", before)], meanwhile, change).remove(0)
}

#[test]
fn what_the_file_gained_or_lost_meanwhile_stays_so() {
    let file = |suite: &str, peers: [u8; 3]| {
        let peers = peers.map(|n| format!("\n[Peer]\nPublicKey = <{n}>\n")).concat();
        format!("[Interface]\nPrivateKey = <1>\nPrivateKey = {suite}:<9>\n{peers}")
    };
    let (before, meanwhile) = (file("l3-mlkem768", [2, 3, 4]), file("l1-mlkem768", [3, 4, 5]));
    let after = merged(&before, &meanwhile, |live| live.peers[1] = peer(6));
    assert_eq!(after, fill(&file("l1-mlkem768", [4, 5, 6])));
}

#[test]
fn an_edit_that_was_not_reloaded_stays() {
    let file = |port: u16, mark: u32, host: u8, seconds: u16| {
        format!(
            "[Interface]\nPrivateKey = <1>\nListenPort = {port}\nFwMark = {mark:#x}\n[Peer]\n\
             PublicKey = <2>\nAllowedIPs = 10.0.0.{host}/32\nPersistentKeepalive = {seconds}\n"
        )
    };
    let after = merged(&file(1, 1, 1, 1), &file(2, 1, 2, 1), |live| {
        live.interface.listen_port = Some(3);
        live.interface.fwmark = Some(3);
        live.peers[0].persistent_keepalive = Some(Duration::from_secs(3));
    });
    assert_eq!(after, fill(&file(2, 3, 2, 3)));
}

#[test]
fn a_removed_key_stays_for_a_new_peer() {
    let keyed = "[Interface]\nPrivateKey = <1>\n";
    let with_peer = format!("{keyed}\n[Peer]\nPublicKey = <2>\n");
    let remove_key = |live: &mut Config| live.interface.private_keys.clear();
    assert_eq!(merged(keyed, keyed, remove_key), "[Interface]\n");
    assert_eq!(merged(keyed, &with_peer, remove_key), fill(&with_peer));
    assert_eq!(merged(keyed, "[Interface]\n", |live| live.peers.push(peer(2))), fill(&with_peer));
}

#[test]
fn our_own_entry_in_a_list_of_peers_stays() {
    let ours = PrivateKey::from_bytes(Suite::WireGuard, [1; 32]);
    let file = format!(
        "[Interface]\nPrivateKey = <1>\n[Peer]\nPublicKey = {}\n",
        ours.public_key().to_inline()
    );
    assert_eq!(merged(&file, &file, |live| live.peers.clear()), fill(&file));
}

#[test]
fn a_file_that_was_broken_meanwhile_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("wg0.conf");
    fs::write(&path, "[Interface]\nListenPort = half an edit").unwrap();
    let error = save(&path, &Config::default(), None, &HashSet::new()).unwrap_err().to_string();
    assert!(error.contains("wg0.conf:2: ListenPort"), "{error}");
    assert_eq!(fs::read_to_string(&path).unwrap(), "[Interface]\nListenPort = half an edit");
}

#[test]
fn a_peer_that_wg_replaced_by_its_next_key_is_not_taken_for_promoted() {
    let file = "[Interface]\nPrivateKey = <1>\n\n[Peer]\nPublicKey = <2>\nNextPublicKey = <3>\n";
    let files = saved(&[("wg0.conf", file)], file, |live| live.peers = vec![peer(3)]);
    assert_eq!(files, [fill("[Interface]\nPrivateKey = <1>\n\n[Peer]\nPublicKey = <3>\n")]);
}
