//! Log lines on standard error.

use std::io::IsTerminal;

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Past this, lines are dropped: a stuck reader of the log must not stop traffic.
const MAX_WAITING_LINES: usize = 8192;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Logs until the result is dropped, which writes what still waits.
pub fn start(format: Format, level: Level) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LINES).finish(std::io::stderr());
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let lines = match format {
        Format::Text => {
            lines.with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).boxed()
        }
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    // Libraries would log URLs and headers, and with them tokens.
    tracing_subscriber::registry().with(Targets::new().with_target("keyrelay", level)).with(lines).init();
    guard
}
