//! Running the relay's end of a link.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::{Ended, Goodbye};

/// Polls a link until it ends or is told to. `is_shared` says whether it has more than one request open.
pub async fn drive(
    goodbye: &mut oneshot::Receiver<Goodbye>,
    is_shared: impl Fn() -> bool,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<Ended>,
) -> Ended {
    let (has_threads, mut has_yielded) = (Handle::current().metrics().num_workers() > 1, false);
    poll_fn(|cx| {
        // With several threads Tokio runs a woken task next, and each request would be written by itself. Going to
        // the back of the queue once lets a batch gather, but wakes another thread, which a lone request is spared.
        has_yielded = has_threads && !has_yielded && is_shared();
        if has_yielded {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        match poll(cx) {
            Poll::Pending => {
                Pin::new(&mut *goodbye).poll(cx).map(|told| Ended::Here(told.unwrap_or(Goodbye::SHUTDOWN)))
            }
            ended => ended,
        }
    })
    .await
}
