//! What admission by operator fetches when many hosts arrive at once.

use std::time::Instant;

use anyhow::Result;
use futures_util::future::try_join_all;
use keyrelay::trust::{Role, collection, rkey};
use serde_json::json;
use testkit::deployed::DeployedHost;
use testkit::directory::Directory;

use crate::Options;
use crate::report::Table;
use crate::subjects::Subject;

const OPERATOR: &str = "did:plc:operator";
const HOSTS: usize = 1000;

pub async fn run(options: &Options) -> Result<Table> {
    let directory = Directory::start().await?;
    let (url, role) = (directory.server.url(), Role::Requester.to_string());
    directory.publish(OPERATOR, &testkit::new_key(), &url);
    let mut hosts = Vec::new();
    for index in 0..HOSTS {
        let (repo, key) = (format!("did:plc:subject{index}"), testkit::new_key());
        directory.publish(&repo, &key, &url);
        directory.put(
            &repo,
            collection::KEYS,
            rkey::MIRROR,
            json!({"keyId": repo, "challenge": OPERATOR, "service": role}),
        );
        directory.put(
            OPERATOR,
            collection::ASSOCIATION,
            &rkey::claim(&role, &repo.parse()?),
            json!({"subject": repo, "service": role}),
        );
        hosts.push((repo, key));
    }
    let relay =
        Subject::keyrelay_with(options, &format!("--plc-url {url} --allow-private-addresses --operator {OPERATOR}"))
            .await?;

    let mut table = Table::new(&["", "Documents and records", "Requests", "Seconds"]);
    for name in ["First time", "Again"] {
        let (before, started) = (directory.records().lookups, Instant::now());
        try_join_all(
            hosts.iter().map(async |(repo, key)| DeployedHost::register(relay.address, key, &[("repo", repo)]).await),
        )
        .await?;
        let records = directory.records();
        let [known, requests] =
            [records.documents.len() + records.repos.len(), records.lookups - before].map(|it| it.to_string());
        table.row(&[&name, &known, &requests, &format!("{:.2}", started.elapsed().as_secs_f64())]);
    }
    Ok(table)
}
