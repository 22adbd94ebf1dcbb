//! The commands against Bluesky's own PDS.

use std::fs;

use keyrelay::identity::StrongRef;
use keyrelay::trust::collection::{ACCEPT, KEYS, RECEIPT};
use keyrelay::trust::rkey;
use serde_json::{Value, json};
use testkit::process::Process;

use crate::commands::{finished, keyrelay};
use crate::pds::{Pds, User, consent, text};
use crate::sign_in::{expire, stored};
use crate::support::*;

/// Runs `keyrelay associate`, and returns the reference that it prints; null for a deletion.
async fn associate(user: &User, args: &str) -> Result<Value> {
    Ok(serde_json::from_str(&finished(&format!("associate {args} {}", user.flags), 0).await?.out()).unwrap_or_default())
}

async fn serve(pds: &Pds, flags: &str) -> Result<(Process, String)> {
    let serve = keyrelay(&format!("serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 {}{flags}", pds.flags()))?;
    let url = serve.said("keyrelay listen --relay").await?;
    Ok((serve, url))
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn an_operator_admits_a_host_and_then_revokes_it() -> Result<()> {
    let pds = Pds::start().await?;
    let (operator, subject) = (pds.signed_in("olga").await?, pds.signed_in("sam").await?);
    let (_serve, relay) = serve(&pds, &format!(" --operator {} --trust-refresh 500ms", operator.did)).await?;
    let key = format!("--key {}", pds.path("host.jwk").display());
    let host = finished(&format!("key new {key}"), 0).await?.out();
    let listen = format!("listen --relay {relay} --repo {} {key} {}", subject.did, pds.flags());

    associate(&subject, &format!("key {key}")).await?;
    associate(&subject, &format!("operator {}", operator.did)).await?;
    keyrelay(&listen)?.said("has no claim or association").await?;

    associate(&operator, &format!("subject {}", subject.did)).await?;
    tokio::time::sleep(ms(500)).await;
    let admitted = keyrelay(&listen)?;
    admitted.line(0).await?;
    finished(&format!("call {} submitBid --relay {relay}", host.trim()), 0).await?;
    assert!(admitted.line(1).await?.contains(BID));

    associate(&operator, &format!("subject {} --delete", subject.did)).await?;
    admitted.said("revoked").await?;
    finished(&format!("associate check {} {}", subject.did, pds.flags()), 1).await?;
    Ok(())
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn a_guest_asks_and_is_granted_a_contracts_worth_of_standing() -> Result<()> {
    let pds = Pds::start().await?;
    let (owner, guest) = (pds.signed_in("olga").await?, pds.signed_in("gus").await?);
    let bidder = pds.create_account("bea").await?;
    let bid = pds.put(&bidder, "com.example.bid", "1", json!({})).await?;
    let accept = pds.put(&owner, ACCEPT, "1", json!({"bid": bid})).await?;
    pds.put(&bidder, RECEIPT, &rkey::receipt(&StrongRef::of(&accept).unwrap()), json!({"accept": accept})).await?;
    let nonce = pds.path("nonce");
    let contract = format!("--contract {} --nonce-file {}", text(&accept["uri"]), nonce.display());
    let grant = format!("grant {} {contract} --expires 1h", guest.did);

    fs::write(&nonce, "given\n")?;
    let request = associate(&guest, &format!("request {contract}")).await?;
    let proof = associate(&owner, &grant).await?;
    associate(&guest, &format!("operator {} --proof {}", owner.did, text(&proof["uri"]))).await?;
    let check = format!("associate check {} --require-contract {}", guest.did, pds.flags());
    assert!(finished(&check, 0).await?.out().contains(&format!("operator: {} until", owner.did)));

    associate(&owner, &format!("{grant} --delete")).await?;
    assert!(finished(&check, 1).await?.out().contains("deleted"));
    associate(&guest, &format!("request {contract} --delete")).await?;
    assert_eq!(pds.record(&request).await?, Value::Null);

    // The password session's refresh, as the real server does it.
    assert!(stored(&guest.account_file)?["tokens"]["expiresAt"].is_u64());
    let before = expire(&guest.account_file)?;
    associate(&guest, &format!("operator {} --delete", owner.did)).await?;
    assert_ne!(stored(&guest.account_file)?["tokens"]["refresh"], before["tokens"]["refresh"]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs the PDS and Chromium"]
async fn a_browser_sign_in_writes_refreshes_and_can_be_taken_over() -> Result<()> {
    let pds = Pds::start().await?;
    let user = pds.create_account("alice").await?;
    let login = format!("login {} --pds {} {}", user.handle, pds.url, user.flags);

    let mut denied = keyrelay(&login)?;
    consent(&denied.said("on this machine:").await?, "Deny access").await?;
    assert_eq!(denied.exit_code().await?, 1);
    assert!(denied.err().contains("the sign-in was refused") && !user.account_file.exists(), "{}", denied.err());

    let mut login = keyrelay(&login)?;
    assert!(consent(&login.said("on this machine:").await?, "Authorize").await?.contains("return to the terminal"));
    assert_eq!((login.exit_code().await?, login.out().trim()), (0, user.did.as_str()), "{}", login.err());
    assert!(login.err().contains(&format!("granted repo:{KEYS}")), "{}", login.err());

    let key = new_key();
    let binding = associate(&user, &format!("key {}", key.did_key())).await?;
    assert_eq!(pds.record(&binding).await?["keyId"], key.did_key().as_str());
    let account = keyrelay::account::Account::open(&user.account_file, &Default::default())?;
    let outside = account.put_record("com.example.other", "1", &json!({})).await.unwrap_err().to_string();
    assert!(outside.contains("403") && outside.contains("repo:com.example.other"), "{outside}");

    let before = expire(&user.account_file)?;
    associate(&user, &format!("key {} --delete", key.did_key())).await?;
    assert_eq!(pds.record(&binding).await?, Value::Null);
    let after = stored(&user.account_file)?;
    assert_ne!(after["tokens"]["refresh"], before["tokens"]["refresh"]);

    let (client, source) = (&after["method"]["oauth"], pds.path("source.json"));
    let transfer =
        json!({"userDid": user.did, "refreshJwt": after["tokens"]["refresh"], "dpopPrivateJwk": client["dpopKey"]});
    fs::write(&source, transfer.to_string())?;
    fs::remove_file(&user.account_file)?;
    let take_over =
        format!("login --from {} --client-id {} {}", source.display(), text(&client["clientId"]), user.flags);
    finished(&take_over, 0).await?;
    associate(&user, &format!("key {}", key.did_key())).await?;
    assert!(finished(&take_over, 1).await?.err().contains("the login has ended"));
    Ok(())
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn a_bid_sent_through_the_pds_arrives_stamped_with_the_account() -> Result<()> {
    let pds = Pds::start().await?;
    let (bidder, (_serve, relay)) = (pds.create_account("bea").await?, serve(&pds, "").await?);
    let listen = keyrelay(&format!("listen --relay {relay} --audience {ACCOUNT} {}", pds.flags()))?;
    let (url, other) = (listen.line(0).await?, "did:plc:bbbbbbbbbbbbbbbbbbbbbbbb");
    let (token, bid) = (format!("Bearer {}", bidder.token), json!({"cid": "bafy"}));

    for (audience, status) in [(other, 401), (ACCOUNT, 200)] {
        pds.publish_service(audience, &url);
        let proxy = format!("{audience}#pdr_temp_market");
        let reply = pds.post(BID, &[("authorization", &token), ("atproto-proxy", &proxy)], &bid).await?;
        assert_eq!(reply.status(), status, "{reply:?}");
    }
    let line: Value = serde_json::from_str(&listen.line(1).await?)?;
    assert_eq!(line, json!({"caller": bidder.did, "nsid": BID, "body": bid}));
    Ok(())
}
