//! An event channel from its upgrade to its end. Until its card has been checked, a peer can do nothing.

use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::OptionFuture;
use serde_json::json;
use tokio::time::timeout;
use tokio_websockets::Message;

use crate::events::frame::{Frame, masked};
use crate::events::hub::Peer;
use crate::events::outbox::Outbox;
use crate::events::session::{FAREWELL, Session, TOO_SLOW};
use crate::exchange::websocket::Handshake;
use crate::exchange::{Body, Charge, ErrorName, Failure, Response, Socket};
use crate::link::wire::{Wire, frame_text};
use crate::link::{Ended, Goodbye};
use crate::relay::admission::Admitted;
use crate::relay::{State, admission};

const REFUSED: Goodbye = Goodbye { code: 1008, reason: "the identity card was refused" };
const NO_CARD: Goodbye = Goodbye { code: 1008, reason: "no identity card came in time" };

pub fn accept(relay: Arc<State>, address: IpAddr, request: &http::HeaderMap) -> Result<Response, Failure> {
    admission::check_link_rate(&relay, address)?;
    Ok(Handshake::of(request)?.accept(Body::upgrade(move |socket| serve(relay, address, socket))))
}

async fn serve(relay: Arc<State>, address: IpAddr, socket: Socket) {
    // A quarter is always left to other addresses.
    let share =
        relay.admission.event_shares.of(address, &relay.event_budget, relay.settings.limits.max_total_unread / 4 * 3);
    let budget = share.share(relay.settings.events.max_watcher_backlog);
    let mut wire = Wire::as_server(socket, relay.settings.limits.max_registration, Charge::new(&budget));
    let talk = async {
        let (admitted, may_publish) = Box::pin(read_card(&relay, address, &mut wire)).await?;
        wire.queue(Message::text(
            json!({"type": "welcome", "did": admitted.did(), "maxFrame": relay.settings.events.max_event}).to_string(),
        ));
        wire.set_max_len(relay.settings.events.max_event);

        let peer = Arc::new(Peer { did: admitted.did().as_str().into(), outbox: Outbox::new(&budget), is_local: true });
        let log = |fault, detail: &str| relay.faults.log_refused_frame(fault, detail);
        let mut session =
            Session::new(&relay.hub, &relay.settings.events, peer.clone(), may_publish, budget.sibling(), log);
        let run = poll_fn(|cx| match wire.poll_run(cx, &mut session) {
            Poll::Pending if peer.outbox.poll_overflow(cx).is_ready() => Poll::Ready(Ended::Here(TOO_SLOW)),
            Poll::Pending => {
                session.goodbye.filter(|_| wire.is_flushed()).map_or(Poll::Pending, |it| Poll::Ready(Ended::Here(it)))
            }
            ended => ended,
        });
        let label = admitted.label();
        let lapse = OptionFuture::from(admitted.membership.map(|membership| Box::pin(membership.lapse(&relay))));
        Err::<(), _>(tokio::select! {
            biased;
            ended = run => ended,
            Some(goodbye) = lapse => Ended::Here(goodbye),
            () = relay.disabled.includes_later(&label), if may_publish => Ended::Here(Goodbye::DISABLED),
        })
    };
    relay.metrics.event_channels.inc();
    let ended = relay.draining.child_token().run_until_cancelled(talk).await.and_then(Result::err);
    relay.metrics.event_channels.dec();
    match ended.unwrap_or(Ended::Here(Goodbye::SHUTDOWN)) {
        Ended::Here(TOO_SLOW) => {
            relay.faults.log_refused_frame("WatcherTooSlow", "a watcher was cut off");
            wire.close_patiently(TOO_SLOW.code, TOO_SLOW.reason).await;
        }
        ended => wire.finish(&ended).await,
    }
}

/// Who the peer is, and whether it may publish.
async fn read_card(relay: &State, address: IpAddr, wire: &mut Wire) -> Result<(Admitted, bool), Ended> {
    let first = timeout(relay.settings.timeouts.head_timeout, wire.next_frame()).await;
    let first = first.map_err(|_| Ended::Here(NO_CARD))??;
    let text = frame_text(&first).unwrap_or_default();
    let verdict = match serde_json::from_str::<Frame<'_>>(text) {
        Ok(frame) if frame.r#type == "goodbye" => return Err(Ended::Here(FAREWELL)),
        Ok(Frame { r#type, token: Some(token), publish, repo, .. }) if r#type == "hello" => {
            admission::admit_peer(relay, address, &token, publish, repo.as_deref())
                .await
                .map(|admitted| (admitted, publish))
        }
        _ => Err(ErrorName::InvalidRequest
            .because(format!("the first frame must be a hello with a token, not {}", masked(text)))),
    };
    verdict.map_err(|failure| {
        relay.faults.log_refused_frame(failure.name.into(), &failure.message);
        wire.queue(Message::text(json!({"type": "refused", "of": "hello", "message": failure.message}).to_string()));
        Ended::Here(REFUSED)
    })
}
