//! The dashboard: the engines side by side, then diagnoses, then notes.

use super::histogram::Bucket;
use super::status::{Availability, EngineStatus, Figure};
use crate::report::document::{Block, Cell, Document, Note, Section, Table, Tone};
use crate::report::render::terminal;
use crate::text::{clipped, count, counted, figure, percent};
use crate::time::Nanos;

/// A column's width does not depend on its figures, so that nothing moves as they change.
const MIN_COLUMN_WIDTH: usize = 13;
const MAX_COLUMN_WIDTH: usize = 22;
const LABELS_WIDTH: usize = 27;

pub fn render(statuses: &[EngineStatus]) -> String {
    let room = terminal::width() - LABELS_WIDTH;
    let engines_per_table = (room / (MIN_COLUMN_WIDTH + terminal::GAP)).clamp(1, statuses.len().max(1));
    let column = (room / engines_per_table - terminal::GAP).clamp(MIN_COLUMN_WIDTH, MAX_COLUMN_WIDTH);
    let tables = statuses.chunks(engines_per_table).map(|statuses| Block::Table(table(statuses, column)));
    let diagnoses = statuses.iter().flat_map(|status| &status.diagnoses);
    let mut notes: Vec<Note> =
        diagnoses.map(|found| Note::symptom(found.sentence(None), found.advice.clone())).collect();
    for status in statuses {
        notes.extend(status.notes.iter().map(|note| Note::remark(format!("{}: {note}", status.name))));
    }
    terminal::render(&Document::new("", vec![Section::untitled(tables.chain(Block::notes(notes)))]))
}

fn table(statuses: &[EngineStatus], column: usize) -> Table {
    let mut table = Table::new().text(["", ""]).figures(statuses.iter().map(|status| fitted(&status.name, column)));
    let mut row = |section: &str, label: &str, cell: &dyn Fn(&EngineStatus) -> Cell| {
        let cells = statuses.iter().map(cell).map(|cell| cell.tone.cell(fitted(&cell.text, column)));
        table.push([Tone::Strong.cell(format!("{section:<9}")), label.into()].into_iter().chain(cells));
    };
    let exposed = |of: fn(&EngineStatus) -> Figure| {
        statuses.iter().any(|status| matches!(of(status), Figure::Value(_) | Figure::Measuring))
    };
    let last = |of: fn(&EngineStatus) -> Option<f64>| {
        let seconds = statuses.iter().filter_map(of).reduce(f64::max);
        seconds.map_or("Lately".into(), |seconds| format!("Last {} s", figure(seconds.round().max(0.1))))
    };
    let whole = |value: f64| count(value as i64);
    row("", "Model", &|status| status.model.as_deref().map_or("–", file_name).into());
    row("", "State", &state);
    row("Now", "Running", &|status| {
        let slots = status.now.slots.map(|slots| format!(" of {}", count(slots))).unwrap_or_default();
        cell(status.now.running, |running| whole(running) + &slots)
    });
    row("", "Waiting", &|status| cell(status.now.waiting, whole));
    row("", "KV use", &|status| cell(status.now.kv_usage, percent));
    if exposed(|status| status.now.gpu_usage) {
        row("", "GPU use", &|status| cell(status.now.gpu_usage, percent));
    }
    row(&last(|status| status.rates.span_s), "Output tokens/s", &|status| {
        cell(status.rates.output_tokens_per_s, figure)
    });
    row("", "Prompt tokens/s", &|status| cell(status.rates.prompt_tokens_per_s, figure));
    row("", "Requests/s", &|status| cell(status.rates.requests_per_s, figure));
    if exposed(|status| status.rates.steps_per_s) {
        row("", "Steps/s", &|status| cell(status.rates.steps_per_s, figure));
    }
    row(&last(|status| status.recent.span_s), "TTFT p50", &|status| cell(status.recent.ttft_p50_s, bucket));
    row("", "TTFT p95", &|status| cell(status.recent.ttft_p95_s, bucket));
    row("", "Cached share", &|status| cell(status.recent.cached_share, percent));
    row("Lifetime", "Requests", &|status| cell(status.lifetime.requests, whole));
    row("", "Prompt tokens", &|status| cell(status.lifetime.prompt_tokens, whole));
    row("", "Output tokens", &|status| cell(status.lifetime.output_tokens, whole));
    if exposed(|status| status.lifetime.preemptions) {
        row("", "Preemptions", &|status| cell(status.lifetime.preemptions, whole));
    }
    table
}

fn fitted(text: &str, column: usize) -> String {
    format!("{:>column$}", if text.chars().count() > column { clipped(text, column - 1) } else { text.to_owned() })
}

fn cell<T>(figure: Figure<T>, show: impl Fn(T) -> String) -> Cell {
    match figure {
        Figure::Value(value) => show(value).into(),
        Figure::Measuring => Tone::Faint.cell("measuring"),
        Figure::NotExposed => Tone::Faint.cell("not exposed"),
        Figure::Unavailable => Tone::Faint.cell("–"),
    }
}

fn state(status: &EngineStatus) -> Cell {
    match status.state {
        Availability::Down => Tone::Bad.cell("down"),
        Availability::Silent => Tone::Warning.cell("silent"),
        _ if status.restarts > 0 => Tone::Warning.cell(format!("up, {}", counted(status.restarts, "restart"))),
        _ => "up".into(),
    }
}

/// A model is often named by its path, of which the last part is the most informative.
fn file_name(model: &str) -> &str {
    model.trim_end_matches('/').rsplit('/').next().unwrap_or(model)
}

fn bucket(Bucket { above, up_to }: Bucket) -> String {
    let low = Nanos::from_secs(above).to_string();
    let high = up_to.map(|bound| Nanos::from_secs(bound).to_string());
    match (high, low.rsplit_once(' ')) {
        (None, _) => format!("over {low}"),
        (Some(high), _) if above <= 0.0 => format!("up to {high}"),
        (Some(high), Some((number, unit))) if high.ends_with(&format!(" {unit}")) => format!("{number}–{high}"),
        (Some(high), _) => format!("{low}–{high}"),
    }
}
