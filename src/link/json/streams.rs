//! The streams that share a `json` link. The wire has no flow control, so this table supplies the bounds.
//!
//! A stream whose reader lags makes the link pause for a moment. If that does not help, it alone is reset.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep};
use tokio_websockets::Message;

use super::frame::{Frame, Writer};
use crate::exchange::{Budget, Charge, wake};
use crate::identity::BASE64;

const PAUSE_ABOVE: usize = 1 << 20;
const RESUME_BELOW: usize = 512 << 10;
const RESET_ABOVE: usize = 8 << 20;
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// After a pause that did not help, the link does not pause for this long, so stalled streams cannot take turns.
const REST_AFTER_VAIN_PAUSE: Duration = Duration::from_secs(10);
/// What a queued message costs besides its bytes.
const MESSAGE_OVERHEAD: usize = 64;
/// A stream stops reading from its socket while this much of it waits for the link.
const MAX_UNSENT: usize = 128 << 10;

/// Why a stream ends.
#[derive(Clone)]
pub struct Close {
    pub code: u16,
    pub reason: String,
}

impl Close {
    pub fn new(code: u16, reason: &str) -> Self {
        Self { code, reason: crate::text::excerpt(reason) }
    }
}

#[derive(Default)]
struct Table {
    streams: HashMap<Arc<str>, Entry>,
    outbox: VecDeque<(Arc<str>, Bytes)>,
    link: Option<Waker>,
}

struct Entry {
    inbox: VecDeque<Message>,
    held: Charge,
    /// Has made the link pause in vain, and has not caught up since.
    is_laggard: bool,
    unsent: usize,
    close: Option<Close>,
    reader: Option<Waker>,
}

impl Entry {
    fn end(&mut self, close: Close) {
        self.close.get_or_insert(close);
        wake(self.reader.take());
    }
}

/// The link's side of the table.
pub struct Streams {
    table: Arc<Mutex<Table>>,
    budget: Arc<Budget>,
    pause: Option<(Arc<str>, Pin<Box<Sleep>>)>,
    no_pause_until: Instant,
}

impl Streams {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { table: Arc::default(), budget: budget.clone(), pause: None, no_pause_until: Instant::now() }
    }

    /// `closing_kind` is the frame that tells the peer when this end leaves the stream.
    pub fn open(&self, id: &str, closing_kind: &'static str) -> Stream {
        let (id, held) = (Arc::<str>::from(id), Charge::new(&self.budget));
        let entry = Entry { inbox: VecDeque::new(), held, is_laggard: false, unsent: 0, close: None, reader: None };
        self.table.lock().streams.insert(id.clone(), entry);
        Stream { table: self.table.clone(), id, closing_kind, farewell: Close::new(1000, "caller disconnected") }
    }

    pub fn is_idle(&self) -> bool {
        let table = self.table.lock();
        table.streams.is_empty() && table.outbox.is_empty()
    }

    pub fn poll_outgoing(&self, cx: &mut Context<'_>) -> Poll<Bytes> {
        let table = &mut *self.table.lock();
        let Some((id, frame)) = table.outbox.pop_front() else {
            table.link = Some(cx.waker().clone());
            return Poll::Pending;
        };
        if let Some(entry) = table.streams.get_mut(&id) {
            entry.unsent = entry.unsent.saturating_sub(frame.len());
            wake(entry.reader.take());
        }
        Poll::Ready(frame)
    }

    /// Takes a frame if it belongs to one of this link's streams.
    pub fn receive(&mut self, frame: &Frame<'_>) {
        let Some(id) = frame.subscription_id.as_deref() else { return };
        let message = match frame.kind() {
            "subscriptionData" => BASE64.decode(frame.data.as_deref().unwrap_or_default()).ok().map(Message::binary),
            "subscriptionEvent" => frame.message.map(|json| Message::text(json.get().to_owned())),
            "subscriptionClose" | "subscriptionCancel" => None,
            _ => return,
        };
        let mut table = self.table.lock();
        let Some(entry) = table.streams.get_mut(id).filter(|entry| entry.close.is_none()) else { return };
        let Some(message) = message else {
            let code = frame.code.and_then(|code| code.try_into().ok()).unwrap_or(1000);
            return entry.end(match frame.kind() {
                // Passing over it would leave a gap that the reader cannot see.
                "subscriptionData" | "subscriptionEvent" => Close::new(1007, "the peer sent a malformed message"),
                _ => Close::new(code, frame.reason.as_deref().unwrap_or_default()),
            });
        };
        let held = entry.held.bytes();
        if held > RESET_ABOVE || (held > 0 && !entry.held.has_room()) {
            entry.inbox = VecDeque::new();
            entry.held.set(0);
            entry.end(Close::new(1008, "consumer too slow"));
            // At once, since the reader may be stuck for long, and the peer sends on until it is told.
            return table.outbox.push_back((
                id.into(),
                closing_frame("subscriptionCancel", id, &Close::new(1008, "consumer too slow")),
            ));
        }
        entry.held.set(held + MESSAGE_OVERHEAD + message.as_payload().len());
        entry.inbox.push_back(message);
        wake(entry.reader.take());
        if entry.held.bytes() > PAUSE_ABOVE && !entry.is_laggard && self.no_pause_until <= Instant::now() {
            self.pause = Some((id.into(), Box::pin(sleep(MAX_PAUSE))));
        }
    }

    /// Ready unless the link is pausing for a stream to catch up.
    pub fn poll_may_read(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some((id, timer)) = &mut self.pause else { return Poll::Ready(()) };
        let table = &mut *self.table.lock();
        if let Some(entry) = table.streams.get_mut(id).filter(|entry| entry.held.bytes() >= RESUME_BELOW) {
            if timer.as_mut().poll(cx).is_pending() {
                table.link = Some(cx.waker().clone());
                return Poll::Pending;
            }
            entry.is_laggard = true;
            self.no_pause_until = Instant::now() + REST_AFTER_VAIN_PAUSE;
        }
        self.pause = None;
        Poll::Ready(())
    }

    /// Ends every stream, once its reader has had what is queued.
    pub fn end_all(&self, close: &Close) {
        let mut table = self.table.lock();
        table.outbox.clear();
        table.streams.values_mut().for_each(|entry| entry.end(close.clone()));
    }
}

/// One stream's side of the table. Dropping it tells the peer.
pub struct Stream {
    table: Arc<Mutex<Table>>,
    id: Arc<str>,
    closing_kind: &'static str,
    /// What the peer is told.
    pub farewell: Close,
}

impl Stream {
    /// The next message, or why there will be none.
    pub fn poll_receive(&self, cx: &mut Context<'_>) -> Poll<Result<Message, Close>> {
        let table = &mut *self.table.lock();
        let Some(entry) = table.streams.get_mut(&self.id) else {
            return Poll::Ready(Err(Close::new(1011, "replaced")));
        };
        let Some(message) = entry.inbox.pop_front() else {
            entry.reader = Some(cx.waker().clone());
            return entry.close.clone().map_or(Poll::Pending, |close| Poll::Ready(Err(close)));
        };
        let before = entry.held.bytes();
        entry.held.set(before - MESSAGE_OVERHEAD - message.as_payload().len());
        if (entry.held.bytes()..=before).contains(&RESUME_BELOW) {
            entry.is_laggard = false;
            wake(table.link.take());
        }
        Poll::Ready(Ok(message))
    }

    pub fn poll_may_send(&self, cx: &mut Context<'_>) -> Poll<()> {
        match self.table.lock().streams.get_mut(&self.id) {
            Some(entry) if entry.unsent >= MAX_UNSENT && entry.close.is_none() => {
                entry.reader = Some(cx.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }

    /// Starts a frame of this stream.
    pub fn frame(&self, kind: &'static str, capacity: usize) -> Writer {
        stream_frame(kind, &self.id, capacity)
    }

    pub fn send(&self, frame: Bytes) {
        let table = &mut *self.table.lock();
        if let Some(entry) = table.streams.get_mut(&self.id).filter(|entry| entry.close.is_none()) {
            entry.unsent += frame.len();
            table.outbox.push_back((self.id.clone(), frame));
            wake(table.link.take());
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        if table.streams.remove(&self.id).is_some_and(|entry| entry.close.is_none()) {
            table.outbox.push_back((self.id.clone(), closing_frame(self.closing_kind, &self.id, &self.farewell)));
        }
        wake(table.link.take());
    }
}

fn stream_frame(kind: &'static str, id: &str, capacity: usize) -> Writer {
    let mut frame = Writer::new(kind, 512 + capacity);
    frame.name("subscriptionId").string(id);
    frame
}

fn closing_frame(kind: &'static str, id: &str, close: &Close) -> Bytes {
    let mut frame = stream_frame(kind, id, 0);
    frame.name("code").raw(&close.code.to_string()).name("reason").string(&close.reason);
    frame.finish().into()
}
