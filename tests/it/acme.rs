//! Certificates from a real ACME server.

use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use keyrelay::host::Host;
use keyrelay::tls::Roots;
use serde_json::json;
use testkit::dns::Dns;
use testkit::http::free_address;
use testkit::process::Process;

use crate::domains::{DOMAIN, report};
use crate::support::*;

const ISSUED: &str = r#"keyrelay_certificate_orders_total{outcome="issued"}"#;

/// Fetches `url` from `address`, trusting only `root`.
pub async fn fetch(url: &str, address: SocketAddr, root: &Path) -> Result<String> {
    let root = reqwest::Certificate::from_pem(&std::fs::read(root)?)?;
    let client = reqwest::Client::builder().tls_certs_only([root]).no_proxy();
    let client = client.resolve(url::Url::parse(url)?.host_str().unwrap(), address).build()?;
    Ok(soon(client.get(url).send()).await??.error_for_status()?.text().await?)
}

#[tokio::test]
#[ignore = "needs pebble and nats-server"]
async fn certificates_are_issued_for_served_names_renewed_and_kept_through_an_outage() -> Result<()> {
    let (folder, dns, key) = (tempfile::tempdir()?, Dns::start().await?, new_key());
    let [api, management, public] = [free_address()?, free_address()?, free_address()?];
    let [own_root, own_key, config, root, state] =
        ["own.pem", "own.key", "pebble.json", "root.pem", "state"].map(|name| folder.path().join(name));
    let own = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    std::fs::write(&own_root, own.cert.pem())?;
    std::fs::write(&own_key, own.signing_key.serialize_pem())?;
    let settings = json!({"pebble": {
        "listenAddress": api, "managementListenAddress": management, "certificate": own_root, "privateKey": own_key,
        "httpPort": 1, "tlsPort": public.port(), "certificateValidityPeriod": 36,
    }});
    std::fs::write(&config, settings.to_string())?;
    let mut pebble = Command::new("pebble");
    pebble.arg("-config").arg(config).args(["-dnsserver", &dns.address.to_string()]);
    let pebble = Process::of(pebble.env("PEBBLE_VA_NOSLEEP", "1").env("PEBBLE_WFE_NONCEREJECT", "0"))?;
    let root_url = format!("https://localhost:{}/roots/0", management.port());
    until("pebble", async || fetch(&root_url, management, &own_root).await.is_ok()).await?;
    std::fs::write(&root, fetch(&root_url, management, &own_root).await?)?;

    let nats = testkit::cluster::Nats::start().await?;
    let start = async |is_node: bool, state: &Path| {
        let relay = TestRelay::with(|it| {
            (it.listen, it.hostname, it.state_dir) = (public, "relay.localhost".into(), Some(state.into()));
            if is_node {
                crate::cluster::join(&nats, it);
            }
            it.domains.acme_directory = format!("https://localhost:{}/dir", api.port()).parse().ok();
            (it.domains.acme_ca_file, it.domains.dns_server) = (Some(own_root.clone()), Some(dns.address));
        });
        let (relay, url) = (relay.await?, format!("https://relay.localhost:{}", public.port()).parse().unwrap());
        let host = Host::new(url, key.clone()).roots(Roots::default().with_file(&root)?);
        anyhow::Ok((RunningHost::connect(host, report).await?, relay))
    };
    let visit = async |name: &str| fetch(&format!("https://{name}:{}/", public.port()), public, &root).await;
    dns.point(DOMAIN, key.did_key());
    dns.point("absent.customer.test", new_key().did_key());
    let (_host, mut relay) = start(false, &state).await?;
    assert!(visit(DOMAIN).await?.contains(DOMAIN));
    for name in ["absent.customer.test", "unknown.customer.test", "label.relay.localhost"] {
        assert!(visit(name).await.is_err());
    }
    assert_eq!(relay.metric(ISSUED).await, 2.0);
    let files: Vec<_> = state
        .join("acme/localhost")
        .read_dir()?
        .map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777)
        .collect();
    assert_eq!(files, [0o600; 3]);

    tokio::time::sleep(ms(20_000)).await;
    relay.until_metric(ISSUED, 4.0).await?;
    relay.stop.finish().await?;

    // A node of a cluster orders afresh, and the next one has its certificates from NATS alone.
    let (_host, mut relay) = start(true, &folder.path().join("first")).await?;
    assert!(visit(DOMAIN).await?.contains(DOMAIN));
    drop(pebble);
    relay.stop.finish().await?;
    let (_host, mut relay) = start(true, &folder.path().join("second")).await?;
    assert!(visit(DOMAIN).await?.contains(DOMAIN));
    relay.stop.finish().await?;

    let (_host, relay) = start(false, &state).await?;
    assert!(visit(DOMAIN).await?.contains(DOMAIN));
    assert_eq!(relay.metric(ISSUED).await, 0.0);
    Ok(())
}
