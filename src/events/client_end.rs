//! The client's end of an event channel, and what it remembers across reconnects.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::PollSender;
use tokio_websockets::Message;

use super::frame::Frame;
use super::{Builder, Event, EventName, EventsError, METHOD, Notice, PATH, Subscription, Trouble};
use crate::backoff::Backoff;
use crate::client::{DialError, expect, http_client, in_time};
use crate::exchange::websocket;
use crate::identity::{Did, Grant};
use crate::link::Ended;
use crate::link::wire::{End, Wire, frame_text};
use crate::text::{excerpt, size};

const MAX_MESSAGE_LEN: usize = 64 << 20;
/// How long one unread watch may hold up the others, before it misses events instead.
const PATIENCE: Duration = Duration::from_secs(5);

pub enum Command {
    Declare(EventName, Option<Vec<Did>>),
    Publish(String),
    Subscribe(u64, Box<Subscription>, mpsc::Sender<Notice>),
    /// A watch has been dropped.
    Tidy,
}

struct Watching {
    subscription: Subscription,
    notices: PollSender<Notice>,
    /// The last `run` and `seq` that were seen.
    position: Option<(Option<String>, u64)>,
    /// Its queue was full, so it is owed a `Missed`.
    has_lapsed: bool,
}

impl Watching {
    /// Our id rides in the tag, which also keeps the relay from merging two watches.
    fn frame(&self, kind: &str, id: u64) -> String {
        let Subscription { publisher, event, filter, tag, first_shot } = &self.subscription;
        json!({"type": kind, "publisher": publisher, "event": event, "filter": filter, "tag": [id, tag], "firstShot": first_shot}).to_string()
    }
}

struct ClientEnd {
    settings: Builder,
    commands: mpsc::Receiver<Command>,
    declarations: BTreeMap<EventName, String>,
    watches: BTreeMap<u64, Watching>,
    outgoing: VecDeque<String>,
    /// From the last message, for watches that have not taken them yet.
    incoming: VecDeque<(u64, Notice)>,
    waiting: Option<Pin<Box<Sleep>>>,
    max_frame: usize,
    has_said_goodbye: bool,
}

pub async fn run(settings: Builder, commands: mpsc::Receiver<Command>) -> Result<(), EventsError> {
    let client = http_client(&settings.relay.endpoint(PATH), &settings.roots)?;
    let (declarations, watches, outgoing, incoming) = Default::default();
    let mut end = ClientEnd {
        settings,
        commands,
        declarations,
        watches,
        outgoing,
        incoming,
        waiting: None,
        max_frame: 0,
        has_said_goodbye: false,
    };
    let mut backoff = Backoff::default();
    loop {
        let opened = in_time(open(&client, &end.settings)).await;
        let was_open = opened.is_ok();
        let reason = match opened {
            Ok((mut wire, max_frame)) => {
                end.max_frame = max_frame;
                let again = end.watches.iter().map(|(&id, watching)| watching.frame("subscribe", id));
                end.outgoing = end.declarations.values().cloned().chain(again).collect();
                let since = Instant::now();
                let ended = poll_fn(|cx| wire.poll_run(cx, &mut end)).await;
                wire.finish(&ended).await;
                backoff.note_link_lasted(since.elapsed());
                match ended {
                    Ended::There { code: 1000, .. } if end.has_said_goodbye => return Ok(()),
                    other => other.to_string(),
                }
            }
            Err(DialError::Passing(reason)) => reason,
            Err(DialError::Final(reason)) => return Err(EventsError::Refused(reason)),
        };
        let retry_in = backoff.next_pause();
        (end.settings.on_trouble)(Trouble::Disconnected { reason, was_open, retry_in });
        if end.commands.is_closed() && end.commands.is_empty() {
            return if was_open && !end.declarations.is_empty() { Err(EventsError::Unconfirmed) } else { Ok(()) };
        }
        sleep(retry_in).await;
    }
}

async fn open(client: &reqwest::Client, settings: &Builder) -> Result<(Wire, usize), DialError> {
    let request = client.get(settings.relay.endpoint(PATH)).headers(websocket::request_headers());
    let socket = expect(StatusCode::SWITCHING_PROTOCOLS, request).await?.upgrade().await?;
    let mut wire = Wire::as_client(Box::new(socket), MAX_MESSAGE_LEN);
    let grant = Grant {
        issuer: settings.issuer.as_str(),
        audience: &settings.relay.audience(),
        method: METHOD,
        lifetime: Duration::from_secs(60),
    };
    let card = json!({"type": "hello", "token": grant.sign(&settings.key), "publish": settings.publishes, "repo": settings.repo});
    wire.queue(Message::text(card.to_string()));
    let answer = wire.next_frame().await?;
    match frame_text(&answer).and_then(|text| serde_json::from_str::<Frame<'_>>(text).ok()) {
        Some(frame) if frame.r#type == "welcome" => Ok((wire, frame.max_frame.unwrap_or(usize::MAX))),
        Some(Frame { message: Some(reason), .. }) => Err(DialError::refusal(excerpt(&reason))),
        _ => Err(DialError::Passing("the relay's first frame is malformed".into())),
    }
}

impl ClientEnd {
    fn obey(&mut self, command: Command) {
        match command {
            Command::Publish(frame) => self.outgoing.push_back(frame),
            Command::Declare(event, guard) => {
                let frame = json!({"type": "declare", "event": event, "guard": guard}).to_string();
                self.declarations.insert(event, frame.clone());
                self.outgoing.push_back(frame);
            }
            Command::Subscribe(id, subscription, notices) => {
                let watching = Watching {
                    subscription: *subscription,
                    notices: PollSender::new(notices),
                    position: None,
                    has_lapsed: false,
                };
                self.outgoing.push_back(watching.frame("subscribe", id));
                self.watches.insert(id, watching);
            }
            Command::Tidy => {
                let dropped =
                    self.watches.extract_if(.., |_, it| it.notices.get_ref().is_none_or(mpsc::Sender::is_closed));
                self.outgoing.extend(dropped.map(|(id, watching)| watching.frame("unsubscribe", id)));
            }
        }
    }

    /// Refuses a frame as the relay would, but without losing the channel and all that follows on it.
    fn refuse_oversized(&mut self, frame: &str) -> Option<()> {
        let frame: Frame<'_> = serde_json::from_str(frame).ok()?;
        let message = format!("it is over the relay's limit of {}", size(self.max_frame));
        let refusal =
            json!({"type": "refused", "of": frame.r#type, "event": frame.event, "tag": frame.tag, "message": message});
        self.take(serde_json::from_str(&refusal.to_string()).ok()?)
    }

    fn take(&mut self, frame: Frame<'_>) -> Option<()> {
        let reason = || excerpt(frame.message.as_deref().unwrap_or_default());
        if let Some("declare" | "publish") = frame.of.as_deref() {
            (self.settings.on_trouble)(Trouble::Refused(format!("{}: {}", excerpt(frame.event.as_deref()?), reason())));
        }
        let (id, tag): (u64, Option<Value>) = serde_json::from_str(frame.tag?.get()).ok()?;
        let watching = self.watches.get_mut(&id)?;
        let position = (frame.run.clone(), frame.seq);
        let has_seen_events = |(run, seq): &(Option<String>, u64)| run.is_some() && *seq > 0;
        let (has_missed, notice) = match &*frame.r#type {
            "subscribed" => (
                watching.position.as_ref().is_some_and(|last| *last != position || position.0.is_none()),
                Notice::Subscribed,
            ),
            "event" => {
                let Subscription { publisher, event, .. } = &watching.subscription;
                let data = frame.data.unwrap_or(serde_json::value::RawValue::NULL).to_owned();
                let is_new_run =
                    watching.position.as_ref().is_some_and(|last| has_seen_events(last) && last.0 != position.0);
                (is_new_run, Notice::Event(Event { publisher: publisher.clone(), event: event.clone(), data, tag }))
            }
            "refused" => (false, Notice::Refused(reason())),
            _ => return None,
        };
        watching.position = Some(position);
        self.incoming
            .extend(has_missed.then_some(Notice::Missed).into_iter().chain([notice]).map(|notice| (id, notice)));
        Some(())
    }

    /// Hands the first waiting notice to its watch.
    fn poll_hand_over(&mut self, cx: &mut Context<'_>, id: u64) -> Poll<()> {
        let Some(watching) = self.watches.get_mut(&id) else {
            self.incoming.pop_front();
            return Poll::Ready(());
        };
        match watching.notices.poll_reserve(cx) {
            Poll::Ready(Ok(())) if std::mem::take(&mut watching.has_lapsed) => {
                _ = watching.notices.send_item(Notice::Missed)
            }
            Poll::Ready(Ok(())) => {
                let notice = self.incoming.pop_front().map_or(Notice::Missed, |(_, notice)| notice);
                let is_last = matches!(notice, Notice::Refused(_));
                _ = watching.notices.send_item(notice);
                if is_last {
                    self.watches.remove(&id);
                }
            }
            Poll::Ready(Err(_dropped)) => self.obey(Command::Tidy),
            Poll::Pending => {
                if !watching.has_lapsed {
                    ready!(self.waiting.get_or_insert_with(|| Box::pin(sleep(PATIENCE))).as_mut().poll(cx));
                }
                watching.has_lapsed = true;
                if let Some((_, Notice::Refused(_))) = self.incoming.pop_front() {
                    self.watches.remove(&id);
                }
            }
        }
        self.waiting = None;
        Poll::Ready(())
    }
}

impl End for ClientEnd {
    fn poll_outgoing(&mut self, cx: &mut Context<'_>) -> Poll<Message> {
        loop {
            if let Some(frame) = self.outgoing.pop_front() {
                if frame.len() <= self.max_frame {
                    return Poll::Ready(Message::text(frame));
                }
                self.refuse_oversized(&frame);
                // The refusal may have a watch to go to.
                cx.waker().wake_by_ref();
                continue;
            }
            match ready!(self.commands.poll_recv(cx)) {
                Some(command) => self.obey(command),
                None if std::mem::replace(&mut self.has_said_goodbye, true) => return Poll::Pending,
                None => self.outgoing.push_back(r#"{"type":"goodbye"}"#.into()),
            }
        }
    }

    fn poll_may_read(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(&(id, _)) = self.incoming.front() {
            ready!(self.poll_hand_over(cx, id));
        }
        // A watch that lapsed is told as soon as it has room, whether or not another event comes.
        for watching in self.watches.values_mut().filter(|watching| watching.has_lapsed) {
            if let Poll::Ready(Ok(())) = watching.notices.poll_reserve(cx) {
                watching.has_lapsed = false;
                _ = watching.notices.send_item(Notice::Missed);
            }
        }
        Poll::Ready(())
    }

    fn receive(&mut self, message: Message) {
        for line in frame_text(&message).unwrap_or_default().lines() {
            _ = serde_json::from_str(line).map(|frame| self.take(frame));
        }
    }
}
