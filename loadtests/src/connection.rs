//! HTTP/1.1 at the least cost, so that the program under test is the bottleneck.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use bytes::{Buf, BytesMut};
use keyrelay::exchange::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::workload::{ANSWER, Wire};

const LAST_CHUNK: &[u8] = b"\r\n0\r\n\r\n";

pub struct Connection {
    pub socket: Socket,
    buffer: BytesMut,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        Self { socket, buffer: BytesMut::new() }
    }

    pub async fn open(address: SocketAddr) -> Result<Self> {
        Ok(Self::new(Box::new(testkit::http::connect(address).await?)))
    }

    /// Sends a request, and returns the reply and the length of its head.
    pub async fn ask(&mut self, request: &Wire) -> Result<(BytesMut, usize)> {
        self.socket.write_all_buf(&mut Buf::chain(request.head.as_bytes(), &request.body[..])).await?;
        self.socket.flush().await?;
        self.read().await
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
        let (reply, head_len) = self.ask(request).await?;
        let only_chunk =
            reply[head_len..].strip_suffix(LAST_CHUNK).and_then(|it| it.splitn(2, |&it| it == b'\n').nth(1));
        let body = only_chunk.unwrap_or(&reply[head_len..]);
        ensure!(reply.starts_with(b"HTTP/1.1 200") && body == ANSWER.as_bytes(), "wrong reply: {reply:?}");
        Ok(())
    }
}

fn lengths(message: &[u8]) -> Result<Option<(usize, usize)>> {
    let Some(start) = memchr::memchr(b'\n', message).map(|end| end + 1) else { return Ok(None) };
    let mut headers = [httparse::EMPTY_HEADER; 24];
    let httparse::Status::Complete((len, headers)) = httparse::parse_headers(&message[start..], &mut headers)? else {
        return Ok(None);
    };
    let head_len = start + len;
    Ok(match headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length")) {
        Some(declared) => Some((head_len, str::from_utf8(declared.value)?.parse()?)),
        None => message.ends_with(LAST_CHUNK).then_some((head_len, message.len() - head_len)),
    })
}
