//! A peer of the event channel that speaks in frames, with no client in between.

use std::collections::VecDeque;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{SinkExt, StreamExt};
use keyrelay::identity::SecretKey;
use serde_json::{Value, json};
use tokio_websockets::Message;

use crate::deployed::{WebSocket, websocket};
use crate::{soon, token};

/// One channel.
pub struct Channel {
    /// Its WebSocket.
    pub socket: WebSocket,
    unread: VecDeque<Value>,
}

/// A good first frame.
pub fn card(key: &SecretKey, publish: bool) -> Value {
    json!({"type": "hello", "token": token(key, "did:web:localhost", "dev.keyrelay.events"), "publish": publish})
}

impl Channel {
    /// Connects, and says nothing.
    pub async fn without_card(relay: SocketAddr) -> Result<Self> {
        Ok(Self { socket: websocket(relay, "localhost", "/events").await?, unread: VecDeque::new() })
    }

    /// Connects, and is welcomed.
    pub async fn open(relay: SocketAddr, key: &SecretKey, publish: bool) -> Result<Self> {
        let mut channel = Self::without_card(relay).await?;
        channel.ask(card(key, publish), "welcome").await?;
        Ok(channel)
    }

    /// Sends a frame.
    pub async fn send(&mut self, frame: Value) -> Result<()> {
        Ok(soon(self.socket.send(Message::text(frame.to_string()))).await??)
    }

    /// Sends a frame, and returns the next, which must be of the type `answer`.
    pub async fn ask(&mut self, frame: Value, answer: &str) -> Result<Value> {
        self.send(frame).await?;
        self.next(answer).await
    }

    /// The next frame, which must be of this type.
    pub async fn next(&mut self, kind: &str) -> Result<Value> {
        loop {
            if let Some(frame) = self.unread.pop_front() {
                ensure!(frame["type"] == kind, "expected {kind}, and got {frame}");
                return Ok(frame);
            }
            let message = soon(self.socket.next()).await?.context("the channel has ended")??;
            ensure!(!message.is_close(), "expected {kind}, and got {:?}", message.as_close());
            self.unread =
                message.as_text().unwrap_or_default().lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        }
    }

    /// Reads up to the close frame, and returns its code and reason.
    pub async fn closed(&mut self) -> Result<(u16, String)> {
        while let Some(message) = soon(self.socket.next()).await? {
            if let Some((code, reason)) = message?.as_close() {
                return Ok((code.into(), reason.into()));
            }
        }
        bail!("the channel ended without a close frame")
    }
}
