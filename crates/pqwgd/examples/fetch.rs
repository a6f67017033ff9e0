//! Fetches a page through a tunnel, with no root: `fetch wg0.conf http://wiki.internal/`.

use http_body_util::BodyExt;
use hyper::{Request, Uri, client::conn::http1};
use hyper_util::rt::TokioIo;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |index| std::env::args().nth(index).ok_or("usage: fetch FILE URL");
    let url: Uri = argument(2)?.parse()?;
    let host = url.authority().ok_or("the URL has no host")?;

    let (tunnel, sockets) = pqwgd::Tunnel::from_file(argument(1)?).start_with_sockets().await?;
    let stream = sockets.connect_to_host(host.host(), host.port_u16().unwrap_or(80)).await?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);

    let path = url.path_and_query().map_or("/", |path| path.as_str());
    let request = Request::get(path).header("Host", host.as_str()).body(String::new())?;
    let page = sender.send_request(request).await?.collect().await?.to_bytes();
    print!("{}", String::from_utf8_lossy(&page));
    Ok(tunnel.shutdown().await?)
}
