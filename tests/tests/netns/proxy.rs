//! `pqwgd proxy` as nobody, with no TUN device, and real clients.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use pqwg_tests::{Host, PATIENCE, Pair, Process, connect, raise_descriptor_limit, wait_until};

const NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";
const PROXY: &str = "/run/home/pqwgd proxy --config /run/home/wg0.conf";
const CURL: &str = "curl -q --silent --show-error --fail --max-time 50 --noproxy ''";

/// The hub is `a` and the client is `b`. Behind the hub is `office.test`.
struct World {
    _daemons: [Process; 2],
    office: Host,
    pair: Pair,
}

impl World {
    fn new() -> World {
        let (pair, office) = (Pair::new("l3-mlkem768"), Host::new("office"));
        let (hub, client) = (&pair.a, &pair.b);
        connect((hub, "lan", "10.1.0.1/24 fd01::1/64"), (&office, "lan", "10.1.0.2/24 fd01::2/64"));
        hub.forward();
        office.run("ip route add default via 10.1.0.1; ip route add default via fd01::1");
        let daemon = hub.start_pqwgd("wg0", pair.a_conf());
        let dns = hub.spawn(
            "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/test/ \
             --host-record=office.test,10.1.0.2,fd01::2 --host-record=six.test,fd01::2",
        );
        dns.wait_for_log("started");

        let conf = pair.b_conf().set("AllowedIPs", "10.1.0.0/24, fd01::/64");
        client.write_conf("wg0", conf.set_interface("DNS", "10.0.0.1, test"));
        client.run(
            "install -d -o 65534 /run/home
             install -o 65534 -m 600 wg0.conf /run/home
             install \"$(command -v pqwgd)\" /run/home
             mount -t tmpfs tmpfs /dev/net",
        );
        World { _daemons: [daemon, dns], office, pair }
    }

    fn start_proxy(&self, options: &str) -> Process {
        let mut command = self.pair.b.command("bash");
        command.args(["-c", &format!("exec {NOBODY} {PROXY} {options}")]);
        self.pair.b.start_until_ready(&mut command)
    }

    #[track_caller]
    fn as_nobody(&self, line: &str) -> String {
        self.pair.b.run(&format!("cd /run/home; {NOBODY} {line}"))
    }
}

/// Answers a request that has a body with that body, and any other with its head.
fn serve_http(host: &Host, address: &str) {
    let answer = |mut stream: TcpStream| {
        let (mut reader, mut head) = (BufReader::new(stream.try_clone()?), String::new());
        while reader.read_line(&mut head)? > 2 {}
        if head.contains("100-continue") {
            stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        let length = head.lines().find_map(|it| it.strip_prefix("Content-Length: ")?.parse().ok());
        let mut body = length.map_or(head.clone().into_bytes(), |length| vec![0; length]);
        reader.read_exact(&mut body[..length.unwrap_or(0)])?;
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len())?;
        stream.write_all(&body)?;
        io::copy(&mut reader, &mut io::sink())
    };
    let listener = host.enter(|| TcpListener::bind(address)).unwrap();
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| _ = thread::spawn(move || answer(stream)));
    });
}

#[test]
#[ignore = "needs root"]
fn curl_reaches_a_host_behind_the_hub_and_nothing_goes_around_the_tunnel() {
    let world = World::new();
    let (hub, client) = (&world.pair.a, &world.pair.b);
    serve_http(&world.office, "[::]:80");
    // The office's own MTU is as usual, so only the hub's ICMP errors tell of this.
    hub.run(
        "ip route add 10.1.0.2 dev lan mtu lock 1300
         ip route add fd01::2 dev lan mtu lock 1300",
    );
    // The client has a way to the office and a resolver of its own, for a leak to take.
    client.run("ip route add default via 192.0.2.1; echo nameserver 192.0.2.1 > /etc/resolv.conf");
    client.run("head -c 3M /dev/urandom > /run/home/data");
    let (before, capture) = (client.snapshot(), client.capture("eth0"));
    let proxy = world.start_proxy("--socks5 1080 --http 8080 --forward 8000=office.test:80");

    for way in [
        "-x socks5h://127.0.0.1:1080 http://office.test",
        "-x socks5h://127.0.0.1:1080 http://six",
        "-x socks5://127.0.0.1:1080 http://[fd01::2]",
        "-x http://127.0.0.1:8080 http://office.test",
        "-x http://127.0.0.1:8080 --proxytunnel http://six.test",
        "http://127.0.0.1:8000",
    ] {
        assert!(world.as_nobody(&format!("{CURL} {way}/page")).starts_with("GET /page HTTP/1.1"));
        world.as_nobody(&format!("{CURL} --data-binary @data {way}/ | cmp - data"));
    }
    let two = world.as_nobody(&format!("{CURL} -x 127.0.0.1:8080 http://office/ http://six/"));
    assert!(two.contains("Host: office") && two.contains("Host: six") && !two.contains("Proxy"));
    for (url, words) in [
        ("nobody.test", "has no address"),
        ("192.0.2.1", "AllowedIPs"),
        ("office.test:81", "refused"),
    ] {
        let page = world.as_nobody(&format!("{CURL} --no-fail -x 127.0.0.1:8080 http://{url}/"));
        assert!(page.contains(words), "{url}: {page}");
    }
    assert!(hub.can_ping("10.0.0.2") && hub.can_ping("-s 1300 fd00::2"));

    let is_icmpv6 = |protocol| [0, 58].contains(&protocol);
    let mut sent =
        capture.packets().into_iter().filter(|it| it.outgoing && !is_icmpv6(it.protocol));
    assert!(sent.clone().count() > 0 && sent.all(|packet| packet.is_udp(51820)));
    client.assert_unchanged(&before);
    assert!(proxy.stop().success());
}

#[test]
#[ignore = "needs root"]
fn ssh_logs_in_through_standard_io() {
    let world = World::new();
    let (client, office) = (&world.pair.b, &world.office);
    world.as_nobody("ssh-keygen -q -t ed25519 -N '' -f key");
    office.write("/run/authorized", client.read("/run/home/key.pub"));
    office.run(
        "mkdir -p /run/sshd; ssh-keygen -q -t ed25519 -N '' -f /run/host; chmod 644 /run/authorized
         echo 'guest:*:61234:61234::/:/bin/sh' >> /etc/passwd",
    );
    let sshd = office.spawn(
        "/usr/sbin/sshd -D -e -f /dev/null -h /run/host -o AuthorizedKeysFile=/run/authorized",
    );
    sshd.wait_for_log("listening");
    client.write("/run/home/known", format!("office.test {}", office.read("/run/host.pub")));
    client.run("chmod 644 /run/home/known; head -c 3M /dev/urandom > /run/home/data");

    let ssh = format!(
        "env SHELL=/bin/sh ssh -F /dev/null -i key -o BatchMode=yes -o UserKnownHostsFile=known \
         -o ProxyCommand='{PROXY} --stdio %h:%p' guest@office.test"
    );
    assert!(
        world.as_nobody(&format!("{ssh} 'echo $SSH_CONNECTION' 2>&1")).starts_with("10.0.0.2 ")
    );
    world.as_nobody(&format!("{ssh} cat < data | cmp - data"));
}

#[test]
#[ignore = "needs root"]
fn ports_are_exposed_and_open_listeners_draw_a_warning() {
    let world = World::new();
    let (hub, client) = (&world.pair.a, &world.pair.b);
    serve_http(client, "127.0.0.1:3000");
    serve_http(&world.office, "[::]:80");
    let guarded = "[Socks5]\nBindAddress = :1081\nUsername = ann\nPassword = secret\n\
                   [http]\nBindAddress = :8081\nUsername = ann\nPassword = secret";
    client.run(&format!("echo '{guarded}' >> /run/home/wg0.conf"));
    let proxy = world.start_proxy("--socks5 :1080 --expose 80=3000 --forward 5353=10.0.0.1:53/udp");
    proxy.wait_for_log("SOCKS5 on 0.0.0.0:1080 has no password");
    proxy.wait_for_log("the proxy is ready");
    assert_eq!(proxy.log().matches("no password").count(), 1);

    assert_eq!(world.as_nobody("dig +short -p 5353 @127.0.0.1 office.test"), "10.1.0.2\n");
    for address in ["10.0.0.2", "[fd00::2]"] {
        assert!(world.office.run(&format!("{CURL} http://{address}/in")).starts_with("GET /in"));
    }
    for (scheme, port) in [("socks5h", 1081), ("http", 8081)] {
        let fetch =
            |pair| hub.try_run(&format!("{CURL} -x {scheme}://{pair}192.0.2.2:{port} office"));
        assert!(!fetch("").success() && !fetch("ann:wrong@").success());
        let page = fetch("ann:secret@").stdout;
        assert!(page.starts_with("GET / ") && !page.contains("Authorization"), "{page}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_thousand_idle_connections_take_little_memory_and_end_with_the_proxy() {
    raise_descriptor_limit();
    let world = World::new();
    let listener = world.office.enter(|| TcpListener::bind("10.1.0.2:7")).unwrap();
    let proxy = world.start_proxy("--forward 7000=10.1.0.2:7");
    let open = |_| {
        let mut client = TcpStream::connect("127.0.0.1:7000").unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(b"?").unwrap();
        let (mut server, _) = listener.accept().unwrap();
        server.read_exact(&mut [0]).unwrap();
        server.write_all(b"!").unwrap();
        client.read_exact(&mut [0]).unwrap();
        (client, server)
    };
    let mut connections = world.pair.b.enter(|| vec![open(0)]);
    let before = proxy.memory();
    connections.extend(world.pair.b.enter(|| (1..1000).map(open).collect::<Vec<_>>()));
    assert!(proxy.memory() - before < 35 << 20, "{before}, then {}", proxy.memory());

    connections.truncate(1);
    wait_until("closed connections give their memory back", || {
        world.pair.b.run("ss -Htn state established '( sport = 7000 )'").lines().count() == 1
            && proxy.memory() < before + (10 << 20)
    });
    assert!(proxy.stop().success());
    let (client, server) = &mut connections[0];
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    for end in [client, server] {
        assert_eq!(end.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
