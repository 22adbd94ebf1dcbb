//! Public keys, written as did:key, and signature verification.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, ParsedPublicKey};
use multibase::Base;

use super::Label;

const PREFIX: &str = "did:key:";
/// `z` and the base58 of a two-byte codec and a compressed point.
const MULTIKEY_LEN: usize = 49;

/// The two curves of the AT Protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumString, strum::Display, strum::VariantArray)]
pub enum Curve {
    /// The curve of all market keys; JWT algorithm `ES256K`.
    #[strum(to_string = "secp256k1", serialize = "k256")]
    Secp256k1,
    /// The curve that browsers have; JWT algorithm `ES256`.
    #[strum(to_string = "P-256", serialize = "p256")]
    P256,
}

impl Curve {
    /// The JWT `alg` of signatures on this curve.
    pub fn jwt_algorithm(self) -> &'static str {
        match self {
            Self::Secp256k1 => "ES256K",
            Self::P256 => "ES256",
        }
    }

    fn public_codec(self) -> [u8; 2] {
        match self {
            Self::Secp256k1 => [0xe7, 0x01],
            Self::P256 => [0x80, 0x24],
        }
    }
}

/// Every ECDSA signature has a twin with `s` negated. Tokens may use either; nonces and records only the low one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HighS {
    /// Either twin verifies.
    Accept,
    /// Only the low twin verifies.
    Refuse,
}

/// Why some text is not a usable did:key.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum DidKeyError {
    /// The text is something else altogether.
    #[error("not a did:key")]
    NotDidKey,
    /// The key is cut short, or of a kind that the AT Protocol does not use.
    #[error("not a secp256k1 or P-256 did:key (those have 57 characters and start did:key:zQ3s or did:key:zDna)")]
    Unsupported,
    /// The bytes are not a point.
    #[error("not a point on its curve; check the did:key for a wrong character")]
    NotOnCurve,
}

/// A secp256k1 or P-256 public key. Cloning is cheap.
#[derive(Clone)]
pub struct DidKey(Arc<Parsed>);

struct Parsed {
    text: Box<str>,
    point: Point,
}

// Each curve takes the fastest verifier that exists for it.
enum Point {
    Secp256k1(secp256k1::PublicKey),
    P256(ParsedPublicKey),
}

impl DidKey {
    /// The key with this SEC1 point, compressed or not.
    pub fn from_point(curve: Curve, sec1: &[u8]) -> Result<Self, DidKeyError> {
        let compressed = match sec1 {
            [4, coordinates @ ..] if coordinates.len() == 64 => {
                &[&[2 + coordinates[63] % 2], &coordinates[..32]].concat()
            }
            _ => sec1,
        };
        Self::from_multikey(&multibase::encode(Base::Base58Btc, [&curve.public_codec(), compressed].concat()))
    }

    /// The key that a DID document writes as `publicKeyMultibase`.
    pub fn from_multikey(multikey: &str) -> Result<Self, DidKeyError> {
        // Base58 takes quadratic time, so the length comes first.
        let base58 = multikey.strip_prefix('z').filter(|_| multikey.len() == MULTIKEY_LEN);
        let bytes = base58.and_then(|text| Base::Base58Btc.decode(text).ok()).ok_or(DidKeyError::Unsupported)?;
        let point = if let Some(sec1) = bytes.strip_prefix(&Curve::Secp256k1.public_codec()) {
            secp256k1::PublicKey::from_slice(sec1).ok().map(Point::Secp256k1)
        } else if let Some(sec1) = bytes.strip_prefix(&Curve::P256.public_codec()) {
            ParsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, sec1).ok().map(Point::P256)
        } else {
            return Err(DidKeyError::Unsupported);
        };
        let point = point.ok_or(DidKeyError::NotOnCurve)?;
        Ok(Self(Arc::new(Parsed { text: format!("{PREFIX}{multikey}").into(), point })))
    }

    /// The whole DID.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    /// The DID without `did:key:`.
    pub fn multikey(&self) -> &str {
        &self.0.text[PREFIX.len()..]
    }

    /// The label of the host that has this key.
    pub fn label(&self) -> Label {
        Label::of(self.as_str())
    }

    /// The key's curve.
    pub fn curve(&self) -> Curve {
        match self.0.point {
            Point::Secp256k1(_) => Curve::Secp256k1,
            Point::P256(_) => Curve::P256,
        }
    }

    /// Whether `signature`, 64 bytes of `r` and `s`, is this key's over the SHA-256 of `message`.
    #[must_use]
    pub fn verifies(&self, message: &[u8], signature: &[u8], high_s: HighS) -> bool {
        match &self.0.point {
            Point::Secp256k1(key) => {
                let Ok(mut signature) = secp256k1::ecdsa::Signature::from_compact(signature) else { return false };
                if high_s == HighS::Accept {
                    signature.normalize_s();
                }
                let hash = digest(&SHA256, message).as_ref().try_into().map(secp256k1::Message::from_digest);
                hash.is_ok_and(|hash| signature.verify(hash, key).is_ok())
            }
            Point::P256(key) => {
                let is_low = || p256::ecdsa::Signature::from_slice(signature).is_ok_and(|it| it.normalize_s() == it);
                (high_s == HighS::Accept || is_low()) && key.verify_sig(message, signature).is_ok()
            }
        }
    }
}

impl FromStr for DidKey {
    type Err = DidKeyError;

    fn from_str(text: &str) -> Result<Self, DidKeyError> {
        Self::from_multikey(text.strip_prefix(PREFIX).ok_or(DidKeyError::NotDidKey)?)
    }
}

impl PartialEq for DidKey {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for DidKey {}

impl fmt::Display for DidKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl fmt::Debug for DidKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

#[cfg(test)]
mod tests {
    use k256::ecdsa::signature::Verifier;
    use proptest::prelude::*;

    use super::*;
    use crate::identity::SecretKey;

    fn curves() -> impl Strategy<Value = Curve> {
        prop_oneof![Just(Curve::Secp256k1), Just(Curve::P256)]
    }

    fn negate_s(curve: Curve, signature: &[u8]) -> Vec<u8> {
        match curve {
            Curve::Secp256k1 => {
                let (r, s) = k256::ecdsa::Signature::from_slice(signature).unwrap().split_scalars();
                k256::ecdsa::Signature::from_scalars(r, -s).unwrap().to_vec()
            }
            Curve::P256 => {
                let (r, s) = p256::ecdsa::Signature::from_slice(signature).unwrap().split_scalars();
                p256::ecdsa::Signature::from_scalars(r, -s).unwrap().to_vec()
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn the_high_twin_verifies_only_where_it_is_accepted(curve in curves(), seed in prop::array::uniform32(1..=200u8), message: Vec<u8>) {
            let secret = SecretKey::from_bytes(curve, &seed).unwrap();
            let (key, low) = (secret.did_key(), secret.sign(&message));
            let high = negate_s(curve, &low);
            prop_assert!(key.verifies(&message, &low, HighS::Refuse));
            prop_assert!(key.verifies(&message, &high, HighS::Accept));
            prop_assert!(!key.verifies(&message, &high, HighS::Refuse));
            prop_assert_eq!(&key.as_str().parse::<DidKey>().unwrap(), key);
            prop_assert_eq!(Label::parse(key.label().as_str()), Some(key.label()));
        }

        #[test]
        fn both_secp256k1_libraries_give_one_verdict(seed in prop::array::uniform32(1..=200u8), message: Vec<u8>, bit in 0..1024usize, negate: bool) {
            let secret = SecretKey::from_bytes(Curve::Secp256k1, &seed).unwrap();
            let mut signature = secret.sign(&message).to_vec();
            if negate {
                signature = negate_s(Curve::Secp256k1, &signature);
            }
            if let Some(byte) = signature.get_mut(bit / 8) {
                *byte ^= 1 << (bit % 8);
            }
            let theirs = *k256::ecdsa::SigningKey::from_slice(&seed).unwrap().verifying_key();
            let verdict = k256::ecdsa::Signature::from_slice(&signature).and_then(|it| theirs.verify(&message, &it));
            prop_assert_eq!(secret.did_key().verifies(&message, &signature, HighS::Refuse), verdict.is_ok());
        }
    }

    #[test]
    fn other_kinds_of_key_are_named_as_unsupported() {
        let ed25519 = "did:key:z6MkhaXgBZDvotDkL5257faiztiGiC2QtKLGpbnnEGta2doK";
        assert!(matches!(ed25519.parse::<DidKey>(), Err(DidKeyError::Unsupported)));
        assert!(matches!("did:web:example.com".parse::<DidKey>(), Err(DidKeyError::NotDidKey)));
    }
}
