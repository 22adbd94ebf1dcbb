//! Opening a `webrtc` link by way of records, as a repo and not as a key.

use http::StatusCode;
use serde::Deserialize;

use super::dial::connect_webrtc;
use super::link::HostLink;
use super::{Event, Host};
use crate::account::{Account, AccountError};
use crate::atproto::{Repos, Resolver};
use crate::client::{DialError, expect, in_time, is_loopback, read_json};
use crate::identity::{Did, StrongRef};
use crate::link::webrtc::Offer;
use crate::link::webrtc::records::ingress::{COLLECTION, LISTEN_RKEY, PATH, References, Session, listen_record};
use crate::link::webrtc::records::new_tid;
use crate::text::causes;

impl From<AccountError> for DialError {
    fn from(error: AccountError) -> Self {
        let reason = format!("cannot use the account: {}", causes(&error));
        if error.may_pass() { Self::Passing(reason) } else { Self::Final(reason) }
    }
}

pub struct Announcer<'a> {
    host: &'a Host,
    account: &'a Account,
    repos: Repos,
    listen: tokio::sync::OnceCell<StrongRef>,
}

impl<'a> Announcer<'a> {
    pub fn new(host: &'a Host, account: &'a Account) -> reqwest::Result<Self> {
        let repos = Repos::new(Resolver::new(host.directory.clone(), &host.roots)?, &host.roots)?;
        Ok(Self { host, account, repos, listen: Default::default() })
    }

    pub async fn dial(&self, client: &reqwest::Client) -> Result<HostLink, DialError> {
        #[derive(Deserialize)]
        struct Description {
            peer: Did,
        }
        let (url, own) = (self.host.relay.endpoint(PATH), self.account.did());
        let malformed = || DialError::Passing("the relay's reply is malformed".into());
        let describe =
            async { read_json(expect(StatusCode::OK, client.get(url.clone())).await?).await.ok_or_else(malformed) };
        let Description { peer } = in_time(describe).await?;
        let listen = self.listen.get_or_try_init(|| self.announce()).await?;
        let (session, offer, rkey) =
            (Session::new(own, listen.clone()), Box::pin(Offer::new(is_loopback(&url))).await?, new_tid());
        let offered = self.account.put_record(COLLECTION, &rkey, &session.record("offer", &peer, &offer.sdp)).await?;

        let exchange = async {
            let token = self.account.service_token(&self.host.relay.audience(), COLLECTION).await?;
            let body = References { ingress: vec![offered] };
            let request = client.post(self.host.with_policy(url)).bearer_auth(token).json(&body);
            let reply: References = read_json(expect(StatusCode::OK, request).await?).await.ok_or_else(malformed)?;
            reply
                .answer(&self.repos, &session, own, &peer)
                .await
                .map_err(|denial| DialError::Passing(denial.to_string()))
        };
        let answer = in_time(exchange).await;
        // The offer is no longer needed, and shows this machine's addresses to anyone.
        if let Err(error) = self.account.delete_record(COLLECTION, &rkey).await {
            tracing::warn!("cannot delete the offer: {}", causes(&error));
        }
        connect_webrtc(offer, answer?).await
    }

    /// The listen record. One that is there is kept, so that references to it stay good.
    async fn announce(&self) -> Result<StrongRef, DialError> {
        let (own, wanted) = (self.account.did(), listen_record(self.account.did()));
        let uri = crate::identity::AtUri::new(own, COLLECTION, LISTEN_RKEY)
            .map_err(|error| DialError::Final(error.to_string()))?;
        let existing =
            self.repos.get(&uri).await.map_err(|error| DialError::Passing(format!("cannot read {uri}: {error}")))?;
        let listen =
            match existing.filter(|record| ["mode", "id"].iter().all(|name| record.value[name] == wanted[name])) {
                Some(record) => StrongRef { uri, cid: record.cid },
                None => self.account.put_record(COLLECTION, LISTEN_RKEY, &wanted).await?,
            };
        (self.host.on_event)(Event::Announced(listen.clone()));
        Ok(listen)
    }
}
