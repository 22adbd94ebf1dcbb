//! Running cases side by side. They take turns, so drift in the machine hits them alike.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keyrelay::identity::{Curve, HighS, SecretKey};

use crate::case::{Case, Sample, Stage, Way};
use crate::chart::{self, Bar};
use crate::report::{Spread, Table, mib};
use crate::subjects::move_to_cores;
use crate::{Options, cases};

const OFFERED_RATE: u32 = 5000;
const PACED_TURN: Duration = Duration::from_secs(1);
const COST_COLUMNS: [&str; 5] = ["", "CPU µs per request", "× HAProxy", "Client's CPU µs", "Requests/s"];

struct Row {
    stage: Stage,
    samples: Vec<Sample>,
}

impl Row {
    fn spread(&self, figure: impl Fn(&Sample) -> f64) -> Spread {
        Spread::of(self.samples.iter().map(figure))
    }
}

async fn start(options: &Options, cases: Vec<Case>) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for case in cases.into_iter().filter(|case| case.way == Way::HaProxy || options.wants(case.name)) {
        rows.push(Row { stage: Stage::start(options, case).await?, samples: Vec::new() });
    }
    Ok(rows)
}

async fn take_turns(rows: &mut [Row], length: Duration, rate: Option<u32>) -> Result<()> {
    for row in rows {
        row.samples.push(row.stage.take_turn(length, rate).await?);
    }
    Ok(())
}

/// The cells under [`COST_COLUMNS`]. Each round has its own ratio.
fn costs(rows: &[Row], index: usize) -> Vec<String> {
    let row = &rows[index];
    let haproxy = rows[..=index].iter().rfind(|row| row.stage.case.way == Way::HaProxy).unwrap_or(row);
    let ratios = row.samples.iter().zip(&haproxy.samples).map(|(own, theirs)| own.server / theirs.server);
    let client = row.samples[0].client.map(|_| row.spread(|sample| sample.client.unwrap_or_default()).median);
    vec![
        row.stage.case.name.into(),
        row.spread(|sample| sample.server).to_string(),
        Spread::of(ratios).median.to_string(),
        client.map(|cpu| cpu.to_string()).unwrap_or_default(),
        row.spread(|sample| sample.turn.rate()).median.to_string(),
    ]
}

fn add_row(table: &mut Table, cells: &[String]) {
    table.row(&cells.iter().map(|cell| cell as _).collect::<Vec<_>>());
}

/// One table. A group's programs have ended before the next group's start.
pub async fn run(options: &Options, groups: impl IntoIterator<Item = Vec<Case>>) -> Result<Table> {
    let mut table = Table::new(&[&COST_COLUMNS[..], &["p50 µs", "p99 µs"]].concat());
    for cases in groups {
        let curves = [Curve::Secp256k1, Curve::P256].into_iter();
        let curves = curves.filter(|&curve| cases.iter().any(|case| case.new_tokens == Some(curve)));
        let mut checks: Vec<_> = curves.map(|curve| (curve, Vec::new())).collect();
        let mut rows = start(options, cases).await?;
        for _ in 0..options.rounds.get() {
            take_turns(&mut rows, options.turn, None).await?;
            for (curve, costs) in &mut checks {
                costs.push(signature_check(*curve)?);
            }
        }
        for (index, row) in rows.iter().enumerate() {
            let latencies = [row.spread(|sample| sample.turn.p50), row.spread(|sample| sample.turn.p99)];
            add_row(&mut table, &[costs(&rows, index), latencies.map(|it| it.median.to_string()).into()].concat());
        }
        for (curve, costs) in checks {
            table.row(&[&format!("One {curve} signature check"), &Spread::of(costs), &"", &"", &"", &"", &""]);
        }
    }
    Ok(table)
}

/// The headline: cost at full load, then memory, and latency at a fixed rate. With the table comes its chart.
pub async fn peers(options: &Options) -> Result<(Table, String)> {
    let mut rows = start(options, cases::peers()).await?;
    for _ in 0..options.rounds.get() {
        take_turns(&mut rows, options.turn, None).await?;
    }
    let mut lines: Vec<_> = (0..rows.len()).map(|index| costs(&rows, index)).collect();
    let bar = |row: &Row| {
        let Case { name, way, .. } = row.stage.case;
        Bar { name, value: row.spread(|sample| sample.server), is_ours: way.is_ours() }
    };
    let chart =
        chart::draw("Server CPU per 1.3 KB callback, in µs; less is better", &rows.iter().map(bar).collect::<Vec<_>>());

    rows.iter_mut().for_each(|row| row.samples.clear());
    for _ in 0..options.rounds.get() {
        take_turns(&mut rows, PACED_TURN, Some(OFFERED_RATE)).await?;
    }
    let mut table =
        Table::new(&[&COST_COLUMNS[..], &["MiB", "At 5,000/s: CPU µs", "p50 µs", "p99 µs", "p99.9 µs"]].concat());
    for (row, line) in rows.iter().zip(&mut lines) {
        let figures: [fn(&Sample) -> f64; 4] = [|it| it.server, |it| it.turn.p50, |it| it.turn.p99, |it| it.turn.p999];
        line.push(mib(row.stage.server.process.memory()?).to_string());
        line.extend(figures.map(|figure| row.spread(figure).median.to_string()));
        add_row(&mut table, line);
    }
    Ok((table, chart))
}

/// Microseconds on the relay's core, over many signatures so that the branch predictor cannot learn one.
pub fn signature_check(curve: Curve) -> Result<f64> {
    const COUNT: u32 = 1000;
    let key = SecretKey::generate(curve);
    let signed: Vec<_> = (0..COUNT).map(u32::to_be_bytes).map(|message| (message, key.sign(&message))).collect();
    move_to_cores(&[0])?;
    let started = Instant::now();
    ensure!(signed.iter().all(|(message, signature)| key.did_key().verifies(message, signature, HighS::Accept)));
    let cost = started.elapsed().as_secs_f64() * 1e6 / f64::from(COUNT);
    move_to_cores(&[1]).map(|()| cost)
}
