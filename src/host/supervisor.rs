//! Keeps a host connected: redials when its link ends, and trades a fallback link for a better one.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::dial::Dialer;
use super::front::Front;
use super::link::HostLink;
use super::{Event, Host, HostError};
use crate::backoff::Backoff;
use crate::client::DialError;
use crate::exchange::Handler;
use crate::link::Transport;

const FIRST_UPGRADE_AFTER: Duration = Duration::from_secs(5);
const LAST_UPGRADE_AFTER: Duration = Duration::from_secs(300);

/// Runs until a final refusal, or until `stop` is cancelled and open requests have finished.
pub async fn run(host: &Host, handler: Arc<impl Handler>, stop: &CancellationToken) -> Result<(), HostError> {
    let (dialer, mut backoff) = (Dialer::new(host)?, Backoff::default());
    // A replaced link stays until its requests have finished.
    let (links, mut replaced) = (TaskTracker::new(), Vec::new());
    let stay_connected = async {
        let mut dialled = dialer.dial().await;
        loop {
            let reason = match dialled {
                Ok(link) => {
                    let (transport, relay_has_gate, drain) =
                        (link.transport(), link.relay_has_gate(), stop.child_token());
                    let front = Arc::new(Front::new(host, handler.clone(), relay_has_gate)?);
                    replaced.retain(|link: &AbortOnDropHandle<_>| !link.is_finished());
                    let serving = links.spawn(link.serve(front.clone(), drain.clone().cancelled_owned()));
                    let serving = replaced.push_mut(AbortOnDropHandle::new(serving));
                    (host.on_event)(Event::Connected { transport, relay_has_gate });
                    let since = Instant::now();
                    tokio::select! {
                        ended = serving => {
                            backoff.note_link_lasted(since.elapsed());
                            ended.map_or_else(|error| error.to_string(), |ended| ended.to_string())
                        }
                        // The relay closes the old link, since only it knows what is still on its way.
                        elsewhere = front.must_move.notified().then(|()| dial_until_linked(&dialer)) => {
                            dialled = Ok(elsewhere);
                            continue;
                        }
                        better = upgrade(&dialer), if host.transport.is_none() && transport == Transport::Json => {
                            drain.cancel();
                            dialled = Ok(better);
                            continue;
                        }
                    }
                }
                Err(DialError::Passing(reason)) => reason,
                Err(DialError::Final(reason)) => return Err(HostError::Refused(reason)),
            };
            let retry_in = backoff.next_pause();
            (host.on_event)(Event::Disconnected { reason, retry_in });
            sleep(retry_in).await;
            dialled = dialer.dial().await;
        }
    };
    tokio::select! {
        biased;
        () = stop.cancelled() => {}
        refused = stay_connected => return refused,
    }
    links.close();
    links.wait().await;
    Ok(())
}

async fn dial_until_linked(dialer: &Dialer<'_>) -> HostLink {
    let mut backoff = Backoff::default();
    loop {
        match dialer.dial().await {
            Ok(link) => return link,
            Err(_) => sleep(backoff.next_pause()).await,
        }
    }
}

/// Completes when an `h2` link can be had after all.
async fn upgrade(dialer: &Dialer<'_>) -> HostLink {
    let mut pause = FIRST_UPGRADE_AFTER;
    loop {
        sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
        if let Ok(link) = dialer.dial_only(Transport::H2).await {
            return link;
        }
        pause = LAST_UPGRADE_AFTER.min(2 * pause);
    }
}
