//! Two nodes as one relay.

use keyrelay::relay::Settings;
use serde_json::json;
use testkit::cluster::Nats;
use testkit::deployed::{self, DeployedHost};
use testkit::events::Channel;

use crate::commands::finished;
use crate::support::*;

pub fn join(nats: &Nats, settings: &mut Settings) {
    let cluster = &mut settings.cluster;
    (cluster.cluster, cluster.cluster_listen) =
        (vec![nats.address.to_string().parse().unwrap()], "127.0.0.1:0".parse().ok());
    (cluster.cluster_secret_file, cluster.drain_spread) = (Some(nats.secret_file()), ms(0));
}

async fn node(nats: &Nats, adjust: impl FnOnce(&mut Settings)) -> Result<TestRelay> {
    let node = TestRelay::with(|settings| {
        join(nats, settings);
        settings.admin_token_file = Some(nats.secret_file());
        adjust(settings);
    });
    let node = node.await?;
    node.until_metric("keyrelay_cluster_degraded", 0.0).await.map(|()| node)
}

async fn two_nodes() -> Result<(Nats, TestRelay, TestRelay)> {
    let nats = Nats::start().await?;
    let (one, other) = (node(&nats, |_| {}).await?, node(&nats, |_| {}).await?);
    Ok((nats, one, other))
}

async fn admin(nats: &Nats, node: &TestRelay, command: &str) -> Result<String> {
    Ok(finished(
        &format!("admin --url http://{} --token-file {} {command}", node.admin, nats.secret_file().display()),
        0,
    )
    .await?
    .out())
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn a_nonce_works_once_anywhere_and_the_gate_runs_once_with_the_hosts_audiences() -> Result<()> {
    let ((nats, one, other), key, caller) = (two_nodes().await?, new_key(), new_key());
    let query = deployed::link_query(&key, &deployed::registration(one.address, &key).await?, &[("audience", ACCOUNT)]);
    let mut host = DeployedHost::open(other.address, &query).await?;
    assert!(DeployedHost::open(one.address, &query).await.is_err());

    let call = one.send(bid_with(&key, &testkit::token(&caller, ACCOUNT, BID)));
    let request = host.answer(json!({"status": 201, "headers": {"keyrelay-hop-failure": "HostOffline"}})).await?;
    assert_eq!(call.reply().await?.status(), 201);
    let headers = &request["headers"];
    assert_eq!(
        (&headers["x-relay-caller"], &headers["x-forwarded-for"]),
        (&json!(caller.did_key().to_string()), &json!("127.0.0.1"))
    );
    assert!(headers["x-relay-hop"].is_null());
    one.send(bid_with(&key, &testkit::token(&caller, "did:plc:other", BID)))
        .fails(401, "AuthenticationRequired")
        .await?;
    one.send(post(&key, bytes::Bytes::from_static(b"\xff"))).fails(422, "UnsupportedByHost").await?;
    assert_eq!(other.metric(r#"keyrelay_cache_lookups_total{cache="token",result="miss"}"#).await, 0.0);
    assert!(admin(&nats, &one, "hosts").await?.contains("json at 127.0.0.1:"));
    Ok(())
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn the_newest_link_serves_on_any_node_and_disabling_holds_on_all() -> Result<()> {
    let (nats, one, other) = two_nodes().await?;
    let (key, mut older) = one.deployed_host(&[]).await?;
    let mut newer = DeployedHost::register(other.address, &key, &[]).await?;
    let has_links = async |node, count: usize| {
        until("the directory", async || admin(&nats, node, "hosts").await.unwrap().lines().count() == count + 1).await
    };
    let reaches = async |host: &mut DeployedHost| {
        for node in [&one, &other] {
            let call = node.send(bid(&key));
            host.answer(json!({"status": 200})).await?;
            assert_eq!(call.reply().await?.status(), 200);
        }
        anyhow::Ok(())
    };
    has_links(&one, 2).await?;
    reaches(&mut newer).await?;
    drop(newer);
    has_links(&one, 1).await?;
    reaches(&mut older).await?;

    admin(&nats, &other, "disable did-key").await?;
    assert!(format!("{:#}", older.next("request").await.unwrap_err()).contains("disabled"));
    assert!(DeployedHost::register(node(&nats, |_| {}).await?.address, &key, &[]).await.is_err());
    admin(&nats, &one, "enable did-key").await?;
    let waiting = other.send(bid(&key));
    DeployedHost::register(one.address, &key, &[]).await?.answer(json!({"status": 200})).await?;
    assert_eq!(waiting.reply().await?.status(), 200);
    Ok(())
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn a_node_with_another_secret_reaches_no_host() -> Result<()> {
    let (nats, secret) = (Nats::start().await?, tempfile::NamedTempFile::new()?);
    std::fs::write(&secret, "not-the-secret-of-this-cluster")?;
    let member = node(&nats, |_| {}).await?;
    let stranger = node(&nats, |it| {
        (it.cluster.cluster_secret_file, it.timeouts.reconnect_grace) = (Some(secret.path().into()), ms(1500))
    });
    let (stranger, (key, _host)) = (stranger.await?, member.deployed_host(&[]).await?);
    stranger.send(bid(&key)).fails(503, "HostOffline").await.map(drop)
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn events_cross_nodes_in_order_with_their_guards_and_latest_values() -> Result<()> {
    let ((nats, one, other), key, guest) = (two_nodes().await?, new_key(), new_key());
    let subscribe =
        json!({"type": "subscribe", "publisher": key.did_key().to_string(), "event": "e", "firstShot": true});
    let [mut listed, mut stranger] =
        [Channel::open(other.address, &guest, false).await?, Channel::open(other.address, &new_key(), false).await?];
    for watcher in [&mut listed, &mut stranger] {
        watcher.ask(subscribe.clone(), "subscribed").await?;
    }
    let mut publisher = Channel::open(one.address, &key, true).await?;
    publisher.ask(json!({"type": "declare", "event": "e", "guard": [guest.did_key().to_string()]}), "declared").await?;
    for number in 0..200 {
        publisher.send(json!({"type": "publish", "event": "e", "data": number})).await?;
    }
    for number in 0..200 {
        assert_eq!(listed.next("event").await?["data"], number);
    }
    stranger.next("refused").await?;

    let late = node(&nats, |_| {}).await?;
    let mut watcher = Channel::open(late.address, &guest, false).await?;
    watcher.ask(subscribe, "subscribed").await?;
    assert_eq!(watcher.next("event").await?["data"], 199);
    drop((publisher, watcher));
    late.until_metric("keyrelay_event_topics", 1.0).await
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn a_leaving_node_lets_a_deployed_host_finish_a_slow_callback() -> Result<()> {
    let (_nats, one, mut leaving) = two_nodes().await?;
    let (key, mut host) = leaving.deployed_host(&[]).await?;
    let call = one.send(bid(&key));
    let request = host.next("request").await?;
    leaving.stop.begin();
    tokio::time::sleep(ms(3500)).await;
    host.send("response", json!({"requestId": request["requestId"], "status": 200})).await?;
    assert_eq!(call.reply().await?.status(), 200);
    assert!(format!("{:#}", host.next("request").await.unwrap_err()).contains("1001"));
    Ok(())
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn a_declaration_made_while_nats_was_away_outranks_the_older_one_and_its_guard() -> Result<()> {
    let ((mut nats, one, other), key) = (two_nodes().await?, new_key());
    let [mut older, mut newer] =
        [Channel::open(one.address, &key, true).await?, Channel::open(other.address, &key, true).await?];
    nats.stop();
    for node in [&one, &other] {
        node.until_metric("keyrelay_cluster_degraded", 1.0).await?;
    }
    older.ask(json!({"type": "declare", "event": "e"}), "declared").await?;
    tokio::time::sleep(ms(10)).await;
    newer.ask(json!({"type": "declare", "event": "e", "guard": []}), "declared").await?;
    nats.resume().await?;

    older.next("refused").await?;
    for node in [&one, &other] {
        let subscribe = json!({"type": "subscribe", "publisher": key.did_key().to_string(), "event": "e"});
        Channel::open(node.address, &new_key(), false).await?.ask(subscribe, "refused").await?;
    }
    newer.ask(json!({"type": "declare", "event": "f"}), "declared").await.map(drop)
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn a_bucket_that_forgets_too_soon_is_mended_and_keeps_its_entries() -> Result<()> {
    let nats = Nats::start().await?;
    let first = node(&nats, |_| {}).await?;
    let _host = first.deployed_host(&[]).await?;
    let context = async_nats::jetstream::new(async_nats::connect(nats.address.to_string()).await?);
    let spent = async || anyhow::Ok(context.get_stream("KV_keyrelay_localhost_spent_v1").await?.cached_info().clone());
    let made = spent().await?.config;
    context.update_stream(async_nats::jetstream::stream::Config { max_age: ms(600_000), ..made.clone() }).await?;
    node(&nats, |_| {}).await?;
    let mended = spent().await?;
    assert_eq!((mended.config, mended.state.messages), (made, 1));
    Ok(())
}
