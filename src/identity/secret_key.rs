//! Private keys and signing.

use std::fmt;

use k256::ecdsa::signature::Signer;

use super::{Curve, DidKey};

/// A private key. `Debug` shows only its public half.
#[derive(Clone)]
pub struct SecretKey {
    scalar: Scalar,
    public: DidKey,
}

#[derive(Clone)]
enum Scalar {
    Secp256k1(k256::ecdsa::SigningKey),
    P256(p256::ecdsa::SigningKey),
}

impl SecretKey {
    /// A new random key.
    pub fn generate(curve: Curve) -> Self {
        loop {
            if let Some(key) = Self::from_bytes(curve, &rand::random()) {
                return key;
            }
        }
    }

    /// The key with this big-endian scalar, unless it is zero or past the curve's order.
    pub fn from_bytes(curve: Curve, bytes: &[u8; 32]) -> Option<Self> {
        let scalar = match curve {
            Curve::Secp256k1 => Scalar::Secp256k1(k256::ecdsa::SigningKey::from_slice(bytes).ok()?),
            Curve::P256 => Scalar::P256(p256::ecdsa::SigningKey::from_slice(bytes).ok()?),
        };
        let point = match &scalar {
            Scalar::Secp256k1(key) => key.verifying_key().to_sec1_bytes(),
            Scalar::P256(key) => key.verifying_key().to_sec1_bytes(),
        };
        Some(Self { scalar, public: DidKey::from_point(curve, &point).ok()? })
    }

    /// The public half.
    pub fn did_key(&self) -> &DidKey {
        &self.public
    }

    /// The low-S signature, `r` then `s`, over the SHA-256 of `message` (RFC 6979).
    pub fn sign(&self, message: &[u8]) -> [u8; 64] {
        match &self.scalar {
            Scalar::Secp256k1(key) => Signer::<k256::ecdsa::Signature>::sign(key, message).normalize_s().to_bytes(),
            Scalar::P256(key) => Signer::<p256::ecdsa::Signature>::sign(key, message).normalize_s().to_bytes(),
        }
        .into()
    }

    /// The public point in SEC1's long form: the byte 4, then x, then y.
    pub(super) fn uncompressed_point(&self) -> Vec<u8> {
        match &self.scalar {
            Scalar::Secp256k1(key) => key.verifying_key().to_sec1_point(false).as_bytes().into(),
            Scalar::P256(key) => key.verifying_key().to_sec1_point(false).as_bytes().into(),
        }
    }

    pub(super) fn to_bytes(&self) -> [u8; 32] {
        match &self.scalar {
            Scalar::Secp256k1(key) => key.to_bytes().into(),
            Scalar::P256(key) => key.to_bytes().into(),
        }
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SecretKey({})", self.public)
    }
}
