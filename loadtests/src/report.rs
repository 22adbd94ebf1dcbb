//! Markdown tables, and their places in a page.

use std::fmt::{self, Display, Formatter};
use std::path::Path;

use anyhow::{Context, Result};

pub struct Table(String);

impl Table {
    pub fn new(columns: &[&str]) -> Self {
        Self(format!("| {} |\n|{}\n", columns.join(" | "), "---|".repeat(columns.len())))
    }

    pub fn row(&mut self, cells: &[&dyn Display]) {
        self.0.extend(cells.iter().map(|cell| format!("| {cell} ")));
        self.0 += "|\n";
    }

    /// Adds a paragraph below the last row.
    pub fn note(&mut self, text: &str) {
        self.0 += &format!("\n{text}\n");
    }

    /// Replaces what stands between `<!-- part -->` and the next `<!-- end -->`.
    pub fn write_into(&self, page: &Path, part: &str) -> Result<()> {
        let text = std::fs::read_to_string(page).with_context(|| format!("cannot read {}", page.display()))?;
        let (start, end) = (format!("<!-- {part} -->"), "<!-- end -->");
        let around = text.split_once(&start).and_then(|(before, rest)| Some((before, rest.split_once(end)?.1)));
        let (before, after) = around.with_context(|| format!("{} has no {start} … {end}", page.display()))?;
        Ok(std::fs::write(page, format!("{before}{start}\n\n{self}\n{end}{after}"))?)
    }
}

impl Display for Table {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A measurement, shown to three digits or as a whole number.
#[derive(Clone, Copy)]
pub struct Figure(pub f64);

impl Display for Figure {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..9.995 => write!(formatter, "{:.2}", self.0),
            ..99.95 => write!(formatter, "{:.1}", self.0),
            _ => {
                let digits = format!("{:.0}", self.0);
                let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
                formatter.write_str(&groups.join(","))
            }
        }
    }
}

pub fn mib(bytes: u64) -> Figure {
    Figure(bytes as f64 / f64::from(1 << 20))
}

/// Several measurements of one thing.
#[derive(Clone, Copy)]
pub struct Spread {
    pub least: Figure,
    pub median: Figure,
    pub most: Figure,
}

impl Spread {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut samples: Vec<_> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let [least, median, most] = [0, samples.len() / 2, samples.len() - 1].map(|index| Figure(samples[index]));
        Self { least, median, most }
    }
}

impl Display for Spread {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({}–{})", self.median, self.least, self.most)
    }
}
