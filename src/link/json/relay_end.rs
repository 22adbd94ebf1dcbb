//! The relay's end of a `json` link: requests wait in a queue, and answers are matched to them by id.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use http::Method;
use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, CONTENT_LENGTH, UPGRADE};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio_websockets::{Message, ServerBuilder};

use super::frame::{Frame, Writer, salvage_request_id};
use super::streams::{Close, Streams};
use super::{MAX_FRAME_LEN, bridge, request, response};
use crate::exchange::websocket::Handshake;
use crate::exchange::{Body, Charge, ErrorName, Failure, Request, Response, Socket, headers, wake, websocket};
use crate::identity::Label;
use crate::link::driver::drive;
use crate::link::liveness::Meter;
use crate::link::wire::{End, Wire, frame_text};
use crate::link::{Budgets, Ended, Goodbye, SendError, link_lost};

/// Smaller messages are bounded well enough by the number of connections.
const UNCHARGED_LEN: usize = 16 * 1024;

const MAX_HOLD_UP: Duration = Duration::from_secs(1);

type Reply = oneshot::Sender<Result<Response, SendError>>;

#[derive(Default)]
struct Mailbox {
    is_closed: bool,
    next_id: u64,
    unsent: VecDeque<(u64, Request, Reply)>,
    /// Per link, so that no other host can answer.
    sent: HashMap<u64, Reply>,
    /// Frames that need no answer, each with the permit that bounds their number.
    notices: VecDeque<(String, OwnedSemaphorePermit)>,
    driver: Option<Waker>,
}

impl Mailbox {
    fn open_requests(&self) -> usize {
        self.unsent.len() + self.sent.len()
    }
}

/// Tells a host that has opened its WebSocket why it is not admitted. A browser could not read an HTTP status.
pub async fn refuse(socket: Socket, failure: &Failure) {
    websocket::close(&mut ServerBuilder::new().serve(socket), 1008, &failure.message, websocket::BRIEF_CLOSE).await;
}

/// Greets an admitted host. The link carries requests while the returned driver runs.
pub fn open(socket: Socket, label: &Label, hostname: &str, budgets: Budgets) -> (Sender, Driver) {
    let mut greeting = Writer::new("registered", 2048);
    greeting.name("subdomain").string(label.as_str());
    for name in ["ingressRef", "proxyRef"] {
        greeting.name(name).string(&label.did_web(hostname));
    }
    greeting.name("gate").raw("true");
    let mut wire = Wire::as_server(socket, MAX_FRAME_LEN, Charge::new(&budgets.responses.sibling()));
    wire.queue(Message::text(greeting.finish()));
    // A host may answer a request of its previous link on this one, so ids do not start alike.
    let mailbox = Arc::new(Mutex::new(Mailbox { next_id: rand::random(), ..Mailbox::default() }));
    (
        Sender { mailbox: mailbox.clone(), meter: wire.pulse.meter.clone() },
        Driver { wire, end: RelayEnd { mailbox, budgets, streams: None, held_up: None, on_alias: Box::new(drop) } },
    )
}

pub struct Sender {
    mailbox: Arc<Mutex<Mailbox>>,
    pub meter: Arc<Meter>,
}

impl Sender {
    pub fn is_open(&self) -> bool {
        !self.mailbox.lock().is_closed
    }

    pub async fn send(&self, request: Request) -> Result<Response, SendError> {
        // Deployed hosts leave CORS to the relay.
        if request.method() == Method::OPTIONS {
            return Ok(headers::preflight(request.headers()));
        }
        let is_head = request.method() == Method::HEAD;
        let (reply, answer) = oneshot::channel();
        let withdrawal = self.enqueue(request, reply)?;
        let answer = answer.await;
        std::mem::forget(withdrawal);
        let mut response = answer.map_err(|_| link_lost())??;
        if !is_head {
            response.headers_mut().remove(CONTENT_LENGTH);
        }
        response.headers_mut().entry(ACCESS_CONTROL_ALLOW_ORIGIN).or_insert(headers::ANY_ORIGIN);
        Ok(response)
    }

    pub fn notify(&self, frame: String, permit: OwnedSemaphorePermit) {
        let mut mailbox = self.mailbox.lock();
        mailbox.notices.push_back((frame, permit));
        wake(mailbox.driver.take());
    }

    fn enqueue(&self, request: Request, reply: Reply) -> Result<Withdrawal<'_>, SendError> {
        let mut mailbox = self.mailbox.lock();
        if mailbox.is_closed {
            return Err(SendError::Unsent(Box::new(request)));
        }
        let id = mailbox.next_id;
        mailbox.next_id = id.wrapping_add(1);
        mailbox.unsent.push_back((id, request, reply));
        let driver = mailbox.driver.take();
        drop(mailbox);
        wake(driver);
        Ok(Withdrawal { mailbox: &self.mailbox, id })
    }
}

/// Takes a request back when its caller stops waiting: the caller's retry would make it arrive twice.
struct Withdrawal<'a> {
    mailbox: &'a Mutex<Mailbox>,
    id: u64,
}

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        let mut mailbox = self.mailbox.lock();
        if mailbox.sent.remove(&self.id).is_none() {
            mailbox.unsent.retain(|(id, ..)| *id != self.id);
        }
    }
}

pub struct Driver {
    wire: Wire,
    end: RelayEnd,
}

impl Driver {
    pub fn on_alias(&mut self, claim: Box<dyn Fn(Vec<String>) + Send>) {
        self.end.on_alias = claim;
    }

    pub async fn run(&mut self, goodbye: &mut oneshot::Receiver<Goodbye>) -> Ended {
        let mailbox = self.end.mailbox.clone();
        let is_shared = move || mailbox.lock().open_requests() > 1;
        let ended = drive(goodbye, is_shared, |cx| self.wire.poll_run(cx, &mut self.end)).await;
        self.end.close(match ended {
            Ended::Here(Goodbye::SHUTDOWN) => Close::new(1001, "server shutting down"),
            _ => host_left(),
        });
        Box::pin(self.wire.finish(&ended)).await;
        ended
    }
}

struct RelayEnd {
    mailbox: Arc<Mutex<Mailbox>>,
    budgets: Budgets,
    /// Most links never have one.
    streams: Option<Box<Streams>>,
    /// A request that pauses are holding up, and since when.
    held_up: Option<(u64, Instant)>,
    on_alias: Box<dyn Fn(Vec<String>) + Send>,
}

impl RelayEnd {
    fn close(&self, close: Close) {
        if let Some(streams) = &self.streams {
            streams.end_all(&close);
        }
        let closed = Mailbox { is_closed: true, ..Mailbox::default() };
        for (_, request, reply) in std::mem::replace(&mut *self.mailbox.lock(), closed).unsent {
            _ = reply.send(Err(SendError::Unsent(Box::new(request))));
        }
    }

    fn take_reply(&self, id: &str) -> Option<Reply> {
        self.mailbox.lock().sent.remove(&u64::from_str_radix(id, 16).ok()?)
    }

    /// The frame for a request. One that opens a stream is answered here and now, as deployed hosts expect.
    fn encode(&mut self, id: &str, request: Request) -> Result<Vec<u8>, Failure> {
        let handshake = request.headers().contains_key(UPGRADE).then(|| Handshake::of(request.headers()).ok());
        let (Some(handshake), Some(nsid)) = (handshake.flatten(), request.uri().path().strip_prefix("/xrpc/")) else {
            return request::encode(id, &request);
        };
        let frame = request::encode_subscribe(id, nsid, &request)?;
        let budget = self.budgets.responses.clone();
        let stream = self.streams.get_or_insert_with(|| Box::new(Streams::new(&budget))).open(id, "subscriptionCancel");
        let response = handshake.accept(Body::upgrade(|caller| bridge::to_caller(caller, stream, budget)));
        _ = self.take_reply(id).map(|reply| reply.send(Ok(response)));
        Ok(frame)
    }

    fn charged(&self, response: http::Response<Bytes>) -> Result<Response, Failure> {
        if response.body().len() <= UNCHARGED_LEN {
            return Ok(response.map(Body::from));
        }
        let charge = Charge::new(&self.budgets.responses);
        if !charge.has_room() {
            return Err(ErrorName::BadHostResponse.because("callers have left too many of the host's answers unread"));
        }
        Ok(response.map(|body| charge.attach(body).into()))
    }

    /// A frame outlives its request's charge, and each host that stops reading keeps one.
    fn charged_frame(&self, frame: Bytes) -> Result<Bytes, Failure> {
        if frame.len() <= UNCHARGED_LEN {
            return Ok(frame);
        }
        let mut charge = Charge::new(&self.budgets.requests);
        charge.set(frame.len());
        if !charge.has_room_in_whole() {
            return Err(ErrorName::HostBusy.because("the relay's queue is full; nothing was sent"));
        }
        Ok(charge.attach(frame))
    }
}

fn host_left() -> Close {
    Close::new(4004, "subscriber disconnected")
}

impl Drop for RelayEnd {
    fn drop(&mut self) {
        self.close(host_left());
    }
}

impl End for RelayEnd {
    /// Encodes a request only when the socket can take it, so a queued one is held once and can be withdrawn.
    fn poll_outgoing(&mut self, cx: &mut Context<'_>) -> Poll<Message> {
        loop {
            let mut mailbox = self.mailbox.lock();
            let Some((id, request, reply)) = mailbox.unsent.pop_front() else {
                if let Some((frame, _)) = mailbox.notices.pop_front() {
                    return Poll::Ready(Message::text(frame));
                }
                mailbox.driver = Some(cx.waker().clone());
                drop(mailbox);
                // Requests go first, so that no stream can hold up a callback.
                return self
                    .streams
                    .as_ref()
                    .map_or(Poll::Pending, |streams| streams.poll_outgoing(cx).map(Message::text));
            };
            mailbox.sent.insert(id, reply);
            drop(mailbox);
            let id = format!("{id:x}");
            match self.encode(&id, request).and_then(|frame| self.charged_frame(frame.into())) {
                Ok(frame) => return Poll::Ready(Message::text(frame)),
                Err(failure) => _ = self.take_reply(&id).map(|reply| reply.send(Err(failure.into()))),
            }
        }
    }

    fn poll_may_read(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(streams) = &mut self.streams else { return Poll::Ready(()) };
        if streams.poll_may_read(cx).is_ready() {
            return Poll::Ready(());
        }
        // Answers wait behind the stream's backlog, so pauses hold up any one request only for a moment.
        let sent = &self.mailbox.lock().sent;
        let held_up = self.held_up.filter(|(id, _)| sent.contains_key(id));
        self.held_up = held_up.or_else(|| sent.keys().next().map(|&id| (id, Instant::now())));
        if self.held_up.is_some_and(|(_, since)| since.elapsed() > MAX_HOLD_UP) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    fn receive(&mut self, message: Message) {
        let Some(text) = frame_text(&message) else { return };
        match Frame::parse(text) {
            Ok(frame) if frame.kind() == "response" => {
                if let Some(reply) = frame.request_id.as_deref().and_then(|id| self.take_reply(id)) {
                    _ = reply.send(response::decode(frame).and_then(|it| self.charged(it)).map_err(SendError::from));
                }
            }
            Ok(frame) if let Some(names) = frame.aliases(text) => (self.on_alias)(names),
            Ok(frame) => self.streams.iter_mut().for_each(|streams| streams.receive(&frame)),
            Err(_) => {
                if let Some(reply) = salvage_request_id(text).and_then(|id| self.take_reply(&id)) {
                    let why = "a member of the host's #response frame has the wrong type";
                    _ = reply.send(Err(ErrorName::BadHostResponse.because(why).into()));
                }
            }
        }
    }
}
