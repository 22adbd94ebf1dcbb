//! A plain HTTP client and server.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use keyrelay::{Body, Handler, Request, Response};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::{Task, soon};

/// A response that has been read to its end.
pub type Reply = http::Response<Bytes>;

/// Opens a connection that sends small writes at once.
pub async fn connect(address: SocketAddr) -> Result<TcpStream> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Sends a request on a connection of its own, and returns when the response's head has come.
pub async fn open(address: SocketAddr, request: Request) -> Result<Response> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(connect(address).await?)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(soon(sender.send_request(request)).await??.map(Body::from))
}

/// Sends a request and reads the whole response.
pub async fn send(address: SocketAddr, request: Request) -> Result<Reply> {
    read(open(address, request).await?).await
}

/// Reads a response to its end.
pub async fn read(response: Response) -> Result<Reply> {
    let (head, body) = response.into_parts();
    Ok(Reply::from_parts(head, soon(body.read(usize::MAX)).await?.map_err(|error| anyhow!(error))?))
}

/// Every series on a relay's admin listener, with its value.
pub async fn metrics(admin: SocketAddr) -> Result<HashMap<String, f64>> {
    let reply = send(admin, http::Request::get("/metrics").body(Body::default())?).await?;
    let series = str::from_utf8(reply.body())?.lines().filter(|line| !line.starts_with('#'));
    let series = series.filter_map(|line| line.rsplit_once(' '));
    series.map(|(name, value)| Ok((name.into(), value.parse().context("a metric is not a number")?))).collect()
}

/// The value of one series; zero if there is none.
pub async fn metric(admin: SocketAddr, series: &str) -> Result<f64> {
    Ok(metrics(admin).await?.remove(series).unwrap_or(0.0))
}

/// An HTTP/1.1 server on a free port, which stops on drop.
pub struct Server {
    /// Where it listens.
    pub address: SocketAddr,
    _task: Task,
}

impl Server {
    /// Answers with `handler`, which may take upgrades with `hyper::upgrade::on`.
    pub async fn start(handler: impl Handler) -> Result<Self> {
        let handler = Arc::new(handler);
        Self::raw(move |socket| {
            let handler = handler.clone();
            let service = hyper::service::service_fn(move |request: http::Request<Incoming>| {
                let handler = handler.clone();
                async move { Ok::<_, Infallible>(handler.handle(request.map(Body::from)).await) }
            });
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service).with_upgrades()
        })
        .await
    }

    /// Hands each connection to `serve`.
    pub async fn raw<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> Result<Self>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let listener: TcpListener = socket.listen(4096)?;
        let address = listener.local_addr()?;
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                _ = socket.set_nodelay(true);
                connections.spawn(serve(socket));
                while connections.try_join_next().is_some() {}
            }
        };
        Ok(Self { address, _task: Task::spawn(accept) })
    }

    /// Its base URL.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

/// An address that nothing listens on, for a program that cannot be told to pick one.
///
/// It is below the range that the system deals out, where any outgoing connection could take it meanwhile.
pub fn free_address() -> Result<SocketAddr> {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    // Each process starts at a place of its own, and gives no port out twice.
    let next =
        || 10_000 + (std::process::id().wrapping_mul(1009).wrapping_add(TRIED.fetch_add(1, Relaxed)) % 20_000) as u16;
    let free = (0..1000).find_map(|_| std::net::TcpListener::bind(("127.0.0.1", next())).ok());
    Ok(free.ok_or_else(|| anyhow::anyhow!("no port is free"))?.local_addr()?)
}
