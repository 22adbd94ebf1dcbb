//! The process around a command: its threads, descriptors, signals and output.

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use tokio::runtime::Builder;

use super::logging;

/// Runs `work` on this many threads, or on one per core.
pub fn run<T>(workers: Option<NonZeroUsize>, work: impl Future<Output = Result<T>>) -> Result<T> {
    // Each host and each caller takes a descriptor.
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the descriptor limit")?;
    let workers = workers.or(std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    let mut builder = if workers == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.worker_threads(workers).enable_all().build()?;
    let result = runtime.block_on(work);
    // A thread may be stuck reading standard input or resolving a name.
    runtime.shutdown_background();
    result
}

/// A client has one link, which more threads would only hand around.
pub fn run_client<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let _log = logging::start(logging::Format::Text, tracing::Level::INFO);
    run(Some(NonZeroUsize::MIN), work)
}

/// Completes at SIGTERM or Ctrl-C. A second signal ends the process at once.
pub fn shutdown_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut next_signal = async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    Ok(async move {
        next_signal().await;
        tracing::info!("stopping once open requests have finished; signal again to stop now");
        tokio::spawn(async move {
            next_signal().await;
            std::process::exit(130);
        });
    })
}

/// Writes a result. Unlike `println!`, it does not panic when the reader has gone.
pub fn print_line(line: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").context("cannot write to standard output")
}
