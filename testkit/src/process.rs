//! Child processes that are ended, by their id, on drop.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::until;

/// A running program with a home folder of its own. Its output goes to files there.
pub struct Process {
    /// The process; its standard input is a pipe.
    pub child: Child,
    home: TempDir,
}

impl Process {
    /// Starts `program`.
    pub fn start(program: impl AsRef<OsStr>, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Self> {
        Self::of(Command::new(program).args(args))
    }

    /// Starts `command`.
    pub fn of(command: &mut Command) -> Result<Self> {
        let home = tempfile::tempdir()?;
        command.env("HOME", home.path()).env_remove("XDG_STATE_HOME").stdin(Stdio::piped());
        command.stdout(File::create(home.path().join("out"))?).stderr(File::create(home.path().join("err"))?);
        let child = command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { child, home })
    }

    /// A path in its home folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Its standard output so far.
    pub fn out(&self) -> String {
        fs::read_to_string(self.path("out")).unwrap_or_default()
    }

    /// Its standard error so far.
    pub fn err(&self) -> String {
        fs::read_to_string(self.path("err")).unwrap_or_default()
    }

    /// Waits for the line of standard output with this index.
    pub async fn line(&self, index: usize) -> Result<String> {
        until("a line", async || self.out().matches('\n').count() > index).await.with_context(|| self.err())?;
        Ok(self.out().lines().nth(index).unwrap_or_default().to_owned())
    }

    /// Waits until standard error holds `text`, and returns the word after it.
    pub async fn said(&self, text: &str) -> Result<String> {
        let after = || Some(self.err().split_once(text)?.1.split_once('\n')?.0.to_owned());
        until(text, async || after().is_some()).await.with_context(|| self.err())?;
        Ok(after().unwrap_or_default().split_whitespace().next().unwrap_or_default().to_owned())
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), Signal::TERM)?)
    }

    /// Waits for its end, and returns its exit code.
    pub async fn exit_code(&mut self) -> Result<i32> {
        until("the exit", async || !matches!(self.child.try_wait(), Ok(None))).await.with_context(|| self.err())?;
        self.child.wait()?.code().context("a signal ended it")
    }

    /// The time that all its threads have spent on a core, in user and kernel mode. Linux only.
    pub fn cpu_time(&self) -> Result<Duration> {
        let of_thread = |thread: std::io::Result<fs::DirEntry>| {
            let stats = fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
            Ok(Duration::from_nanos(stats.split(' ').next().and_then(|time| time.parse().ok()).unwrap_or(0)))
        };
        fs::read_dir(format!("/proc/{}/task", self.child.id()))?.map(of_thread).sum()
    }

    /// Its resident memory in bytes. Linux only.
    pub fn memory(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"));
        Ok(kib.context("no VmRSS")?.parse::<u64>()? * 1024)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
