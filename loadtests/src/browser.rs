//! A Chromium tab as a host.

use std::net::SocketAddr;

use anyhow::Result;
use keyrelay::Transport;
use keyrelay::identity::Label;
use testkit::http::Server;
use testkit::process::Process;

use crate::subjects::label_in;
use crate::workload::ANSWER;

const FLAGS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
    "--disable-features=WebRtcHideLocalIpsWithMdns",
    "--allow-loopback-in-peer-connection",
    "--enable-logging=stderr",
];

pub async fn start(relay: SocketAddr, transport: Transport) -> Result<(Label, Process)> {
    let relay = format!("http://localhost:{}", relay.port());
    let page = format!(
        r#"<!doctype html><script type="module">
        import {{ listen, temporaryKey }} from "{relay}/web/src/index.js";
        const headers = {{ "content-type": "application/json" }};
        const handler = async (request) => {{
          const isGood = request.headers.has("x-relay-caller") && (await request.json()).cid;
          return new Response('{ANSWER}', {{ headers, status: isGood ? 200 : 400 }});
        }};
        const host = await listen({{ relay: "{relay}", key: await temporaryKey(), handler, transport: "{transport}" }});
        console.log("listening at", host.url);
        </script>"#
    );
    let serve = move |_| std::future::ready(keyrelay::Response::new(page.clone().into()));
    let site = Server::start(serve).await?;
    let (url, as_root) = (site.url(), rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let browser = Process::start("chromium", FLAGS.into_iter().chain(as_root).chain([url.as_str()]))?;
    Ok((label_in(&browser.said("listening at ").await?)?, browser))
}
