//! The table of a run's figures, with a column for each engine at each level.

use crate::findings::stats::samples_needed;
use crate::findings::{Basis, Distribution, LevelResult};
use crate::model::Run;
use crate::report::document::{Block, Cell, Table, Tone};
use crate::report::render::terminal;
use crate::report::sections::tables::estimate;
use crate::text::{count, figure, listed, percent};

const TOO_FEW: &str = "*";

const USUAL_PERCENTS: [f64; 3] = [50.0, 95.0, 99.0];

const WINDOW: &str = "Window (s)";
const WINDOW_NOTE: &str = "Requests start only within the window, and rates count only what falls inside it. The duration \
    and the totals run to the end of the last request.";

/// Room for a figure or an engine's name, and the gap before it.
const MIN_COLUMN_WIDTH: usize = 12;
const LABELS_WIDTH: usize = 28;

/// Each table has as many levels as the terminal has room for.
pub fn blocks(run: &Run, results: &[LevelResult]) -> Vec<Block> {
    let engines = &run.manifest.engines;
    let width = |text: &str| text.chars().count() + terminal::GAP;
    let column_width = engines.iter().map(|engine| width(&engine.name)).fold(MIN_COLUMN_WIDTH, usize::max);
    let first_column_width = results.iter().map(|result| width(&result.label)).fold(column_width, usize::max);
    let level_width = first_column_width + column_width * engines.len().saturating_sub(1);
    let levels_in_a_table = ((terminal::width() - LABELS_WIDTH) / level_width).max(1);
    let mut levels: Vec<&[LevelResult]> = results.chunk_by(|a, b| a.level == b.level).collect();
    let place = run.manifest.order_by_load();
    levels.sort_by_key(|level| place(level[0].level));
    let mut percents = [&USUAL_PERCENTS[..], &run.manifest.percentiles].concat();
    percents.sort_by(f64::total_cmp);
    percents.dedup();
    let tables: Vec<Table> = levels.chunks(levels_in_a_table).map(|levels| table(levels, &percents)).collect();
    let is_used =
        |mark: &str| tables.iter().flat_map(|table| &table.rows).flatten().any(|cell| cell.text.contains(mark));
    let needed = percents.iter().map(|percent| format!("{} for p{percent}", count(samples_needed(*percent))));
    let notes = [
        (TOO_FEW, format!("{TOO_FEW} too few samples: it takes {}", listed(needed))),
        ("±", "± 95% interval over the repeats".into()),
        ("~", "~ estimated".into()),
        (WINDOW, WINDOW_NOTE.into()),
    ];
    let legend: Vec<Block> =
        notes.into_iter().filter(|(mark, _)| is_used(mark)).map(|(_, note)| Block::Aside(note)).collect();
    tables.into_iter().map(Block::Table).chain(legend).collect()
}

struct ResultsTable<'a> {
    table: Table,
    results: Vec<&'a LevelResult>,
    percents: &'a [f64],
}

impl ResultsTable<'_> {
    /// Left out if no engine has the figure.
    fn row<T: Into<Cell>>(&mut self, label: &str, cell: impl Fn(&LevelResult) -> Option<T>) {
        if self.results.iter().any(|result| cell(result).is_some()) {
            let cells = self.results.iter().map(|result| cell(result).map_or(Cell::none(), Into::into));
            self.table.push([label.into()].into_iter().chain(cells));
        }
    }

    /// Left out if it is 0 for all.
    fn count_row(&mut self, label: &str, requests: impl Fn(&LevelResult) -> u64) {
        if self.results.iter().any(|result| requests(result) > 0) {
            self.row(label, |result| Some(count(requests(result))));
        }
    }

    fn latency_rows(&mut self, name: &str, of: fn(&LevelResult) -> Option<&Distribution>) {
        self.row(&format!("{:<20}mean", format!("{name} (ms)")), |result| Some(figure(of(result)?.mean)));
        for percent in self.percents {
            self.row(&format!("{:>24}", format!("p{percent}")), |result| percentile(of(result)?, *percent));
        }
    }
}

fn table(levels: &[&[LevelResult]], percents: &[f64]) -> Table {
    let mut table = Table::new().text([""]);
    for level in levels {
        table = table.group(&level[0].label, level.iter().map(|result| &result.engine));
    }
    let mut rows = ResultsTable { table, results: levels.iter().copied().flatten().collect(), percents };
    rows.row("Completed", |result| Some(count(result.requests.completed)));
    rows.count_row("  of them short", |result| result.requests.short);
    rows.row("Failed", |result| {
        let tone = if result.requests.failed > 0 { Tone::Bad } else { Tone::Plain };
        Some(tone.cell(count(result.requests.failed)))
    });
    rows.count_row("Unanswered at the end", |result| result.requests.unanswered);
    rows.count_row("Cancelled or not sent", |LevelResult { requests, .. }| {
        requests.started - requests.completed - requests.failed - requests.unanswered
    });

    rows.row("Duration (s)", |result| Some(figure(result.totals.duration_s)));
    if rows.results.iter().any(|result| figure(result.window_s) != figure(result.totals.duration_s)) {
        rows.row(WINDOW, |result| Some(figure(result.window_s)));
    }
    let mark = |result: &LevelResult| if result.output_tokens_basis == Basis::Estimated { "~" } else { "" };
    rows.row("Total input tokens", |result| Some(count(result.totals.input_tokens)));
    rows.row("Total output tokens", |result| Some(format!("{}{}", mark(result), count(result.totals.output_tokens))));

    let samples = |gaps: &Option<Distribution>| gaps.as_ref().map(|gaps| gaps.n);
    let one_token_events =
        rows.results.iter().all(|result| samples(&result.event_gap_ms) == samples(&result.token_gap_ms));
    rows.latency_rows("TTFT", |result| result.ttft_ms.as_ref());
    rows.latency_rows("TPOT", |result| result.tpot_ms.as_ref());
    rows.latency_rows(if one_token_events { "ITL" } else { "ITL, by event" }, |result| result.event_gap_ms.as_ref());
    rows.latency_rows("End to end", |result| result.end_to_end_ms.as_ref());

    rows.row("Requests/s", |result| result.requests_per_s.as_ref().map(estimate));
    rows.row("Input tokens/s", |result| result.input_tokens_per_s.as_ref().map(estimate));
    rows.row("Output tokens/s, total", |result| {
        Some(Tone::Strong.cell(format!("{}{}", mark(result), estimate(result.output_tokens_per_s.as_ref()?))))
    });
    rows.row("  per request, p50", |result| percentile(result.output_tokens_per_s_per_request.as_ref()?, 50.0));
    rows.row("  lost in failures", |result| {
        Some(figure(result.failed_output_tokens_per_s.as_ref().filter(|lost| lost.value > 0.0)?.value))
    });
    rows.row("Total tokens/s", |result| {
        Some(format!("{}{}", mark(result), figure(result.input_tokens_per_s.as_ref()?.value + result.throughput()?)))
    });
    rows.row("Cached share", |result| result.cached_share.map(percent));
    rows.row("  ideal", |result| result.cached_share.and(result.ideal_cached_share).map(percent));
    rows.row("Goodput, requests/s", |result| result.slo.as_ref()?.goodput_requests_per_s.map(figure));
    rows.row("SLO", |result| Some(if result.slo.as_ref()?.passed { "met".into() } else { Tone::Bad.cell("missed") }));
    rows.row("Send lag (ms), p99", |result| Some(Tone::Faint.cell(figure(result.send_lag_ms.as_ref()?.p99.value))));
    rows.table
}

fn percentile(distribution: &Distribution, percent: f64) -> Option<Cell> {
    let usual = USUAL_PERCENTS.into_iter().zip([distribution.p50, distribution.p95, distribution.p99]);
    let usual = usual.map(|(percent, found)| (percent, found.value, found.too_few_samples));
    let others = distribution.percentiles.iter().map(|found| (found.percent, found.value, found.too_few_samples));
    let (_, value, too_few_samples) = usual.chain(others).find(|(known, ..)| *known == percent)?;
    Some(if too_few_samples { Tone::Faint.cell(format!("{TOO_FEW}{}", figure(value))) } else { figure(value).into() })
}
