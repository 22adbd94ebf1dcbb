//! Which callbacks are stamped, let by or refused, and how issuers are resolved.

use keyrelay::identity::SecretKey;
use serde_json::{Value, json};
use testkit::deployed::DeployedHost;

use crate::support::*;

const STRICT: &[(&str, &str)] = &[("audience", "did:plc:myrepo")];

async fn stamp_of(relay: &TestRelay, (key, host): &mut (SecretKey, DeployedHost), token: &str) -> Result<Value> {
    let call = relay.send(bid_with(key, token));
    let mut request = host.answer(json!({})).await?;
    call.reply().await?;
    Ok(request["headers"]["x-relay-caller"].take())
}

#[tokio::test]
async fn every_name_of_the_host_is_its_audience() -> Result<()> {
    let (relay, caller) = (TestRelay::start().await?, new_key());
    let mut host = relay.deployed_host(STRICT).await?;
    let (did, web) = (host.0.did_key().to_string(), audience_of(&host.0));
    for audience in
        [format!("{did}#x"), did, format!("{web}:8080"), format!("{web}%3A8080#x"), web, "did:plc:myrepo#x".into()]
    {
        let stamp = stamp_of(&relay, &mut host, &testkit::token(&caller, &audience, BID)).await?;
        assert_eq!(stamp, caller.did_key().as_str(), "{audience}");
    }
    Ok(())
}

#[tokio::test]
async fn a_cached_token_still_serves_only_its_own_host_and_method() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (mut first, second) = (relay.deployed_host(&[]).await?, relay.deployed_host(&[]).await?);
    let token = testkit::token(&new_key(), &audience_of(&first.0), BID);
    stamp_of(&relay, &mut first, &token).await?;
    assert!(
        relay.send(bid_with(&second.0, &token)).fails(401, "AuthenticationRequired").await?.contains("another host")
    );
    assert_eq!(relay.metric(r#"keyrelay_cache_lookups_total{cache="token",result="hit"}"#).await, 1.0);

    let mut accept = bid_with(&first.0, &token);
    *accept.uri_mut() = "//XRPC/com.publicdomainrelay.temp.market.submit%41ccept/".parse()?;
    assert!(relay.send(accept).fails(401, "AuthenticationRequired").await?.contains("lxm"));
    let mut doubled = bid_with(&first.0, &token);
    doubled.headers_mut().append("authorization", "Bearer other".parse()?);
    relay.send(doubled).fails(401, "AuthenticationRequired").await?;
    Ok(())
}

#[tokio::test]
async fn a_changed_key_is_fetched_at_once_and_ends_the_old_keys_tokens() -> Result<()> {
    let (relay, old, new) = (TestRelay::start().await?, new_key(), new_key());
    let mut host = relay.deployed_host(&[]).await?;
    let [old_token, new_token] = [&old, &new].map(|key| bid_token(key, ACCOUNT, &audience_of(&host.0)));
    relay.directory.publish(ACCOUNT, &old, "");
    assert_eq!(stamp_of(&relay, &mut host, &old_token).await?, ACCOUNT);
    relay.directory.publish(ACCOUNT, &new, "");
    assert_eq!(stamp_of(&relay, &mut host, &new_token).await?, ACCOUNT);
    for _ in 0..5 {
        relay.send(bid_with(&host.0, &old_token)).fails(401, "AuthenticationRequired").await?;
    }
    assert_eq!(relay.directory.records().lookups, 2, "bad signatures cause one fetch in 10 s");
    Ok(())
}

#[tokio::test]
async fn a_document_outlives_an_outage_for_a_bounded_time() -> Result<()> {
    let relay =
        TestRelay::with(|it| (it.directory.did_cache_ttl, it.directory.did_stale_ttl) = (ms(50), ms(1500))).await?;
    let (caller, mut host) = (new_key(), relay.deployed_host(STRICT).await?);
    let token = bid_token(&caller, ACCOUNT, &audience_of(&host.0));
    relay.directory.publish(ACCOUNT, &caller, "");
    stamp_of(&relay, &mut host, &token).await?;
    relay.directory.records().is_down = true;
    tokio::time::sleep(ms(100)).await;
    assert_eq!(stamp_of(&relay, &mut host, &token).await?, ACCOUNT);
    assert_eq!(relay.directory.records().lookups, 2);
    tokio::time::sleep(ms(1500)).await;
    relay.send(bid_with(&host.0, &token)).fails(503, "IdentityUnavailable").await?;

    let mut lenient = relay.deployed_host(&[]).await?;
    let token = bid_token(&caller, ACCOUNT, &audience_of(&lenient.0));
    assert_eq!(stamp_of(&relay, &mut lenient, &token).await?, Value::Null);
    Ok(())
}

#[tokio::test]
async fn a_did_web_on_a_private_address_is_fetched_only_when_allowed() -> Result<()> {
    for allowed in [false, true] {
        let (relay, caller) = (TestRelay::with(|it| it.directory.allow_private_addresses = allowed).await?, new_key());
        let mut host = relay.deployed_host(STRICT).await?;
        for name in ["localhost", "127.0.0.1"] {
            let issuer = format!("did:web:{name}%3A{}", relay.directory.server.address.port());
            relay.directory.publish(&issuer, &caller, "");
            let token = bid_token(&caller, &issuer, &audience_of(&host.0));
            if allowed {
                assert_eq!(stamp_of(&relay, &mut host, &token).await?, issuer);
            } else {
                let message = relay.send(bid_with(&host.0, &token)).fails(401, "AuthenticationRequired").await?;
                assert!(message.contains(&issuer) && message.contains("not public"), "{message}");
            }
        }
        assert_eq!(relay.directory.records().lookups, if allowed { 2 } else { 0 });
    }
    Ok(())
}

#[tokio::test]
async fn the_policy_is_that_of_the_link_that_a_waiting_request_ends_on() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, lenient) = relay.deployed_host(&[]).await?;
    drop(lenient);
    relay.until_metric(r#"keyrelay_hosts{transport="json"}"#, 0.0).await?;
    let call = relay.send(bid_with(&key, &testkit::token(&new_key(), ACCOUNT, BID)));
    relay.until_metric("keyrelay_open_requests", 1.0).await?;
    let _strict = DeployedHost::register(relay.address, &key, STRICT).await?;
    assert!(call.fails(401, "AuthenticationRequired").await?.contains("--audience"));
    Ok(())
}

#[tokio::test]
async fn forwarding_headers_are_believed_only_from_a_trusted_proxy() -> Result<()> {
    for (proxies, address, scheme) in [("10.0.0.0/8", "127.0.0.1", "http"), ("127.0.0.0/8", "192.0.2.2", "https")] {
        let relay = TestRelay::with(|it| it.trusted_proxies = vec![proxies.parse().unwrap()]).await?;
        let (key, mut host) = relay.deployed_host(&[]).await?;
        let request = to(&key, "GET", "/")
            .header("x-forwarded-for", "192.0.2.1, 192.0.2.2, 127.0.0.9")
            .header("x-forwarded-proto", "https")
            .header("x_relay_caller", ACCOUNT)
            .header("forwarded", "for=192.0.2.1")
            .header("connection", "x-private, x-forwarded-host, host")
            .header("x-private", "1");
        let _call = relay.send(request.body("".into())?);
        let mut headers = host.next("request").await?["headers"].take();
        assert_eq!(headers.as_object_mut().unwrap().remove("x-relay-request-id").unwrap().as_str().unwrap().len(), 32);
        let name = name_of(&key);
        let expected =
            json!({"host": name, "x-forwarded-host": name, "x-forwarded-for": address, "x-forwarded-proto": scheme});
        assert_eq!(headers, expected);
    }
    Ok(())
}

#[tokio::test]
async fn a_label_under_an_additional_name_is_an_audience_of_its_own_host_only() -> Result<()> {
    let relay = TestRelay::with(|it| it.additional_hosts = vec!["relay.test".into()]).await?;
    let ((key, mut host), caller) = (relay.deployed_host(&[]).await?, new_key());
    let token_for = |host: &keyrelay::identity::SecretKey| {
        testkit::token(&caller, &host.did_key().label().did_web("relay.test"), BID)
    };
    relay.send(bid_with(&key, &token_for(&new_key()))).fails(401, "AuthenticationRequired").await?;
    let _call = relay.send(bid_with(&key, &token_for(&key)));
    assert_eq!(host.next("request").await?["headers"]["x-relay-caller"], caller.did_key().as_str());
    Ok(())
}
