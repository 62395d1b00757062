//! The read-only HTTP listener.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::net::{TcpListener, TcpStream};
use tracing::error;

use super::pages::{AdminPage, AdminPages};
use crate::{control::Gateway, listen::connections::Permit, observe::metrics};

/// How long a client may take over a request and its reply. Longer than a load balancer's usual 5 s between checks.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 16 * 1024;

const ROUTES: &str = "dnsgate serves /ready, /serving, /live, /status and /metrics\n";

/// Serves until dropped. The listener must be non-blocking.
pub async fn serve(listener: std::net::TcpListener, gateway: Gateway) {
    if let Err(error) = try_serve(listener, gateway).await {
        error!("cannot serve the admin routes: {error}");
        std::future::pending().await
    }
}

async fn try_serve(listener: std::net::TcpListener, gateway: Gateway) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let AdminPages { metrics, status } = AdminPages::start(gateway.clone())?;
    let routes = Router::new()
        .route("/", get(ROUTES))
        .route("/ready", get(ready))
        .route("/serving", get(serving))
        .route("/live", get(live))
        .route("/status", get(|| page(status, "application/json")))
        .route("/metrics", get(|| page(metrics, metrics::CONTENT_TYPE)))
        .fallback((StatusCode::NOT_FOUND, ROUTES))
        .with_state(gateway.clone());
    let serve_client = |stream, client, permit| {
        serve_client(stream, client, permit, gateway.clone(), routes.clone())
    };
    gateway
        .connections
        .admin
        .serve(listener, std::future::pending(), serve_client)
        .await;
    Ok(())
}

async fn serve_client(
    stream: TcpStream,
    client: SocketAddr,
    permit: Permit,
    gateway: Gateway,
    routes: Router,
) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|request| async {
        // Asked for each request, so that a reload also binds connections that are already open.
        if !is_allowed(&gateway, client.ip()) {
            let refusal = format!("{} is not in admin.allow\n", client.ip());
            let close = [(header::CONNECTION, "close")];
            return Ok((StatusCode::FORBIDDEN, close, refusal).into_response());
        }
        permit.during(routes.call(request)).await
    });
    let mut http = http1::Builder::new();
    // The permit's idle timeout replaces hyper's. Half-closing lets `printf ... | nc` serve as a health check.
    http.header_read_timeout(None)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES);
    tokio::select! {
        // A broken connection is the client's own affair.
        _ = http.serve_connection(TokioIo::new(stream), service) => {}
        () = permit.closing() => {}
        () = permit.idle_for(IDLE_TIMEOUT) => {}
    }
}

fn is_allowed(gateway: &Gateway, client: IpAddr) -> bool {
    let allow = &gateway.config.borrow().admin.allow;
    allow.iter().any(|network| network.contains(&client))
}

async fn ready(State(gateway): State<Gateway>) -> Response {
    let readiness = &gateway.lifecycle.borrow().readiness;
    if readiness.ready {
        format!("ready: {}\n", readiness.reason).into_response()
    } else {
        unavailable(format!("not ready: {}\n", readiness.reason))
    }
}

/// Stays 200 through an outage of Consul, when last good answers are better than none.
async fn serving(State(gateway): State<Gateway>) -> Response {
    let lifecycle = gateway.lifecycle.borrow();
    let reason = &lifecycle.readiness.reason;
    if lifecycle.readiness.draining {
        unavailable(format!("not serving: {reason}\n"))
    } else if lifecycle.has_answers {
        "serving\n".into_response()
    } else {
        unavailable(format!(
            "not serving: never ready, and no saved answers; {reason}\n"
        ))
    }
}

async fn live(State(gateway): State<Gateway>) -> Response {
    match gateway.workers.stats().await {
        Some(_) => "live\n".into_response(),
        None => unavailable("not live: a worker is stuck; restart dnsgate\n".into()),
    }
}

fn unavailable(body: String) -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, body).into_response()
}

async fn page(page: AdminPage, content_type: &'static str) -> Response {
    match page.get().await {
        Some(body) => ([(header::CONTENT_TYPE, content_type)], body).into_response(),
        None => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}
