//! Pauses between attempts, with full jitter, so that hosts do not return in step.

use std::time::Duration;

const FIRST_CEILING: Duration = Duration::from_millis(250);
/// Under the 8 s for which a relay that has just started holds requests for returning hosts.
const LAST_CEILING: Duration = Duration::from_secs(6);
/// A link that ends sooner counts as one more failure.
const STABLE: Duration = Duration::from_secs(10);

pub struct Backoff {
    failures: u32,
    ceilings: (Duration, Duration),
}

impl Default for Backoff {
    fn default() -> Self {
        Self::between((FIRST_CEILING, LAST_CEILING))
    }
}

impl Backoff {
    /// Pauses whose ceiling doubles from the first to the last.
    pub fn between(ceilings: (Duration, Duration)) -> Self {
        Self { failures: 0, ceilings }
    }

    pub fn next_pause(&mut self) -> Duration {
        let ceiling = self.ceilings.0.saturating_mul(2u32.saturating_pow(self.failures)).min(self.ceilings.1);
        self.failures = self.failures.saturating_add(1);
        Duration::from_millis(rand::random_range(0..=ceiling.as_millis() as u64))
    }

    pub fn note_link_lasted(&mut self, lasted: Duration) {
        if lasted >= STABLE {
            self.failures = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_spread_up_to_the_ceiling_and_shrink_only_after_a_stable_link() {
        let mut backoff = Backoff::default();
        let pauses: Vec<_> = (0..1000).map(|_| backoff.next_pause()).collect();
        assert!(pauses.iter().all(|&pause| pause <= LAST_CEILING));
        assert!(pauses[10..].iter().any(|&pause| pause < LAST_CEILING / 10));
        assert!(pauses.iter().any(|&pause| pause > LAST_CEILING / 2));
        backoff.note_link_lasted(STABLE / 2);
        assert_eq!(backoff.failures, 1000);
        backoff.note_link_lasted(STABLE);
        assert!(backoff.next_pause() <= FIRST_CEILING);
    }
}
