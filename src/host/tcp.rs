//! A handler that joins tunnel callers to a local TCP server.

use std::io;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio_websockets::ServerBuilder;

use crate::atproto::{AddressGuard, Names};
use crate::client::tunnel::{self, Ending};
use crate::exchange::websocket::{self, Handshake};
use crate::exchange::{Body, Handler, Request, Response, Socket};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);

static NAMES: LazyLock<Names> = LazyLock::new(|| Names::new(AddressGuard { allow_private: true }));

/// A TCP server: a port on this machine, or `name:port`.
#[derive(Debug, Clone)]
pub struct TcpTarget {
    pub(super) name: String,
    pub(super) port: u16,
}

impl FromStr for TcpTarget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let (name, port) = text.rsplit_once(':').unwrap_or(("", text));
        let port = port.parse().ok().filter(|&port| port > 0 && !name.contains('/'));
        let port = port.ok_or("write a port from 1 to 65535, or name:port")?;
        Ok(Self { name: if name.is_empty() { "localhost" } else { name }.to_owned(), port })
    }
}

impl std::fmt::Display for TcpTarget {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}:{}", self.name, self.port)
    }
}

impl TcpTarget {
    /// The name, or the address without its brackets.
    pub(super) fn bare_name(&self) -> &str {
        self.name.trim_matches(['[', ']'])
    }

    pub(super) async fn connect(&self) -> io::Result<TcpStream> {
        let connect = async {
            let found = NAMES.look_up(self.bare_name()).await;
            let mut addresses = found.map_err(io::Error::other)?;
            addresses.iter_mut().for_each(|address| address.set_port(self.port));
            TcpStream::connect(&addresses[..]).await
        };
        let socket = tokio::time::timeout(CONNECT_DEADLINE, connect).await??;
        socket.set_nodelay(true)?;
        Ok(socket)
    }
}

/// Serves the tunnel path, and leaves every other request to another handler. Anyone who knows the host's name can
/// open a tunnel, so the target must do its own authentication, as sshd does.
pub struct WithTcp<H> {
    target: Arc<TcpTarget>,
    others: H,
}

impl<H> WithTcp<H> {
    /// Joins tunnels to `target`.
    pub fn new(target: TcpTarget, others: H) -> Self {
        Self { target: Arc::new(target), others }
    }
}

impl<H: Handler> Handler for WithTcp<H> {
    async fn handle(&self, request: Request) -> Response {
        if request.uri().path() != tunnel::PATH {
            return self.others.handle(request).await;
        }
        let half_closes =
            request.uri().query().is_some_and(|query| query.split('&').any(|it| it == tunnel::HALF_CLOSE));
        let (target, ending) = (self.target.clone(), if half_closes { Ending::HalfClose } else { Ending::Close });
        match Handshake::of(request.headers()) {
            Ok(handshake) => handshake.accept(Body::upgrade(move |caller| join(caller, target, ending))),
            Err(failure) => failure.to_response(),
        }
    }
}

async fn join(caller: Socket, target: Arc<TcpTarget>, ending: Ending) {
    let mut caller = ServerBuilder::new().limits(tunnel::limits()).serve(caller);
    match target.connect().await {
        Ok(mut socket) => {
            let (input, output) = socket.split();
            if tunnel::carry(caller, input, output, ending).await.is_err() {
                // A reset, so that the target cannot take what it got for complete.
                _ = socket.set_zero_linger();
            }
        }
        Err(error) => {
            tracing::warn!("cannot connect to {target}: {error}");
            websocket::close(&mut caller, 1011, &format!("the host's target is down: {error}"), websocket::BRIEF_CLOSE)
                .await;
        }
    }
}
