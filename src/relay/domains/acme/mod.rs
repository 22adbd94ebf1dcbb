//! Certificates from an ACME server: got on first use, stored, and renewed while their names are served.

mod order;
mod quota;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::order::{Authority, Issued};
use self::quota::FirstOrders;
use crate::exchange::BodyError;
use crate::identity::unix_time;
use crate::relay::cluster::Shared;
use crate::relay::registry::Session;
use crate::relay::{Settings, StartError, State, domains, stored};
use crate::text::causes;
use crate::tls::Roots;

const MAX_NAMES: usize = 10_000;
const ORDER_DEADLINE: Duration = Duration::from_secs(240);
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// For a new custom domain. Its next handshake starts over.
const MAX_FIRST_ATTEMPTS: u32 = 4;
const ACCOUNT_FILE: &str = "_account.json";

pub struct Acme {
    authority: Authority,
    folder: PathBuf,
    /// A name is here while a task keeps its certificate.
    names: Mutex<HashMap<String, watch::Sender<Option<Certificate>>>>,
    first_orders: FirstOrders,
}

#[derive(Clone)]
struct Certificate {
    pair: Arc<CertifiedKey>,
    /// Unix times. It is renewed after two thirds of its life.
    renew_at: f64,
    expiry: f64,
}

impl Certificate {
    fn parse(issued: &Issued) -> Result<Self, BodyError> {
        let chain = CertificateDer::pem_slice_iter(issued.chain.as_bytes()).collect::<Result<_, _>>()?;
        let pair = CertifiedKey::from_der(
            chain,
            PrivateKeyDer::from_pem_slice(issued.key.as_bytes())?,
            &aws_lc_rs::default_provider(),
        )?;
        let validity = x509_parser::parse_x509_certificate(pair.end_entity_cert()?)?.1.validity().clone();
        let [start, expiry] = [validity.not_before, validity.not_after].map(|time| time.timestamp() as f64);
        Ok(Self { pair: Arc::new(pair), renew_at: expiry - (expiry - start) / 3.0, expiry })
    }
}

impl Acme {
    pub fn open(settings: &Settings) -> Result<Option<Self>, StartError> {
        let (Some(directory), Some(state)) = (&settings.domains.acme_directory, &settings.state_dir) else {
            return Ok(None);
        };
        // A folder for each server, so that a staging server's certificates do not outlast the change to a real one.
        let folder = state.join("acme").join(directory.host_str().unwrap_or_default());
        let roots =
            settings.domains.acme_ca_file.iter().try_fold(Roots::default(), |roots, file| roots.with_file(file))?;
        let authority = Authority {
            directory: directory.clone(),
            email: settings.domains.acme_email.clone(),
            account_file: folder.join(ACCOUNT_FILE),
            client: crate::client::http_client(directory, &roots)?,
            account: Default::default(),
            challenges: Default::default(),
        };
        let names = Mutex::new(load_all(&folder)?);
        Ok(Some(Self { authority, folder, names, first_orders: FirstOrders::new() }))
    }

    /// Starts to keep the stored certificates, and one for the hostname if it `needs_own`.
    pub fn start(&self, relay: &Arc<State>, needs_own: bool) {
        let mut names = self.names.lock();
        if needs_own {
            names.entry(relay.settings.hostname.clone()).or_default();
        }
        names.iter().for_each(|(name, current)| spawn_keeper(relay, name, current));
    }

    pub fn challenge(&self, name: &str) -> Option<Arc<CertifiedKey>> {
        self.authority.challenges.lock().get(name).cloned()
    }

    /// For an order that another node has open.
    pub fn set_challenge(&self, name: &str, digest: Option<&[u8]>) -> Result<(), BodyError> {
        match digest {
            Some(digest) => self.authority.challenges.lock().insert(name.into(), order::proof(name, digest)?),
            None => self.authority.challenges.lock().remove(name),
        };
        Ok(())
    }

    /// Takes a certificate that another node has got, unless this one has a later one.
    pub fn adopt(&self, relay: &Arc<State>, name: &str, issued: &[u8]) -> Result<(), BodyError> {
        let issued: Issued = serde_json::from_slice(issued)?;
        let certificate = Certificate::parse(&issued)?;
        let mut names = self.names.lock();
        if certificate.expiry < unix_time() {
            return Ok(());
        }
        let is_new = !names.contains_key(name);
        let current = names.entry(name.into()).or_default();
        if current.borrow().as_ref().is_none_or(|own| own.expiry < certificate.expiry) {
            current.send_replace(Some(certificate));
            tokio::spawn(store(relay.clone(), self.file_of(name), issued));
        }
        if is_new {
            spawn_keeper(relay, name, current);
        }
        Ok(())
    }

    /// Waits for an order if there is no certificate yet, and starts one if the name may have one.
    pub async fn certificate(&self, relay: &Arc<State>, name: &str, asker: IpAddr) -> Option<Arc<CertifiedKey>> {
        let is_new = !self.names.lock().contains_key(name);
        let server = if is_new { Some(domains::server_of(relay, name, asker).await?) } else { None };
        let mut current = {
            let mut names = self.names.lock();
            if !names.contains_key(name)
                && names.len() < MAX_NAMES
                && server.is_some_and(|it| self.may_order(name, &it))
            {
                spawn_keeper(relay, name, names.entry(name.into()).or_default());
            }
            names.get(name)?.subscribe()
        };
        current.wait_for(Option::is_some).await.ok()?.as_ref().map(|certificate| certificate.pair.clone())
    }

    fn may_order(&self, name: &str, Session { admitted, .. }: &Session) -> bool {
        self.first_orders.allows(name, admitted.did().as_str(), admitted.domains.names().iter().any(|it| it == name))
    }

    fn file_of(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.json"))
    }

    async fn keep(&self, relay: &Arc<State>, name: &str, current: watch::Sender<Option<Certificate>>) {
        let (is_own, file) = (name == relay.settings.hostname, self.file_of(name));
        let mut failures = 0;
        loop {
            let (renew_at, expiry) = current.borrow().as_ref().map_or((0.0, 0.0), |it| (it.renew_at, it.expiry));
            if let Ok(wait) = Duration::try_from_secs_f64(renew_at - unix_time()) {
                // In steps, since the clock may be set meanwhile.
                sleep(wait.min(LONGEST_PAUSE)).await;
                continue;
            }
            // The first attempt at a new name was counted when it was asked for.
            let is_counted = expiry > 0.0 || failures == 0;
            let is_wanted = is_own
                || domains::server_of(relay, name, Ipv4Addr::UNSPECIFIED.into())
                    .await
                    .is_some_and(|server| is_counted || self.may_order(name, &server));
            if is_wanted && has_turn(relay, name).await {
                let outcome = self.renew(relay, name, &file).await;
                relay.metrics.count_order(outcome.is_ok());
                match outcome {
                    Ok(certificate) => {
                        tracing::info!(name, "got a certificate");
                        current.send_replace(Some(certificate));
                        failures = 0;
                        sleep(FIRST_PAUSE).await;
                        continue;
                    }
                    Err(error) => relay.faults.log("CertificateNotIssued", &format!("{name}: {}", causes(&*error))),
                }
            }
            failures += 1;
            sleep(FIRST_PAUSE.saturating_mul(4u32.saturating_pow(failures - 1)).min(LONGEST_PAUSE)).await;
            if !is_own && expiry < unix_time() && failures >= MAX_FIRST_ATTEMPTS {
                _ = tokio::fs::remove_file(file).await;
                if let Some(cluster) = relay.cluster.as_ref().filter(|_| expiry > 0.0) {
                    _ = cluster.share(Shared::Certificate, name, None).await;
                }
                return drop(self.names.lock().remove(name));
            }
        }
    }

    async fn renew(&self, relay: &Arc<State>, name: &str, file: &Path) -> Result<Certificate, BodyError> {
        let issued = timeout(ORDER_DEADLINE, self.authority.order(name, relay.cluster.as_ref())).await;
        self.authority.challenges.lock().remove(name);
        if let Some(cluster) = &relay.cluster {
            _ = cluster.share(Shared::Challenge, name, None).await;
            if let Ok(Ok(issued)) = &issued
                && let Err(error) = cluster.share(Shared::Certificate, name, Some(&serde_json::to_vec(issued)?)).await
            {
                relay.faults.log("CertificateNotShared", &causes(&*error));
            }
        }
        let issued = issued??;
        let certificate = Certificate::parse(&issued)?;
        store(relay.clone(), file.into(), issued).await;
        Ok(certificate)
    }
}

/// A certificate that cannot be stored is used even so: ordering it again would run into the server's limits.
async fn store(relay: Arc<State>, file: PathBuf, issued: Issued) {
    if let Err(error) = stored::save(file, &issued).await {
        relay.faults.log("CertificateNotStored", &causes(&error));
    }
}

/// In a cluster, one node a minute may order a name.
async fn has_turn(relay: &State, name: &str) -> bool {
    let Some(cluster) = &relay.cluster else { return true };
    cluster.spend(format!("{name} {}", unix_time() as u64 / 60).as_bytes()).await.is_ok()
}

fn spawn_keeper(relay: &Arc<State>, name: &str, current: &watch::Sender<Option<Certificate>>) {
    let (relay, name, current) = (relay.clone(), name.to_owned(), current.clone());
    tokio::spawn(async move {
        if let Some(acme) = &relay.acme {
            relay.draining.run_until_cancelled(acme.keep(&relay, &name, current)).await;
        }
    });
}

fn load_all(folder: &Path) -> Result<HashMap<String, watch::Sender<Option<Certificate>>>, StartError> {
    let unreadable = |error: std::io::Error| StartError::State(folder.into(), error.to_string());
    let mut names = HashMap::new();
    for entry in std::fs::create_dir_all(folder).and_then(|()| folder.read_dir()).map_err(unreadable)? {
        let file = entry.map_err(unreadable)?.path();
        let name =
            file.file_name().and_then(|name| crate::settings::hostname(name.to_str()?.strip_suffix(".json")?).ok());
        if let Some(name) = name
            && let Some(issued) = stored::load(&file)?
        {
            let certificate =
                Certificate::parse(&issued).map_err(|error| StartError::State(file, error.to_string()))?;
            names.insert(name, watch::Sender::new(Some(certificate)));
        }
    }
    Ok(names)
}
