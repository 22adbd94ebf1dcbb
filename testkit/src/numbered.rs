//! Numbered callbacks at a fixed rate, and an account of what became of each.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use keyrelay::gate::Callback;
use keyrelay::host::Host;
use keyrelay::identity::{Grant, SecretKey};
use keyrelay::{Request, Response, Transport};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};

use crate::deployed::DeployedHost;
use crate::{Task, http, new_key, until};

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
}

/// Hosts that reconnect: a third each on `h2`, on `json`, and as deployed clients.
pub struct Fleet {
    relay: SocketAddr,
    /// Each host's name, and a token for it.
    targets: Vec<(String, String)>,
    arrivals: Arrivals,
    _hosts: Vec<Task<Result<()>>>,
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

impl Fleet {
    /// Returns when each host has answered.
    pub async fn start(relay: SocketAddr, count: usize) -> Result<Self> {
        let (caller, arrivals, keys) =
            (new_key(), Arrivals::default(), (0..count).map(|_| new_key()).collect::<Vec<_>>());
        let target = |key: &SecretKey| {
            let (audience, method) = (key.did_key().as_str(), Callback::SubmitBid.nsid());
            let grant =
                Grant { issuer: caller.did_key().as_str(), audience, method, lifetime: Duration::from_secs(600) };
            (format!("{}.localhost", key.did_key().label()), grant.sign(&caller))
        };
        let kinds = [Some(Transport::H2), Some(Transport::Json), None].into_iter().cycle();
        let hosts =
            keys.iter().zip(kinds).map(|(key, kind)| Task::spawn(host(relay, key.clone(), kind, arrivals.clone())));
        let fleet = Self { relay, targets: keys.iter().map(target).collect(), _hosts: hosts.collect(), arrivals };
        for index in 0..count {
            until("a host", async || fleet.call(index, "0").await == 200).await?;
        }
        Ok(fleet)
    }

    fn call(&self, index: usize, number: &str) -> impl Future<Output = u16> + use<> {
        let (relay, (name, token)) = (self.relay, &self.targets[index % self.targets.len()]);
        let request = ::http::Request::post(crate::path_of(Callback::SubmitBid)).header("host", name);
        let request = request.header("authorization", format!("Bearer {token}")).body(number.to_owned().into());
        async move { async { http::send(relay, request?).await }.await.map_or(0, |reply| reply.status().as_u16()) }
    }

    /// Sends `rate` callbacks a second for as long as `fault` takes.
    pub async fn run(&self, rate: u32, fault: impl Future<Output = Result<()>>) -> Result<Account> {
        let (started, mut calls, mut ticks) = (Instant::now(), JoinSet::new(), interval(Duration::from_secs(1) / rate));
        let run = new_key().did_key().to_string();
        let send = async {
            for index in 0.. {
                let (sent, number) = (ticks.tick().await, format!("\"{run} {index}\""));
                let call = self.call(index, &number);
                calls.spawn(async move { (call.await, number, sent, sent.elapsed()) });
            }
        };
        tokio::select! {
            () = send => {}
            done = fault => done?,
        }
        let mut account = Account::default();
        for (status, number, sent, took) in calls.join_all().await {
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

async fn host(relay: SocketAddr, key: SecretKey, kind: Option<Transport>, arrivals: Arrivals) -> Result<()> {
    let Some(transport) = kind else {
        for _ in 0..1000 {
            _ = deployed_host(relay, &key, &arrivals).await;
            sleep(Duration::from_millis(100)).await;
        }
        anyhow::bail!("a host has reconnected too often");
    };
    let count = move |request: Request| {
        let arrivals = arrivals.clone();
        async move {
            let is_stamped = request.headers().contains_key("x-relay-caller");
            let body = request.into_body().read(1024).await.unwrap_or_default();
            arrivals.add(&String::from_utf8_lossy(&body), is_stamped.into());
            Response::default()
        }
    };
    let host = Host::new(relay.to_string().parse().map_err(anyhow::Error::msg)?, key).transport(transport);
    Ok(host.run(count, std::future::pending()).await?)
}

async fn deployed_host(relay: SocketAddr, key: &SecretKey, arrivals: &Arrivals) -> Result<()> {
    let mut host = DeployedHost::register(relay, key, &[]).await?;
    loop {
        let request = host.next("request").await?;
        arrivals.add(request["rawBody"].as_str().context("no body")?, 1);
        host.send("response", json!({"requestId": request["requestId"], "status": 200})).await?;
    }
}
