//! The deadline for the answer to a request whose body is streamed.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::exchange::{Body, BodyError};
use crate::relay::Timeouts;

/// Watches a body on its way to the host.
pub struct Upload(watch::Receiver<()>);

impl Upload {
    pub fn watch(body: &mut Body) -> Self {
        let (moved, watcher) = watch::channel(());
        *body = Body::stream(Watched { body: std::mem::take(body), moved: Some(moved) });
        Self(watcher)
    }

    /// Completes when the answer is late, or when the upload has stood still for too long: then with `true`.
    pub async fn overdue(mut self, timeouts: &Timeouts) -> bool {
        loop {
            match timeout(timeouts.idle_timeout, self.0.changed()).await {
                Ok(Ok(())) => {}
                Ok(Err(_ended)) => break,
                Err(_) => return true,
            }
        }
        sleep(timeouts.request_timeout).await;
        false
    }
}

struct Watched {
    body: Body,
    /// Dropped at the body's end.
    moved: Option<watch::Sender<()>>,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match &self.moved {
            Some(moved) if frame.is_some() && !self.body.is_end_stream() => moved.send_replace(()),
            _ => self.moved = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
