//! Answering a listener that has written its offer in its repo.

use std::sync::Arc;

use http::StatusCode;
use serde_json::json;

use super::ledger::Ledger;
use super::offers;
use super::offers::Offers;
use crate::exchange::{ErrorName, Failure, Request, Response, respond_json};
use crate::link::webrtc::check_offer;
use crate::link::webrtc::records::ingress::{COLLECTION, References};
use crate::link::webrtc::records::new_tid;
use crate::relay::accept::listener::Peer;
use crate::relay::forward::{buffer, header_rules};
use crate::relay::{State, admission};
use crate::text::causes;

fn ledger(relay: &State) -> Result<&Arc<Ledger>, Failure> {
    let off = || ErrorName::NotFound.because("this relay runs without --account, so it cannot answer in records");
    relay.ledger.as_ref().ok_or_else(off)
}

/// Tells a listener whom to name as its offer's `peer`.
pub fn describe(relay: &State) -> Result<Response, Failure> {
    Ok(respond_json(StatusCode::OK, json!({"peer": ledger(relay)?.did()}).to_string()))
}

pub async fn accept(peer: &Peer, request: Request) -> Result<Response, Failure> {
    let (relay, ledger, offers) = (&peer.relay, ledger(&peer.relay)?, Offers::of(&peer.relay)?);
    let (head, body) = request.into_parts();
    let admitted =
        admission::admit_repo(relay, header_rules::caller_address(&head.headers, peer), &head, COLLECTION).await?;
    let invalid = |why| ErrorName::InvalidRequest.because(why);
    let references: References = serde_json::from_slice(&buffer::read_unproven(relay, body).await?)
        .map_err(|_| invalid("the body must be JSON with an ingress list of strongRefs"))?;
    let place = offers.take_place(admitted.address)?;
    let (session, offer) = references.offer(relay.gate.trust.repos(), admitted.did(), ledger.did()).await?;
    buffer::check_declared(&offer.clone().into(), relay.settings.limits.max_registration)?;
    let (answer, pending) = offers.port.answer(check_offer(offer.as_bytes()).map_err(invalid)?).await?;

    if !ledger.may_answer(admitted.did()) {
        return Err(ErrorName::RateLimited.because("the relay has written too many answers lately"));
    }
    let written = ledger.write(COLLECTION, new_tid(), &session.record("answer", admitted.did(), &answer)).await;
    let (reference, written) = written.map_err(|error| {
        relay.faults.log("RecordNotWritten", &causes(&error));
        ErrorName::IdentityUnavailable.because("try again: the relay could not write its answer")
    })?;
    let url = header_rules::public_origin(&head.headers, peer).url_of(&admitted.label(), &relay.settings.hostname);
    let session = relay.clone();
    relay.upgraded.spawn(async move { offers::serve(&session, admitted, pending, (place, written)).await });
    Ok(respond_json(StatusCode::OK, json!({"ingress": [reference], "url": url}).to_string()))
}
