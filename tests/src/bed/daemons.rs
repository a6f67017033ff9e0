//! Starting pqwgd and wireguard-go.

use std::env;
use std::fmt::Display;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Host, Process, wait_until};

/// The binary under test: `$PQWGD`, else the one built in the same profile as this program.
pub fn pqwgd_path() -> PathBuf {
    if let Some(path) = env::var_os("PQWGD") {
        return std::path::absolute(path).expect("PQWGD is not empty");
    }
    let mut folder = env::current_exe().expect("a running program has a path");
    folder.pop();
    if folder.ends_with("deps") || folder.ends_with("examples") {
        folder.pop();
    }
    folder.join("pqwgd")
}

/// Where wireguard-go is. `go install` calls it `wireguard`.
#[track_caller]
pub fn wireguard_go_path() -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .flat_map(|folder| ["wireguard-go", "wireguard"].map(|name| folder.join(name)))
        .find(|program| program.is_file())
        .expect("wireguard-go is installed: go install golang.zx2c4.com/wireguard@latest")
}

impl Host {
    /// A command that runs pqwgd in the host.
    #[track_caller]
    pub fn pqwgd(&self) -> Command {
        let path = pqwgd_path();
        assert!(path.is_file(), "{} is missing: run `cargo build` first", path.display());
        self.command(path)
    }

    /// Writes `INTERFACE.conf` in [`Host::dir`], and returns its path.
    #[track_caller]
    pub fn write_conf(&self, interface: &str, conf: impl Display) -> PathBuf {
        self.write(format!("{interface}.conf"), conf.to_string())
    }

    /// Writes `INTERFACE.conf`, starts `pqwgd --config` on it, and waits until it is ready.
    #[track_caller]
    pub fn start_pqwgd(&self, interface: &str, conf: impl Display) -> Process {
        self.start_until_ready(self.pqwgd().arg("--config").arg(self.write_conf(interface, conf)))
    }

    /// Starts a [`Host::command`], and waits until it says that it is ready, as it would to systemd.
    #[track_caller]
    pub fn start_until_ready(&self, command: &mut Command) -> Process {
        static STARTS: AtomicU32 = AtomicU32::new(0);
        let path = format!("/run/notify-{}", STARTS.fetch_add(1, Ordering::Relaxed));
        let socket = self.enter(|| UnixDatagram::bind(&path)).expect("the host's /run is writable");
        socket.set_nonblocking(true).expect("the socket is open");
        self.run(&format!("chmod a+w {path}"));

        let mut process = self.spawn_command(command.env("NOTIFY_SOCKET", &path));
        wait_until("the daemon is ready", || {
            assert!(process.is_running(), "[{}] the daemon exited at start", self.name());
            let mut message = [0; 1024];
            let length = socket.recv(&mut message).unwrap_or(0);
            String::from_utf8_lossy(&message[..length]).contains("READY=1")
        });
        process
    }

    /// Starts wireguard-go, and configures it by [`Host::configure_with_wg`].
    #[track_caller]
    pub fn start_wireguard_go(&self, interface: &str, conf: impl Display) -> Process {
        let process = self.spawn_command(self.command(wireguard_go_path()).args(["-f", interface]));
        self.configure_with_wg(interface, conf);
        process
    }

    /// Makes a link of the kernel's WireGuard, and configures it by [`Host::configure_with_wg`].
    #[track_caller]
    pub fn start_kernel_wireguard(&self, interface: &str, conf: impl Display) {
        self.run(&format!("ip link add {interface} type wireguard"));
        self.configure_with_wg(interface, conf);
    }

    /// Waits for any WireGuard's control socket, gives it `conf` through `wg setconf`, and brings
    /// the link up with the file's Address and MTU (else 1420). Adds no routes.
    #[track_caller]
    pub fn configure_with_wg(&self, interface: &str, conf: impl Display) {
        wait_until("the control socket answers", || {
            self.try_run(&format!("wg show {interface} listen-port")).success()
        });
        let mut script = format!("wg setconf {interface} {interface}.wg\n");
        let (mut stripped, mut mtu) = (String::new(), "1420".to_owned());
        for line in conf.to_string().lines() {
            match line.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
                Some(("Address", list)) => list.split(',').for_each(|address| {
                    script += &format!("ip address add {address} dev {interface}\n");
                }),
                Some(("MTU", value)) => mtu = value.to_owned(),
                _ => stripped += &format!("{line}\n"),
            }
        }
        self.write(format!("{interface}.wg"), stripped);
        self.run(&format!("{script}ip link set {interface} mtu {mtu} up"));
    }
}
