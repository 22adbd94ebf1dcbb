//! What is derived from the cluster's secret.

use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::hmac;
use aws_lc_rs::signature::Ed25519KeyPair;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::exchange::BodyError;
use crate::files::FileError;
use crate::secret::SharedSecret;
use crate::tls::with_provider;

/// Anyone who reaches the port sees a public key to test guesses against.
const MIN_SECRET_LEN: usize = 16;

pub struct Keys {
    pub nonces: hmac::Key,
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
    sealing: RandomizedNonceKey,
}

/// The name in a node's certificate, so that a later node at its address is not taken for it.
pub fn tls_name(id: &str) -> String {
    format!("{id}.node")
}

impl Keys {
    pub fn derive(file: &Path, id: &str) -> Result<Self, FileError> {
        let secret = SharedSecret::read(file)?;
        Self::from_secret(secret.reveal(), id)
            .map_err(|error| FileError::Read(file.into(), std::io::Error::other(error)))
    }

    /// All nodes sign their certificates with one key, and trust that key alone.
    fn from_secret(secret: &str, id: &str) -> Result<Self, BodyError> {
        if secret.len() < MIN_SECRET_LEN {
            return Err("a cluster's secret needs 16 characters or more; make one with: openssl rand -hex 32".into());
        }
        let root = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        let [nonces, tls, sealing] = ["nonces", "tls", "sealing"].map(|purpose| hmac::sign(&root, purpose.as_bytes()));

        let key = PrivateKeyDer::Pkcs8(
            Ed25519KeyPair::from_seed_unchecked(tls.as_ref())?.to_pkcs8v1()?.as_ref().to_vec().into(),
        );
        let certificate =
            rcgen::CertificateParams::new([tls_name(id)])?.self_signed(&rcgen::KeyPair::try_from(&key)?)?;
        let (chain, mut roots) = (vec![certificate.der().clone()], RootCertStore::empty());
        roots.add(certificate.into())?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), default_provider().into()).build()?;
        let server = with_provider(ServerConfig::builder_with_provider).with_client_cert_verifier(verifier);
        let client = with_provider(ClientConfig::builder_with_provider).with_root_certificates(roots);
        Ok(Self {
            nonces: hmac::Key::new(hmac::HMAC_SHA256, nonces.as_ref()),
            acceptor: Arc::new(server.with_single_cert(chain.clone(), key.clone_key())?).into(),
            connector: Arc::new(client.with_client_auth_cert(chain, key)?).into(),
            sealing: RandomizedNonceKey::new(&AES_256_GCM, sealing.as_ref())?,
        })
    }

    /// So that certificates' keys are not in NATS in the clear.
    pub fn seal(&self, value: &[u8]) -> Result<Vec<u8>, BodyError> {
        let mut sealed = value.to_vec();
        let nonce = self.sealing.seal_in_place_append_tag(Aad::empty(), &mut sealed)?;
        Ok([nonce.as_ref(), &sealed[..]].concat())
    }

    pub fn unseal(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, sealed) = sealed.split_first_chunk::<NONCE_LEN>()?;
        Some(self.sealing.open_in_place(Nonce::from(nonce), Aad::empty(), &mut sealed.to_vec()).ok()?.to_vec())
    }
}
