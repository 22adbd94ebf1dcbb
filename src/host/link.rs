//! The host's end of a link of any kind.

use std::sync::Arc;

use crate::exchange::Handler;
use crate::link::{Ended, Transport, h2, json, webrtc};

pub enum HostLink {
    Json(Box<json::HostEnd>),
    H2(Box<h2::HostEnd>),
    WebRtc(webrtc::HostEnd),
}

impl HostLink {
    pub fn transport(&self) -> Transport {
        match self {
            Self::Json(_) => Transport::Json,
            Self::H2(_) => Transport::H2,
            Self::WebRtc(_) => Transport::WebRtc,
        }
    }

    /// Only the `json` link exists on relays without a gate.
    pub fn relay_has_gate(&self) -> bool {
        !matches!(self, Self::Json(link) if !link.has_gate)
    }

    /// Serves until the link ends, or until `drain` has completed and no request is open.
    pub async fn serve(self, handler: Arc<impl Handler>, drain: impl Future<Output = ()>) -> Ended {
        match self {
            Self::Json(link) => link.serve(handler, drain).await,
            Self::H2(link) => link.serve(handler, drain).await,
            Self::WebRtc(link) => link.serve(handler, drain).await,
        }
    }
}
