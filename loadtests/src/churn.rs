//! WebRTC listeners that come and go: how soon one is reachable, and what they leave behind.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keyrelay::Transport;
use testkit::listener::{Listener, post_offer};

use crate::connection::Connection;
use crate::hosts::Hosts;
use crate::report::{Spread, Table, mib};
use crate::subjects::Subject;
use crate::{Options, workload};

const ROUNDS: usize = 200;
/// Past the 30 s of an abandoned offer and the 8 s of grace.
const SETTLING: Duration = Duration::from_secs(34);

pub async fn run(options: &Options) -> Result<Table> {
    let relay = Subject::keyrelay(options, Transport::WebRtc).await?;
    let admin = relay.admin_address().await?;
    let (caller, body, offer) =
        (testkit::new_key(), workload::bid(workload::BID_LEN), Listener::new().await?.offer.clone());
    let mut table = Table::new(&["", "Descriptors", "Tasks", "MiB", "ms from registering to the first answer"]);
    let mut first_answer = String::new();
    for stage in ["At the start", "After 200 listeners", "After 200 more"] {
        let metric = async |name| testkit::http::metric(admin, name).await.map(|value| value.to_string());
        let memory = mib(relay.process.memory()?);
        table.row(&[
            &stage,
            &metric("process_open_fds").await?,
            &metric("keyrelay_tasks").await?,
            &memory,
            &first_answer,
        ]);
        if stage.ends_with("more") {
            break;
        }
        let mut times = Vec::new();
        for _ in 0..ROUNDS / 2 {
            ensure!(post_offer(relay.address, &testkit::new_key(), offer.clone()).await?.status() == 201);
            let started = Instant::now();
            let host = Hosts::start(relay.address, Transport::WebRtc, 1).await?;
            Connection::open(relay.address).await?.call(&workload::callback(&caller, &host.labels[0], &body)).await?;
            times.push(started.elapsed().as_secs_f64() * 1e3);
        }
        first_answer = Spread::of(times).to_string();
        tokio::time::sleep(SETTLING).await;
    }
    Ok(table)
}
