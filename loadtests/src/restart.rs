//! A relay that restarts under many hosts, while callbacks keep coming.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keyrelay::Transport;
use testkit::http::free_address;
use testkit::numbered::{Fleet, Mix};
use testkit::process::Process;
use testkit::served::Served;
use tokio::time::sleep;

use crate::Options;
use crate::report::{Figure, Table};
use crate::subjects::NO_DIRECTORY;

const RATE: u32 = 200;
/// A host pauses longer before it redials if its last link was younger than this.
const STABLE: Duration = Duration::from_secs(11);
const DEADLINE: Duration = Duration::from_secs(60);

pub async fn run(options: &Options) -> Result<Table> {
    let (count, address) = (options.restart_hosts.get(), free_address()?);
    // All hosts here share one address.
    let args = format!("serve --listen {address} --admin-listen 127.0.0.1:0 --registration-rate 0 {NO_DIRECTORY}");
    let start = async || {
        let mut pinned = std::process::Command::new("taskset");
        Served::of(Process::of(pinned.args(["-c", "0"]).arg(options.keyrelay()?).args(args.split(' ')))?).await
    };
    let mut relay = start().await?;
    // Later relays are not alone even for a moment.
    let (baseline, mix) =
        (relay.baseline, Mix { links: vec![Some(Transport::H2), Some(Transport::Json)], ..Mix::default() });
    let fleet = Fleet::of(&mix, address, count).await?;
    let mut table = Table::new(&[
        "Stopped by",
        "Hosts",
        "All back after, s",
        "Callbacks",
        "Failed, by status",
        "Lost",
        "Arrived twice",
        "Slowest, s",
        "Tasks, before and after",
        "Descriptors, before and after",
    ]);
    sleep(STABLE).await;
    for (signal, is_graceful) in [("`SIGTERM`", true), ("`SIGKILL`", false)] {
        let (before, mut took) = (relay.holdings().await?, Duration::ZERO);
        let restart = async {
            sleep(Duration::from_secs(1)).await;
            let stopped = Instant::now();
            if is_graceful {
                relay.process.terminate()?;
                ensure!(relay.process.exit_code().await? == 0, "{}", relay.process.err());
            } else {
                relay.process.child.kill()?;
                relay.process.child.wait()?;
            }
            relay = start().await?;
            relay.until_links(count as u64, DEADLINE).await?;
            took = stopped.elapsed();
            Ok(())
        };
        let account = fleet.run(RATE, restart).await?;
        ensure!(account.is_right(), "after {signal}: {account:?}");
        fleet.until_all_answer().await?;
        sleep(STABLE).await;
        let after = relay.holdings().await?;
        table.row(&[
            &signal,
            &count,
            &format!("{:.1}", took.as_secs_f64()),
            &account.sent,
            &account.failures(),
            &account.lost,
            &account.repeated,
            &Figure(account.slowest.as_secs_f64()),
            &format!("{}, {}", before.tasks, after.tasks),
            &format!("{}, {}", before.descriptors, after.descriptors),
        ]);
    }
    drop(fleet);
    relay.baseline = baseline;
    relay.until_baseline(DEADLINE).await.map(|()| table)
}
