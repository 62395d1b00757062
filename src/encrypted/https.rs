//! DNS over HTTPS (RFC 8484), on HTTP/2.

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

use super::{CLOSING_GRACE, Client, QUERIES_PER_CONNECTION};
use crate::{
    listen::{TlsStream, connections::Charge},
    worker::Reply,
};

const DNS_MESSAGE: &str = "application/dns-message";
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";
/// How every HTTP/2 connection begins (RFC 9113 section 3.4).
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
const MAX_HEADER_BYTES: u32 = 16 * 1024;
/// A body keeps its part of the window until it is whole. This caps a connection's memory, and exceeds the largest
/// DNS message so that an oversized body is refused instead of stalling.
const WINDOW_BYTES: u32 = 128 * 1024;
/// How much of an oversized body is read and dropped, in frames of up to 16 KiB.
const MAX_DISCARDED_FRAMES: usize = 64;

type HttpRefusal = (StatusCode, String);

pub(super) async fn serve_client(stream: &mut TlsStream, client: &Client) -> anyhow::Result<()> {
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
    // The connection's idle timeout keeps the time.
    http1::Builder::new()
        .header_read_timeout(None)
        .keep_alive(false)
        .max_buf_size(MAX_HEADER_BYTES as usize)
        .serve_connection(TokioIo::new(stream), refuse)
        .await?;
    Ok(())
}

async fn serve_http2(stream: &mut TlsStream, client: &Client) -> anyhow::Result<()> {
    let mut connection = h2::server::Builder::new()
        .max_concurrent_streams(QUERIES_PER_CONNECTION as u32)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .handshake(stream)
        .await?;
    let mut unanswered = FuturesUnordered::new();
    let (mut closing, mut closing_since) = (pin!(client.permit.closing()), None::<Instant>);
    loop {
        tokio::select! {
            // Polling the connection between responses gives each a TLS record of its own. dnsperf needs that.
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
    client: &Client,
) -> anyhow::Result<()> {
    let wants_body = request.method() != Method::HEAD;
    let (status, content_type, body) = match answer(request, client).await {
        Ok(reply) => (StatusCode::OK, DNS_MESSAGE, Bytes::from_owner(reply)),
        Err((status, reason)) => (status, PLAIN_TEXT, format!("{reason}\n").into()),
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

async fn answer(mut request: Request<RecvStream>, client: &Client) -> Result<Reply, HttpRefusal> {
    let (path, mut charge) = (&client.https_path, client.permit.charge());
    let header_bytes: usize = request
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len())
        .sum();
    charge.set(
        header_bytes
            + request
                .uri()
                .path_and_query()
                .map_or(0, |target| target.as_str().len()),
    );
    // A reply ahead of the body's end resets the stream, and curl then reports the reset in place of the status.
    let body = read_body(request.body_mut(), &mut charge)
        .await
        .map_err(refusal)?;
    // hickory checks these too, but with one kind of error for all.
    if request.uri().path() != &**path {
        return Err((StatusCode::NOT_FOUND, format!("DNS is served at {path}")));
    }
    let has_dns_body = request
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(is_dns_message);
    match *request.method() {
        Method::GET => {}
        Method::POST if has_dns_body => {}
        Method::POST => {
            return Err((
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                format!("send {DNS_MESSAGE}"),
            ));
        }
        _ => return Err((StatusCode::METHOD_NOT_ALLOWED, "use GET or POST".into())),
    }
    // hickory wants both in one spelling. Accept may be disregarded when there is one type (RFC 9110 section 12.5.1).
    for name in [header::CONTENT_TYPE, header::ACCEPT] {
        request
            .headers_mut()
            .insert(name, HeaderValue::from_static(DNS_MESSAGE));
    }

    let request = request.map(|_| stream::iter([Ok(body)]));
    let query = message_from(None, path.clone(), request)
        .await
        .map_err(refusal)?;
    drop(charge);
    let answered = client
        .resolve(query.into())
        .await
        .ok_or((StatusCode::BAD_REQUEST, "not a DNS query".into()))?;
    Ok(client.permit.during(answered.written()).await)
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
    let body = fetch_body(
        (&mut *stream).inspect_ok(|frame| charge.add(frame.len())),
        None,
    )
    .await;
    if body.is_err() {
        for _ in 0..MAX_DISCARDED_FRAMES {
            let window = stream.flow_control();
            if window.release_capacity(window.used_capacity()).is_err()
                || !matches!(stream.data().await, Some(Ok(_)))
            {
                break;
            }
        }
    }
    body.map(Bytes::from)
}

fn refusal(error: NetError) -> HttpRefusal {
    match error {
        NetError::RequestTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, error.to_string()),
        _ => (StatusCode::BAD_REQUEST, error.to_string()),
    }
}
