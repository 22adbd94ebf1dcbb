//! Sending requests: as fast as they are answered, or at a fixed rate.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use testkit::process::Process;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::Semaphore;

use crate::callers::Caller;
use crate::workload::{ANSWER, Wire};

const PATIENCE: Duration = Duration::from_secs(30);

/// What one turn achieved.
pub struct Turn {
    pub requests: u64,
    pub elapsed: Duration,
    /// In microseconds.
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub slowest: f64,
}

impl Turn {
    fn new(elapsed: Duration, nanos: &Histogram<u64>) -> Self {
        let [p50, p99, p999, slowest] = [0.5, 0.99, 0.999, 1.0].map(|at| nanos.value_at_quantile(at) as f64 / 1e3);
        Self { requests: nanos.len(), elapsed, p50, p99, p999, slowest }
    }

    pub fn rate(&self) -> f64 {
        self.requests as f64 / self.elapsed.as_secs_f64()
    }
}

/// Each caller takes the index of its next request, and the moment that its latency counts from, from `next`.
async fn run(
    callers: &mut [Caller],
    requests: &[Wire],
    length: Duration,
    next: impl AsyncFn() -> Option<(usize, Instant)>,
) -> Result<Turn> {
    let (started, latencies) = (Instant::now(), RefCell::new(Histogram::new(3)?));
    let work = async |caller: &mut Caller| {
        while let Some((index, since)) = next().await {
            caller.call(&requests[index % requests.len()]).await?;
            latencies.borrow_mut().record(since.elapsed().as_nanos() as u64)?;
        }
        anyhow::Ok(())
    };
    let all = tokio::task::unconstrained(try_join_all(callers.iter_mut().map(work)));
    tokio::time::timeout(length + PATIENCE, all).await.context("a reply never came")??;
    Ok(Turn::new(started.elapsed(), &latencies.into_inner()))
}

/// Sends `requests` round and round, each when a caller is free, until `length` has passed or `limit` are sent.
pub async fn saturate(callers: &mut [Caller], requests: &[Wire], limit: usize, length: Duration) -> Result<Turn> {
    let (started, sent) = (Instant::now(), Cell::new(0));
    let next = async || {
        let (index, now) = (sent.replace(sent.get() + 1), Instant::now());
        (index < limit && now - started < length).then_some((index, now))
    };
    run(callers, requests, length, next).await
}

/// Sends `requests` round and round, at `rate` a second. Latency counts from when a request
/// was due, so a stall is charged to every request that it holds up.
pub async fn pace(callers: &mut [Caller], requests: &[Wire], rate: u32, length: Duration) -> Result<Turn> {
    let (gap, count) = (Duration::from_secs(1) / rate, (length.as_secs_f64() * f64::from(rate)) as u32);
    // Tokio's timers tick in milliseconds, and spinning would starve the programs that share this core.
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)?;
    let every = Itimerspec { it_interval: gap.try_into()?, it_value: gap.try_into()? };
    let (due, sent, started) = (Semaphore::new(0), Cell::new(0), Instant::now());
    timerfd_settime(&timer, TimerfdTimerFlags::empty(), &every)?;
    let mut timer = pipe::Receiver::from_owned_fd_unchecked(timer)?;
    let next = async || {
        due.acquire().await.ok()?.forget();
        let index = sent.replace(sent.get() + 1);
        if index + 1 == count {
            due.close();
        }
        Some((index as usize, started + gap * (index + 1)))
    };
    let keep_ticking = async {
        let mut ticks = [0; 8];
        loop {
            timer.read_exact(&mut ticks).await?;
            due.add_permits(u64::from_ne_bytes(ticks) as usize);
        }
    };
    tokio::select! {
        turn = run(callers, requests, length, next) => turn,
        broken = keep_ticking => broken,
    }
}

/// The same as [`saturate`], by wrk, for whole seconds.
pub async fn wrk(address: SocketAddr, request: &Wire, connections: usize, length: Duration) -> Result<Turn> {
    let script = tempfile::NamedTempFile::new()?;
    std::fs::write(&script, include_str!("../wrk.lua"))?;
    let (connections, seconds) = (connections.to_string(), length.as_secs().max(1).to_string());
    let (url, path) = (format!("http://{address}"), script.path().to_string_lossy());
    let whole = request.head.clone() + str::from_utf8(&request.body)?;
    let mut wrk =
        Process::start("wrk", ["-t1", "-c", &connections, "-d", &seconds, "-s", &path, &url, "--", &whole, ANSWER])?;
    ensure!(wrk.exit_code().await? == 0, "{}", wrk.err());
    let summary = serde_json::from_str::<[u64; 7]>(wrk.out().lines().last().unwrap_or_default())?;
    let [failed, requests, micros, latencies @ ..] = summary;
    ensure!(failed == 0, "wrk got {failed} wrong replies");
    let [p50, p99, p999, slowest] = latencies.map(|micros| micros as f64);
    Ok(Turn { requests, elapsed: Duration::from_micros(micros), p50, p99, p999, slowest })
}
