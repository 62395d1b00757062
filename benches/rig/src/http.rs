//! Just enough HTTP for Consul's API and dnsgate's metrics.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};

/// Where the rig's requests come from, which tells them apart from a subject's.
pub const SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 99);
/// Longer than Consul holds a write while it has no leader.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The body of the reply, which must have status 200. HTTP/1.0 keeps the body from being chunked.
pub fn request(server: SocketAddr, method: &str, path: &str, body: &str) -> Result<String> {
    let mut stream = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    stream.bind(&SocketAddr::from((SOURCE, 0)).into())?;
    stream.connect(&server.into())?;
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

/// The sum of the samples on a Prometheus page that are of `metric` and have `label`, which may be empty.
pub fn sum_samples(page: &str, metric: &str, label: &str) -> Result<f64> {
    let mut sum = 0.0;
    for (series, value) in page.lines().filter_map(|line| line.rsplit_once(' ')) {
        if series.split('{').next() == Some(metric) && series.contains(label) {
            sum += value.parse::<f64>()?;
        }
    }
    Ok(sum)
}
