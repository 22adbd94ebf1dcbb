//! The relay's TLS certificate, reloaded when its files change.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use rustls::client::verify_server_name;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;

use crate::relay::admin::faults::FaultLog;
use crate::text::causes;
use crate::tls::{TlsError, read_certificates, read_pem};

/// Reading the files again sees every way of replacing them, swapped symbolic links included.
const RELOAD_EVERY: Duration = Duration::from_secs(1);

pub struct Certificates {
    chain_file: PathBuf,
    key_file: PathBuf,
    current: RwLock<Arc<CertifiedKey>>,
}

impl Certificates {
    pub fn load(chain_file: &Path, key_file: &Path) -> Result<Arc<Self>, TlsError> {
        let current = RwLock::new(read_pair(chain_file, key_file)?);
        Ok(Arc::new(Self { chain_file: chain_file.into(), key_file: key_file.into(), current }))
    }

    pub fn current(&self) -> Arc<CertifiedKey> {
        self.current.read().clone()
    }

    pub fn cover(&self, name: &str) -> bool {
        let current = self.current();
        let leaf = current.end_entity_cert().and_then(ParsedCertificate::try_from).ok();
        leaf.zip(name.try_into().ok()).is_some_and(|(leaf, name)| verify_server_name(&leaf, &name).is_ok())
    }

    /// Open connections keep what they have. A pair that cannot be used leaves the old one in place.
    pub async fn reload_on_change(self: &Arc<Self>, faults: &FaultLog) -> Infallible {
        loop {
            tokio::time::sleep(RELOAD_EVERY).await;
            let this = self.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || this.reload()).await {
                faults.log("CertificateNotReloaded", &causes(&error));
            }
        }
    }

    fn reload(&self) -> Result<(), TlsError> {
        if read_certificates(&self.chain_file)? != self.current.read().cert {
            *self.current.write() = read_pair(&self.chain_file, &self.key_file)?;
            tracing::info!("loaded the new certificate in {}", self.chain_file.display());
        }
        Ok(())
    }
}

fn read_pair(chain_file: &Path, key_file: &Path) -> Result<Arc<CertifiedKey>, TlsError> {
    let chain = read_certificates(chain_file)?;
    let key = PrivateKeyDer::from_pem_slice(read_pem(key_file)?.as_bytes())
        .map_err(|_| TlsError::Contents(key_file.into(), "expected an unencrypted PEM private key".into()))?;
    let pair = CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => TlsError::Contents(
            key_file.into(),
            format!("it is not the key of the first certificate in {}", chain_file.display()),
        ),
        rustls::Error::InvalidCertificate(_) => TlsError::Contents(chain_file.into(), error.to_string()),
        other => TlsError::Contents(key_file.into(), other.to_string()),
    });
    pair.map(Arc::new)
}
