//! Accepting connections.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use parking_lot::Mutex;
use socket2::{Domain, TcpKeepalive, Type};
use tokio::net::TcpListener;

use super::connection::{Answer, Connections};
use super::handshake::Tls;
use super::unix_socket::UnixSocket;
use crate::exchange::Socket;
use crate::relay::forward::header_rules;
use crate::relay::turns::Lane;
use crate::relay::{Settings, StartError, State};

/// Every host reconnects at once after a restart. The system lowers this to its own cap.
const BACKLOG: i32 = 65_535;
/// More would let a rush of new connections hold up the requests on open ones.
const ACCEPTED_AT_ONCE: usize = 3;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);
/// Bytes that the kernel holds cannot be withdrawn or overtaken, so it gets few beyond those in flight.
#[cfg(target_os = "linux")]
const MAX_UNSENT: u32 = 256 * 1024;

/// The other end of a connection, and the relay that it has reached.
pub(crate) struct Peer {
    pub relay: Arc<State>,
    pub address: IpAddr,
    pub address_header: HeaderValue,
    pub uses_tls: bool,
    pub is_trusted_proxy: bool,
    /// Where its next new token waits.
    pub lane: Mutex<Lane>,
}

pub struct Listener {
    socket: Bound,
    pub address: SocketAddr,
    pub tls: Option<Arc<Tls>>,
    /// Whether trusted proxies begin with a PROXY header.
    pub has_proxy_header: bool,
}

enum Bound {
    Tcp(TcpListener),
    Unix(UnixSocket),
}

impl Listener {
    pub fn unix(path: &Path) -> Result<Self, StartError> {
        let failed =
            |source| StartError::Listen { setting: "unix-socket", address: path.display().to_string(), source };
        Ok(Self::new(Bound::Unix(UnixSocket::bind(path).map_err(failed)?), (Ipv4Addr::LOCALHOST, 0).into()))
    }

    fn new(socket: Bound, address: SocketAddr) -> Self {
        Self { socket, address, tls: None, has_proxy_header: false }
    }

    pub fn tcp(setting: &'static str, address: SocketAddr, settings: &Settings) -> Result<Self, StartError> {
        let bind = || {
            // Accepted sockets inherit these options, which saves setting them on each.
            let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.set_reuse_address(true)?;
            socket.set_nonblocking(true)?;
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
            #[cfg(target_os = "linux")]
            {
                socket.set_tcp_user_timeout(Some(settings.timeouts.idle_timeout.min(Duration::from_secs(86_400))))?;
                socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
            }
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            let socket = TcpListener::from_std(socket.into())?;
            let address = socket.local_addr()?;
            Ok(Self::new(Bound::Tcp(socket), address))
        };
        bind().map_err(|source| StartError::Listen { setting, address: address.to_string(), source })
    }

    pub async fn next(&self, relay: &Arc<State>) -> (Socket, Peer) {
        loop {
            match self.try_next(relay).await {
                Ok(next) => return next,
                Err(error) => relay.faults.log("AcceptFailed", &error.to_string()),
            }
            // Most likely descriptors have run out, and trying again at once would only spin.
            tokio::time::sleep(PAUSE_AFTER_ERROR).await;
        }
    }

    async fn try_next(&self, relay: &Arc<State>) -> std::io::Result<(Socket, Peer)> {
        Ok(match &self.socket {
            Bound::Tcp(listener) => {
                let (socket, from) = listener.accept().await?;
                (Box::new(socket), Peer::new(relay, from.ip(), self.tls.is_some()))
            }
            Bound::Unix(unix) => {
                let socket = unix.listener.accept().await?.0;
                (Box::new(socket), Peer { is_trusted_proxy: true, ..Peer::new(relay, self.address.ip(), false) })
            }
        })
    }

    /// Serves each connection with `answer`. Dropping the future closes the port.
    pub async fn accept(self, relay: &Arc<State>, connections: &Connections, answer: impl Answer) -> Infallible {
        loop {
            for _ in 0..ACCEPTED_AT_ONCE {
                let (socket, peer) = self.next(relay).await;
                connections.serve(socket, &self, peer, answer);
            }
            tokio::task::yield_now().await;
        }
    }
}

impl Peer {
    pub fn new(relay: &Arc<State>, address: IpAddr, uses_tls: bool) -> Self {
        let address = address.to_canonical();
        Self {
            relay: relay.clone(),
            address,
            uses_tls,
            lane: Mutex::new(Lane::FirstToken),
            address_header: header_rules::address_value(address),
            is_trusted_proxy: relay.settings.trusted_proxies.iter().any(|proxies| proxies.contains(&address)),
        }
    }
}
