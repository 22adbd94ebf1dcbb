//! Records the commit that is being built, for `--version` and `/xrpc/_health`.

use std::process::Command;

fn git(args: &[&str]) -> Option<String> {
    let output = Command::new("git").args(args).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

fn main() {
    println!("cargo::rerun-if-env-changed=KEYRELAY_COMMIT");
    let commit = std::env::var("KEYRELAY_COMMIT").ok().filter(|commit| !commit.is_empty()).or_else(|| {
        println!("cargo::rerun-if-changed={}", git(&["rev-parse", "--git-path", "logs/HEAD"])?);
        git(&["rev-parse", "--short=12", "HEAD"])
    });
    println!("cargo::rustc-env=KEYRELAY_COMMIT={}", commit.as_deref().unwrap_or("unknown"));
}
