//! The records that the relay writes in its own repo, and their removal once they have served.
//!
//! The repo itself is the list of what to remove, so a crash loses nothing.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::account::{Account, AccountError};
use crate::atproto::Repos;
use crate::identity::{AtUri, Did, StrongRef};
use crate::link::webrtc::records::{ingress, sealed};
use crate::relay::admin::faults::FaultLog;
use crate::relay::rate::{Rates, per_hour};
use crate::text::causes;

/// A write that was given up on may still have landed.
const SWEEP_EVERY: Duration = Duration::from_secs(300);
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// Bluesky's PDS allows an account 35,000 points a day, and a record takes three to put and delete. Routes need some.
const ALL_ANSWERS: Quota = per_hour(300);
const ANSWERS_TO_ONE: Quota = per_hour(60);

pub struct Ledger {
    account: Account,
    repos: Repos,
    in_use: Mutex<HashSet<String>>,
    released: Notify,
    all_answers: DefaultDirectRateLimiter,
    answers: Rates<Did>,
}

/// A record that stays until this is dropped.
pub struct Written {
    ledger: Arc<Ledger>,
    rkey: String,
}

impl Drop for Written {
    fn drop(&mut self) {
        self.ledger.in_use.lock().remove(&self.rkey);
        self.ledger.released.notify_one();
    }
}

impl Ledger {
    pub fn new(account: Account, repos: Repos) -> Arc<Self> {
        let (all_answers, answers) = (RateLimiter::direct(ALL_ANSWERS), Rates::new(ANSWERS_TO_ONE));
        Arc::new(Self { account, repos, in_use: Mutex::default(), released: Notify::new(), all_answers, answers })
    }

    pub fn may_answer(&self, listener: &Did) -> bool {
        self.answers.allows(listener) && self.all_answers.check().is_ok()
    }

    pub fn did(&self) -> &Did {
        self.account.did()
    }

    pub async fn write(
        self: &Arc<Self>,
        collection: &str,
        rkey: String,
        record: &Value,
    ) -> Result<(StrongRef, Written), AccountError> {
        self.in_use.lock().insert(rkey.clone());
        let written = Written { ledger: self.clone(), rkey };
        Ok((self.account.put_record(collection, &written.rkey, record).await?, written))
    }

    pub async fn keep_clean(&self, faults: &FaultLog) -> Infallible {
        loop {
            match self.sweep().await {
                Ok(()) => _ = timeout(SWEEP_EVERY, self.released.notified()).await,
                Err(reason) => {
                    faults.log("RecordsNotRemoved", &reason);
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    /// Deletes every answer and offer that is not in use.
    pub async fn sweep(&self) -> Result<(), String> {
        for collection in [ingress::COLLECTION, sealed::OFFER] {
            let mut found = Vec::new();
            let collect = self.repos.any(self.did(), collection, |record| {
                let is_ours = collection == sealed::OFFER || record.value["mode"] == "answer";
                found.extend(record.uri.parse::<AtUri>().ok().filter(|_| is_ours));
                false
            });
            collect.await.map_err(|error| error.to_string())?;
            for uri in found {
                if !self.in_use.lock().contains(uri.rkey()) {
                    self.account.delete_record(collection, uri.rkey()).await.map_err(|error| causes(&error))?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_burst_and_a_day_of_answers_fit_the_pds_allowance() {
        assert!((1 + 24) * 3 * super::ALL_ANSWERS.burst_size().get() < 35_000);
    }
}
