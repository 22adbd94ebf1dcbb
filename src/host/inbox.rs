//! A handler that turns verified callbacks into a queue of deliveries.

use http::{Method, StatusCode};
use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot};

use crate::exchange::{ErrorName, Failure, Handler, Request, Response, headers, respond_json};
use crate::gate::Callback;
use crate::identity::Did;

const QUEUE_LEN: usize = 256;
const MAX_BODY_LEN: usize = 2 << 20;

/// Takes the four market callbacks, and only stamped ones. Run it on a [`verified_only`](super::Host::verified_only)
/// host, so that callers are told why a token did not pass.
pub struct Inbox(mpsc::Sender<Delivery>);

/// A verified callback whose caller waits for the answer. Dropping it answers 503, which callers retry.
#[derive(Debug)]
pub struct Delivery {
    /// The token's issuer.
    pub caller: Did,
    /// The procedure that was called.
    pub callback: Callback,
    /// The JSON input, as it was written.
    pub body: Box<RawValue>,
    reply: oneshot::Sender<Response>,
}

impl Delivery {
    /// Answers `{"ok":true}`.
    pub fn accept(self) {
        self.answer(respond_json(StatusCode::OK, r#"{"ok":true}"#));
    }

    /// Answers with any response.
    pub fn answer(self, response: Response) {
        _ = self.reply.send(response);
    }
}

impl Inbox {
    /// The handler, and the queue that it fills.
    pub fn new() -> (Self, mpsc::Receiver<Delivery>) {
        let (sender, deliveries) = mpsc::channel(QUEUE_LEN);
        (Self(sender), deliveries)
    }

    async fn deliver(&self, request: Request) -> Result<Response, Failure> {
        let callback = Callback::of(&request)?
            .ok_or_else(|| ErrorName::NotFound.because("this host takes only the market's four callbacks"))?;
        let caller = request.headers().get(headers::RELAY_CALLER).and_then(|stamp| stamp.to_str().ok()?.parse().ok());
        let caller =
            caller.ok_or_else(|| ErrorName::AuthenticationRequired.because("the token could not be verified"))?;
        if request.method() != Method::POST {
            return Err(ErrorName::InvalidRequest.because("a callback must be a POST"));
        }
        let body = request.into_body().read(MAX_BODY_LEN).await;
        let body = body.map_err(|_| ErrorName::PayloadTooLarge.because("the body is over 2 MiB, or broke off"))?;
        let body = serde_json::from_slice(&body)
            .map_err(|error| ErrorName::InvalidRequest.because(format!("the body is not JSON: {error}")))?;
        let (reply, answer) = oneshot::channel();
        _ = self.0.send(Delivery { caller, callback, body, reply }).await;
        answer.await.map_err(|_| ErrorName::HostBusy.because("the host could not take the callback"))
    }
}

impl Handler for Inbox {
    async fn handle(&self, request: Request) -> Response {
        if request.method() == Method::OPTIONS {
            return headers::preflight(request.headers());
        }
        self.deliver(request).await.unwrap_or_else(|failure| failure.to_response())
    }
}
