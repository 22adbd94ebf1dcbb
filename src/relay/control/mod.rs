//! The endpoints at the relay's own name.

pub mod connected;
mod event_gate;
pub mod page;
pub mod signalling;
mod verify;

use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use http::header::UPGRADE;
use http::request::Parts;
use http::{Method, StatusCode};
use serde_json::json;

use self::connected::Connected;
use self::signalling::{announced, offers};
use super::accept::listener::Peer;
use super::admission::{Admitted, Applicant};
use super::domains::claims;
use super::forward::header_rules::caller_address;
use super::{State, admission};
use crate::events;
use crate::exchange::websocket::Handshake;
use crate::exchange::{Body, ErrorName, Failure, Request, Response, Socket, headers, respond_json};
use crate::identity::BASE64;
use crate::link::registration::NONCE_PATH;
use crate::link::webrtc::records::ingress;
use crate::link::{Link, h2, json, webrtc};
use crate::text::excerpt;

pub async fn answer(peer: &Peer, request: Request) -> Response {
    let relay = &peer.relay;
    let hostname = &relay.settings.hostname;
    let address = caller_address(request.headers(), peer);
    let ok = |json: serde_json::Value| respond_json(StatusCode::OK, json.to_string());
    let registration_step = match (request.method(), request.uri().path()) {
        (&Method::OPTIONS, _) => return headers::preflight(request.headers()),
        (&Method::GET | &Method::HEAD, "/xrpc/_health") => return ok(json!({"version": crate::VERSION})),
        (&Method::GET | &Method::HEAD, "/.well-known/did.json") => {
            return ok(json!({
                "@context": ["https://www.w3.org/ns/did/v1"],
                "id": format!("did:web:{hostname}"),
                "service": [{"id": format!("#{}", relay.settings.service_id), "type": "XrpcRelay", "serviceEndpoint": format!("https://{hostname}")}],
            }));
        }
        (&Method::POST, NONCE_PATH) => {
            let nonce = admission::issue_nonce(relay, address, request).await;
            nonce.map(|nonce| ok(json!({"nonce": BASE64.encode(nonce), "signatures": []})))
        }
        (&Method::GET, json::PATH) => accept_json(relay.clone(), address, request.into_parts().0).await,
        (&Method::GET, h2::PATH) => accept_h2(relay.clone(), address, request.into_parts().0).await,
        (&Method::GET, events::PATH) => event_gate::accept(relay.clone(), address, request.headers()),
        (&Method::GET, verify::PATH) => {
            let uri = request.into_parts().0.uri;
            return verify::answer(relay, address, uri.query().unwrap_or_default())
                .await
                .unwrap_or_else(|failure| failure.to_response());
        }
        (&Method::POST, webrtc::PATH) => offers::accept(peer, request).await,
        (&Method::GET, ingress::PATH) => announced::describe(relay),
        (&Method::POST, ingress::PATH) => announced::accept(peer, request).await,
        (&Method::DELETE, path) if let Some((webrtc::PATH, id)) = path.rsplit_once('/') => {
            return offers::delete(relay, id).unwrap_or_else(|failure| failure.to_response());
        }
        (&Method::GET | &Method::HEAD, path) if let Some(file) = page::file(path, page::HOST) => return file,
        _ => return ErrorName::NotFound.because("the relay has no such endpoint").to_response(),
    };
    registration_step.unwrap_or_else(|failure| {
        count_refusal(relay, address, &failure);
        failure.to_response()
    })
}

async fn accept_json(relay: Arc<State>, address: IpAddr, request: Parts) -> Result<Response, Failure> {
    let applicant = Applicant::new(&relay, address, &request.uri, &request.headers).await?;
    let handshake = Handshake::of(&request.headers)?;
    let body = match applicant.admit(&relay).await {
        Ok(admitted) => Body::upgrade(move |socket| serve_json(relay, admitted, socket)),
        Err(failure) => {
            count_refusal(&relay, address, &failure);
            Body::upgrade(async move |socket| json::refuse(socket, &failure).await)
        }
    };
    Ok(handshake.accept(body))
}

fn serve_json(relay: Arc<State>, admitted: Admitted, socket: Socket) -> impl Future<Output = ()> {
    let host = relay.registry.find_or_add(admitted.label());
    let (sender, mut driver) = json::open(socket, host.label(), &relay.settings.hostname, host.budgets.clone());
    let mut connected = Connected::new(relay.clone(), host.register(admitted, Link::Json(sender)));
    driver.on_alias(claims::on_alias(relay, connected.registration.session.clone()));
    async move {
        connected.ended = Some(driver.run(&mut connected.registration.goodbye).await);
        drop(connected);
    }
}

async fn accept_h2(relay: Arc<State>, address: IpAddr, request: Parts) -> Result<Response, Failure> {
    let applicant = Applicant::new(&relay, address, &request.uri, &request.headers).await?;
    if !headers::lists(&request.headers, UPGRADE, h2::PROTOCOL) {
        return Err(
            ErrorName::InvalidRequest.because("this path needs Upgrade: keyrelay-h2, which a proxy may have removed")
        );
    }
    let admitted = applicant.admit(&relay).await?;
    Ok(headers::switch_to(h2::PROTOCOL, Body::upgrade(move |socket| serve_h2(relay, admitted, socket))))
}

async fn serve_h2(relay: Arc<State>, admitted: Admitted, socket: Socket) {
    let host = relay.registry.find_or_add(admitted.label());
    let Ok((sender, mut driver)) = Box::pin(h2::open(socket, &host.budgets)).await else { return };
    let mut connected = Connected::new(relay, host.register(admitted, Link::H2(sender)));
    connected.ended = Some(driver.run(&mut connected.registration.goodbye).await);
}

fn count_refusal(relay: &State, address: IpAddr, failure: &Failure) {
    let error = <&str>::from(failure.name);
    relay.feed.publish(
        || json!({"kind": "refused", "error": error, "message": excerpt(&failure.message), "address": address}),
    );
    relay.metrics.count_registration(Err(failure.name));
    relay.faults.log_refusal(failure);
}
