//! The live view on stderr: the engines side by side, or plain lines where that is no terminal.
//!
//! It is fed by the journal's thread and drawn by one of its own, so the replay never waits for it.

use std::collections::{HashMap, VecDeque};
use std::io::IsTerminal;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crate::findings::stats::median;
use crate::model::{Manifest, Metric, Phase};
use crate::plan::{Load, Pass};
use crate::replay::{JournalEvent, Scrape};
use crate::report::document::{Cell, Table, Tone};
use crate::report::render::panel::Panel;
use crate::report::render::terminal::{self, paragraph, styled};
use crate::text::{count, figure, percent, printable_lines};
use crate::time::{Epoch, Nanos};

const REDRAW_INTERVAL: Duration = Duration::from_millis(500);
const REDRAWS_PER_PLAIN_LINE: u32 = 20;

/// Speeds are over this many whole seconds, so that they do not flicker.
const RECENT_SECONDS: i64 = 5;
const RECENT_REQUESTS: usize = 32;

/// Columns keep their width, so that nothing moves as the figures change.
const COLUMN_WIDTH: usize = 11;
const LABEL_WIDTH: usize = 11;
const UNKNOWN: &str = "–";

#[derive(Default)]
pub struct Progress {
    state: Arc<Mutex<ProgressState>>,
    drawing: std::sync::OnceLock<std::thread::JoinHandle<()>>,
    shows_only_passes: bool,
}

#[derive(Default)]
struct ProgressState {
    view: Option<PassView>,
    panel: Option<Panel>,
    /// The engine and the number of each series that gives KV cache usage.
    kv_series: Vec<(u32, u64)>,
}

struct PassView {
    heading: String,
    epoch: Epoch,
    is_closed_loop: bool,
    requests: Option<u64>,
    /// The pass's start, its window's start, and its window's end if known.
    times: Option<(Nanos, Nanos, Option<Nanos>)>,
    engines: Vec<EngineCounts>,
    open: HashMap<u64, OpenRequest>,
}

#[derive(Default)]
struct EngineCounts {
    number: u32,
    name: String,
    in_flight: u64,
    completed: u64,
    failed: u64,
    /// No figure counts them. They are shown so that the user can stop a failing run early.
    failed_in_warmup: u64,
    /// Tokens by the whole second in which they came.
    tokens: VecDeque<(i64, u64)>,
    ttfts: VecDeque<Nanos>,
    kv_usage: Option<f64>,
    kv_tokens: Option<u64>,
    /// The tokens of its open requests. They give the KV cache usage where the engine does not report it.
    held_tokens: u64,
}

struct OpenRequest {
    /// Its position in the view's engines.
    column: usize,
    is_measured: bool,
    start: Nanos,
    input_tokens: u64,
    /// None before its first token.
    held_tokens: Option<u64>,
}

fn lock(state: &Mutex<ProgressState>) -> MutexGuard<'_, ProgressState> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn print(text: &str) {
    use std::io::Write;
    let _ = writeln!(anstream::stderr(), "{text}");
}

impl Progress {
    /// For a command that makes many runs, and has a line of its own for each.
    pub fn show_only_passes(&mut self) {
        self.shows_only_passes = true;
    }

    pub fn say(&self, text: &str) {
        if self.shows_only_passes {
            return;
        }
        let text = printable_lines(&crate::secrets::redact(text));
        let panel = lock(&self.state).panel.clone();
        let is_terminal = std::io::stderr().is_terminal();
        let text = if is_terminal { paragraph(&Cell::default(), &text).trim_end().to_owned() } else { text };
        panel.map_or_else(|| print(&text), |panel| panel.aside(|| print(&text)));
    }

    /// Starts showing a pass on the engines with these numbers.
    pub fn begin(&self, pass: &Pass, manifest: &Manifest, engines: &[usize]) {
        let counts = |number: &usize| EngineCounts {
            number: *number as u32,
            name: manifest.engines[*number].name.clone(),
            ..EngineCounts::default()
        };
        let view = PassView {
            heading: heading(pass, manifest.levels.len()),
            epoch: manifest.epoch,
            is_closed_loop: matches!(pass.level.load, Load::Users(_)),
            requests: pass.level.workload.window.requests,
            times: None,
            engines: engines.iter().map(counts).collect(),
            open: HashMap::new(),
        };
        let mut state = lock(&self.state);
        state.view = Some(view);
        state.panel = Panel::on_stderr();
        if self.shows_only_passes && state.panel.is_none() {
            return;
        }
        let weak_state = Arc::downgrade(&self.state);
        self.drawing.get_or_init(|| std::thread::spawn(move || keep_drawing(&weak_state)));
    }

    pub fn end(&self) {
        let mut state = lock(&self.state);
        let view = state.view.take();
        let panel = state.panel.take();
        drop(state);
        panel.inspect(Panel::clear);
        if let Some(PassView { heading, engines, .. }) = view {
            let summary = |counts: &EngineCounts| {
                format!("{} {} completed, {} failed", counts.name, count(counts.completed), count(counts.failed))
            };
            let summaries: Vec<String> = engines.iter().map(summary).collect();
            self.say(&format!("{heading}: {}", summaries.join("; ")));
        }
    }

    pub fn observer(&self) -> impl FnMut(&[JournalEvent]) + Send + use<> {
        let state = self.state.clone();
        move |events| {
            let mut state = lock(&state);
            events.iter().for_each(|event| state.on_event(event));
        }
    }
}

fn heading(pass: &Pass, levels: usize) -> String {
    let repeats = pass.level.workload.window.repeats;
    let repeat = if repeats > 1 { format!(", repeat {} of {repeats}", pass.repeat + 1) } else { String::new() };
    crate::text::printable(&format!("[{}/{levels}] {}{repeat}", pass.ordinal + 1, pass.level.label()))
}

/// A slow terminal holds up only this thread: nothing is written while the state is locked.
fn keep_drawing(state: &Weak<Mutex<ProgressState>>) {
    for redraw in (1..=REDRAWS_PER_PLAIN_LINE).cycle() {
        std::thread::sleep(REDRAW_INTERVAL);
        let Some(state) = state.upgrade() else { return };
        let state = lock(&state);
        let panel = state.panel.clone();
        let text = state.view.as_ref().map(|view| if panel.is_some() { view.card() } else { view.line() });
        drop(state);
        match (panel, text) {
            (Some(panel), Some(card)) => panel.draw(&card),
            (None, Some(line)) if redraw == REDRAWS_PER_PLAIN_LINE => print(&line),
            _ => {}
        }
    }
}

impl ProgressState {
    fn on_event(&mut self, event: &JournalEvent) {
        if let JournalEvent::Scrape(scrape) = event {
            self.on_scrape(scrape);
        } else if let Some(view) = &mut self.view {
            view.on_event(event);
        }
    }

    fn on_scrape(&mut self, Scrape { engine, new_series, values, .. }: &Scrape) {
        for (number, series) in new_series {
            if series.name == Some(Metric::KvUsage) {
                self.kv_series.push((*engine, *number));
            }
        }
        let kv_values = values.iter().filter(|(number, _)| self.kv_series.contains(&(*engine, *number)));
        let usage = kv_values.map(|(_, usage)| *usage).reduce(f64::max);
        let mut shown = self.view.iter_mut().flat_map(|view| &mut view.engines);
        if let Some(counts) = shown.find(|counts| counts.number == *engine) {
            counts.kv_usage = usage.or(counts.kv_usage);
        }
    }
}

impl PassView {
    fn on_event(&mut self, event: &JournalEvent) -> Option<()> {
        match event {
            JournalEvent::Pass(pass) => {
                self.times = Some((pass.start, pass.window_start, pass.window_end));
                self.engines.iter_mut().find(|counts| counts.number == pass.engine)?.kv_tokens =
                    pass.capacity.kv_tokens;
            }
            JournalEvent::Released(released) => {
                let column = self.engines.iter().position(|counts| counts.number == released.engine)?;
                self.engines[column].in_flight += 1;
                let is_measured = released.phase == Phase::Measured;
                let input_tokens = released.estimated_input_tokens.into();
                self.open.insert(
                    released.key,
                    OpenRequest { column, is_measured, start: released.due, input_tokens, held_tokens: None },
                );
            }
            JournalEvent::Sent { key, sent, .. } if self.is_closed_loop => self.open.get_mut(key)?.start = *sent,
            JournalEvent::Output { key, output } => {
                let open = self.open.get_mut(key)?;
                self.engines[open.column].add_tokens(open, output.time, output.tokens.into());
            }
            JournalEvent::Ended(ended) => {
                let open = self.open.remove(&ended.key)?;
                let counts = &mut self.engines[open.column];
                counts.in_flight -= 1;
                counts.held_tokens -= open.held_tokens.unwrap_or(0);
                counts.completed += u64::from(open.is_measured && ended.outcome == crate::model::Outcome::Ok);
                let failed = if open.is_measured { &mut counts.failed } else { &mut counts.failed_in_warmup };
                *failed += u64::from(ended.outcome.is_failure());
            }
            JournalEvent::Sent { .. } | JournalEvent::Scrape(_) => {}
        }
        Some(())
    }

    fn status(&self) -> String {
        let now = self.epoch.elapsed();
        let left = |until: Nanos| Nanos::secs((until - now).as_secs().ceil() as i64);
        match (self.times, self.requests) {
            (None, _) => "preparing".into(),
            (Some((start, ..)), _) if now < start => format!("starts in {}", left(start)),
            (Some((_, window_start, _)), _) if now < window_start => format!("warm-up, {} left", left(window_start)),
            (Some((.., Some(end))), _) if now < end => format!("{} left", left(end)),
            (Some((.., Some(_))), _) => "waiting for the last answers".into(),
            (_, Some(requests)) => format!("{} of {} requests", count(self.fewest_ended()), count(requests)),
            (Some((_, window_start, None)), None) => {
                format!("{} in", Nanos::secs((now - window_start).as_secs() as i64))
            }
        }
    }

    fn figures(&self, counts: &EngineCounts) -> [(&'static str, String); 6] {
        let second = self.epoch.elapsed().as_secs() as i64;
        let first = self.times.map_or(second, |(start, ..)| start.as_secs() as i64 + 1).max(second - RECENT_SECONDS);
        let recent: u64 =
            counts.tokens.iter().filter(|(when, _)| (first..second).contains(when)).map(|(_, tokens)| tokens).sum();
        let derived = counts
            .kv_tokens
            .map(|capacity| format!("~{}", percent(counts.held_tokens as f64 / capacity.max(1) as f64)));
        let ttft =
            median(counts.ttfts.iter().map(|ttft| ttft.as_secs())).map(|ttft| Nanos::from_secs(ttft).to_string());
        let in_warmup =
            (counts.failed_in_warmup > 0).then(|| format!(" (+{} in warm-up)", count(counts.failed_in_warmup)));
        [
            ("tokens/s", (second > first).then(|| figure(recent as f64 / (second - first) as f64))),
            ("TTFT p50", ttft),
            ("in flight", Some(count(counts.in_flight))),
            ("completed", Some(count(counts.completed))),
            ("failed", Some(count(counts.failed) + &in_warmup.unwrap_or_default())),
            ("KV use", counts.kv_usage.map(percent).or(derived)),
        ]
        .map(|(name, value)| (name, value.unwrap_or(UNKNOWN.into())))
    }

    /// How much of the pass is over, where its end is known.
    fn share_done(&self) -> Option<f64> {
        let by_time = self
            .times
            .and_then(|(start, _, end)| Some((self.epoch.elapsed() - start).as_secs() / (end? - start).as_secs()));
        let by_count = self.requests.map(|requests| self.fewest_ended() as f64 / requests as f64);
        by_time.into_iter().chain(by_count).reduce(f64::max).map(|share| share.clamp(0.0, 1.0))
    }

    fn fewest_ended(&self) -> u64 {
        self.engines.iter().map(|counts| counts.completed + counts.failed).min().unwrap_or(0)
    }

    fn card(&self) -> String {
        let column = self.engines.iter().map(|counts| counts.name.chars().count()).fold(COLUMN_WIDTH, usize::max);
        let engines_per_table = ((terminal::width() - LABEL_WIDTH) / (column + terminal::GAP)).max(1);
        let length =
            (LABEL_WIDTH + (column + terminal::GAP) * engines_per_table.min(self.engines.len())).min(terminal::width());
        let done = (self.share_done().unwrap_or(0.0) * length as f64) as usize;
        let bar = "━".repeat(done) + &styled(Tone::Faint, &"─".repeat(length - done));
        let tables: String =
            self.engines.chunks(engines_per_table).map(|engines| self.table(engines, column)).collect();
        format!("{}: {}\n{bar}\n{tables}", styled(Tone::Strong, &self.heading), self.status())
    }

    fn table(&self, engines: &[EngineCounts], width: usize) -> String {
        let columns: Vec<_> = engines.iter().map(|counts| self.figures(counts)).collect();
        let mut table =
            Table::new().text([""]).figures(engines.iter().map(|counts| format!("{:>width$}", counts.name)));
        for (row, (name, _)) in columns.first().into_iter().flatten().enumerate() {
            let cells = columns.iter().map(|column| match column[row].1.as_str() {
                UNKNOWN => Tone::Faint.cell(UNKNOWN),
                value if *name == "failed" && value != "0" => Tone::Bad.cell(value),
                value => value.into(),
            });
            table.push([format!("  {name}").into()].into_iter().chain(cells));
        }
        terminal::table(&table)
    }

    fn line(&self) -> String {
        let engine = |counts: &EngineCounts| {
            format!(
                "\n  {}: {}",
                counts.name,
                self.figures(counts).map(|(name, value)| format!("{name} {value}")).join(", ")
            )
        };
        format!("{}: {}{}", self.heading, self.status(), self.engines.iter().map(engine).collect::<String>())
    }
}

impl EngineCounts {
    fn add_tokens(&mut self, open: &mut OpenRequest, time: Nanos, tokens: u64) {
        let added = tokens + if open.held_tokens.is_none() { open.input_tokens } else { 0 };
        if open.held_tokens.is_none() {
            self.ttfts.truncate(RECENT_REQUESTS - 1);
            self.ttfts.push_front(time - open.start);
        }
        *open.held_tokens.get_or_insert(0) += added;
        self.held_tokens += added;
        let second = time.0 / 1_000_000_000;
        match self.tokens.iter_mut().find(|(when, _)| *when == second) {
            Some((_, sum)) => *sum += tokens,
            None => {
                self.tokens.truncate(RECENT_SECONDS as usize + 1);
                self.tokens.push_front((second, tokens));
            }
        }
    }
}
