//! DNS over HTTPS (RFC 8484), on HTTP/2.

use std::sync::Arc;

use axum::{
    body::Bytes,
    http::{HeaderValue, Method, Request, Response, StatusCode, header},
};
use futures_util::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use h2::{RecvStream, server::SendResponse};
use hickory_server::net::{NetError, h2::message_from, http::fetch_body};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::{Client, QUERIES_PER_CONNECTION};

const DNS_MESSAGE: &str = "application/dns-message";
const MAX_HEADER_BYTES: u32 = 16 * 1024;
/// A body keeps its part of the window until it is whole. This caps a connection's memory, and exceeds the largest
/// DNS message so that an oversized body is refused instead of stalling.
const WINDOW_BYTES: u32 = 128 * 1024;
/// How much of an oversized body is read and dropped, in frames of up to 16 KiB.
const MAX_DISCARDED_FRAMES: usize = 64;

type Refusal = (StatusCode, String);

pub(super) async fn converse(stream: TlsStream<TcpStream>, client: &Client, path: Arc<str>) -> anyhow::Result<()> {
    let mut connection = h2::server::Builder::new()
        .max_concurrent_streams(QUERIES_PER_CONNECTION as u32)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .handshake(stream)
        .await?;
    let mut unanswered = FuturesUnordered::new();
    loop {
        tokio::select! {
            // Polling the connection between responses gives each a TLS record of its own. dnsperf needs that.
            biased;
            request = connection.accept() => {
                let Some((request, mut responder)) = request.transpose()? else { return Ok(()) };
                // A cancelled stream frees its place in HTTP/2 while its query still waits on a worker.
                if unanswered.len() < 2 * QUERIES_PER_CONNECTION {
                    unanswered.push(respond(request, responder, client, &path));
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
    client: &Client,
    path: &Arc<str>,
) -> anyhow::Result<()> {
    let wants_body = request.method() != Method::HEAD;
    let (status, content_type, body) = match answer(request, client, path).await {
        Ok(reply) => (StatusCode::OK, DNS_MESSAGE, reply),
        Err((status, reason)) => (status, "text/plain; charset=utf-8", format!("{reason}\n").into_bytes()),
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
        stream.send_data(body.into(), true)?;
    }
    Ok(())
}

async fn answer(mut request: Request<RecvStream>, client: &Client, path: &Arc<str>) -> Result<Vec<u8>, Refusal> {
    // A reply ahead of the body's end resets the stream, and curl then reports the reset in place of the status.
    let body = read_body(request.body_mut()).await.map_err(refusal)?;
    // hickory checks these too, but with one kind of error for all.
    if request.uri().path() != &**path {
        return Err((StatusCode::NOT_FOUND, format!("DNS is served at {path}")));
    }
    let is_dns_message = request.headers().get(header::CONTENT_TYPE).is_some_and(|given| given == DNS_MESSAGE);
    match *request.method() {
        Method::GET => {}
        Method::POST if is_dns_message => {}
        Method::POST => return Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, format!("send {DNS_MESSAGE}"))),
        _ => return Err((StatusCode::METHOD_NOT_ALLOWED, "use GET or POST".into())),
    }
    // hickory insists on this header, which RFC 8484 leaves optional.
    request.headers_mut().entry(header::ACCEPT).or_insert(HeaderValue::from_static(DNS_MESSAGE));

    let request = request.map(|_| stream::iter([Ok(body)]));
    let query = message_from(None, path.clone(), request).await.map_err(refusal)?;
    client.resolve(query.into()).await.ok_or_else(|| (StatusCode::BAD_REQUEST, "not a DNS query".into()))
}

async fn read_body(stream: &mut RecvStream) -> Result<Bytes, NetError> {
    let body = fetch_body(&mut *stream, None).await;
    if body.is_err() {
        for _ in 0..MAX_DISCARDED_FRAMES {
            let window = stream.flow_control();
            if window.release_capacity(window.used_capacity()).is_err() || !matches!(stream.data().await, Some(Ok(_))) {
                break;
            }
        }
    }
    body.map(Bytes::from)
}

fn refusal(error: NetError) -> Refusal {
    match error {
        NetError::RequestTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, error.to_string()),
        _ => (StatusCode::BAD_REQUEST, error.to_string()),
    }
}
