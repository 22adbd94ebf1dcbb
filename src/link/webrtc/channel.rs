//! A data channel as a byte stream.
//!
//! All channels share one receive window, so each is drained at once, whatever its reader does. Between ends that know
//! the signals, credit keeps the sender near the reader. Otherwise a reader that falls too far behind is reset alone.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use webrtc::data_channel::DataChannelEvent;

use super::peer::{Channel, SEND_BUFFER_LEN};
use crate::exchange::{Budget, Charge, Socket, wake};
use crate::link::liveness::Meter;

pub const MAX_MESSAGE_LEN: usize = 16 * 1024;
const RESET_ABOVE: usize = 16 << 20;
/// What a sender may have outstanding, with signals. Its reader returns credit in quarters.
const WINDOW: usize = 1 << 20;
/// A message this small is kept whatever the budget says, so that stalled downloads cannot fail a callback.
const ALWAYS_FITS: usize = 64 * 1024;
/// Likewise, a channel may always have this much on its way, so that uploads cannot stop a callback.
const ALWAYS_SENT: usize = 2 * MAX_MESSAGE_LEN;
/// The library does not announce acknowledgements.
const SETTLE_EVERY: Duration = Duration::from_millis(25);
const CLOSE_DEADLINE: Duration = Duration::from_secs(20);

/// What the channels of one link share.
pub struct Channels {
    pub has_signals: bool,
    pub unread: Arc<Budget>,
    /// For what has been written, until the peer acknowledges it.
    pub unsent: Arc<Budget>,
    pub meter: Arc<Meter>,
    pub ended: CancellationToken,
    /// A channel's task ends once the peer has had all that was written to it.
    pub tasks: TaskTracker,
    /// When the peer first closed a channel.
    pub first_hang_up: std::sync::OnceLock<Instant>,
}

struct Shared {
    state: Mutex<State>,
    /// Tells the channel's task of credit to send, or that the stream is finished with.
    needs_task: Notify,
    needs_settling: Notify,
}

struct State {
    received: VecDeque<BytesMut>,
    held: Charge,
    /// At most this much is in the library's send buffer.
    in_flight: usize,
    unsent: Charge,
    /// How reading ends, once `received` is empty.
    end: Option<Result<(), &'static str>>,
    credit_owed: usize,
    credit: usize,
    is_done: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl State {
    fn wake(&mut self) {
        [self.reader.take(), self.writer.take()].into_iter().flatten().for_each(Waker::wake);
    }

    fn set_in_flight(&mut self, bytes: usize) {
        self.in_flight = bytes.min(SEND_BUFFER_LEN);
        self.unsent.set(self.in_flight.saturating_sub(ALWAYS_SENT));
    }

    fn receive(&mut self, data: BytesMut) {
        let held = self.held.bytes() + data.len();
        if held > RESET_ABOVE || (held > ALWAYS_FITS && !self.held.has_room()) {
            (self.received, self.end, self.is_done) =
                (VecDeque::new(), Some(Err("the reader fell too far behind")), true);
            return self.held.set(0);
        }
        self.held.set(held);
        match self.received.back_mut() {
            // Tiny messages would take far more room than they are charged for.
            Some(last) if last.len() + data.len() <= MAX_MESSAGE_LEN => last.extend_from_slice(&data),
            _ => self.received.push_back(data),
        }
    }

    /// An empty signal ends the peer's direction, and a number is credit.
    fn signal(&mut self, text: &[u8]) {
        match str::from_utf8(text).ok().and_then(|text| text.parse::<usize>().ok()) {
            Some(credit) => self.credit = self.credit.saturating_add(credit),
            None if text.is_empty() => _ = self.end.get_or_insert(Ok(())),
            None => {}
        }
    }
}

impl Channels {
    pub fn new(has_signals: bool, unread: Arc<Budget>, unsent: Arc<Budget>, ended: &CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            has_signals,
            unread,
            unsent,
            meter: Arc::default(),
            ended: ended.clone(),
            tasks: TaskTracker::new(),
            first_hang_up: Default::default(),
        })
    }

    /// Takes over an open channel, and closes it when the socket is dropped.
    pub fn socket(self: &Arc<Self>, channel: Channel) -> Socket {
        let state = State {
            received: VecDeque::new(),
            held: Charge::new(&self.unread),
            in_flight: 0,
            unsent: Charge::new(&self.unsent),
            end: None,
            credit_owed: 0,
            credit: if self.has_signals { WINDOW } else { usize::MAX },
            is_done: false,
            reader: None,
            writer: None,
        };
        let shared =
            Arc::new(Shared { state: Mutex::new(state), needs_task: Notify::new(), needs_settling: Notify::new() });
        let (link, task_shared, task_channel) = (self.clone(), shared.clone(), channel.clone());
        self.tasks.spawn(async move {
            link.ended.run_until_cancelled(link.tend(&task_channel, &task_shared)).await;
            let mut state = task_shared.state.lock();
            state.end.get_or_insert(Err("the link ended"));
            state.is_done = true;
            state.set_in_flight(0);
            state.wake();
        });
        let socket =
            ChannelSocket { channel, shared, has_signals: self.has_signals, sending: None, is_shut_down: false };
        Box::new(self.meter.clone().wrap(Box::new(socket)))
    }

    async fn tend(&self, channel: &Channel, shared: &Shared) {
        let is_closed = tokio::select! {
            biased;
            is_closed = self.drain(channel, shared) => is_closed,
            () = self.give_credit(channel, shared) => false,
            never = settle(channel, shared) => match never {},
        };
        if !is_closed {
            close(channel).await;
        }
    }

    /// Returns whether it was the peer that closed the channel.
    async fn drain(&self, channel: &Channel, shared: &Shared) -> bool {
        loop {
            let event = channel.poll().await;
            let mut state = shared.state.lock();
            state.wake();
            match event {
                Some(DataChannelEvent::OnMessage(message)) if message.is_string && self.has_signals => {
                    state.signal(&message.data)
                }
                Some(DataChannelEvent::OnMessage(message)) if !message.data.is_empty() && state.end.is_none() => {
                    state.receive(message.data)
                }
                Some(DataChannelEvent::OnClose) | None => {
                    self.first_hang_up.get_or_init(Instant::now);
                    // With signals, a peer that is finished says so first.
                    let is_clean = !self.has_signals && event.is_some() && !self.ended.is_cancelled();
                    state.end.get_or_insert(if is_clean { Ok(()) } else { Err("the channel broke off") });
                    return true;
                }
                Some(_) => {}
            }
            if state.is_done {
                return false;
            }
        }
    }

    async fn give_credit(&self, channel: &Channel, shared: &Shared) {
        loop {
            shared.needs_task.notified().await;
            let (owed, is_done) = {
                let mut state = shared.state.lock();
                (std::mem::take(&mut state.credit_owed), state.is_done)
            };
            if is_done {
                return;
            } else if self.has_signals && owed > 0 {
                _ = channel.send_text(&owed.to_string()).await;
            }
        }
    }
}

/// Returns to the budget what the peer has acknowledged.
async fn settle(channel: &Channel, shared: &Shared) -> Infallible {
    loop {
        while shared.state.lock().unsent.bytes() == 0 {
            shared.needs_settling.notified().await;
        }
        sleep(SETTLE_EVERY).await;
        let before = shared.state.lock().in_flight;
        let acknowledged = before.saturating_sub(channel.outstanding_bytes().await.unwrap_or(0));
        let state = &mut *shared.state.lock();
        state.set_in_flight(state.in_flight.saturating_sub(acknowledged));
        wake(state.writer.take());
    }
}

/// Closes a channel, draining it meanwhile, since one that is unread would stop all the others.
pub async fn close(channel: &Channel) {
    _ = channel.close().await;
    _ = timeout(CLOSE_DEADLINE, closed(channel, |_| {})).await;
}

/// Shows `on_text` the channel's text messages until it closes.
pub async fn closed(channel: &Channel, mut on_text: impl FnMut(&[u8])) {
    loop {
        match channel.poll().await {
            Some(DataChannelEvent::OnClose) | None => return,
            Some(DataChannelEvent::OnMessage(message)) if message.is_string => on_text(&message.data),
            Some(_) => {}
        }
    }
}

/// Whether a channel that this end has created comes to be open. Bytes sent earlier may be lost.
pub async fn opens(channel: &Channel) -> bool {
    matches!(channel.poll().await, Some(DataChannelEvent::OnOpen))
}

struct ChannelSocket {
    channel: Channel,
    shared: Arc<Shared>,
    has_signals: bool,
    sending: Option<BoxFuture<'static, webrtc::error::Result<()>>>,
    is_shut_down: bool,
}

impl ChannelSocket {
    fn finish(&self) {
        self.shared.state.lock().is_done = true;
        self.shared.needs_task.notify_one();
    }
}

impl AsyncRead for ChannelSocket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.shared.state.lock();
        if state.received.is_empty() {
            state.reader = Some(cx.waker().clone());
            return state.end.map_or(Poll::Pending, |end| Poll::Ready(end.map_err(io::Error::other)));
        }
        while let Some(first) = state.received.front_mut().filter(|_| buf.remaining() > 0) {
            let len = first.len().min(buf.remaining());
            buf.put_slice(&first[..len]);
            first.advance(len);
            state.received.pop_front_if(|first| first.is_empty());
            state.held.set(state.held.bytes() - len);
            state.credit_owed += len;
        }
        if state.credit_owed >= WINDOW / 4 {
            self.shared.needs_task.notify_one();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ChannelSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(cx))?;
        let mut state = self.shared.state.lock();
        if state.is_done {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        } else if state.credit == 0 || (state.unsent.bytes() > 0 && !state.unsent.has_room()) {
            state.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let len = bufs.iter().map(|buf| buf.len()).sum::<usize>().min(MAX_MESSAGE_LEN).min(state.credit);
        state.credit -= len;
        let in_flight = state.in_flight + len;
        state.set_in_flight(in_flight);
        if in_flight > ALWAYS_SENT {
            self.shared.needs_settling.notify_one();
        }
        drop(state);
        let mut message = BytesMut::with_capacity(len);
        bufs.iter().for_each(|buf| message.extend_from_slice(&buf[..buf.len().min(len - message.len())]));
        let channel = self.channel.clone();
        self.sending = Some(Box::pin(async move { channel.send(message).await }));
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(sending) = &mut self.sending else { return Poll::Ready(Ok(())) };
        let sent = ready!(sending.as_mut().poll(cx));
        self.sending = None;
        Poll::Ready(sent.map_err(io::Error::other))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        if !self.has_signals {
            self.finish();
        } else if !std::mem::replace(&mut self.is_shut_down, true) {
            let channel = self.channel.clone();
            self.sending = Some(Box::pin(async move { channel.send_text("").await }));
        }
        self.poll_flush(cx)
    }
}

impl Drop for ChannelSocket {
    fn drop(&mut self) {
        self.finish();
    }
}
