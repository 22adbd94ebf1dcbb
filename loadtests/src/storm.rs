//! The latency of good callbacks while others keep the relay's core full of signature checks.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use keyrelay::Transport;
use keyrelay::identity::Label;
use testkit::deployed::DeployedHost;
use tokio::sync::oneshot;

use crate::callers::Kind;
use crate::connection::Connection;
use crate::hosts::Hosts;
use crate::report::{Figure, Spread, Table};
use crate::subjects::Subject;
use crate::{Options, callers, load, workload};

const STORM_CONNECTIONS: usize = 64;
const GOOD_RATE: u32 = 1000;
const TURN: Duration = Duration::from_secs(1);
const SETTLING: Duration = Duration::from_millis(150);

#[derive(Clone, Copy)]
enum Storm {
    Registrations,
    BadSignatures,
    /// Each on a new connection from this address.
    BadSignaturesAnew(Ipv4Addr),
}

const ROWS: [(&str, Option<Storm>); 5] = [
    ("Nothing", None),
    ("Registrations", Some(Storm::Registrations)),
    ("Bad signatures", Some(Storm::BadSignatures)),
    ("The same, a connection each", Some(Storm::BadSignaturesAnew(Ipv4Addr::new(127, 0, 0, 2)))),
    ("That, from the good callers' address", Some(Storm::BadSignaturesAnew(Ipv4Addr::LOCALHOST))),
];

/// Each with its tokens for a turn.
const GOOD_CALLERS: [(&str, u32, Kind); 3] = [
    ("A reused token", 1, Kind::KeptAlive),
    ("New tokens", GOOD_RATE, Kind::KeptAlive),
    ("New tokens and connections", GOOD_RATE, Kind::NewConnections),
];

impl Storm {
    async fn connect(self, relay: SocketAddr) -> Result<Connection> {
        let Self::BadSignaturesAnew(from) = self else { return Connection::open(relay).await };
        let socket = tokio::net::TcpSocket::new_v4()?;
        // Closing with a reset leaves no port in TIME_WAIT, among which `bind` would have to search.
        socket.set_zero_linger()?;
        socket.set_nodelay(true)?;
        socket.bind((from, 0).into())?;
        Ok(Connection::new(Box::new(socket.connect(relay).await?)))
    }

    /// One of the storm's parties, for ever.
    async fn rage(self, relay: SocketAddr, host: &Label, count: &AtomicU64) -> Result<()> {
        let (key, mut connection) = (testkit::new_key(), self.connect(relay).await?);
        let forged = workload::token(&testkit::new_key(), key.did_key().as_str(), host);
        let forged = workload::post(&format!("{host}.localhost"), &forged, &workload::bid(workload::BID_LEN));
        let mut registered = Vec::new();
        loop {
            match self {
                Self::Registrations => registered.push(DeployedHost::register(relay, &testkit::new_key(), &[]).await?),
                _ => ensure!(connection.ask(&forged).await?.0.starts_with(b"HTTP/1.1 401"), "a forged token passed"),
            }
            if matches!(self, Self::BadSignaturesAnew(_)) {
                connection = self.connect(relay).await?;
            }
            count.fetch_add(1, Relaxed);
        }
    }

    /// Runs `work` during the storm, which has a thread that gives way to every other: it must hold up the relay, and
    /// not the good callers.
    async fn during<T>(self, relay: SocketAddr, host: Label, work: impl Future<Output = T>) -> Result<(T, u64)> {
        let ((stop, stopped), count) = (oneshot::channel::<()>(), Arc::new(AtomicU64::new(0)));
        let counted = count.clone();
        let thread = std::thread::spawn(move || {
            rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19)?;
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::select! {
                    broken = try_join_all((0..STORM_CONNECTIONS).map(|_| self.rage(relay, &host, &counted))) => broken.map(drop),
                    _ = stopped => Ok(()),
                }
            })
        });
        tokio::time::sleep(SETTLING).await;
        let before = count.load(Relaxed);
        let outcome = (work.await, count.load(Relaxed) - before);
        drop(stop);
        thread.join().map_err(|_| anyhow::anyhow!("the storm's thread panicked"))?.map(|()| outcome)
    }
}

pub async fn run(options: &Options) -> Result<Table> {
    // A relay for each row, since one remembers where bad signatures came from.
    let mut stages = Vec::new();
    for (_, storm) in ROWS {
        let relay = Subject::keyrelay(options, Transport::H2).await?;
        stages.push((storm, Hosts::start(relay.address, Transport::H2, 1).await?, relay));
    }
    let (caller, body) = (testkit::new_key(), workload::bid(workload::BID_LEN));
    let mut table = Table::new(&[
        "Meanwhile",
        "Good callers",
        "The storm's rate per second",
        "p50 µs",
        "p99 µs",
        "× the quiet p99",
    ]);
    for (tokens, count, kind) in GOOD_CALLERS {
        let mut samples = ROWS.map(|_| Vec::new());
        for _ in 0..options.rounds.get() {
            for ((storm, hosts, relay), samples) in stages.iter().zip(&mut samples) {
                let host = &hosts.labels[0];
                let requests: Vec<_> = (0..count).map(|_| workload::callback(&caller, host, &body)).collect();
                // One that connects anew need not wait for an earlier one's answer.
                let at_once = if kind == Kind::NewConnections { 64 } else { 8 };
                let mut callers = callers::connect(relay.address, at_once, kind, None).await?;
                let first = [workload::callback(&caller, host, &body)];
                load::saturate(&mut callers, if count == 1 { &requests } else { &first }, 8, TURN).await?;
                let good = load::pace(&mut callers, &requests, GOOD_RATE, TURN);
                let (turn, handled) = match storm {
                    Some(storm) => storm.during(relay.address, host.clone(), good).await?,
                    None => (good.await, 0),
                };
                tokio::time::sleep(SETTLING).await;
                samples.push(turn.map(|turn| [handled as f64, turn.p50, turn.p99])?);
            }
        }
        for ((name, _), own) in ROWS.iter().zip(&samples) {
            let [handled, p50, p99] = [0, 1, 2].map(|column| Spread::of(own.iter().map(|sample| sample[column])));
            let quiet = Spread::of(samples[0].iter().map(|sample| sample[2])).median.0;
            table.row(&[
                name,
                &tokens,
                &format!("{:.0}", handled.median.0),
                &p50.median,
                &p99,
                &Figure(p99.median.0 / quiet),
            ]);
        }
    }
    Ok(table)
}
