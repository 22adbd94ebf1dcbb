//! Who gets a name.

use serde_json::json;
use testkit::deployed::{DeployedHost, ask_nonce, link_query, registration};

use crate::support::*;

async fn refusal(relay: &TestRelay, query: &str) -> String {
    DeployedHost::open(relay.address, query).await.err().expect("it was admitted").to_string()
}

#[tokio::test]
async fn a_refused_registration_does_not_spend_its_nonce_and_an_admitted_one_does() -> Result<()> {
    let (relay, key) = (TestRelay::start().await?, new_key());
    let good = registration(relay.address, &key).await?;
    let mut forged = good.clone();
    forged["signatures"] = registration(relay.address, &new_key()).await?["signatures"].take();
    assert!(refusal(&relay, &link_query(&key, &forged, &[])).await.contains("1008 registration rejected: no low-S"));
    DeployedHost::open(relay.address, &link_query(&key, &good, &[])).await?;
    assert!(refusal(&relay, &link_query(&key, &good, &[])).await.contains("unknown or expired nonce"));
    assert_eq!(relay.metric(r#"keyrelay_registrations_total{outcome="AuthenticationRequired"}"#).await, 2.0);
    assert_eq!(relay.metric(r#"keyrelay_registrations_total{outcome="admitted"}"#).await, 1.0);
    Ok(())
}

#[tokio::test]
async fn what_is_read_before_the_key_is_proven_is_bounded() -> Result<()> {
    let (relay, key) = (TestRelay::start().await?, new_key());
    let padded = json!({"key": key.did_key().as_str(), "pad": "x".repeat(16 << 10)});
    assert_failure(&ask_nonce(relay.address, &key, padded.to_string()).await?, 413, "PayloadTooLarge");

    let mut registration = registration(relay.address, &key).await?;
    assert!(refusal(&relay, &link_query(&key, &registration, &[("pad", &"x".repeat(16 << 10))])).await.contains("413"));
    assert!(refusal(&relay, &link_query(&key, &registration, &[("audience", "nonsense")])).await.contains("400"));
    registration["signatures"] = vec![registration["signatures"][0].clone(); 9].into();
    assert!(refusal(&relay, &link_query(&key, &registration, &[])).await.contains("more than 8 signatures"));
    Ok(())
}

#[tokio::test]
async fn only_a_did_key_gets_a_nonce() -> Result<()> {
    let (relay, key) = (TestRelay::start().await?, new_key());
    for body in [json!({"key": ACCOUNT}), json!({"key": "did:key:zQ3s"}), json!([])] {
        assert_failure(&ask_nonce(relay.address, &key, body.to_string()).await?, 400, "InvalidRequest");
    }
    Ok(())
}

#[tokio::test]
async fn an_address_over_its_rate_is_told_to_wait() -> Result<()> {
    let relay =
        TestRelay::with(|it| (it.limits.registration_rate, it.limits.registration_burst) = (1, 2.try_into().ok()))
            .await?;
    let key = new_key();
    let ask = || ask_nonce(relay.address, &key, json!({"key": key.did_key().as_str()}).to_string());
    let (first, second, third) = tokio::try_join!(ask(), ask(), ask())?;
    let refused: Vec<_> = [first, second, third].into_iter().filter(|reply| reply.status() != 200).collect();
    assert_eq!(refused.len(), 1);
    assert_failure(&refused[0], 429, "RateLimited");
    Ok(())
}

#[tokio::test]
async fn a_sixth_link_displaces_the_oldest_and_the_rest_stand_by() -> Result<()> {
    let (relay, key) = (TestRelay::start().await?, new_key());
    let mut links = Vec::new();
    for _ in 0..6 {
        links.push(DeployedHost::register(relay.address, &key, &[]).await?);
    }
    assert!(links.remove(0).next("request").await.unwrap_err().to_string().contains("1008 displaced"));
    while !links.is_empty() {
        relay.until_metric(r#"keyrelay_hosts{transport="json"}"#, links.len() as f64).await?;
        let call = relay.send(get(&key, "/"));
        links.pop().unwrap().answer(json!({})).await?;
        assert_eq!(call.reply().await?.status(), 200);
    }
    Ok(())
}
