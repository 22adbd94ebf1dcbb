//! Limits for each party, such as a network address: a rate, and a share of a budget.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU32;
use std::sync::{Arc, Weak};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

use crate::cache::Cache;
use crate::exchange::Budget;

const CACHE_BYTES: u64 = 16 << 20;
const ENTRY_BYTES: usize = 256;

/// A rate for each of many parties.
pub struct Rates<Party> {
    quota: Quota,
    /// Bounded: the parties that are forgotten are those that have been quiet.
    limiters: Cache<Party, Arc<DefaultDirectRateLimiter>>,
}

impl<Party: Hash + Eq + Clone> Rates<Party> {
    pub fn new(quota: Quota) -> Self {
        Self { quota, limiters: Cache::new(CACHE_BYTES, ENTRY_BYTES) }
    }

    pub fn allows(&self, party: &Party) -> bool {
        let new = || Arc::new(RateLimiter::direct(self.quota));
        self.limiters.get_or_insert_with(party, ENTRY_BYTES, new).check().is_ok()
    }
}

pub const fn per_hour(count: u32) -> Quota {
    Quota::per_hour(NonZeroU32::new(count).expect("it is not zero"))
}

pub struct AddressRate(Option<Rates<IpAddr>>);

impl AddressRate {
    /// No limit if `per_second` is zero.
    pub fn new(per_second: u32, burst: u32) -> Self {
        let quota = NonZeroU32::new(per_second.min(1_000_000_000)).zip(NonZeroU32::new(burst));
        Self(quota.map(|(rate, burst)| Rates::new(Quota::per_second(rate).allow_burst(burst))))
    }

    pub fn allows(&self, address: IpAddr) -> bool {
        self.0.as_ref().is_none_or(|rates| rates.allows(&party(address)))
    }
}

/// The part of one budget that each address holds.
#[derive(Default)]
pub struct AddressShares(Mutex<HashMap<IpAddr, Weak<Budget>>>);

impl AddressShares {
    /// The address's share of `whole`, which lasts while anything draws on it.
    pub fn of(&self, address: IpAddr, whole: &Arc<Budget>, limit: usize) -> Arc<Budget> {
        let mut shares = self.0.lock();
        if shares.len() == shares.capacity() {
            shares.retain(|_, share| share.strong_count() > 0);
            // So that the next sweep is as far off as this one was long.
            let live = shares.len();
            shares.reserve(live);
        }
        let known = shares.entry(party(address)).or_default();
        let share = known.upgrade().unwrap_or_else(|| whole.share(limit));
        *known = Arc::downgrade(&share);
        share
    }
}

/// The address that stands for all of its machine's.
pub fn party(address: IpAddr) -> IpAddr {
    match address {
        // One machine commonly has a whole /64.
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        IpAddr::V4(_) => address,
    }
}
