//! Events through the library and the commands.

use std::io::Write;

use keyrelay::events::{EventName, Events, Notice, Subscription, Watch};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use crate::commands::{finished, keyrelay};
use crate::support::*;

async fn next(watch: &mut Watch) -> Result<String> {
    Ok(match soon(watch.next()).await? {
        Some(Notice::Event(event)) => event.data.to_string(),
        other => format!("{other:?}"),
    })
}

#[tokio::test]
async fn a_watch_outlives_a_restart_and_tells_of_the_gap() -> Result<()> {
    let (mut relay, key, name) = (TestRelay::start().await?, new_key(), "load".parse::<EventName>()?);
    let subscription = Subscription::new(key.did_key().into(), name.clone());
    let (publisher, _) = Events::builder(relay.url(), key).publishing(None).connect();
    let (watcher, connection) = Events::builder(relay.url(), new_key()).connect();
    let mut watch = watcher.subscribe(subscription.clone()).await;
    assert_eq!(next(&mut watch).await?, "Some(Subscribed)");
    publisher.declare(name.clone(), None).await?;
    publisher.publish(&name, &to_raw_value(&1)?).await?;
    assert_eq!(next(&mut watch).await?, "1");

    relay.stop.finish().await?;
    let relay = TestRelay::with(|settings| settings.listen = relay.address).await?;
    assert_eq!([next(&mut watch).await?, next(&mut watch).await?], ["Some(Missed)", "Some(Subscribed)"]);
    relay.until_metric("keyrelay_event_channels", 2.0).await?;
    publisher.publish(&name, &to_raw_value(&2)?).await?;
    assert_eq!(next(&mut watch).await?, "2");

    // Both of these meet a channel that is closing.
    let mut late = watcher.subscribe(subscription).await;
    drop((watcher, watch));
    soon(connection).await???;
    while soon(late.next()).await?.is_some() {}
    Ok(())
}

#[tokio::test]
async fn publish_and_watch_carry_lines_and_name_the_bad_ones() -> Result<()> {
    let (relay, folder) = (TestRelay::start().await?, tempfile::tempdir()?);
    let (url, key_file) = (relay.url(), folder.path().join("key"));
    let did = finished(&format!("key new --key {}", key_file.display()), 0).await?.out().trim().to_owned();
    let watch = keyrelay(&format!(r#"watch {did} load --relay {url} --filter {{"vm":"a"}} --tag 7"#))?;
    let mut snoop = keyrelay(&format!("watch {did} log --relay {url}"))?;
    for process in [&watch, &snoop] {
        process.said("subscribed as").await?;
    }
    let lines = [
        "\u{feff}{\"event\":\"load\",\"data\":{\"vm\":\"a\",\"n\":1}}",
        "",
        "oops",
        r#"{"event":"load","date":{"vm":"a"}}"#,
        &"x".repeat(17 << 20),
        &json!({"event": "load", "data": "x".repeat(300_000)}).to_string(),
        r#"{"event":"load","data":{"vm":"b"}}"#,
        r#"{"event":"log","data":"private"}"#,
        r#"{"event":"load","data":{"vm":"a","s":"\ud83d","n":12345678901234567890123}}"#,
    ];
    let args = format!("publish --relay {url} --key {} --public load --guarded log={ACCOUNT}", key_file.display());
    let mut publish = keyrelay(&args)?;
    let (mut input, bytes) = (publish.child.stdin.take().unwrap(), [b"\xff\n", lines.join("\r\n").as_bytes()].concat());
    soon(tokio::task::spawn_blocking(move || input.write_all(&bytes))).await???;
    assert!(publish.exit_code().await? == 1 && publish.err().contains("line 4 was not published"), "{}", publish.err());
    for cause in ["UTF", "missing field `data`", "line 6 was not published", "over the relay's limit"] {
        assert!(publish.err().contains(cause), "{}", publish.err());
    }

    let first: Value = serde_json::from_str(&watch.line(0).await?)?;
    assert_eq!(first, json!({"publisher": did, "event": "load", "data": {"vm": "a", "n": 1}, "tag": 7}));
    assert!(watch.line(1).await?.contains("12345678901234567890123"));
    assert_eq!((snoop.exit_code().await?, snoop.out()), (1, String::new()));
    assert!(snoop.err().contains("guard"));
    Ok(())
}

#[tokio::test]
async fn a_signal_ends_clients_whose_relay_is_away() -> Result<()> {
    for (command, code) in [(format!("watch {ACCOUNT} e"), 0), ("publish --public e".into(), 1)] {
        let mut client = keyrelay(&format!("{command} --relay http://127.0.0.1:1"))?;
        client.said("trying again").await?;
        client.terminate()?;
        assert_eq!(client.exit_code().await?, code);
    }
    Ok(())
}
