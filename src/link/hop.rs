//! The way to a host whose link another node holds: `h2` links between the two nodes, which all such hosts share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderName, HeaderValue};
use parking_lot::RwLock;

use super::{SendError, Transport, h2, link_lost, spare_of};
use crate::exchange::{ErrorName, Failure, Request, Response, respond};
use crate::gate::Callback;
use crate::identity::Label;

/// The link whose policy the gate has applied, and its label.
const TARGET: HeaderName = HeaderName::from_static("x-relay-hop");
/// Marks the far node's own answers. A link's host end would remove a name that starts with `x-relay-`.
const FAILURE: HeaderName = HeaderName::from_static("keyrelay-hop-failure");
const MAX_MESSAGE_LEN: usize = 4096;

/// Another node.
pub struct Node {
    pub address: SocketAddr,
    /// For all else, and for callbacks, so that stalled streams cannot hold a callback up. Absent while they are down.
    pub links: [RwLock<Option<Arc<h2::Sender>>>; 2],
}

impl Node {
    pub fn is_connected(&self) -> bool {
        self.links.iter().all(|place| place.read().as_ref().is_some_and(|link| link.is_open()))
    }
}

pub struct Sender {
    pub node: Arc<Node>,
    /// The kind of the host's own link.
    pub transport: Transport,
    target: HeaderValue,
    /// The node has said that the link is gone, ahead of the directory.
    is_gone: AtomicBool,
}

impl Sender {
    pub fn new(node: Arc<Node>, transport: Transport, label: &Label, since: u64) -> Option<Self> {
        Some(Self { node, transport, target: format!("{since} {label}").try_into().ok()?, is_gone: false.into() })
    }

    pub fn is_open(&self) -> bool {
        !self.is_gone.load(Relaxed) && self.node.is_connected()
    }

    pub async fn send(&self, mut request: Request) -> Result<Response, SendError> {
        let kind = usize::from(matches!(Callback::of(&request), Ok(Some(_))));
        let Some(link) = self.node.links[kind].read().clone() else { return Err(SendError::Unsent(Box::new(request))) };
        let spare = spare_of(&request);
        request.headers_mut().insert(TARGET, self.target.clone());
        let failure = match link.send(request).await {
            Ok(response) if !response.headers().contains_key(FAILURE) => return Ok(response),
            Ok(response) => Box::pin(read_failure(response)).await.unwrap_or_else(link_lost),
            Err(SendError::Failed(failure)) => failure,
            Err(SendError::Unsent(mut request)) => {
                request.headers_mut().remove(TARGET);
                return Err(SendError::Unsent(request));
            }
        };
        if failure.name != ErrorName::HostOffline {
            return Err(failure.into());
        }
        self.is_gone.store(true, Relaxed);
        Err(spare.map_or(failure.into(), |spare| SendError::Unsent(Box::new(spare))))
    }
}

async fn read_failure(response: Response) -> Option<Failure> {
    let name: ErrorName = response.headers().get(FAILURE)?.to_str().ok()?.parse().ok()?;
    let message = response.into_body().read(MAX_MESSAGE_LEN).await.unwrap_or_default();
    Some(name.because(String::from_utf8_lossy(&message).into_owned()))
}

/// The far end: answers with what `deliver` makes of the label, the link and the request.
pub async fn answer(
    mut request: Request,
    deliver: impl AsyncFnOnce(&str, u64, Request) -> Result<Response, Failure>,
) -> Response {
    let target = request.headers_mut().remove(TARGET);
    let target = target.as_ref().and_then(|target| target.to_str().ok()?.split_once(' '));
    let outcome = match target.and_then(|(since, label)| Some((since.parse().ok()?, label))) {
        Some((since, label)) => deliver(label, since, request).await,
        // A probe.
        None => Ok(Response::default()),
    };
    match outcome {
        Ok(mut response) => {
            response.headers_mut().remove(FAILURE);
            response
        }
        Err(failure) => {
            let mut response = respond(failure.name.status(), failure.message.into_owned());
            response.headers_mut().insert(FAILURE, HeaderValue::from_static(failure.name.into()));
            response
        }
    }
}
