//! A rate limit per network address.

use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU32;
use std::sync::Arc;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use crate::cache::Cache;

const CACHE_BYTES: u64 = 16 << 20;
const ENTRY_BYTES: usize = 256;

pub struct AddressRate {
    quota: Option<Quota>,
    /// Bounded: the addresses that are forgotten are those that have been quiet.
    limiters: Cache<IpAddr, Arc<DefaultDirectRateLimiter>>,
}

impl AddressRate {
    /// No limit if `per_second` is zero.
    pub fn new(per_second: u32, burst: u32) -> Self {
        let quota = NonZeroU32::new(per_second.min(1_000_000_000)).zip(NonZeroU32::new(burst));
        let quota = quota.map(|(rate, burst)| Quota::per_second(rate).allow_burst(burst));
        Self { quota, limiters: Cache::new(CACHE_BYTES, ENTRY_BYTES) }
    }

    pub fn allows(&self, address: IpAddr) -> bool {
        let Some(quota) = self.quota else { return true };
        let party = match address {
            // One machine commonly has a whole /64.
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            IpAddr::V4(_) => address,
        };
        self.limiters.get_or_insert_with(&party, ENTRY_BYTES, || Arc::new(RateLimiter::direct(quota))).check().is_ok()
    }
}
