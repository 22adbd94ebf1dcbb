//! The relay with a certificate of its own.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use http::StatusCode;
use hyper_util::rt::{TokioExecutor, TokioIo};
use keyrelay::exchange::respond;
use keyrelay::host::Host;
use keyrelay::identity::SecretKey;
use keyrelay::tls::Roots;
use keyrelay::{Body, Request};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use crate::commands::{SERVE, finished};
use crate::support::*;

struct Files {
    chain: PathBuf,
    key: PathBuf,
    _folder: tempfile::TempDir,
}

impl Files {
    fn new(host: &SecretKey) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let files =
            Self { chain: folder.path().join("chain.pem"), key: folder.path().join("key.pem"), _folder: folder };
        files.renew(host).map(|()| files)
    }

    fn renew(&self, host: &SecretKey) -> Result<()> {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned(), name_of(host)])?;
        fs::write(&self.chain, made.cert.pem().replace('\n', "\r\n"))?;
        Ok(fs::write(&self.key, made.signing_key.serialize_pem())?)
    }

    /// Connects, trusting only what the chain file holds now.
    fn connector(&self) -> Result<impl AsyncFn(&TestRelay) -> Result<TlsStream<TcpStream>> + use<>> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(&self.chain)?)?;
        let config =
            rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let mut config =
            config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![b"h2".into()];
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        Ok(async move |relay: &TestRelay| {
            Ok(connector.connect("localhost".try_into()?, testkit::http::connect(relay.address).await?).await?)
        })
    }
}

#[tokio::test]
async fn certificates_change_under_a_live_link_and_callers_may_speak_http2() -> Result<()> {
    let key = new_key();
    let files = Files::new(&key)?;
    let relay = TestRelay::with(|it| {
        (it.tls_cert_file, it.tls_key_file) = (Some(files.chain.clone()), Some(files.key.clone()))
    })
    .await?;
    let url = format!("https://localhost:{}", relay.address.port());
    let host = Host::new(url.parse().unwrap(), key.clone()).roots(Roots::default().with_file(&files.chain)?);
    let mut host = RunningHost::connect(host, async |request: Request| {
        let seen =
            ["host", "cookie", "x-forwarded-proto"].map(|name| request.headers()[name].to_str().unwrap().to_owned());
        respond(StatusCode::OK, seen.join("|"))
    })
    .await?;

    let with_first = files.connector()?;
    fs::write(&files.chain, "half a file")?;
    tokio::time::sleep(ms(1200)).await;
    with_first(&relay).await?;
    files.renew(&key)?;
    let with_second = files.connector()?;
    until("the new certificate", async || with_second(&relay).await.is_ok()).await?;

    let socket = TokioIo::new(with_second(&relay).await?);
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await?;
    let _connection = Task::spawn(connection);
    let request =
        http::Request::get(format!("https://{}/", name_of(&key))).header("cookie", "a=1").header("cookie", "b=2");
    let reply = testkit::http::read(sender.send_request(request.body(Body::default())?).await?.map(Body::from)).await?;
    assert_eq!(reply.body(), &format!("{}|a=1; b=2|https", name_of(&key)));
    assert!(host.events.try_recv().is_err(), "the link was dropped");

    let call = format!("call {} submitBid --relay {url}", new_key().did_key());
    assert!(finished(&call, 1).await?.err().contains("certificate"));
    let call = format!("call {url} com.example.nothing --ca-file {}", files.chain.display());
    assert!(finished(&call, 1).await?.err().contains("404"));
    Ok(())
}

#[tokio::test]
async fn an_answer_that_an_http2_caller_leaves_unread_is_not_charged_for_ever() -> Result<()> {
    let key = new_key();
    let files = Files::new(&key)?;
    let relay = TestRelay::with(|it| {
        (it.tls_cert_file, it.tls_key_file) = (Some(files.chain.clone()), Some(files.key.clone()));
        it.timeouts.idle_timeout = ms(1000);
    })
    .await?;
    let url = format!("https://localhost:{}", relay.address.port());
    let host = Host::new(url.parse().unwrap(), key.clone()).roots(Roots::default().with_file(&files.chain)?);
    let _host = RunningHost::connect(host.transport(keyrelay::Transport::Json), async |request: Request| {
        respond(StatusCode::OK, "a".repeat(request.uri().path()[1..].parse().unwrap()))
    })
    .await?;
    let socket = files.connector()?(&relay).await?;
    let (mut caller, connection) =
        h2::client::Builder::new().initial_window_size(10).handshake::<_, bytes::Bytes>(socket).await?;
    let _connection = Task::spawn(connection);
    let mut get = |len: usize| {
        let request = http::Request::get(format!("https://{}/{len}", name_of(&key))).body(()).unwrap();
        caller.send_request(request, true).unwrap().0
    };
    let _unread = (get(100_000).await?, get(1_000_000).await?);
    assert!(relay.metric("keyrelay_queued_bytes").await >= 1_100_000.0);
    until("the charges to end", async || {
        // It keeps the connection in use.
        assert_eq!(get(1).await.unwrap().status(), 200);
        relay.metric("keyrelay_queued_bytes").await == 0.0
    })
    .await
}

#[tokio::test]
async fn a_bad_certificate_or_key_stops_the_start() -> Result<()> {
    let (one, other) = (Files::new(&new_key())?, Files::new(&new_key())?);
    for (chain, key, cause) in [
        (&one.chain, &other.key, "not the key of the first certificate"),
        (&one.key, &one.key, "BEGIN CERTIFICATE"),
        (&one.chain, &one.chain, "PEM private key"),
    ] {
        let flags = format!("--tls-cert-file {} --tls-key-file {}", chain.display(), key.display());
        let message = finished(&format!("{SERVE} {flags}"), 1).await?.err();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
