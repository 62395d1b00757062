//! Just enough HTTP for Consul's API and dnsgate's metrics.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Longer than Consul holds a write while it has no leader.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The body of the reply, which must have status 200. HTTP/1.0 keeps it from being chunked.
pub fn request(server: SocketAddr, method: &str, path: &str, body: &str) -> Result<String> {
    let mut stream = TcpStream::connect(server)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let request = format!(
        "{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let (head, body) = reply
        .split_once("\r\n\r\n")
        .with_context(|| format!("no reply to {method} {path}"))?;
    ensure!(
        head.split(' ').nth(1) == Some("200"),
        "{method} {path} failed: {reply}"
    );
    Ok(body.to_owned())
}
