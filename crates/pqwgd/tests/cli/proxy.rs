//! `proxy`, with a second one as its hub, on loopback.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use pqwgd::Suite;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::process::{Pid, Signal, kill_process};
use socket2::SockRef;

use crate::Folder;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

struct Proxy {
    child: Child,
    lines: mpsc::Receiver<String>,
    log: String,
}

impl Proxy {
    fn spawn(command: &mut Command) -> Proxy {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            stderr.lines().map_while(Result::ok).try_for_each(|it| sender.send(it))
        });
        Proxy { child, lines, log: String::new() }
    }

    fn start(command: &mut Command) -> Proxy {
        let mut proxy = Proxy::spawn(command);
        proxy.wait_for("the proxy is ready");
        proxy
    }

    fn wait_for(&mut self, words: &str) {
        while !self.log.contains(words) {
            let line = self.lines.recv_timeout(PATIENCE.unwrap());
            self.log += &(line.unwrap_or_else(|_| panic!("no `{words}` in {}", self.log)) + "\n");
        }
    }

    fn terminate(&self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
    }

    /// Where the service whose line has these words listens.
    fn address(&self, words: &str) -> SocketAddr {
        let line = self.log.lines().find(|it| it.contains(words) && it.contains("listens on"));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    fn connect(&self, words: &str) -> TcpStream {
        let stream = TcpStream::connect(self.address(words)).unwrap();
        stream.set_read_timeout(PATIENCE).unwrap();
        stream
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A hub at 10.0.0.1 that echoes on TCP and UDP port 7, and `client.conf` for it.
fn start_hub(folder: &Folder) -> Proxy {
    start_hub_with(folder, "")
}

/// The same, and the listener that its port 80 leads to.
fn start_hub_and_server(folder: &Folder) -> (Proxy, TcpListener) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let options = format!("-v debug --expose 80={}", server.local_addr().unwrap());
    (start_hub_with(folder, &options), server)
}

fn accept(server: &TcpListener) -> TcpStream {
    SockRef::from(server).set_read_timeout(PATIENCE).unwrap();
    let (stream, _) = server.accept().unwrap();
    stream.set_read_timeout(PATIENCE).unwrap();
    stream
}

fn reset(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

#[track_caller]
fn assert_reset(stream: TcpStream) {
    assert_eq!(io::read_to_string(stream).map_err(|it| it.kind()), Err(ErrorKind::ConnectionReset));
}

fn start_hub_with(folder: &Folder, options: &str) -> Proxy {
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), udp_socket());
    let (tcp_address, udp_address) = (tcp.local_addr().unwrap(), udp.local_addr().unwrap());
    thread::spawn(move || {
        for stream in tcp.incoming().flatten() {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
    thread::spawn(move || {
        let mut buffer = [0; 9000];
        while let Ok((length, source)) = udp.recv_from(&mut buffer) {
            udp.send_to(&buffer[..length], source).unwrap();
        }
    });
    let [hub, client] = [(); 2].map(|()| pqwgd::generate_key(Suite::default()).unwrap());
    let port = udp_socket().local_addr().unwrap().port();
    for (name, own, other, number, line) in [
        ("hub", &hub, &client, 1, format!("[Interface]\nListenPort = {port}")),
        ("client", &client, &hub, 2, format!("Endpoint = 127.0.0.1:{port}")),
    ] {
        let (private, public) = (own.expose_text(), other.public_key().to_inline());
        let private = &private[..];
        let interface = format!("[Interface]\nPrivateKey = {private}\nAddress = 10.0.0.{number}");
        let peer = format!("[Peer]\nPublicKey = {public}\nAllowedIPs = 10.0.0.0/24");
        folder.write(&format!("{name}.conf"), &format!("{interface}\n{peer}\n{line}\n"));
    }
    let line = format!("proxy -c hub.conf --expose 7={tcp_address} --expose 7={udp_address}/udp");
    Proxy::start(&mut folder.command(&format!("{line} {options}")))
}

fn udp_socket() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(PATIENCE).unwrap();
    socket
}

#[track_caller]
fn ask(stream: &mut TcpStream, question: &[u8], length: usize) -> Vec<u8> {
    stream.write_all(question).unwrap();
    let mut answer = vec![0; length];
    stream.read_exact(&mut answer).unwrap();
    answer
}

/// Sends `question`, closes our direction, and returns all that comes back.
fn ask_all(mut stream: TcpStream, question: &str) -> String {
    stream.write_all(question.as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    io::read_to_string(stream).unwrap()
}

fn ask_udp(socket: &UdpSocket, question: &[u8], address: SocketAddr) -> Vec<u8> {
    socket.send_to(question, address).unwrap();
    let mut buffer = [0; 9000];
    let length = socket.recv(&mut buffer).unwrap();
    buffer[..length].to_vec()
}

#[test]
fn forwards_carry_tcp_and_udp_and_pass_a_refusal_on() {
    let folder = Folder::new();
    let _hub = start_hub(&folder);
    let proxy = Proxy::start(&mut folder.command(
        "proxy -c client.conf --forward 0=10.0.0.1:7 --forward 0=10.0.0.1:8 \
         --forward 0=10.0.0.1:7/udp",
    ));
    assert_eq!(ask_all(proxy.connect("the forward to 10.0.0.1:7"), "hello"), "hello");
    let refused = proxy.connect("10.0.0.1:8").read(&mut [0]);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionReset);
    // More senders than a forward remembers.
    for number in 0..600_u16 {
        let datagram = number.to_be_bytes().repeat(1 + usize::from(number) * 2);
        assert_eq!(ask_udp(&udp_socket(), &datagram, proxy.address("UDP")), datagram);
    }
    assert!(!proxy.log.contains("WARN"), "{}", proxy.log);
}

#[test]
fn standard_io_ends_with_its_connection() {
    let folder = Folder::new();
    let _hub = start_hub(&folder);
    let ran = folder.feed("proxy -c client.conf --stdio 10.0.0.1:7", "hello");
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (Some(0), "hello", ""));
    folder.fail("proxy -c client.conf --stdio 10.0.0.1:8", 1, "10.0.0.1:8: connection refused");
    folder.fail("proxy -c client.conf --stdio localhost:7", 1, "set DNS");
}

#[test]
fn socks5_needs_its_password_and_relays_udp_for_its_client_alone() {
    let folder = Folder::new();
    let _hub = start_hub(&folder);
    let file = "WGConfig = client.conf\n[Socks5]\nBindAddress = 127.0.0.1:0\n\
                Username = ann\nPassword = $SECRET";
    folder.write("proxy.conf", file);
    let mut proxy =
        Proxy::start(folder.command("proxy -c proxy.conf -v trace").env("SECRET", "hunter2"));
    assert_eq!(ask(&mut proxy.connect("SOCKS5"), &[5, 1, 0], 2), [5, 0xff]);
    let wrong = b"\x05\x01\x02\x01\x03ann\x07hunter3";
    assert_eq!(ask(&mut proxy.connect("SOCKS5"), wrong, 4), [5, 2, 1, 1]);
    let request = |request: &[u8]| {
        let mut stream = proxy.connect("SOCKS5");
        assert_eq!(ask(&mut stream, b"\x05\x02\0\x02\x01\x03ann\x07hunter2", 4), [5, 2, 1, 0]);
        (ask(&mut stream, request, 10), stream)
    };

    let (reply, stream) = request(b"\x05\x01\0\x03\x0810.0.0.1\0\x07");
    assert_eq!((reply[1], ask_all(stream, "hello").as_str()), (0, "hello"));
    for (bytes, code) in [
        (&[5, 1, 0, 1, 10, 0, 0, 1, 0, 8][..], 5),
        (&[5, 1, 0, 1, 10, 1, 0, 1, 0, 7], 3),
        (&[5, 2, 0, 1, 10, 0, 0, 1, 0, 7], 7),
        (&[5, 1, 0, 9], 8),
    ] {
        assert_eq!(request(bytes).0[1], code);
    }

    let (reply, _association) = request(&[5, 3, 0, 1, 0, 0, 0, 0, 0, 0]);
    let relay = SocketAddr::from(([127, 0, 0, 1], u16::from_be_bytes([reply[8], reply[9]])));
    let datagram = |data: &str| [&[0, 0, 0, 1, 10, 0, 0, 1, 0, 7], data.as_bytes()].concat();
    let socket = udp_socket();
    assert_eq!(ask_udp(&socket, &datagram("one"), relay), datagram("one"));
    udp_socket().send_to(&datagram("a stranger's"), relay).unwrap();
    socket.send_to(&[0, 0], relay).unwrap();
    assert_eq!(ask_udp(&socket, &datagram("two"), relay), datagram("two"));

    proxy.wait_for("unknown type of address");
    assert!(
        proxy.log.contains("wrong user name") && !proxy.log.contains("hunter"),
        "{}",
        proxy.log
    );
}

#[test]
fn a_wireproxy_file_runs_as_it_was_saved() {
    let folder = Folder::new();
    let _hub = start_hub(&folder);
    let client = folder.read("client.conf").replace("AllowedIPs", "; AllowedIPs");
    let key = client.lines().nth(1).unwrap().trim_start_matches("PrivateKey = ");
    let file = client.replace(key, "$KEY # from outside\nCheckAlive = 10.0.0.1")
        + "[HTTP]\nbindaddress = \"localhost:0\" ; any\nUsername = ann\nPassword = `$$a#b`\n\
           [TCPClientTunnel]\nBindAddress = 127.0.0.1:0\nTarget = 10.0.0.1:7\n\
           [UDPProxyTunnel]\nBindAddress = 127.0.0.1:0\nTarget = 10.0.0.1:7\n\
           InactivityTimeout = 0\n\
           [TCPServerTunnel]\nListenPort = 3422\nTarget = localhost:1\n\
           [Resolve]\nResolveStrategy = auto\nCacheTTL = 60\n";
    folder.write("a long name.ini", &format!("\u{feff}{}", file.replace('\n', "\r\n")));
    let proxy = Proxy::start(folder.command("proxy -c").arg("a long name.ini").env("KEY", key));
    for words in [".ini:3: CheckAlive is ignored", "CacheTTL is ignored", "port 3422"] {
        assert!(proxy.log.contains(words), "{}", proxy.log);
    }
    assert_eq!(ask_all(proxy.connect("the forward"), "hello"), "hello");
    assert_eq!(ask_udp(&udp_socket(), b"hello", proxy.address("UDP")), b"hello");

    let connect = |port: u16, pair: &str| {
        let head = format!("CONNECT 10.0.0.1:{port} HTTP/1.1\r\nProxy-Authorization: basic {pair}");
        ask_all(proxy.connect("HTTP"), &format!("{head}\r\n\r\nearly"))
    };
    // ann:$a#b, and ann:$a
    assert_eq!(connect(7, "YW5uOiRhI2I="), "HTTP/1.1 200 Connection established\r\n\r\nearly");
    assert!(connect(8, "YW5uOiRhI2I=").starts_with("HTTP/1.1 502"));
    assert!(connect(7, "YW5uOiRh").starts_with("HTTP/1.1 407"));
}

#[test]
fn all_that_cannot_be_run_is_named() {
    let folder = Folder::new();
    drop(start_hub(&folder));
    folder.write(
        "proxy.conf",
        "WGConfig = client.conf\n[SNI]\nBindAddress = 127.0.0.1:0\n\
         [http]\nBindAddress = 127.0.0.1:0\nCertFile = a\nTunnelDomains = ^a$\nPasword = hunter2\n\
         [Socks5]\nBindAddress = 127.0.0.1:0\nPassword = hunter2\n\
         [TCPServerTunnel]\nListenPort = 1\n",
    );
    let ran = folder.feed("proxy -c proxy.conf", "");
    for words in [
        "proxy.conf:2: [SNI] is not supported",
        "proxy.conf:6: CertFile is not supported",
        "proxy.conf:7: TunnelDomains is not supported",
        "proxy.conf:8: [http] has no key Pasword; it takes BindAddress, Username and Password",
        "proxy.conf:9: Password needs a Username",
        "proxy.conf:12: [TCPServerTunnel] needs Target",
    ] {
        assert!(ran.stderr.contains(words), "{}", ran.stderr);
    }
    assert!(ran.code == Some(1) && !ran.stderr.contains("hunter2"));

    for (text, words) in [
        ("WGConfig = gone.conf", "proxy.conf:1: WGConfig: no such file"),
        ("WGConfig = client.conf\n[Sock5]", "proxy.conf:2: `Sock5` is not a section"),
        ("[Interface]\nPrivateKey = $UNSET", "proxy.conf:2: PrivateKey names a variable"),
        ("WGConfig = client.conf\nPassword = a", "proxy.conf:2: Password belongs under [Socks5]"),
        ("WGConfig = client.conf\n[Peer]\nUsername = a", "proxy.conf:3: Username belongs under"),
        ("WGConfig = client.conf\nPasword = a", "proxy.conf:2: this setting must be in a section"),
        ("WGConfig = client.conf\nPassword hunter2", "proxy.conf:2: this is not a setting"),
        ("WGConfig = client.conf\n[Peer]\nPassword: hunter2", "proxy.conf:3: this is not a"),
        ("WGConfig = client.conf\n[Peer]\nPasword = hunter2", "proxy.conf:3: unknown key"),
        ("WGConfig = client.conf\n[http] Password = hunter2", "proxy.conf:2: a section's name"),
        ("WGConfig = client.conf\nWGConfig = b", "proxy.conf:2: WGConfig is given twice"),
        ("WGConfig = client.conf\n[http]\nBindAddress = 0\nhunter2==", ":4: [http] has no such"),
        ("[Socks5]\nWGConfig = client.conf", "proxy.conf:2: WGConfig must come before"),
        ("[Socks5]\nBindAddress = 0\n[Interface]\nMTU = 1", "proxy.conf:4: MTU"),
    ] {
        folder.write("proxy.conf", text);
        // With our own address, a file that is wrongly taken does not leave a proxy running.
        let ran = folder.feed("proxy -c proxy.conf --stdio 10.0.0.2:80", "");
        assert!(ran.stderr.contains(words), "{text}: {}", ran.stderr);
        assert!(ran.code == Some(1) && !ran.stderr.contains("hunter2"));
    }
    folder.write("proxy.conf", &(folder.read("client.conf") + "[Sock5]\nBindAddress = 0"));
    folder.fail("proxy -c proxy.conf", 1, "proxy.conf:8: `Sock5` is not a section");
    folder.fail("proxy -c client.conf --stdio 10.0.0.256:80", 2, "four numbers up to 255");
    folder.fail("proxy -c client.conf --stdio 10.0.0.2:80", 1, "10.0.0.2 is our own address");
    folder.fail("proxy -c client.conf", 2, "give --socks5");
    folder.fail("proxy -c client.conf --forward 80", 2, "write it like");
    folder.fail("proxy -c client.conf --forward 80=wiki", 2, "the port is missing");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!("proxy -c client.conf --http {}", taken.local_addr().unwrap());
    folder.fail(&line, 1, "cannot listen on 127.0.0.1");
}

const STDIO: &str = "proxy -c client.conf --stdio 10.0.0.1:80";
const GET: &[u8] = b"GET http://10.0.0.1/ HTTP/1.0\r\n\r\n";

#[test]
fn standard_input_of_any_kind_outlasts_the_servers_half() {
    let folder = Folder::new();
    let (_hub, server) = start_hub_and_server(&folder);
    for (is_one_socket, is_nonblocking) in
        [(false, false), (true, false), (false, true), (true, true)]
    {
        let (output, their_output) = UnixStream::pair().unwrap();
        let (mut input, their_input) = match is_one_socket {
            true => (output.try_clone().unwrap(), their_output.try_clone().unwrap()),
            false => UnixStream::pair().unwrap(),
        };
        their_input.set_nonblocking(is_nonblocking).unwrap();
        their_output.set_nonblocking(is_nonblocking).unwrap();
        let shared = their_input.try_clone().unwrap();
        let [their_input, their_output] = [their_input, their_output].map(OwnedFd::from);
        let mut proxy = Proxy::spawn(folder.command(STDIO).stdin(their_input).stdout(their_output));
        let mut stream = accept(&server);
        stream.write_all(b"early").unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        output.set_read_timeout(PATIENCE).unwrap();
        assert_eq!(io::read_to_string(output).unwrap(), "early");
        input.write_all(b"late").unwrap();
        input.shutdown(Shutdown::Write).unwrap();
        assert_eq!(io::read_to_string(stream).unwrap(), "late");
        assert!(proxy.child.wait().unwrap().success());
        assert_eq!(fcntl_getfl(shared).unwrap().contains(OFlags::NONBLOCK), is_nonblocking);
    }
}

#[test]
fn standard_io_that_is_cut_short_says_so() {
    let folder = Folder::new();
    let (mut hub, server) = start_hub_and_server(&folder);
    let spawn =
        |input: Stdio| Proxy::spawn(folder.command(STDIO).stdin(input).stdout(Stdio::null()));
    let mut proxy = spawn(Stdio::piped());
    let stream = accept(&server);
    proxy.terminate();
    assert_reset(stream);
    assert_eq!(proxy.child.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
    hub.wait_for("ended: connection reset");

    // The server has gone, and the input stays open.
    let mut proxy = spawn(Stdio::piped());
    let stream = accept(&server);
    stream.shutdown(Shutdown::Write).unwrap();
    reset(stream);
    proxy.wait_for("10.0.0.1:80: connection reset");
    assert_eq!(proxy.child.wait().unwrap().code(), Some(1));

    // A socket that is closed with unread data fails the reads of its other end.
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(b"unread").unwrap();
    let mut proxy = spawn(OwnedFd::from(theirs).into());
    let stream = accept(&server);
    drop(ours);
    if cfg!(target_os = "linux") {
        assert_reset(stream);
        assert_eq!(proxy.child.wait().unwrap().code(), Some(1));
    }
}

#[test]
fn a_stop_resets_what_is_unfinished() {
    let folder = Folder::new();
    let (_hub, server) = start_hub_and_server(&folder);
    let proxy =
        Proxy::start(&mut folder.command("proxy -c client.conf --http 0 --forward 0=10.0.0.9:80"));
    // The hub does not answer for this address.
    let connecting = proxy.connect("the forward");
    let mut client = proxy.connect("HTTP");
    client.write_all(GET).unwrap();
    let mut stream = accept(&server);
    stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nhalf").unwrap();
    client.read_exact(&mut [0]).unwrap();
    proxy.terminate();
    [client, stream, connecting].into_iter().for_each(assert_reset);
}

#[test]
fn a_killed_proxy_passes_no_cut_stream_as_a_whole_one() {
    let folder = Folder::new();
    let (hub, server) = start_hub_and_server(&folder);
    let proxy =
        Proxy::start(&mut folder.command("proxy -c client.conf --http 0 --forward 0=10.0.0.1:80"));
    let both_ends = ["HTTP", "the forward"].map(|service| {
        let mut client = proxy.connect(service);
        client.write_all(GET).unwrap();
        let mut stream = accept(&server);
        stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nhalf").unwrap();
        client.read_exact(&mut [0]).unwrap();
        [client, stream]
    });
    drop((proxy, hub));
    both_ends.into_iter().flatten().for_each(assert_reset);
}

#[test]
fn a_password_is_taken_whole_whatever_quotes_it_holds() {
    let folder = Folder::new();
    drop(start_hub(&folder));
    for (written, meant) in [
        (r#""ab"cd"#, r#""ab"cd"#),
        ("'tis'nt", "'tis'nt"),
        ("`a`;b`", "a"),
        ("`a`b` # c", "a`b"),
        (r#""""a"""""#, r#"a""#),
        (r#"""""é;""""" # c"#, r#""é;"""#),
        ("first\npassword = second", "first"),
    ] {
        let file = "WGConfig = client.conf\n[Socks5]\nBindAddress = localhost:0\nUsername = a";
        folder.write("proxy.conf", &format!("{file}\nPassword = {written}"));
        let proxy = Proxy::start(&mut folder.command("proxy -c proxy.conf"));
        assert!(proxy.address("SOCKS5").is_ipv4());
        assert_eq!(proxy.log.contains("ends the password"), meant == "a");
        assert_eq!(proxy.log.contains("proxy.conf:6: password is repeated"), meant == "first");
        let greeting = [b"\x05\x01\x02\x01\x01a", &[meant.len() as u8][..], meant.as_bytes()];
        assert_eq!(ask(&mut proxy.connect("SOCKS5"), &greeting.concat(), 4), [5, 2, 1, 0]);
    }
}

#[test]
fn credentials_that_leave_the_proxy_open_draw_a_warning() {
    let folder = Folder::new();
    drop(start_hub(&folder));
    let start = "WGConfig = client.conf\n[Socks5]\nBindAddress = 0\nBindAddress = 0\n";
    folder.write("proxy.conf", &format!("{start}Username = ''\nUsername = ann"));
    let log = &Proxy::start(&mut folder.command("proxy -c proxy.conf")).log;
    for words in [":2: Username and Password are empty", ":4: BindAddress is", ":6: Username is"] {
        assert!(log.contains(words), "{log}");
    }
}

#[test]
fn a_half_closed_connection_ends_with_its_client() {
    let folder = Folder::new();
    let (mut hub, server) = start_hub_and_server(&folder);
    let line = "proxy -c client.conf -v debug --http 0 --forward 0=10.0.0.1:80";
    let mut proxy = Proxy::start(&mut folder.command(line));
    for (service, words) in [("the forward", "the connection with"), ("HTTP", "the request to")] {
        let mut client = proxy.connect(service);
        client.write_all(GET).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let silent = accept(&server);
        io::read_to_string(&silent).unwrap();
        reset(client);
        proxy.wait_for(&format!("{words} 10.0.0.1:80 ended"));
        // For the hub, that reset comes from the tunnel after a FIN.
        hub.wait_for("left after its last byte");
        hub.log.clear();
    }
}

#[test]
fn a_client_that_leaves_in_a_blocked_upload_gives_up_its_place() {
    let folder = Folder::new();
    let (_hub, server) = start_hub_and_server(&folder);
    let mut proxy = Proxy::start(&mut folder.command("proxy -c client.conf -v debug --http 0"));
    for answer in ["", "HTTP/1.1 200 OK\r\n\r\n"] {
        let mut client = proxy.connect("HTTP");
        client
            .write_all(b"PUT http://10.0.0.1/ HTTP/1.1\r\nContent-Length: 9000000000\r\n\r\n")
            .unwrap();
        let mut deaf = accept(&server);
        deaf.write_all(answer.as_bytes()).unwrap();
        client.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
        while client.write(&[0; 1 << 16]).is_ok() {}
        reset(client);
        proxy.wait_for("the request to 10.0.0.1:80 ended");
        proxy.log = proxy.log.replace("ended", "");
    }
}

#[test]
fn datagrams_wait_for_their_own_name_and_for_no_other() {
    let folder = Folder::new();
    let dns = udp_socket();
    let _hub = start_hub_with(&folder, &format!("--expose 53={}/udp", dns.local_addr().unwrap()));
    folder.write("client.conf", &(folder.read("client.conf") + "[Interface]\nDNS = 10.0.0.1"));
    let line = "proxy -c client.conf --socks5 0 --forward 0=echo.test:7/udp";
    let mut proxy = Proxy::start(&mut folder.command(line));
    let mut association = proxy.connect("SOCKS5");
    let reply = ask(&mut association, &[5, 1, 0, 5, 3, 0, 1, 0, 0, 0, 0, 0, 0], 12);
    let relay = SocketAddr::from(([127, 0, 0, 1], u16::from_be_bytes([reply[10], reply[11]])));
    let by_name = |number| [b"\0\0\0\x03\x09echo.test\0\x07", &[number][..]].concat();
    let by_address = |number| vec![0, 0, 0, 1, 10, 0, 0, 1, 0, 7, number];

    let (socks, forwarded) = (udp_socket(), udp_socket());
    for number in 0..100 {
        socks.send_to(&by_name(number), relay).unwrap();
    }
    forwarded.send_to(b"first", proxy.address("UDP forward")).unwrap();
    // More than is held, to a port that does not answer.
    let large = [&b"\0\0\0\x03\x09sink.test\0\x09"[..], &[0; 8000]].concat();
    for _ in 0..40 {
        socks.send_to(&large, relay).unwrap();
        assert_eq!(ask_udp(&socks, &by_address(200), relay), by_address(200));
    }
    proxy.wait_for("cannot reach sink.test:9: too much waits for a lookup");

    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, source)) = dns.recv_from(&mut query) {
            (query[2], query[7]) = (0x81, 1);
            let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 10, 0, 0, 1];
            dns.send_to(&[&query[..length], &record].concat(), source).unwrap();
        }
    });
    let mut buffer = [0; 100];
    for number in 0..100 {
        let length = socks.recv(&mut buffer).unwrap();
        assert_eq!(buffer[..length], by_address(number));
    }
    assert_eq!(ask_udp(&socks, &by_name(100), relay), by_address(100));
    assert_eq!(ask_udp(&forwarded, b"second", proxy.address("UDP forward")), b"first");
}

#[test]
fn a_clients_host_name_starts_no_line_in_the_log() {
    let folder = Folder::new();
    let _hub = start_hub(&folder);
    let mut proxy = Proxy::start(&mut folder.command("proxy -c client.conf --socks5 0"));
    ask(&mut proxy.connect("SOCKS5"), b"\x05\x01\0\x05\x01\0\x03\x08a\nforged\0\x07", 12);
    proxy.wait_for("forged");
    assert!(proxy.log.contains(r"cannot reach a\nforged:7"), "{}", proxy.log);
}

#[test]
fn settings_that_will_disappoint_are_named_at_the_start() {
    let folder = Folder::new();
    let hub = start_hub(&folder);
    assert!(!hub.log.contains("WARN"), "{}", hub.log);
    let file = "WGConfig = client.conf\n[Socks5]\nBindAddress = 0\nUsername = ann\n";
    folder.write("proxy.conf", &format!("{file}Password = $SECRET"));
    let mut empty = Proxy::spawn(folder.command("proxy -c proxy.conf").env("SECRET", ""));
    empty.wait_for("proxy.conf:5: Password names a variable that is unset, empty");
    assert_eq!(empty.child.wait().unwrap().code(), Some(1));

    folder.write("proxy.conf", file);
    let line = "proxy -c proxy.conf --expose 80=1 --forward 0=10.1.0.1:80 --forward 0=wiki:80";
    let log = Proxy::start(&mut folder.command(line)).log.clone();
    for words in
        ["Username has no Password", "no PersistentKeepalive", "no peer has 10.1.0.1", "set DNS"]
    {
        assert!(log.contains(words), "{log}");
    }
    folder.write("client.conf", &(folder.read("client.conf") + "PersistentKeepalive = 25"));
    let mut proxy = Proxy::start(&mut folder.command("proxy -c client.conf --expose 80=1"));
    assert!(!proxy.log.contains("WARN"), "{}", proxy.log);

    folder.write("client.conf", &(folder.read("client.conf") + "\n[Interface]\nDNS = 10.0.0.1"));
    kill_process(Pid::from_child(&proxy.child), Signal::HUP).unwrap();
    proxy.wait_for("takes effect only when the proxy is restarted");
    folder.write("client.conf", &(folder.read("client.conf") + "\n[http]\nPassword = a"));
    Proxy::start(&mut folder.command("proxy -c proxy.conf")).wait_for("[http] is ignored");
}
