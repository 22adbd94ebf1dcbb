//! A cluster under faults, and the two nodes of a hop.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use testkit::cluster::{Cluster, Nats};
use testkit::numbered::{Account, Fleet};
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use crate::Options;
use crate::report::Table;
use crate::subjects::{NO_DIRECTORY, Subject, move_to_cores};

const RATE: u32 = 1000;
const HOSTS: usize = 200;

/// A node that takes callers and one that holds links, with this many other hosts in their directory.
pub async fn hop(options: &Options, entries: usize) -> Result<(Subject, Subject, Nats)> {
    let nats = Nats::start().await?;
    let flags = format!("{NO_DIRECTORY} --cluster-listen 127.0.0.1:0 {}", nats.flags());
    let (near, far) = (Subject::keyrelay_with(options, &flags).await?, Subject::keyrelay_with(options, &flags).await?);
    let id = far.process.said("joined the cluster").await?.split('"').nth(1).context("no node id")?.to_owned();
    near.process.said("joined the cluster").await?;

    let (mut socket, before) = (testkit::http::connect(nats.address).await?, near.process.memory()?);
    socket.write_all(b"CONNECT {\"verbose\":false}\r\n").await?;
    let mut label = String::new();
    for index in 0..entries {
        let name: String = format!("{index:024}").bytes().map(|digit| char::from(digit - b'0' + b'a')).collect();
        let admitted = json!({
            "did": format!("did:plc:{name}"), "audiences": [], "domains": [], "requires_attestation": false,
            "address": "127.0.0.1", "can_move": false,
        });
        let entry = json!({"node": "127.0.0.1:1", "since": 1, "transport": "json", "admitted": admitted}).to_string();
        label = format!("did-plc-{name}");
        let subject = format!("$KV.keyrelay_localhost_directory_v1.hosts.{id}.{label}");
        socket.write_all(format!("PUB {subject} {}\r\n{entry}\r\n", entry.len()).as_bytes()).await?;
        if index % 1000 == 999 {
            sleep(Duration::from_millis(40)).await;
        }
    }
    sleep(Duration::from_secs(2)).await;
    let grown = near.process.memory()?.saturating_sub(before);
    eprintln!("{entries} entries, up to {label}, take {} bytes each", grown / entries as u64);
    Ok((near, far, nats))
}

pub async fn faults(options: &Options) -> Result<Table> {
    move_to_cores(&[0, 1])?;
    let mut cluster = Cluster::start(&options.keyrelay()?, "").await?;
    let fleet = Fleet::start(cluster.address, HOSTS).await?;
    let columns =
        ["Fault", "Sent", "Failed, by status", "Lost", "Arrived twice", "Slowest, s", "Last failure sent at, s"];
    let mut table = Table::new(&columns);
    let pause = async |seconds| {
        sleep(Duration::from_secs(seconds)).await;
        anyhow::Ok(())
    };

    show(&mut table, "Rolling restart of all nodes", fleet.run(RATE, cluster.restart_in_turn()).await?);
    let outage = async {
        cluster.nats.stop();
        pause(30).await?;
        cluster.nats.resume().await?;
        cluster.until_degraded(false).await
    };
    show(&mut table, "NATS stopped for 30 s", fleet.run(RATE, outage).await?);
    cluster.is_cut.send_replace(true);
    show(&mut table, "All nodes cut off from each other for 5 s", fleet.run(RATE, pause(5)).await?);
    cluster.is_cut.send_replace(false);
    show(&mut table, "The 3 s after that cut", fleet.run(RATE, pause(3)).await?);
    let kill = async {
        pause(1).await?;
        cluster.nodes[0].process.child.kill()?;
        pause(5).await
    };
    show(&mut table, "`kill -9` of a node at 1 s", fleet.run(RATE, kill).await?);
    move_to_cores(&[1]).map(|()| table)
}

fn show(table: &mut Table, fault: &str, account: Account) {
    let Account { sent, lost, repeated, slowest, last_failure, .. } = account;
    let [slowest, last_failure] = [slowest, last_failure].map(|time| format!("{:.2}", time.as_secs_f64()));
    table.row(&[&fault, &sent, &account.failures(), &lost, &repeated, &slowest, &last_failure]);
}
