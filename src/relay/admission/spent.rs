//! Things that work once, remembered until they would have expired anyway.

use std::collections::BTreeSet;

use parking_lot::Mutex;

const MAX_SPENT: usize = 2_000_000;

#[derive(Debug, PartialEq)]
pub enum SpendError {
    SpentOrExpired,
    Overloaded,
    /// The cluster cannot tell.
    Unknown,
}

/// Sorted by expiry.
#[derive(Default)]
pub struct Spent(Mutex<BTreeSet<(u64, [u8; 24])>>);

impl Spent {
    /// `now` is on the same clock as `expiry`. It is read under the lock, so nothing is accepted once it is forgotten.
    pub fn spend(&self, id: [u8; 24], expiry: u64, now: impl FnOnce() -> u64) -> Result<(), SpendError> {
        let mut spent = self.0.lock();
        let now = now();
        while spent.first().is_some_and(|&(expiry, _)| expiry < now) {
            spent.pop_first();
        }
        if spent.len() >= MAX_SPENT {
            return Err(SpendError::Overloaded);
        }
        if expiry >= now && spent.insert((expiry, id)) { Ok(()) } else { Err(SpendError::SpentOrExpired) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thing_works_once_and_is_forgotten_when_it_expires() {
        let spent = Spent::default();
        assert_eq!(spent.spend([1; 24], 10, || 0), Ok(()));
        for now in [10, 11] {
            assert_eq!(spent.spend([1; 24], 10, || now), Err(SpendError::SpentOrExpired));
        }
        assert!(spent.0.lock().is_empty());
    }
}
