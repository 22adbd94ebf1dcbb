//! A long run of mixed traffic and host churn, which fails unless memory is flat and every callback accounted for.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use keyrelay::Transport;
use strum::VariantArray;
use testkit::numbered::{Fleet, Mix};
use testkit::served::{Holdings, Served};
use tokio::time::{Instant, sleep, sleep_until};

use crate::Options;
use crate::report::{Spread, Table, mib};
use crate::soak_traffic::{self, Tally};
use crate::subjects::{NO_DIRECTORY, move_to_cores};

const HOSTS: usize = 60;
/// The others keep one link throughout, so that what builds up on a link shows too.
const RESTLESS_HOSTS: usize = 30;
const RATE: u32 = 200;
const CHURN_PAUSE: Duration = Duration::from_secs(1);
const SAMPLES: u32 = 100;
const SAMPLES_PER_ROW: usize = 10;
/// Memory is flat if the last fifth of the run takes no more than this over the middle fifth.
const MAX_GROWTH: f64 = 1.1;
/// In a shorter run the relay's cache of tokens is still filling by the middle, so its size is allowed besides.
const FULL_LENGTH: Duration = Duration::from_secs(15 * 60);
const TOKEN_CACHE_MIB: f64 = 32.0;
/// Churn may fail what is under way, but no more.
const MAX_FAILED_PERCENT: usize = 5;
const SETTLING: Duration = Duration::from_secs(60);

pub async fn run(options: &Options) -> Result<Table> {
    move_to_cores(&(0..rustix::thread::CpuSet::MAX_CPU).collect::<Vec<_>>())?;
    let args =
        format!("serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 --webrtc-listen 127.0.0.1:0 {NO_DIRECTORY}");
    let relay = Served::start(&options.keyrelay()?, &args, &[]).await?;
    let mut table = Table::new(&["", "MiB", "Tasks", "Descriptors", "Links"]);
    show(&mut table, "Before any host", &relay).await?;

    let links = Transport::VARIANTS.iter().copied().map(Some).collect();
    let mix = Mix { links, has_new_tokens: true, other: soak_traffic::handler().await? };
    let (fleet, tally, mut memory) = (Fleet::of(&mix, relay.address, HOSTS).await?, Tally::default(), Vec::new());
    let soak = async {
        tokio::select! {
            sampled = sample(&relay, options.soak, &mut table, &mut memory) => sampled,
            failed = churn(&relay, &mix, &fleet) => failed,
            failed = soak_traffic::send(relay.address, &fleet, &tally) => failed,
        }
    };
    let account = fleet.run(RATE, soak).await.with_context(|| relay.process.err())?;
    drop(fleet);
    let settled = relay.until_baseline(SETTLING).await;
    show(&mut table, "After all have left", &relay).await?;

    let fifths: Vec<_> = memory.chunks(memory.len() / 5).map(|it| Spread::of(it.iter().copied()).median).collect();
    let (middle, last) = (fifths[2], fifths[4]);
    let (sent, lost, repeated, failures) = (account.sent, account.lost, account.repeated, account.failures());
    table.note(&format!(
        "Callbacks: {sent} sent, {lost} lost, {repeated} arrived twice; reported as failed: {failures}. {tally} \
        Median memory: {middle} MiB in the middle fifth, {last} MiB in the last."
    ));
    let allowed = middle.0 * MAX_GROWTH + if options.soak < FULL_LENGTH { TOKEN_CACHE_MIB } else { 0.0 };
    let failed: usize = account.failed.values().sum();
    let verdict = || {
        ensure!(account.is_right(), "a callback was lost or arrived twice");
        ensure!(!account.failed.contains_key(&0), "a callback got no answer");
        ensure!(100 * failed <= MAX_FAILED_PERCENT * sent, "too many callbacks failed");
        ensure!(tally.worst_percent() <= MAX_FAILED_PERCENT, "too much of the other traffic failed");
        ensure!(last.0 <= allowed, "memory is not flat");
        settled
    };
    verdict().with_context(|| format!("the soak failed:\n\n{table}"))?;
    move_to_cores(&[1]).map(|()| table)
}

async fn show(table: &mut Table, when: &str, relay: &Served) -> Result<()> {
    let (Holdings { tasks, descriptors, links, .. }, memory) = (relay.holdings().await?, mib(relay.process.memory()?));
    eprintln!("{when}: {memory} MiB, {tasks} tasks, {descriptors} descriptors, {links} links");
    table.row(&[&when, &memory, &tasks, &descriptors, &links]);
    Ok(())
}

async fn sample(relay: &Served, length: Duration, table: &mut Table, memory: &mut Vec<f64>) -> Result<()> {
    let started = Instant::now();
    for elapsed in (1..=SAMPLES).map(|index| length * index / SAMPLES) {
        sleep_until(started + elapsed).await;
        memory.push(mib(relay.process.memory()?).0);
        if memory.len().is_multiple_of(SAMPLES_PER_ROW) {
            show(table, &format!("At {} s", elapsed.as_secs()), relay).await?;
        }
    }
    Ok(())
}

/// In each round one host leaves in good order, one crashes, and a new key visits on each link.
async fn churn(relay: &Served, mix: &Mix, fleet: &Fleet) -> Result<()> {
    for round in 0.. {
        fleet.member(round % RESTLESS_HOSTS).leave.notify_one();
        sleep(CHURN_PAUSE).await;
        fleet.member((round + RESTLESS_HOSTS / 2) % RESTLESS_HOSTS).crash.notify_one();
        let _visitors = Fleet::of(mix, relay.address, mix.links.len()).await.context("a new host was not served")?;
        sleep(CHURN_PAUSE).await;
    }
    Ok(())
}
