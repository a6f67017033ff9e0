//! The control socket byte by byte, and the ways in which other programs start a daemon.

use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use pqwg_tests::{Conf, Host, Keys, PATIENCE, Pair, Pinger, wait_until};

use crate::inspect::{start_with_wg, wg_peer};

const SOCKET: &str = "/var/run/wireguard/wg0.sock";

fn dial(host: &Host) -> UnixStream {
    host.enter(|| UnixStream::connect(SOCKET)).unwrap()
}

/// Returns the reply without its closing blank line.
fn ask(mut stream: &UnixStream, request: &str) -> String {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("{request}\n\n").as_bytes()).unwrap();
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

#[test]
#[ignore = "needs root"]
fn bad_requests_get_their_errno_and_change_nothing() {
    let pair = Pair::new("l3-mlkem768");
    let _daemon = pair.a.start_pqwgd("wg0", pair.a_conf());
    assert_eq!(pair.a.run(&format!("stat -c '%a %U' {SOCKET}")), "600 root\n");

    // `wg` probes with an empty connection. One that stays open must not hold others up either.
    drop(dial(&pair.a));
    let (_idle, stream) = (dial(&pair.a), dial(&pair.a));
    let before = ask(&stream, "get=1");
    assert!(before.contains("listen_port=51820\n") && before.ends_with("\nerrno=0"), "{before}");
    assert!(before.lines().all(|line| line.matches('=').count() == 1 && line.len() < 100));

    let peer = format!("public_key={}", "07".repeat(32));
    for fault in [
        "colour=blue",
        "listen_port=70000",
        "private_key=00",
        "replace_peers=maybe",
        "allowed_ip=10.0.0.0/8",
        &format!("{peer}\nallowed_ip=10.0.0.0/33"),
        &format!("{peer}\nendpoint=192.0.2.7"),
        &format!("{peer}\nendpoint=[fe80::1%absent]:7"),
        &format!("{peer}\nprotocol_version=2"),
    ] {
        let request = format!("set=1\nlisten_port=7\nfwmark=7\nreplace_peers=true\n{fault}");
        assert_eq!(ask(&stream, &request), "errno=-22", "{fault}");
    }
    assert_eq!(ask(&stream, "get=1\ncolour=blue"), "errno=22");
    assert_eq!(ask(&stream, &format!("set=1\n{peer}\nupdate_only=true")), "errno=0");
    assert_eq!(ask(&stream, "get=1"), before);
}

#[test]
#[ignore = "needs root"]
fn the_zeros_of_setconf_spare_a_post_quantum_full_tunnel() {
    let pair = Pair::new("l3-mlkem768");
    pair.a.run("ip address add 198.51.100.1 dev lo");
    pair.b.run("ip route add default via 192.0.2.1");
    let _a = pair.a.start_pqwgd("wg0", pair.a_conf());
    let conf = pair.b_conf().set("AllowedIPs", "0.0.0.0/0").set("Endpoint", "198.51.100.1:51820");
    let _b = pair.b.start_pqwgd("wg0", conf);

    let pinger = Pinger::start(&pair.b, "10.0.0.1");
    pair.b.run(
        "wg showconf wg0 | sed -n '/Peer/,$p' > peers; wg setconf wg0 peers; wg syncconf wg0 peers",
    );
    pinger.assert_no_loss();
}

#[test]
#[ignore = "needs root"]
fn a_scoped_endpoint_arrives_by_name_and_works() {
    let pair = Pair::new("wireguard");
    pair.a.run("ip address add fe80::1/64 dev eth0");
    let _a = start_with_wg(&pair.a, "wg0", pair.a_conf());
    let _b = start_with_wg(&pair.b, "wg0", pair.b_conf().set("Endpoint", "[fe80::1%eth0]:51820"));
    pair.b.wait_for_ping("10.0.0.1");
    assert_eq!(wg_peer(&pair.b, "endpoints", &pair.a_keys).unwrap(), "[fe80::1%eth0]:51820");
    assert!(wg_peer(&pair.a, "endpoints", &pair.b_keys).unwrap().contains("%eth0]"));
}

#[test]
#[ignore = "needs root"]
fn the_variables_and_flags_of_other_daemons_are_honoured() {
    let host = Host::new("a");
    let log_with = |level| {
        let variables = [("WG_PROCESS_FOREGROUND", "1"), ("LOG_LEVEL", level)];
        let mut daemon = host.start_until_ready(host.pqwgd().arg("wg0").envs(variables));
        host.configure_with_wg("wg0", Conf::new(&Keys::generate("wireguard")));
        assert!(daemon.is_running(), "it went into the background");
        daemon.stop().stderr
    };
    assert_eq!([log_with("silent"), log_with("error")], ["", ""]);
    assert!(log_with("verbose").contains("running"));

    let flags = "--threads 2 --verbosity info --log log --disable-drop-privileges \
                 --disable-connected-udp --disable-multi-queue --tun-fd -1 --uapi-fd -1";
    host.run(&format!("WG_TUN_NAME_FILE=name pqwgd {flags} wg0; wg set wg0 listen-port 7"));
    // On macOS, wg-quick takes files whose times are further apart for stale ones.
    host.run(&format!("(( ($(stat -c %Y name) - $(stat -c %Y {SOCKET})) ** 2 < 4 ))"));
    host.run("ip link delete wg0");
    wait_until("the log says why it ended", || host.read("log").contains("was deleted"));
}

#[test]
#[ignore = "needs root"]
fn an_unprivileged_daemon_runs_on_inherited_descriptors() {
    let pair = Pair::new("wireguard");
    let _a = pair.a.start_pqwgd("wg0", pair.a_conf());
    pair.b.run("mkdir /var/run/wireguard");
    let listener = pair.b.enter(|| UnixListener::bind(SOCKET)).unwrap();

    let mut command = pair.b.command("setpriv");
    command.args(["--bounding-set=-all", "pqwgd", "-f", "wg0"]);
    hand_over(&mut command, "WG_TUN_FD", pair.b.enter(open_tun));
    hand_over(&mut command, "WG_UAPI_FD", listener.into());
    let daemon = pair.b.start_until_ready(&mut command);
    pair.b.configure_with_wg("wg0", pair.b_conf());
    pair.b.wait_for_ping("10.0.0.1");
    assert!(pair.b.iperf3(&pair.a, "fd00::1", "-n 4M -i 0.1 -R").bytes > 1 << 20);
    daemon.stop();
}

#[test]
#[ignore = "needs root"]
fn a_connected_descriptor_is_one_conversation() {
    let (host, (ours, theirs)) = (Host::new("a"), UnixStream::pair().unwrap());
    let mut command = host.pqwgd();
    hand_over(command.args(["-f", "wg0"]), "WG_UAPI_FD", theirs.into());
    let daemon = host.start_until_ready(&mut command);
    assert_eq!(ask(&ours, "set=1\nlisten_port=7"), "errno=0");
    assert_eq!(ask(&ours, "get=1"), "listen_port=7\nerrno=0");
    drop(ours);
    assert!(daemon.finish().success() && !host.has_link("wg0"));
}

fn hand_over(command: &mut Command, variable: &str, fd: OwnedFd) {
    command.env(variable, fd.as_raw_fd().to_string());
    // SAFETY: fcntl takes only numbers, and is safe between fork and exec.
    unsafe {
        command.pre_exec(move || match libc::fcntl(fd.as_raw_fd(), libc::F_SETFD, 0) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        });
    }
}

/// A plain `wg0` with no offloads, as a container's manager would make it.
fn open_tun() -> OwnedFd {
    let tun = OpenOptions::new().read(true).write(true).open("/dev/net/tun").unwrap();
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..3].copy_from_slice(b"wg0");
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as u16;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the request reads and writes one `ifreq`, which is the array's size.
    assert_eq!(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
    tun.into()
}
