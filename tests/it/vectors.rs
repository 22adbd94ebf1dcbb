//! The AT Protocol's public interoperability files.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use keyrelay::atproto::DidDocument;
use keyrelay::identity::{Curve, Did, DidKey, HighS, Nsid, SecretKey};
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
