//! Three relay processes on a real nats-server behind a real HAProxy, and the faults that can be done to them.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::sync::watch;

use crate::http::{self, Server, free_address};
use crate::process::Process;
use crate::until;

/// nats-server with JetStream, and a secret for the nodes that use it.
pub struct Nats {
    /// Its port.
    pub address: SocketAddr,
    folder: TempDir,
    process: Option<Process>,
}

impl Nats {
    /// Starts with an empty store.
    pub async fn start() -> Result<Self> {
        let mut nats = Self { address: free_address()?, folder: tempfile::tempdir()?, process: None };
        std::fs::write(nats.secret_file(), "a-secret-for-tests-only\n")?;
        nats.resume().await.map(|()| nats)
    }

    /// The cluster's secret.
    pub fn secret_file(&self) -> PathBuf {
        self.folder.path().join("secret")
    }

    /// What makes `keyrelay serve` a node, apart from `--cluster-listen`.
    pub fn flags(&self) -> String {
        format!("--cluster nats://{} --cluster-secret-file {}", self.address, self.secret_file().display())
    }

    /// Kills the server.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Starts it again on the same store.
    pub async fn resume(&mut self) -> Result<()> {
        let flags = format!(
            "--jetstream --addr 127.0.0.1 --port {} --store_dir {}",
            self.address.port(),
            self.folder.path().display()
        );
        self.process.insert(Process::start("nats-server", flags.split(' '))?).said("Server is ready").await.map(drop)
    }
}

/// One relay.
pub struct Node {
    /// The program.
    pub process: Process,
    /// Its public port.
    pub address: SocketAddr,
    admin: SocketAddr,
    flags: String,
    _cable: Server,
}

/// The whole set-up.
pub struct Cluster {
    /// HAProxy's port.
    pub address: SocketAddr,
    /// The relays.
    pub nodes: Vec<Node>,
    /// What they share.
    pub nats: Nats,
    /// While it is true, nothing passes between nodes.
    pub is_cut: watch::Sender<bool>,
    keyrelay: PathBuf,
    _balancer: Process,
}

impl Cluster {
    /// Returns when all nodes are ready.
    pub async fn start(keyrelay: &Path, extra_flags: &str) -> Result<Self> {
        let (nats, is_cut, address, mut nodes) =
            (Nats::start().await?, watch::Sender::new(false), free_address()?, Vec::new());
        let mut config = format!(
            "global\n nbthread 1\n maxconn 9000\n\
             defaults\n mode http\n timeout connect 1s\n timeout check 5s\n timeout client 60s\n timeout server 60s\n retries 3\n option redispatch 1\n\
             listen relay\n bind {address}\n balance roundrobin\n option httpchk GET /readyz\n"
        );
        for index in 0..3 {
            let [address, admin, hops] = [free_address()?, free_address()?, free_address()?];
            let cable = cable(hops, is_cut.subscribe()).await?;
            let flags = format!(
                "serve --listen {address} --admin-listen {admin} --plc-url http://127.0.0.1:1 --registration-rate 0 --workers 1 \
                 --cluster-listen {hops} --cluster-advertise {} {} {extra_flags}",
                cable.address,
                nats.flags(),
            );
            config += &format!(" server node{index} {address} check port {} inter 250ms fall 1 rise 1\n", admin.port());
            nodes.push(Node {
                process: Process::start(keyrelay, flags.split_whitespace())?,
                address,
                admin,
                flags,
                _cable: cable,
            });
            nodes[index].process.said("joined the cluster").await?;
        }
        let file = nats.folder.path().join("haproxy.cfg");
        std::fs::write(&file, config)?;
        let _balancer = Process::start("haproxy", [Path::new("-db"), Path::new("-f"), &file])?;
        let cluster = Self { address, nodes, nats, is_cut, keyrelay: keyrelay.into(), _balancer };
        cluster.until_balanced().await.map(|()| cluster)
    }

    /// Waits until HAProxy has passed a new request to every node.
    pub async fn until_balanced(&self) -> Result<()> {
        for node in &self.nodes {
            let count = || http::metric(node.admin, r#"keyrelay_requests_total{kind="other",outcome="NotFound"}"#);
            let before = count().await?;
            let is_reached = async || {
                let request = ::http::Request::get("/").header("host", "nobody.localhost").body("".into());
                http::send(self.address, request?).await?;
                anyhow::Ok(count().await? > before)
            };
            until("HAProxy to use a node", async || is_reached().await.unwrap_or(false)).await?;
        }
        Ok(())
    }

    /// Stops each node with SIGTERM, and starts it again before the next.
    pub async fn restart_in_turn(&mut self) -> Result<()> {
        for node in &mut self.nodes {
            node.process.terminate()?;
            anyhow::ensure!(node.process.exit_code().await? == 0, "{}", node.process.err());
            node.process = Process::start(&self.keyrelay, node.flags.split_whitespace())?;
            node.process.said("joined the cluster").await?;
        }
        Ok(())
    }

    /// Waits until every node says that it is degraded, or that it is not.
    pub async fn until_degraded(&self, is_degraded: bool) -> Result<()> {
        for node in &self.nodes {
            let says_so = async || {
                http::metric(node.admin, "keyrelay_cluster_degraded").await.is_ok_and(|it| (it == 1.0) == is_degraded)
            };
            until("a node's state to change", says_so).await.with_context(|| node.process.err())?;
        }
        Ok(())
    }
}

/// Passes connections on to `far`. A cut swallows all that is sent, with no sign to either end.
async fn cable(far: SocketAddr, is_cut: watch::Receiver<bool>) -> Result<Server> {
    Server::raw(move |mut near| {
        let mut is_cut = is_cut.clone();
        async move {
            let mut far = http::connect(far).await?;
            tokio::select! {
                biased;
                _ = is_cut.wait_for(|is_cut| *is_cut) => {}
                copied = tokio::io::copy_bidirectional(&mut near, &mut far) => return anyhow::Ok(copied.map(drop)?),
            }
            Ok(is_cut.wait_for(|is_cut| !is_cut).await.map(drop)?)
        }
    })
    .await
}
