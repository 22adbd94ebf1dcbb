//! Whom outbound TLS connections trust.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ConfigBuilder, ConfigSide, RootCertStore, WantsVerifier, WantsVersions};

use crate::atproto::{AddressGuard, Names};
use crate::files::{self, FileError};

/// A machine with no certificate store can still use plain HTTP and a private CA.
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(store)
});

/// A certificate or key that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TlsError {
    /// The file could not be read.
    #[error(transparent)]
    File(#[from] FileError),
    /// What it holds is wrong.
    #[error("{}: {}", .0.display(), .1)]
    Contents(std::path::PathBuf, String),
}

/// The certificate authorities to trust: the system's, and any that are added.
#[derive(Debug, Clone, Default)]
pub struct Roots(Option<Arc<RootCertStore>>);

impl Roots {
    /// Also trusts the certificates in a PEM file.
    pub fn with_file(mut self, path: &Path) -> Result<Self, TlsError> {
        for certificate in read_certificates(path)? {
            let unusable = |error: rustls::Error| TlsError::Contents(path.into(), error.to_string());
            Arc::make_mut(self.0.get_or_insert_with(|| SYSTEM_ROOTS.clone())).add(certificate).map_err(unusable)?;
        }
        Ok(self)
    }

    /// No roots for plain HTTP: reading the system's takes longer than a whole local call.
    pub(crate) fn for_scheme(&self, scheme: &str) -> Self {
        if scheme == "http" { Self(Some(Arc::new(RootCertStore::empty()))) } else { self.clone() }
    }

    pub(crate) fn client_config(&self) -> ClientConfig {
        let roots = self.0.clone().unwrap_or_else(|| SYSTEM_ROOTS.clone());
        with_provider(ClientConfig::builder_with_provider).with_root_certificates(roots).with_no_client_auth()
    }

    pub(crate) fn http_client(&self, guard: AddressGuard) -> reqwest::ClientBuilder {
        reqwest::Client::builder()
            .tls_backend_preconfigured(self.client_config())
            .dns_resolver(Names::new(guard))
            .user_agent(concat!("keyrelay/", env!("CARGO_PKG_VERSION")))
    }
}

/// The certificates in a PEM file; at least one.
pub(crate) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    match CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(TlsError::Contents(path.into(), "expected whole PEM blocks that start BEGIN CERTIFICATE".into())),
    }
}

/// The text of a PEM file. One joined with `cat` may lack a line break, or have a byte-order mark, at each seam.
pub(crate) fn read_pem(path: &Path) -> Result<String, FileError> {
    Ok(files::read_text(path)?.replace('\u{feff}', "").replace("----------BEGIN", "-----\n-----BEGIN"))
}

/// Names the provider, since a program that uses this library may link another one too.
pub(crate) fn with_provider<Side: ConfigSide>(
    builder: fn(Arc<CryptoProvider>) -> ConfigBuilder<Side, WantsVersions>,
) -> ConfigBuilder<Side, WantsVerifier> {
    let builder = builder(Arc::new(aws_lc_rs::default_provider()));
    builder.with_safe_default_protocol_versions().expect("aws-lc-rs has TLS 1.2 and 1.3")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_chain_is_whole_however_it_was_joined() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for seam in ["\n", "", "\r\n\u{feff}", "\u{feff}"] {
            std::fs::write(&file, ["-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----"; 2].join(seam))
                .unwrap();
            assert_eq!(super::read_certificates(file.path()).unwrap().len(), 2, "{seam:?}");
        }
    }
}
