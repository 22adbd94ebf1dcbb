//! The relay's own events, for operators: registrations, refusals and deliveries, without bodies or tokens.

use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::StreamBody;
use serde_json::Value;

use crate::events::EventName;
use crate::events::hub::{Declaration, Hub, Peer, Topic};
use crate::events::outbox::Outbox;
use crate::exchange::{Body, Budget, Charge};

/// No DID, so that no peer of the event channel can name it.
const PUBLISHER: &str = "relay";

pub struct Feed {
    topic: Arc<Topic>,
    declaration: Declaration,
}

impl Feed {
    pub fn new(hub: &Arc<Hub>) -> Self {
        let (name, budget): (EventName, _) = ("log".parse().expect("it is a name"), Budget::new(usize::MAX));
        let (topic, own) = (
            hub.topic(PUBLISHER, &name),
            Peer { did: PUBLISHER.into(), outbox: Outbox::new(&budget), is_local: false },
        );
        Self { declaration: topic.clone().declare(&Arc::new(own), None, Charge::new(&budget)), topic }
    }

    /// Costs one load while nobody watches.
    pub fn publish(&self, entry: impl FnOnce() -> Value) {
        if self.declaration.is_watched() {
            let mut entry = entry();
            entry["time"] = humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string().into();
            _ = self.declaration.publish(&entry.to_string());
        }
    }

    /// The frames of a subscription, a line each, until `end`. For a reader that is too slow, the body breaks off.
    pub fn watch(&self, budget: &Arc<Budget>, end: impl Future<Output = ()> + Send + 'static) -> Body {
        let peer = Arc::new(Peer { did: "operator".into(), outbox: Outbox::new(budget), is_local: false });
        let subscribed = self.topic.clone().subscribe(&peer, &Default::default(), "}".into(), false, &[]);
        let lines = futures_util::stream::poll_fn(move |cx| {
            let _held = &subscribed;
            let lines = std::task::ready!(peer.outbox.poll_lines(cx));
            Poll::Ready(Some(lines.map(|lines| Frame::data(Bytes::from(lines))).map_err(|_| "the reader is too slow")))
        });
        Body::stream(StreamBody::new(lines.take_until(end)))
    }
}
