//! Behind a real Caddy.

use std::process::Command;

use keyrelay::Transport;
use keyrelay::host::Host;
use keyrelay::tls::Roots;
use serde_json::json;
use strum::VariantArray;
use testkit::dns::Dns;
use testkit::http::free_address;
use testkit::process::Process;

use crate::acme::fetch;
use crate::commands::finished;
use crate::domains::{DOMAIN, report};
use crate::support::*;

const HOSTNAME: &str = "xrpc.zone.localhost";

#[tokio::test]
#[ignore = "needs Caddy"]
async fn links_and_custom_domains_work_through_caddy_and_outlive_its_reload() -> Result<()> {
    let (folder, dns, public, ask) = (tempfile::tempdir()?, Dns::start().await?, free_address()?, free_address()?);
    let [socket, admin, file, storage] =
        ["relay.sock", "admin.sock", "caddy.json", "storage"].map(|name| folder.path().join(name));
    let [to_relay, to_admin] = [&socket, &admin].map(|path| format!("unix/{}", path.display()));
    let names = [HOSTNAME.to_owned(), format!("*.{HOSTNAME}")];
    let config = json!({
        "admin": {"listen": to_admin},
        "storage": {"module": "file_system", "root": storage},
        "apps": {
            "pki": {"certificate_authorities": {"local": {"install_trust": false}}},
            "http": {"servers": {"srv0": {
                "listen": [public], "protocols": ["h1", "h2"], "tls_connection_policies": [{}], "automatic_https": {"disable_redirects": true},
                "routes": [{"match": [{"host": names}], "handle": [
                    {"handler": "reverse_proxy", "upstreams": [{"dial": to_relay}], "flush_interval": -1, "stream_close_delay": "5m"},
                ]}],
            }}},
            // The relay adds a public issuer to the last policy, which no name here reaches.
            "tls": {"automation": {"on_demand": {"permission": {"module": "http", "endpoint": format!("http://{ask}/check")}}, "policies": [
                {"subjects": names, "issuers": [{"module": "internal"}]},
                {"subjects": ["*.customer.test"], "on_demand": true, "issuers": [{"module": "internal"}]},
                {"@id": "tls-policy-wildcard-zone.localhost", "subjects": ["unused.test"], "issuers": [{"module": "internal"}]},
            ]}},
        },
    });
    std::fs::write(&file, config.to_string())?;
    let caddy = Process::of(Command::new("caddy").args(["run", "--config"]).arg(&file))?;
    let _relay = TestRelay::with(|it| {
        (it.hostname, it.unix_socket) = (HOSTNAME.into(), Some(socket));
        (it.domains.ask_listen, it.domains.caddy_admin_socket, it.domains.caddy_custom_domains) =
            (Some(ask), Some(admin), true);
        (it.domains.dns_server, it.domains.domain_refresh) = (Some(dns.address), ms(300));
    })
    .await?;
    let (root, url) = (storage.join("pki/authorities/local/root.crt"), format!("https://{HOSTNAME}:{}", public.port()));
    let visit = async |name: &str| fetch(&format!("https://{name}:{}/", public.port()), public, &root).await;
    let writes =
        || caddy.err().lines().filter(|line| line.contains(r#""method":"POST""#) && !line.contains("/load")).count();
    until("the route and the issuer", async || writes() == 2 && visit(HOSTNAME).await.is_ok()).await?;

    let mut hosts = Vec::new();
    for &transport in Transport::VARIANTS {
        let key = new_key();
        let host =
            Host::new(url.parse().unwrap(), key.clone()).transport(transport).roots(Roots::default().with_file(&root)?);
        hosts.push((format!("{}.{HOSTNAME}", key.did_key().label()), RunningHost::connect(host, report).await?));
    }
    dns.point(DOMAIN, &hosts[0].0);
    assert!(visit(DOMAIN).await?.contains(DOMAIN));
    assert!(visit("unknown.customer.test").await.is_err());
    for (name, status) in [(&*hosts[0].0, 200), ("a.b.xrpc.zone.localhost", 403), ("10.0.0.1", 403)] {
        let request = http::Request::get(format!("/check?domain={name}")).body("".into())?;
        assert_eq!(testkit::http::send(ask, request).await?.status(), status, "{name}");
    }
    finished(&format!("doctor --relay {url} --ca-file {}", root.display()), 0).await?;

    assert_eq!(writes(), 2);
    let mut reload = Process::of(Command::new("caddy").args(["reload", "--force", "--config"]).arg(&file))?;
    assert_eq!(reload.exit_code().await?, 0, "{}", reload.err());
    until("the route to return", async || writes() == 4 && visit(DOMAIN).await.is_ok_and(|text| text.contains(DOMAIN)))
        .await?;
    for (name, host) in &mut hosts {
        assert!(visit(name).await?.contains(&*name));
        assert!(host.events.try_recv().is_err(), "{name} lost its link");
    }
    Ok(())
}
