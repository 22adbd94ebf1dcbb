//! Operating a running relay with `keyrelay admin`.

use keyrelay::host::Host;
use keyrelay::identity::Label;
use keyrelay::relay::{Relay, Settings};
use keyrelay::{Request, Response, Transport};
use serde_json::{Value, json};
use strum::VariantArray;
use tempfile::TempDir;
use testkit::events::{Channel, card};
use testkit::process::Process;

use crate::commands::{finished, keyrelay};
use crate::support::*;

struct Operated {
    relay: TestRelay,
    /// What comes before a subcommand.
    admin: String,
}

impl Operated {
    async fn start(folder: &TempDir) -> Result<Self> {
        let token = folder.path().join("token");
        std::fs::write(&token, "\u{feff}s3cret\r\n")?;
        let relay = TestRelay::with(|settings| {
            (settings.admin_token_file, settings.state_dir) = (Some(token.clone()), Some(folder.path().join("state")));
            settings.timeouts.reconnect_grace = ms(0);
        })
        .await?;
        Ok(Self { admin: format!("admin --url http://{} --token-file {}", relay.admin, token.display()), relay })
    }

    async fn run(&self, command: &str, code: i32) -> Result<Process> {
        finished(&format!("{} {command}", self.admin), code).await
    }

    async fn json(&self, command: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(&format!("{command} --json"), 0).await?.out())?)
    }
}

async fn greet(_: Request) -> Response {
    Response::new("hello".into())
}

#[tokio::test]
async fn the_api_is_off_without_a_token_and_refuses_a_wrong_one() -> Result<()> {
    let (folder, plain) = (tempfile::tempdir()?, TestRelay::start().await?);
    let relay = Operated::start(&folder).await?.relay;
    let drain = |token: &str| {
        http::Request::post("/api/drain").header("authorization", format!("Bearer {token}")).body("".into())
    };
    assert!(
        assert_failure(&testkit::http::send(plain.admin, drain("s3cret")?).await?, 404, "NotFound")
            .contains("--admin-token-file")
    );
    assert_failure(&testkit::http::send(relay.admin, drain("s3cre")?).await?, 401, "AuthenticationRequired");
    relay.send(drain("s3cret")?).fails(404, "NotFound").await.map(drop)
}

#[tokio::test]
async fn hosts_stats_and_tail_show_every_kind_of_link_and_no_secret() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut operated = Operated::start(&folder).await?;
    let mut tail = keyrelay(&format!("{} tail", operated.admin))?;
    tail.said("following").await?;
    let mut hosts = Vec::new();
    for &transport in Transport::VARIANTS {
        let key = new_key();
        hosts.push(
            RunningHost::connect(Host::new(operated.relay.url(), key.clone()).transport(transport), greet).await?,
        );
        assert_eq!(operated.relay.send(get(&key, "/hunter2?hunter2")).reply().await?.body(), "hello");
        let rows = operated.json("hosts").await?;
        let row = rows.as_array().unwrap().iter().find(|row| row["did"] == key.did_key().to_string()).unwrap();
        assert_eq!((&row["transport"], &row["address"]), (&json!(transport.to_string()), &json!("127.0.0.1")));
        assert!(row["bytesIn"].as_u64() > Some(0) && row["bytesOut"].as_u64() > Some(0), "{row}");
    }
    assert_eq!(operated.run("hosts", 0).await?.out().lines().count(), 4);
    assert!(
        testkit::deployed::ask_nonce(operated.relay.address, &new_key(), "hunter2".into())
            .await?
            .status()
            .is_client_error()
    );
    operated.relay.send(bid(&new_key())).fails(503, "HostOffline").await?;
    assert_eq!(operated.json("stats").await?["requests"], json!({"delivered": 3, "HostOffline": 1}));

    tail.line(7).await?;
    let feed = tail.out();
    let kinds: Vec<_> = feed.lines().map(|line| line.split(' ').nth(1).unwrap()).collect();
    assert_eq!(kinds[4..], ["connected", "delivered", "refused", "undelivered"]);
    assert!(!feed.contains("hunter2") && !feed.contains("eyJ0") && !feed.contains("eyJh"), "{feed}");
    operated.run("drain", 0).await?;
    soon(&mut operated.relay.stop.task.0).await??;
    assert_eq!(tail.exit_code().await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_disabled_host_is_closed_and_comes_back_whole_once_enabled() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let operated = Operated::start(&folder).await?;
    let (relay, (_, _bystander)) = (&operated.relay, operated.relay.deployed_host(&[]).await?);
    for &transport in Transport::VARIANTS {
        let key = new_key();
        let label = Label::of(&key.did_key().to_string());
        let mut host = RunningHost::connect(Host::new(relay.url(), key.clone()).transport(transport), greet).await?;
        let mut publisher = Channel::open(relay.address, &key, true).await?;
        let pattern = format!("{}$", &label.as_str()[20..]);
        assert_eq!(operated.run(&format!("disable {pattern}"), 0).await?.out(), format!("disabled {label}\n"));
        assert!(publisher.closed().await?.1.contains("disabled"));
        assert!(relay.send(bid(&key)).reply().await?.status() == 503);
        assert_eq!(operated.json("hosts").await?.as_array().unwrap().len(), 1);

        operated.run(&format!("enable {pattern}"), 0).await?;
        host.connected().await?;
        assert_eq!(relay.send(get(&key, "/")).reply().await?.body(), "hello");
        host.stop.finish().await??;
        until("the host to leave", async || operated.json("hosts").await.unwrap().as_array().unwrap().len() == 1)
            .await?;
    }
    assert!(operated.run("disable ^nobody", 0).await?.err().contains("no host's label matches '^nobody'"));
    assert!(operated.run("disable input-[", 1).await?.err().contains("'input-[' is not a valid regular expression"));
    Ok(())
}

#[tokio::test]
async fn disabling_survives_a_restart_and_damaged_state_stops_the_start() -> Result<()> {
    let (folder, key) = (tempfile::tempdir()?, new_key());
    let mut first = Operated::start(&folder).await?;
    first.run(&format!("disable {}", Label::of(&key.did_key().to_string())), 0).await?;
    first.relay.stop.finish().await?;

    let second = Operated::start(&folder).await?;
    let refusal = testkit::deployed::DeployedHost::register(second.relay.address, &key, &[]).await.err().unwrap();
    assert!(format!("{refusal:#}").contains("disabled"), "{refusal:#}");
    Channel::without_card(second.relay.address).await?.ask(card(&key, true), "refused").await?;

    let (file, mut settings) = (folder.path().join("state/disabled.json"), Settings::default());
    settings.state_dir = file.parent().map(Into::into);
    for (text, reason) in [("{\"version\": 1, \"lab", "EOF"), (r#"{"version": 2, "labels": []}"#, "version 2")] {
        std::fs::write(&file, text)?;
        assert!(Relay::bind(settings.clone()).err().unwrap().to_string().contains(reason));
        assert_eq!(std::fs::read_to_string(&file)?, text);
    }
    Ok(())
}

#[tokio::test]
async fn disabling_is_stored_by_default() -> Result<()> {
    let token = tempfile::NamedTempFile::new()?;
    std::fs::write(&token, "s3cret")?;
    let (token, label) = (token.path().display(), new_key().did_key().label());
    let serve = keyrelay(&format!("{} --admin-token-file {token}", crate::commands::SERVE))?;
    let url = serve.said("metrics are at").await?.replace("/metrics", "");
    finished(&format!("admin --url {url} --token-file {token} disable {label}"), 0).await?;
    let stored = std::fs::read_to_string(serve.path(".local/state/keyrelay/relays/localhost/disabled.json"))?;
    assert!(stored.contains(label.as_str()));
    Ok(())
}
