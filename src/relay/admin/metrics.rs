//! The relay's metrics. Every label value comes from an enum, never from a peer.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use http::StatusCode;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, TextEncoder,
};
use serde_json::{Map, Value, json};
use strum::VariantArray;

use super::faults::FaultLog;
use crate::exchange::{ErrorName, Failure, Response};
use crate::gate::Callback;
use crate::link::Transport;
use crate::relay::State;
use crate::text::excerpt;

const DURATION_BUCKETS: [f64; 13] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0];

pub struct Metrics {
    registry: prometheus::Registry,
    hosts: IntGaugeVec,
    registrations: IntCounterVec,
    dials: IntCounterVec,
    orders: IntCounterVec,
    requests: IntCounterVec,
    /// `other` first, then the callbacks. Looked up once, since every request uses one.
    kinds: Vec<Kind>,
    open_requests: IntGauge,
    pub event_channels: IntGauge,
    started: Instant,
    // These are read from their sources at each scrape.
    queued_bytes: IntGauge,
    tasks: IntGauge,
    cache_lookups: IntCounterVec,
    events: IntCounterVec,
    topics: IntGauge,
    degraded: IntGauge,
    scrape: parking_lot::Mutex<()>,
}

struct Kind {
    name: &'static str,
    delivered: IntCounter,
    duration: Histogram,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = prometheus::Registry::new();
        #[cfg(target_os = "linux")]
        registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;
        let counters = |name, help, labels| add(&registry, IntCounterVec::new(Opts::new(name, help), labels)?);
        let gauge = |name, help| add(&registry, IntGauge::new(name, help)?);

        let requests = counters("keyrelay_requests_total", "Requests for hosts, by outcome.", &["kind", "outcome"])?;
        let durations = HistogramOpts::new("keyrelay_request_duration_seconds", "Time to a response's head.");
        let durations = add(&registry, HistogramVec::new(durations.buckets(DURATION_BUCKETS.into()), &["kind"])?)?;
        let kind = |name| Kind {
            name,
            delivered: requests.with_label_values(&[name, "delivered"]),
            duration: durations.with_label_values(&[name]),
        };
        let hosts = IntGaugeVec::new(Opts::new("keyrelay_hosts", "Open links, stand-bys included."), &["transport"])?;
        let metrics = Self {
            kinds: ["other"].into_iter().chain(Callback::VARIANTS.iter().map(Into::into)).map(kind).collect(),
            hosts: add(&registry, hosts)?,
            registrations: counters("keyrelay_registrations_total", "Registrations, by outcome.", &["outcome"])?,
            dials: counters("keyrelay_dials_total", "Dials of WebRTC routes, by outcome.", &["outcome"])?,
            orders: counters("keyrelay_certificate_orders_total", "ACME orders, by outcome.", &["outcome"])?,
            open_requests: gauge("keyrelay_open_requests", "Requests that wait for a response's head.")?,
            queued_bytes: gauge("keyrelay_queued_bytes", "Bytes held for hosts and callers.")?,
            tasks: gauge("keyrelay_tasks", "Live asynchronous tasks.")?,
            cache_lookups: counters("keyrelay_cache_lookups_total", "Cache hits and misses.", &["cache", "result"])?,
            event_channels: gauge("keyrelay_event_channels", "Open event channels.")?,
            events: counters(
                "keyrelay_events_total",
                "Events, as they come in and as they are fanned out.",
                &["stage"],
            )?,
            topics: gauge("keyrelay_event_topics", "Events that are declared or watched.")?,
            degraded: gauge("keyrelay_cluster_degraded", "1 while this node of a cluster cannot use NATS.")?,
            started: Instant::now(),
            scrape: parking_lot::Mutex::default(),
            requests,
            registry,
        };
        // A series that exists from the start shows its first increase in a rate.
        Transport::VARIANTS.iter().for_each(|&transport| metrics.hosts(transport).set(0));
        metrics.registrations.with_label_values(&["admitted"]).reset();
        ["issued", "failed"].iter().for_each(|outcome| metrics.orders.with_label_values(&[outcome]).reset());
        for name in ErrorName::VARIANTS.iter().map(<&str>::from) {
            metrics.kinds.iter().for_each(|kind| metrics.requests.with_label_values(&[kind.name, name]).reset());
        }
        Ok(metrics)
    }

    pub fn hosts(&self, transport: Transport) -> IntGauge {
        self.hosts.with_label_values(&[<&str>::from(transport)])
    }

    pub fn count_registration(&self, outcome: Result<(), ErrorName>) {
        self.registrations.with_label_values(&[outcome.map_or_else(<&str>::from, |()| "admitted")]).inc();
    }

    pub fn count_dial(&self, outcome: &'static str) {
        self.dials.with_label_values(&[outcome]).inc();
    }

    pub fn count_order(&self, is_issued: bool) {
        self.orders.with_label_values(&[if is_issued { "issued" } else { "failed" }]).inc();
    }

    pub fn start(&self, callback: Option<Callback>) -> Record<'_> {
        self.open_requests.inc();
        let kind = &self.kinds[callback.map_or(0, |callback| callback as usize + 1)];
        Record { metrics: self, kind, started: Instant::now(), failure: Some("CallerLeft") }
    }

    /// The Prometheus text format.
    pub fn render(&self, relay: &State) -> String {
        let _one_at_a_time = self.scrape.lock();
        self.queued_bytes.set(relay.registry.queued_bytes() as i64);
        self.tasks.set(tokio::runtime::Handle::current().metrics().num_alive_tasks() as i64);
        for (cache, counts) in [("token", &relay.gate.counts), ("did", relay.gate.verifier.resolver.cache_counts())] {
            for (result, is_hit) in [("hit", true), ("miss", false)] {
                let counter = self.cache_lookups.with_label_values(&[cache, result]);
                counter.inc_by(counts.get(is_hit) - counter.get());
            }
        }
        self.degraded.set(relay.is_degraded().into());
        self.topics.set(relay.hub.topic_count() as i64);
        for (stage, count) in [("published", &relay.hub.published), ("delivered", &relay.hub.delivered)] {
            let counter = self.events.with_label_values(&[stage]);
            counter.inc_by(count.load(Relaxed) - counter.get());
        }
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    /// The main figures, for the admin API.
    pub fn summary(&self, relay: &State) -> Value {
        let links = Transport::VARIANTS.iter().map(|&transport| (transport.to_string(), self.hosts(transport).get()));
        json!({
            "version": crate::VERSION,
            "uptimeSeconds": self.started.elapsed().as_secs(),
            "draining": relay.leaving.is_cancelled(),
            "degraded": relay.is_degraded(),
            "links": links.collect::<Value>(),
            "eventChannels": self.event_channels.get(),
            "disabledLabels": relay.disabled.count(),
            "openRequests": self.open_requests.get(),
            "queuedBytes": relay.registry.queued_bytes(),
            "requests": by_outcome(&self.requests),
            "registrations": by_outcome(&self.registrations),
        })
    }
}

/// The sums of the outcomes that have occurred.
fn by_outcome(counters: &IntCounterVec) -> Map<String, Value> {
    let mut sums = Map::new();
    for series in counters.collect().iter().flat_map(|family| family.get_metric()) {
        let count = series.get_counter().get_value() as u64;
        for label in series.get_label().iter().filter(|label| label.name() == "outcome" && count > 0) {
            let sum = sums.entry(label.value()).or_insert(0.into());
            *sum = (sum.as_u64().unwrap_or_default() + count).into();
        }
    }
    sums
}

fn add<M: Collector + Clone + 'static>(registry: &prometheus::Registry, metric: M) -> prometheus::Result<M> {
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

/// One request. It is counted on drop, so one whose caller leaves is counted too.
pub struct Record<'a> {
    metrics: &'a Metrics,
    kind: &'a Kind,
    started: Instant,
    failure: Option<&'static str>,
}

impl Record<'_> {
    /// An entry for the feed. It leaves the path out, since a path can hold a secret.
    pub fn describe(&self, label: &str, outcome: Result<StatusCode, &Failure>) -> Value {
        let mut entry = match outcome {
            Ok(status) => json!({"kind": "delivered", "status": status.as_u16()}),
            Err(failure) => {
                json!({"kind": "undelivered", "error": <&str>::from(failure.name), "message": excerpt(&failure.message)})
            }
        };
        (entry["label"], entry["request"]) = (excerpt(label).into(), self.kind.name.into());
        entry["ms"] = (self.started.elapsed().as_micros() as f64 / 1000.0).into();
        entry
    }

    pub fn deliver(mut self, response: Response) -> Response {
        self.failure = None;
        response
    }

    pub fn fail(mut self, faults: &FaultLog, failure: &Failure) -> Response {
        self.failure = Some(failure.name.into());
        faults.log_undelivered(failure);
        failure.to_response()
    }
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        match self.failure {
            None => self.kind.delivered.inc(),
            Some(name) => self.metrics.requests.with_label_values(&[self.kind.name, name]).inc(),
        }
        self.kind.duration.observe(self.started.elapsed().as_secs_f64());
        self.metrics.open_requests.dec();
    }
}
