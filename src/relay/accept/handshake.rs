//! What comes before HTTP on a public connection: a proxy's PROXY header, and TLS with the right certificate.

use std::io;
use std::sync::Arc;

use proxy_header::io::ProxiedStream;
use rustls::ServerConfig;
use rustls::server::Acceptor;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::LazyConfigAcceptor;

use super::listener::Peer;
use crate::exchange::Socket;
use crate::relay::turns::Lane;
use crate::tls::with_provider;

const ACME_PROTOCOL: &[u8] = b"acme-tls/1";

/// The part of a TLS configuration that all names share, the session cache included.
pub struct Tls(ServerConfig);

#[derive(Debug)]
struct NoCertificate;

impl rustls::server::ResolvesServerCert for NoCertificate {
    fn resolve(&self, _: rustls::server::ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        None
    }
}

impl Tls {
    pub fn new() -> Self {
        let config = with_provider(ServerConfig::builder_with_provider).with_no_client_auth();
        Self(config.with_cert_resolver(Arc::new(NoCertificate)))
    }

    /// Nothing if it was an ACME server's validation.
    async fn accept(&self, peer: &Peer, socket: Socket) -> io::Result<Option<(Socket, bool)>> {
        let (relay, start) = (&peer.relay, LazyConfigAcceptor::new(Acceptor::default(), socket).await?);
        let name = start.client_hello().server_name().unwrap_or(&relay.settings.hostname).to_owned();
        let is_validation =
            start.client_hello().alpn().is_some_and(|mut offered| offered.any(|it| it == ACME_PROTOCOL));
        let files = relay.certificates.as_ref();
        let certificate = match &relay.acme {
            Some(acme) if is_validation => acme.challenge(&name),
            Some(acme) if !files.is_some_and(|files| files.cover(&name)) => {
                acme.certificate(relay, &name, peer.address).await
            }
            _ => None,
        };
        let mut config = self.0.clone();
        if let Some(certificate) = certificate.or_else(|| files.map(|files| files.current())) {
            config.cert_resolver = Arc::new(SingleCertAndKey::from(certificate));
        }
        config.alpn_protocols =
            if is_validation { vec![ACME_PROTOCOL.into()] } else { vec![b"h2".into(), b"http/1.1".into()] };
        relay.turns.wait(Lane::TlsHandshake).await;
        let socket = start.into_stream(Arc::new(config)).await?;
        let is_http2 = socket.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((!is_validation).then(|| (Box::new(socket) as Socket, is_http2)))
    }
}

/// The socket that HTTP is spoken on, and whether that is HTTP/2.
pub async fn greet(
    peer: &mut Peer,
    mut socket: Socket,
    has_proxy_header: bool,
    tls: Option<Arc<Tls>>,
) -> Option<(Socket, bool)> {
    if has_proxy_header {
        let read = read_proxy_header(peer, socket).await;
        socket = read.inspect_err(|error| peer.relay.faults.log("BadProxyHeader", &error.to_string())).ok()?;
    }
    let Some(tls) = tls else { return Some((socket, false)) };
    tls.accept(peer, socket)
        .await
        .inspect_err(|error| peer.relay.faults.log("TlsHandshakeFailed", &error.to_string()))
        .ok()?
}

/// Reads the header, and makes `peer` the party that it names. A proxy's own health check names none.
async fn read_proxy_header(peer: &mut Peer, socket: Socket) -> io::Result<Socket> {
    let socket = ProxiedStream::create_from_tokio(socket, Default::default()).await?;
    if let Some(addresses) = socket.proxy_header().proxied_address() {
        *peer = Peer::new(&peer.relay, addresses.source.ip(), peer.uses_tls);
    }
    Ok(Box::new(socket))
}
