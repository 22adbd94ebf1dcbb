//! The files in `deploy/`, checked by the programs that read them.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Command;
use std::time::Instant;

use anyhow::ensure;
use clap::Args;
use regex::Regex;
use serde_json::Value;
use testkit::process::Process;

use crate::commands::KEYRELAY;
use crate::support::*;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

fn sample(name: &str) -> Result<String> {
    Ok(fs::read_to_string(format!("{DEPLOY}/{name}"))?)
}

/// Runs a command that must succeed, and returns all that it printed.
fn run(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success(), "{command:?}: {printed}");
    Ok(printed)
}

async fn fetch(address: SocketAddr, target: &str) -> Result<testkit::http::Reply> {
    testkit::http::send(address, http::Request::get(target).header("host", "localhost").body("".into())?).await
}

/// The series that Prometheus finds for an expression.
async fn query(prometheus: SocketAddr, expression: &str) -> Result<Vec<Value>> {
    let encoded: String = url::form_urlencoded::byte_serialize(expression.as_bytes()).collect();
    let reply = fetch(prometheus, &format!("/api/v1/query?query={encoded}")).await?;
    ensure!(reply.status() == 200, "{expression}: {reply:?}");
    Ok(json_of(&reply)["data"]["result"].as_array().unwrap().clone())
}

/// The member `name` of each entry of each `list` in `parents`.
fn members(parents: &Value, list: &str, name: &str) -> Vec<String> {
    let entries = parents.as_array().unwrap().iter().flat_map(|parent| parent[list].as_array().unwrap());
    entries.map(|entry| entry[name].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_samples_name_only_real_settings() -> Result<()> {
    let serve = keyrelay::relay::Settings::augment_args(clap::Command::new(""));
    let is_setting = |name: &str| serve.get_arguments().any(|setting| setting.get_long() == Some(name));
    let commented_out = Regex::new(r"(?m)^# ([a-z-]+ = )")?;
    for file in ["keyrelay.toml", "keyrelay-behind-caddy.toml"] {
        let table: toml::Table = toml::from_str(&commented_out.replace_all(&sample(file)?, "$1"))?;
        for key in table.keys() {
            assert!(is_setting(key), "{file}: {key}");
        }
    }
    let variable = Regex::new("KEYRELAY_([A-Z_]+)")?;
    for file in ["Containerfile", "compose.yaml", "kubernetes.yaml"] {
        for found in variable.captures_iter(&sample(file)?) {
            let name = found[1].to_lowercase().replace('_', "-");
            assert!(is_setting(&name) || ["commit", "log-format"].contains(&name.as_str()), "{file}: {name}");
        }
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn every_alert_and_panel_reads_series_that_the_relay_exports() -> Result<()> {
    let (relay, folder, address) = (TestRelay::start().await?, tempfile::tempdir()?, testkit::http::free_address()?);
    let config = sample("prometheus.yml")?.replace("127.0.0.1:9464", &relay.admin.to_string()).replace("15s", "1s");
    fs::write(folder.path().join("prometheus.yml"), config)?;
    fs::write(folder.path().join("alerts.yml"), sample("alerts.yml")?)?;
    let listen = format!("--web.listen-address={address}");
    let args = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", listen.as_str()];
    let prometheus = Process::of(Command::new("prometheus").args(args).current_dir(&folder))?;
    let started = Instant::now();
    while !query(address, "up == 1").await.is_ok_and(|series| !series.is_empty()) {
        ensure!(started.elapsed().as_secs() < 60, "no scrape succeeded: {}", prometheus.err());
        tokio::time::sleep(ms(200)).await;
    }

    let rules = json_of(&fetch(address, "/api/v1/rules").await?);
    let dashboard: Value = serde_json::from_str(&sample("dashboard.json")?)?;
    let alerts = members(&rules["data"]["groups"], "rules", "query");
    let panels = members(&dashboard["panels"], "targets", "expr");
    assert!(!alerts.is_empty() && !panels.is_empty());
    let (selector, bare_name) = (Regex::new(r"\w+\{[^}]*\}")?, Regex::new(r"\w+_\w+([^\w(]|$)")?);
    for expression in alerts.iter().chain(&panels) {
        let expression = expression.replace("$instance", ".+").replace("$__rate_interval", "1m");
        query(address, &expression).await?;
        assert!(!bare_name.is_match(&selector.replace_all(&expression, "")), "a metric has no job: {expression}");
        for found in selector.find_iter(&expression).map(|found| found.as_str()) {
            assert!(!query(address, found).await?.is_empty(), "the relay exports no {found}");
        }
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_finds_no_fault_in_the_metrics() -> Result<()> {
    let (relay, file) = (TestRelay::start().await?, tempfile::NamedTempFile::new()?);
    let metrics = fetch(relay.admin, "/metrics").await?;
    assert_eq!(metrics.status(), 200);
    fs::write(&file, metrics.body())?;
    assert_eq!(run(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(&file)?))?, "");
    Ok(())
}

#[test]
#[ignore = "needs promtool"]
fn every_alert_fires_when_it_should() -> Result<()> {
    let tests = sample("alerts_test.yml")?;
    for name in sample("alerts.yml")?.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("- alertname: {name}\n")), "{name} has no test");
    }
    run(Command::new("promtool").args(["test", "rules", "alerts_test.yml"]).current_dir(DEPLOY))?;
    Ok(())
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_accepts_the_unit() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let unit = folder.path().join("keyrelay.service");
    fs::write(&unit, sample("keyrelay.service")?.replace("/usr/local/bin/keyrelay", KEYRELAY))?;
    // An unknown key is only a warning.
    let printed = run(Command::new("systemd-analyze").arg("verify").arg(&unit))?;
    assert!(!printed.contains("keyrelay.service"), "{printed}");
    run(Command::new("systemd-analyze").args(["security", "--offline=true", "--threshold=20"]).arg(&unit))?;
    Ok(())
}

#[test]
#[ignore = "needs Caddy 2.7 or later"]
fn caddy_accepts_the_caddyfile() -> Result<()> {
    let (folder, caddyfile) = (tempfile::tempdir()?, sample("Caddyfile")?);
    let relay: toml::Table = toml::from_str(&sample("keyrelay-behind-caddy.toml")?)?;
    for key in ["hostname", "unix-socket", "ask-listen"] {
        assert!(caddyfile.contains(relay[key].as_str().unwrap()), "the two samples differ in {key}");
    }
    let pair = rcgen::generate_simple_self_signed(["relay.example.com", "*.relay.example.com"].map(String::from))?;
    fs::write(folder.path().join("chain.pem"), pair.cert.pem())?;
    fs::write(folder.path().join("key.pem"), pair.signing_key.serialize_pem())?;
    fs::write(folder.path().join("Caddyfile"), caddyfile.replace("/etc/caddy/relay/", ""))?;
    let homes = ["XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, folder.path()));
    run(Command::new("caddy").args(["validate", "--config", "Caddyfile"]).current_dir(&folder).envs(homes))?;
    Ok(())
}
