//! What hosts cost to register and to keep, and what a stalled one can make the relay hold.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use keyrelay::Transport;
use keyrelay::identity::Curve;
use strum::VariantArray;
use testkit::deployed::DeployedHost;
use tokio::time::{sleep, timeout};

use crate::connection::Connection;
use crate::hosts::Hosts;
use crate::report::{Figure, Table, mib};
use crate::subjects::Subject;
use crate::{Options, callers, compare, load, workload};

const STALLED_CALLERS: usize = 3000;

pub async fn idle_hosts(options: &Options) -> Result<Table> {
    let columns = [
        "Link",
        "Hosts",
        "CPU µs per registration",
        "× a signature check",
        "KiB per idle host",
        "KiB after a callback each",
    ];
    let mut table = Table::new(&columns);
    for &transport in Transport::VARIANTS.iter().filter(|transport| options.wants(&transport.to_string())) {
        idle_hosts_on(options, transport, &mut table).await?;
    }
    Ok(table)
}

async fn idle_hosts_on(options: &Options, transport: Transport, table: &mut Table) -> Result<()> {
    let count = if transport == Transport::WebRtc { 1000 } else { 10_000 };
    let relay = Subject::keyrelay(options, transport).await?;
    let (cpu, memory) = (relay.process.cpu_time()?, relay.process.memory()?);
    let hosts = Hosts::start(relay.address, transport, count).await?;
    let registration = (relay.process.cpu_time()? - cpu).as_secs_f64() * 1e6 / count as f64;
    let check = compare::signature_check(Curve::Secp256k1)?;
    let per_host = async || {
        sleep(Duration::from_secs(3)).await;
        anyhow::Ok(format!("{:.1}", (relay.process.memory()? - memory) as f64 / 1024.0 / count as f64))
    };
    let idle = per_host().await?;

    let (caller, body) = (testkit::new_key(), workload::bid(workload::BID_LEN));
    let requests: Vec<_> = hosts.labels.iter().map(|host| workload::callback(&caller, host, &body)).collect();
    load::saturate(&mut callers::plain(relay.address, 64).await?, &requests, count, Duration::from_secs(60)).await?;
    let (link, used) = (format!("`{transport}`"), per_host().await?);
    table.row(&[&link, &Figure(count as f64), &Figure(registration), &Figure(registration / check), &idle, &used]);
    Ok(())
}

pub async fn stalled_host(options: &Options) -> Result<Table> {
    let relay = Subject::keyrelay(options, Transport::Json).await?;
    let (caller, stalled_key) = (testkit::new_key(), testkit::new_key());
    let _never_reads = DeployedHost::register(relay.address, &stalled_key, &[]).await?;
    let healthy = Hosts::start(relay.address, Transport::Json, 1).await?;
    let probe = [workload::callback(&caller, &healthy.labels[0], &workload::bid(workload::BID_LEN))];
    let healthy_p99 = async || {
        let turn =
            load::saturate(&mut callers::plain(relay.address, 1).await?, &probe, usize::MAX, options.turn).await?;
        anyhow::Ok(Figure(turn.p99))
    };
    let quiet = healthy_p99().await?;

    let request = workload::callback(&caller, &stalled_key.did_key().label(), &workload::bid(64 << 10));
    let (before, peak, refused) = (relay.process.memory()?, Cell::new(0), Cell::new(0));
    let call = async || {
        let (reply, _) = Connection::open(relay.address).await?.ask(&request).await?;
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

    let columns = ["MiB more at the peak", "Refused at once", "Another host's p99 µs, before", "And during"];
    let mut table = Table::new(&columns);
    let growth = mib(peak.get().saturating_sub(before));
    table.row(&[&growth, &refused.get().to_string(), &quiet, &loaded?]);
    Ok(table)
}
