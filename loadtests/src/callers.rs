//! Callers that cost as little as they can, and check every reply.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BytesMut};
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::workload::{ANSWER, Wire};

pub struct Connection {
    pub socket: TcpStream,
    buffer: BytesMut,
}

impl Connection {
    pub fn new(socket: TcpStream) -> Self {
        Self { socket, buffer: BytesMut::new() }
    }

    pub async fn open(address: SocketAddr) -> Result<Self> {
        Ok(Self::new(testkit::http::connect(address).await?))
    }

    pub async fn write(&mut self, request: &Wire) -> Result<()> {
        Ok(self.socket.write_all_buf(&mut Buf::chain(request.head.as_bytes(), &request.body[..])).await?)
    }

    /// The next request or response, and the length of its head.
    pub async fn read(&mut self) -> Result<(BytesMut, usize)> {
        loop {
            if let Some((head_len, body_len)) = lengths(&self.buffer)? {
                if self.buffer.len() >= head_len + body_len {
                    return Ok((self.buffer.split_to(head_len + body_len), head_len));
                }
                self.buffer.reserve(head_len + body_len - self.buffer.len());
            }
            self.buffer.reserve(4096);
            ensure!(self.socket.read_buf(&mut self.buffer).await? > 0, "the connection closed");
        }
    }

    pub async fn call(&mut self, request: &Wire) -> Result<()> {
        self.write(request).await?;
        let (reply, head_len) = self.read().await?;
        ensure!(
            reply.starts_with(b"HTTP/1.1 200") && &reply[head_len..] == ANSWER.as_bytes(),
            "wrong reply: {reply:?}"
        );
        Ok(())
    }
}

fn lengths(message: &[u8]) -> Result<Option<(usize, usize)>> {
    let Some(start) = memchr::memchr(b'\n', message).map(|end| end + 1) else { return Ok(None) };
    let mut headers = [httparse::EMPTY_HEADER; 24];
    let httparse::Status::Complete((len, headers)) = httparse::parse_headers(&message[start..], &mut headers)? else {
        return Ok(None);
    };
    let declared = headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    Ok(Some((start + len, str::from_utf8(declared.context("no content-length")?.value)?.parse()?)))
}

/// What one turn achieved.
pub struct Turn {
    pub elapsed: Duration,
    /// In microseconds, one per request.
    pub latencies: Histogram<u64>,
}

/// Sends `requests` in order, round and round, on all connections at once, until `length` has passed or `limit` are sent.
pub async fn drive(connections: &mut [Connection], requests: &[Wire], limit: usize, length: Duration) -> Result<Turn> {
    let (started, sent, latencies) = (Instant::now(), Cell::new(0), RefCell::new(Histogram::new(3)?));
    let caller = async |connection: &mut Connection| {
        let mut now = Instant::now();
        while sent.get() < limit && now - started < length {
            connection.call(&requests[sent.replace(sent.get() + 1) % requests.len()]).await?;
            let begun = std::mem::replace(&mut now, Instant::now());
            latencies.borrow_mut().record((now - begun).as_micros() as u64)?;
        }
        anyhow::Ok(())
    };
    let all = tokio::task::unconstrained(try_join_all(connections.iter_mut().map(caller)));
    tokio::time::timeout(length + Duration::from_secs(30), all).await.context("a reply never came")??;
    Ok(Turn { elapsed: started.elapsed(), latencies: latencies.into_inner() })
}

pub async fn connect(address: SocketAddr, count: usize) -> Result<Vec<Connection>> {
    try_join_all((0..count).map(|_| Connection::open(address))).await
}
