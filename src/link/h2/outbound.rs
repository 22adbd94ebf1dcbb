//! Sending a body on the link, no faster than the peer gives credit.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, SendStream};
use http_body::Body as _;

use crate::exchange::{Body, BodyError, headers};

/// Sends `body` to its end. If it breaks off, the stream is reset, so that the peer cannot take it for complete.
pub async fn send_body(mut body: Body, stream: &mut SendStream<Bytes>) {
    if poll_fn(|cx| poll_send(cx, &mut body, stream)).await.is_err() {
        stream.send_reset(Reason::INTERNAL_ERROR);
    }
}

fn poll_send(cx: &mut Context<'_>, body: &mut Body, stream: &mut SendStream<Bytes>) -> Poll<Result<(), BodyError>> {
    // A peer that resets the stream wants no more, whether or not it has sent all of its own body.
    while body.as_whole().is_some() || stream.poll_reset(cx).is_pending() {
        if body.as_whole().is_none() && ready!(poll_credit(cx, stream)).is_err() {
            break;
        }
        let Some(frame) = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose()? else {
            return Poll::Ready(Ok(stream.send_data(Bytes::new(), true)?));
        };
        match frame.into_data() {
            Ok(data) if body.is_end_stream() => return Poll::Ready(Ok(stream.send_data(data, true)?)),
            Ok(data) if data.is_empty() => {}
            Ok(data) => stream.send_data(data, false)?,
            Err(frame) => {
                let mut trailers = frame.into_trailers().unwrap_or_default();
                headers::remove_hop_by_hop(&mut trailers, headers::is_relays_own);
                return Poll::Ready(Ok(stream.send_trailers(trailers)?));
            }
        }
    }
    Poll::Ready(Ok(()))
}

/// Ready once what was sent before has nearly left and the peer has room for more.
pub fn poll_credit(cx: &mut Context<'_>, stream: &mut SendStream<Bytes>) -> Poll<Result<(), h2::Error>> {
    stream.reserve_capacity(1);
    while stream.capacity() == 0 {
        ready!(stream.poll_capacity(cx)).ok_or(Reason::STREAM_CLOSED)??;
    }
    Poll::Ready(Ok(()))
}
