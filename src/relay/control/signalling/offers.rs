//! WebRTC signalling at the relay's own name: an offer is posted, and its `Location` can be deleted.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use http::StatusCode;
use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, CONTENT_TYPE, LINK, LOCATION};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::exchange::{Budget, Charge, ErrorName, Failure, Request, Response, headers, respond};
use crate::link::Link;
use crate::link::webrtc::{self, Pending, Port};
use crate::relay::accept::listener::Peer;
use crate::relay::admission::{Admitted, Applicant};
use crate::relay::control::connected::Connected;
use crate::relay::forward::{buffer, header_rules};
use crate::relay::rate::AddressShares;
use crate::relay::{Settings, StartError, State};

pub const CONNECT_DEADLINE: Duration = Duration::from_secs(30);

pub struct Offers {
    pub port: Port,
    max_pending: usize,
    /// Counted in offers.
    pending: Arc<Budget>,
    shares: AddressShares,
    /// By the id in their `Location`, which only the host knows.
    sessions: Mutex<HashMap<u128, CancellationToken>>,
}

impl Offers {
    pub fn bind(settings: &Settings) -> Result<Option<Self>, StartError> {
        let Some(address) = settings.webrtc_listen else { return Ok(None) };
        let cannot_listen =
            |source| StartError::Listen { setting: "webrtc-listen", address: address.to_string(), source };
        let port = Port::bind(address, settings.webrtc_advertise).map_err(cannot_listen)?;
        let max_pending = settings.limits.max_pending_offers.get();
        Ok(Some(Self {
            port,
            max_pending,
            // A budget keeps its second half for those that hold little.
            pending: Budget::new(max_pending.saturating_mul(2)),
            shares: AddressShares::default(),
            sessions: Mutex::default(),
        }))
    }

    /// One of the places for offers that have not connected yet.
    pub fn take_place(&self, address: IpAddr) -> Result<Charge, Failure> {
        let mut place = Charge::new(&self.shares.of(address, &self.pending, self.max_pending));
        if !place.has_room() {
            return Err(ErrorName::RateLimited.because("too many WebRTC offers are pending"));
        }
        place.set(1);
        Ok(place)
    }

    pub fn of(relay: &State) -> Result<&Self, Failure> {
        relay.offers.as_ref().ok_or_else(|| ErrorName::NotFound.because("this relay runs without --webrtc-listen"))
    }
}

pub async fn accept(peer: &Peer, request: Request) -> Result<Response, Failure> {
    let (relay, offers) = (&peer.relay, Offers::of(&peer.relay)?);
    let (head, body) = request.into_parts();
    let address = header_rules::caller_address(&head.headers, peer);
    let applicant = Applicant::new(relay, address, &head.uri, &head.headers).await?;
    let origin = header_rules::public_origin(&head.headers, peer);
    let offer = buffer::read_unproven(relay, body).await?;
    let offer = webrtc::check_offer(&offer).map_err(|why| ErrorName::InvalidRequest.because(why))?;
    let place = offers.take_place(address)?;
    let admitted = applicant.admit(relay).await?;
    let (answer, pending) = offers.port.answer(offer).await?;

    let (id, deleted) = (rand::random(), CancellationToken::new());
    let url = origin.url_of(&admitted.label(), &relay.settings.hostname);
    offers.sessions.lock().insert(id, deleted.clone());
    let session = relay.clone();
    relay.upgraded.spawn(async move {
        deleted.run_until_cancelled(serve(&session, admitted, pending, place)).await;
        if let Some(offers) = &session.offers {
            offers.sessions.lock().remove(&id);
        }
    });
    let response = http::Response::builder()
        .status(StatusCode::CREATED)
        .header(CONTENT_TYPE, webrtc::CONTENT_TYPE)
        .header(LOCATION, format!("{}/{id:032x}", webrtc::PATH))
        .header(LINK, format!("<{url}>; rel=\"canonical\""))
        .header(ACCESS_CONTROL_ALLOW_ORIGIN, headers::ANY_ORIGIN)
        .header(ACCESS_CONTROL_EXPOSE_HEADERS, "location, link");
    Ok(response.body(answer.into()).unwrap_or_default())
}

/// `while_pending` is dropped once the host has connected, or has failed to.
pub async fn serve(relay: &Arc<State>, admitted: Admitted, pending: Pending, while_pending: impl Send) {
    let host = relay.registry.find_or_add(admitted.label());
    let connecting = relay.draining.run_until_cancelled(timeout(CONNECT_DEADLINE, pending.connected(&host.budgets)));
    let Some(Ok(Some((sender, mut driver)))) = connecting.await else {
        return relay
            .faults
            .log("OfferAbandoned", "a host's offer was answered, but it did not connect; is UDP blocked?");
    };
    drop(while_pending);
    let mut connected = Connected::new(relay.clone(), host.register(admitted, Link::WebRtc(Box::new(sender))));
    connected.ended = Some(driver.run(&mut connected.registration.goodbye).await);
}

pub fn delete(relay: &State, id: &str) -> Result<Response, Failure> {
    let sessions = Offers::of(relay)?.sessions.lock();
    let session = u128::from_str_radix(id, 16).ok().and_then(|id| sessions.get(&id));
    session.ok_or_else(|| ErrorName::NotFound.because("there is no such link"))?.cancel();
    let mut response = respond(StatusCode::NO_CONTENT, "");
    response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, headers::ANY_ORIGIN);
    Ok(response)
}
