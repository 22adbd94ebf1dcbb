//! The relay's end of an `h2` link: a stream for each request.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::client::{Builder, Connection, ResponseFuture, SendRequest};
use h2::{Reason, RecvStream, SendStream};
use http::header::{AUTHORIZATION, CONTENT_LENGTH};
use http::{StatusCode, Version};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::batch::Batched;
use super::inbound::Inbound;
use super::outbound::send_body;
use super::session::{Session, ended};
use super::{INDEXED_TOKEN, UPGRADE, configured, tunnel};
use crate::exchange::websocket::BRIEF_CLOSE;
use crate::exchange::{Body, Charge, ErrorName, Failure, Request, Response, Socket, headers, splice};
use crate::link::driver::drive;
use crate::link::liveness::Meter;
use crate::link::{Budgets, Ended, Goodbye, SendError, link_lost};

const MAX_QUEUED_STREAMS: usize = 4096;

/// Starts HTTP/2. Nothing reaches the host before the driver runs, so the preface tells it that it is registered.
pub async fn open(socket: Socket, budgets: &Budgets) -> Result<(Sender, Box<Driver>), h2::Error> {
    let mut session = Session::new(socket, Charge::new(&budgets.responses.sibling()));
    let (requests, mut connection) =
        configured!(Builder::new()).enable_push(false).handshake(session.socket.clone()).await?;
    session.pings = connection.ping_pong();
    let state = Arc::new(State::default());
    let sender =
        Sender { requests, inbound: session.inbound.clone(), state: state.clone(), meter: session.pulse.meter.clone() };
    Ok((sender, Box::new(Driver { connection, session, state })))
}

#[derive(Default)]
struct State {
    is_closed: AtomicBool,
    /// The socket is full.
    is_blocked: AtomicBool,
    unblocked: Notify,
    queued_since_answer: AtomicUsize,
    indexes_tokens: AtomicBool,
    /// Each request that waits for its answer has a clone.
    awaited: Arc<()>,
}

impl State {
    fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.is_blocked.store(false, SeqCst);
        self.unblocked.notify_waiters();
    }
}

pub struct Sender {
    requests: SendRequest<Bytes>,
    inbound: Inbound,
    state: Arc<State>,
    pub meter: Arc<Meter>,
}

impl Sender {
    pub fn is_open(&self) -> bool {
        !self.state.is_closed.load(SeqCst)
    }

    pub async fn send(&self, request: Request) -> Result<Response, SendError> {
        if self.state.is_blocked.load(SeqCst) {
            // Out here a request can still be withdrawn, or moved to another link. In `h2`'s queue it cannot.
            let unblocked = self.state.unblocked.notified();
            if self.state.is_blocked.load(SeqCst) {
                unblocked.await;
            }
        }
        let _awaited = self.state.awaited.clone();
        let (answer, mut stream, body) = self.start(request)?;
        let head = match body {
            Upload::Whole(bytes) => {
                let mut stream = ResetOnDrop(Some(&mut stream));
                stream.send_whole(bytes);
                let head = answer.await;
                stream.0 = None;
                head
            }
            Upload::Stream { body, awaits_continue } => {
                return Ok(Box::pin(self.upload(answer, stream, body, awaits_continue)).await?);
            }
            Upload::Upgrade => return Ok(self.switch(answer.await.map_err(failure)?, stream)),
        };
        Ok(self.response(head.map_err(failure)?))
    }

    fn start(&self, request: Request) -> Result<(ResponseFuture, SendStream<Bytes>, Upload), SendError> {
        let mut requests = self.requests.clone();
        // It fails once the connection has ended, or the host has said that it takes no new streams.
        if !self.is_open() || !is_ready(&mut requests) {
            self.state.is_closed.store(true, SeqCst);
            return Err(SendError::Unsent(Box::new(request)));
        }
        let (mut head, body) = request.into_parts();
        // With this version `h2` takes the target as it is, and `Host` stays a header.
        head.version = Version::HTTP_11;
        if self.state.indexes_tokens.load(Relaxed)
            && head.headers.contains_key(headers::RELAY_CALLER)
            && let Some(token) = head.headers.remove(AUTHORIZATION)
        {
            head.headers.insert(INDEXED_TOKEN, token);
        }
        let upload = if let Some(protocol) = headers::take_upgrade(&mut head.headers) {
            head.headers.insert(UPGRADE, protocol);
            head.headers.remove(CONTENT_LENGTH);
            Upload::Upgrade
        } else if let Some(bytes) = body.as_whole() {
            Upload::Whole(bytes.clone())
        } else {
            Upload::Stream { awaits_continue: headers::expects_continue(&head.headers), body }
        };
        let is_complete = matches!(&upload, Upload::Whole(bytes) if bytes.is_empty());
        let (answer, stream) =
            requests.send_request(http::Request::from_parts(head, ()), is_complete).map_err(failure)?;
        // Past the host's own limit on streams, `h2` queues them, and keeps even those that are cancelled.
        if !is_ready(&mut requests) && self.state.queued_since_answer.fetch_add(1, Relaxed) > MAX_QUEUED_STREAMS {
            self.state.is_closed.store(true, SeqCst);
        }
        Ok((answer, stream, upload))
    }

    /// Sends the body while it waits for the answer, and on after an early one.
    async fn upload(
        &self,
        mut answer: ResponseFuture,
        mut stream: SendStream<Bytes>,
        body: Body,
        awaits_continue: bool,
    ) -> Result<Response, Failure> {
        // The first read of the body tells the caller to continue, so that waits for the origin's word.
        let is_invited = !awaits_continue || poll_fn(|cx| answer.poll_informational(cx)).await.is_some();
        let send = || AbortOnDropHandle::new(tokio::spawn(async move { send_body(body, &mut stream).await }));
        let (head, sending) = if is_invited {
            let sending = send();
            (answer.await.map_err(failure)?, sending)
        } else {
            let head = answer.await.map_err(failure)?;
            if !head.status().is_success() {
                // Dropping the unread body and its stream now would reset the answer.
                return Ok(self.response(head).map(|body| body.holding(send)));
            }
            (head, send())
        };
        sending.detach();
        Ok(self.response(head))
    }

    fn switch(&self, mut head: http::Response<RecvStream>, stream: SendStream<Bytes>) -> Response {
        let Some(protocol) = head.headers_mut().remove(UPGRADE) else { return self.response(head) };
        *head.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        headers::set_upgrade(head.headers_mut(), protocol);
        head.map(|received| {
            let host = tunnel::socket(self.inbound.track(received, None), stream);
            Body::upgrade(|caller| splice(caller, host))
        })
    }

    fn response(&self, head: http::Response<RecvStream>) -> Response {
        self.state.queued_since_answer.store(0, Relaxed);
        let (mut head, stream) = head.into_parts();
        head.version = Version::HTTP_11;
        if head.headers.remove(INDEXED_TOKEN).is_some() {
            self.state.indexes_tokens.store(true, Relaxed);
        }
        let body = self.inbound.body(stream, &head.headers);
        Response::from_parts(head, body)
    }
}

fn is_ready(requests: &mut SendRequest<Bytes>) -> bool {
    matches!(requests.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(())))
}

enum Upload {
    Whole(Bytes),
    Stream { body: Body, awaits_continue: bool },
    Upgrade,
}

/// Takes back what has not left yet when the caller stops waiting.
struct ResetOnDrop<'a>(Option<&'a mut SendStream<Bytes>>);

impl ResetOnDrop<'_> {
    fn send_whole(&mut self, bytes: Bytes) {
        if let Some(stream) = self.0.as_mut().filter(|_| !bytes.is_empty()) {
            // If it fails, so does the answer.
            _ = stream.send_data(bytes, true);
        }
    }
}

impl Drop for ResetOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(stream) = &mut self.0 {
            stream.send_reset(Reason::CANCEL);
        }
    }
}

fn failure(error: h2::Error) -> Failure {
    match error.reason() {
        // RFC 9113 section 8.7: the host has promised that it did nothing.
        Some(Reason::REFUSED_STREAM) if error.is_remote() => {
            ErrorName::HostBusy.because("the host refused the request unread")
        }
        Some(Reason::NO_ERROR) if error.is_go_away() && error.is_remote() => {
            ErrorName::HostOffline.because("the host was leaving, and did not read the request")
        }
        Some(reason) if error.is_reset() => {
            ErrorName::BadHostResponse.because(format!("the stream was reset: {reason}"))
        }
        _ => link_lost(),
    }
}

pub struct Driver {
    connection: Connection<Batched>,
    session: Session,
    state: Arc<State>,
}

impl Driver {
    pub async fn run(&mut self, goodbye: &mut oneshot::Receiver<Goodbye>) -> Ended {
        let awaited = Arc::downgrade(&self.state.awaited);
        // One clone is the link's own, so this asks for two requests.
        let ended = drive(goodbye, move || awaited.strong_count() > 2, |cx| self.poll_connection(cx)).await;
        self.state.close();
        // With the socket full, a frame may be half written.
        if let (Ended::Here(goodbye), false) = (&ended, self.session.socket.is_blocked()) {
            _ = Box::pin(timeout(BRIEF_CLOSE, self.say_goodbye(goodbye.reason))).await;
        }
        ended
    }

    /// Sends a GOAWAY with the reason (RFC 9113 section 6.8), which `h2` has no call for on a client.
    async fn say_goodbye(&mut self, reason: &str) -> std::io::Result<u64> {
        const GOAWAY: u32 = 7;
        let length_and_type = (8 + reason.len() as u32) << 8 | GOAWAY;
        let frame =
            [&length_and_type.to_be_bytes()[..], &[0; 9], &u32::from(Reason::CANCEL).to_be_bytes(), reason.as_bytes()];
        let socket = &mut self.session.socket;
        socket.write_all(&frame.concat()).await?;
        socket.shutdown().await?;
        tokio::io::copy(socket, &mut tokio::io::sink()).await
    }

    fn poll_connection(&mut self, cx: &mut Context<'_>) -> Poll<Ended> {
        let unblockings = self.session.pulse.unblockings();
        if let Poll::Ready(result) = Pin::new(&mut self.connection).poll(cx) {
            return Poll::Ready(ended(result));
        }
        let upkeep = self.session.poll_upkeep(cx, |window| self.connection.set_initial_window_size(window));
        // Beside a large upload the socket is full again at once, so any progress lets the waiting requests in.
        let was_blocked = self.state.is_blocked.swap(self.session.socket.is_blocked(), SeqCst);
        if was_blocked && self.session.pulse.unblockings() != unblockings {
            self.state.unblocked.notify_waiters();
        }
        upkeep
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.state.close();
    }
}
