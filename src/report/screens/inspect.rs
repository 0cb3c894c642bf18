//! What a workload would send, for people and as JSON.

use serde::Serialize;

use super::cache_breaks;
use crate::error::Result;
use crate::model::{CacheBreaks, EngineMisses, Reading, SectionBreaks, Skipped, Unsent};
use crate::plan::{LengthCounts, LengthFigures, PlanStatistics, distinct_repeats};
use crate::plan::{Level, Load};
use crate::report::document::{Block, Document, Note, Section, Table, Tone};
use crate::text::{count, counted, figure, listed, percent};
use crate::time::Nanos;
use crate::workload::recording::{MeanLatency, RecordedLatency};

/// Totals are for one engine, over every level and repeat, without the warm-up.
#[derive(Serialize)]
pub struct Inspection {
    workload: String,
    /// None where the engine's speed decides it, as in a closed loop on a clock.
    requests: Option<u64>,
    duration_s: Option<f64>,
    input_tokens: LengthFigures,
    output_tokens: LengthFigures,
    skipped_rows: u64,
    ideal_cached_tokens: Option<u64>,
    ideal_cached_share: f64,
    #[serde(skip)]
    has_text: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    lru_cached_tokens: Option<u64>,
    /// These three are of one pass of the first level. The count is None where that is only sampled.
    sessions: Option<u64>,
    cache_breaks: Vec<SectionBreaks>,
    engine_misses: EngineMisses,
    #[serde(skip)]
    breaks: CacheBreaks,
    recording: Option<Reading>,
    assumed: Vec<String>,
    recorded_latency: Option<RecordedLatency>,
    changes: Vec<String>,
    skipped: Skipped,
    unsent: Unsent,
    levels: Vec<LevelInspection>,
    #[serde(skip)]
    shapes: [LengthCounts; 2],
}

#[derive(Serialize)]
struct LevelInspection {
    label: String,
    repeats: u32,
    requests: Option<u64>,
    /// The requests that the figures come from.
    surveyed_requests: u64,
    warmup_s: f64,
    duration_s: Option<f64>,
    arrivals: Option<ArrivalFigures>,
    sessions: Option<u64>,
    turns: Option<LengthFigures>,
    /// Each size of an LRU cache in tokens, with the share of prompt tokens that it would serve.
    cache_curve: Vec<(u64, f64)>,
}

#[derive(Serialize)]
struct ArrivalFigures {
    per_s: f64,
    /// The gaps' standard deviation over their mean.
    burstiness: f64,
    bucket_s: f64,
    per_s_over_time: Vec<f64>,
}

impl Inspection {
    pub fn new(workload: &str, levels: &[Level], cache_tokens: Option<u64>) -> Result<Inspection> {
        let mut all_statistics: Vec<(PlanStatistics, u64)> = Vec::new();
        let mut inspected: Vec<LevelInspection> = Vec::new();
        let (mut requests, mut duration_s) = (Some(0), Some(0.0));
        for level in levels {
            for (position, (repeat, copies)) in distinct_repeats(level).enumerate() {
                let statistics = PlanStatistics::of(&repeat, cache_tokens);
                statistics.demand.check()?;
                // Where the figures come from a sample, the first repeat's sample stands for all repeats.
                let stands_for_all = position == 0 && !statistics.demand.is_whole;
                let copies = if stands_for_all { level.workload.window.repeats.into() } else { copies };
                let figures = LevelInspection::new(level, &statistics);
                requests = requests.zip(figures.requests).map(|(sum, requests)| sum + requests * copies);
                duration_s = duration_s.zip(figures.duration_s).map(|(sum, seconds)| sum + seconds * copies as f64);
                if position == 0 {
                    inspected.push(figures);
                }
                all_statistics.push((statistics, copies));
                if stands_for_all {
                    break;
                }
            }
        }
        let total = |of: &dyn Fn(&PlanStatistics) -> u64| {
            all_statistics.iter().map(|(statistics, copies)| copies * of(statistics)).sum::<u64>()
        };
        let (mut input, mut output) = (LengthCounts::default(), LengthCounts::default());
        for (statistics, copies) in &all_statistics {
            input.merge(&statistics.demand.input, *copies);
            output.merge(&statistics.output, *copies);
        }
        let is_whole = all_statistics.iter().all(|(statistics, _)| statistics.demand.is_whole);
        let hits = |size: u64| {
            total(&|statistics| {
                statistics.cache_hits.iter().find(|(known, _)| *known == size).map_or(0, |(_, hits)| *hits)
            })
        };
        let recorded = levels.iter().find_map(|level| level.recorded.as_ref());
        let (ideal, skipped) = (
            total(&|statistics| statistics.ideal_cached_tokens),
            recorded.map(|recorded| recorded.read_problems().skipped).unwrap_or_default(),
        );
        let is_fitted = |level: &Level| level.workload.recording.as_ref().is_some_and(|recording| recording.fit);
        let mut changes =
            levels.iter().find_map(|level| Some(level.recorded.as_ref()?.changes(level.load))).unwrap_or_default();
        changes.extend(levels.iter().any(is_fitted).then(|| "a fit to the engines that only a run can show".into()));
        let first_pass = all_statistics.first().map(|(statistics, _)| statistics);
        let breaks = first_pass.map(|statistics| statistics.demand.cache_breaks.clone()).unwrap_or_default();
        Ok(Inspection {
            sessions: first_pass.filter(|statistics| statistics.demand.is_whole).map(|statistics| statistics.sessions),
            cache_breaks: breaks.by_section(),
            engine_misses: breaks.engine_misses,
            breaks,
            workload: workload.to_owned(),
            requests,
            duration_s,
            input_tokens: input.figures(is_whole),
            output_tokens: output.figures(is_whole),
            skipped_rows: skipped.rows(),
            ideal_cached_tokens: is_whole.then_some(ideal),
            has_text: all_statistics.iter().any(|(statistics, _)| statistics.demand.has_text),
            ideal_cached_share: ideal as f64 / input.sum().max(1) as f64,
            lru_cached_tokens: cache_tokens.map(hits),
            recording: recorded.map(|recorded| recorded.reading()),
            assumed: recorded.map(|recorded| recorded.tally().assumptions()).unwrap_or_default(),
            recorded_latency: recorded.and_then(|recorded| recorded.tally().latency()),
            changes,
            skipped,
            unsent: recorded.map(|recorded| recorded.read_problems().unsent).unwrap_or_default(),
            levels: inspected,
            shapes: [input, output],
        })
    }

    pub fn document(&self) -> Document {
        let mut source = Vec::new();
        source.extend(self.recording.map(|reading| labelled(Tone::Faint, "Read as", reading.to_string())));
        source.extend(self.assumed.iter().map(|sentence| labelled(Tone::Faint, "Assumed", sentence.clone())));
        source.extend(self.recorded_latency.map(|latency| labelled(Tone::Faint, "Recorded", latency_text(latency))));
        if !self.changes.is_empty() {
            source.push(labelled(Tone::Faint, "Changed", listed(&self.changes)));
        }
        let left_out = self.skipped.sentences().chain(self.unsent.sentences());
        let warnings = Block::notes(left_out.map(|sentence| Note::warning(sentence, None)));
        let parts = [source, self.level_blocks(), vec![self.length_table()], self.reuse()];
        let mut sections = Vec::from(parts.map(Section::untitled));
        sections.push(cache_breaks::section(&self.breaks));
        sections.push(Section::untitled(warnings));
        Document::new(&self.workload, sections)
    }

    /// The figures that differ between levels are shown for the last.
    fn at_last_level(&self) -> String {
        self.levels.last().filter(|_| self.levels.len() > 1).map_or(String::new(), |last| format!(" at {}", last.label))
    }

    fn level_blocks(&self) -> Vec<Block> {
        let mut table = Table::new().text(["Level"]).figures(["Requests", "Warm-up", "Window", "Repeats"]);
        let time =
            |seconds: Option<f64>| seconds.map_or("until done".into(), |seconds| Nanos::from_secs(seconds).to_string());
        for level in &self.levels {
            let requests = level.requests.map_or("as many as it takes".into(), count);
            table.push([
                level.label.clone(),
                requests,
                time(Some(level.warmup_s)),
                time(level.duration_s),
                count(level.repeats),
            ]);
        }
        let mut blocks = vec![Block::Table(table)];
        let Some(last) = self.levels.last() else { return blocks };
        let of_last = self.at_last_level();
        if let Some(ArrivalFigures { per_s, burstiness, bucket_s, per_s_over_time }) = &last.arrivals {
            let (peak, bucket) = (per_s_over_time.iter().copied().fold(*per_s, f64::max), Nanos::from_secs(*bucket_s));
            let figures = format!(
                "{} a second{of_last}, and {} in the busiest {bucket}; burstiness {} (0 is even, 1 is Poisson)",
                figure(*per_s),
                figure(peak),
                figure(*burstiness)
            );
            blocks.push(labelled(Tone::Strong, "Arrivals", format!("{figures}\n{}", sparkline(per_s_over_time))));
        }
        if let Some((sessions, turns)) = last.sessions.zip(last.turns.as_ref()) {
            let turns = format!(
                "{}{}, with a median of {} and at most {}",
                count(sessions),
                if last.requests == Some(last.surveyed_requests) { "" } else { " sampled" },
                figure(turns.median),
                counted(turns.max, "turn")
            );
            blocks.push(labelled(Tone::Strong, "Sessions", turns));
        }
        blocks
    }

    fn length_table(&self) -> Block {
        let mut table = Table::new().text(["Tokens"]).figures([
            "min",
            "median",
            "mean",
            "p90",
            "p99",
            "max",
            "sum",
            "from min to max",
        ]);
        for ((name, lengths), shape) in
            [("Input", &self.input_tokens), ("Output", &self.output_tokens)].into_iter().zip(&self.shapes)
        {
            let LengthFigures { sum, mean, median, min, max, p90, p99, .. } = lengths;
            let mut bins = [0.0; 16];
            shape.iter().for_each(|(tokens, times)| {
                bins[(u64::from(tokens - min) * 16 / (u64::from(max - min) + 1)) as usize] += times as f64
            });
            let shape = if min == max { String::new() } else { sparkline(&bins[..]) };
            table.push([
                name.to_owned(),
                count(*min),
                figure(*median),
                figure(*mean),
                count(*p90),
                count(*p99),
                count(*max),
                sum.map_or("–".into(), count),
                shape,
            ]);
        }
        Block::Table(table)
    }

    fn reuse(&self) -> Vec<Block> {
        let lacks_hashes = self.recording.is_some_and(|reading| reading.block_tokens.is_none());
        let Some(level) = self.levels.last().filter(|_| self.ideal_cached_share > 0.0) else {
            let reason = if lacks_hashes && !self.has_text {
                "the recording does not say what its prompts share"
            } else {
                "no prompts share a prefix"
            };
            return vec![labelled(Tone::Strong, "Reuse", format!("none: {reason}"))];
        };
        let ideal =
            format!("{} of prompt tokens could come from a cache without limits", percent(self.ideal_cached_share));
        let mut blocks = vec![labelled(Tone::Strong, "Reuse", ideal)];
        let best = level.cache_curve.last().map_or(0.0, |(_, share)| *share);
        // A size is left out if its hit rate is that of both its neighbours.
        let curve = &level.cache_curve;
        let is_flat = |position: usize| {
            let around = position.checked_sub(1).zip(curve.get(position + 1));
            around.is_some_and(|(before, (_, after))| after - curve[before].1 < best / 1000.0)
        };
        let shown =
            curve.iter().enumerate().filter(|(position, (_, share))| *share >= best / 50.0 && !is_flat(*position));
        let useful = shown.map(|(_, point)| point);
        let mut table = Table::new().figures(["KV cache (tokens)", "Hit rate (LRU)", ""]);
        let mut enough = None;
        for (size, share) in useful.filter(|_| best > 0.0) {
            table.push([
                count(*size),
                percent(*share),
                format!("{:<30}", "█".repeat((30.0 * share / best).round() as usize)),
            ]);
            enough = enough.or((*share >= 0.9 * best).then_some(*size));
            if *share >= 0.999 * best {
                break;
            }
        }
        if let Some(size) = enough {
            let (size, level) = (count(size), self.at_last_level());
            blocks.push(Block::Table(table));
            blocks.push(Block::Text(format!(
                "A cache of {size} tokens gets 90% of that{level}, on top of what running requests hold."
            )));
        }
        if let Some(tokens) = self.lru_cached_tokens {
            blocks.push(Block::Text(format!("The cache size asked for would serve {}.", counted(tokens, "token"))));
        }
        blocks
    }
}

fn labelled(tone: Tone, label: &str, text: String) -> Block {
    Block::Labelled(tone.cell(format!("{label:<8}")), text)
}

fn latency_text(RecordedLatency { ttft, tpot, last_token }: RecordedLatency) -> String {
    let means =
        [("TTFT", ttft), ("TPOT", tpot), ("last token after", last_token)].into_iter().filter_map(|(name, mean)| {
            let MeanLatency { mean_ms, requests } = mean?;
            Some(format!("{name} {} ({})", Nanos::from_secs(mean_ms / 1000.0), counted(requests, "request")))
        });
    format!("on average, {}", listed(means))
}

/// A bar for each value, in proportion to the largest.
fn sparkline(values: &[f64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let largest = values.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    values
        .iter()
        .map(|value| if *value > 0.0 { BARS[((value / largest * 8.0).ceil() as usize).clamp(1, 8) - 1] } else { '·' })
        .collect()
}

impl LevelInspection {
    fn new(level: &Level, statistics: &PlanStatistics) -> LevelInspection {
        let (PlanStatistics { demand, arrivals, turns, .. }, window) = (statistics, &level.workload.window);
        let is_untimed =
            level.load.is_recorded() && level.recorded.as_ref().is_some_and(|recorded| !recorded.reading().has_times);
        let is_open = !matches!(level.load, Load::Users(_)) && !is_untimed;
        let span = if level.load.is_recorded() { arrivals.span() } else { demand.last_arrival };
        let ran_out = is_open && level.can_run_out() && demand.is_whole;
        let per_bucket = |count: &u64| *count as f64 / arrivals.bucket.as_secs();
        let arrival_figures =
            arrivals.rate_and_burstiness().filter(|_| is_open).map(|(per_s, burstiness)| ArrivalFigures {
                per_s,
                burstiness,
                bucket_s: arrivals.bucket.as_secs(),
                per_s_over_time: arrivals.counts.iter().map(per_bucket).collect(),
            });
        LevelInspection {
            label: level.label(),
            repeats: window.repeats,
            requests: demand
                .is_whole
                .then_some(demand.requests)
                .or(window.requests.filter(|_| window.duration.is_none())),
            surveyed_requests: demand.requests,
            warmup_s: window.warmup.0.as_secs(),
            duration_s: ran_out.then_some(span).or(level.duration()).map(Nanos::as_secs),
            arrivals: arrival_figures,
            sessions: Some(turns.count()).filter(|sessions| *sessions > 0),
            turns: (turns.count() > 0).then(|| turns.figures(demand.is_whole)),
            cache_curve: statistics
                .cache_hits
                .iter()
                .map(|(size, hits)| (*size, *hits as f64 / demand.input.sum().max(1) as f64))
                .collect(),
        }
    }
}
