//! A P-256 certificate for `localhost`, and clients that trust it.

use std::sync::Arc;

use anyhow::Result;
use rustls::client::Resumption;
use rustls::pki_types::CertificateDer;
use tempfile::NamedTempFile;
use tokio_rustls::TlsConnector;

pub struct Certificate {
    /// The certificate, then its key.
    pub file: NamedTempFile,
    der: CertificateDer<'static>,
}

impl Certificate {
    pub fn new() -> Result<Self> {
        let (made, file) = (rcgen::generate_simple_self_signed(["localhost".to_owned()])?, NamedTempFile::new()?);
        std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem())?;
        Ok(Self { file, der: made.cert.into() })
    }

    /// Each of its connections makes a full handshake.
    pub fn connector(&self, protocol: &str) -> Result<TlsConnector> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.der.clone())?;
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        // The one key exchange that every server here has.
        provider.kx_groups = vec![rustls::crypto::aws_lc_rs::kx_group::X25519];
        let config =
            rustls::ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let mut config = config.with_root_certificates(roots).with_no_client_auth();
        (config.alpn_protocols, config.resumption) = (vec![protocol.into()], Resumption::disabled());
        Ok(Arc::new(config).into())
    }
}
