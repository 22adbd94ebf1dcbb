//! A hop on loopback, for TCP and UDP, that makes the path worse.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::BytesMut;
use futures_util::future::OptionFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use crate::Task;
use crate::http::{Server, connect};

const PIECE_LEN: usize = 256 * 1024;
const PIECES_IN_FLIGHT: usize = 4096;
const MAX_DATAGRAM_LEN: usize = 65_536;
const TRICKLE_PAUSE: Duration = Duration::from_millis(100);

/// Forwards to `target`, adding `round_trip` of delay but no limit on the rate.
pub async fn delaying(target: SocketAddr, round_trip: Duration) -> Result<Server> {
    let path = Path::default();
    path.delay(round_trip);
    path.tcp(target).await
}

/// One end of a flow: of a connection, or of the datagrams of one address.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum End {
    /// The one that dialled.
    Near,
    /// The target.
    Far,
}

/// What befalls one flow. Those that begin later are sound.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// Both ends find the connection closed. UDP has none, so one datagram is cut short.
    Cut,
    /// Nothing arrives any more, not even a close.
    Silence,
    /// This end hears nothing more. The other finds its connection closed, or on UDP notices nothing.
    HalfOpen(End),
    /// On TCP, the target gets ten bytes a second.
    Trickle,
}

impl Fault {
    fn deafens(self, end: End) -> bool {
        self == Self::Silence || self == Self::HalfOpen(end)
    }
}

/// The state of the network, which several hops can share.
#[derive(Clone, Default)]
pub struct Path(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    one_way: Duration,
    carried: usize,
    /// With the value of `carried` at which it strikes.
    planned: Option<(Fault, usize)>,
}

impl Path {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Delays what is sent from now on.
    pub fn delay(&self, round_trip: Duration) {
        self.state().one_way = round_trip / 2;
    }

    /// Lets `bytes` more pass, in either direction. Then `fault` strikes the flow that has the next.
    pub fn plan(&self, fault: Fault, bytes: usize) {
        let mut state = self.state();
        state.planned = Some((fault, state.carried + bytes));
    }

    /// Whether the planned fault has struck.
    pub fn has_struck(&self) -> bool {
        self.state().planned.is_none()
    }

    /// All the bytes so far.
    pub fn carried(&self) -> usize {
        self.state().carried
    }

    /// How many of a flow's next `len` bytes come before its `fault`, and when they are due.
    fn carry(&self, len: usize, fault: &OnceLock<Fault>) -> (usize, Instant) {
        let mut state = self.state();
        let (before, due) = (state.carried, Instant::now() + state.one_way);
        if fault.get().is_some() {
            return (0, due);
        }
        state.carried += len;
        let Some((planned, at)) = state.planned.take_if(|(_, at)| *at < before + len) else { return (len, due) };
        fault.get_or_init(|| planned);
        (at - before, due)
    }

    /// Forwards connections to `target`.
    pub async fn tcp(&self, target: SocketAddr) -> Result<Server> {
        let path = self.clone();
        Server::raw(move |near| path.clone().join(near, target)).await
    }

    async fn join(self, mut near: TcpStream, target: SocketAddr) -> Result<()> {
        let (mut far, fault) = (connect(target).await?, OnceLock::new());
        let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
        _ = tokio::try_join!(
            self.pump(near_in, far_out, End::Far, &fault),
            self.pump(far_in, near_out, End::Near, &fault)
        );
        // A deaf end's socket stays open until that end gives up.
        let outlast = |mut socket: TcpStream, end| {
            let is_deaf = fault.get().is_some_and(|fault| fault.deafens(end));
            async move {
                if is_deaf {
                    _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
                }
            }
        };
        tokio::join!(outlast(near, End::Near), outlast(far, End::Far));
        Ok(())
    }

    /// Carries one direction, towards `end`. It fails where the connection is to pass nothing more.
    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        end: End,
        fault: &OnceLock<Fault>,
    ) -> Result<()> {
        let (sender, mut in_flight) = mpsc::channel(PIECES_IN_FLIGHT);
        let read = async move {
            let mut buffer = BytesMut::new();
            loop {
                buffer.reserve(PIECE_LEN / 2);
                if from.read_buf(&mut buffer).await? == 0 {
                    return anyhow::Ok(());
                }
                let (sound, due) = self.carry(buffer.len(), fault);
                sender.send((due, buffer.split_to(sound), buffer.split())).await?;
            }
        };
        let write = async {
            while let Some((due, sound, rest)) = in_flight.recv().await {
                sleep_until(due).await;
                to.write_all(&sound).await?;
                ensure!(rest.is_empty() || fault.get() == Some(&Fault::Trickle), "the fault has struck");
                let (step, pause) = if end == End::Far { (1, TRICKLE_PAUSE) } else { (PIECE_LEN, Duration::ZERO) };
                for piece in rest.chunks(step) {
                    sleep(pause).await;
                    to.write_all(piece).await?;
                }
            }
            ensure!(!fault.get().is_some_and(|fault| fault.deafens(end)), "a deaf end hears no close");
            Ok(to.shutdown().await?)
        };
        tokio::try_join!(read, write).map(drop)
    }

    /// Forwards what comes to `near` to `target`, from a socket for each sender, and the answers back.
    pub fn udp(&self, near: UdpSocket, target: SocketAddr) -> Task<Result<()>> {
        Task::spawn(self.clone().pass_datagrams(near, target))
    }

    async fn pass_datagrams(self, near: UdpSocket, target: SocketAddr) -> Result<()> {
        let (mut flows, mut in_flight, mut buffer) = (Vec::<Flow>::new(), VecDeque::new(), vec![0; MAX_DATAGRAM_LEN]);
        loop {
            let next_due = OptionFuture::from(in_flight.front().map(|&(due, _, _, _)| sleep_until(due)));
            let mut datagram = ReadBuf::new(&mut buffer);
            let arrival = tokio::select! {
                biased;
                Some(()) = next_due => None,
                arrival = poll_fn(|cx| poll_any(&near, &flows, &mut datagram, cx)) => Some(arrival?),
            };
            let Some((sender, end)) = arrival else {
                let Some((_, index, end, bytes)): Option<(_, usize, _, Vec<u8>)> = in_flight.pop_front() else {
                    continue;
                };
                let (socket, to) =
                    if end == End::Far { (&flows[index].far, target) } else { (&near, flows[index].sender) };
                socket.send_to(&bytes, to).await?;
                continue;
            };
            let index = flows.iter().position(|flow| flow.sender == sender).unwrap_or(flows.len());
            if index == flows.len() {
                flows.push(Flow {
                    sender,
                    far: UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await?,
                    fault: OnceLock::new(),
                });
            }
            let (fault, bytes) = (&mut flows[index].fault, datagram.filled());
            let (sound, due) = self.carry(bytes.len(), fault);
            let mut len = bytes.len();
            if fault.get() == Some(&Fault::Cut) {
                (len, *fault) = (sound, OnceLock::new());
            }
            if !fault.get().is_some_and(|fault| fault.deafens(end)) && in_flight.len() < PIECES_IN_FLIGHT {
                in_flight.push_back((due, index, end, bytes[..len].to_vec()));
            }
        }
    }
}

struct Flow {
    sender: SocketAddr,
    far: UdpSocket,
    fault: OnceLock<Fault>,
}

/// Receives a datagram. Returns its flow's near address, and the end that it is for.
fn poll_any(
    near: &UdpSocket,
    flows: &[Flow],
    datagram: &mut ReadBuf<'_>,
    cx: &mut Context<'_>,
) -> Poll<std::io::Result<(SocketAddr, End)>> {
    for flow in flows {
        if flow.far.poll_recv_from(cx, datagram)?.is_ready() {
            return Poll::Ready(Ok((flow.sender, End::Near)));
        }
    }
    near.poll_recv_from(cx, datagram).map_ok(|sender| (sender, End::Far))
}
