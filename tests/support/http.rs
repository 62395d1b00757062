//! One HTTP request at a time.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::process::{command, run};
use super::wait::TIME_LIMIT;

#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    /// The status line and the headers.
    pub head: String,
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

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(':'));
        let (_, value) = headers.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.trim())
    }

    fn parse(text: &str) -> io::Result<Self> {
        let parts = text.split_once("\r\n\r\n").and_then(|(head, body)| {
            Some(Self {
                status: head.split(' ').nth(1)?.parse().ok()?,
                head: head.to_owned(),
                body: body.to_owned(),
            })
        });
        parts.ok_or_else(|| io::Error::other(format!("not an HTTP response: {text:?}")))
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

/// The same from behind a command prefix, which takes `curl` unless the prefix is empty.
pub fn http_via(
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
