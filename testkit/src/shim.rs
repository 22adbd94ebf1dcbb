//! A TCP hop on loopback that makes the path worse.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::http::{Server, connect};

const PIECE_LEN: usize = 256 * 1024;
const PIECES_IN_FLIGHT: usize = 4096;

/// Forwards to `target`, adding `round_trip` of delay but no limit on the rate.
pub async fn delaying(target: SocketAddr, round_trip: Duration) -> Result<Server> {
    Server::raw(move |mut near| async move {
        let mut far = connect(target).await?;
        let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
        tokio::try_join!(delay(near_in, far_out, round_trip / 2), delay(far_in, near_out, round_trip / 2))
    })
    .await
}

async fn delay(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, by: Duration) -> Result<()> {
    let (sender, mut in_flight) = mpsc::channel(PIECES_IN_FLIGHT);
    let read = async move {
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(PIECE_LEN / 2);
            if from.read_buf(&mut buffer).await? == 0 {
                return anyhow::Ok(());
            }
            sender.send((Instant::now() + by, buffer.split())).await?;
        }
    };
    let write = async {
        while let Some((due, piece)) = in_flight.recv().await {
            sleep_until(due).await;
            to.write_all(&piece).await?;
        }
        Ok(to.shutdown().await?)
    };
    tokio::try_join!(read, write).map(drop)
}
