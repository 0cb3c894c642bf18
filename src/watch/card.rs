//! The dashboard: the engines side by side, then diagnoses, then notes.

use anstyle::Style;

use super::histogram::Bucket;
use super::view::{Availability, EngineStatus, Figure};
use crate::report::grid::{self, BOLD, DIM, Grid, RED, YELLOW, paragraph};
use crate::report::screen;
use crate::text::{clipped, count, counted, figure, percent};
use crate::time::Nanos;

/// A column's width does not depend on its figures, so that nothing moves as they change.
const MIN_COLUMN_WIDTH: usize = 13;
const MAX_COLUMN_WIDTH: usize = 22;
const LABELS_WIDTH: usize = 27;

type CardCell = (Style, String);

pub fn render(views: &[EngineStatus]) -> String {
    let room = grid::width() - LABELS_WIDTH;
    let engines_per_table = (room / (MIN_COLUMN_WIDTH + grid::GAP)).clamp(1, views.len().max(1));
    let column = (room / engines_per_table - grid::GAP).clamp(MIN_COLUMN_WIDTH, MAX_COLUMN_WIDTH);
    let tables: Vec<String> = views.chunks(engines_per_table).map(|views| table(views, column)).collect();
    let diagnoses = views.iter().flat_map(|view| &view.diagnoses).map(|diagnosis| {
        screen::diagnosis(&format!("{}: {}", diagnosis.engine, diagnosis.account()), diagnosis.advice.as_deref())
    });
    let notes = views
        .iter()
        .flat_map(|view| view.notes.iter().map(|note| paragraph("note: ", DIM, &format!("{}: {note}", view.name))));
    let remarks: String = diagnoses.chain(notes).collect();
    tables.join("\n") + if remarks.is_empty() { "" } else { "\n" } + &remarks
}

fn table(views: &[EngineStatus], column: usize) -> String {
    let mut grid = Grid::new(2);
    let mut row = |section: &str, label: &str, cell: &dyn Fn(&EngineStatus) -> CardCell| {
        let cells = views.iter().map(cell).map(|(style, text)| (style, fitted(&text, column)));
        grid.styled_row([(BOLD, format!("{section:<9}")), (Style::new(), label.to_owned())].into_iter().chain(cells));
    };
    let exposed = |of: fn(&EngineStatus) -> Figure| {
        views.iter().any(|view| matches!(of(view), Figure::Value(_) | Figure::Measuring))
    };
    let last = |of: fn(&EngineStatus) -> Option<f64>| {
        let seconds = views.iter().filter_map(of).reduce(f64::max);
        seconds.map_or("Lately".into(), |seconds| format!("Last {} s", figure(seconds.round().max(0.1))))
    };
    let whole = |value: f64| count(value as i64);
    row("", "", &|view| (BOLD, view.name.clone()));
    row("", "Model", &|view| (Style::new(), view.model.as_deref().map_or("–", file_name).into()));
    row("", "State", &state);
    row("Now", "Running", &|view| {
        let slots = view.now.slots.map(|slots| format!(" of {}", count(slots))).unwrap_or_default();
        cell(view.now.running, |running| whole(running) + &slots)
    });
    row("", "Waiting", &|view| cell(view.now.waiting, whole));
    row("", "KV use", &|view| cell(view.now.kv_usage, percent));
    if exposed(|view| view.now.gpu_usage) {
        row("", "GPU use", &|view| cell(view.now.gpu_usage, percent));
    }
    row(&last(|view| view.rates.span_s), "Output tokens/s", &|view| cell(view.rates.output_tokens_per_s, figure));
    row("", "Prompt tokens/s", &|view| cell(view.rates.prompt_tokens_per_s, figure));
    row("", "Requests/s", &|view| cell(view.rates.requests_per_s, figure));
    if exposed(|view| view.rates.steps_per_s) {
        row("", "Steps/s", &|view| cell(view.rates.steps_per_s, figure));
    }
    row(&last(|view| view.recent.span_s), "TTFT p50", &|view| cell(view.recent.ttft_p50_s, bucket));
    row("", "TTFT p95", &|view| cell(view.recent.ttft_p95_s, bucket));
    row("", "Cached share", &|view| cell(view.recent.cached_share, percent));
    row("Lifetime", "Requests", &|view| cell(view.lifetime.requests, whole));
    row("", "Prompt tokens", &|view| cell(view.lifetime.prompt_tokens, whole));
    row("", "Output tokens", &|view| cell(view.lifetime.output_tokens, whole));
    if exposed(|view| view.lifetime.preemptions) {
        row("", "Preemptions", &|view| cell(view.lifetime.preemptions, whole));
    }
    grid.render()
}

fn fitted(text: &str, column: usize) -> String {
    format!("{:>column$}", if text.chars().count() > column { clipped(text, column - 1) } else { text.to_owned() })
}

fn cell<T>(figure: Figure<T>, show: impl Fn(T) -> String) -> CardCell {
    match figure {
        Figure::Value(value) => (Style::new(), show(value)),
        Figure::Measuring => (DIM, "measuring".into()),
        Figure::NotExposed => (DIM, "not exposed".into()),
        Figure::Unavailable => (DIM, "–".into()),
    }
}

fn state(view: &EngineStatus) -> CardCell {
    match view.state {
        Availability::Down => (RED, "down".into()),
        Availability::Silent => (YELLOW, "silent".into()),
        _ if view.restarts > 0 => (YELLOW, format!("up, {}", counted(view.restarts, "restart"))),
        _ => (Style::new(), "up".into()),
    }
}

/// A model is often named by its path, of which the last part is the most informative.
fn file_name(model: &str) -> &str {
    model.trim_end_matches('/').rsplit('/').next().unwrap_or(model)
}

fn bucket(Bucket { above, up_to }: Bucket) -> String {
    let (low, high) = (Nanos::from_secs(above).to_string(), up_to.map(|bound| Nanos::from_secs(bound).to_string()));
    match (high, low.rsplit_once(' ')) {
        (None, _) => format!("over {low}"),
        (Some(high), _) if above <= 0.0 => format!("up to {high}"),
        (Some(high), Some((number, unit))) if high.ends_with(&format!(" {unit}")) => format!("{number}–{high}"),
        (Some(high), _) => format!("{low}–{high}"),
    }
}
