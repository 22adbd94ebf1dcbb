//! Nonces that cost nothing to hand out: only spent ones are stored.

use std::collections::BTreeSet;
use std::time::Duration;

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::identity::DidKey;
use crate::link::registration::Nonce;

/// A nonce is 8 bytes of expiry and 24 of randomness, then a MAC of those and the key that asked.
const BODY_LEN: usize = 32;
const MAX_SPENT: usize = 2_000_000;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NonceError {
    #[error("unknown or expired nonce")]
    Unknown,
    #[error("too many registrations are under way")]
    Overloaded,
}

pub struct Nonces {
    /// New at each start, since the spent nonces are forgotten then.
    secret: hmac::Key,
    epoch: Instant,
    life: Duration,
    /// Sorted by expiry, which comes first.
    spent: Mutex<BTreeSet<[u8; BODY_LEN]>>,
}

impl Nonces {
    pub fn new(life: Duration) -> Self {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, &rand::random::<[u8; 32]>());
        Self { secret, epoch: Instant::now(), life, spent: Mutex::default() }
    }

    pub fn issue(&self, key: &DidKey) -> Nonce {
        let mut nonce: Nonce = rand::random();
        nonce[..8].copy_from_slice(&self.time_after(self.life));
        let mac = hmac::sign(&self.secret, &covered(&nonce, key));
        nonce[BODY_LEN..].copy_from_slice(mac.as_ref());
        nonce
    }

    /// Whether this relay gave `nonce` to `key`, lately.
    pub fn check(&self, nonce: &Nonce, key: &DidKey) -> Result<(), NonceError> {
        let is_ours = hmac::verify(&self.secret, &covered(nonce, key), &nonce[BODY_LEN..]).is_ok();
        if is_ours && !self.has_expired(nonce) { Ok(()) } else { Err(NonceError::Unknown) }
    }

    /// Succeeds once for each checked nonce.
    pub fn spend(&self, nonce: &Nonce) -> Result<(), NonceError> {
        let mut spent = self.spent.lock();
        while spent.first().is_some_and(|oldest| self.has_expired(oldest)) {
            spent.pop_first();
        }
        if spent.len() >= MAX_SPENT {
            return Err(NonceError::Overloaded);
        }
        // It may have expired, and its spending been forgotten, since it was checked.
        let is_first_use = !self.has_expired(nonce) && nonce.first_chunk().is_some_and(|body| spent.insert(*body));
        if is_first_use { Ok(()) } else { Err(NonceError::Unknown) }
    }

    fn has_expired(&self, nonce: &[u8]) -> bool {
        nonce[..8] < self.time_after(Duration::ZERO)[..]
    }

    /// Big-endian milliseconds, which sort as bytes.
    fn time_after(&self, delay: Duration) -> [u8; 8] {
        ((self.epoch.elapsed() + delay).as_millis() as u64).to_be_bytes()
    }
}

fn covered(nonce: &Nonce, key: &DidKey) -> Vec<u8> {
    [&nonce[..BODY_LEN], key.as_str().as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::{Curve, SecretKey};

    #[tokio::test(start_paused = true)]
    async fn a_nonce_serves_one_key_once_and_is_then_forgotten() {
        let [key, other] = [(); 2].map(|()| SecretKey::generate(Curve::P256).did_key().clone());
        let nonces = Nonces::new(Duration::from_secs(60));
        let nonce = nonces.issue(&key);
        assert_eq!(nonces.check(&nonce, &other), Err(NonceError::Unknown));
        let mut extended = nonce;
        extended[0] = 1;
        assert_eq!(nonces.check(&extended, &key), Err(NonceError::Unknown));
        assert_eq!((nonces.check(&nonce, &key), nonces.spend(&nonce)), (Ok(()), Ok(())));
        assert_eq!(nonces.spend(&nonce), Err(NonceError::Unknown));

        tokio::time::advance(Duration::from_secs(61)).await;
        assert_eq!(nonces.spend(&nonce), Err(NonceError::Unknown));
        assert!(nonces.spent.lock().is_empty());
    }
}
