//! The daemon's two processes: what each may do, and how they end together.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;

use pqwg_tests::{Conf, Host, Keys, Pair, wait_until};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::World;

/// A filter under which these system calls fail with `errno`.
fn refusing(calls: BTreeMap<i64, Vec<SeccompRule>>, errno: i32) -> BpfProgram {
    let (refusal, architecture) =
        (SeccompAction::Errno(errno as u32), std::env::consts::ARCH.try_into().unwrap());
    SeccompFilter::new(calls, SeccompAction::Allow, refusal, architecture)
        .unwrap()
        .try_into()
        .unwrap()
}

fn without_proc(command: &str) -> String {
    format!("unshare --mount sh -c 'mount -t tmpfs tmpfs /proc; exec {command}'")
}

fn isolation(host: &Host) -> String {
    let shown = host.run("pqwgd show wg0");
    shown.lines().find_map(|line| line.strip_prefix("  isolation: ")).unwrap().to_owned()
}

#[test]
#[ignore = "needs root"]
fn every_thread_that_reads_the_network_is_confined_yet_gets_keys_from_files() {
    let pair = Pair::new("pqwg");
    pair.a.write("b.key", &pair.b_keys.private);
    pair.a.run("pqwgd pubkey < b.key > b.pub; chmod 600 b.pub");
    let conf = pair.a_conf().set_interface("Metrics", "127.0.0.1:9586");
    let conf = conf.set_interface("PostUp", "id -u > hook").to_string();
    let conf =
        conf.replace(&format!("PublicKey = {}", pair.b_keys.public), "PublicKeyFile = b.pub");
    let a = pair.a.start_pqwgd("wg0", &conf);
    // A reload follows a key file that has moved, though the key is the same.
    pair.a.run("mv b.pub moved.pub");
    pair.a.write_conf("wg0", conf.replace("b.pub", "moved.pub"));
    pair.a.run("pqwgd reload wg0");
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf());
    pair.b.wait_for_ping("10.0.0.1");
    assert_eq!(pair.a.read("hook"), "0\n");
    assert_eq!(isolation(&pair.a), "separate process, user nobody, seccomp filter");

    let child = a.network_id();
    // A thread may end between the listing and the reading.
    let names = |id| pair.a.try_run(&format!("cat /proc/{id}/task/*/comm")).stdout;
    for name in ["pqwg-packet", "pqwg-shake", "pqwg-metrics", "pqwg-control"] {
        assert!(names(child).contains(name) && !names(a.id()).contains(name), "{name}");
    }
    let filters = a.proc_file("status");
    let filters = filters.lines().find(|line| line.starts_with("Seccomp_filters")).unwrap();
    for task in fs::read_dir(format!("/proc/{child}/task")).unwrap() {
        let Ok(status) = fs::read_to_string(task.unwrap().path().join("status")) else { continue };
        let sets = ["Inh", "Prm", "Eff", "Amb"].map(|set| format!("Cap{set}:\t{:016}", 0));
        let ids = ["U", "G"].map(|kind| format!("{kind}id:{}", "\t65534".repeat(4)));
        let rest = ["Groups:\t65534 ", "NoNewPrivs:\t1", "Seccomp:\t2"].map(String::from);
        for line in sets.iter().chain(&ids).chain(&rest) {
            assert!(status.lines().any(|found| found == line), "{line} is not in {status}");
        }
        assert!(!status.contains(filters), "it has filters of its own");
    }
    let files = pair.a.run(&format!("readlink /proc/{child}/fd/* | grep '^/' | sort -u"));
    assert_eq!(files, "/dev/net/tun\n");
    let limits = pair.a.run(&format!("grep 'core file' /proc/{child}/limits"));
    assert!(limits.split_whitespace().skip(4).eq(["0", "0", "bytes"]), "{limits}");
}

#[test]
#[ignore = "needs root"]
fn if_either_process_dies_so_does_the_other_and_the_kill_switch_stays() {
    let world = World::new();
    let (before, conf) =
        (world.client.snapshot(), world.full_tunnel().set_interface("KillSwitch", true));

    let daemon = world.start(&conf);
    world.client.run(&format!("kill -KILL {}", daemon.network_id()));
    let outcome = daemon.finish();
    assert!(!outcome.success() && outcome.stderr.contains("killed by signal 9"), "{outcome}");
    assert!(!world.client.has_link("wg0") && world.leaks() == 0);

    world.start(&conf).kill();
    assert!(!world.client.has_link("wg0") && world.leaks() == 0);

    // A terminal, or `pkill`, signals both.
    let daemon = world.start(&conf);
    world.client.run(&format!("kill -INT {} {}", daemon.network_id(), daemon.id()));
    assert!(daemon.finish().success());
    world.client.assert_unchanged(&before);
}

#[test]
#[ignore = "needs root"]
fn a_dead_network_process_leaves_the_down_hooks_to_the_next_start() {
    let (host, keys) = (Host::new("a"), Keys::generate("wireguard"));
    let conf =
        Conf::new(&keys).set("PreDown", "echo pre >>hooks").set("PostDown", "echo post >>hooks");
    let daemon = host.start_pqwgd("wg0", &conf);
    host.run(&format!("kill -KILL {}", daemon.network_id()));
    assert!(!daemon.finish().success() && !host.exists("hooks"));
    let _daemon = host.start_pqwgd("wg0", &conf);
    assert_eq!(host.read("hooks"), "pre\npost\n");
}

#[test]
#[ignore = "needs root"]
fn a_link_that_is_out_of_sight_does_not_count_as_deleted() {
    let (world, elsewhere) = (World::new(), Host::new("elsewhere"));
    let client = &world.client;
    client.write_conf("wg0", world.full_tunnel().set_interface("KillSwitch", true));
    // Without this capability it can't follow the link.
    let daemon = client.spawn("setpriv --bounding-set=-sys_admin pqwgd --config wg0.conf");
    client.wait_for_ping("10.0.0.1");
    client.run(&format!("ip link set wg0 netns {}", elsewhere.netns()));
    client.run(&format!("kill -KILL {}", daemon.network_id()));
    assert!(!daemon.finish().success());
    assert_eq!(world.leaks(), 0);
}

#[test]
#[ignore = "needs root"]
fn a_start_right_after_a_kill_waits_for_the_last_network_process() {
    let pair = Pair::new("wireguard");
    let mut daemon = pair.a.start_pqwgd("wg0", pair.a_conf());
    for _ in 0..10 {
        let mut command = pair.a.pqwgd();
        daemon.signal(libc::SIGKILL);
        pair.a.run(&format!("while [[ $(ps -o state= {}) != Z ]]; do :; done", daemon.id()));
        daemon = pair.a.start_until_ready(command.args(["--config", "wg0.conf"]));
        assert!(pair.a.run("wg show wg0 listen-port").contains("51820"));
    }
}

#[test]
#[ignore = "needs root"]
fn a_network_process_that_does_not_stop_is_killed() {
    let pair = Pair::new("wireguard");
    let (before, mut daemon) = (pair.a.snapshot(), pair.a.start_pqwgd("wg0", pair.a_conf()));
    pair.a.run(&format!("kill -STOP {}", daemon.network_id()));
    daemon.signal(libc::SIGTERM);
    assert!(daemon.finish().stderr.contains("did not stop, and was killed"));
    pair.a.assert_unchanged(&before);
}

#[test]
#[ignore = "needs root"]
fn the_user_is_the_configured_one_or_the_start_fails() {
    let (host, keys) = (Host::new("a"), Keys::generate("wireguard"));
    let daemon = host.start_pqwgd("wg0", Conf::new(&keys).set("User", 4242));
    assert_eq!(host.run(&format!("ps -o uid= {}", daemon.network_id())).trim(), "4242");
    daemon.stop();

    let refusal = |start: &str| host.try_run(&format!("{start} pqwgd --config wg0.conf")).stderr;
    assert!(refusal("setpriv --bounding-set=-setuid").contains("cannot become 4242"));
    host.write_conf("wg0", Conf::new(&keys).set("User", "no-such-user"));
    assert!(refusal("").contains("no user named no-such-user"));
    assert!(
        host.try_run("pqwgd check --config wg0.conf").stderr.contains("no user named no-such-user")
    );
}

#[test]
#[ignore = "needs root"]
fn without_a_fork_or_a_filter_it_runs_and_says_so() {
    let pair = Pair::new("wireguard");
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf());
    let path = pair.a.write_conf("wg0", pair.a_conf());
    let is_thread = SeccompCmpOp::MaskedEq(libc::CLONE_THREAD as u64);
    let is_fork = SeccompCondition::new(0, SeccompCmpArgLen::Dword, is_thread, 0).unwrap();
    let mut forks = BTreeMap::new();
    forks.insert(libc::SYS_clone, vec![SeccompRule::new(vec![is_fork]).unwrap()]);
    // musl uses this call where there is one.
    #[cfg(target_arch = "x86_64")]
    forks.insert(libc::SYS_fork, vec![]);
    let filters = BTreeMap::from([(libc::SYS_seccomp, vec![])]);

    for (rules, said) in [
        (filters, "separate process, user nobody, no system-call filter"),
        (forks, "no separate process, user root, seccomp filter"),
    ] {
        let filter = refusing(rules, libc::ENOSYS);
        let mut command = pair.a.pqwgd();
        // SAFETY: between fork and exec this makes two system calls, and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                seccompiler::apply_filter(&filter).map_err(|_| std::io::ErrorKind::Other.into())
            });
        }
        let daemon = pair.a.start_until_ready(command.arg("--config").arg(&path));
        pair.b.wait_for_ping("10.0.0.1");
        assert_eq!(isolation(&pair.a), said);
        assert!(daemon.stop().stderr.contains(&format!("not fully isolated: {said}")));
    }
}

#[test]
#[ignore = "needs root"]
fn names_are_looked_up_without_privilege() {
    let pair = Pair::new("wireguard");
    let _silent = pair.b.enter(|| std::net::UdpSocket::bind("127.0.0.1:53")).unwrap();
    pair.b.write("/etc/resolv.conf", "nameserver 127.0.0.1\n");
    let daemon = pair.b.start_pqwgd("wg0", pair.b_conf().set("Endpoint", "hub.test:51820"));
    let children = || pair.b.run(&format!("ps -o user=,comm= --ppid {}", daemon.id()));
    wait_until("a lookup runs as nobody", || {
        children().lines().any(|line| line.split_whitespace().eq(["nobody", "pqwgd-dns"]))
    });
}

#[test]
#[ignore = "needs root"]
fn it_looks_up_names_and_restarts_without_proc() {
    let pair = Pair::new("wireguard");
    pair.b.write_conf("wg0", pair.b_conf().set("Endpoint", "localhost:9"));
    refuse_what_came_with_linux_6_4();
    let _b = pair.b.spawn(&without_proc("pqwgd --config wg0.conf"));
    wait_until("the name has an address", || {
        pair.b.try_run("wg show wg0 endpoints").stdout.contains(":9\n")
    });
    pair.b.run(&without_proc("timeout 60 pqwgd restart wg0"));
}

/// For this thread and what it starts, `/proc` is then the kernel's only copy of the auxiliary vector.
fn refuse_what_came_with_linux_6_4() {
    const PR_GET_AUXV: u64 = 0x4155_5856;
    let option = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, PR_GET_AUXV);
    let rules = [(libc::SYS_prctl, vec![SeccompRule::new(vec![option.unwrap()]).unwrap()])];
    seccompiler::apply_filter(&refusing(rules.into(), libc::EINVAL)).unwrap();
}

#[test]
#[ignore = "needs root"]
fn it_warns_of_what_it_cannot_set_without_proc() {
    let pair = Pair::new("wireguard");
    let conf = pair.b_conf().set("AllowedIPs", "0.0.0.0/0").set_interface("Gateway", "route");
    pair.b.write_conf("wg0", conf);
    let daemon = pair.b.spawn(&without_proc("pqwgd --config wg0.conf"));
    daemon.wait_for_log("nothing is forwarded unless");
    daemon.wait_for_log("with strict reverse path filtering");
}

#[test]
#[ignore = "needs root"]
fn a_missing_null_device_is_named() {
    let pair = Pair::new("wireguard");
    pair.b.write_conf("wg0", pair.b_conf());
    let bare = "mount -t tmpfs tmpfs /dev; mkdir /dev/net; mknod /dev/net/tun c 10 200";
    let said =
        pair.b.try_run(&format!("unshare --mount sh -c '{bare}; timeout 20 pqwgd up wg0.conf'"));
    assert!(!said.success() && said.stderr.contains("cannot open /dev/null"), "{said}");
    assert!(!pair.b.try_run("ip link show wg0").success());
}
