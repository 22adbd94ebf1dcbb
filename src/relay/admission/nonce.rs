//! Nonces that cost nothing to hand out: only spent ones are stored.

use std::time::Duration;

use aws_lc_rs::hmac;
use tokio::time::Instant;

use super::spent::{SpendError, Spent};
use crate::identity::{DidKey, unix_millis};
use crate::link::registration::Nonce;

/// A nonce is 8 bytes of expiry and 24 of randomness, then a MAC of those and the key that asked.
const BODY_LEN: usize = 32;

pub struct Nonces {
    /// The cluster's; or else new at each start, since the spent nonces are forgotten then.
    secret: hmac::Key,
    /// One moment on the steady clock, and in Unix time, which other nodes share.
    epoch: (Instant, u64),
    life: Duration,
    spent: Spent,
}

impl Nonces {
    pub fn new(life: Duration, shared: Option<hmac::Key>) -> Self {
        let secret = shared.unwrap_or_else(|| hmac::Key::new(hmac::HMAC_SHA256, &rand::random::<[u8; 32]>()));
        Self { secret, epoch: (Instant::now(), unix_millis()), life, spent: Spent::default() }
    }

    pub fn issue(&self, key: &DidKey) -> Nonce {
        let mut nonce: Nonce = rand::random();
        nonce[..8].copy_from_slice(&(self.now() + self.life.as_millis() as u64).to_be_bytes());
        let mac = hmac::sign(&self.secret, &covered(&nonce, key));
        nonce[BODY_LEN..].copy_from_slice(mac.as_ref());
        nonce
    }

    /// Whether this relay gave `nonce` to `key`, lately.
    pub fn is_good(&self, nonce: &Nonce, key: &DidKey) -> bool {
        hmac::verify(&self.secret, &covered(nonce, key), &nonce[BODY_LEN..]).is_ok() && expiry(nonce) >= self.now()
    }

    /// Succeeds once for each good nonce.
    pub fn spend(&self, nonce: &Nonce) -> Result<(), SpendError> {
        self.spent.spend(std::array::from_fn(|index| nonce[8 + index]), expiry(nonce), || self.now())
    }

    fn now(&self) -> u64 {
        self.epoch.1 + self.epoch.0.elapsed().as_millis() as u64
    }
}

fn expiry(nonce: &Nonce) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|index| nonce[index]))
}

fn covered(nonce: &Nonce, key: &DidKey) -> Vec<u8> {
    [&nonce[..BODY_LEN], key.as_str().as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::{Curve, SecretKey};

    #[tokio::test(start_paused = true)]
    async fn a_nonce_is_good_for_one_key_for_its_life() {
        let [key, other] = [(); 2].map(|()| SecretKey::generate(Curve::P256).did_key().clone());
        let nonces = Nonces::new(Duration::from_secs(60), None);
        let nonce = nonces.issue(&key);
        let mut extended = nonce;
        extended[0] = 1;
        assert!(nonces.is_good(&nonce, &key) && !nonces.is_good(&nonce, &other) && !nonces.is_good(&extended, &key));
        tokio::time::advance(Duration::from_secs(61)).await;
        assert!(!nonces.is_good(&nonce, &key));
    }
}
