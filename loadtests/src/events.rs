//! What fanning events out costs, beside nats-server; and what filters that do not match add.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::{SinkExt, StreamExt};
use keyrelay::Transport;
use keyrelay::identity::SecretKey;
use serde_json::{Value, json};
use testkit::events::Channel;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::{LocalSet, spawn_local};
use tokio_websockets::Message;

use crate::report::{Spread, Table};
use crate::subjects::Subject;
use crate::{Options, peers};

const WATCHERS: usize = 1000;
const FILTERS_PER_CHANNEL: usize = 1000;
/// Each event holds it once, and nothing else on the wire does.
const MARK: u8 = b'#';

/// 200 bytes of JSON.
fn data() -> String {
    format!(r#"{{"vm":"wanted","text":"{:x<175}"}}"#, char::from(MARK))
}

#[derive(Default)]
struct Arrivals {
    missing: Cell<usize>,
    complete: Notify,
}

impl Arrivals {
    fn count(&self, bytes: &[u8]) {
        self.missing.update(|missing| missing - memchr::memchr_iter(MARK, bytes).count());
        if self.missing.get() == 0 {
            self.complete.notify_waiters();
        }
    }
}

enum Publisher {
    Keyrelay(Box<Channel>),
    Nats(TcpStream),
}

struct Stage {
    subject: Subject,
    publisher: Publisher,
    watchers: usize,
    arrivals: Rc<Arrivals>,
}

impl Stage {
    async fn keyrelay(options: &Options, key: &SecretKey, watchers: usize) -> Result<Self> {
        let (subject, arrivals) = (Subject::keyrelay(options, Transport::Json).await?, Rc::<Arrivals>::default());
        let mut publisher = Channel::open(subject.address, key, true).await?;
        publisher.ask(json!({"type": "declare", "event": "e"}), "declared").await?;
        for _ in 0..watchers {
            let mut watcher = Channel::open(subject.address, &testkit::new_key(), false).await?;
            watcher.ask(subscription(key, json!({})), "subscribed").await?;
            count_arrivals(watcher, arrivals.clone());
        }
        Ok(Self { subject, publisher: Publisher::Keyrelay(publisher.into()), watchers, arrivals })
    }

    /// On its plain TCP protocol, with no authentication.
    async fn nats(options: &Options) -> Result<Self> {
        let (subject, arrivals) = (peers::nats(options).await?, Rc::<Arrivals>::default());
        let connect = async |commands: &str| {
            let (mut socket, mut answer) = (testkit::http::connect(subject.address).await?, Vec::new());
            socket.write_all(format!("CONNECT {{\"verbose\":false}}\r\n{commands}PING\r\n").as_bytes()).await?;
            while memchr::memmem::find(&answer, b"PONG\r\n").is_none() {
                ensure!(testkit::soon(socket.read_buf(&mut answer)).await?? > 0, "nats-server hung up");
            }
            anyhow::Ok(socket)
        };
        for _ in 0..WATCHERS {
            let (mut socket, arrivals) = (connect("SUB e 1\r\n").await?, arrivals.clone());
            spawn_local(async move {
                let mut buffer = vec![0; 64 * 1024];
                while let Ok(len @ 1..) = socket.read(&mut buffer).await {
                    arrivals.count(&buffer[..len]);
                }
            });
        }
        Ok(Self { publisher: Publisher::Nats(connect("").await?), subject, watchers: WATCHERS, arrivals })
    }

    /// Publishes bursts for one turn, each when the last has reached everyone. Returns CPU seconds per delivery.
    async fn turn(&mut self, options: &Options, burst: usize) -> Result<f64> {
        let (started, cpu, data, mut deliveries) = (Instant::now(), self.subject.process.cpu_time()?, data(), 0);
        while started.elapsed() < options.turn {
            let complete = self.arrivals.complete.notified();
            self.arrivals.missing.set(burst * self.watchers);
            match &mut self.publisher {
                Publisher::Keyrelay(channel) => {
                    let frame = Message::text(format!(r#"{{"type":"publish","event":"e","data":{data}}}"#));
                    channel.socket.send_all(&mut futures_util::stream::repeat(frame).take(burst).map(Ok)).await?;
                }
                Publisher::Nats(socket) => {
                    socket.write_all(format!("PUB e {}\r\n{data}\r\n", data.len()).repeat(burst).as_bytes()).await?;
                }
            }
            testkit::soon(complete).await?;
            deliveries += burst * self.watchers;
        }
        Ok((self.subject.process.cpu_time()? - cpu).as_secs_f64() / deliveries as f64)
    }
}

fn subscription(publisher: &SecretKey, filter: Value) -> Value {
    json!({"type": "subscribe", "publisher": publisher.did_key().to_string(), "event": "e", "filter": filter})
}

fn count_arrivals(mut watcher: Channel, arrivals: Rc<Arrivals>) {
    spawn_local(async move {
        while let Some(Ok(message)) = watcher.socket.next().await {
            arrivals.count(message.as_payload());
        }
    });
}

/// The cost of each stage, turn about, in every round.
async fn alternate(options: &Options, stages: &mut [Stage; 2], burst: usize) -> Result<Vec<[f64; 2]>> {
    let mut rounds = Vec::new();
    for _ in 0..options.rounds.get() {
        rounds.push([stages[0].turn(options, burst).await?, stages[1].turn(options, burst).await?]);
    }
    Ok(rounds)
}

fn ratio(rounds: &[[f64; 2]]) -> Spread {
    Spread::of(rounds.iter().map(|[first, second]| first / second))
}

pub async fn fan_out(options: &Options) -> Result<Table> {
    let measure = async {
        let mut stages = [Stage::keyrelay(options, &testkit::new_key(), WATCHERS).await?, Stage::nats(options).await?];
        let columns = [
            "Events at once",
            "keyrelay, 1,000 deliveries per CPU second",
            "nats-server, the same",
            "keyrelay's CPU ÷ nats-server's",
        ];
        let mut table = Table::new(&columns);
        for burst in [1, 10, 100] {
            let rounds = alternate(options, &mut stages, burst).await?;
            let [ours, theirs] = [0, 1].map(|index| Spread::of(rounds.iter().map(|it| 1e-3 / it[index])));
            table.row(&[&burst.to_string(), &ours, &theirs, &ratio(&rounds)]);
        }
        Ok(table)
    };
    LocalSet::new().run_until(measure).await
}

pub async fn filters(options: &Options) -> Result<Table> {
    let key = testkit::new_key();
    let stage_with = async |count: usize| {
        let (stage, started) = (Stage::keyrelay(options, &key, 1).await?, Instant::now());
        for first in (0..count).step_by(FILTERS_PER_CHANNEL) {
            let mut watcher = Channel::open(stage.subject.address, &testkit::new_key(), false).await?;
            let own = first..count.min(first + FILTERS_PER_CHANNEL);
            for vm in own.clone() {
                watcher
                    .socket
                    .feed(Message::text(subscription(&key, json!({"vm": vm.to_string()})).to_string()))
                    .await?;
            }
            watcher.socket.flush().await?;
            for _ in own {
                watcher.next("subscribed").await?;
            }
            count_arrivals(watcher, stage.arrivals.clone());
        }
        anyhow::Ok((stage, started.elapsed()))
    };
    let measure = async {
        let ((many, to_make), (few, _)) = (stage_with(20_000).await?, stage_with(20).await?);
        let rounds = alternate(options, &mut [many, few], 100).await?;
        let [many, few] = [0, 1].map(|index| Spread::of(rounds.iter().map(|it| 1e6 * it[index])));
        let columns = ["µs per publish, with 20,000", "With 20", "Ratio", "Seconds to make 20,000"];
        let mut table = Table::new(&columns);
        table.row(&[&many, &few, &ratio(&rounds), &format!("{:.2}", to_make.as_secs_f64())]);
        Ok(table)
    };
    LocalSet::new().run_until(measure).await
}
