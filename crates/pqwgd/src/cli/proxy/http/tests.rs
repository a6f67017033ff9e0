use proptest::prelude::*;

use super::*;

fn passed_on(head: &str) -> (String, String, Body) {
    let request = Request::parse(head.as_bytes(), None).unwrap();
    let (head, body) = request.plain.unwrap();
    (request.target.to_string(), String::from_utf8(head).unwrap(), body)
}

#[test]
fn a_server_gets_nothing_that_was_meant_for_the_proxy() {
    let (target, head, body) = passed_on(
        "POST http://ann@wiki.test?q=1 HTTP/1.1\r\nhost: other.test\r\n\
         Proxy-Authorization: Basic eA==\r\n\
         Connection: X-Hop, Content-Length\r\nx-hop: 1\r\nContent-Length: 3\r\nAccept: */*\r\n\r\n",
    );
    assert_eq!((target.as_str(), body), ("wiki.test:80", Body::Length(3)));
    assert_eq!(
        head,
        "POST /?q=1 HTTP/1.1\r\nHost: wiki.test\r\nContent-Length: 3\r\nAccept: */*\r\n\
         Connection: close\r\n\r\n"
    );
    assert_eq!(passed_on("GET http://[fd00::1]/ HTTP/1.0\n\n").0, "[fd00::1]:80");
    assert_eq!(passed_on("GET http://[fd00::1]:81/ HTTP/1.0\n\n").0, "[fd00::1]:81");
}

#[test]
fn an_unclear_request_is_refused() {
    for head in [
        "GET / HTTP/1.1\r\n",
        "GET https://wiki.test/ HTTP/1.1\r\n",
        "GET http://wiki.test:0/ HTTP/1.1\r\n",
        "CONNECT wiki.test HTTP/1.1\r\n",
        "PUT http://a/ HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n",
        "PUT http://a/ HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n",
        "PUT http://a/ HTTP/1.1\r\nContent-Length: +1\r\n",
        "PUT http://a/ HTTP/1.1\r\nTransfer-Encoding: gzip\r\n",
        "\r\n",
    ] {
        let refusal = Request::parse(format!("{head}\r\n").as_bytes(), None).err();
        assert_eq!(refusal.map(|it| it.status), Some("400 Bad Request"), "{head}");
    }
}

#[tokio::test]
async fn a_body_is_copied_up_to_its_end() {
    let chunks = "3;x=y\r\nabc\r\n0\r\nDigest: 1\r\n\r\n";
    for (body, text) in [(Body::Chunked, chunks), (Body::Length(3), "abc")] {
        let (input, mut output) = (format!("{text}GET http://next/"), Vec::new());
        copy_body(&mut input.as_bytes(), &mut output, body).await.unwrap();
        assert_eq!(output, text.as_bytes());
        let cut_short = &text.as_bytes()[..text.len() - 1];
        assert!(copy_body(&mut &*cut_short, &mut sink(), body).await.is_err());
    }
}

#[tokio::test]
async fn a_head_has_a_limit() {
    let endless = read_head(&mut tokio::io::repeat(b'a')).await;
    assert_eq!(endless.unwrap_err().kind(), ErrorKind::InvalidData);
    let long = format!("GET {} HTTP/1.1\r\n\r\n", "a".repeat(10_000));
    let (head, after) = read_head(&mut format!("{long}rest").as_bytes()).await.unwrap();
    assert_eq!((&head[..], &after[..]), (long.as_bytes(), &b"rest"[..]));
}

proptest! {
    #[test]
    fn no_other_authorization_is_admitted(url in "[!-~]{1,20}", value in "(Basic )?[ -~]{0,20}") {
        let credentials = Credentials::new(b"ann", b"secret").unwrap();
        let head = format!("GET {url} HTTP/1.1\r\nProxy-Authorization: {value}\r\n\r\n");
        prop_assert!(Request::parse(head.as_bytes(), Some(&credentials)).is_err());
    }
}
