//! Keeping costly work, such as a signature check, from holding up cheap work.
//!
//! A thread runs all the tasks that are ready before it looks at its sockets again. A flood of checks would make each
//! step of every other request wait for all of them. So each look lets only a few through from each lane.

use strum::EnumCount;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

/// Checks of callbacks that go together share a write to their link.
const PASSED_AT_ONCE: usize = 16;

/// Work waits only behind its own kind.
#[derive(Clone, Copy, EnumCount)]
pub enum Lane {
    TlsHandshake,
    Admission,
    /// The first token on a connection.
    FirstToken,
    /// A token on a connection whose last one passed.
    Passed,
    /// A token on a connection whose last one did not.
    Failed,
}

pub struct Turns([Semaphore; Lane::COUNT]);

impl Turns {
    pub fn new() -> Self {
        let threads = Handle::current().metrics().num_workers();
        let width = |lane| if lane == Lane::Passed as usize { PASSED_AT_ONCE } else { 1 };
        Self(std::array::from_fn(|lane| Semaphore::new(threads * width(lane))))
    }

    /// Completes after the next look at the sockets at which the lane has room. The work must follow at once.
    pub async fn wait(&self, lane: Lane) {
        let _place = self.0[lane as usize].acquire().await;
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parking_lot::Mutex;
    use tokio::task::JoinSet;

    use super::*;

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
