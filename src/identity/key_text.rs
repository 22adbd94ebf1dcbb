//! The forms in which market software saves a private key.

use std::str::FromStr;

use base64::Engine;
use serde_json::{Map, Value, json};

use super::{BASE64_URL, Curve, SecretKey};

/// Why some text is not a private key. No message quotes the text.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KeyTextError {
    /// There is only white space.
    #[error("it is empty")]
    Empty,
    /// It starts like JSON and is not.
    #[error("its JSON is broken at line {line}, column {column}")]
    Json {
        /// Counted from 1.
        line: usize,
        /// Counted from 1.
        column: usize,
    },
    /// One part is missing or wrong.
    #[error("{0}")]
    Part(&'static str),
    /// It maps more than one DID to a key.
    #[error("it holds {0} keys; save the one to use in a file of its own")]
    Several(usize),
    /// It is in no known form.
    #[error("it is not a JWK, JSON with privateKeyHex, 64 hex digits or a multibase private key")]
    UnknownForm,
}

impl FromStr for SecretKey {
    type Err = KeyTextError;

    /// Reads a JWK, hex, JSON with `privateKeyHex`, or multibase: alone, after a DID line or in a map from a DID.
    fn from_str(text: &str) -> Result<Self, KeyTextError> {
        if text.trim_start().starts_with('{') {
            let object = serde_json::from_str(text)
                .map_err(|error| KeyTextError::Json { line: error.line(), column: error.column() })?;
            return from_object(&object);
        }
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            [] => Err(KeyTextError::Empty),
            [did] if did.starts_with("did:") => Err(KeyTextError::Part("it holds a DID, not a private key")),
            [key] => from_word(key),
            [did, key] if did.starts_with("did:") => from_word(key),
            _ => Err(KeyTextError::UnknownForm),
        }
    }
}

impl SecretKey {
    /// The key as the JWK that market hosts keep, which has no `x` or `y`.
    pub fn to_jwk(&self) -> String {
        let curve = self.did_key().curve();
        let jwk = json!({
            "kty": "EC",
            "crv": curve.to_string(),
            "use": "sig",
            "alg": curve.jwt_algorithm(),
            "d": BASE64_URL.encode(self.to_bytes()),
        });
        format!("{jwk:#}\n")
    }

    /// The public half as a JWK.
    pub(crate) fn public_jwk(&self) -> Value {
        let point = self.uncompressed_point();
        let [x, y] = [&point[1..33], &point[33..]].map(|coordinate| BASE64_URL.encode(coordinate));
        json!({"kty": "EC", "crv": self.did_key().curve().to_string(), "x": x, "y": y})
    }
}

fn from_object(object: &Map<String, Value>) -> Result<SecretKey, KeyTextError> {
    let text = |name| object.get(name).and_then(Value::as_str).map(str::trim);
    if let Some(kind) = text("kty") {
        let curve = text("crv").filter(|_| kind == "EC").and_then(|curve| curve.parse().ok());
        let curve = curve.ok_or(KeyTextError::Part("its JWK must have kty EC, and crv secp256k1 or P-256"))?;
        let scalar = text("d").ok_or(KeyTextError::Part("its JWK has no \"d\", so it is only a public key"))?;
        let scalar = BASE64_URL.decode(scalar).map_err(|_| KeyTextError::Part("its JWK's \"d\" is not base64url"))?;
        return from_scalar(curve, &scalar);
    }
    if let Some(hex) = text("privateKeyHex") {
        return from_word(hex);
    }
    let keys_by_did = object.iter().filter(|(name, _)| name.starts_with("did:")).filter_map(|(_, key)| key.as_str());
    match keys_by_did.collect::<Vec<_>>()[..] {
        [] => Err(KeyTextError::UnknownForm),
        [key] => from_word(key),
        ref keys => Err(KeyTextError::Several(keys.len())),
    }
}

fn from_word(word: &str) -> Result<SecretKey, KeyTextError> {
    if word.starts_with('z') && word.len() < 64 {
        return match multibase::decode(word).map(|(_, bytes)| bytes).as_deref() {
            Ok([0x81, 0x26, scalar @ ..]) => from_scalar(Curve::Secp256k1, scalar),
            Ok([0x86, 0x26, scalar @ ..]) => from_scalar(Curve::P256, scalar),
            _ => Err(KeyTextError::Part("its multibase value is not a secp256k1 or P-256 private key")),
        };
    }
    let scalar = hex::decode(word.strip_prefix("0x").unwrap_or(word)).map_err(|_| KeyTextError::UnknownForm)?;
    from_scalar(Curve::Secp256k1, &scalar)
}

fn from_scalar(curve: Curve, scalar: &[u8]) -> Result<SecretKey, KeyTextError> {
    let scalar = scalar.try_into().map_err(|_| KeyTextError::Part("its key is not 32 bytes long"))?;
    SecretKey::from_bytes(curve, scalar).ok_or(KeyTextError::Part("its key is out of range for the curve"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_saved_form_gives_the_same_key() {
        let key = SecretKey::generate(Curve::Secp256k1);
        let hex = hex::encode(key.to_bytes());
        let multibase = multibase::encode(multibase::Base::Base58Btc, [&[0x81, 0x26], &key.to_bytes()[..]].concat());
        let padded = format!(r#"{{"kty":"EC","crv":"secp256k1","d":"{}="}}"#, BASE64_URL.encode(key.to_bytes()));
        for text in [
            key.to_jwk().replace('\n', "\r\n"),
            padded,
            format!("\n {}\r\n\r\n", hex.to_uppercase()),
            format!("0x{hex}"),
            format!(r#"{{"privateKeyHex":"{hex}","did":"did:plc:a","createdAt":"2026-01-01"}}"#),
            format!("{multibase}\n"),
            format!("did:plc:a\r\n{multibase}\r\n"),
            format!(r#"{{"did:plc:a":"{multibase}"}}"#),
        ] {
            assert_eq!(text.parse::<SecretKey>().unwrap().did_key(), key.did_key(), "{text}");
        }
    }

    #[test]
    fn a_p256_key_survives_saving() {
        let key = SecretKey::generate(Curve::P256);
        assert_eq!(key.to_jwk().parse::<SecretKey>().unwrap().did_key(), key.did_key());
    }

    #[test]
    fn each_fault_is_named() {
        for (text, cause) in [
            (" \n", "empty"),
            ("{\n\"kty\": }", "line 2"),
            (r#"{"kty":"EC","crv":"secp256k1","x":"AA"}"#, "public key"),
            (r#"{"kty":"OKP","crv":"Ed25519","d":"AA"}"#, "secp256k1 or P-256"),
            (r#"{"did:plc:a":"z1","did:plc:b":"z2"}"#, "2 keys"),
            ("abcd", "32 bytes"),
            (&"0".repeat(64), "out of range"),
            ("did:key:zQ3s", "a DID"),
        ] {
            let error = text.parse::<SecretKey>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
