//! One HTTP request at a time.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::process::{command, run};
use super::wait::TIME_LIMIT;

#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    pub body: String,
}

impl HttpResponse {
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("not JSON ({error}): {self:?}"),
        }
    }

    fn parse(text: &str) -> io::Result<Self> {
        if let Some((head, body)) = text.split_once("\r\n\r\n")
            && let Some(status) = head.split(' ').nth(1)
            && let Ok(status) = status.parse()
        {
            let body = body.to_owned();
            return Ok(Self { status, body });
        }
        Err(io::Error::other(format!("not an HTTP response: {text:?}")))
    }
}

pub fn http(server: SocketAddr, method: &str, path: &str, body: &str) -> io::Result<HttpResponse> {
    let mut stream = TcpStream::connect_timeout(&server, TIME_LIMIT)?;
    stream.set_read_timeout(Some(TIME_LIMIT))?;
    // Version 1.0 rules out chunks, so the body ends where the connection does.
    let request = format!(
        "{method} {path} HTTP/1.0\r\nHost: {server}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    HttpResponse::parse(&text)
}

/// Like [`http`], from behind a command prefix. Needs `curl` unless the prefix is empty.
pub(super) fn http_via(
    prefix: &[String],
    server: SocketAddr,
    method: &str,
    path: &str,
    body: &str,
) -> io::Result<HttpResponse> {
    if prefix.is_empty() {
        return http(server, method, path, body);
    }
    let curl = run(command(prefix, "curl")
        .args(["-q", "-gisS", "--http1.0", "--noproxy", "*"])
        .args(["--max-time", &TIME_LIMIT.as_secs().to_string()])
        .args(["--request", method, "--data-raw", body])
        .arg(format!("http://{server}{path}")));
    if !curl.success() {
        return Err(io::Error::other(curl.stderr));
    }
    HttpResponse::parse(&curl.stdout)
}
