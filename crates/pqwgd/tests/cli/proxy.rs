//! `proxy`, with a second one as its hub, on loopback.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;
use std::{io, thread};

use pqwgd::Suite;

use crate::Folder;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

struct Proxy {
    child: Child,
    stderr: BufReader<ChildStderr>,
    log: String,
}

impl Proxy {
    fn start(command: &mut Command) -> Proxy {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let mut proxy = Proxy { child, stderr, log: String::new() };
        proxy.wait_for("the proxy is ready");
        proxy
    }

    fn wait_for(&mut self, words: &str) {
        while !self.log.contains(words) {
            assert!(self.stderr.read_line(&mut self.log).unwrap() > 0, "{}", self.log);
        }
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
    Proxy::start(&mut folder.command(&line))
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
        "proxy.conf:8: [http] has no key Pasword",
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
        ("[Socks5]\nBindAddress = 0\n[Interface]\nMTU = 1", "proxy.conf:4: MTU"),
    ] {
        folder.write("proxy.conf", text);
        folder.fail("proxy -c proxy.conf --http 0", 1, words);
    }
    folder.fail("proxy -c client.conf", 2, "give --socks5");
    folder.fail("proxy -c client.conf --forward 80", 2, "write it like");
    folder.fail("proxy -c client.conf --forward 80=wiki", 2, "the port is missing");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!("proxy -c client.conf --http {}", taken.local_addr().unwrap());
    folder.fail(&line, 1, "cannot listen on 127.0.0.1");
}
