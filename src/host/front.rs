//! What a host does with each request before its handler sees it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use http::header::HOST;
use http::{HeaderValue, StatusCode};
use tokio::sync::Notify;

use super::Host;
use super::document::Document;
use crate::exchange::{Failure, Handler, Request, Response, headers, respond_error};
use crate::gate::{Callback, Gate, attested};
use crate::identity::{Did, Label};

pub struct Front<H> {
    handler: Arc<H>,
    document: Document,
    name: Option<HeaderValue>,
    relay_has_gate: bool,
    /// The relay has asked for a new link, since this one's node is leaving.
    pub must_move: Notify,
    /// For a host that wants verified callbacks from a relay that cannot give them.
    own_gate: Option<Box<OwnGate>>,
}

struct OwnGate {
    gate: Gate,
    label: Label,
    audiences: Vec<Did>,
    domains: Vec<String>,
    requires_attestation: bool,
}

impl<H> Front<H> {
    pub fn new(host: &Host, handler: Arc<H>, relay_has_gate: bool) -> reqwest::Result<Self> {
        let own_gate = if relay_has_gate || host.audiences.is_empty() {
            None
        } else {
            let gate = Gate::new(vec![host.relay.hostname().into()], &host.directory, Default::default(), &host.roots)?;
            Some(Box::new(OwnGate {
                gate,
                label: host.key.did_key().label(),
                audiences: host.audiences.clone(),
                domains: host.domains.clone(),
                requires_attestation: host.requires_attestation,
            }))
        };
        let name = host.url().split_once("://").and_then(|(_, name)| name.parse().ok());
        Ok(Self { handler, document: Document::of(host), name, relay_has_gate, must_move: Notify::new(), own_gate })
    }
}

impl<H: Handler> Handler for Front<H> {
    async fn handle(&self, mut request: Request) -> Response {
        if !self.relay_has_gate {
            // Such a relay passes on whatever a caller wrote.
            headers::remove_where(request.headers_mut(), headers::is_relays_own);
        } else if request.headers().contains_key(headers::RELAY_MOVE) {
            self.must_move.notify_one();
            return Response::default();
        }
        if let Some(name) = &self.name {
            // A stream on the `json` link comes without one.
            request.headers_mut().entry(HOST).or_insert_with(|| name.clone());
        }
        if let Some(gate) = &self.own_gate
            && let Err(failure) = Box::pin(gate.check(&mut request)).await
        {
            return failure.to_response();
        }
        let answer = async {
            if Document::is_asked_for(&request) {
                Box::pin(self.document.answer(&*self.handler, request)).await
            } else {
                self.handler.handle(request).await
            }
        };
        let panicked =
            |_| respond_error(StatusCode::INTERNAL_SERVER_ERROR, "InternalError", "the host's handler failed");
        AssertUnwindSafe(answer).catch_unwind().await.unwrap_or_else(panicked)
    }
}

impl OwnGate {
    async fn check(&self, request: &mut Request) -> Result<(), Failure> {
        if let Some(callback) = Callback::of(request)? {
            let credential = self.gate.check(callback, request.headers(), || async {}).await?;
            let has_domain = |name: &str| self.domains.iter().any(|domain| domain.eq_ignore_ascii_case(name));
            self.gate.stamp(&credential, &self.label, &self.audiences, has_domain, request.headers_mut())?;
            if self.requires_attestation {
                attested::check(&self.gate.trust, callback, request).await?;
            }
        }
        Ok(())
    }
}
