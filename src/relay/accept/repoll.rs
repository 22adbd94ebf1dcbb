//! Polling again at once when a future wakes its own task.
//!
//! hyper does that once in every request with a body. Tokio takes it for a sign of much work, and wakes another thread,
//! which costs more than the poll does.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::AcqRel;
use std::task::{Context, Poll, Wake, Waker};

const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN_MEANWHILE: u8 = 2;

/// Belongs to the one task that made it.
pub struct Repoll {
    shared: Arc<Shared>,
    waker: Waker,
}

struct Shared {
    state: AtomicU8,
    task: Waker,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.fetch_or(WOKEN_MEANWHILE, AcqRel) & POLLING == 0 {
            self.task.wake_by_ref();
        }
    }
}

impl Repoll {
    pub async fn for_this_task() -> Self {
        let task = std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let shared = Arc::new(Shared { state: AtomicU8::new(IDLE), task });
        Self { waker: shared.clone().into(), shared }
    }

    pub fn poll<T>(&self, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
        for _ in 0..2 {
            self.shared.state.swap(POLLING, AcqRel);
            let outcome = poll(&mut Context::from_waker(&self.waker));
            if self.shared.state.swap(IDLE, AcqRel) == POLLING || outcome.is_ready() {
                return outcome;
            }
        }
        // It does have much work, and others go first.
        self.shared.task.wake_by_ref();
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn no_wake_is_lost_and_only_a_second_own_wake_goes_through_the_scheduler() {
        for (own_wakes, expected_turns) in [(0, 2), (1, 2), (2, 3), (5, 4)] {
            let (repoll, mut left, mut turns) = (Repoll::for_this_task().await, own_wakes, 0);
            let mut timer = std::pin::pin!(tokio::time::sleep(std::time::Duration::from_secs(1)));
            let mut work = |cx: &mut Context<'_>| {
                if left > 0 {
                    left -= 1;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                timer.as_mut().poll(cx)
            };
            std::future::poll_fn(|_| {
                turns += 1;
                repoll.poll(&mut work)
            })
            .await;
            assert_eq!(turns, expected_turns, "{own_wakes}");
        }
    }
}
