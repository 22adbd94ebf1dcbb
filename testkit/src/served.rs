//! A relay that runs as a program, and what it holds.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::process::Process;
use crate::{http, within};

/// A running `keyrelay serve`.
pub struct Served {
    /// The program.
    pub process: Process,
    /// Where callers and hosts connect.
    pub address: SocketAddr,
    /// Its admin listener.
    pub admin: SocketAddr,
    /// What it held before anyone came.
    pub baseline: Holdings,
}

/// What must not outlast the peers that it is held for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Holdings {
    /// Asynchronous tasks.
    pub tasks: u64,
    /// Open descriptors.
    pub descriptors: u64,
    /// Links of any kind.
    pub links: u64,
    /// Requests that wait for an answer.
    pub requests: u64,
    /// Bytes in queues.
    pub queued: u64,
    /// Event channels and topics.
    pub events: u64,
}

impl Served {
    /// Starts `program` with these arguments, under each of the shell's `ulimit` options in `limits`.
    pub async fn start(program: &Path, args: &str, limits: &[&str]) -> Result<Self> {
        let script: String = limits.iter().map(|limit| format!("ulimit {limit} && ")).collect();
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &(script + r#"exec "$0" "$@""#)]).arg(program).args(args.split_whitespace());
        Self::of(Process::of(&mut shell)?).await
    }

    /// Waits until a relay that has just been started serves.
    pub async fn of(process: Process) -> Result<Self> {
        let address = process.said("listening on").await?.parse()?;
        let admin = process.said("metrics are at http://").await?.trim_end_matches("/metrics").parse()?;
        Ok(Self { baseline: holdings(admin).await?, process, address, admin })
    }

    /// What it holds now, the connection that asks included.
    pub async fn holdings(&self) -> Result<Holdings> {
        holdings(self.admin).await
    }

    /// Waits until it has this many links.
    pub async fn until_links(&self, count: u64, patience: Duration) -> Result<()> {
        self.until(&format!("{count} links"), patience, |now| now.links == count).await
    }

    /// Waits until it holds what it did at its start.
    pub async fn until_baseline(&self, patience: Duration) -> Result<()> {
        self.until(&format!("{:?}", self.baseline), patience, |now| now == self.baseline).await
    }

    async fn until(&self, what: &str, patience: Duration, holds: impl Fn(Holdings) -> bool) -> Result<()> {
        let mut last = None;
        let outcome = within(patience, what, async || {
            last = self.holdings().await.ok();
            last.is_some_and(&holds)
        });
        outcome.await.with_context(|| format!("the relay holds {last:?}"))
    }
}

async fn holdings(admin: SocketAddr) -> Result<Holdings> {
    let metrics = http::metrics(admin).await?;
    let sum = |name: &str| {
        let series = metrics.iter().filter(|(series, _)| series.split('{').next() == Some(name));
        series.map(|(_, &value)| value as u64).reduce(|a, b| a + b).with_context(|| format!("there is no {name}"))
    };
    Ok(Holdings {
        tasks: sum("keyrelay_tasks")?,
        // Only Linux has this one.
        descriptors: sum("process_open_fds").unwrap_or(0),
        links: sum("keyrelay_hosts")?,
        requests: sum("keyrelay_open_requests")?,
        queued: sum("keyrelay_queued_bytes")?,
        events: sum("keyrelay_event_channels")? + sum("keyrelay_event_topics")?,
    })
}
