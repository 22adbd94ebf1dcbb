//! What every link and both of its ends share: bodies, failures, header rules and byte budgets.

mod body;
mod budget;
mod failure;
pub(crate) mod headers;
mod http1;
mod socket;
pub(crate) mod websocket;

pub(crate) use body::Takeover;
pub use body::{Body, BodyError};
pub(crate) use budget::{Budget, Charge, time_earned};
use bytes::Bytes;
pub use failure::{ErrorName, Failure};
use http::StatusCode;
use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, CONTENT_TYPE};
pub(crate) use http1::Http1Client;
pub use socket::{Io, Socket};
pub(crate) use socket::{Observed, Observer, prepend, reset, splice};

/// A request as links carry it: its URI is a path and query, and its `Host` is a header.
pub type Request = http::Request<Body>;
/// A response as links carry it.
pub type Response = http::Response<Body>;

/// Answers the requests that reach a host. Any `async` closure from a request to a response is one.
pub trait Handler: Send + Sync + 'static {
    /// Answers one request. The future is dropped if the link learns that the caller has left.
    fn handle(&self, request: Request) -> impl Future<Output = Response> + Send;
}

impl<F, Answer> Handler for F
where
    F: Fn(Request) -> Answer + Send + Sync + 'static,
    Answer: Future<Output = Response> + Send,
{
    fn handle(&self, request: Request) -> impl Future<Output = Response> + Send {
        self(request)
    }
}

/// A response with this status and body, and no headers.
pub fn respond(status: StatusCode, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response
}

/// A response of JSON text that any web page may read.
pub fn respond_json(status: StatusCode, json: impl Into<Bytes>) -> Response {
    let mut response = respond(status, json.into());
    response.headers_mut().insert(CONTENT_TYPE, headers::JSON);
    response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, headers::ANY_ORIGIN);
    response
}

/// An XRPC error: `{"error": name, "message": message}`.
pub fn respond_error(status: StatusCode, name: &str, message: &str) -> Response {
    respond_json(status, serde_json::json!({"error": name, "message": message}).to_string())
}

/// Wakes the task that waits, if one does.
pub(crate) fn wake(waiting: Option<std::task::Waker>) {
    if let Some(waker) = waiting {
        waker.wake();
    }
}
