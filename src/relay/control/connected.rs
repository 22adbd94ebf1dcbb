//! A registered link, as the metrics and the log know it.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use crate::identity::unix_time;
use crate::link::{Ended, Goodbye};
use crate::relay::State;
use crate::relay::domains::claims;
use crate::relay::registry::Registration;
use crate::text::excerpt;

pub struct Connected {
    relay: Arc<State>,
    pub registration: Registration,
    /// How the link ended, for the log.
    pub ended: Option<Ended>,
    _timers: [Option<AbortOnDropHandle<()>>; 2],
}

impl Connected {
    pub fn new(relay: Arc<State>, registration: Registration) -> Self {
        let (admitted, transport) = (&registration.session.admitted, registration.session.link.transport());
        relay.metrics.count_registration(Ok(()));
        relay.metrics.hosts(transport).inc();
        tracing::info!(did = %admitted.did(), %transport, address = %admitted.address, "host connected");
        relay.feed.publish(|| {
            json!({"kind": "connected", "did": admitted.did(), "transport": transport.to_string(), "address": admitted.address})
        });
        // It may have been disabled since it was admitted.
        if relay.disabled.includes(&admitted.label()) {
            registration.dismisser()(Goodbye::DISABLED);
        }
        claims::look_ahead(&relay, admitted);
        let rechecks = admitted.membership.clone().map(|membership| {
            let (relay, dismiss) = (relay.clone(), registration.dismisser());
            AbortOnDropHandle::new(tokio::spawn(async move { dismiss(membership.lapse(&relay).await) }))
        });
        let expiry = admitted.token_expiry.filter(|_| relay.settings.expire_sessions).map(|expiry| {
            let (left, dismiss) =
                (Duration::from_secs(expiry.saturating_sub(unix_time() as u64)), registration.dismisser());
            AbortOnDropHandle::new(tokio::spawn(async move {
                tokio::time::sleep(left).await;
                dismiss(Goodbye::TOKEN_EXPIRED);
            }))
        });
        Self { relay, registration, ended: None, _timers: [rechecks, expiry] }
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        let session = &self.registration.session;
        self.relay.metrics.hosts(session.link.transport()).dec();
        let reason = self.ended.as_ref().map_or("the host ended it".into(), |ended| excerpt(&ended.to_string()));
        tracing::info!(did = %session.admitted.did(), reason, "host left");
        self.relay.feed.publish(|| json!({"kind": "left", "did": session.admitted.did(), "reason": reason}));
    }
}
