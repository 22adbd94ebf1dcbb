//! What the writing `associate` commands put in a repo, and what they refuse to.

use std::fs;

use keyrelay::trust::collection::{ACCEPT, ASSOCIATION_REQUEST, KEYS};
use keyrelay::trust::rkey;
use serde_json::{Value, json};

use crate::commands::finished;
use crate::sign_in::with_password;
use crate::stand_in::StandIn;
use crate::support::*;

const OTHER: &str = "did:plc:other";
const SSH_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

/// The at-uri that the command prints, and the record there without its `$type` and `createdAt`.
async fn written(pds: &StandIn, args: &str) -> Result<(String, Value)> {
    let printed: Value = serde_json::from_str(&finished(&format!("associate {args} {}", pds.flags()), 0).await?.out())?;
    let uri = printed["uri"].as_str().unwrap().to_owned();
    let mut record = pds.directory().records().repos[&uri].as_object().unwrap().clone();
    humantime::parse_rfc3339(record.remove("createdAt").unwrap().as_str().unwrap())?;
    record.remove("$type");
    Ok((uri, record.into()))
}

async fn refused(pds: &StandIn, args: &str, fault: &str) -> Result<()> {
    let before = pds.directory().records().repos.clone();
    let error = finished(&format!("associate {args} {}", pds.flags()), 1).await?.err();
    assert!(error.contains(fault), "{args}: {error}");
    assert_eq!(pds.directory().records().repos, before);
    Ok(())
}

#[tokio::test]
async fn each_record_is_written_where_readers_look_and_deleted_from_there() -> Result<()> {
    let (pds, key) = (with_password().await?, new_key().did_key().clone());
    fs::write(pds.path("id.pub"), format!("{SSH_KEY} me@my laptop\n"))?;
    let cases = [
        (
            format!("key {key} --role bidder"),
            rkey::signer_binding(&ACCOUNT.parse()?, &key),
            json!({"keyId": key.as_str(), "challenge": ACCOUNT, "service": "bidder_attestation"}),
        ),
        (
            format!("claim {OTHER}"),
            "requester_associate-did-plc-other".into(),
            json!({"keyId": OTHER, "challenge": ACCOUNT, "service": "requester_associate"}),
        ),
        (
            format!("subject {OTHER} --role bidder --expires 2999-01-01T01:00:00+01:00"),
            "bidder_associate-did-plc-other".into(),
            json!({"subject": OTHER, "service": "bidder_associate", "expiresAt": "2999-01-01T00:00:00.000Z"}),
        ),
        (
            format!("operator {OTHER}"),
            "association".into(),
            json!({"keyId": ACCOUNT, "challenge": OTHER, "service": "requester_associate"}),
        ),
        (
            format!("ssh-key {}", pds.path("id.pub").display()),
            "5s74sasaezfgw".into(),
            json!({"keyId": SSH_KEY, "challenge": ACCOUNT, "service": "ssh", "name": "me@my laptop"}),
        ),
    ];
    for (args, rkey, expected) in cases {
        let (uri, record) = written(&pds, &args).await?;
        assert_eq!((uri.rsplit('/').next().unwrap(), record), (rkey.as_str(), expected));
        // A new createdAt would change the CID, and break a proof that pins it.
        let first = pds.directory().records().repos.clone();
        written(&pds, &args).await?;
        assert_eq!(pds.directory().records().repos, first);

        finished(&format!("associate {args} --delete {}", pds.flags()), 0).await?;
        assert!(pds.directory().records().repos.is_empty());
        refused(&pds, &format!("{args} --delete"), "there is no record").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_record_that_no_reader_would_accept_is_not_written() -> Result<()> {
    let pds = with_password().await?;
    written(&pds, &format!("operator {OTHER}")).await?;
    fs::write(pds.path("id"), "-----BEGIN OPENSSH PRIVATE KEY-----\n")?;
    fs::write(pds.path("empty"), "\n")?;
    let (own, theirs) = (format!("at://{ACCOUNT}/{ACCEPT}/1"), format!("at://{OTHER}/{ACCEPT}/1"));
    for (args, fault) in [
        (format!("claim {ACCOUNT}"), "name the other party"),
        (format!("subject {}", new_key().did_key()), "a did:key has no repo"),
        ("subject did:web:localhost%3A1".into(), "not allowed as a record's key"),
        (format!("subject {OTHER} --expires 2001-01-01T00:00:00Z"), "already passed"),
        (format!("subject {OTHER} --expires 9999-12-31T23:00:00-05:00"), "past the year 9999"),
        (format!("subject {OTHER} --contract {own}"), "needs an expiry"),
        (format!("subject {OTHER} --contract {own} --expires 1h"), "there is no record"),
        (format!("subject {OTHER} --contract {theirs} --expires 1h"), "not a market.accept in"),
        (format!("operator {OTHER} --proof at://{ACCOUNT}/{KEYS}/association"), "not a record in"),
        ("operator did:plc:third --delete".into(), "does not name did:plc:third"),
        (format!("request --contract {theirs} --nonce-file {}", pds.path("empty").display()), "1 to 128 bytes"),
        (format!("ssh-key {}", pds.path("id").display()), "not one OpenSSH public key"),
    ] {
        refused(&pds, &args, fault).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_grant_needs_a_request_that_agrees_in_every_field() -> Result<()> {
    let pds = with_password().await?;
    let (directory, nonce) = (pds.directory(), pds.path("nonce"));
    directory.publish(OTHER, &new_key(), &directory.server.url());
    fs::write(&nonce, "given\n")?;
    let accept = directory.put(ACCOUNT, ACCEPT, "1", json!({}));
    let contract = accept["uri"].as_str().unwrap();
    let grant = format!("grant {OTHER} --contract {contract} --expires 1h --nonce-file {}", nonce.display());
    refused(&pds, &grant, "there is no record").await?;

    let place = rkey::contract_scoped("requester_associate", &ACCOUNT.parse()?, &contract.parse()?);
    let request =
        json!({"authority": ACCOUNT, "service": "requester_associate", "contract": contract, "nonce": "given"});
    for (field, fault) in [
        ("authority", "the authority of"),
        ("service", "the service of"),
        ("contract", "the contract of"),
        ("nonce", "another nonce"),
    ] {
        let mut wrong = request.clone();
        wrong[field] = "giveN".into();
        directory.put(OTHER, ASSOCIATION_REQUEST, &place, wrong);
        refused(&pds, &grant, fault).await?;
    }
    directory.put(OTHER, ASSOCIATION_REQUEST, &place, request);
    assert_eq!(written(&pds, &grant).await?.1["contract"]["cid"], accept["cid"]);

    let (claim, _) = written(&pds, &format!("claim {OTHER}")).await?;
    let revoked =
        finished(&format!("associate grant {OTHER} --contract {contract} --delete {}", pds.flags()), 0).await?;
    assert!(revoked.err().contains(&format!("still named by {claim}")), "{}", revoked.err());
    Ok(())
}
