//! A DNS server on loopback, in which every name has the address 127.0.0.1.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use hickory_resolver::proto::op::{Message, ResponseCode};
use hickory_resolver::proto::rr::rdata::TXT;
use hickory_resolver::proto::rr::{RData, Record, RecordType};
use tokio::net::UdpSocket;

use crate::Task;

/// What the server knows and has seen.
#[derive(Default)]
pub struct Zone {
    /// The text at `_xrpc.<name>`, by name.
    pub hosts: HashMap<String, String>,
    /// TXT queries so far.
    pub lookups: usize,
    /// Whether it answers SERVFAIL.
    pub is_down: bool,
}

/// A running server.
pub struct Dns {
    /// Its UDP port.
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
    _task: Task<Result<()>>,
}

impl Zone {
    fn answer(&mut self, mut message: Message) -> Result<Message> {
        for query in message.queries.clone() {
            let name = query.name().to_string().to_ascii_lowercase();
            let text = name.strip_prefix("_xrpc.").and_then(|name| self.hosts.get(name.trim_end_matches('.')));
            self.lookups += usize::from(query.query_type() == RecordType::TXT);
            let data = match (query.query_type(), text) {
                _ if self.is_down => Err(ResponseCode::ServFail),
                (RecordType::A, _) => Ok(RData::A(Ipv4Addr::LOCALHOST.into())),
                (RecordType::TXT, Some(text)) => Ok(RData::TXT(TXT::try_new(std::iter::once(text.as_bytes()))?)),
                (RecordType::TXT, None) => Err(ResponseCode::NXDomain),
                _ => Err(ResponseCode::NoError),
            };
            match data {
                Ok(data) => message.answers.push(Record::from_rdata(query.name().clone(), 3600, data)),
                Err(code) => message.metadata.response_code = code,
            }
        }
        Ok(message)
    }
}

impl Dns {
    /// Starts with an empty zone.
    pub async fn start() -> Result<Self> {
        let (socket, zone) = (UdpSocket::bind("127.0.0.1:0").await?, Arc::<Mutex<Zone>>::default());
        let (address, served) = (socket.local_addr()?, zone.clone());
        let _task = Task::spawn(async move {
            let mut packet = [0; 4096];
            loop {
                let (len, asker) = socket.recv_from(&mut packet).await?;
                let message = Message::from_vec(&packet[..len])?.into_response();
                let answer = served.lock().unwrap_or_else(PoisonError::into_inner).answer(message)?;
                socket.send_to(&answer.to_vec()?, asker).await?;
            }
        });
        Ok(Self { address, zone, _task })
    }

    /// The zone, to read or change.
    pub fn zone(&self) -> MutexGuard<'_, Zone> {
        self.zone.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sets the text at `_xrpc.<name>`.
    pub fn point(&self, name: &str, text: impl ToString) {
        self.zone().hosts.insert(name.into(), text.to_string());
    }
}
