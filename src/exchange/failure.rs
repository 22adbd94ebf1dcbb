//! The relay's own answers. A name gives the status, the `x-relay-error` header and the metric label.

use std::borrow::Cow;

use http::header::{ACCESS_CONTROL_EXPOSE_HEADERS, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};

use super::{Response, headers, respond_error};

/// The kinds of failure.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::Display, strum::EnumString, strum::VariantArray,
)]
#[non_exhaustive]
pub enum ErrorName {
    /// 400: the request is malformed or broke off.
    InvalidRequest,
    /// 401: the token or the key proof is missing or no good.
    AuthenticationRequired,
    /// 403: the peer is known, and policy refuses it.
    Forbidden,
    /// 404: the name is no host's, or the path is not one of the relay's.
    NotFound,
    /// 408: the request's body came too slowly.
    RequestTimeout,
    /// 413: the request is over a size limit.
    PayloadTooLarge,
    /// 422: the host's link would damage the request.
    UnsupportedByHost,
    /// 429: the peer is over a rate limit.
    RateLimited,
    /// 502: the link broke after the request was sent, so the host may have acted on it.
    LinkLost,
    /// 502: the host's answer could not be passed on.
    BadHostResponse,
    /// 503: the host has no link. Nothing was sent.
    HostOffline,
    /// 503: the host's queue is full. Nothing was sent.
    HostBusy,
    /// 503: the issuer's DID document could not be fetched. Nothing was sent.
    IdentityUnavailable,
    /// 503: this node cannot do that now, because it is leaving its cluster or cannot reach NATS.
    ClusterUnavailable,
    /// 504: the host did not answer in time.
    HostTimeout,
}

impl ErrorName {
    /// The HTTP status.
    pub fn status(self) -> StatusCode {
        match self {
            Self::InvalidRequest => StatusCode::BAD_REQUEST,
            Self::AuthenticationRequired => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::RequestTimeout => StatusCode::REQUEST_TIMEOUT,
            Self::PayloadTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::UnsupportedByHost => StatusCode::UNPROCESSABLE_ENTITY,
            Self::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Self::LinkLost | Self::BadHostResponse => StatusCode::BAD_GATEWAY,
            Self::HostOffline | Self::HostBusy | Self::IdentityUnavailable | Self::ClusterUnavailable => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::HostTimeout => StatusCode::GATEWAY_TIMEOUT,
        }
    }

    /// A failure of this kind, with a message for people.
    pub fn because(self, message: impl Into<Cow<'static, str>>) -> Failure {
        Failure { name: self, message: message.into() }
    }
}

/// Why a request was not delivered, or a host not admitted.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{name}: {message}")]
pub struct Failure {
    /// The kind.
    pub name: ErrorName,
    /// The cause and, where there is one, the mend.
    pub message: Cow<'static, str>,
}

impl Failure {
    /// The answer to send.
    pub fn to_response(&self) -> Response {
        let (status, name) = (self.name.status(), self.name.into());
        let mut response = respond_error(status, name, &self.message);
        let mut set = |header, value| response.headers_mut().insert(header, HeaderValue::from_static(value));
        set(headers::RELAY_ERROR, name);
        set(ACCESS_CONTROL_EXPOSE_HEADERS, "x-relay-error, retry-after");
        match status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => set(RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => set(WWW_AUTHENTICATE, "Bearer"),
            _ => None,
        };
        response
    }
}
