//! The AT Protocol's public interoperability files.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use keyrelay::atproto::DidDocument;
use keyrelay::identity::{AtUri, Curve, Did, DidKey, HighS, Nsid, SecretKey, StrongRef, attestation, record_cid};
use keyrelay::trust::rkey;
use serde_json::{Value, json};

pub fn read(name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/vectors").join(name);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

pub fn cases(name: &str) -> Vec<Value> {
    let cases: Vec<Value> = serde_json::from_str(&read(name)).unwrap();
    assert!(!cases.is_empty());
    cases
}

pub fn check_syntax<T: std::str::FromStr>(kind: &str) {
    for (verdict, is_valid) in [("valid", true), ("invalid", false)] {
        let text = read(&format!("atproto-interop/syntax/{kind}_syntax_{verdict}.txt"));
        let lines: Vec<_> = text.lines().filter(|line| !line.is_empty() && !line.starts_with("# ")).collect();
        assert!(lines.len() > 10);
        for line in lines {
            assert_eq!(line.parse::<T>().is_ok(), is_valid, "{line:?}");
        }
    }
}

#[test]
#[ignore = "needs ../shared/vectors"]
fn did_and_nsid_syntax() {
    check_syntax::<Did>("did");
    check_syntax::<Nsid>("nsid");
}

#[test]
#[ignore = "needs ../shared/vectors"]
fn signatures() {
    for case in cases("atproto-interop/crypto/signature-fixtures.json") {
        let bytes = |name: &str| BASE64_STANDARD_NO_PAD.decode(case[name].as_str().unwrap()).unwrap();
        let key: DidKey = case["publicKeyDid"].as_str().unwrap().parse().unwrap();
        let verifies = |high_s| key.verifies(&bytes("messageBase64"), &bytes("signatureBase64"), high_s);
        assert_eq!(key.curve().jwt_algorithm(), case["algorithm"]);
        assert_eq!(verifies(HighS::Refuse), case["validSignature"], "{case}");
        assert_eq!(verifies(HighS::Accept), case["tags"] != json!(["der-encoded"]), "{case}");

        let method =
            json!({"id": "#atproto", "type": case["didDocSuite"], "publicKeyMultibase": case["publicKeyMultibase"]});
        let document = json!({"id": "did:plc:a", "verificationMethod": [method]}).to_string();
        assert_eq!(
            DidDocument::parse(&"did:plc:a".parse().unwrap(), document.as_bytes()).unwrap().signing_key(),
            Some(&key)
        );
    }
}

#[test]
#[ignore = "needs ../shared/vectors"]
fn did_keys_of_private_keys() {
    for case in cases("atproto-interop/crypto/w3c_didkey_K256.json") {
        let key: SecretKey = case["privateKeyBytesHex"].as_str().unwrap().parse().unwrap();
        assert_eq!(key.did_key().as_str(), case["publicDidKey"]);
    }
    for case in cases("atproto-interop/crypto/w3c_didkey_P256.json") {
        let bytes = multibase::Base::Base58Btc.decode(case["privateKeyBytesBase58"].as_str().unwrap()).unwrap();
        let key = SecretKey::from_bytes(Curve::P256, &bytes.try_into().unwrap()).unwrap();
        assert_eq!(key.did_key().as_str(), case["publicDidKey"]);
    }
}

#[test]
#[ignore = "needs ../shared/vectors"]
fn data_model() {
    let file = |name| cases(&format!("atproto-interop/data-model/data-model-{name}.json"));
    for case in file("fixtures") {
        assert_eq!(record_cid(&case["json"]).unwrap().to_string(), case["cid"]);
    }
    for (name, is_valid) in [("valid", true), ("invalid", false)] {
        file(name).iter().for_each(|case| assert_eq!(record_cid(&case["json"]).is_ok(), is_valid, "{case}"));
    }
    check_syntax::<RecordKey>("recordkey");
}

struct RecordKey;

impl std::str::FromStr for RecordKey {
    type Err = keyrelay::identity::SyntaxError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        format!("at://did:plc:a/a.b.c/{text}").parse::<AtUri>().map(|_| Self)
    }
}

fn list(file: &str, name: &str) -> Vec<Value> {
    let list: Vec<Value> =
        serde_json::from_value(serde_json::from_str::<Value>(&read(file)).unwrap()[name].take()).unwrap();
    assert!(!list.is_empty());
    list
}

fn parsed<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &Value) -> T {
    text.as_str().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs ../shared/vectors"]
fn record_keys() {
    for case in list("rkeys.json", "cases") {
        let input = &case["input"];
        let text = |name: &str| input[name].as_str().unwrap();
        let reference =
            |name| StrongRef { uri: parsed(&input[format!("{name}Uri")]), cid: parsed(&input[format!("{name}Cid")]) };
        let computed = match case["formula"].as_str().unwrap() {
            "signerBinding" => rkey::signer_binding(&parsed(&input["did"]), &parsed(&input["keyId"])),
            "claim" => rkey::claim(text("service"), &parsed(&input["subject"])),
            "contractScoped" => {
                rkey::contract_scoped(text("service"), &parsed(&input["did"]), &parsed(&input["acceptUri"]))
            }
            "receipt" => rkey::receipt(&reference("accept")),
            "release" => rkey::release(text("receiptUri")),
            "termination" => rkey::termination(text("receiptUri")),
            "terminationEvent" => rkey::termination_event(text("receiptUri")),
            "bid" => rkey::bid(&parsed(&input["bidder"]), &reference("rfp")),
            other => panic!("{other}"),
        };
        assert_eq!(computed, case["rkey"], "{case}");
    }
}

#[test]
#[ignore = "needs ../shared/vectors"]
fn attestations() {
    let keys = list("attestation.json", "keys");
    for case in list("attestation.json", "cases") {
        let (name, record, expected, repo) = (&case["name"], &case["record"], &case["expect"], parsed(&case["repo"]));
        let verdict = if case["kind"] == "proof" {
            assert_eq!(
                attestation::proof_cid(&case["proof"], record, &repo).unwrap().to_string(),
                expected["cids"][0],
                "{name}"
            );
            assert_eq!(
                attestation::verify(&case["proof"], &parsed(&case["proofRepo"])).is_ok(),
                expected["proofSignatureValid"]
            );
            attestation::verify_proof(&case["proof"], record, &repo)
        } else {
            for (index, entry) in attestation::entries(record).unwrap().iter().enumerate() {
                assert_eq!(
                    attestation::verify_entry(record, &repo, entry).is_ok(),
                    expected["entries"][index],
                    "{name}"
                );
                if let Some(cid) = expected["cids"][index].as_str() {
                    assert_eq!(attestation::attestation_cid(record, &repo, entry).unwrap().to_string(), cid, "{name}");
                }
            }
            attestation::verify(record, &repo).map(drop)
        };
        assert_eq!(verdict.map_or_else(<&str>::from, |()| "ok"), expected["reason"], "{name}");

        // Signing again gives the same bytes, where the entry has nothing but what we write.
        let entry = &record["signatures"][0];
        let is_plain = |entry: &serde_json::Map<_, _>| entry.len() - usize::from(entry.contains_key("issuer")) == 4;
        if let Some(key) = keys.iter().find(|key| key["id"] == case["signer"])
            && entry.as_object().is_some_and(is_plain)
            && entry["signature"]["$bytes"].as_str().is_some_and(|text| !text.ends_with('='))
            && entry["$type"] == "network.attested.signature"
        {
            let mut signed = record.clone();
            attestation::sign(
                &mut signed,
                &repo,
                &parsed(&key["privateKeyMultibase"]),
                entry.get("issuer").map(parsed).as_ref(),
            )
            .unwrap();
            assert_eq!(attestation::entries(&signed).unwrap().last(), Some(entry), "{name}");
        }
    }
    for case in list("attestation.json", "divergent") {
        assert_eq!(
            attestation::verify(&case["record"], &parsed(&case["repo"])).is_ok(),
            case["go"],
            "{}",
            case["name"]
        );
    }
}

#[tokio::test]
#[ignore = "needs ../shared/vectors"]
async fn key_binding() -> anyhow::Result<()> {
    for case in list("attestation.json", "keyBinding") {
        let directory = testkit::directory::Directory::start().await?;
        for (did, keys) in case["didKeys"].as_object().unwrap() {
            let methods = keys
                .as_array()
                .unwrap()
                .iter()
                .map(|key| json!({"id": "#k", "publicKeyMultibase": parsed::<DidKey>(key).multikey()}));
            let pds = json!({"id": "#atproto_pds", "serviceEndpoint": directory.server.url()});
            let document = json!({"id": did, "verificationMethod": methods.collect::<Value>(), "service": [pds]});
            directory.records().documents.insert(format!("/{did}"), document);
        }
        directory.records().repos = serde_json::from_value(case["records"].clone())?;
        let verdict = crate::operators::trust(&directory, |_| {}).signer(&case["record"], &parsed(&case["repo"])).await;
        assert_eq!(verdict.is_ok(), case["repoBound"], "{}: {verdict:?}", case["name"]);
    }
    Ok(())
}
