//! The heads of HTTP messages: what they ask, and what of them is passed on (RFC 9110, 7.6).

use std::fmt::Display;
use std::io::{self, ErrorKind};

use base64ct::{Base64, Encoding};
use httparse::{EMPTY_HEADER, Header, Status};
use zeroize::Zeroizing;

use super::invalid;
use crate::cli::proxy::address::HostPort;
use crate::cli::proxy::credentials::Credentials;

const MAX_HEADERS: usize = 256;
/// These concern one connection, as do those that `Connection` lists.
const HOP_BY_HOP: [&str; 7] = [
    "Connection",
    "Keep-Alive",
    "Proxy-Authenticate",
    "Proxy-Authorization",
    "Proxy-Connection",
    "TE",
    "Upgrade",
];
/// Bodies are passed on as they are, so these must be too.
const FRAMING: [&str; 2] = ["Content-Length", "Transfer-Encoding"];

const NEEDS_PASSWORD: &str = "407 Proxy Authentication Required";
const NO_PASSWORD: &str = "this proxy needs a user name and password";

pub struct Request {
    pub target: HostPort,
    /// The head for the server, unless the request is CONNECT.
    pub plain: Option<(Vec<u8>, Body)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Length(u64),
    Chunked,
}

pub struct Response {
    pub head: Vec<u8>,
    /// Otherwise it is like `100 Continue`, and another follows.
    pub is_final: bool,
}

#[derive(Debug)]
pub struct Refusal {
    pub status: &'static str,
    pub why: String,
}

impl Request {
    pub fn parse(head: &[u8], credentials: Option<&Credentials>) -> Result<Request, Refusal> {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let status = request.parse(head).map_err(Refusal::bad_request)?;
        let (Status::Complete(_), Some(method), Some(url), Some(version)) =
            (status, request.method, request.path, request.version)
        else {
            return Err(Refusal::bad_request("the request is empty"));
        };
        let headers = &*request.headers;
        if let Some(credentials) = credentials {
            authenticate(headers, credentials)?;
        }
        if method == "CONNECT" {
            return Ok(Request { target: url.parse().map_err(Refusal::bad_request)?, plain: None });
        }
        let (authority, path) = split_url(url).ok_or_else(|| {
            Refusal::bad_request("this is a proxy: ask for an http:// URL, or use CONNECT")
        })?;
        let target = authority.parse().or_else(|_| format!("{authority}:80").parse());
        let target = target.map_err(Refusal::bad_request)?;
        let slash = if path.starts_with('/') { "" } else { "/" };
        let start = format!("{method} {slash}{path} HTTP/1.{version}\r\nHost: {authority}\r\n");
        let others = end_to_end(headers).filter(|header| !is(header, "Host"));
        Ok(Request { target, plain: Some((assemble(start, others, true), body(headers)?)) })
    }
}

impl Response {
    pub fn parse(head: &[u8]) -> io::Result<Response> {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        let (Ok(Status::Complete(_)), Some(version), Some(code)) =
            (response.parse(head), response.version, response.code)
        else {
            return Err(invalid("the server's answer is not HTTP"));
        };
        let start = format!("HTTP/1.{version} {code} {}\r\n", response.reason.unwrap_or_default());
        let is_final = code >= 200;
        Ok(Response { head: assemble(start, end_to_end(response.headers), is_final), is_final })
    }
}

fn authenticate(headers: &[Header], credentials: &Credentials) -> Result<(), Refusal> {
    let refusal = |why: &str| Refusal { status: NEEDS_PASSWORD, why: why.to_owned() };
    let value = values(headers, "Proxy-Authorization").next().ok_or(refusal(NO_PASSWORD))?;
    let (scheme, encoded) = value.split_at(value.len().min("Basic ".len()));
    let mut room = Zeroizing::new(vec![0; encoded.len()]);
    let pair = Base64::decode(encoded.trim_ascii(), &mut room).unwrap_or_default();
    let mut parts = pair.splitn(2, |&byte| byte == b':');
    match (parts.next(), parts.next()) {
        (Some(user), Some(password))
            if scheme.eq_ignore_ascii_case(b"Basic ") && credentials.admit(user, password) =>
        {
            Ok(())
        }
        _ => Err(refusal("wrong user name or password")),
    }
}

/// The host and port, and what follows them.
fn split_url(url: &str) -> Option<(&str, &str)> {
    let (_, rest) = url.split_once("://").filter(|(it, _)| it.eq_ignore_ascii_case("http"))?;
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    Some((authority.rsplit('@').next()?, path))
}

/// Where we and the server might disagree on a request's end, it is refused.
fn body(headers: &[Header]) -> Result<Body, Refusal> {
    let [lengths, codings] = FRAMING.map(|name| values(headers, name).collect::<Vec<_>>());
    let body = match (&lengths[..], &codings[..]) {
        ([], []) => Some(Body::Length(0)),
        ([digits], []) if digits.iter().all(u8::is_ascii_digit) => {
            String::from_utf8_lossy(digits).parse().ok().map(Body::Length)
        }
        ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") => Some(Body::Chunked),
        _ => None,
    };
    body.ok_or_else(|| Refusal::bad_request("the length of the body is unclear"))
}

fn end_to_end<'h>(headers: &'h [Header<'h>]) -> impl Iterator<Item = &'h Header<'h>> {
    let listed = values(headers, "Connection").flat_map(|list| list.split(|&byte| byte == b','));
    let hop_by_hop: Vec<_> =
        listed.map(<[u8]>::trim_ascii).chain(HOP_BY_HOP.map(str::as_bytes)).collect();
    headers.iter().filter(move |header| {
        FRAMING.iter().any(|name| is(header, name))
            || !hop_by_hop.iter().any(|name| name.eq_ignore_ascii_case(header.name.as_bytes()))
    })
}

fn assemble<'h>(
    start: String,
    headers: impl Iterator<Item = &'h Header<'h>>,
    closes: bool,
) -> Vec<u8> {
    let mut head = start.into_bytes();
    for header in headers {
        head.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
    }
    if closes {
        head.extend(b"Connection: close\r\n");
    }
    head.extend(b"\r\n");
    head
}

fn values<'h>(headers: &'h [Header], name: &'h str) -> impl Iterator<Item = &'h [u8]> {
    headers.iter().filter(move |header| is(header, name)).map(|header| header.value)
}

fn is(header: &Header, name: &str) -> bool {
    header.name.eq_ignore_ascii_case(name)
}

impl Refusal {
    pub fn bad_request(why: impl Display) -> Refusal {
        Refusal { status: "400 Bad Request", why: why.to_string() }
    }

    pub fn bad_gateway(error: &io::Error) -> Refusal {
        let is_timeout = error.kind() == ErrorKind::TimedOut;
        let status = if is_timeout { "504 Gateway Timeout" } else { "502 Bad Gateway" };
        Refusal { status, why: error.to_string() }
    }

    pub fn is_challenge(&self) -> bool {
        self.why == NO_PASSWORD
    }

    pub fn to_response(&self) -> String {
        let Refusal { status, why } = self;
        let mut head = format!("HTTP/1.1 {status}\r\nConnection: close\r\n");
        if *status == NEEDS_PASSWORD {
            head += "Proxy-Authenticate: Basic realm=\"pqwgd\"\r\n";
        }
        let length = why.len() + 1;
        format!("{head}Content-Type: text/plain\r\nContent-Length: {length}\r\n\r\n{why}\n")
    }
}
