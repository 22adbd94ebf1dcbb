//! The relay's end of an event channel whose peer has shown its card.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::task::{Context, Poll};

use serde_json::json;
use tokio_websockets::Message;

use super::filter::{MAX_MEMBERS, Members};
use super::frame::{EventName, Frame, masked, unknown_members};
use super::hub::{Declaration, Guard, Hub, Peer, Subscribed, ending};
use crate::exchange::{Budget, Charge};
use crate::identity::Did;
use crate::link::Goodbye;
use crate::link::wire::{End, frame_text};
use crate::settings::size;
use crate::text::{excerpt, one_line};

const MAX_GUARD_LEN: usize = 256;
/// A publisher then gives way, so that watchers' outboxes are written before they fill.
const BYTES_PER_TURN: usize = 32 * 1024;

const UNROUTABLE: Goodbye =
    Goodbye { code: 1008, reason: "a frame needs a known type, and the event and publisher that it is about" };
pub const TOO_SLOW: Goodbye = Goodbye { code: 1008, reason: "too slow: events were dropped" };
pub const FAREWELL: Goodbye = Goodbye { code: 1000, reason: "goodbye" };

/// Bounds on what one peer of the event channel may hold.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Events")]
#[non_exhaustive]
pub struct EventLimits {
    /// One frame, and so one event
    #[arg(long, value_name = "SIZE", default_value = "256KiB", value_parser = size)]
    pub max_event: usize,
    /// Subscriptions per channel, and as many declarations
    #[arg(long, value_name = "COUNT", default_value = "1024")]
    pub max_subscriptions: usize,
    /// One subscription's frame, with its filter and tag
    #[arg(long, value_name = "SIZE", default_value = "2KiB", value_parser = size)]
    pub max_subscription_size: usize,
    /// What may wait for one watcher before it is cut off; and what one publisher's latest values may take
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = size)]
    pub max_watcher_backlog: usize,
}

/// Publisher, event and how frames end; then the filter, after its length, so that the longer ones are a range.
type Key = ((Did, EventName, Box<str>), usize, Members);

pub struct Session<'a, L> {
    hub: &'a Arc<Hub>,
    limits: &'a EventLimits,
    peer: Arc<Peer>,
    may_publish: bool,
    held: Arc<Budget>,
    /// Takes the name of a fault that the peer may repeat, and its detail.
    log: L,
    declarations: HashMap<String, (Declaration, Option<Guard>, Charge)>,
    subscriptions: BTreeMap<Key, (Subscribed, Charge)>,
    turn: usize,
    /// Set when the channel is to close.
    pub goodbye: Option<Goodbye>,
}

impl<'a, L: Fn(&'static str, &str)> Session<'a, L> {
    pub fn new(
        hub: &'a Arc<Hub>,
        limits: &'a EventLimits,
        peer: Arc<Peer>,
        may_publish: bool,
        held: Arc<Budget>,
        log: L,
    ) -> Self {
        let (declarations, subscriptions) = Default::default();
        Self { hub, limits, peer, may_publish, held, log, declarations, subscriptions, turn: 0, goodbye: None }
    }

    /// Nothing if the frame cannot be routed.
    fn handle(&mut self, text: &str) -> Option<()> {
        let frame: Frame<'_> = serde_json::from_str(text).ok()?;
        let outcome = match (&*frame.r#type, frame.event.as_deref(), frame.publisher.as_deref()) {
            ("publish", Some(event), _) => {
                self.publish(event, frame.data.map_or("null", |data| data.get())).map_err(String::from)
            }
            ("declare", Some(event), _) => self.declare(event, &frame, text.len()),
            ("subscribe", Some(_), Some(_)) => self.subscribe(&frame, text),
            ("unsubscribe", Some(_), Some(_)) => self.unsubscribe(&frame, text),
            ("goodbye", ..) => {
                self.goodbye = Some(FAREWELL);
                Ok(())
            }
            _ => return None,
        };
        if let Err(message) = outcome {
            (self.log)("EventFrameRefused", &message);
            let [publisher, event] = [&frame.publisher, &frame.event].map(|name| name.as_deref().map(excerpt));
            let refusal = json!({"type": "refused", "of": frame.r#type, "publisher": publisher, "event": event, "message": message});
            let refusal = refusal.to_string();
            self.peer.outbox.push(&refusal.as_bytes()[..refusal.len() - 1], &ending_of(&frame));
        }
        Some(())
    }

    /// Room for what a frame of this length makes the relay keep.
    fn charge(&self, frame_len: usize) -> Result<Charge, String> {
        let mut charge = Charge::new(&self.held);
        charge.set(1024 + 4 * frame_len);
        if charge.fits() { Ok(charge) } else { Err("the relay has no room for more from this channel".into()) }
    }

    fn publish(&mut self, event: &str, data: &str) -> Result<(), &'static str> {
        let (declaration, guard, _) =
            self.declarations.get_mut(event).ok_or("the event has not been declared on this channel")?;
        match declaration.publish(data) {
            // The channel that took the event over has gone.
            Err(_) if !declaration.topic.is_declared() => {
                *declaration = declaration.topic.clone().declare(&self.peer, guard.clone(), Charge::new(&self.held));
                declaration.publish(data)
            }
            outcome => outcome,
        }
    }

    fn declare(&mut self, event: &str, frame: &Frame<'_>, frame_len: usize) -> Result<(), String> {
        let name: EventName = event.parse().map_err(|error| format!("{error}"))?;
        if !self.may_publish {
            return Err("this channel's card did not ask to publish".into());
        } else if self.declarations.len() >= self.limits.max_subscriptions && !self.declarations.contains_key(event) {
            return Err(format!("a channel may declare at most {} events", self.limits.max_subscriptions));
        }
        let guard = frame.guard.map(|guard| {
            let dids = serde_json::from_str::<Vec<Did>>(guard.get()).ok().filter(|dids| dids.len() <= MAX_GUARD_LEN);
            dids.map(|dids| dids.iter().map(|did| did.as_str().into()).collect::<HashSet<_>>())
                .ok_or("guard must be a list of at most 256 DIDs")
        });
        let (guard, charge) = (guard.transpose()?, self.charge(frame_len)?);
        let declaration =
            self.hub.topic(&self.peer.did, &name).declare(&self.peer, guard.clone(), Charge::new(&self.held));
        self.declarations.insert(event.to_owned(), (declaration, guard, charge));
        self.peer.outbox.send(&json!({"type": "declared", "event": event}));
        Ok(())
    }

    fn key(&self, frame: &Frame<'_>, text: &str) -> Result<Key, String> {
        if text.len() > self.limits.max_subscription_size {
            return Err(format!("a subscription may have at most {} bytes", self.limits.max_subscription_size));
        }
        let publisher =
            frame.publisher.as_deref().unwrap_or_default().parse().map_err(|error| format!("publisher is {error}"))?;
        let event = frame.event.as_deref().unwrap_or_default().parse().map_err(|error| format!("{error}"))?;
        let filter = Members::parse(frame.filter.map_or("{}", |filter| filter.get()))
            .filter(|filter| filter.len() <= MAX_MEMBERS);
        let filter = filter.ok_or("filter must be an object of at most 16 members")?;
        Ok(((publisher, event, ending_of(frame)), filter.len(), filter))
    }

    fn subscribe(&mut self, frame: &Frame<'_>, text: &str) -> Result<(), String> {
        let key = self.key(frame, text)?;
        let (group @ (publisher, event, ending), len, filter) = &key;
        if let unknown @ [_, ..] = &unknown_members(text)[..] {
            (self.log)("EventMemberIgnored", &masked(text));
            self.peer.outbox.send(
                &json!({"type": "warning", "message": format!("ignored in a subscription: {}", unknown.join(", "))}),
            );
        }
        if let Some((held, _)) = self.subscriptions.get(&key).filter(|(held, _)| held.is_live()) {
            held.topic.acknowledge(&self.peer, ending);
            return Ok(());
        }
        let longer = self.subscriptions.range((group.clone(), len + 1, Members::default())..).map(|(key, _)| key);
        let narrower = longer.take_while(|(other, ..)| other == group).filter(|(.., other)| filter.is_within(other));
        let narrower: Vec<_> = narrower.cloned().collect();
        if self.subscriptions.len() - narrower.len() >= self.limits.max_subscriptions {
            self.subscriptions.retain(|_, (held, _)| held.is_live());
            if self.subscriptions.len() >= self.limits.max_subscriptions {
                return Err(format!("a channel may hold at most {} subscriptions", self.limits.max_subscriptions));
            }
        }
        let (charge, topic) = (self.charge(text.len())?, self.hub.topic(publisher.as_str(), event));
        // In one step for the topic, so that no event is missed or sent twice.
        let replaced: Vec<_> =
            narrower.iter().filter_map(|key| self.subscriptions.remove(key)).map(|(held, _)| held).collect();
        if let Some(subscribed) = topic.subscribe(&self.peer, filter, ending.clone(), frame.first_shot, &replaced) {
            self.subscriptions.insert(key, (subscribed, charge));
        }
        Ok(())
    }

    fn unsubscribe(&mut self, frame: &Frame<'_>, text: &str) -> Result<(), String> {
        let key = self.key(frame, text)?;
        let topic = self.subscriptions.remove(&key).ok_or("this channel holds no such subscription")?.0.topic.clone();
        topic.tell(&self.peer, json!({"type": "unsubscribed"}), &key.0.2);
        Ok(())
    }
}

fn ending_of(frame: &Frame<'_>) -> Box<str> {
    ending(frame.tag.map(|tag| one_line(tag.get()).collect::<String>()).as_deref())
}

impl<L: Fn(&'static str, &str)> End for Session<'_, L> {
    fn poll_outgoing(&mut self, cx: &mut Context<'_>) -> Poll<Message> {
        match self.peer.outbox.poll_lines(cx) {
            Poll::Ready(Ok(lines)) => Poll::Ready(Message::text(lines)),
            _ => Poll::Pending,
        }
    }

    fn poll_may_read(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.turn >= BYTES_PER_TURN {
            self.turn = 0;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if self.goodbye.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    fn receive(&mut self, message: Message) {
        // A tiny frame costs the watchers as much as its stamp.
        self.turn += 128 + message.as_payload().len();
        let text = frame_text(&message).unwrap_or_default();
        if self.handle(text).is_none() {
            (self.log)("EventFrameUnroutable", &masked(text));
            self.goodbye = Some(UNROUTABLE);
        }
    }
}
