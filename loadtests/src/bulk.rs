//! Long streams through `keyrelay expose`: their cost, their rate on a long path, and what stalled ones hold.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use keyrelay::Transport;
use testkit::http::{Server, connect};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::report::{Spread, Table, mib};
use crate::subjects::{Subject, Tunnel};
use crate::{Options, callers, load, peers, workload};

const GIB: usize = 1 << 30;
static FILLER: [u8; 1 << 18] = [0xa5; 1 << 18];

#[derive(Clone, Copy, Debug)]
enum Direction {
    Download,
    Upload,
}

/// `GET /N` sends N bytes, `PUT /N` reads as many, `PUT /stall` reads none, and a POST is a callback.
async fn origin() -> Result<Server> {
    Server::raw(async |socket| {
        let mut socket = BufReader::new(socket);
        let head = read_head(&mut socket).await?;
        let len = head.split(['/', ' ']).nth(2).and_then(|len| len.parse().ok());
        let mut answer = "";
        match (&head[..3], len) {
            ("GET", Some(len)) => {
                socket
                    .write_all(
                        format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {len}\r\n\r\n").as_bytes(),
                    )
                    .await?;
                return write_filler(socket.get_mut(), len).await;
            }
            ("PUT", Some(len)) => read_filler(&mut socket, len).await?,
            ("PUT", None) => std::future::pending().await,
            _ => answer = workload::ANSWER,
        }
        let reply = format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{answer}", answer.len());
        socket.write_all(reply.as_bytes()).await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?;
        Ok(())
    })
    .await
}

async fn read_head(socket: &mut BufReader<TcpStream>) -> Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(socket.read_line(&mut head).await? > 0, "the connection closed");
    }
    Ok(head)
}

async fn write_filler(socket: &mut TcpStream, mut len: usize) -> Result<()> {
    while len > 0 {
        len -= socket.write(&FILLER[..len.min(FILLER.len())]).await?;
    }
    Ok(())
}

async fn read_filler(socket: &mut BufReader<TcpStream>, mut len: usize) -> Result<()> {
    let mut piece = vec![0; FILLER.len()];
    while len > 0 {
        let read = socket.read(&mut piece).await?;
        ensure!(read > 0 && piece[..read] == FILLER[..read], "the stream was cut short or damaged");
        len = len.checked_sub(read).context("the stream was too long")?;
    }
    Ok(())
}

async fn start(
    address: SocketAddr,
    tunnel: &Tunnel,
    direction: Direction,
    path: &str,
    len: usize,
) -> Result<TcpStream> {
    let (method, len) = if let Direction::Upload = direction { ("PUT", len) } else { ("GET", 0) };
    let head =
        format!("{method} /{path} HTTP/1.1\r\nhost: {}.localhost\r\ncontent-length: {len}\r\n\r\n", tunnel.label);
    let mut socket = connect(address).await?;
    socket.write_all(head.as_bytes()).await?;
    write_filler(&mut socket, len).await.map(|()| socket)
}

/// Moves `len` bytes, and returns the rate in MB/s.
async fn transfer(tunnel: &Tunnel, direction: Direction, len: usize) -> Result<f64> {
    let started = Instant::now();
    let mut socket = BufReader::new(start(tunnel.server.address, tunnel, direction, &len.to_string(), len).await?);
    ensure!(read_head(&mut socket).await?.starts_with("HTTP/1.1 200"));
    if let Direction::Download = direction {
        read_filler(&mut socket, len).await?;
    }
    Ok(len as f64 / 1e6 / started.elapsed().as_secs_f64())
}

async fn exposed(options: &Options, origin: &Server) -> Result<Tunnel> {
    Tunnel::direct(options, Transport::H2, &format!("expose {}", origin.address)).await
}

pub async fn cost(options: &Options) -> Result<Table> {
    let origin = origin().await?;
    let tunnels =
        [("rathole", peers::rathole(options, origin.address).await?), ("keyrelay", exposed(options, &origin).await?)];
    let mut table = Table::new(&["", "Server's CPU s", "Client's CPU s", "MB/s"]);
    for direction in [Direction::Download, Direction::Upload] {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..options.rounds.get() {
            for ((_, tunnel), samples) in tunnels.iter().zip(&mut samples) {
                let (server, client) = (tunnel.server.process.cpu_time()?, tunnel.client.cpu_time()?);
                let rate = transfer(tunnel, direction, GIB).await?;
                let (server, client) = (tunnel.server.process.cpu_time()? - server, tunnel.client.cpu_time()? - client);
                samples.push([server.as_secs_f64(), client.as_secs_f64(), rate]);
            }
        }
        for ((name, _), samples) in tunnels.iter().zip(samples) {
            let [server, client, rate] =
                [0, 1, 2].map(|column| Spread::of(samples.iter().map(|sample| sample[column])));
            table.row(&[&format!("{direction:?}, {name}"), &server, &client, &rate]);
        }
    }
    Ok(table)
}

pub async fn long_path(options: &Options) -> Result<Table> {
    let (origin, relay) = (origin().await?, Subject::keyrelay(options, Transport::H2).await?);
    let shim = testkit::shim::delaying(relay.address, Duration::from_millis(100)).await?;
    let tunnel = Tunnel::keyrelay(options, relay, shim.address, &format!("expose {}", origin.address)).await?;
    let mut table = Table::new(&["", "MB/s"]);
    for direction in [Direction::Download, Direction::Upload] {
        table.row(&[&format!("{direction:?}"), &format!("{:.0}", transfer(&tunnel, direction, 200_000_000).await?)]);
    }
    Ok(table)
}

pub async fn stalled_streams(options: &Options) -> Result<Table> {
    let columns =
        ["", "Relay, MiB more after 4 s / 8 s", "`expose`, the same", "A callback on that link, slowest of 20, ms"];
    let mut table = Table::new(&columns);
    for (direction, count) in [Direction::Download, Direction::Upload].into_iter().flat_map(|it| [(it, 1), (it, 200)]) {
        let origin = origin().await?;
        let tunnel = exposed(options, &origin).await?;
        let (address, processes) = (tunnel.server.address, [&tunnel.server.process, &tunnel.client]);
        let before = [processes[0].memory()?, processes[1].memory()?];
        let path = if let Direction::Download = direction { GIB.to_string() } else { "stall".into() };
        let stall = async {
            let _open = try_join_all((0..count).map(|_| start(address, &tunnel, direction, &path, GIB))).await?;
            std::future::pending().await
        };
        let watch = async {
            let mut growth = [Vec::new(), Vec::new()];
            for _ in 0..2 {
                sleep(Duration::from_secs(4)).await;
                for ((process, before), growth) in processes.iter().zip(before).zip(&mut growth) {
                    growth.push(mib(process.memory()?.saturating_sub(before)).to_string());
                }
            }
            let probe = [workload::callback(&testkit::new_key(), &tunnel.label, &workload::bid(workload::BID_LEN))];
            let turn =
                load::saturate(&mut callers::plain(address, 1).await?, &probe, 20, Duration::from_secs(10)).await?;
            let slowest = format!("{:.1}", turn.slowest / 1e3);
            table.row(&[&format!("{direction:?} × {count}"), &growth[0].join(" / "), &growth[1].join(" / "), &slowest]);
            anyhow::Ok(())
        };
        tokio::select! {
            broken = stall => return broken,
            watched = watch => watched?,
        }
    }
    Ok(table)
}
