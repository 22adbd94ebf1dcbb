//! The log of faults that a peer can repeat: one line per kind in 10 s, with a count.

use std::convert::Infallible;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::exchange::Failure;
use crate::text::excerpt;

const PAUSE: Duration = Duration::from_secs(10);

/// What failed, and the name of the fault. Both are ours, so the map is bounded.
type Kind = (&'static str, &'static str);

#[derive(Default)]
pub struct FaultLog(Mutex<HashMap<Kind, Repeats>>);

struct Repeats {
    last_line: Instant,
    unlogged: u64,
    example: String,
}

impl FaultLog {
    pub fn log_undelivered(&self, failure: &Failure) {
        self.record(("request not delivered", failure.name.into()), &failure.message);
    }

    pub fn log_refusal(&self, failure: &Failure) {
        self.record(("registration refused", failure.name.into()), &failure.message);
    }

    pub fn log_refused_frame(&self, fault: &'static str, detail: &str) {
        self.record(("event frame refused", fault), detail);
    }

    pub fn log(&self, fault: &'static str, detail: &str) {
        self.record(("relay fault", fault), detail);
    }

    fn record(&self, kind: Kind, detail: &str) {
        let mut kinds = self.0.lock();
        match kinds.get_mut(&kind) {
            Some(repeats) => {
                repeats.unlogged += 1;
                if repeats.unlogged == 1 {
                    repeats.example = excerpt(detail);
                }
            }
            None => {
                write_line(kind, 1, &excerpt(detail));
                kinds.insert(kind, Repeats { last_line: Instant::now(), unlogged: 0, example: String::new() });
            }
        }
    }

    /// Writes the counts as they fall due, so that the end of a burst is logged too.
    pub async fn report_counts(&self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.0.lock().retain(|&kind, repeats| {
                if repeats.last_line.elapsed() < PAUSE {
                    return true;
                }
                repeats.last_line = Instant::now();
                let count = std::mem::take(&mut repeats.unlogged);
                if count > 0 {
                    write_line(kind, count, &repeats.example);
                }
                count > 0
            });
        }
    }
}

fn write_line((what, fault): Kind, count: u64, detail: &str) {
    tracing::warn!(fault, count, detail, "{what}");
}
