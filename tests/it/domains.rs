//! Custom domains.

use futures_util::{SinkExt, StreamExt};
use keyrelay::exchange::respond;
use keyrelay::host::Host;
use keyrelay::relay::Settings;
use keyrelay::{Request, Response, Transport};
use serde_json::{Value, json};
use strum::VariantArray;
use testkit::dns::Dns;

use crate::support::*;

pub const DOMAIN: &str = "app.customer.test";

async fn relay_with(dns: &Dns, adjust: impl FnOnce(&mut Settings)) -> Result<TestRelay> {
    TestRelay::with(|settings| {
        (settings.domains.dns_server, settings.domains.domain_refresh) = (Some(dns.address), ms(200));
        adjust(settings);
    })
    .await
}

pub fn at(name: &str, mut request: Request) -> Request {
    request.headers_mut().insert("host", name.parse().unwrap());
    request
}

fn visit(name: &str) -> Request {
    at(name, get(&new_key(), "/"))
}

fn bid_for(name: &str) -> Request {
    bid_via(name, name)
}

fn bid_via(name: &str, domain: &str) -> Request {
    at(name, bid_with(&new_key(), &testkit::token(&new_key(), &format!("did:web:{domain}#pdr_temp_market"), BID)))
}

/// Answers with the name that was asked for, and whether the caller was verified.
pub async fn report(request: Request) -> Response {
    let seen = format!("{:?} {}", request.headers()["host"], request.headers().contains_key("x-relay-caller"));
    respond(http::StatusCode::OK, seen)
}

#[tokio::test]
async fn a_record_brings_requests_and_only_the_hosts_word_makes_the_domain_its_audience() -> Result<()> {
    let dns = Dns::start().await?;
    let relay = relay_with(&dns, |_| {}).await?;
    for &transport in Transport::VARIANTS {
        let (key, name) = (new_key(), format!("{transport}.customer.test"));
        dns.point(&name, format!(" \"{}\" ", key.did_key()));
        let host = Host::new(relay.url(), key).transport(transport).domain(name.clone()).domain("sold.test".into());
        let _host = RunningHost::connect(host, report).await?;
        let spelled = format!("{}.:443", name.to_uppercase());
        assert_eq!(relay.send(bid_for(&spelled)).reply().await?.body(), &format!("{spelled:?} true"));
        assert_eq!(relay.send(bid_via(&name, "sold.test")).reply().await?.body(), &format!("{name:?} false"));
    }
    let victim = new_key();
    dns.point(DOMAIN, name_of(&victim));
    let _host = RunningHost::connect(Host::new(relay.url(), victim), report).await?;
    assert_eq!(relay.send(bid_for(DOMAIN)).reply().await?.body(), &format!("{DOMAIN:?} false"));
    Ok(())
}

#[tokio::test]
async fn alias_frames_are_answered_and_removing_the_record_revokes() -> Result<()> {
    let dns = Dns::start().await?;
    let relay = relay_with(&dns, |_| {}).await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    dns.point(DOMAIN, key.did_key());
    dns.point("other.test", new_key().did_key());
    let frame = json!({"$type": "com.fedproxy.temp.xrpc.alias", "hosts": [" App.Customer.test.:443", "other.test", "a.localhost", "10.0.0.1"]});
    host.socket.send(tokio_websockets::Message::text(frame.to_string())).await?;
    let result: Value = serde_json::from_slice(soon(host.socket.next()).await?.unwrap()?.as_payload())?;
    let rejected = json!({"other.test": "no matching _xrpc.other.test TXT record", "a.localhost": "reserved host", "10.0.0.1": "invalid hostname"});
    assert_eq!(
        result,
        json!({"$type": "com.fedproxy.temp.xrpc.alias#result", "accepted": [DOMAIN], "rejected": rejected})
    );

    let call = relay.send(bid_for(DOMAIN));
    assert!(host.answer(json!({"status": 200})).await?["headers"]["x-relay-caller"].is_string());
    call.reply().await?;
    dns.zone().hosts.clear();
    tokio::time::sleep(ms(250)).await;
    relay.send(visit(DOMAIN)).fails(404, "NotFound").await.map(drop)
}

#[tokio::test]
async fn a_domain_waits_for_its_host_and_outlasts_a_dns_outage() -> Result<()> {
    let (dns, key) = (Dns::start().await?, new_key());
    dns.point(DOMAIN, key.did_key());
    let relay = relay_with(&dns, |settings| settings.timeouts.reconnect_grace = ms(1500)).await?;
    let early = relay.send(visit(DOMAIN));
    until("the look-up", async || dns.zone().lookups == 1).await?;
    let mut host = RunningHost::connect(Host::new(relay.url(), key), report).await?;
    assert_eq!(early.reply().await?.status(), 200);

    relay.send(visit("new.customer.test")).fails(404, "NotFound").await?;
    dns.zone().is_down = true;
    tokio::time::sleep(ms(250)).await;
    assert_eq!(relay.send(visit(DOMAIN)).reply().await?.status(), 200);
    assert!(dns.zone().lookups > 2);
    relay.send(visit("new.customer.test")).fails(503, "IdentityUnavailable").await?;
    host.stop.finish().await??;
    relay.until_metric(r#"keyrelay_hosts{transport="h2"}"#, 0.0).await?;
    relay.send(visit(DOMAIN)).fails(503, "HostOffline").await.map(drop)
}

#[tokio::test]
async fn unknown_names_are_looked_up_once_and_at_a_limited_rate() -> Result<()> {
    let dns = Dns::start().await?;
    let relay =
        relay_with(&dns, |settings| (settings.domains.lookup_rate, settings.domains.domain_refresh) = (1, ms(60_000)))
            .await?;
    for call in [(); 20].map(|()| relay.send(visit(DOMAIN))) {
        call.fails(404, "NotFound").await?;
    }
    relay.send(visit("no_name")).fails(404, "NotFound").await?;
    assert_eq!(dns.zone().lookups, 1);
    let mut refused = 0;
    for call in (0..40).map(|index| relay.send(visit(&format!("{index}.customer.test")))).collect::<Vec<_>>() {
        refused += usize::from(call.reply().await?.status() == 429);
    }
    assert!(refused >= 20 && dns.zone().lookups == 41 - refused, "{refused}");
    Ok(())
}
