//! Keeping a link only for as long as an operator stands behind its host.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::identity::{Did, DidKey};
use crate::link::Goodbye;
use crate::relay::State;
use crate::trust::{Denial, Standing};

/// How many refreshes after its last good check a link ends, if the records cannot be read.
const OUTAGE_REFRESHES: u32 = 3;
const RETRY_AFTER: Duration = Duration::from_secs(15);

/// What a host was admitted on.
#[derive(Clone)]
pub struct Membership {
    pub repo: Did,
    /// Absent if the repo's own token vouched for the host.
    pub bound_key: Option<DidKey>,
    pub standing: Standing,
}

impl Membership {
    /// Checks again whenever the records grow old, and completes when the link must end.
    pub async fn lapse(mut self, relay: &State) -> Goodbye {
        let refresh = relay.settings.trust.trust_refresh;
        loop {
            let Standing { as_of, expires_at, .. } = self.standing;
            let left = expires_at.map(|time| time.duration_since(SystemTime::now()).unwrap_or_default());
            let (deadline, goodbye) = match left.and_then(|left| Instant::now().checked_add(left)) {
                Some(expiry) if expiry < as_of + OUTAGE_REFRESHES * refresh => (expiry, Goodbye::EXPIRED),
                _ => (as_of + OUTAGE_REFRESHES * refresh, Goodbye::UNCHECKED),
            };
            let recheck = async {
                sleep_until(as_of + refresh).await;
                loop {
                    match relay.gate.trust.standing(&self.repo, self.bound_key.as_ref()).await {
                        Err(Denial::Unavailable(reason)) => relay.faults.log("TrustUnavailable", &reason),
                        verdict => return verdict,
                    }
                    sleep(RETRY_AFTER.min(refresh / 2)).await;
                }
            };
            match timeout_at(deadline, Box::pin(recheck)).await {
                Ok(Ok(standing)) => self.standing = standing,
                Ok(Err(denial)) => {
                    relay.faults.log("AssociationRevoked", &denial.to_string());
                    return Goodbye::REVOKED;
                }
                Err(_) => return goodbye,
            }
        }
    }
}
