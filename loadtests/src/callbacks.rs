//! The cost of a callback, beside a plain proxy hop. All rows take turns, so drift in the machine hits them alike.

use std::any::Any;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keyrelay::Transport::{self, H2, Json, WebRtc};
use keyrelay::identity::{HighS, Label, attestation};
use serde_json::Value;

use crate::callers::{self, Turn};
use crate::hosts::{self, Hosts};
use crate::report::{self, Spread};
use crate::subjects::{Subject, move_to_cores};
use crate::{Options, workload};

const CONNECTIONS: usize = 64;
/// Signed before each turn, since signing costs more than the relay's whole work.
const NEW_TOKENS_PER_TURN: usize = 4000;
const WARM_UP: Duration = Duration::from_millis(150);

#[derive(Clone, Copy)]
enum Setup {
    HaProxy { origins: usize },
    Relay { transport: Transport, hosts: usize, new_tokens: bool },
    CustomDomain,
    Hop { entries: usize },
}

const ROWS: [(&str, Setup); 13] = [
    ("HAProxy, 1 origin", Setup::HaProxy { origins: 1 }),
    ("HAProxy, 1,000 origins by name", Setup::HaProxy { origins: 1000 }),
    ("json, 1 host, reused token", Setup::Relay { transport: Json, hosts: 1, new_tokens: false }),
    ("json, 1 host, reused token, custom domain", Setup::CustomDomain),
    ("json, 1 host, reused token, through a hop: both nodes", Setup::Hop { entries: 100 }),
    ("the same hop, with 100,000 directory entries", Setup::Hop { entries: 100_000 }),
    ("json, 1,000 hosts, reused token", Setup::Relay { transport: Json, hosts: 1000, new_tokens: false }),
    ("json, 1 host, new tokens", Setup::Relay { transport: Json, hosts: 1, new_tokens: true }),
    ("json, 1,000 hosts, new tokens", Setup::Relay { transport: Json, hosts: 1000, new_tokens: true }),
    ("h2, 1 host, reused token", Setup::Relay { transport: H2, hosts: 1, new_tokens: false }),
    ("h2, 1,000 hosts, reused token", Setup::Relay { transport: H2, hosts: 1000, new_tokens: false }),
    ("h2, 1 host, new tokens", Setup::Relay { transport: H2, hosts: 1, new_tokens: true }),
    ("webrtc, 1 host, reused token", Setup::Relay { transport: WebRtc, hosts: 1, new_tokens: false }),
];

struct Row {
    name: &'static str,
    subject: Subject,
    far_node: Option<Subject>,
    labels: Vec<Label>,
    new_tokens: bool,
    domain: Option<&'static str>,
    _far_end: Box<dyn Any>,
    /// With the subject's CPU time per request, in microseconds.
    turns: Vec<(Turn, f64)>,
}

impl Row {
    async fn start(options: &Options, name: &'static str, setup: Setup) -> Result<Self> {
        let mut far_node = None;
        let (subject, labels, new_tokens, _far_end): (_, _, _, Box<dyn Any>) = match setup {
            Setup::HaProxy { origins } => {
                let origin = hosts::origin().await?;
                let labels: Vec<_> = (0..origins).map(|_| testkit::new_key().did_key().label()).collect();
                (Subject::haproxy(origin.address, &labels).await?, labels, false, Box::new(origin))
            }
            Setup::Hop { entries } => {
                let (near, far, nats) = crate::cluster::hop(options, entries).await?;
                let hosts = Hosts::start(far_node.insert(far).address, Json, 1).await?;
                (near, hosts.labels.clone(), false, Box::new((hosts, nats)))
            }
            Setup::CustomDomain => {
                let dns = testkit::dns::Dns::start().await?;
                let flags = format!("--plc-url http://127.0.0.1:1 --dns-server {}", dns.address);
                let relay = Subject::keyrelay_with(options, &flags).await?;
                let hosts = Hosts::start(relay.address, Json, 1).await?;
                dns.point(workload::DOMAIN, format!("{}.localhost", hosts.labels[0]));
                (relay, hosts.labels.clone(), false, Box::new((hosts, dns)))
            }
            Setup::Relay { transport, hosts, new_tokens } => {
                let relay = Subject::keyrelay(options, transport).await?;
                let hosts = Hosts::start(relay.address, transport, hosts).await?;
                (relay, hosts.labels.clone(), new_tokens, Box::new(hosts))
            }
        };
        let domain = matches!(setup, Setup::CustomDomain).then_some(workload::DOMAIN);
        Ok(Self { name, subject, far_node, labels, new_tokens, domain, _far_end, turns: Vec::new() })
    }

    async fn take_turn(&mut self, length: Duration) -> Result<()> {
        let (caller, body) = (testkit::new_key(), workload::bid(workload::BID_LEN));
        let sign = |count| -> Vec<_> {
            self.labels
                .iter()
                .cycle()
                .take(count)
                .map(|host| workload::callback_at(self.domain, &caller, host, &body))
                .collect()
        };
        let reused = sign(self.labels.len());
        let new = self.new_tokens.then(|| sign(NEW_TOKENS_PER_TURN));
        let mut connections = callers::connect(self.subject.address, CONNECTIONS).await?;
        callers::drive(&mut connections, &reused, usize::MAX, WARM_UP).await?;

        let before = self.cpu_time()?;
        let (requests, limit) = new.as_ref().map_or((&reused, usize::MAX), |new| (new, new.len()));
        let turn = callers::drive(&mut connections, requests, limit, length).await?;
        let cpu = (self.cpu_time()? - before).as_secs_f64() * 1e6 / turn.latencies.len() as f64;
        self.turns.push((turn, cpu));
        Ok(())
    }

    fn cpu_time(&self) -> Result<Duration> {
        self.far_node.iter().chain([&self.subject]).map(|subject| subject.process.cpu_time()).sum()
    }

    fn spread(&self, figure: impl Fn(&Turn, f64) -> f64) -> Spread {
        Spread::of(self.turns.iter().map(|(turn, cpu)| figure(turn, *cpu)))
    }
}

pub async fn run(options: &Options) -> Result<()> {
    let mut rows = Vec::new();
    for (name, setup) in
        ROWS.into_iter().filter(|(name, setup)| options.wants(name) || matches!(setup, Setup::HaProxy { origins: 1 }))
    {
        rows.push(Row::start(options, name, setup).await?);
    }
    let mut checks = Vec::new();
    for round in 1..=options.rounds.get() {
        eprintln!("callbacks: round {round}");
        checks.push(verification_costs()?);
        for row in &mut rows {
            row.take_turn(options.turn).await?;
        }
    }
    let title = format!("A bid of {} bytes on {CONNECTIONS} connections", workload::bid(workload::BID_LEN).len());
    report::heading(&title, &["", "CPU µs per request", "× HAProxy", "requests/s", "p50 µs", "p99 µs"]);
    let haproxy = rows[0].spread(|_, cpu| cpu).median;
    for row in &rows {
        let cpu = row.spread(|_, cpu| cpu);
        let rate = row.spread(|turn, _| turn.latencies.len() as f64 / turn.elapsed.as_secs_f64()).median;
        let latency =
            |quantile| row.spread(|turn, _| turn.latencies.value_at_quantile(quantile) as f64).median.to_string();
        let ratio = format!("{:.2}", cpu.median / haproxy);
        report::row(&[row.name, &cpu.to_string(), &ratio, &format!("{rate:.0}"), &latency(0.5), &latency(0.99)]);
    }
    for (column, name) in ["one secp256k1 signature check", "parsing and verifying an attested record of that size"]
        .into_iter()
        .enumerate()
    {
        report::row(&[name, &Spread::of(checks.iter().map(|costs| costs[column])).to_string(), "", "", "", ""]);
    }
    Ok(())
}

/// Microseconds for a bare signature and for an attested record, over many so that the branch predictor cannot learn one.
fn verification_costs() -> Result<[f64; 2]> {
    const COUNT: u32 = 1000;
    let (key, repo) = (testkit::new_key(), "did:plc:b7xq2mzv4k3wn6ty5rj2hdfa".parse()?);
    let mut record = serde_json::from_slice::<Value>(&workload::bid(workload::BID_LEN))?;
    (record["$type"], record["record"]["signatures"]) = ("com.example.bid".into(), Value::Null);
    let sign = |index: u32| {
        let mut record = record.clone();
        record["index"] = index.into();
        attestation::sign(&mut record, &repo, &key, None)?;
        Ok((index.to_be_bytes(), key.sign(&index.to_be_bytes()), record.to_string()))
    };
    let signed = (0..COUNT).map(sign).collect::<Result<Vec<_>>>()?;
    // On the relay's core, since the two may differ in speed.
    move_to_cores(&[0])?;
    let started = Instant::now();
    ensure!(signed.iter().all(|(message, signature, _)| key.did_key().verifies(message, signature, HighS::Accept)));
    let bare = started.elapsed();
    for (_, _, record) in &signed {
        attestation::verify(&serde_json::from_str(record)?, &repo)?;
    }
    let costs = [bare, started.elapsed() - bare].map(|time| time.as_secs_f64() * 1e6 / f64::from(COUNT));
    move_to_cores(&[1]).map(|()| costs)
}
