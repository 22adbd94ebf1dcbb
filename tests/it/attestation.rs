//! Attested records: the stricter gate, the verify endpoint and the commands.

use keyrelay::gate::Callback;
use keyrelay::identity::attestation::{proof_cid, sign};
use keyrelay::identity::{Grant, SecretKey, record_cid};
use serde_json::{Value, json};

use crate::commands::finished;
use crate::support::*;

const COLLECTION: &str = "com.example.note";

fn signed_by(key: &SecretKey) -> Value {
    let mut record = json!({"$type": COLLECTION, "text": "hello"});
    sign(&mut record, &ACCOUNT.parse().unwrap(), key, None).unwrap();
    record
}

async fn relay_with_account() -> Result<(TestRelay, SecretKey)> {
    let (relay, key) = (TestRelay::with(|it| it.directory.allow_private_addresses = true).await?, new_key());
    relay.directory.publish(ACCOUNT, &key, &relay.directory.server.url());
    Ok((relay, key))
}

#[tokio::test]
async fn an_attested_only_host_hears_only_from_a_records_author() -> Result<()> {
    let (relay, author) = relay_with_account().await?;
    let (key, mut host) = relay.deployed_host(&[("require_attestation", "true")]).await?;
    let send = |callback: Callback, body: &Value| {
        let token =
            Grant { issuer: ACCOUNT, audience: &audience_of(&key), method: callback.nsid(), lifetime: ms(60_000) }
                .sign(&author);
        let mut request = bid_with(&key, &token).map(|_| body.to_string().into());
        *request.uri_mut() = testkit::path_of(callback).parse().unwrap();
        relay.send(request)
    };
    let uri = format!("at://{ACCOUNT}/{COLLECTION}/1");
    let carrying =
        |record: Value| json!({"uri": uri, "cid": record_cid(&record).unwrap().to_string(), "record": record});
    let good = carrying(signed_by(&author));
    let with = |name: &str, value: Value| {
        let mut body = good.clone();
        body[name] = value;
        body
    };
    let mut changed = signed_by(&author);
    changed["text"] = "changed".into();
    for (body, reason) in [
        (with("uri", "at://did:plc:other/a.b.c/1".into()), "issuer is not the repo"),
        (with("URI", "at://did:plc:other/a.b.c/1".into()), "wrong case"),
        (with("cid", "bafy".into()), "does not match cid"),
        (with("record", json!({"n": 0.5})), "not an integer"),
        (json!({"uri": uri}), "no record"),
        (carrying(changed), "changed after it was signed"),
        (carrying(signed_by(&new_key())), "does not bind"),
        (json!([]), "not a JSON object"),
    ] {
        let message = send(Callback::SubmitBid, &body).fails(403, "Forbidden").await?;
        assert!(message.contains(reason), "{message}");
    }
    for (callback, body) in [(Callback::SubmitEvent, good), (Callback::SubmitAccept, json!({"acceptUri": uri}))] {
        let _call = send(callback, &body);
        assert_eq!(host.next("request").await?["body"], body);
    }
    Ok(())
}

#[tokio::test]
async fn the_relay_says_which_attestations_of_a_record_hold() -> Result<()> {
    let (relay, author) = relay_with_account().await?;
    let (mut record, mut proof) = (signed_by(&author), json!({"$type": "network.attested.proof"}));
    proof["cid"] = proof_cid(&proof, &record, &ACCOUNT.parse()?)?.to_string().into();
    let holding = [record["signatures"][0].clone(), relay.directory.put(ACCOUNT, "network.attested.proof", "1", proof)];
    record["signatures"] = json!([holding[0], "junk", {"key": "did:key:z", "signature": ""}, holding[1]]);
    let stored = relay.directory.put(ACCOUNT, COLLECTION, "1", record);
    let ask = |query: &str| {
        relay.send(http::Request::get(format!("/xrpc/network.attested.verify?{query}")).body("".into()).unwrap())
    };
    let query = format!("uri={}", stored["uri"].as_str().unwrap());

    let expected = json!({"uri": stored["uri"], "cid": stored["cid"], "valid": true, "signatures": holding});
    assert_eq!(json_of(&ask(&query).reply().await?), expected);
    for (query, error) in [
        ("", "InvalidRequest"),
        (&format!("{query}0"), "RecordNotFound"),
        (&format!("{query}&cid=b"), "RecordNotFound"),
    ] {
        let reply = ask(query).reply().await?;
        assert_eq!((reply.status().as_u16(), &json_of(&reply)["error"]), (400, &json!(error)));
    }
    relay.directory.publish("did:plc:away", &author, "http://127.0.0.1:1");
    let away = json!({"uri": "at://did:plc:away/network.attested.proof/1", "cid": holding[1]["cid"]});
    relay.directory.put(ACCOUNT, COLLECTION, "12", json!({"signatures": [away]}));
    ask(&format!("{query}2")).fails(503, "IdentityUnavailable").await?;

    until("the rate limit", async || {
        let replies = futures_util::future::try_join_all((0..60).map(|_| ask("").reply())).await.unwrap();
        replies.iter().any(|reply| reply.status() == 429)
    })
    .await
}

#[tokio::test]
async fn the_commands_sign_and_give_three_verdicts() -> Result<()> {
    let ((relay, author), folder) = (relay_with_account().await?, tempfile::tempdir()?);
    let write = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).map(|()| folder.path().join(name).display().to_string())
    };
    let (record, key) =
        (write("record", "\u{feff}{\"$type\": \"a.b.c\", \"n\": 1.0}\r\n")?, write("key", &author.to_jwk())?);
    let bound =
        write("bound", &finished(&format!("attest sign --repo {ACCOUNT} {record} --key {key}"), 0).await?.out())?;
    let unbound = write("unbound", &finished(&format!("attest sign --repo {ACCOUNT} {record}"), 0).await?.out())?;
    let as_receipt = format!("--subject {bound} --subject-repo {ACCOUNT}");
    let receipt = write(
        "receipt",
        &finished(&format!("attest sign --repo {ACCOUNT} {record} {as_receipt} --key {key}"), 0).await?.out(),
    )?;

    let verify = async |args: &str, code| {
        let flags = format!("--repo {ACCOUNT} --plc-url {} --allow-private-addresses", relay.directory.server.url());
        let output: Value =
            serde_json::from_str(&finished(&format!("attest verify {flags} {args}"), code).await?.out())?;
        assert_eq!(output["valid"], code == 0);
        anyhow::Ok(output["reason"].as_str().unwrap_or_default().to_owned())
    };
    verify(&bound, 0).await?;
    verify(&format!("{receipt} {as_receipt}"), 0).await?;
    assert_eq!(verify(&format!("{receipt} --subject {bound} --subject-repo did:plc:other"), 1).await?, "cid-mismatch");
    assert_eq!(verify(&unbound, 1).await?, "unbound-key");
    assert_eq!(verify(&record, 1).await?, "no-inline-entry");
    relay.directory.records().is_down = true;
    verify(&format!("{unbound} --signature-only"), 0).await?;
    verify(&bound, 2).await.map(drop)
}
