//! The connections that hosts dial, with both ends of each kind side by side.
//!
//! To the relay, a link turns a request into a response. To a host, it feeds a [`Handler`](crate::Handler).

mod driver;
pub(crate) mod h2;
pub(crate) mod hop;
pub(crate) mod json;
mod liveness;
pub(crate) mod registration;
pub(crate) mod webrtc;
pub(crate) mod wire;

use std::sync::Arc;

use crate::exchange::{Budget, ErrorName, Failure, Request, Response};

/// The kinds of link.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// JSON frames on a WebSocket, which every deployed client speaks.
    Json,
    /// Reversed HTTP/2: streamed, binary-safe and flow-controlled.
    H2,
    /// HTTP/1.1 on WebRTC data channels, over UDP.
    WebRtc,
}

/// The relay's handle on a link.
pub(crate) enum Link {
    Json(json::Sender),
    H2(h2::Sender),
    WebRtc(Box<webrtc::Sender>),
    Hop(hop::Sender),
}

pub(crate) enum SendError {
    /// The link closed before any of the request left, so another link may take it.
    Unsent(Box<Request>),
    Failed(Failure),
}

impl From<Failure> for SendError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl Link {
    pub fn transport(&self) -> Transport {
        match self {
            Self::Json(_) => Transport::Json,
            Self::H2(_) => Transport::H2,
            Self::WebRtc(_) => Transport::WebRtc,
            Self::Hop(sender) => sender.transport,
        }
    }

    pub fn is_local(&self) -> bool {
        !matches!(self, Self::Hop(_))
    }

    /// Whether the link takes new requests. Once it has returned one unsent, it does not.
    pub fn is_open(&self) -> bool {
        match self {
            Self::Json(sender) => sender.is_open(),
            Self::H2(sender) => sender.is_open(),
            Self::WebRtc(sender) => sender.is_open(),
            Self::Hop(sender) => sender.is_open(),
        }
    }

    /// Bytes received and sent so far, if this node holds the link.
    pub fn traffic(&self) -> Option<(u64, u64)> {
        match self {
            Self::Json(sender) => Some(sender.meter.traffic()),
            Self::H2(sender) => Some(sender.meter.traffic()),
            Self::WebRtc(sender) => Some(sender.channels.meter.traffic()),
            Self::Hop(_) => None,
        }
    }

    /// Dropping the future withdraws a request that has not left yet.
    pub async fn send(&self, request: Request) -> Result<Response, SendError> {
        match self {
            Self::Json(sender) => sender.send(request).await,
            Self::H2(sender) => sender.send(request).await,
            Self::WebRtc(sender) => Box::pin(sender.send(request)).await,
            Self::Hop(sender) => Box::pin(sender.send(request)).await,
        }
    }
}

/// A copy to give back as unsent, which only a request with a whole body can have.
fn spare_of(request: &Request) -> Option<Request> {
    let mut spare = Request::new(request.body().as_whole()?.clone().into());
    (*spare.method_mut(), *spare.uri_mut()) = (request.method().clone(), request.uri().clone());
    (*spare.version_mut(), *spare.headers_mut()) = (request.version(), request.headers().clone());
    *spare.extensions_mut() = request.extensions().clone();
    Some(spare)
}

fn link_lost() -> Failure {
    ErrorName::LinkLost.because("the host's link broke after the request was sent; the host may have acted on it")
}

/// The budgets that a link's buffers draw on.
#[derive(Clone)]
pub(crate) struct Budgets {
    /// Callbacks on their way to this host. Apart, so that a caller with no token cannot keep them out.
    pub callbacks: Arc<Budget>,
    /// Other requests on their way to it.
    pub requests: Arc<Budget>,
    /// Its answers and streams that callers have not read yet.
    pub responses: Arc<Budget>,
}

/// Why this end closes a link: a WebSocket close code, and words for the peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Goodbye {
    pub code: u16,
    pub reason: &'static str,
}

impl Goodbye {
    pub const SHUTDOWN: Self = Self { code: 1001, reason: "shutting down" };
    pub const DISPLACED: Self = Self { code: 1008, reason: "displaced: five newer links have this key" };
    pub const DISABLED: Self =
        Self { code: 1008, reason: "the relay's operator has disabled this host; try again later" };
    pub const EXPIRED: Self = Self { code: 1008, reason: "the host's association with its operator has expired" };
    pub const TOKEN_EXPIRED: Self = Self { code: 1008, reason: "service auth token expired" };
    pub const REVOKED: Self =
        Self { code: 1008, reason: "the host's association or key binding is revoked; see keyrelay associate check" };
    pub const UNCHECKED: Self = Self {
        code: 1008,
        reason: "the records of the host's association have been unreadable for too long; try again later",
    };
    pub const TOO_LARGE: Self = Self { code: 1009, reason: "a message is over the size limit" };
    pub const TRICKLED: Self = Self { code: 1013, reason: "a message took too long to arrive" };
    pub const SILENT: Self = Self { code: 1011, reason: "the peer stopped answering pings" };
    pub const OVERLOADED: Self = Self { code: 1013, reason: "no room is left for what this link sends" };
}

/// How a link ended.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Ended {
    #[error("{}", .0.reason)]
    Here(Goodbye),
    #[error("the peer closed the link ({})", format!("{code} {reason}").trim_end())]
    There { code: u16, reason: String },
    #[error("the peer closed the link{}{}", if .0.is_empty() { "" } else { ": " }, .0)]
    Closed(String),
    #[error("the link broke: {0}")]
    Broken(String),
}
