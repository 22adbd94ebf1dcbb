//! Which links serve which label.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::admission::Admitted;
use super::{Limits, Settings};
use crate::exchange::{Budget, ErrorName, Failure};
use crate::identity::{Label, unix_millis};
use crate::link::{Budgets, Goodbye, Link};

/// The newest link, and four stand-bys. Closing the older link at once would make two hosts with one key displace
/// each other without pause.
const MAX_LINKS: usize = 5;
/// How long news of a registration at another node may take.
const NEWS_DELAY: Duration = Duration::from_millis(250);

pub struct Registry {
    /// A host lives while a link, a request or the grace after its leaving holds it.
    hosts: RwLock<HashMap<Label, Weak<Host>>>,
    callbacks: Arc<Budget>,
    requests: Arc<Budget>,
    responses: Arc<Budget>,
    limits: Limits,
    grace: Duration,
    started: Instant,
    is_closed: AtomicBool,
    /// In a cluster, the labels whose links here have changed since the other nodes were told.
    changed: Option<(Mutex<HashSet<Label>>, Notify)>,
}

/// All that belongs to one label.
pub struct Host {
    label: Label,
    registry: Arc<Registry>,
    links: Mutex<Links>,
    linked: Notify,
    /// Others, then callbacks, so that a caller with no token cannot keep those out.
    open_requests: [AtomicUsize; 2],
    pub budgets: Budgets,
}

#[derive(Default)]
struct Links {
    /// Oldest first.
    sessions: Vec<(Arc<Session>, oneshot::Sender<Goodbye>)>,
    last_left: Option<Instant>,
}

/// One link, and what its host declared when it was admitted.
pub struct Session {
    pub link: Link,
    pub admitted: Admitted,
    /// Unix time in milliseconds, and later than that of any link that its node knew of: the newest link serves.
    pub since: u64,
    is_retired: AtomicBool,
    uses: AtomicUsize,
}

impl Session {
    fn is_open(&self) -> bool {
        !self.is_retired.load(Relaxed) && self.link.is_open()
    }

    pub fn is_in_use(&self) -> bool {
        self.uses.load(Relaxed) > 0
    }
}

/// A link that one request has taken.
pub struct InUse(pub Arc<Session>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.uses.fetch_sub(1, Relaxed);
    }
}

impl Registry {
    pub fn new(settings: &Settings) -> Arc<Self> {
        Arc::new(Self {
            hosts: RwLock::default(),
            callbacks: Budget::new(settings.limits.max_total_queue),
            requests: Budget::new(settings.limits.max_total_queue),
            responses: Budget::new(settings.limits.max_total_unread),
            limits: settings.limits.clone(),
            grace: settings.timeouts.reconnect_grace,
            started: Instant::now(),
            is_closed: AtomicBool::new(false),
            changed: (!settings.cluster.cluster.is_empty()).then(Default::default),
        })
    }

    pub fn queued_bytes(&self) -> usize {
        self.callbacks.used() + self.requests.used() + self.responses.used()
    }

    pub fn find(&self, label: &str) -> Option<Arc<Host>> {
        self.hosts.read().get(label)?.upgrade()
    }

    /// A host to wait for. Just after a restart, any host may be on its way back; in a cluster, any may have just come.
    pub fn expect(self: &Arc<Self>, label: &str) -> Option<Arc<Host>> {
        if self.is_young() || self.changed.is_some() {
            Label::parse(label).map(|label| self.find_or_add(label))
        } else {
            self.find(label)
        }
    }

    pub fn find_or_add(self: &Arc<Self>, label: Label) -> Arc<Host> {
        let mut hosts = self.hosts.write();
        let place = hosts.entry(label.clone()).or_default();
        place.upgrade().unwrap_or_else(|| {
            let budgets = Budgets {
                callbacks: self.callbacks.share(self.limits.max_host_queue),
                requests: self.requests.share(self.limits.max_host_queue),
                responses: self.responses.share(self.limits.max_host_unread),
            };
            let (links, linked, open_requests) = Default::default();
            let host = Arc::new(Host { label, registry: self.clone(), links, linked, open_requests, budgets });
            *place = Arc::downgrade(&host);
            host
        })
    }

    /// Says goodbye on every link, and on any that registers later.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.hosts().iter().for_each(|host| host.dismiss_all(Goodbye::SHUTDOWN));
    }

    pub fn hosts(&self) -> Vec<Arc<Host>> {
        self.hosts.read().values().filter_map(Weak::upgrade).collect()
    }

    pub fn note_change(&self, label: &Label) {
        if let Some((labels, changed)) = &self.changed {
            labels.lock().insert(label.clone());
            changed.notify_one();
        }
    }

    /// Waits for labels to tell the other nodes of.
    pub async fn changes(&self) -> HashSet<Label> {
        let Some((labels, changed)) = &self.changed else { return std::future::pending().await };
        changed.notified().await;
        std::mem::take(&mut labels.lock())
    }

    fn is_young(&self) -> bool {
        self.started.elapsed() < self.grace
    }
}

impl Links {
    fn newest(&self, is_wanted: impl Fn(&Session) -> bool) -> Option<&Arc<Session>> {
        self.sessions.iter().rev().map(|(session, _)| session).find(|session| is_wanted(session) && session.is_open())
    }

    fn dismiss_down_to(&mut self, count: usize, goodbye: Goodbye) {
        for (_, dismiss) in self.sessions.drain(..self.sessions.len().saturating_sub(count)) {
            _ = dismiss.send(goodbye);
        }
    }
}

impl Host {
    pub fn label(&self) -> &Label {
        &self.label
    }

    /// Makes `link` the one that serves, for as long as the result is kept.
    pub fn register(self: Arc<Self>, admitted: Admitted, link: Link) -> Registration {
        self.register_since(admitted, link, None)
    }

    /// The same for a link that may be older than others.
    pub fn register_since(self: Arc<Self>, admitted: Admitted, link: Link, since: Option<u64>) -> Registration {
        let (dismiss, goodbye) = oneshot::channel();
        let mut links = self.links.lock();
        let after_newest = links.sessions.last().map_or(0, |(newest, _)| newest.since.saturating_add(1));
        let since = since.unwrap_or_else(|| after_newest.max(unix_millis()));
        let session = Arc::new(Session { link, admitted, since, is_retired: false.into(), uses: 0.into() });
        let place = links.sessions.partition_point(|(other, _)| other.since <= since);
        links.sessions.reserve_exact(1);
        links.sessions.insert(place, (session.clone(), dismiss));
        if self.registry.is_closed.load(Relaxed) {
            links.dismiss_down_to(0, Goodbye::SHUTDOWN);
        }
        links.dismiss_down_to(MAX_LINKS, Goodbye::DISPLACED);
        drop(links);
        self.note_change(&session);
        self.wake();
        Registration { host: self, session, goodbye }
    }

    pub fn serving(&self) -> Option<Arc<Session>> {
        self.links.lock().newest(|_| true).cloned()
    }

    pub fn newest_local(&self) -> Option<Arc<Session>> {
        self.links.lock().newest(|session| session.link.is_local()).cloned()
    }

    /// The link that serves. Another node's request gets the one of this node that it names, or none, so nothing loops.
    pub fn take_link(&self, named: Option<u64>) -> Option<InUse> {
        let links = self.links.lock();
        let session = links.newest(|it| named.is_none_or(|since| it.since == since && it.link.is_local()))?;
        session.uses.fetch_add(1, Relaxed);
        Some(InUse(session.clone()))
    }

    /// Gives the link no new requests.
    pub fn retire(&self, session: &Session) {
        let _no_one_is_taking_it = self.links.lock();
        session.is_retired.store(true, Relaxed);
        self.note_change(session);
    }

    pub fn dismiss(&self, own: &Arc<Session>, goodbye: Goodbye) {
        for (_, dismiss) in self.links.lock().sessions.extract_if(.., |(session, _)| Arc::ptr_eq(session, own)) {
            _ = dismiss.send(goodbye);
        }
        self.expect_link();
    }

    /// Has waiting requests look again.
    pub fn wake(&self) {
        self.linked.notify_waiters();
    }

    fn note_change(&self, session: &Session) {
        if session.link.is_local() {
            self.registry.note_change(&self.label);
        }
    }

    /// Oldest first.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.links.lock().sessions.iter().map(|(session, _)| session.clone()).collect()
    }

    pub fn open_requests(&self) -> usize {
        self.open_requests.iter().map(|count| count.load(Relaxed)).sum()
    }

    pub fn dismiss_all(&self, goodbye: Goodbye) {
        self.links.lock().dismiss_down_to(0, goodbye);
    }

    /// Makes requests wait as they would for a host that has just left.
    pub fn expect_link(&self) {
        self.links.lock().last_left = Some(Instant::now());
    }

    pub fn has_connected(&self) -> bool {
        let links = self.links.lock();
        links.last_left.is_some() || !links.sessions.is_empty()
    }

    /// How long to wait, if a link is likely to come.
    pub fn patience(&self) -> Option<Duration> {
        let links = self.links.lock();
        let left_lately = links.last_left.is_some_and(|when| when.elapsed() < self.registry.grace);
        let is_expected = left_lately || !links.sessions.is_empty() || self.registry.is_young();
        is_expected.then_some(self.registry.grace).or(self.registry.changed.as_ref().map(|_| NEWS_DELAY))
    }

    /// Completes once a link serves.
    pub async fn linked(&self) {
        let linked = self.linked.notified();
        if self.serving().is_none() {
            linked.await;
        }
    }

    pub fn take_slot(self: Arc<Self>, is_callback: bool) -> Result<Slot, Failure> {
        let (limit, kind) = (self.registry.limits.max_host_requests.get(), usize::from(is_callback));
        let (others, slot) = (self.open_requests[kind].fetch_add(1, Relaxed), Slot { host: self, kind });
        let busy = || ErrorName::HostBusy.because(format!("the host has {limit} open requests; nothing was sent"));
        if others < limit { Ok(slot) } else { Err(busy()) }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let mut hosts = self.registry.hosts.write();
        // A successor may have taken the label already.
        if hosts.get(&self.label).is_some_and(|host| host.strong_count() == 0) {
            hosts.remove(&self.label);
        }
    }
}

/// One of a host's open or waiting requests.
pub struct Slot {
    host: Arc<Host>,
    kind: usize,
}

impl Slot {
    pub fn host(&self) -> &Host {
        &self.host
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.host.open_requests[self.kind].fetch_sub(1, Relaxed);
    }
}

/// A link's place in the registry.
pub struct Registration {
    host: Arc<Host>,
    pub session: Arc<Session>,
    /// Says when and why the link must close.
    pub goodbye: oneshot::Receiver<Goodbye>,
}

impl Registration {
    /// A function that takes this link out of service, and has it say goodbye.
    pub fn dismisser(&self) -> impl FnOnce(Goodbye) + use<> {
        let (host, own) = (self.host.clone(), self.session.clone());
        move |goodbye| host.dismiss(&own, goodbye)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut links = self.host.links.lock();
        links.sessions.retain(|(session, _)| !Arc::ptr_eq(session, &self.session));
        links.last_left = Some(Instant::now());
        self.host.note_change(&self.session);
        if links.sessions.is_empty() {
            let host = self.host.clone();
            tokio::spawn(async move { tokio::time::sleep(host.registry.grace).await });
        }
    }
}
