//! One certificate from an ACME server, proven by TLS-ALPN-01.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use instant_acme::{
    Account, AccountCredentials, AuthorizationStatus, BodyWrapper, BytesResponse, ChallengeType, HttpClient,
    Identifier, NewAccount, NewOrder, OrderStatus, RetryPolicy,
};
use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs::sign::any_ecdsa_type;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use url::Url;

use crate::exchange::{Body, BodyError};
use crate::relay::cluster::{Cluster, Shared};
use crate::relay::stored;

const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(Duration::from_secs(90));
const MAX_REPLY_LEN: usize = 1 << 20;

/// A certificate and its key, in PEM.
#[derive(Serialize, Deserialize)]
pub struct Issued {
    pub chain: String,
    pub key: String,
}

pub struct Authority {
    pub directory: Url,
    pub email: Option<String>,
    pub account_file: PathBuf,
    pub client: reqwest::Client,
    pub account: OnceCell<Account>,
    /// What to show the ACME server's validation, by name, while an order is open.
    pub challenges: Mutex<HashMap<String, Arc<CertifiedKey>>>,
}

impl Authority {
    pub async fn order(&self, name: &str, cluster: Option<&Cluster>) -> Result<Issued, BodyError> {
        let account = self.account.get_or_try_init(|| self.open_account()).await?;
        let mut order = account.new_order(&NewOrder::new(&[Identifier::Dns(name.into())])).await?;
        let mut authorizations = order.authorizations();
        while let Some(authorization) = authorizations.next().await {
            let mut authorization = authorization?;
            if authorization.status != AuthorizationStatus::Valid {
                let mut challenge =
                    authorization.challenge(ChallengeType::TlsAlpn01).ok_or("TLS-ALPN-01 is not offered")?;
                let digest = challenge.key_authorization().digest().as_ref().to_vec();
                self.challenges.lock().insert(name.into(), proof(name, &digest)?);
                if let Some(cluster) = cluster {
                    // The validation may come to any node.
                    cluster.share(Shared::Challenge, name, Some(&digest)).await?;
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                challenge.set_ready().await?;
            }
        }
        if order.poll_ready(&POLLING).await? != OrderStatus::Ready {
            return Err("validation failed; the name must lead to this relay's port 443".into());
        }
        let key = order.finalize().await?;
        Ok(Issued { chain: order.poll_certificate(&POLLING).await?, key })
    }

    async fn open_account(&self) -> Result<Account, BodyError> {
        let builder = Account::builder_with_http(Box::new(Client(self.client.clone())));
        if let Some(credentials) = stored::load::<AccountCredentials>(&self.account_file)? {
            return Ok(builder.from_credentials(credentials).await?);
        }
        let contact = self.email.as_ref().map(|email| format!("mailto:{email}"));
        let contact = contact.as_deref();
        let new =
            NewAccount { contact: contact.as_slice(), terms_of_service_agreed: true, only_return_existing: false };
        let (account, credentials) = builder.create(&new, self.directory.to_string(), None).await?;
        stored::save(self.account_file.clone(), &credentials).await?;
        Ok(account)
    }
}

/// RFC 8737's self-signed certificate.
pub fn proof(name: &str, digest: &[u8]) -> Result<Arc<CertifiedKey>, BodyError> {
    let (key, mut params) = (rcgen::KeyPair::generate()?, rcgen::CertificateParams::new([name.to_owned()])?);
    params.custom_extensions.push(rcgen::CustomExtension::new_acme_identifier(digest));
    let signer = any_ecdsa_type(&PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
    Ok(Arc::new(CertifiedKey::new(vec![params.self_signed(&key)?.into()], signer)))
}

struct Client(reqwest::Client);

impl HttpClient for Client {
    fn request(
        &self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> BoxFuture<'static, Result<BytesResponse, instant_acme::Error>> {
        let client = self.0.clone();
        let exchange = async move {
            let (parts, body) = request.into_parts();
            let request = http::Request::from_parts(parts, Body::stream(body).read(MAX_REPLY_LEN).await?);
            let (parts, body) = http::Response::from(client.execute(request.try_into()?).await?).into_parts();
            Ok(BytesResponse { parts, body: Box::new(Body::stream(body).read(MAX_REPLY_LEN).await?) })
        };
        Box::pin(async move { exchange.await.map_err(instant_acme::Error::Other) })
    }
}
