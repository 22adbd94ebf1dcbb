//! Numbered callbacks at a fixed rate, and an account of what became of each.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use keyrelay::gate::Callback;
use keyrelay::host::Host;
use keyrelay::identity::{Grant, SecretKey};
use keyrelay::{Request, Response, Transport};
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};

use crate::deployed::DeployedHost;
use crate::{Task, http, new_key, until};

/// Longer than any run.
const TOKEN_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);

/// How often each number has arrived.
#[derive(Clone, Default)]
struct Arrivals(Arc<Mutex<HashMap<String, usize>>>);

impl Arrivals {
    fn add(&self, number: &str, count: usize) -> usize {
        let mut arrivals = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let arrived = arrivals.entry(number.into()).or_default();
        *arrived += count;
        *arrived
    }

    /// A number names its host, so one that reaches another counts as lost.
    fn note(&self, host: &SecretKey, number: &str) {
        self.add(number, number.contains(host.did_key().as_str()).into());
    }
}

/// A handler that hosts can share.
pub type OtherHandler = Arc<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>;

/// What a fleet is made of.
#[derive(Clone)]
pub struct Mix {
    /// The hosts take these links in turn; nothing stands for a deployed client.
    pub links: Vec<Option<Transport>>,
    /// Whether every other callback has a token of its own.
    pub has_new_tokens: bool,
    /// Answers what is no callback, except at deployed clients.
    pub other: OtherHandler,
}

impl Default for Mix {
    /// A third each on `h2`, on `json`, and as deployed clients.
    fn default() -> Self {
        let other = Arc::new(|_| std::future::ready(Response::default()).boxed());
        Self { links: vec![Some(Transport::H2), Some(Transport::Json), None], has_new_tokens: false, other }
    }
}

/// Hosts that reconnect.
pub struct Fleet {
    relay: SocketAddr,
    caller: SecretKey,
    has_new_tokens: bool,
    members: Vec<Arc<Member>>,
    arrivals: Arrivals,
    _hosts: Vec<Task<Result<()>>>,
}

/// One host.
pub struct Member {
    /// Its key.
    pub key: SecretKey,
    /// Makes one of our own hosts finish its requests, leave and come back.
    pub leave: Notify,
    /// Makes it drop its link at once, and come back.
    pub crash: Notify,
    token: String,
}

impl Member {
    /// Its name at the relay.
    pub fn name(&self) -> String {
        format!("{}.localhost", self.key.did_key().label())
    }
}

fn token(caller: &SecretKey, host: &SecretKey) -> String {
    let (audience, method) = (host.did_key().as_str(), Callback::SubmitBid.nsid());
    Grant { issuer: caller.did_key().as_str(), audience, method, lifetime: TOKEN_LIFE }.sign(caller)
}

/// What became of the callbacks of one run.
#[derive(Debug, Default)]
pub struct Account {
    /// All of them.
    pub sent: usize,
    /// Those with another answer than 200, by status; 0 is a closed connection.
    pub failed: std::collections::BTreeMap<u16, usize>,
    /// Those that got 200 and did not arrive.
    pub lost: usize,
    /// Those that arrived more than once.
    pub repeated: usize,
    /// The longest wait for an answer.
    pub slowest: Duration,
    /// When the last that failed was sent, from the start of the run.
    pub last_failure: Duration,
}

impl Account {
    /// Whether each callback was answered by its host exactly once, or was reported as failed and came at most once.
    pub fn is_right(&self) -> bool {
        self.lost == 0 && self.repeated == 0
    }

    /// The failures, such as `2 × 502, 1 × 503`.
    pub fn failures(&self) -> String {
        let failed: Vec<_> = self.failed.iter().map(|(status, count)| format!("{count} × {status}")).collect();
        if failed.is_empty() { "0".into() } else { failed.join(", ") }
    }
}

impl Fleet {
    /// Starts the default mix.
    pub async fn start(relay: SocketAddr, count: usize) -> Result<Self> {
        Self::of(&Mix::default(), relay, count).await
    }

    /// Returns when each host has answered.
    pub async fn of(mix: &Mix, relay: SocketAddr, count: usize) -> Result<Self> {
        let (caller, arrivals) = (new_key(), Arrivals::default());
        let member = |key| Member { token: token(&caller, &key), key, leave: Notify::new(), crash: Notify::new() };
        let members: Vec<_> = (0..count).map(|_| Arc::new(member(new_key()))).collect();
        let hosts = members.iter().zip(mix.links.iter().cycle());
        let hosts = hosts.map(|(it, &link)| Task::spawn(host(relay, it.clone(), link, mix.clone(), arrivals.clone())));
        let fleet =
            Self { relay, caller, has_new_tokens: mix.has_new_tokens, _hosts: hosts.collect(), members, arrivals };
        fleet.until_all_answer().await.map(|()| fleet)
    }

    /// Calls each host until it answers.
    pub async fn until_all_answer(&self) -> Result<()> {
        for index in 0..self.members.len() {
            until("a host", async || self.call(index, "0").await == 200).await?;
        }
        Ok(())
    }

    /// The hosts in turn, round and round.
    pub fn member(&self, index: usize) -> &Member {
        &self.members[index % self.members.len()]
    }

    fn call(&self, index: usize, number: &str) -> impl Future<Output = u16> + use<> {
        let (relay, member) = (self.relay, self.member(index));
        let is_new = self.has_new_tokens && index / self.members.len() % 2 == 1;
        let token = if is_new { &token(&self.caller, &member.key) } else { &member.token };
        let request = ::http::Request::post(crate::path_of(Callback::SubmitBid)).header("host", member.name());
        let request = request.header("authorization", format!("Bearer {token}")).body(number.to_owned().into());
        async move { async { http::send(relay, request?).await }.await.map_or(0, |reply| reply.status().as_u16()) }
    }

    /// Sends `rate` callbacks a second for as long as `fault` takes.
    pub async fn run(&self, rate: u32, fault: impl Future<Output = Result<()>>) -> Result<Account> {
        let (started, mut calls, mut ticks) = (Instant::now(), JoinSet::new(), interval(Duration::from_secs(1) / rate));
        let (run, mut ended) = (new_key().did_key().label(), Vec::new());
        let send = async {
            for index in 0.. {
                let sent = ticks.tick().await;
                let number = format!("\"{run} {index} {}\"", self.member(index).key.did_key());
                let call = self.call(index, &number);
                calls.spawn(async move { (call.await, number, sent, sent.elapsed()) });
                // A task that has ended keeps its memory until it is joined.
                ended.extend(std::iter::from_fn(|| calls.try_join_next()));
            }
        };
        tokio::select! {
            () = send => {}
            done = fault => done?,
        }
        let mut account = Account::default();
        for call in ended.into_iter().chain(calls.join_all().await.into_iter().map(Ok)) {
            let (status, number, sent, took) = call?;
            let arrived = self.arrivals.add(&number, 0);
            account.sent += 1;
            account.lost += usize::from(status == 200 && arrived == 0);
            account.repeated += usize::from(arrived > 1);
            account.slowest = account.slowest.max(took);
            if status != 200 {
                *account.failed.entry(status).or_default() += 1;
                account.last_failure = account.last_failure.max(sent - started);
            }
        }
        Ok(account)
    }
}

async fn host(
    relay: SocketAddr,
    member: Arc<Member>,
    link: Option<Transport>,
    mix: Mix,
    arrivals: Arrivals,
) -> Result<()> {
    let Some(transport) = link else {
        for _ in 0..1000 {
            _ = deployed_host(relay, &member.key, &arrivals).await;
            sleep(Duration::from_millis(100)).await;
        }
        anyhow::bail!("a host has reconnected too often");
    };
    let key = member.key.clone();
    let count = move |request: Request| {
        if !request.headers().contains_key("x-relay-caller") {
            return (mix.other)(request);
        }
        let (arrivals, key) = (arrivals.clone(), key.clone());
        Box::pin(async move {
            arrivals.note(&key, &String::from_utf8_lossy(&request.into_body().read(1024).await.unwrap_or_default()));
            Response::default()
        })
    };
    loop {
        let host = Host::new(relay.to_string().parse().map_err(anyhow::Error::msg)?, member.key.clone());
        tokio::select! {
            left = host.transport(transport).run(count.clone(), member.leave.notified()) => left?,
            () = member.crash.notified() => {}
        }
    }
}

async fn deployed_host(relay: SocketAddr, key: &SecretKey, arrivals: &Arrivals) -> Result<()> {
    let mut host = DeployedHost::register(relay, key, &[]).await?;
    loop {
        let request = host.next("request").await?;
        arrivals.note(key, request["rawBody"].as_str().context("no body")?);
        host.send("response", json!({"requestId": request["requestId"], "status": 200})).await?;
    }
}
