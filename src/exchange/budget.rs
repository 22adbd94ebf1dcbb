//! Counting the bytes that are held for others.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;

const MODEST_FRACTION: usize = 16;
const SLOWEST_BYTES_PER_SECOND: usize = 64 * 1024;

/// How much longer a message may take to arrive, for the bytes that it holds already.
pub(crate) fn time_earned(bytes: usize) -> Duration {
    Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64)
}

/// A number of bytes to share. One host's budget also draws on the whole relay's.
#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
    parent: Option<Arc<Budget>>,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), parent: None })
    }

    pub fn share(self: &Arc<Self>, limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), parent: Some(self.clone()) })
    }

    /// Another share of the same size, in the same whole.
    pub fn sibling(&self) -> Arc<Self> {
        Arc::new(Self { limit: self.limit, used: AtomicUsize::new(0), parent: self.parent.clone() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    fn levels(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |budget| budget.parent.as_deref())
    }
}

/// One message's part of a budget, returned on drop.
#[derive(Debug)]
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Charge {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether this message may grow. Only what others hold counts, so one that is over the limit passes alone.
    pub fn has_room(&self) -> bool {
        self.is_within_limits(self.bytes)
    }

    /// Whether the budget holds this message too.
    pub fn fits(&self) -> bool {
        self.is_within_limits(0)
    }

    /// Like [`Self::has_room`], for a message that has already passed its own host's limit.
    pub fn has_room_in_whole(&self) -> bool {
        self.is_within_whole(self.bytes)
    }

    fn is_within_limits(&self, uncounted: usize) -> bool {
        self.budget.used().saturating_sub(uncounted) < self.budget.limit && self.is_within_whole(uncounted)
    }

    /// Half of the whole relay's budget is kept for hosts that hold little, so a few greedy ones starve no one.
    fn is_within_whole(&self, uncounted: usize) -> bool {
        let own = &*self.budget;
        let is_modest = own.used() <= own.limit / MODEST_FRACTION;
        let limit = |all: &Budget| if is_modest { all.limit } else { all.limit / 2 };
        own.levels().skip(1).all(|all| all.used().saturating_sub(uncounted) < limit(all))
    }

    /// Records that `bytes` are held now, room or not.
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            for level in self.budget.levels() {
                level.used.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            }
            self.bytes = bytes;
        }
    }

    /// `bytes`, charged until the last of them has been written or dropped, wherever that happens.
    pub fn attach(mut self, bytes: Bytes) -> Bytes {
        struct Charged(Bytes, #[expect(dead_code, reason = "held for its drop")] Charge);

        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        self.set(bytes.len());
        Bytes::from_owner(Charged(bytes, self))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_over_the_limit_passes_alone() {
        let host = Budget::new(1000).share(10);
        let mut large = Charge::new(&host);
        large.set(50);
        assert!(large.has_room());
        assert!(!Charge::new(&host).has_room());
        drop(large);
        assert!(Charge::new(&host).has_room());
    }

    #[test]
    fn greedy_hosts_leave_room_for_modest_ones() {
        let relay = Budget::new(1000);
        let [mut hog, mut greedy, mut modest] = [(); 3].map(|()| Charge::new(&relay.share(160)));
        for (charge, bytes) in [(&mut hog, 500), (&mut greedy, 11), (&mut modest, 10)] {
            charge.set(bytes);
        }
        assert!(modest.has_room() && !greedy.has_room());
    }

    #[test]
    fn bytes_stay_charged_to_every_level_while_any_part_of_them_lives() {
        let relay = Budget::new(4);
        let tail = Charge::new(&relay.share(10)).attach(Bytes::from("abcd")).slice(3..);
        assert!(!Charge::new(&relay.share(10)).has_room());
        drop(tail);
        assert_eq!(relay.used(), 0);
    }
}
