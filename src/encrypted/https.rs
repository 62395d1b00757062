//! DNS over HTTPS (RFC 8484), on HTTP/2.
//!
//! Each request is one stream: a GET with the query in `?dns=`, or a POST with the query as its body. Any DNS reply
//! has status 200, and only a request that never reaches DNS gets another status, with the reason as plain text. A client
//! of HTTP/1 gets 505. A closing connection sends GOAWAY, and answers the requests that it has already taken.

use std::{pin::pin, time::Instant};

use axum::{
    body::Bytes,
    http::{HeaderValue, Method, Request, Response, StatusCode, header},
};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, FuturesUnordered},
};
use h2::{RecvStream, server::SendResponse};
use hickory_server::net::{NetError, h2::message_from, http::fetch_body};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncBufReadExt;

use super::{CLOSING_GRACE, EncryptedClient};
use crate::{
    listen::{TlsStream, connections::Charge},
    worker::Reply,
};

/// Unanswered queries on one connection. Further ones wait their turn.
const QUERIES_PER_CONNECTION: usize = 32;
const DNS_MESSAGE: &str = "application/dns-message";
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";
/// How every HTTP/2 connection begins (RFC 9113 section 3.4).
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
const MAX_HEADER_BYTES: u32 = 16 * 1024;
/// A body keeps its part of the window until it is whole. The window caps a connection's memory, and exceeds the
/// largest DNS message so that an oversized body is refused instead of stalling.
const WINDOW_BYTES: u32 = 128 * 1024;
/// How much of an oversized body is read and dropped, in frames of up to 16 KiB.
const MAX_DISCARDED_FRAMES: usize = 64;

/// The response to a request that is refused before DNS sees it.
struct HttpRefusal {
    status: StatusCode,
    reason: String,
}

impl HttpRefusal {
    fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { status, reason }
    }
}

impl From<NetError> for HttpRefusal {
    fn from(error: NetError) -> Self {
        let status = match error {
            NetError::RequestTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error.to_string())
    }
}

pub(super) async fn serve_client(
    stream: &mut TlsStream,
    client: &EncryptedClient,
) -> anyhow::Result<()> {
    // The first bytes decide, since a client of either version may leave out ALPN.
    let first = stream.fill_buf().await?;
    if first.starts_with(HTTP2_PREFACE) || HTTP2_PREFACE.starts_with(first) {
        serve_http2(stream, client).await
    } else {
        refuse_http1(stream).await
    }
}

async fn refuse_http1(stream: &mut TlsStream) -> anyhow::Result<()> {
    let refuse = service_fn(|_| async {
        Response::builder()
            .status(StatusCode::HTTP_VERSION_NOT_SUPPORTED)
            .header(header::CONTENT_TYPE, PLAIN_TEXT)
            .body(String::from(
                "DNS over HTTPS needs HTTP/2 here; turn that on in the client or proxy\n",
            ))
    });
    // hyper needs no timeout of its own, since the connection's idle timeout applies.
    http1::Builder::new()
        .header_read_timeout(None)
        .keep_alive(false)
        .max_buf_size(MAX_HEADER_BYTES as usize)
        .serve_connection(TokioIo::new(stream), refuse)
        .await?;
    Ok(())
}

async fn serve_http2(stream: &mut TlsStream, client: &EncryptedClient) -> anyhow::Result<()> {
    let mut connection = h2::server::Builder::new()
        .max_concurrent_streams(QUERIES_PER_CONNECTION as u32)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .handshake(stream)
        .await?;
    let mut unanswered = FuturesUnordered::new();
    let mut closing = pin!(client.permit.closing());
    let mut closing_since: Option<Instant> = None;
    loop {
        tokio::select! {
            // Polling the connection between responses gives each a TLS record of its own, which dnsperf needs.
            biased;
            // GOAWAY tells the client which of its requests will still be answered.
            () = &mut closing, if closing_since.is_none() => {
                closing_since = Some(Instant::now());
                connection.graceful_shutdown();
            }
            request = connection.accept() => {
                let Some((request, mut responder)) = request.transpose()? else { return Ok(()) };
                let ignores_goaway = closing_since.is_some_and(|since| since.elapsed() > CLOSING_GRACE);
                // A cancelled stream frees its place in HTTP/2 while its query still waits on a worker.
                if unanswered.len() < 2 * QUERIES_PER_CONNECTION && !ignores_goaway {
                    unanswered.push(respond(request, responder, client));
                } else {
                    responder.send_reset(h2::Reason::REFUSED_STREAM);
                }
            }
            // A stream that fails leaves the others alone.
            Some(_) = unanswered.next() => {}
        }
    }
}

async fn respond(
    request: Request<RecvStream>,
    mut responder: SendResponse<Bytes>,
    client: &EncryptedClient,
) -> anyhow::Result<()> {
    let wants_body = request.method() != Method::HEAD;
    let (status, content_type, body) = match answer(request, client).await {
        Ok(reply) => (StatusCode::OK, DNS_MESSAGE, Bytes::from_owner(reply)),
        Err(HttpRefusal { status, reason }) => (status, PLAIN_TEXT, format!("{reason}\n").into()),
    };
    let mut response = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, content_type)
        .header(header::CONTENT_LENGTH, body.len())
        // No HTTP cache may keep an answer past its TTL, which for Consul is usually 0.
        .header(header::CACHE_CONTROL, "max-age=0");
    if status == StatusCode::METHOD_NOT_ALLOWED {
        response = response.header(header::ALLOW, "GET, POST");
    }
    let mut stream = responder.send_response(response.body(())?, !wants_body)?;
    if wants_body {
        stream.send_data(body, true)?;
    }
    Ok(())
}

async fn answer(
    request: Request<RecvStream>,
    client: &EncryptedClient,
) -> Result<Reply, HttpRefusal> {
    let query = read_query(request, client).await?;
    match client.resolve(query).await {
        Some(reply) => Ok(reply),
        None => Err(HttpRefusal::new(StatusCode::BAD_REQUEST, "not a DNS query")),
    }
}

/// The request is charged to the memory budget while it is read.
async fn read_query(
    mut request: Request<RecvStream>,
    client: &EncryptedClient,
) -> Result<Vec<u8>, HttpRefusal> {
    let mut charge = client.permit.charge();
    charge.set(head_bytes(&request));
    // A reply ahead of the body's end resets the stream, and curl then reports the reset in place of the status.
    let body = read_body(request.body_mut(), &mut charge).await?;
    check_head(&request, &client.https_path)?;
    // hickory wants both in one spelling. Accept may be disregarded when there is one type (RFC 9110 section 12.5.1).
    for name in [header::CONTENT_TYPE, header::ACCEPT] {
        request
            .headers_mut()
            .insert(name, HeaderValue::from_static(DNS_MESSAGE));
    }
    let request = request.map(|_| stream::iter([Ok(body)]));
    let query = message_from(None, client.https_path.clone(), request).await?;
    Ok(query.into())
}

/// The size of a request's headers and target.
fn head_bytes(request: &Request<RecvStream>) -> usize {
    let headers = request.headers().iter();
    let mut bytes = headers
        .map(|(name, value)| name.as_str().len() + value.len())
        .sum();
    if let Some(target) = request.uri().path_and_query() {
        bytes += target.as_str().len();
    }
    bytes
}

/// hickory also checks the path, the method and the content type, but has one kind of error for all three.
fn check_head(request: &Request<RecvStream>, path: &str) -> Result<(), HttpRefusal> {
    if request.uri().path() != path {
        return Err(HttpRefusal::new(
            StatusCode::NOT_FOUND,
            format!("DNS is served at {path}"),
        ));
    }
    let content_type = request.headers().get(header::CONTENT_TYPE);
    match *request.method() {
        Method::GET => Ok(()),
        Method::POST if content_type.is_some_and(is_dns_message) => Ok(()),
        Method::POST => Err(HttpRefusal::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            format!("send {DNS_MESSAGE}"),
        )),
        _ => Err(HttpRefusal::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "use GET or POST",
        )),
    }
}

/// A media type has no case, and may be followed by parameters (RFC 9110 section 8.3.1).
fn is_dns_message(content_type: &HeaderValue) -> bool {
    let media_type = content_type
        .as_bytes()
        .split(|&byte| byte == b';')
        .next()
        .unwrap_or_default();
    media_type
        .trim_ascii()
        .eq_ignore_ascii_case(DNS_MESSAGE.as_bytes())
}

async fn read_body(stream: &mut RecvStream, charge: &mut Charge) -> Result<Bytes, NetError> {
    let frames = (&mut *stream).inspect_ok(|frame| charge.add(frame.len()));
    match fetch_body(frames, None).await {
        Ok(body) => Ok(body.into()),
        Err(error) => {
            discard_body(stream).await;
            Err(error)
        }
    }
}

/// Lets the client finish sending a refused body, so that the client goes on to read the status.
async fn discard_body(stream: &mut RecvStream) {
    for _ in 0..MAX_DISCARDED_FRAMES {
        let window = stream.flow_control();
        if window.release_capacity(window.used_capacity()).is_err() {
            return;
        }
        let Some(Ok(_)) = stream.data().await else {
            return;
        };
    }
}
