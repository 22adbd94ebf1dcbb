//! A cluster under numbered callbacks, while things go wrong. `loadtests` does the same at full size.

use testkit::cluster::Cluster;
use testkit::numbered::{Account, Fleet};
use tokio::time::sleep;

use crate::commands::KEYRELAY;
use crate::support::*;

const RATE: u32 = 100;

async fn start() -> Result<(Cluster, Fleet)> {
    let cluster = Cluster::start(KEYRELAY.as_ref(), "--drain-spread 3s --reconnect-grace 4s").await?;
    let fleet = Fleet::start(cluster.address, 20).await?;
    Ok((cluster, fleet))
}

fn assert_statuses(account: &Account, allowed: &[u16]) {
    let is_allowed = account.failed.keys().all(|status| allowed.contains(status));
    assert!(account.sent > 20 && is_allowed && account.lost == 0 && account.repeated == 0, "{account:?}");
}

async fn pause(millis: u64) -> Result<()> {
    sleep(ms(millis)).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs nats-server and HAProxy"]
async fn a_rolling_restart_fails_nothing_and_a_killed_node_repeats_nothing() -> Result<()> {
    let (mut cluster, fleet) = start().await?;
    assert_statuses(&fleet.run(RATE, cluster.restart_in_turn()).await?, &[]);
    let kill = async {
        pause(300).await?;
        cluster.nodes[0].process.child.kill()?;
        pause(3000).await
    };
    assert_statuses(&fleet.run(RATE, kill).await?, &[0, 502, 503]);
    assert_statuses(&fleet.run(RATE, pause(500)).await?, &[]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs nats-server and HAProxy"]
async fn losing_nats_fails_nothing_and_a_cut_between_nodes_heals() -> Result<()> {
    let (mut cluster, fleet) = start().await?;
    let outage = async {
        cluster.nats.stop();
        cluster.until_degraded(true).await?;
        let refusal = testkit::deployed::DeployedHost::register(cluster.address, &new_key(), &[]).await.err().unwrap();
        assert!(format!("{refusal:#}").contains("cannot reach NATS"), "{refusal:#}");
        cluster.nats.resume().await?;
        cluster.until_degraded(false).await
    };
    assert_statuses(&fleet.run(RATE, outage).await?, &[]);
    Fleet::start(cluster.address, 3).await?;

    // Only a callback that comes in at another node than its host's crosses the cut.
    cluster.until_balanced().await?;
    cluster.is_cut.send_replace(true);
    let account = fleet.run(RATE, pause(4000)).await?;
    assert_statuses(&account, &[502, 503]);
    assert!(account.failed.contains_key(&503), "{account:?}");
    cluster.is_cut.send_replace(false);
    assert_statuses(&fleet.run(RATE, pause(1500)).await?, &[]);
    Ok(())
}
