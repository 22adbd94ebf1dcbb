//! The programs that the relay is measured beside, with no log. Like the relay, HAProxy and rathole take a thread per core.

use std::net::SocketAddr;

use anyhow::Result;
use keyrelay::identity::Label;
use tempfile::NamedTempFile;
use testkit::http::free_address;
use testkit::process::Process;

use crate::Options;
use crate::certificate::Certificate;
use crate::subjects::{Subject, Tunnel};

fn config_file(text: &str) -> Result<(NamedTempFile, String)> {
    let file = NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    let path = file.path().display().to_string();
    Ok((file, path))
}

/// Keeps connections alive on both sides. With several labels it routes by name, and keeps connections for each, as a
/// relay must.
pub async fn haproxy(
    options: &Options,
    origin: SocketAddr,
    labels: &[Label],
    tls: Option<&Certificate>,
) -> Result<Subject> {
    let address = free_address()?;
    let tls = tls.map(|it| format!("ssl crt {} alpn h2,http/1.1", it.file.path().display())).unwrap_or_default();
    let route = match labels {
        [only] => format!("default_backend {only}.localhost"),
        _ => "use_backend %[req.hdr(host)]".to_owned(),
    };
    let backend = |label| format!("backend {label}.localhost\n server origin {origin} pool-purge-delay 600s\n");
    let (_file, path) = config_file(&format!(
        "global\n maxconn 8000\n\
         defaults\n mode http\n http-reuse always\n timeout connect 5s\n timeout client 600s\n timeout server 600s\n\
         frontend hop\n bind {address} {tls}\n {route}\n{}",
        labels.iter().map(backend).collect::<String>()
    ))?;
    Subject::start(options, "haproxy", &["-db", "-f", &path], address).await
}

/// With the `keepalive`, HTTP version and `Connection` lines that its upstream module's documentation asks for.
pub async fn nginx(options: &Options, origin: SocketAddr) -> Result<Subject> {
    let (address, folder) = (free_address()?, tempfile::tempdir()?);
    let folder = folder.path().display().to_string();
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let (_file, path) = config_file(&format!(
        "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 8000; }}
         http {{ access_log off; keepalive_requests 1000000; {}
           upstream origin {{ server {origin}; keepalive 128; keepalive_requests 1000000; }}
           server {{ listen {address};
             location / {{ proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection \"\"; }} }} }}",
        temporary.concat()
    ))?;
    Subject::start(options, "nginx", &["-p", &folder, "-e", "stderr", "-c", &path], address).await
}

/// Plain TCP with `nodelay`, as its documentation advises for latency.
pub async fn rathole(options: &Options, origin: SocketAddr) -> Result<Tunnel> {
    let (control, address) = (free_address()?, free_address()?);
    let (_file, path) = config_file(&format!(
        "[server]\nbind_addr = '{control}'\n[server.services.web]\ntoken = 't'\nnodelay = true\nbind_addr = '{address}'\n\
         [client]\nremote_addr = '{control}'\n[client.services.web]\ntoken = 't'\nnodelay = true\nlocal_addr = '{origin}'\n"
    ))?;
    let server = Subject::start(options, "rathole", &["--server", &path], control).await?;
    let client = Process::start("rathole", ["--client", &path])?;
    testkit::until("rathole's client", async || testkit::http::connect(address).await.is_ok()).await?;
    Ok(Tunnel { server: Subject { address, ..server }, client, label: testkit::new_key().did_key().label() })
}

pub async fn nats(options: &Options) -> Result<Subject> {
    let address = free_address()?;
    Subject::start(options, "nats-server", &["--addr", "127.0.0.1", "--port", &address.port().to_string()], address)
        .await
}
