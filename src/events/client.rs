//! Publishing and watching from a program.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::EventName;
use super::client_end::{self, Command};
use crate::client::RelayUrl;
use crate::identity::{Did, SecretKey};
use crate::tls::Roots;

const QUEUE_LEN: usize = 256;

/// What to watch.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Subscription {
    /// Whose event.
    pub publisher: Did,
    /// Which event.
    pub event: EventName,
    /// Members that an event's data must have, with equal values.
    pub filter: Map<String, Value>,
    /// Comes back with each event.
    pub tag: Option<Value>,
    /// Whether to start with the latest event, also after a reconnect.
    pub first_shot: bool,
}

impl Subscription {
    /// Every future event of this name.
    pub fn new(publisher: Did, event: EventName) -> Self {
        Self { publisher, event, filter: Map::new(), tag: None, first_shot: false }
    }
}

/// One event, as a watcher gets it.
#[derive(Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Event {
    /// Who sent it, as the relay has verified.
    pub publisher: Did,
    /// Its name.
    pub event: EventName,
    /// What was published, as it was written.
    pub data: Box<RawValue>,
    /// The subscription's tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<Value>,
}

/// What a [`Watch`] yields.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice {
    /// The relay has the subscription, for the first time or again.
    Subscribed,
    /// An event.
    Event(Event),
    /// Events may have been lost here: this client or the publisher reconnected, or the watch was not read.
    Missed,
    /// The relay said no, and the watch ends.
    Refused(String),
}

/// Something that the client works around or cannot mend, outside any watch.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Trouble {
    /// The channel could not be opened, or has ended.
    #[error("{reason}; trying again in {retry_in:.1?}")]
    Disconnected {
        /// Why.
        reason: String,
        /// Whether the channel had opened. If so, events that were on their way may be lost.
        was_open: bool,
        /// The pause before the next attempt.
        retry_in: Duration,
    },
    /// A declaration or an event was refused.
    #[error("the relay refused {0}")]
    Refused(String),
}

/// Why a client has stopped for good.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EventsError {
    /// The relay said no, and would say so again.
    #[error("the relay refused this client: {0}")]
    Refused(String),
    /// The channel broke before the relay had confirmed the last events.
    #[error("the event channel broke at its end; the last events may be lost")]
    Unconfirmed,
    /// The client had stopped before.
    #[error("the event channel has closed")]
    Closed,
    /// An HTTP client could not be built.
    #[error("cannot set up outbound HTTP")]
    Client(#[from] reqwest::Error),
}

/// How to connect.
pub struct Builder {
    pub(super) relay: RelayUrl,
    pub(super) key: SecretKey,
    pub(super) issuer: Did,
    pub(super) repo: Option<Did>,
    pub(super) publishes: bool,
    pub(super) roots: Roots,
    pub(super) on_trouble: Box<dyn Fn(Trouble) + Send + Sync>,
}

impl Builder {
    /// Asks for the right to publish, to which the relay's admission policy applies. `repo` is as for a host.
    #[must_use]
    pub fn publishing(self, repo: Option<Did>) -> Self {
        Self { publishes: true, repo, ..self }
    }

    /// Acts as a repo whose DID document has this key as `#atproto`.
    #[must_use]
    pub fn issuer(self, issuer: Did) -> Self {
        Self { issuer, ..self }
    }

    /// Trusts these certificate authorities.
    #[must_use]
    pub fn roots(self, roots: Roots) -> Self {
        Self { roots, ..self }
    }

    /// Calls `on_trouble` when the channel breaks or the relay refuses to publish something.
    #[must_use]
    pub fn on_trouble(self, on_trouble: impl Fn(Trouble) + Send + Sync + 'static) -> Self {
        Self { on_trouble: Box::new(on_trouble), ..self }
    }

    /// Starts a task that keeps the channel open, and declares and subscribes again after each reconnect. It ends at a
    /// final refusal, or when all [`Events`] are dropped and the relay has handled all that they sent.
    pub fn connect(self) -> (Events, JoinHandle<Result<(), EventsError>>) {
        let (commands, queue) = mpsc::channel(QUEUE_LEN);
        (Events { commands, next_id: Arc::default() }, tokio::spawn(client_end::run(self, queue)))
    }
}

/// A handle on an event channel. Cloning is cheap.
#[derive(Clone)]
pub struct Events {
    commands: mpsc::Sender<Command>,
    next_id: Arc<AtomicU64>,
}

impl Events {
    /// A client that acts as `key`'s did:key.
    pub fn builder(relay: RelayUrl, key: SecretKey) -> Builder {
        let (issuer, roots) = (key.did_key().into(), Roots::default());
        Builder { relay, key, issuer, repo: None, publishes: false, roots, on_trouble: Box::new(drop) }
    }

    /// Declares an event as public, or for the DIDs in `guard` only. Declaring it again changes that.
    pub async fn declare(&self, event: EventName, guard: Option<Vec<Did>>) -> Result<(), EventsError> {
        self.send(Command::Declare(event, guard)).await
    }

    /// Queues an event, waiting while the queue is full.
    pub async fn publish(&self, event: &EventName, data: &RawValue) -> Result<(), EventsError> {
        self.send(Command::Publish(format!(r#"{{"type":"publish","event":"{}","data":{data}}}"#, event.as_str()))).await
    }

    /// Starts to watch; dropping the result withdraws. On a channel that is closing, the watch simply ends.
    pub async fn subscribe(&self, subscription: Subscription) -> Watch {
        let (sender, notices) = mpsc::channel(QUEUE_LEN);
        _ = self.send(Command::Subscribe(self.next_id.fetch_add(1, Relaxed), Box::new(subscription), sender)).await;
        Watch { notices, commands: self.commands.downgrade() }
    }

    async fn send(&self, command: Command) -> Result<(), EventsError> {
        self.commands.send(command).await.map_err(|_| EventsError::Closed)
    }
}

/// A remote subscription as a local stream.
pub struct Watch {
    notices: mpsc::Receiver<Notice>,
    commands: mpsc::WeakSender<Command>,
}

impl Watch {
    /// The next notice, or nothing once the watch has ended.
    pub async fn next(&mut self) -> Option<Notice> {
        self.notices.recv().await
    }
}

impl futures_util::Stream for Watch {
    type Item = Notice;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Notice>> {
        self.notices.poll_recv(cx)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.notices.close();
        // If the queue is full, the next event for this watch withdraws it.
        _ = self.commands.upgrade().map(|commands| commands.try_send(Command::Tidy));
    }
}
