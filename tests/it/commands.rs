//! The program, as users run it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use testkit::process::Process;

use crate::support::*;

pub const KEYRELAY: &str = env!("CARGO_BIN_EXE_keyrelay");
pub const SERVE: &str = "serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 --plc-url http://127.0.0.1:1";

pub fn keyrelay(args: &str) -> Result<Process> {
    Process::start(KEYRELAY, args.split(' '))
}

pub async fn finished(args: &str, code: i32) -> Result<Process> {
    let mut process = keyrelay(args)?;
    assert_eq!(process.exit_code().await?, code, "{}", process.err());
    Ok(process)
}

#[tokio::test]
async fn three_commands_show_the_whole_product() -> Result<()> {
    let mut serve = keyrelay(SERVE)?;
    let relay = serve.said("keyrelay listen --relay").await?;
    let mut listen = keyrelay(&format!("listen --relay {relay}"))?;
    let did = listen.said("keyrelay call").await?;
    assert_eq!(listen.line(0).await?, relay.replace("://", &format!("://{}.", did.replace(':', "-").to_lowercase())));
    let key_file = listen.path(".local/state/keyrelay/key.jwk");
    assert_eq!(fs::metadata(&key_file)?.permissions().mode() & 0o777, 0o600);
    assert_eq!(finished(&format!("key show --key {}", key_file.display()), 0).await?.out().trim(), did);

    let bid = serve.path("bid.json");
    fs::write(&bid, "\u{feff}{\r\n  \"n\": 12345678901234567890123,\r\n  \"s\": \" a\\n\"\r\n}\r\n")?;
    let call = finished(&format!("call {did} submitBid --data @{} --relay {relay}", bid.display()), 0).await?;
    assert_eq!(call.out(), r#"{"ok":true}"#);
    let line = listen.line(1).await?;
    assert!(
        line.ends_with(&format!(r#""nsid":"{BID}","body":{{"n": 12345678901234567890123,"s": " a\n"}}}}"#)),
        "{line}"
    );

    let refused = finished(&format!("call {did} submitBid --audience {ACCOUNT} --relay {relay}"), 1).await?;
    assert!(refused.err().contains("the relay answered 401"));
    for process in [&mut serve, &mut listen] {
        process.terminate()?;
        assert_eq!(process.exit_code().await?, 0);
    }
    Ok(())
}

#[tokio::test]
async fn a_second_host_on_a_key_says_that_it_takes_over() -> Result<()> {
    let (relay, folder) = (TestRelay::start().await?, tempfile::tempdir()?);
    let mut last = None;
    for _ in 0..3 {
        let listen =
            keyrelay(&format!("listen --relay {} --key {}", relay.url(), folder.path().join("key").display()))?;
        listen.line(0).await?;
        assert_eq!(listen.err().contains("takes all its requests"), last.is_some(), "{}", listen.err());
        last = Some(listen);
    }
    Ok(())
}

#[tokio::test]
async fn a_printed_token_passes_the_gate() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let token = finished(&format!("token {} submitBid", key.did_key()), 0).await?.out();
    let _call = relay.send(bid_with(&key, token.trim()));
    assert!(host.next("request").await?["headers"]["x-relay-caller"].is_string());
    Ok(())
}

#[tokio::test]
async fn a_did_leads_a_call_to_a_private_address_only_when_allowed() -> Result<()> {
    let directory = testkit::directory::Directory::start().await?;
    let port = directory.server.address.port();
    let (web, by_name) = (format!("did:web:localhost%3A{port}"), format!("https://localhost:{port}"));
    // This address reaches the directory, but is not one of loopback's.
    let call = |did: &str| format!("call {did}#pdr_temp_market submitBid --plc-url http://0.0.0.0:{port}");
    for endpoint in [by_name, directory.server.url()] {
        directory.publish(ACCOUNT, &new_key(), &endpoint);
        let message = finished(&call(ACCOUNT), 1).await?.err();
        assert!(message.contains("public"), "{message}");
    }
    directory.publish(&web, &new_key(), &directory.server.url());
    for command in [format!("{} --allow-private-addresses", call(ACCOUNT)), call(&web)] {
        let allowed = finished(&command, 1).await?.err();
        assert!(allowed.contains("the host answered"), "{allowed}");
    }
    Ok(())
}

#[tokio::test]
async fn a_key_file_is_never_overwritten() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, "{\"kty\": \"EC\",")?;
    let path = file.path().display().to_string();
    for command in ["key new", "key show", "listen --relay http://127.0.0.1:1"] {
        let message = finished(&format!("{command} --key {path}"), 1).await?.err();
        assert!(message.contains(&path) && message.contains("left as it is"), "{message}");
        assert_eq!(fs::read_to_string(&file)?, "{\"kty\": \"EC\",");
    }
    Ok(())
}

#[tokio::test]
async fn a_flag_beats_a_variable_which_beats_the_file() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let key = new_key().did_key().clone();
    fs::write(
        &file,
        format!(
            "\u{feff}hostname = 'file.test'\r\n\r\nallowed_dids = ['{key}']\r\nworkers = 1\r\nallow-private-addresses = true\r\n"
        ),
    )?;
    for (variable, flag, expected) in [(false, false, "file"), (true, false, "variable"), (true, true, "flag")] {
        let mut command = Command::new(KEYRELAY);
        command.args(SERVE.split(' ')).env("KEYRELAY_CONFIG", file.path());
        command
            .envs(variable.then_some(("KEYRELAY_HOSTNAME", "variable.test")))
            .args(flag.then_some("--hostname=flag.test"));
        let url = Process::of(&mut command)?.said("--relay").await?;
        assert!(url.starts_with(&format!("http://{expected}.test:")), "{url}");
    }
    Ok(())
}

#[tokio::test]
async fn every_mistake_in_a_setting_is_named_with_its_place() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, "hostnme = 'a'\nlisten = '127.0.0.1:0'\nnonce-ttl = 60\nlog-format = 'xml'\n")?;
    let message = finished(&format!("{SERVE} --config {}", file.path().display()), 1).await?.err();
    for part in ["line 1: hostnme: there is no such setting", "line 3: nonce-ttl", "300ms or 8s", "one of text, json"] {
        assert!(message.contains(part), "{message}");
    }
    let mut serve = Process::of(Command::new(KEYRELAY).args(SERVE.split(' ')).env("KEYRELAY_MAX_HEAD", "big"))?;
    assert_eq!(serve.exit_code().await?, 1);
    assert!(serve.err().contains("KEYRELAY_MAX_HEAD"));

    assert!(finished(&format!("{SERVE} --webrtc-listen [::]:0"), 1).await?.err().contains("shut out IPv4 hosts"));

    let taken = std::net::TcpListener::bind("127.0.0.1:0")?;
    let message =
        finished(&format!("serve --listen 127.0.0.1:0 --admin-listen {}", taken.local_addr()?), 1).await?.err();
    assert!(message.contains("choose another --admin-listen"), "{message}");
    Ok(())
}

#[tokio::test]
async fn an_empty_list_does_not_open_the_relay() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let serve = format!("{SERVE} --config {}", file.path().display());
    for text in ["operator = []", "allowed-dids = []"] {
        fs::write(&file, text)?;
        assert!(finished(&serve, 1).await?.err().contains("would admit every key"));
    }
    keyrelay(&format!("{serve} --operator {ACCOUNT}"))?.said("listening on").await.map(drop)
}

#[tokio::test]
async fn a_bad_cluster_url_is_not_repeated() -> Result<()> {
    let (file, url) = (tempfile::NamedTempFile::new()?, "nats://user:hunter2@127.0.0.1:port");
    fs::write(&file, format!("cluster = '{url}'"))?;
    let mut by_variable = Process::of(Command::new(KEYRELAY).args(SERVE.split(' ')).env("KEYRELAY_CLUSTER", url))?;
    by_variable.exit_code().await?;
    let by_file = finished(&format!("{SERVE} --config {}", file.path().display()), 1).await?;
    for serve in [by_variable, by_file, finished(&format!("{SERVE} --cluster {url}"), 2).await?] {
        assert!(serve.err().contains("invalid port") && !serve.err().contains("hunter2"), "{}", serve.err());
    }
    Ok(())
}

#[tokio::test]
async fn a_repeated_fault_is_one_json_line_with_no_token_or_query() -> Result<()> {
    let mut serve = keyrelay(&format!("{SERVE} --log-format json"))?;
    let (address, key) = (serve.said("listening on").await?.parse()?, new_key());
    let token = testkit::token(&key, ACCOUNT, "com.example.other");
    for _ in 0..50 {
        let mut request = bid_with(&key, &token);
        *request.uri_mut() = format!("/xrpc/{BID}?private=1").parse()?;
        assert_eq!(testkit::http::send(address, request).await?.status(), 401);
    }
    serve.terminate()?;
    serve.exit_code().await?;
    let lines = serve.err().lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let faults: Vec<_> =
        lines.iter().filter(|line| line["level"] == "WARN").map(|line| line["fault"].clone()).collect();
    assert_eq!(faults, [json!("AuthenticationRequired")]);
    assert!(!serve.err().contains("eyJ") && !serve.err().contains("private"));
    Ok(())
}
