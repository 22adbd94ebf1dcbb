//! The host's end of an `h2` link: an HTTP/2 server in front of the handler.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use h2::RecvStream;
use h2::server::{Builder, Connection, SendResponse};
use http::header::{AUTHORIZATION, CONTENT_LENGTH};
use http::{HeaderValue, StatusCode, Version};
use http_body::Body as _;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::batch::Batched;
use super::inbound::Inbound;
use super::outbound::send_body;
use super::session::{Session, ended};
use super::{INDEXED_TOKEN, UPGRADE, configured, tunnel};
use crate::exchange::{Body, Budget, Charge, Handler, Request, Response, Socket, headers};
use crate::link::Ended;

/// Above any relay's limit on open requests.
const MAX_STREAMS: u32 = 16 * 1024;
const LINGER: Duration = Duration::from_secs(20);

/// A link on which the relay has admitted this host.
pub struct HostEnd {
    connection: Connection<Batched, Bytes>,
    session: Session,
}

impl HostEnd {
    /// Waits for the relay's preface.
    pub async fn registered(socket: Socket) -> Result<Self, Ended> {
        let mut session = Session::new(socket, Charge::new(&Budget::new(usize::MAX)));
        let handshake =
            configured!(Builder::new()).max_concurrent_streams(MAX_STREAMS).handshake(session.socket.clone());
        let mut connection = handshake.await.map_err(|error| ended(Err(error)))?;
        session.pings = connection.ping_pong();
        Ok(Self { connection, session })
    }

    /// Serves until the link ends, or until `drain` has completed and no request is open.
    pub async fn serve(self, handler: Arc<impl Handler>, drain: impl Future<Output = ()>) -> Ended {
        let Self { mut connection, mut session } = self;
        let (mut drain, mut answers) = (pin!(drain.fuse()), JoinSet::new());
        let ended = poll_fn(|cx| {
            if drain.as_mut().poll(cx).is_ready() {
                connection.graceful_shutdown();
            }
            while let Poll::Ready(accepted) = connection.poll_accept(cx) {
                match accepted.transpose() {
                    Ok(Some((request, reply))) => {
                        answers.spawn(answer(handler.clone(), session.inbound.clone(), request, reply))
                    }
                    other => return Poll::Ready(ended(other.map(drop))),
                };
            }
            while answers.try_join_next().is_some() {}
            session.poll_upkeep(cx, |window| connection.set_initial_window_size(window))
        })
        .await;
        if drain.is_terminated() {
            // The relay still sends credit. On a closed socket that would draw a reset, which destroys unsent answers.
            _ = timeout(LINGER, tokio::io::copy(&mut session.socket, &mut tokio::io::sink())).await;
        }
        ended
    }
}

async fn answer(
    handler: Arc<impl Handler>,
    inbound: Inbound,
    request: http::Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
) -> Option<()> {
    let (mut head, received) = request.into_parts();
    head.version = Version::HTTP_11;
    let asks_for_index = head.headers.contains_key(AUTHORIZATION) && head.headers.contains_key(headers::RELAY_CALLER);
    if let Some(token) = head.headers.remove(INDEXED_TOKEN) {
        head.headers.insert(AUTHORIZATION, token);
    }
    let (mut body, upgraded) = match head.headers.remove(UPGRADE) {
        Some(protocol) => {
            headers::set_upgrade(&mut head.headers, protocol);
            (Body::default(), Some(inbound.track(received, None)))
        }
        None => (inbound.body(received, &head.headers), None),
    };
    // As with any server, the handler's first read of the body is what invites the caller to send it.
    let wanted = headers::expects_continue(&head.headers).then(|| Arc::new(Notify::new()));
    if let Some(wanted) = wanted.clone() {
        body = body.after(async move { wanted.notify_one() });
    }
    let response = unless_reset(&mut reply, wanted, handler.handle(Request::from_parts(head, body))).await?;

    let (mut head, mut body) = response.into_parts();
    let switch = body.take_takeover().zip(upgraded).zip(headers::take_upgrade(&mut head.headers));
    headers::remove_hop_by_hop(&mut head.headers, headers::is_relays_own);
    if let Some(((takeover, received), protocol)) = switch {
        head.status = StatusCode::OK;
        head.headers.insert(UPGRADE, protocol);
        head.headers.remove(CONTENT_LENGTH);
        let sent = reply.send_response(http::Response::from_parts(head, ()), false).ok()?;
        takeover(tunnel::socket(received, sent)).await;
    } else if head.status.is_informational() {
        reply.send_reset(h2::Reason::INTERNAL_ERROR);
    } else {
        if asks_for_index {
            head.headers.insert(INDEXED_TOKEN, HeaderValue::from_static("1"));
        }
        // The relay gets a stream, and could not tell its caller the length.
        if let Some(len @ 1..) = body.as_whole().map(Bytes::len) {
            head.headers.entry(CONTENT_LENGTH).or_insert(len.into());
        }
        let mut sent = reply.send_response(http::Response::from_parts(head, ()), body.is_end_stream()).ok()?;
        if !body.is_end_stream() {
            send_body(body, &mut sent).await;
        }
    }
    Some(())
}

/// The handler's response, unless the caller leaves first.
async fn unless_reset(
    reply: &mut SendResponse<Bytes>,
    body_wanted: Option<Arc<Notify>>,
    response: impl Future<Output = Response>,
) -> Option<Response> {
    let mut response = pin!(response);
    let mut invitation = body_wanted.map(|wanted| Box::pin(wanted.notified_owned()));
    poll_fn(|cx| {
        if reply.poll_reset(cx).is_ready() {
            return Poll::Ready(None);
        }
        let answered = response.as_mut().poll(cx).map(Some);
        if invitation.take_if(|wanted| wanted.as_mut().poll(cx).is_ready()).is_some() {
            _ = reply.send_informational(crate::exchange::respond(StatusCode::CONTINUE, "").map(drop));
        }
        answered
    })
    .await
}
