//! Harnesses for tokens, identifiers, attestations and key files.

#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

use std::sync::LazyLock;

use base64::Engine;
use serde_json::{Value, json};

use super::*;
use crate::fuzzing::{KEYS, Target};

const NOW: f64 = 1_000_000.0;
const METHOD: &str = "com.example.call";
const REPO: &str = "did:plc:aaaaaaaaaaaaaaaaaaaaaaaa";

/// A compact token; or a header and claims, a line each, which the harness signs.
pub const TOKENS: Target = Target {
    examples: || {
        let parts = token_parts().map(|(header, claims)| format!("{header}\n{claims}"));
        SIGNED_TOKENS.iter().cloned().chain(parts).collect()
    },
    check: |input| match input.iter().position(|&byte| byte == b'\n') {
        Some(at) => check_claims(&input[..at], &input[at + 1..]),
        None => str::from_utf8(input).is_ok_and(check_compact),
    },
};

static SIGNED_TOKENS: LazyLock<Vec<String>> =
    LazyLock::new(|| KEYS.iter().zip(token_parts()).map(|(key, parts)| key.sign_jwt(&parts.0, &parts.1)).collect());

fn token_parts() -> [(Value, Value); 2] {
    let (did, exp) = (KEYS[0].did_key().as_str(), NOW + 60.0);
    [
        (json!({"typ": "JWT", "alg": "ES256K"}), json!({"iss": did, "aud": "did:web:a", "lxm": METHOD, "exp": exp})),
        (
            json!({"alg": "ES256"}),
            json!({"iss": format!("{REPO}#a"), "aud": [did], "lxm": METHOD, "exp": exp, "iat": NOW, "nbf": 1}),
        ),
    ]
}

fn check_compact(text: &str) -> bool {
    let Ok(token) = Token::parse(text, METHOD, NOW) else { return false };
    let signed_part = |text: &str| text.rsplit_once('.').unwrap().0.to_owned();
    let signer = KEYS.iter().zip(&*SIGNED_TOKENS).find(|(key, _)| token.is_signed_by(key.did_key()));
    signer.inspect(|(_, signed)| assert_eq!(signed_part(text), signed_part(signed), "it was never signed")).is_some()
}

fn check_claims(header: &[u8], claims: &[u8]) -> bool {
    let signed = format!("{}.{}", BASE64_URL.encode(header), BASE64_URL.encode(claims));
    let with = |signature: [u8; 64]| format!("{signed}.{}", BASE64_URL.encode(signature));
    let unsigned = with([0; 64]);
    let Ok(token) = Token::parse(&unsigned, METHOD, NOW) else { return false };
    assert!(KEYS.iter().all(|key| !token.is_signed_by(key.did_key())));
    // A member that is skipped may hold what no `Value` can.
    let [Ok(header), Ok(claims)] = [header, claims].map(serde_json::from_slice::<Value>) else { return true };
    assert_eq!(claims["lxm"], METHOD);
    assert!(claims["exp"].as_f64().unwrap() >= NOW - 5.0);
    assert!(["iat", "nbf"].iter().all(|name| claims[name].as_f64().is_none_or(|start| start <= NOW + 30.0)));
    assert_eq!(claims["iss"].as_str().unwrap().split('#').next(), Some(token.issuer.as_str()));
    assert!(claims["aud"] == json!(token.audiences) || json!([claims["aud"]]) == json!(token.audiences));
    let kind = header["typ"].as_str().unwrap_or_default().to_ascii_lowercase();
    assert!(!matches!(kind.trim_start_matches("application/"), "at+jwt" | "refresh+jwt" | "dpop+jwt"));
    let key = KEYS.iter().find(|key| header["alg"] == key.did_key().curve().jwt_algorithm()).unwrap();
    let text = with(key.sign(signed.as_bytes()));
    let good = Token::parse(&text, METHOD, NOW).unwrap();
    assert!(good.is_signed_by(key.did_key()) && good.fingerprint() == token.fingerprint());
    true
}

/// A did:key, or any other DID, an NSID or an at-uri. Its bytes are also tried as a point.
pub const DID_KEY: Target = Target {
    examples: || {
        let others = [REPO, "did:web:example.com%3A8080", METHOD, &format!("at://{REPO}/{METHOD}/3k:a")];
        KEYS.iter().map(|key| key.did_key().as_str()).chain(others).map(String::from).collect()
    },
    check: |input| {
        for curve in [Curve::Secp256k1, Curve::P256] {
            DidKey::from_point(curve, input).iter().for_each(check_key);
        }
        let Ok(text) = str::from_utf8(input) else { return false };
        let read = [
            text.parse().ok().inspect(check_key).map(|key| key.to_string()),
            text.parse::<Did>().ok().map(|did| format!("did:{}:{}", did.method_and_id().0, did.method_and_id().1)),
            text.parse::<Nsid>().ok().map(|nsid| nsid.to_string()),
            text.parse::<AtUri>().ok().map(|uri| uri.to_string()),
        ];
        for written in read.iter().flatten() {
            assert_eq!(written, text);
            // Identifiers go into headers, URLs and frames unescaped.
            assert!(text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"\\?#&@".contains(&byte)));
        }
        read.iter().any(Option::is_some)
    },
};

fn check_key(key: &DidKey) {
    let bytes = multibase::decode(key.multikey()).unwrap().1;
    // By other libraries than those that verify.
    let point = match key.curve() {
        Curve::Secp256k1 => k256::ecdsa::VerifyingKey::from_sec1_bytes(&bytes[2..]).unwrap().to_sec1_point(false),
        Curve::P256 => p256::ecdsa::VerifyingKey::from_sec1_bytes(&bytes[2..]).unwrap().to_sec1_point(false),
    };
    assert_eq!(&DidKey::from_point(key.curve(), point.as_bytes()).unwrap(), key, "one key has two names");
    assert_eq!(Label::parse(key.label().as_str()), Some(key.label()));
    assert!(!key.verifies(b"", &[0; 64], HighS::Accept));
}

/// A record.
pub const ATTESTATIONS: Target = Target {
    examples: || SIGNED_RECORDS.iter().map(Value::to_string).collect(),
    check: |input| serde_json::from_slice(input).is_ok_and(check_record),
};

static SIGNED_RECORDS: LazyLock<[Value; 2]> = LazyLock::new(|| {
    let link = json!({"$link": record_cid(&json!({})).unwrap().to_string()});
    let blob = json!({"$type": "blob", "ref": link, "mimeType": "text/plain", "size": 1});
    let (mut record, repo) = (
        json!({"$type": METHOD, "n": [-1, null, true, "é"], "b": {"$bytes": "AQI"}, "f": blob}),
        REPO.parse().unwrap(),
    );
    [(&KEYS[0], None), (&KEYS[1], Some(&repo))].map(|(key, issuer)| {
        attestation::sign(&mut record, &repo, key, issuer).unwrap();
        record.clone()
    })
});

/// What a signature covers: the attestation takes the place of `$sig`, and numbers are doubles.
fn content(record: &Value) -> Value {
    fn as_doubles(value: &Value) -> Value {
        match value {
            Value::Number(number) => number.as_f64().into(),
            Value::Array(items) => items.iter().map(as_doubles).collect(),
            Value::Object(members) => members.iter().map(|(name, it)| (name.clone(), as_doubles(it))).collect(),
            other => other.clone(),
        }
    }
    let mut content = as_doubles(record);
    content.as_object_mut().unwrap().retain(|name, _| name != "signatures" && name != "$sig");
    content
}

fn check_record(mut record: Value) -> bool {
    let [repo, other]: [Did; 2] = [REPO, "did:web:example.com"].map(|did| did.parse().unwrap());
    if let Ok(cid) = record_cid(&record) {
        assert_eq!(record_cid(&serde_json::from_str(&record.to_string()).unwrap()), Ok(cid));
    }
    let verified = attestation::verify(&record, &repo).unwrap_or_default();
    for signature in &verified {
        assert_eq!(content(&record), content(&SIGNED_RECORDS[1]), "it was never signed");
        let is_it = |entry: &Value| entry["key"] == signature.key.as_str() && entry["cid"] == signature.cid.to_string();
        assert!(attestation::entries(&SIGNED_RECORDS[1]).unwrap().iter().any(is_it));
    }
    if attestation::sign(&mut record, &other, &KEYS[0], None).is_ok() {
        assert_eq!(attestation::verify(&record, &other).unwrap().len(), 1, "a signature holds in another repo");
        let mut proof = json!({"$type": "com.example.proof"});
        proof["cid"] = attestation::proof_cid(&proof, &record, &repo).unwrap().to_string().into();
        assert_eq!(attestation::verify_proof(&proof, &record, &repo), Ok(()));
        record["$type"] = format!("{}x", record["$type"]).into();
        assert!(attestation::verify(&record, &other).is_err());
        assert!(attestation::verify_proof(&proof, &record, &repo).is_err());
    }
    !verified.is_empty()
}

/// The content of a key file.
pub const KEY_FILES: Target = Target {
    examples: || {
        let (scalar, hex) = (KEYS[1].to_bytes(), hex::encode(KEYS[0].to_bytes()));
        let multibase = multibase::encode(multibase::Base::Base58Btc, [&[0x86, 0x26], &scalar[..]].concat());
        let objects = [json!({"privateKeyHex": hex}), json!({REPO: multibase})].map(|object| object.to_string());
        let words = [format!("0x{hex}\n"), format!("{REPO}\n{multibase}\n")];
        KEYS.iter().map(SecretKey::to_jwk).chain(objects).chain(words).collect()
    },
    check: |input| {
        let Ok(text) = crate::files::read_text_from(input, u32::MAX.into()) else { return false };
        let key = match text.parse::<SecretKey>() {
            Ok(key) => key,
            Err(error) => {
                let (message, secret) = (error.to_string(), KEYS[0].to_bytes());
                let secrets = [hex::encode(secret), BASE64_URL.encode(secret)];
                assert!(secrets.iter().all(|secret| !message.contains(&secret[..8])), "{message}");
                return false;
            }
        };
        for saved in [key.to_jwk(), format!("\u{feff}\r\n{}\r\n\r\n", text.replace('\n', "\r\n"))] {
            let saved = crate::files::read_text_from(saved.as_bytes(), u32::MAX.into()).unwrap();
            assert_eq!(saved.parse::<SecretKey>().unwrap().did_key(), key.did_key());
        }
        true
    },
};
