//! Who may use the orders for new names.

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use crate::relay::domains::claims::MAX_DOMAINS;
use crate::relay::rate::{Rates, per_hour};

/// Let's Encrypt allows an account 300 orders in three hours, and renewals need some of them.
const ALL: Quota = per_hour(50);
/// Anyone can point a name at any host, so half are kept for names that their hosts claim.
const UNCLAIMED: Quota = per_hour(25);
const ONE_PARTY: Quota = per_hour(MAX_DOMAINS as u32);

pub struct FirstOrders {
    all: DefaultDirectRateLimiter,
    unclaimed: DefaultDirectRateLimiter,
    /// By domain and by host. Claimed names count apart, so that a stranger cannot spend a host's share.
    parties: Rates<(String, bool)>,
}

impl FirstOrders {
    pub fn new() -> Self {
        let parties = Rates::new(ONE_PARTY);
        Self { all: RateLimiter::direct(ALL), unclaimed: RateLimiter::direct(UNCLAIMED), parties }
    }

    /// Counts an order for `name`, which leads to the host with this DID.
    pub fn allows(&self, name: &str, host: &str, is_claimed: bool) -> bool {
        // The last two labels, since a wildcard record gives its owner any number of longer parents.
        let domain = name.rmatch_indices('.').nth(1).map_or(name, |(dot, _)| &name[dot + 1..]);
        let has_share = |party: &str| self.parties.allows(&(party.into(), is_claimed));
        has_share(domain)
            && has_share(host)
            && (is_claimed || self.unclaimed.check().is_ok())
            && self.all.check().is_ok()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn strangers_leave_orders_for_claimed_names() {
        let orders = super::FirstOrders::new();
        let allowed = |allows: &dyn Fn(u32) -> bool| (0..100).filter(|&n| allows(n)).count();
        assert_eq!(allowed(&|n| orders.allows(&format!("a.{n}.wild.test"), &format!("did:web:{n}"), false)), 16);
        assert_eq!(allowed(&|n| orders.allows(&format!("{n}.test"), "did:web:host", false)), 9);
        assert_eq!(allowed(&|n| orders.allows(&format!("{n}.test"), "did:web:host", true)), 16);
    }
}
