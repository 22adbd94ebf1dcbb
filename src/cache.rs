//! A cache bounded in bytes, since peers choose both the number and the size of its entries.

use std::convert::Infallible;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};

use quick_cache::{Equivalent, Weighter};

pub(crate) struct Cache<K, V>(quick_cache::sync::Cache<K, (V, u64), AsStated, foldhash::quality::RandomState>);

#[derive(Clone)]
struct AsStated;

impl<K, V> Weighter<K, (V, u64)> for AsStated {
    fn weight(&self, _: &K, (_, bytes): &(V, u64)) -> u64 {
        *bytes
    }
}

impl<K: Hash + Eq + Clone, V: Clone> Cache<K, V> {
    pub fn new(max_bytes: u64, usual_entry_bytes: usize) -> Self {
        let entries = max_bytes as usize / usual_entry_bytes;
        Self(quick_cache::sync::Cache::with(entries, max_bytes, AsStated, Default::default(), Default::default()))
    }

    pub fn get<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<V> {
        self.0.get(key).map(|(value, _)| value)
    }

    pub fn insert(&self, key: K, value: V, bytes: usize) {
        self.0.insert(key, (value, bytes as u64));
    }

    /// The entry for `key`; all who ask at once get the same one.
    pub fn get_or_insert_with(&self, key: &K, bytes: usize, make: impl FnOnce() -> V) -> V {
        let Ok((value, _)) = self.0.get_or_insert_with(key, || Ok::<_, Infallible>((make(), bytes as u64)));
        value
    }
}

/// How often a cache had a usable answer.
#[derive(Default)]
pub(crate) struct CacheCounts([AtomicU64; 2]);

impl CacheCounts {
    pub fn record(&self, hit: bool) {
        self.0[usize::from(hit)].fetch_add(1, Ordering::Relaxed);
    }

    pub fn get(&self, hit: bool) -> u64 {
        self.0[usize::from(hit)].load(Ordering::Relaxed)
    }
}
