//! One HTTP connection: its deadlines, its upgrade and its end.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Timeouts;
use super::listener::Peer;
use crate::exchange::{Body, Observed, Observer, Request, Response, Socket, Takeover, prepend};

/// The most that hyper buffers for one connection in each direction.
const BUFFER_LEN: usize = 256 * 1024;
const LINGER: Duration = Duration::from_secs(2);

/// The open connections of one listener.
#[derive(Default)]
pub struct Connections {
    tasks: TaskTracker,
    closing: CancellationToken,
}

impl Connections {
    pub fn serve<F: Future<Output = Response> + Send + 'static>(
        &self,
        socket: Socket,
        peer: Peer,
        answer: impl Fn(Arc<Peer>, Request) -> F + Send + Sync + Unpin + 'static,
    ) {
        // A token of its own, so that connections share no lock.
        self.tasks.spawn(serve(socket, Arc::new(peer), answer, self.closing.child_token()));
    }

    /// Closes each connection once its open request is answered. Returns whether all did so within `deadline`.
    pub async fn close(&self, deadline: Duration) -> bool {
        self.closing.cancel();
        self.tasks.close();
        timeout(deadline, self.tasks.wait()).await.is_ok()
    }
}

async fn serve<F: Future<Output = Response> + Send + 'static>(
    socket: Socket,
    peer: Arc<Peer>,
    answer: impl Fn(Arc<Peer>, Request) -> F + Send + Sync + Unpin + 'static,
    closing: CancellationToken,
) {
    let relay = peer.relay.clone();
    let progress = Arc::new(Mutex::new(Progress { open: 0, phase: Phase::Head(Instant::now()), takeover: None }));
    let socket = Observed { socket, observer: HeadClock(&progress) };
    let service = service_fn(|request: http::Request<Incoming>| {
        let open = OpenRequest::new(&progress);
        let answer = Box::pin(answer(peer.clone(), request.map(Body::from)));
        answer.map(|response| Ok::<_, Infallible>(open.answer(response)))
    });
    // Heads somewhat over the limit are let through, to be refused by name.
    let max_head = 2 * relay.settings.limits.max_head;
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_header_size(max_head)
        .max_buf_size(BUFFER_LEN.max(max_head))
        .serve_connection(TokioIo::new(socket), service);

    let mut closing = pin!(closing.cancelled().fuse());
    let mut overdue = pin!(overdue(&progress, &relay.settings.timeouts).fuse());
    loop {
        tokio::select! {
            biased;
            _ = poll_fn(|cx| connection.poll_without_shutdown(cx)) => break,
            () = &mut closing => {}
            phase = &mut overdue => if matches!(phase, Phase::Head(_)) { return },
        }
        Pin::new(&mut connection).graceful_shutdown();
    }

    let (socket, early) = {
        let parts = connection.into_parts();
        (parts.io.into_inner().socket, parts.read_buf)
    };
    let takeover = progress.lock().takeover.take();
    match takeover {
        // In a task of its own, so that a link does not keep this one's memory.
        Some(takeover) => _ = relay.upgraded.spawn(takeover(prepend(&early, socket))),
        None => linger(socket).await,
    }
}

/// Closing with bytes unread resets the connection, and the caller could lose a refusal that it has not read yet.
async fn linger(mut socket: Socket) {
    let drain = async {
        socket.shutdown().await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    _ = timeout(LINGER, drain).await;
}

/// Completes when the connection has spent too long in one phase. One coarse timer serves all its requests.
async fn overdue(progress: &Mutex<Progress>, timeouts: &Timeouts) -> Phase {
    loop {
        let (now, phase) = (Instant::now(), progress.lock().phase);
        // A phase that starts after now cannot be overdue before this.
        let next_look = now + timeouts.head_timeout.min(timeouts.idle_timeout);
        let deadline = match phase {
            Phase::Idle(since) => since + timeouts.idle_timeout,
            Phase::Head(since) => since + timeouts.head_timeout,
            Phase::Busy => next_look,
        };
        if deadline <= now {
            return phase;
        }
        sleep_until(deadline.min(next_look)).await;
    }
}

struct Progress {
    open: usize,
    phase: Phase,
    takeover: Option<Takeover>,
}

#[derive(Clone, Copy)]
enum Phase {
    Idle(Instant),
    Head(Instant),
    Busy,
}

/// Keeps the connection busy until the response's body has ended.
struct OpenRequest(Arc<Mutex<Progress>>);

impl OpenRequest {
    fn new(progress: &Arc<Mutex<Progress>>) -> Self {
        let mut state = progress.lock();
        state.open += 1;
        state.phase = Phase::Busy;
        Self(progress.clone())
    }

    fn answer(self, mut response: Response) -> Response {
        if let Some(takeover) = response.body_mut().take_takeover() {
            self.0.lock().takeover = Some(takeover);
        }
        response.map(|body| body.holding(self))
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.open -= 1;
        if state.open == 0 {
            state.phase = Phase::Idle(Instant::now());
        }
    }
}

/// Starts the head's clock at the first byte of each request.
struct HeadClock<'a>(&'a Mutex<Progress>);

impl Observer for HeadClock<'_> {
    fn read(&mut self, _bytes: usize) {
        if let phase @ Phase::Idle(_) = &mut self.0.lock().phase {
            *phase = Phase::Head(Instant::now());
        }
    }
}
