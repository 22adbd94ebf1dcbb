//! Keeping costly work, such as a signature check, from holding up cheap work.
//!
//! A thread runs all the tasks that are ready before it looks at its sockets again. A flood of checks would make each
//! step of every other request wait for all of them. So each look lets only a few through from each lane.

use std::net::IpAddr;
use std::time::Duration;

use strum::EnumCount;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::rate::party;
use crate::cache::Cache;

/// Checks of callbacks that go together share a write to their link.
const PASSED_AT_ONCE: usize = 16;
const SUSPECT_FOR: Duration = Duration::from_secs(10);
const SUSPECT_BYTES: usize = 64;

/// Work waits only behind its own kind.
#[derive(Debug, Clone, Copy, PartialEq, EnumCount)]
pub enum Lane {
    TlsHandshake,
    Admission,
    /// The first token on a connection.
    FirstToken,
    /// The same, from an address where one has lately failed.
    SuspectFirstToken,
    /// A token on a connection whose last one passed.
    Passed,
    /// A token on a connection whose last one did not.
    Failed,
}

pub struct Turns {
    lanes: [Semaphore; Lane::COUNT],
    /// When a first token from each address last failed.
    suspects: Cache<IpAddr, Instant>,
}

impl Turns {
    pub fn new() -> Self {
        let threads = Handle::current().metrics().num_workers();
        let width = |lane| if lane == Lane::Passed as usize { PASSED_AT_ONCE } else { 1 };
        let lanes = std::array::from_fn(|lane| Semaphore::new(threads * width(lane)));
        Self { lanes, suspects: Cache::new(1 << 20, SUSPECT_BYTES) }
    }

    /// Where a token from `address` waits, on a connection that has earned `lane`.
    pub fn lane_for(&self, lane: Lane, address: IpAddr) -> Lane {
        let is_suspect = || self.suspects.get(&party(address)).is_some_and(|at| at.elapsed() < SUSPECT_FOR);
        if lane == Lane::FirstToken && is_suspect() { Lane::SuspectFirstToken } else { lane }
    }

    /// Moves a connection to the lane that its token's verdict earns.
    pub fn note_verdict(&self, lane: &mut Lane, address: IpAddr, has_passed: bool) {
        if *lane == Lane::FirstToken && !has_passed {
            self.suspects.insert(party(address), Instant::now(), SUSPECT_BYTES);
        }
        *lane = if has_passed { Lane::Passed } else { Lane::Failed };
    }

    /// Completes after the next look at the sockets at which the lane has room. The work must follow at once.
    pub async fn wait(&self, lane: Lane) {
        let _place = self.lanes[lane as usize].acquire().await;
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parking_lot::Mutex;
    use tokio::task::JoinSet;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn reconnecting_after_a_failure_wins_no_place_among_other_addresses() {
        let (turns, mut lane) = (Turns::new(), Lane::FirstToken);
        let [failed, neighbour, other] = ["2001:db8::1", "2001:db8::2", "192.0.2.1"].map(|it| it.parse().unwrap());
        turns.note_verdict(&mut lane, failed, false);
        assert_eq!(turns.lane_for(lane, failed), Lane::Failed);
        assert_eq!(turns.lane_for(Lane::FirstToken, neighbour), Lane::SuspectFirstToken);
        assert_eq!(turns.lane_for(Lane::Passed, neighbour), Lane::Passed);
        assert_eq!(turns.lane_for(Lane::FirstToken, other), Lane::FirstToken);
        tokio::time::advance(SUSPECT_FOR).await;
        assert_eq!(turns.lane_for(Lane::FirstToken, failed), Lane::FirstToken);
    }

    #[tokio::test]
    async fn a_flood_in_one_lane_does_not_go_before_work_in_another() {
        let (turns, done, mut tasks) = (Arc::new(Turns::new()), Arc::new(Mutex::new(Vec::new())), JoinSet::new());
        for (index, lane) in [Lane::Failed; 100].into_iter().chain([Lane::Passed]).enumerate() {
            let (turns, done) = (turns.clone(), done.clone());
            tasks.spawn(async move {
                turns.wait(lane).await;
                done.lock().push(index);
            });
        }
        tasks.join_all().await;
        let done = done.lock();
        assert_eq!(done.len(), 101);
        assert!(done[..4].contains(&100), "{done:?}");
    }
}
