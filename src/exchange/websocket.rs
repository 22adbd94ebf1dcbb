//! WebSocket handshakes on top of ordinary requests and responses (RFC 6455 section 4).

use std::time::Duration;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::Engine;
use futures_util::SinkExt;
use http::header::{SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use http::{HeaderMap, HeaderValue};
use tokio_websockets::{CloseCode, Message, WebSocketStream};

use super::{Body, ErrorName, Failure, Io, Response, headers};
use crate::identity::BASE64;

const MAX_REASON_LEN: usize = 123;
pub const BRIEF_CLOSE: Duration = Duration::from_secs(2);
/// For a peer that may still be reading a long backlog, which hanging up could destroy.
pub const PATIENT_CLOSE: Duration = Duration::from_secs(30);
/// Each ping queues a pong, so a peer that does not read is not read either after this many.
pub const MAX_UNSENT_PONGS: usize = 256;

/// A well-formed request to open a WebSocket.
pub struct Handshake(HeaderValue);

impl Handshake {
    pub fn of(request: &HeaderMap) -> Result<Self, Failure> {
        let is_websocket =
            headers::lists(request, UPGRADE, "websocket") && headers::lists(request, SEC_WEBSOCKET_VERSION, "13");
        let key = request.get(SEC_WEBSOCKET_KEY).filter(|_| is_websocket);
        let key = key.ok_or_else(|| ErrorName::InvalidRequest.because("this path needs a WebSocket upgrade"))?;
        let hashed = [key.as_bytes(), b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat();
        Ok(Self(base64_value(digest(&SHA1_FOR_LEGACY_USE_ONLY, &hashed).as_ref())))
    }

    /// The 101 response. `body` is a [`Body::upgrade`].
    pub fn accept(self, body: Body) -> Response {
        let mut response = headers::switch_to("websocket", body);
        response.headers_mut().insert(SEC_WEBSOCKET_ACCEPT, self.0);
        response
    }
}

/// The headers that ask for a WebSocket.
pub fn request_headers() -> HeaderMap {
    let mut request = HeaderMap::new();
    headers::set_upgrade(&mut request, HeaderValue::from_static("websocket"));
    request.insert(SEC_WEBSOCKET_VERSION, HeaderValue::from_static("13"));
    request.insert(SEC_WEBSOCKET_KEY, base64_value(&rand::random::<[u8; 16]>()));
    request
}

fn base64_value(bytes: &[u8]) -> HeaderValue {
    HeaderValue::try_from(BASE64.encode(bytes)).expect("base64 is valid in a header")
}

/// Says why the socket is closing, and waits for the peer's reply. A code that may not be sent becomes 1000.
pub async fn close(socket: &mut WebSocketStream<impl Io>, code: u16, reason: &str, patience: Duration) {
    let code = CloseCode::try_from(code).ok().filter(|code| !code.is_reserved()).unwrap_or(CloseCode::NORMAL_CLOSURE);
    let message = Message::close(Some(code), &reason[..reason.floor_char_boundary(MAX_REASON_LEN)]);
    let closing = async {
        _ = socket.feed(message).await;
        socket.close().await
    };
    _ = tokio::time::timeout(patience, closing).await;
}
