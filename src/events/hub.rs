//! Who has declared which event, and who watches it.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::filter::{Index, Members};
use super::frame::EventName;
use super::outbox::Outbox;
use crate::exchange::Charge;
use crate::identity::unix_millis;
use crate::text::one_line;

type TopicName = (Box<str>, EventName);
/// The DIDs that may watch.
pub type Guard = HashSet<Box<str>>;
type Tap = Box<dyn Fn(Option<(&Report<'_>, &str)>) + Send + Sync>;

/// How an event stands, for other nodes. The latest data goes with it.
#[derive(Serialize, Deserialize)]
pub struct Report<'a> {
    pub publisher: Cow<'a, str>,
    pub event: Cow<'a, str>,
    pub run: Cow<'a, str>,
    pub seq: u64,
    pub since: u64,
    pub guard: Cow<'a, Option<Guard>>,
    pub has_ended: bool,
}

#[derive(Default)]
pub struct Hub {
    /// A topic lives while a declaration or a subscription holds it.
    topics: Mutex<HashMap<TopicName, Weak<Topic>>>,
    next_id: AtomicU64,
    /// In a cluster, hears of all that this node's channels declare and publish.
    pub tap: OnceLock<Tap>,
    pub published: AtomicU64,
    pub delivered: AtomicU64,
}

/// One end of an event channel.
pub struct Peer {
    pub did: Box<str>,
    pub outbox: Arc<Outbox>,
    /// Whether it is a channel of this node, and no stand-in.
    pub is_local: bool,
}

/// One publisher's one event.
pub struct Topic {
    name: TopicName,
    hub: Arc<Hub>,
    state: Mutex<State>,
    is_watched: AtomicBool,
}

#[derive(Default)]
struct State {
    source: Option<Source>,
    watchers: Index<Watcher>,
}

struct Source {
    id: u64,
    peer: Arc<Peer>,
    /// Absent for a public event.
    guard: Option<Guard>,
    run: String,
    /// When the run began, at its publisher's node, in Unix milliseconds.
    since: u64,
    seq: u64,
    /// The latest frame, and where its data begins.
    latest: (String, usize),
    held: Charge,
}

struct Watcher {
    peer: Arc<Peer>,
    /// How its frames end: with its tag, if it has one.
    ending: Box<str>,
    is_live: Arc<AtomicBool>,
}

impl Source {
    fn admits(&self, watcher: &Peer) -> bool {
        self.guard.as_ref().is_none_or(|guard| guard.contains(&watcher.did) || watcher.did == self.peer.did)
    }
}

impl Hub {
    pub fn topic(self: &Arc<Self>, publisher: &str, event: &EventName) -> Arc<Topic> {
        let name = (Box::from(publisher), event.clone());
        let mut topics = self.topics.lock();
        let place = topics.entry(name.clone()).or_default();
        place.upgrade().unwrap_or_else(|| {
            let topic = Arc::new(Topic { name, hub: self.clone(), state: Mutex::default(), is_watched: false.into() });
            *place = Arc::downgrade(&topic);
            topic
        })
    }

    fn all_topics(&self) -> Vec<Arc<Topic>> {
        self.topics.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// The DIDs that have declared an event.
    pub fn publishers(&self) -> Vec<Box<str>> {
        self.all_topics().iter().filter(|topic| topic.is_declared()).map(|topic| topic.name.0.clone()).collect()
    }

    pub fn report_all(&self) {
        for topic in self.all_topics() {
            if let Some(source) = &topic.state.lock().source {
                topic.report(source, false);
            }
        }
    }

    pub fn topic_count(&self) -> usize {
        self.topics.lock().len()
    }
}

impl Drop for Topic {
    fn drop(&mut self) {
        let mut topics = self.hub.topics.lock();
        // A successor may have taken the name already.
        if topics.get(&self.name).is_some_and(|topic| topic.strong_count() == 0) {
            topics.remove(&self.name);
        }
    }
}

/// How a frame for a subscription with this tag ends.
pub fn ending(tag: Option<&str>) -> Box<str> {
    tag.map_or("}".into(), |tag| format!(",\"tag\":{tag}}}").into())
}

impl Topic {
    /// Sends a frame about this topic, with `members` added.
    pub fn tell(&self, peer: &Peer, mut members: Value, ending: &str) {
        (members["publisher"], members["event"]) = (json!(self.name.0), json!(self.name.1));
        let frame = members.to_string();
        peer.outbox.push(&frame.as_bytes()[..frame.len() - 1], ending);
    }

    fn report(&self, source: &Source, has_ended: bool) {
        if let Some(tap) = self.hub.tap.get().filter(|_| source.peer.is_local) {
            let (publisher, event, run) =
                ((*self.name.0).into(), self.name.1.as_str().into(), source.run.as_str().into());
            let report = Report {
                publisher,
                event,
                run,
                seq: source.seq,
                since: source.since,
                guard: Cow::Borrowed(&source.guard),
                has_ended,
            };
            tap(Some((&report, &source.latest.0[source.latest.1..])));
        }
    }

    pub fn declared_since(&self) -> Option<u64> {
        self.state.lock().source.as_ref().map(|source| source.since)
    }

    pub fn is_declared(&self) -> bool {
        self.declared_since().is_some()
    }

    fn refuse_guarded(&self, peer: &Peer, ending: &str) {
        self.tell(
            peer,
            json!({"type": "refused", "of": "subscribe", "message": "the event's guard does not list you"}),
            ending,
        );
    }

    /// Makes `peer` the source. `held` counts the latest value.
    pub fn declare(self: Arc<Self>, peer: &Arc<Peer>, guard: Option<Guard>, held: Charge) -> Declaration {
        let id = self.hub.next_id.fetch_add(1, Relaxed);
        let state = &mut *self.state.lock();
        let source = match state.source.take() {
            Some(own) if Arc::ptr_eq(&own.peer, peer) => Source { id, guard, ..own },
            other => {
                if let Some(other) = other {
                    let message = "another channel of this DID has declared the event";
                    self.tell(&other.peer, json!({"type": "refused", "of": "declare", "message": message}), "}");
                }
                let run = format!("{:016x}", rand::random::<u64>());
                Source {
                    id,
                    peer: peer.clone(),
                    guard,
                    run,
                    since: unix_millis(),
                    seq: 0,
                    latest: Default::default(),
                    held,
                }
            }
        };
        state.watchers.retain(&mut |watcher| {
            let stays = source.admits(&watcher.peer);
            if !stays {
                watcher.is_live.store(false, Relaxed);
                self.refuse_guarded(&watcher.peer, &watcher.ending);
            }
            stays
        });
        self.report(&source, false);
        state.source = Some(source);
        Declaration { topic: self.clone(), id }
    }

    /// Answers the peer either way, in order with the events.
    pub fn subscribe(
        self: Arc<Self>,
        peer: &Arc<Peer>,
        filter: &Members,
        ending: Box<str>,
        first_shot: bool,
        replaced: &[Subscribed],
    ) -> Option<Subscribed> {
        let id = self.hub.next_id.fetch_add(1, Relaxed);
        let state = &mut *self.state.lock();
        if state.source.as_ref().is_some_and(|source| !source.admits(peer)) {
            self.refuse_guarded(peer, &ending);
            return None;
        }
        replaced.iter().for_each(|narrower| state.watchers.remove(&narrower.filter, narrower.id));
        self.acknowledge_at(state, peer, &ending);
        if let Some(Source { latest: (frame, data_at), seq: 1.., .. }) = state.source.as_ref().filter(|_| first_shot)
            && (filter.len() == 0 || Members::parse(&frame[*data_at..]).is_some_and(|data| filter.is_within(&data)))
        {
            peer.outbox.push(frame.as_bytes(), &ending);
        }
        let is_live = Arc::new(AtomicBool::new(true));
        state.watchers.insert(filter, id, Watcher { peer: peer.clone(), ending, is_live: is_live.clone() });
        self.is_watched.store(true, Relaxed);
        Some(Subscribed { topic: self.clone(), id, filter: filter.clone(), is_live })
    }

    pub fn acknowledge(&self, peer: &Peer, ending: &str) {
        self.acknowledge_at(&self.state.lock(), peer, ending);
    }

    fn acknowledge_at(&self, state: &State, peer: &Peer, ending: &str) {
        let (run, seq) = state.source.as_ref().map_or((None, 0), |source| (Some(&source.run), source.seq));
        self.tell(peer, json!({"type": "subscribed", "run": run, "seq": seq}), ending);
    }
}

/// The right to publish, which ends on drop.
pub struct Declaration {
    pub topic: Arc<Topic>,
    id: u64,
}

impl Declaration {
    pub fn backdated(self, since: u64) -> Self {
        self.topic.state.lock().source.iter_mut().filter(|it| it.id == self.id).for_each(|it| it.since = since);
        self
    }

    /// Whether anyone would see an event.
    pub fn is_watched(&self) -> bool {
        self.topic.is_watched.load(Relaxed)
    }

    /// Encodes the event once, and adds it to each matching watcher's outbox. `data` is JSON.
    pub fn publish(&self, data: &str) -> Result<(), &'static str> {
        let (Topic { name: (publisher, event), hub, state, .. }, mut count) = (&*self.topic, 0);
        let State { source, watchers } = &mut *state.lock();
        let source =
            source.as_mut().filter(|source| source.id == self.id).ok_or("another channel has taken the event over")?;
        if !source.held.has_room() {
            return Err("the latest values of this channel's events take too much room");
        }
        source.seq += 1;
        // Neither a DID nor an event's name needs escaping.
        let (event, run, seq) = (event.as_str(), &source.run, source.seq);
        let mut frame = format!(
            r#"{{"type":"event","publisher":"{publisher}","event":"{event}","run":"{run}","seq":{seq},"data":"#
        );
        let data_at = frame.len();
        frame.extend(one_line(data));
        let members = watchers.has_filters().then(|| Members::parse(data)).flatten().unwrap_or_default();
        watchers.matching(&members, &mut |watcher| {
            watcher.peer.outbox.push(frame.as_bytes(), &watcher.ending);
            count += 1;
        });
        source.held.set(frame.len());
        source.latest = (frame, data_at);
        self.topic.report(source, false);
        hub.published.fetch_add(1, Relaxed);
        hub.delivered.fetch_add(count, Relaxed);
        Ok(())
    }
}

impl Drop for Declaration {
    fn drop(&mut self) {
        let mut state = self.topic.state.lock();
        if let Some(source) = state.source.take_if(|source| source.id == self.id) {
            self.topic.report(&source, true);
        }
    }
}

/// A subscription, which ends on drop.
pub struct Subscribed {
    pub topic: Arc<Topic>,
    id: u64,
    filter: Members,
    is_live: Arc<AtomicBool>,
}

impl Subscribed {
    /// False once a guard has left its peer out.
    pub fn is_live(&self) -> bool {
        self.is_live.load(Relaxed)
    }
}

impl Drop for Subscribed {
    fn drop(&mut self) {
        let watchers = &mut self.topic.state.lock().watchers;
        watchers.remove(&self.filter, self.id);
        self.topic.is_watched.store(!watchers.is_empty(), Relaxed);
    }
}
