//! A request's way to its host: the gate, the wait for a link, the limits and the deadline.

pub mod buffer;
pub mod header_rules;
mod upload;

use std::sync::Arc;

use futures_util::future::OptionFuture;
use http::{HeaderMap, Method};
use tokio::time::{Instant, timeout};

use self::upload::Upload;
use super::accept::listener::Peer;
use super::domains::claims;
use super::registry::Slot;
use super::turns::Lane;
use super::{State, Timeouts};
use crate::exchange::{Charge, ErrorName, Failure, Request, Response, headers};
use crate::gate::{Callback, Credential, attested};
use crate::identity::Label;
use crate::link::{Link, SendError, Transport};
use crate::relay::admission::Admitted;

pub async fn answer(peer: &Peer, label: &str, mut request: Request) -> Response {
    let relay = &peer.relay;
    let callback = Callback::of(&request);
    let record = relay.metrics.start(callback.as_ref().ok().copied().flatten());
    header_rules::prepare_request(&mut request, peer);
    let preflight = (request.method() == Method::OPTIONS).then(|| Box::new(headers::preflight(request.headers())));
    let outcome = match callback {
        Ok(callback) => deliver(relay, label, callback, Source::Caller(peer), request).await,
        Err(failure) => Err(failure),
    };
    relay.feed.publish(|| record.describe(label, outcome.as_ref().map(Response::status)));
    match (outcome, preflight) {
        (Ok(response), _) => record.deliver(response),
        // So that a page can go on to read why the host cannot be reached.
        (Err(failure), Some(preflight)) if matches!(failure.name, ErrorName::NotFound | ErrorName::HostOffline) => {
            record.fail(&relay.faults, &failure);
            *preflight
        }
        (Err(failure), _) => record.fail(&relay.faults, &failure),
    }
}

/// A request that has passed the gate of another node, under the policy of the link here that began at `since`.
pub async fn from_node(relay: &Arc<State>, label: &str, since: u64, request: Request) -> Result<Response, Failure> {
    deliver(relay, label, Callback::of(&request)?, Source::Node { since }, request).await
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Caller(&'a Peer),
    Node { since: u64 },
}

async fn deliver(
    relay: &Arc<State>,
    label: &str,
    callback: Option<Callback>,
    source: Source<'_>,
    mut request: Request,
) -> Result<Response, Failure> {
    let (limits, timeouts) = (&relay.settings.limits, &relay.settings.timeouts);
    let host = relay.registry.find(label);
    if host.is_none() && Label::parse(label).is_none() {
        return Err(not_found());
    }
    let (credential, hop) = match (source, callback) {
        (Source::Caller(peer), Some(callback)) => {
            buffer::check_declared(request.body(), limits.max_callback_body)?;
            (Some(check_token(peer, callback, request.headers()).await?), None)
        }
        (Source::Caller(_), None) => (None, None),
        (Source::Node { since }, _) => (None, Some(since)),
    };
    // Callers take a 404 as final, and a host may yet come.
    let absent = || if callback.is_some() { offline() } else { not_found() };
    let slot =
        Arc::new(host.or_else(|| relay.registry.expect(label)).ok_or_else(absent)?.take_slot(callback.is_some())?);

    let (mut wait_until, mut stamped_for, mut is_attested) = (None, None, hop.is_some());
    // Each wait goes round again, because another link may serve by its end.
    loop {
        let Some(in_use) = slot.host().take_link(hop) else {
            if hop.is_some() {
                // A stand-by may serve by now.
                relay.registry.note_change(slot.host().label());
                return Err(offline());
            }
            wait_until = wait_until.or_else(|| Some(Instant::now() + slot.host().patience()?));
            if OptionFuture::from(wait_until.map(|deadline| Box::pin(wait_for_link(relay, &slot, deadline)))).await
                != Some(true)
            {
                return Err(if slot.host().has_connected() { offline() } else { absent() });
            }
            continue;
        };
        let session = &*in_use.0;
        if let Some(credential) = &credential
            && stamped_for.as_ref().is_none_or(|last| !Arc::ptr_eq(last, &in_use.0))
        {
            stamp(relay, slot.host().label(), &session.admitted, credential, request.headers_mut()).await?;
            stamped_for = Some(in_use.0.clone());
        }
        let max_body = match (callback, session.link.transport()) {
            // Read whole on any link, so that a host never sees part of one.
            (Some(_), _) => Some(limits.max_callback_body),
            (None, Transport::Json) => Some(limits.max_json_body),
            (None, _) => None,
        };
        if let Some(max_body) = max_body.filter(|_| request.body().as_whole().is_none()) {
            let budgets = &slot.host().budgets;
            let charge = Charge::new(if callback.is_some() { &budgets.callbacks } else { &budgets.requests });
            buffer::read_body(&mut request, max_body, charge, timeouts.body_timeout).await?;
            // Only with the body read can the connection find that its caller left during the wait. Reading also
            // makes `Repoll` poll again at once, which would cut an attested check's turn short.
            if wait_until.is_some() || session.admitted.requires_attestation {
                tokio::task::yield_now().await;
            }
            continue;
        }
        if let Some(callback) = callback.filter(|_| session.admitted.requires_attestation && !is_attested) {
            relay.turns.wait(Lane::Passed).await;
            Box::pin(attested::check(&relay.gate.trust, callback, &request)).await?;
            is_attested = true;
            continue;
        }
        let sent = if request.body().as_whole().is_some() {
            timeout(timeouts.request_timeout, session.link.send(request))
                .await
                .unwrap_or_else(|_| Err(late(timeouts).into()))
        } else {
            // The upload may outlast the answer.
            *request.body_mut() = std::mem::take(request.body_mut()).holding(slot.clone());
            Box::pin(stream(&session.link, request, timeouts)).await
        };
        match sent {
            Ok(mut response) => {
                header_rules::prepare_response(&mut response);
                return Ok(response.map(|body| body.holding((slot, in_use))));
            }
            Err(SendError::Unsent(unsent)) => request = *unsent,
            Err(SendError::Failed(failure)) => return Err(failure),
        }
    }
}

/// The verdict chooses the lane in which the connection's next token waits.
async fn check_token(peer: &Peer, callback: Callback, request: &HeaderMap) -> Result<Arc<Credential>, Failure> {
    let relay = &peer.relay;
    let take_turn = || relay.turns.wait(relay.turns.lane_for(*peer.lane.lock(), peer.address));
    let checked = relay.gate.check(callback, request, take_turn).await;
    relay.turns.note_verdict(&mut peer.lane.lock(), peer.address, checked.as_ref().is_ok_and(|it| it.is_verified()));
    checked
}

/// Applies one link's audiences and domains to a checked token.
async fn stamp(
    relay: &Arc<State>,
    label: &Label,
    admitted: &Admitted,
    credential: &Credential,
    request: &mut HeaderMap,
) -> Result<(), Failure> {
    let claimed = admitted.domains.names();
    let domain = if claimed.is_empty() {
        None
    } else {
        Box::pin(claims::confirmed(relay, admitted, claimed, credential)).await?
    };
    let has_domain = |name: &str| domain.as_ref().is_some_and(|domain| domain.eq_ignore_ascii_case(name));
    relay.gate.stamp(credential, label, &admitted.audiences, has_domain, request)
}

async fn stream(link: &Link, mut request: Request, timeouts: &Timeouts) -> Result<Response, SendError> {
    let upload = Upload::watch(request.body_mut());
    tokio::select! {
        sent = link.send(request) => sent,
        has_stalled = upload.overdue(timeouts) => Err(match has_stalled {
            true => ErrorName::HostTimeout.because("the upload stood still, and the host did not answer").into(),
            false => late(timeouts).into(),
        }),
    }
}

fn late(timeouts: &Timeouts) -> Failure {
    let waited = humantime::format_duration(timeouts.request_timeout);
    ErrorName::HostTimeout.because(format!("the host did not answer within {waited}"))
}

async fn wait_for_link(relay: &State, slot: &Slot, deadline: Instant) -> bool {
    tokio::select! {
        () = slot.host().linked() => true,
        () = tokio::time::sleep_until(deadline) => false,
        // No host can connect any more.
        () = relay.draining.cancelled(), if relay.cluster.is_none() => false,
    }
}

fn offline() -> Failure {
    ErrorName::HostOffline.because("the host is not connected; nothing was sent")
}

pub fn not_found() -> Failure {
    ErrorName::NotFound.because("no host is connected under this name")
}
