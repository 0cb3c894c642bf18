//! How far one engine pulls ahead as the load grows.

use serde::Serialize;

use super::disclosure::weight_bytes;
use super::results::LevelResult;
use super::stats::Estimate;
use super::sweep::{Sweep, Verdict, paired, verdict};
use crate::tables::Run;

/// The knee is the lightest load that gives this share of an engine's best throughput.
pub const KNEE_SHARE: f64 = 0.9;

#[derive(Clone, Debug, Serialize)]
pub struct Scaling {
    pub name: String,
    /// From the lightest load up. Their figures are in `results`.
    pub levels: Vec<u32>,
    pub engines: Vec<Curve>,
    /// Each later engine against the first.
    pub pairs: Vec<Pair>,
    pub published: Vec<Beside>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Curve {
    pub engine: String,
    pub best_level: u32,
    pub best_output_tokens_per_s: f64,
    /// None while throughput still rises at the heaviest load.
    pub knee_level: Option<u32>,
    pub single_user_tokens_per_s: Option<f64>,
    /// Memory bandwidth over the bytes of the weights.
    pub ceiling_tokens_per_s: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Pair {
    pub engine: String,
    pub baseline: String,
    pub points: Vec<Point>,
    /// From this level up, the same engine is ahead at every one.
    pub gap_from_level: Option<u32>,
    /// The levels between which the lead changes hands.
    pub crossovers: Vec<(u32, u32)>,
}

/// Each ratio is the engine's figure over the baseline's.
#[derive(Clone, Debug, Serialize)]
pub struct Point {
    pub level: u32,
    pub throughput_ratio: Option<Estimate>,
    pub ttft_ratio: Option<Estimate>,
    pub tpot_ratio: Option<Estimate>,
    pub end_to_end_ratio: Option<Estimate>,
    /// Of the engine against the baseline.
    pub verdict: Verdict,
    /// Both kept up with an open loop, so that only their latencies tell them apart.
    pub by_latency: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Beside {
    pub engine: String,
    pub users: u32,
    pub source: String,
    pub published_output_tokens_per_s: f64,
    pub measured_output_tokens_per_s: Option<f64>,
}

pub fn find(run: &Run, results: &[LevelResult]) -> Vec<Scaling> {
    let scaling = |sweep: Sweep| {
        let engines = sweep.engines();
        Scaling {
            name: sweep.name(),
            engines: engines.iter().filter_map(|engine| curve(run, &sweep, engine)).collect(),
            pairs: engines.iter().skip(1).map(|engine| pair(&sweep, engine, engines[0])).collect(),
            published: published(run, &sweep),
            levels: sweep.levels,
        }
    };
    Sweep::of_speed(run, results).into_iter().map(scaling).collect()
}

fn curve(run: &Run, sweep: &Sweep, engine: &str) -> Option<Curve> {
    let points: Vec<(u32, f64)> =
        sweep.results_of(engine).filter_map(|result| Some((result.level, result.throughput()?))).collect();
    let (best_level, best) = points.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let knee = points[..points.len() - 1].iter().find(|(_, speed)| best > 0.0 && *speed >= KNEE_SHARE * best);
    let alone = sweep.results_of(engine).find(|result| result.users == Some(1));
    let weights = run.manifest.engine(engine).and_then(weight_bytes);
    Some(Curve {
        engine: engine.to_owned(),
        best_level,
        best_output_tokens_per_s: best,
        knee_level: knee.map(|(level, _)| *level),
        single_user_tokens_per_s: alone.and_then(LevelResult::speed_per_request),
        ceiling_tokens_per_s: run.manifest.memory_bandwidth_gb_s.zip(weights).map(|(gb_s, bytes)| gb_s * 1e9 / bytes),
    })
}

fn pair(sweep: &Sweep, engine: &str, baseline: &str) -> Pair {
    let both = |level: &u32| Some(point(sweep.result(engine, *level)?, sweep.result(baseline, *level)?));
    let points: Vec<Point> = sweep.levels.iter().filter_map(both).collect();
    let last_lead = points.last().map(|point| point.verdict).filter(|verdict| verdict.is_gap());
    let gaps: Vec<&Point> = points.iter().filter(|point| point.verdict.is_gap()).collect();
    let changes = gaps.windows(2).filter(|two| two[0].verdict != two[1].verdict);
    Pair {
        engine: engine.to_owned(),
        baseline: baseline.to_owned(),
        gap_from_level: points
            .iter()
            .rev()
            .take_while(|point| Some(point.verdict) == last_lead)
            .last()
            .map(|point| point.level),
        crossovers: changes.map(|two| (two[0].level, two[1].level)).collect(),
        points,
    }
}

pub fn point(ours: &LevelResult, theirs: &LevelResult) -> Point {
    let throughput_ratio = paired(ours, theirs, |repeat| Some(repeat.output_tokens_per_s));
    let end_to_end_ratio = paired(ours, theirs, |repeat| repeat.end_to_end_p50_ms);
    let by_throughput = match (ours.requests.completed, theirs.requests.completed) {
        (1.., 0) if theirs.requests.failed > 0 => Verdict::Ahead,
        (0, 1..) if ours.requests.failed > 0 => Verdict::Behind,
        _ => throughput_ratio.as_ref().map_or(Verdict::Unclear, verdict),
    };
    // An engine that refuses load answers the rest sooner, which is no lead.
    let none_failed = ours.requests.failed + theirs.requests.failed == 0;
    let by_latency = ours.users.is_none() && none_failed && !by_throughput.is_gap();
    Point {
        level: ours.level,
        ttft_ratio: paired(ours, theirs, |repeat| repeat.ttft_p50_ms),
        tpot_ratio: paired(ours, theirs, |repeat| repeat.tpot_p50_ms),
        verdict: match &end_to_end_ratio {
            Some(ratio) if by_latency => verdict(&ratio.inverse()),
            _ => by_throughput,
        },
        throughput_ratio,
        end_to_end_ratio,
        by_latency,
    }
}

fn published(run: &Run, sweep: &Sweep) -> Vec<Beside> {
    let beside = |figure: &crate::engines::Published| Beside {
        engine: figure.engine.clone(),
        users: figure.users,
        source: figure.source.clone(),
        published_output_tokens_per_s: figure.output_tokens_per_s,
        measured_output_tokens_per_s: sweep
            .results_of(&figure.engine)
            .find(|result| result.users == Some(figure.users))
            .and_then(LevelResult::throughput),
    };
    run.manifest.published.iter().map(beside).collect()
}

impl Pair {
    /// The engine that is ahead at `point`, and then the other.
    pub fn order(&self, point: &Point) -> (&str, &str) {
        if point.baseline_leads() { (&self.baseline, &self.engine) } else { (&self.engine, &self.baseline) }
    }
}

impl Point {
    /// The ratio that decides, in which more is better for the engine.
    fn advantage(&self) -> Option<Estimate> {
        if self.by_latency {
            self.end_to_end_ratio.as_ref().map(Estimate::inverse)
        } else {
            self.throughput_ratio.clone()
        }
    }

    fn baseline_leads(&self) -> bool {
        self.advantage().map_or(self.verdict == Verdict::Behind, |ratio| ratio.value < 1.0)
    }

    /// How many times as fast the faster of the two was.
    pub fn lead(&self) -> Option<Estimate> {
        self.advantage().map(|ratio| if self.baseline_leads() { ratio.inverse() } else { ratio })
    }
}
