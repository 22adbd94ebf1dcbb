//! Reading a whole request body, within a size, a deadline and a budget.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_LENGTH, EXPECT, TRAILER};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use crate::exchange::{Body, BodyError, Budget, Charge, ErrorName, Failure, Request, time_earned};
use crate::relay::State;
use crate::text::size;

/// Refuses a body that is announced as too large, before any of it is read.
pub fn check_declared(body: &Body, max_len: usize) -> Result<(), Failure> {
    if body.size_hint().lower() > max_len as u64 { Err(too_large(max_len)) } else { Ok(()) }
}

/// Replaces the request's body with its bytes, which `charge` counts as they arrive.
pub async fn read_body(
    request: &mut Request,
    max_len: usize,
    mut charge: Charge,
    allowance: Duration,
) -> Result<(), Failure> {
    check_declared(request.body(), max_len)?;
    let (body, started) = (request.body_mut(), Instant::now());
    let was_declared = body.size_hint().exact().is_some();
    // Most bodies come in one piece, which needs no copy.
    let (mut only_piece, mut joined) = (Bytes::new(), BytesMut::new());
    let mut len = 0;
    while !body.is_end_stream() {
        if !charge.has_room() {
            return Err(ErrorName::HostBusy.because("the queue for this host is full; nothing was sent"));
        }
        let Some(frame) = next_frame(body, started, allowance, len).await? else { break };
        let frame = frame.map_err(|_| ErrorName::InvalidRequest.because("the request's body broke off"))?;
        let Ok(piece) = frame.into_data() else { continue };
        len += piece.len();
        if len > max_len {
            return Err(too_large(max_len));
        }
        charge.set(len);
        if joined.is_empty() && body.is_end_stream() {
            only_piece = piece;
        } else {
            joined.extend_from_slice(&piece);
        }
    }
    *body = charge.attach(if joined.is_empty() { only_piece } else { joined.freeze() }).into();
    request.headers_mut().remove(EXPECT);
    if !was_declared {
        request.headers_mut().remove(TRAILER);
        request.headers_mut().insert(CONTENT_LENGTH, len.into());
    }
    Ok(())
}

/// Reads the body of a peer whose key is not proven yet. It draws on no shared budget, so that full queues do not keep
/// hosts from coming back.
pub async fn read_unproven(relay: &State, body: Body) -> Result<Bytes, Failure> {
    let (max_len, mut request) = (relay.settings.limits.max_registration, Request::new(body));
    read_body(&mut request, max_len, Charge::new(&Budget::new(max_len)), relay.settings.timeouts.body_timeout).await?;
    Ok(request.body().as_whole().cloned().unwrap_or_default())
}

async fn next_frame(
    body: &mut Body,
    started: Instant,
    allowance: Duration,
    len: usize,
) -> Result<Option<Result<Frame<Bytes>, BodyError>>, Failure> {
    let earned = started + time_earned(len);
    let deadline = if len == 0 { started } else { earned.min(Instant::now()) } + allowance;
    let late = |_| ErrorName::RequestTimeout.because("the request's body came too slowly");
    timeout_at(deadline, body.frame()).await.map_err(late)
}

fn too_large(max_len: usize) -> Failure {
    ErrorName::PayloadTooLarge
        .because(format!("the request's body is over the limit of {} ({max_len} bytes)", size(max_len)))
}
