//! Text that a command is given as a file, or as `-` for standard input.

use anyhow::{Context, Result};
use keyrelay::files::read_text_from;

/// The most that any link takes in one piece.
const MAX_LEN: u64 = 32 << 20;

pub fn name(file: &str) -> &str {
    if file == "-" { "standard input" } else { file }
}

pub fn read(file: &str) -> Result<String> {
    let text = match file {
        "-" => read_text_from(std::io::stdin(), MAX_LEN),
        path => std::fs::File::open(path).and_then(|file| read_text_from(file, MAX_LEN)),
    };
    text.with_context(|| format!("cannot read {}", name(file)))
}
