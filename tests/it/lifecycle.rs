//! Hosts that come and go, dead links, and shutdown.

use std::time::Duration;

use futures_util::StreamExt;
use serde_json::json;
use testkit::deployed::DeployedHost;

use crate::limits::raw;
use crate::support::*;

#[tokio::test]
async fn an_unknown_name_is_final_except_for_a_callback_to_a_label() -> Result<()> {
    let (relay, key) = (TestRelay::with(|it| it.timeouts.reconnect_grace = ms(0)).await?, new_key());
    relay.send(bid(&key)).fails(503, "HostOffline").await?;
    relay.send(get(&key, "/")).fails(404, "NotFound").await?;
    for name in ["nobody.localhost", "did-key-zq3s.localhost", "example.com"] {
        let mut request = bid(&key);
        request.headers_mut().insert("host", name.parse()?);
        relay.send(request).fails(404, "NotFound").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_new_relay_waits_for_hosts_but_not_on_behalf_of_callers_who_left() -> Result<()> {
    let (relay, key) = (TestRelay::start().await?, new_key());
    let head = format!("POST /gone HTTP/1.1\r\nhost: {}\r\ncontent-length: 40000\r\n\r\n", name_of(&key));
    let gone = raw(&relay, &format!("{head}{}", "x".repeat(40_000))).await?;
    let patient = relay.send(bid(&key));
    relay.until_metric("keyrelay_open_requests", 2.0).await?;
    drop(gone);
    let mut host = DeployedHost::register(relay.address, &key, &[]).await?;
    assert_eq!(host.answer(json!({})).await?["path"], format!("/xrpc/{BID}"));
    assert_eq!(patient.reply().await?.status(), 200);
    relay.until_metric("keyrelay_open_requests", 0.0).await?;
    let _call = relay.send(get(&key, "/next"));
    assert_eq!(host.next("request").await?["path"], "/next");
    Ok(())
}

/// Lets `seconds` pass on a paused clock, with real time in between for loopback to deliver.
pub async fn pass(seconds: u64) {
    for _ in 0..seconds {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(1)).await;
        tokio::time::resume();
        tokio::time::sleep(ms(3)).await;
    }
}

#[tokio::test]
async fn a_silent_link_is_closed_within_45_s_and_one_that_answers_pings_is_not() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (_silent, (_, lively)) = (relay.deployed_host(&[]).await?, relay.deployed_host(&[]).await?);
    let _answers_pings = Task::spawn(lively.socket.count());
    for (seconds, hosts) in [(25, 2.0), (20, 1.0), (60, 1.0)] {
        pass(seconds).await;
        assert_eq!(relay.metric(r#"keyrelay_hosts{transport="json"}"#).await, hosts);
    }
    Ok(())
}

#[tokio::test]
async fn shutdown_finishes_open_requests_and_then_closes_links() -> Result<()> {
    let mut relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let (open, waiting) = (relay.send(bid(&key)), relay.send(bid(&new_key())));
    let id = host.next("request").await?["requestId"].take();
    relay.until_metric("keyrelay_open_requests", 2.0).await?;

    relay.stop.begin();
    waiting.fails(503, "HostOffline").await?;
    let ready = testkit::http::send(relay.admin, http::Request::get("/readyz").body("".into())?).await?;
    assert_eq!(ready.status(), 503);
    assert!(testkit::http::connect(relay.address).await.is_err());
    host.send("response", json!({"requestId": id, "status": 202})).await?;
    assert_eq!(open.reply().await?.status(), 202);
    assert!(host.next("request").await.unwrap_err().to_string().contains("1001"));
    drop(host);
    relay.stop.finish().await
}

#[tokio::test]
async fn a_host_that_has_left_leaves_no_task_behind() -> Result<()> {
    let relay = TestRelay::with(|it| it.timeouts.reconnect_grace = ms(50)).await?;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    for _ in 0..10 {
        let (key, mut host) = relay.deployed_host(&[]).await?;
        let call = relay.send(bid(&key));
        host.next("request").await?;
        drop(host);
        call.fails(502, "LinkLost").await?;
    }
    until("the tasks to end", async || tasks() == before).await
}
