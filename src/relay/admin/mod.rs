//! The endpoints for operators.

mod api;
pub mod disabled;
pub mod faults;
pub mod feed;
pub mod metrics;

use std::sync::Arc;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};

use super::accept::listener::Peer;
use super::control::page;
use crate::exchange::{Request, Response, respond};

pub async fn answer(peer: Arc<Peer>, request: Request) -> Response {
    let relay = &peer.relay;
    let mut response = match request.uri().path() {
        "/metrics" => respond(StatusCode::OK, relay.metrics.render(relay)),
        "/readyz" if relay.leaving.is_cancelled() => respond(StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"),
        "/readyz" if relay.cluster.as_ref().is_some_and(|it| !it.has_joined()) => {
            respond(StatusCode::SERVICE_UNAVAILABLE, "joining the cluster\n")
        }
        // Still ready: without NATS all nodes are alike, and known routes work.
        "/healthz" | "/readyz" if relay.is_degraded() => respond(StatusCode::OK, "degraded: NATS cannot be reached\n"),
        "/healthz" | "/readyz" => respond(StatusCode::OK, "ok\n"),
        path if path.starts_with("/api/") => {
            return api::answer(relay, request).await.unwrap_or_else(|failure| failure.to_response());
        }
        path if let Some(file) = page::file(path, page::STATUS) => return file,
        _ => respond(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n"),
    };
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}
