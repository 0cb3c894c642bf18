//! What a reader needs to trust the figures, or to measure them again.

use super::local_paths::LocalPaths;
use crate::findings::Findings;
use crate::findings::fairness::CheckStatus;
use crate::report::document::{Block, Table};
use crate::report::wording::{disclosure, fairness};
use crate::text::listed;

const TERMS: &str = "TTFT runs from a request's sending, or in an open loop from when it was due, to its first token. \
    TPOT is the time from its first token to its last, divided by the tokens after the first. Latencies are of completed \
    requests, and failures are counted beside them. A whisker is a 95% interval: over the repeats for a throughput \
    or a ratio. For a percentile it allows for correlated requests, so it can reach beyond the samples.";

pub fn blocks(findings: &Findings) -> Vec<Block> {
    let tables = [fairness_table(findings), disclosure_table(findings)];
    let mut blocks = vec![Block::Text(TERMS.into())];
    blocks.extend(tables.into_iter().filter(|table| !table.rows.is_empty()).map(Block::Table));
    blocks
}

pub fn fairness_table(findings: &Findings) -> Table {
    let rows = findings.fairness().iter().map(|check| {
        let status = match check.status() {
            CheckStatus::Fair => "yes",
            CheckStatus::Unfair => "no",
            CheckStatus::Unknown => "unknown",
        };
        vec![fairness::title(check.kind).to_owned(), status.to_owned(), fairness::detail(check, &findings.run.manifest)]
    });
    Table::titled("Fairness").text(["Check", "Holds", "Detail"]).with_rows(rows)
}

/// A cell may have several lines. `summary.json` has the paths in full.
fn disclosure_table(findings: &Findings) -> Table {
    let engines = disclosure::describe(&findings.run, findings.results());
    let items = engines.first().into_iter().flat_map(|first| first.items.keys());
    let values = |item: &String| engines.iter().map(|engine| engine.items.get(item)?.as_str()).collect::<Vec<_>>();
    let (known, unknown): (Vec<&String>, Vec<&String>) =
        items.partition(|item| values(item).iter().any(Option::is_some));
    let mut paths = LocalPaths::new("…/");
    let row = |item: &String| {
        let shortened = |value| if item == "checkpoint" { paths.in_word(value) } else { paths.in_text(value) };
        let cells = values(item).into_iter().map(|value| value.unwrap_or("unknown")).map(shortened);
        [title(item)].into_iter().chain(cells).collect()
    };
    let table = Table::titled("Disclosure").text(["Item"]).text(engines.iter().map(|engine| &engine.engine));
    let table = table.with_rows(known.into_iter().map(row));
    match listed(unknown) {
        unknown if unknown.is_empty() => table,
        unknown => table.with_note(format!("Not seen: {unknown}. A lineup can state them under [engine.disclosure].")),
    }
}

fn title(item: &str) -> String {
    let word = |(position, word): (usize, &str)| match word {
        "cpu" | "gpu" | "kv" | "cuda" => word.to_uppercase(),
        "cpus" => "CPUs".into(),
        _ if position == 0 => word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect(),
        _ => word.to_owned(),
    };
    item.split('_').enumerate().map(word).collect::<Vec<_>>().join(" ")
}
