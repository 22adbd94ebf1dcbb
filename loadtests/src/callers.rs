//! Callers of each kind. They check every reply.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use h2::client::SendRequest;
use keyrelay::exchange::Socket;
use tokio_rustls::TlsConnector;

use crate::certificate::Certificate;
use crate::connection::Connection;
use crate::workload::{ANSWER, Wire};

const STREAMS_PER_CONNECTION: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    KeptAlive,
    NewConnections,
    Http2,
    Wrk,
}

/// Has one request open at a time.
pub enum Caller {
    KeptAlive(Connection),
    NewConnections(SocketAddr, Option<TlsConnector>),
    Http2(SendRequest<Bytes>),
}

impl Caller {
    pub async fn call(&mut self, request: &Wire) -> Result<()> {
        match self {
            Self::KeptAlive(connection) => connection.call(request).await,
            Self::NewConnections(address, tls) => Connection::new(open(*address, tls).await?).call(request).await,
            Self::Http2(connection) => call_http2(connection, request).await,
        }
    }
}

async fn call_http2(connection: &mut SendRequest<Bytes>, request: &Wire) -> Result<()> {
    std::future::poll_fn(|cx| connection.poll_ready(cx)).await?;
    let (reply, mut stream) = connection.send_request(request.to_http2()?, false)?;
    stream.send_data(request.body.clone(), true)?;
    let (mut reply, mut body) = (reply.await?, Vec::new());
    while let Some(piece) = reply.body_mut().data().await.transpose()? {
        reply.body_mut().flow_control().release_capacity(piece.len())?;
        body.extend(piece);
    }
    ensure!(reply.status() == 200 && body == ANSWER.as_bytes(), "wrong reply: {reply:?}");
    Ok(())
}

async fn open(address: SocketAddr, tls: &Option<TlsConnector>) -> Result<Socket> {
    let socket = testkit::http::connect(address).await?;
    Ok(match tls {
        Some(tls) => Box::new(tls.connect("localhost".try_into()?, socket).await?),
        None => Box::new(socket),
    })
}

pub async fn plain(address: SocketAddr, count: usize) -> Result<Vec<Caller>> {
    connect(address, count, Kind::KeptAlive, None).await
}

pub async fn connect(address: SocketAddr, count: usize, kind: Kind, tls: Option<&Certificate>) -> Result<Vec<Caller>> {
    let tls = tls.map(|it| it.connector(if kind == Kind::Http2 { "h2" } else { "http/1.1" })).transpose()?;
    let start = async |_| {
        anyhow::Ok(match kind {
            Kind::KeptAlive | Kind::Wrk => vec![Caller::KeptAlive(Connection::new(open(address, &tls).await?))],
            Kind::NewConnections => vec![Caller::NewConnections(address, tls.clone())],
            Kind::Http2 => {
                let (requests, connection) = h2::client::handshake(open(address, &tls).await?).await?;
                tokio::spawn(connection);
                std::iter::repeat_n(requests, STREAMS_PER_CONNECTION).map(Caller::Http2).collect()
            }
        })
    };
    let connections = if kind == Kind::Http2 { count.div_ceil(STREAMS_PER_CONNECTION) } else { count };
    Ok(try_join_all((0..connections).map(start)).await?.into_iter().flatten().collect())
}
