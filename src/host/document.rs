//! The host's `did:web` document, by which a PDS finds it.

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_TYPE};
use http::{Method, StatusCode};
use serde_json::json;

use super::Host;
use crate::exchange::{Handler, Request, Response, respond_error, respond_json};
use crate::gate::{EVENT_SERVICE, MARKET_SERVICE};

const MAX_LEN: usize = 1 << 20;

pub struct Document(Bytes);

impl Document {
    pub fn of(host: &Host) -> Self {
        let (key, url) = (host.key.did_key(), host.url());
        let id = host.label().did_web(host.relay.hostname());
        let document = json!({
            "@context": ["https://www.w3.org/ns/did/v1", "https://w3id.org/security/multikey/v1"],
            "id": id,
            "verificationMethod": [
                {"id": format!("{id}#atproto"), "type": "Multikey", "controller": id, "publicKeyMultibase": key.multikey()},
            ],
            "service": [
                {"id": format!("#{MARKET_SERVICE}"), "type": "PDRTempMarket", "serviceEndpoint": url},
                {"id": format!("#{EVENT_SERVICE}"), "type": "PDRTempComputeEvent", "serviceEndpoint": url},
            ],
        });
        Self(document.to_string().into())
    }

    pub fn is_asked_for(request: &Request) -> bool {
        request.uri().path() == "/.well-known/did.json" && matches!(*request.method(), Method::GET | Method::HEAD)
    }

    /// The handler's own document if it has one, else this one. Many servers answer any path with 200 or a redirect
    /// to a login, so a status alone does not tell.
    pub async fn answer(&self, handler: &impl Handler, mut request: Request) -> Response {
        *request.method_mut() = Method::GET;
        request.headers_mut().remove(ACCEPT_ENCODING);
        let response = handler.handle(request).await;
        let status = response.status();
        // A failing origin may have a document with another key, and a PDS would cache ours in its place.
        let cannot_tell = status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED;
        if cannot_tell || matches!(status, StatusCode::NOT_MODIFIED | StatusCode::TOO_MANY_REQUESTS) {
            return response;
        }
        let is_page = response.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
        if status.is_success() && !is_page {
            let (head, body) = response.into_parts();
            match body.read(MAX_LEN).await {
                Ok(body) if is_document(&body) => return Response::from_parts(head, body.into()),
                Ok(_) => {}
                Err(_) => {
                    return respond_error(StatusCode::BAD_GATEWAY, "OriginUnavailable", "its DID document broke off");
                }
            }
        }
        respond_json(StatusCode::OK, self.0.clone())
    }
}

fn is_document(body: &[u8]) -> bool {
    serde_json::from_slice::<serde_json::Value>(body)
        .is_ok_and(|json| json["id"].as_str().is_some_and(|id| id.starts_with("did:")))
}
