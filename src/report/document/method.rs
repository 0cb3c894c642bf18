//! What a reader needs to trust the figures, or to measure them again.

use super::{Block, ReportInput};
use crate::report::sheets;
use crate::text::shell_line;

const TERMS: &str = "TTFT runs from a request's sending, or in an open loop from when it was due, to its first token. \
    TPOT is the time from its first token to its last, over the tokens after the first. Latencies are of completed \
    requests, and failures are counted beside them. A whisker is a 95% interval: over the repeats for a throughput \
    or a ratio, and over the samples for a percentile.";

pub fn blocks(ReportInput { run, findings }: ReportInput) -> Vec<Block> {
    let manifest = &run.manifest;
    let sheets = [sheets::fairness(findings), sheets::disclosure(findings)];
    let mut blocks = vec![Block::Text(TERMS.into())];
    blocks.extend(sheets.into_iter().filter(|sheet| !sheet.rows.is_empty()).map(Block::Table));
    blocks.extend([
        Block::Heading("To repeat it".into()),
        Block::Command(shell_line(&repeatable(&manifest.command))),
        Block::Text(format!(
            "It ran with abreast {}, seed {} and salt {}. The run's manifest.json holds every setting.",
            manifest.abreast_version, manifest.seed, manifest.salt
        )),
    ]);
    blocks
}

/// Without the run's own folder, which a second run would refuse.
fn repeatable(command: &[String]) -> Vec<String> {
    let is_folder = |position: usize| {
        let word = command[position].as_str();
        word == "--out" || word.starts_with("--out=") || (position > 0 && command[position - 1] == "--out")
    };
    (0..command.len()).filter(|position| !is_folder(*position)).map(|position| command[position].clone()).collect()
}
