//! One suite for every link: a caller sees what it would see talking to the origin itself.
//!
//! The relay and `expose` run as programs, so that at the end each can be seen to hold nothing.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, bail};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper_util::rt::TokioIo;
use keyrelay::exchange::{BodyError, respond};
use keyrelay::{Body, Request, Response};
use testkit::cluster::Nats;
use testkit::http::{Server, metric};
use testkit::process::Process;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc};
use tokio_websockets::{ClientBuilder, Message, ServerBuilder};

use crate::commands::{SERVE, keyrelay};
use crate::support::*;

pub fn frames(frames: impl futures_util::Stream<Item = Result<Frame<Bytes>, BodyError>> + Send + 'static) -> Body {
    Body::stream(StreamBody::new(frames))
}

fn data(text: &'static str) -> Result<Frame<Bytes>, BodyError> {
    Ok(Frame::data(text.into()))
}

fn trailer() -> Result<Frame<Bytes>, BodyError> {
    Ok(Frame::trailers(HeaderMap::from_iter([("x-sum".parse()?, "7".parse()?)])))
}

/// Adds a permit when it is dropped.
struct Abandoned(Arc<Semaphore>);

impl Drop for Abandoned {
    fn drop(&mut self) {
        self.0.add_permits(1);
    }
}

async fn origin(mut request: Request, abandoned: Arc<Semaphore>) -> Result<Response> {
    let reply = http::Response::builder().header("content-type", "text/plain");
    let path = request.uri().path().to_owned();
    Ok(match path.as_str() {
        "/echo" => reply.body(request.into_body())?,
        "/cookies" => reply.header("set-cookie", "a=1, b").header("set-cookie", "c=2").body("x".into())?,
        "/named" => reply.header("content-disposition", "inline; filename=\"é.txt\"".as_bytes()).body("x".into())?,
        "/gzip" => reply.header("content-encoding", "gzip").body(vec![0x1f, 0x8b, 0xff, 0].into())?,
        "/sized" => reply.header("content-length", 5).body("12345".into())?,
        "/204" | "/304" | "/418" => reply.status(&path[1..]).header("etag", "\"1\"").body("".into())?,
        "/trailers" => reply.header("trailer", "x-sum").body(frames(stream::iter([data("a"), trailer()])))?,
        "/refuse" => reply.status(413).body("too much".into())?,
        "/break" => {
            let broken = stream::once(tokio::time::sleep(ms(50))).map(|()| Err("broken".into()));
            reply.body(frames(stream::iter([data("part")]).chain(broken)))?
        }
        "/hang" | "/hang-in-body" => {
            let never = async move {
                let _signal = Abandoned(abandoned.clone());
                abandoned.add_permits(1);
                std::future::pending().await
            };
            reply.body(if path == "/hang" {
                never.await?
            } else {
                frames(stream::once(never).map(|_: Result<Body>| data("")))
            })?
        }
        _ if request.headers().contains_key("upgrade") => {
            let protocol = request.headers()["upgrade"].clone();
            let mut reply = reply.status(101).header("connection", "upgrade").header("upgrade", &protocol);
            if let Some(key) = request.headers().get("sec-websocket-key") {
                let hashed = [key.as_bytes(), b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat();
                let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA1_FOR_LEGACY_USE_ONLY, &hashed);
                reply = reply
                    .header("sec-websocket-accept", base64::Engine::encode(&base64::prelude::BASE64_STANDARD, hash));
            }
            tokio::spawn(converse(hyper::upgrade::on(&mut request), protocol == "websocket"));
            reply.header("sec-websocket-protocol", "chat").body("".into())?
        }
        _ => {
            let (head, body) = request.into_parts();
            let body = body.collect().await.ok().context("the body broke off")?;
            let shown = ["host", "x-list", "content-length", "authorization"]
                .map(|name| head.headers.get_all(name).iter().collect::<Vec<_>>());
            let trailers = body.trailers().cloned();
            reply.body(format!("{} {} {shown:?} {trailers:?} {:?}", head.method, head.uri, body.to_bytes()).into())?
        }
    })
}

/// As a WebSocket it greets, echoes one message and closes. Otherwise it answers once the caller has finished.
async fn converse(upgrade: hyper::upgrade::OnUpgrade, is_websocket: bool) -> Result<()> {
    let mut socket = TokioIo::new(upgrade.await?);
    if !is_websocket {
        let count = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?;
        return Ok(socket.write_all(format!("{count} bytes").as_bytes()).await?);
    }
    let mut socket = ServerBuilder::new().serve(socket);
    socket.send(Message::text(r#"{"seq": 1}"#)).await?;
    let message = socket.next().await.context("no message")??;
    socket.send(message).await?;
    socket.send(Message::close(Some(4001.try_into()?), "bye")).await?;
    Ok(socket.close().await?)
}

/// One way to the origin.
struct Way {
    address: SocketAddr,
    name: String,
    abandoned: Arc<Semaphore>,
}

impl Way {
    fn to(&self, method: &str, target: &str) -> http::request::Builder {
        http::Request::builder().method(method).uri(target).header("host", &self.name)
    }

    async fn see(&self, request: http::request::Builder, body: impl Into<Body>) -> Result<String> {
        let (mut head, body) = testkit::http::open(self.address, request.body(body.into())?).await?.into_parts();
        let body = soon(body.collect()).await?.map(|body| (body.trailers().cloned(), body.to_bytes())).ok();
        // The `json` link adds CORS.
        for name in ["date", "access-control-allow-origin", "connection"] {
            head.headers.remove(name);
        }
        let mut headers: Vec<_> = head.headers.iter().map(|(name, value)| (name.as_str(), value)).collect();
        headers.sort_by_key(|(name, _)| *name);
        let body = body.map(|(trailers, bytes)| {
            (
                trailers,
                bytes.len(),
                aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &bytes),
                bytes.slice(..bytes.len().min(400)),
            )
        });
        Ok(format!("{} {headers:?} {body:?}", head.status))
    }

    async fn raw(&self, request_line: &str, rest: &str) -> Result<TcpStream> {
        let mut socket = testkit::http::connect(self.address).await?;
        socket.write_all(format!("{request_line}\r\nhost: {}\r\n{rest}", self.name).as_bytes()).await?;
        Ok(socket)
    }

    async fn websocket(&self, target: &str) -> Result<String> {
        let builder = ClientBuilder::new().uri(&format!("ws://{}{target}", self.name))?;
        let (mut socket, _) = soon(builder.connect_on(testkit::http::connect(self.address).await?)).await??;
        socket.send(Message::binary(vec![0xff; 70_000])).await?;
        let show = |message: Result<Message, _>| {
            message.map(|it| (it.is_text(), it.as_payload().len(), Bytes::copy_from_slice(&it.as_payload()[..5]))).ok()
        };
        Ok(format!("{:?}", soon(socket.map(show).collect::<Vec<_>>()).await?))
    }

    /// What even the `json` link keeps.
    async fn text_cases(&self) -> Result<Vec<String>> {
        let large = "é\"\n".repeat(300_000);
        Ok(vec![
            self.see(self.to("GET", "/a%2Fb//c/?q=%2B&r=2").header("authorization", "Basic x"), "").await?,
            self.see(self.to("PATCH", "/").header("content-type", "text/plain"), "{ \"n\": 1.0 }\r\n").await?,
            self.see(self.to("POST", "/echo"), large).await?,
            self.see(self.to("GET", "/cookies"), "").await?,
            self.see(self.to("GET", "/").header("x-list", "é".as_bytes()), "").await?,
            self.see(self.to("GET", "/named"), "").await?,
            self.see(self.to("HEAD", "/sized"), "").await?,
            self.see(self.to("GET", "/204"), "").await?,
            self.see(self.to("GET", "/304"), "").await?,
            self.see(self.to("DELETE", "/418"), "").await?,
            self.websocket("/xrpc/com.example.subscribe?cursor=1").await?,
        ])
    }

    async fn binary_cases(&self) -> Result<Vec<String>> {
        let noise: Vec<u8> = (0..3_000_000u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        let chunked = || frames(stream::iter([data("a"), data("bc"), trailer()]));
        Ok(vec![
            self.see(self.to("GET", "/?q=1+%2b&q=2&&").header("x-list", "1").header("x-list", &b"\xe9"[..]), "")
                .await?,
            self.see(self.to("OPTIONS", "*"), "").await?,
            self.see(self.to("OPTIONS", "/cors"), "").await?,
            self.see(self.to("GET", "/"), "a body").await?,
            self.see(self.to("GET", "/").header("transfer-encoding", "chunked"), chunked()).await?,
            self.see(self.to("POST", "/").header("trailer", "x-sum"), chunked()).await?,
            self.see(self.to("POST", "/echo"), noise.clone()).await?,
            self.see(self.to("GET", "/gzip").header("accept-encoding", "gzip"), "").await?,
            self.see(self.to("GET", "/trailers").header("te", "trailers"), "").await?,
            self.see(self.to("GET", "/break"), "").await?,
            self.websocket("/any/path").await?,
            self.early_refusal().await?,
            self.expectation("/").await?,
            self.expectation("/refuse").await?,
            self.duplex().await?,
            self.other_upgrade().await?,
            self.leaving("/hang").await?,
            self.leaving("/hang-in-body").await?,
        ])
    }

    async fn early_refusal(&self) -> Result<String> {
        let mut socket = self.raw("PUT /refuse HTTP/1.1", "content-length: 999999999\r\n\r\nstart").await?;
        status_line(&mut socket).await
    }

    async fn expectation(&self, path: &str) -> Result<String> {
        let mut socket =
            self.raw(&format!("PUT {path} HTTP/1.1"), "expect: 100-continue\r\ncontent-length: 2\r\n\r\n").await?;
        let first = status_line(&mut socket).await?;
        if !first.contains("100") {
            return Ok(first);
        }
        socket.write_all(b"hi").await?;
        Ok(first + &status_line(&mut socket).await?)
    }

    /// Each piece comes back before the next is sent.
    async fn duplex(&self) -> Result<String> {
        let (pieces, mut queue) = mpsc::channel(1);
        let body = frames(stream::poll_fn(move |cx| queue.poll_recv(cx)));
        let mut echo = testkit::http::open(self.address, self.to("POST", "/echo").body(body)?).await?.into_body();
        let mut seen = String::new();
        for piece in ["one", "two"] {
            pieces.send(data(piece)).await.ok().context("the upload ended")?;
            seen += &format!("{:?}", soon(echo.frame()).await?.map(Result::ok));
        }
        drop(pieces);
        Ok(format!("{seen} {:?}", soon(echo.read(10)).await?.ok()))
    }

    async fn other_upgrade(&self) -> Result<String> {
        let mut socket = self.raw("GET /raw HTTP/1.1", "connection: upgrade\r\nupgrade: count/1\r\n\r\nearly").await?;
        let mut seen = status_line(&mut socket).await?;
        socket.write_all(&[0; 100_000]).await?;
        socket.shutdown().await?;
        soon(socket.read_to_string(&mut seen)).await??;
        Ok(seen)
    }

    async fn leaving(&self, path: &str) -> Result<String> {
        let socket = self.raw(&format!("GET {path} HTTP/1.1"), "\r\n").await?;
        soon(self.abandoned.acquire()).await??.forget();
        drop(socket);
        soon(self.abandoned.acquire()).await.context("the origin was not told")??.forget();
        Ok("the origin saw the caller leave".into())
    }
}

/// Reads one head, and returns its first line.
pub async fn status_line(socket: &mut TcpStream) -> Result<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(soon(socket.read_u8()).await??);
    }
    Ok(String::from_utf8(head)?.lines().next().unwrap_or_default().to_owned())
}

fn descriptors(process: &Process) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", process.child.id())).map_or(0, Iterator::count)
}

/// With `nats`, callers come to another node than the host does.
async fn compare(transport: &str, serve_flags: &str, nats: Option<&Nats>) -> Result<()> {
    let abandoned = Arc::new(Semaphore::new(0));
    let signal = abandoned.clone();
    let server = Server::start(move |request| {
        let answer = origin(request, signal.clone());
        async { answer.await.unwrap_or_else(|error| respond(StatusCode::BAD_REQUEST, error.to_string())) }
    });
    let server = server.await?;
    let cluster_flags = nats.map(|nats| format!(" --cluster-listen 127.0.0.1:0 {}", nats.flags())).unwrap_or_default();
    let start = || keyrelay(&format!("{SERVE} --reconnect-grace 0s{serve_flags}{cluster_flags}"));
    let (serve, far) = (start()?, nats.map(|_| start()).transpose()?);
    let (address, url) =
        (serve.said("listening on").await?.parse()?, far.as_ref().unwrap_or(&serve).said("--relay").await?);
    let admin = serve.said("metrics are at http://").await?.trim_end_matches("/metrics").parse()?;
    for node in far.iter().flat_map(|far| [far, &serve]) {
        node.said("connected to the node").await?;
    }
    let tasks_at_start = metric(admin, "keyrelay_tasks").await?;
    let mut expose = keyrelay(&format!("expose {} --transport {transport} --relay {url}", server.address))?;
    let name = expose.line(0).await?.replace("http://", "");
    let holdings = async || {
        let mut held = vec![descriptors(&serve) as f64, descriptors(&expose) as f64];
        for gauge in ["keyrelay_queued_bytes", "keyrelay_open_requests"] {
            held.push(metric(admin, gauge).await.unwrap());
        }
        held
    };
    let at_start = holdings().await;

    let [direct, relayed] =
        [server.address, address].map(|address| Way { address, name: name.clone(), abandoned: abandoned.clone() });
    let mut pairs = vec![(direct.text_cases().await?, relayed.text_cases().await?)];
    if transport != "json" {
        pairs.push((direct.binary_cases().await?, relayed.binary_cases().await?));
    }
    let pairs = pairs.into_iter().flat_map(|(direct, relayed)| direct.into_iter().zip(relayed));
    let differing: Vec<_> = pairs.filter(|(direct, relayed)| direct != relayed).collect();
    assert!(differing.is_empty(), "{differing:#?}");

    let is_back = async || holdings().await.iter().zip(&at_start).all(|(now, before)| now <= before);
    if until("the baseline", is_back).await.is_err() {
        bail!("began with {at_start:?}, and ended with {:?}", holdings().await);
    }
    expose.terminate()?;
    assert_eq!(expose.exit_code().await?, 0);
    until("the relay's tasks to end", async || metric(admin, "keyrelay_tasks").await.unwrap() <= tasks_at_start).await
}

#[tokio::test]
async fn over_json() -> Result<()> {
    compare("json", "", None).await
}

#[tokio::test]
async fn over_h2() -> Result<()> {
    compare("h2", "", None).await
}

#[tokio::test]
async fn over_webrtc() -> Result<()> {
    compare("webrtc", " --webrtc-listen 127.0.0.1:0", None).await
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn through_a_hop() -> Result<()> {
    for transport in ["json", "h2", "webrtc"] {
        compare(transport, " --webrtc-listen 127.0.0.1:0", Some(&Nats::start().await?)).await.context(transport)?;
    }
    Ok(())
}
