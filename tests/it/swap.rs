//! What a deployment relies on: the deployed relay's command line, readiness, PROXY headers, and `doctor`.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use keyrelay::exchange::respond;
use keyrelay::host::Host;
use keyrelay::identity::Grant;
use testkit::deployed::{self, DeployedHost};
use testkit::process::Process;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixDatagram, UnixStream};

use crate::commands::{KEYRELAY, SERVE, finished};
use crate::support::*;

/// All that comes back, which is nothing if the relay hangs up.
async fn exchange(
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    start: &[u8],
    host: &str,
    path: &str,
) -> Result<String> {
    let head = format!("GET {path} HTTP/1.1\r\nhost: {host}\r\nx-forwarded-for: 10.6.6.6\r\nconnection: close\r\n\r\n");
    socket.write_all(&[start, head.as_bytes()].concat()).await?;
    let mut reply = String::new();
    _ = soon(socket.read_to_string(&mut reply)).await?;
    Ok(reply)
}

#[tokio::test]
async fn the_production_command_line_and_variables_work() -> Result<()> {
    let (folder, ask) = (tempfile::tempdir()?, testkit::http::free_address()?);
    let [socket, caddy, notify] = ["relay.sock", "caddy.sock", "notify"].map(|name| folder.path().join(name));
    let systemd = UnixDatagram::bind(&notify)?;
    drop(std::os::unix::net::UnixListener::bind(&socket)?);
    let line = format!(
        "serve --unix-socket {} --hostname xrpc.relay.test --ingress-relay-ask-listen {ask} --ingress-relay-caddy-admin-socket {} \
         --ingress-relay-caddy-custom-domains --ingress-relay-expire-sessions=false --ingress-relay-keepalive 5s \
         --ingress-relay-timeout 1m30s --admin-listen 127.0.0.1:0",
        socket.display(),
        caddy.display(),
    );
    let variables = [
        ("SERVICE_ID", "other"),
        ("PLC_URL", "http://127.0.0.1:1"),
        ("MAX_BODY_MIB", "8"),
        ("ADDITIONAL_HOSTS", "gate.lan,10.0.0.1"),
    ];
    let mut command = Command::new(KEYRELAY);
    command.args(line.split(' ')).env("NOTIFY_SOCKET", notify);
    let mut serve =
        Process::of(command.envs(variables.map(|(name, value)| (format!("SOCIALWEB_INGRESS_RELAY_{name}"), value))))?;
    let mut state = Vec::new();
    soon(systemd.recv_buf(&mut state)).await??;
    assert_eq!(state, b"READY=1\n");

    assert_eq!(std::fs::metadata(&socket)?.permissions().mode() & 0o777, 0o660);
    let get = async |host, path| exchange(UnixStream::connect(&socket).await?, b"", host, path).await;
    assert!(get("xrpc.relay.test", "/xrpc/_health").await?.contains(keyrelay::VERSION));
    assert!(get("gate.lan", "/.well-known/did.json").await?.contains("\"#other\""));
    assert!(exchange(testkit::http::connect(ask).await?, b"", "", "/check?domain=a.test").await?.contains(" 403 "));
    assert!(finished(&format!("{SERVE} --unix-socket {}", socket.display()), 1).await?.err().contains("--unix-socket"));
    serve.terminate()?;
    assert_eq!((serve.exit_code().await?, socket.exists()), (0, false));
    Ok(())
}

#[tokio::test]
async fn conflicts_are_reported_together() -> Result<()> {
    let flags = "--acme-directory https://127.0.0.1:1 --proxy-protocol --caddy-custom-domains";
    let error = finished(&format!("{SERVE} {flags}"), 1).await?.err();
    for needed in ["--state-dir", "--trusted-proxies", "--caddy-admin-socket", "three or more labels"] {
        assert!(error.contains(needed), "{error}");
    }
    Ok(())
}

#[tokio::test]
async fn a_link_can_be_made_to_end_with_its_token() -> Result<()> {
    let (relay, key) = (TestRelay::with(|settings| settings.expire_sessions = true).await?, new_key());
    let query = deployed::link_query(&key, &deployed::registration(relay.address, &key).await?, &[]);
    let grant = Grant {
        issuer: key.did_key().as_str(),
        audience: "did:web:localhost",
        method: deployed::SUBSCRIBE,
        lifetime: ms(2000),
    };
    let mut host = DeployedHost::open(relay.address, &format!("{query}&service_auth={}", grant.sign(&key))).await?;
    let ended = format!("{:#}", host.next("request").await.unwrap_err());
    assert!(ended.contains("1008") && ended.contains("service auth token expired"), "{ended}");
    Ok(())
}

#[tokio::test]
async fn a_trusted_proxy_must_begin_with_a_header_that_names_the_caller() -> Result<()> {
    let relay = TestRelay::with(|settings| {
        (settings.proxy_protocol, settings.trusted_proxies) = (true, vec!["127.0.0.2/32".parse().unwrap()]);
    })
    .await?;
    let key = new_key();
    let _host = RunningHost::connect(Host::new(relay.url(), key.clone()), async |request: keyrelay::Request| {
        respond(http::StatusCode::OK, format!("from {:?}", request.headers()["x-forwarded-for"]))
    })
    .await?;
    let send = async |from: &str, header: &[u8]| {
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(format!("{from}:0").parse()?)?;
        exchange(socket.connect(relay.address).await?, header, &name_of(&key), "/").await
    };
    let first = b"PROXY TCP4 192.0.2.7 127.0.0.1 1 2\r\n";
    let second = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\x7f\0\0\x01\0\x01\0\x02";
    for header in [&first[..], second] {
        assert!(send("127.0.0.2", header).await?.contains("from \"192.0.2.7\""));
    }
    assert_eq!(send("127.0.0.2", b"").await?, "");
    assert!(send("127.0.0.1", first).await?.contains(" 400 "));
    Ok(())
}

#[tokio::test]
async fn doctor_makes_round_trips_and_says_how_to_mend_what_fails() -> Result<()> {
    let report = async |relay: &TestRelay, code| {
        Ok::<_, anyhow::Error>(finished(&format!("doctor --relay {}", relay.url()), code).await?.out())
    };
    assert_eq!(report(&TestRelay::start().await?, 0).await?.matches("a verified callback took").count(), 3);
    assert!(
        report(&TestRelay::with(|it| it.webrtc_listen = None).await?, 0)
            .await?
            .contains("webrtc link: it is turned off")
    );
    assert!(
        report(&TestRelay::with(|it| it.allowed_dids = vec![new_key().did_key().into()]).await?, 1)
            .await?
            .contains("--key")
    );
    let misnamed =
        TestRelay::with(|it| (it.hostname, it.additional_hosts) = ("relay.test".into(), vec!["*".into()])).await?;
    let text = report(&misnamed, 1).await?;
    assert!(text.contains("it calls itself did:web:relay.test") && text.contains("--hostname localhost"), "{text}");
    assert!(finished("completions fish", 0).await?.out().contains("relay-hostname"));
    Ok(())
}
