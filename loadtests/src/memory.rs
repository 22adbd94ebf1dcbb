//! What hosts cost to register and to keep, and what a stalled one can make the relay hold.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use keyrelay::Transport;
use strum::VariantArray;
use testkit::deployed::DeployedHost;
use tokio::time::{sleep, timeout};

use crate::callers::{self, Connection};
use crate::hosts::Hosts;
use crate::subjects::Subject;
use crate::{Options, report, workload};

const STALLED_CALLERS: usize = 3000;
const MIB: f64 = (1 << 20) as f64;

pub async fn idle_hosts(options: &Options) -> Result<()> {
    let columns = ["link", "hosts", "CPU µs per registration", "KiB per idle host", "KiB after a callback each"];
    report::heading("Idle hosts", &columns);
    for &transport in Transport::VARIANTS.iter().filter(|transport| options.wants(&transport.to_string())) {
        idle_hosts_on(options, transport).await?;
    }
    Ok(())
}

async fn idle_hosts_on(options: &Options, transport: Transport) -> Result<()> {
    let count = if transport == Transport::WebRtc { 1000 } else { 10_000 };
    let relay = Subject::keyrelay(options, transport).await?;
    let (cpu, memory) = (relay.process.cpu_time()?, relay.process.memory()?);
    let hosts = Hosts::start(relay.address, transport, count).await?;
    let registration = (relay.process.cpu_time()? - cpu).as_secs_f64() * 1e6 / count as f64;
    let per_host = async || {
        sleep(Duration::from_secs(3)).await;
        anyhow::Ok(format!("{:.1}", (relay.process.memory()? - memory) as f64 / 1024.0 / count as f64))
    };
    let idle = per_host().await?;

    let (caller, body) = (testkit::new_key(), workload::bid(workload::BID_LEN));
    let requests: Vec<_> = hosts.labels.iter().map(|host| workload::callback(&caller, host, &body)).collect();
    callers::drive(&mut callers::connect(relay.address, 64).await?, &requests, count, Duration::from_secs(60)).await?;
    report::row(&[
        &transport.to_string(),
        &count.to_string(),
        &format!("{registration:.0}"),
        &idle,
        &per_host().await?,
    ]);
    Ok(())
}

pub async fn stalled_host(options: &Options) -> Result<()> {
    let relay = Subject::keyrelay(options, Transport::Json).await?;
    let (caller, stalled_key) = (testkit::new_key(), testkit::new_key());
    let _never_reads = DeployedHost::register(relay.address, &stalled_key, &[]).await?;
    let healthy = Hosts::start(relay.address, Transport::Json, 1).await?;
    let probe = [workload::callback(&caller, &healthy.labels[0], &workload::bid(workload::BID_LEN))];
    let healthy_p99 = async || {
        let turn =
            callers::drive(&mut callers::connect(relay.address, 1).await?, &probe, usize::MAX, options.turn).await?;
        anyhow::Ok(turn.latencies.value_at_quantile(0.99).to_string())
    };
    let quiet = healthy_p99().await?;

    let request = workload::callback(&caller, &stalled_key.did_key().label(), &workload::bid(64 << 10));
    let (before, peak, refused) = (relay.process.memory()?, Cell::new(0), Cell::new(0));
    let call = async || {
        let mut connection = Connection::open(relay.address).await?;
        connection.write(&request).await?;
        let (reply, _) = connection.read().await?;
        ensure!(reply.starts_with(b"HTTP/1.1 503"), "wrong reply: {reply:?}");
        refused.set(refused.get() + 1);
        Ok(())
    };
    let hold = Duration::from_secs(3) + options.turn;
    let flood = join_all((0..STALLED_CALLERS).map(|_| timeout(hold, call())));
    let watch = async {
        for _ in 0..100 {
            peak.set(peak.get().max(relay.process.memory()?));
            sleep(Duration::from_millis(20)).await;
        }
        healthy_p99().await
    };
    let (outcomes, loaded) = tokio::join!(flood, watch);
    outcomes.into_iter().flatten().collect::<Result<()>>()?;

    let columns = ["more memory at the peak, MiB", "refused at once", "another host's p99 µs, before", "and during"];
    report::heading("3,000 callers of 64 KiB on one stalled host", &columns);
    let growth = format!("{:.0}", peak.get().saturating_sub(before) as f64 / MIB);
    report::row(&[&growth, &refused.get().to_string(), &quiet, &loaded?]);
    Ok(())
}
