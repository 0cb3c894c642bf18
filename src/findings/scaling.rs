//! How far one engine pulls ahead as the load grows.

use serde::Serialize;

use super::precision::bytes_per_token;
use super::results::LevelResult;
use super::saturation::Saturation;
use super::sweep::Sweep;
use super::verdict::{Contest, Verdict};
use crate::model::Run;

#[derive(Clone, Debug, Serialize)]
pub struct Scaling {
    pub name: String,
    /// From the lightest load up. Their figures are in `results`.
    pub levels: Vec<u32>,
    pub engines: Vec<ThroughputCurve>,
    /// Each later engine against the first.
    pub pairs: Vec<EnginePair>,
    pub published: Vec<PublishedBaseline>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ThroughputCurve {
    pub engine: String,
    pub best_level: u32,
    pub best_output_tokens_per_s: f64,
    /// None unless heavier loads were seen to add little.
    pub knee_level: Option<u32>,
    pub saturation: Saturation,
    pub single_user_tokens_per_s: Option<f64>,
    /// Memory bandwidth over the bytes of weights that one token reads.
    pub ceiling_tokens_per_s: Option<f64>,
    /// It is not known which weights a token reads, so the ceiling takes all.
    pub ceiling_assumes_all_weights: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct EnginePair {
    pub engine: String,
    pub baseline: String,
    pub points: Vec<LevelContest>,
    /// From this level up, the same engine is ahead at every one.
    pub gap_from_level: Option<u32>,
    /// The levels between which the lead changes hands.
    pub crossovers: Vec<(u32, u32)>,
}

/// The engine against the baseline at one level.
#[derive(Clone, Debug, Serialize)]
pub struct LevelContest {
    pub level: u32,
    #[serde(flatten)]
    pub contest: Contest,
}

#[derive(Clone, Debug, Serialize)]
pub struct PublishedBaseline {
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

fn curve(run: &Run, sweep: &Sweep, engine: &str) -> Option<ThroughputCurve> {
    let points: Vec<(u32, f64)> =
        sweep.results_of(engine).filter_map(|result| Some((result.level, result.throughput()?))).collect();
    let (best_level, best) = points.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let unstalled: Vec<&LevelResult> = sweep.results_of(engine).filter(|result| !result.has_stalled()).collect();
    let saturation = if unstalled.is_empty() && best > 0.0 { Saturation::Unclear } else { Saturation::of(&unstalled) };
    let alone = sweep.results_of(engine).find(|result| result.users == Some(1));
    let weights = run.manifest.engine(engine).and_then(bytes_per_token);
    let bandwidth = run.manifest.memory_bandwidth_gb_s.zip(weights);
    Some(ThroughputCurve {
        engine: engine.to_owned(),
        best_level,
        best_output_tokens_per_s: best,
        knee_level: saturation.knee_level(),
        saturation,
        single_user_tokens_per_s: alone.and_then(LevelResult::speed_per_request),
        ceiling_tokens_per_s: bandwidth.map(|(gb_s, weights)| gb_s * 1e9 / weights.bytes),
        ceiling_assumes_all_weights: bandwidth.is_some_and(|(_, weights)| weights.is_all_weights),
    })
}

fn pair(sweep: &Sweep, engine: &str, baseline: &str) -> EnginePair {
    let both = |level: &u32| {
        let contest = Contest::of(&[sweep.result(engine, *level)?], &[sweep.result(baseline, *level)?]);
        Some(LevelContest { level: *level, contest })
    };
    let points: Vec<LevelContest> = sweep.levels.iter().filter_map(both).collect();
    let last_lead = points.last().map(|point| point.contest.verdict).filter(|verdict| verdict.is_gap());
    let gaps: Vec<&LevelContest> = points.iter().filter(|point| point.contest.verdict.is_gap()).collect();
    let changes = gaps.windows(2).filter(|two| two[0].contest.verdict != two[1].contest.verdict);
    EnginePair {
        engine: engine.to_owned(),
        baseline: baseline.to_owned(),
        gap_from_level: points
            .iter()
            .rev()
            .take_while(|point| Some(point.contest.verdict) == last_lead)
            .last()
            .map(|point| point.level),
        crossovers: changes.map(|two| (two[0].level, two[1].level)).collect(),
        points,
    }
}

fn published(run: &Run, sweep: &Sweep) -> Vec<PublishedBaseline> {
    let beside = |figure: &crate::model::Published| PublishedBaseline {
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

impl EnginePair {
    /// The engine that is ahead at `point`, or without a verdict the one that was faster; and then the other.
    pub fn order(&self, point: &LevelContest) -> (&str, &str) {
        let baseline_leads = match point.contest.verdict {
            Verdict::Ahead => false,
            Verdict::Behind => true,
            Verdict::Equal | Verdict::Unclear => point.contest.speed_ratio().is_some_and(|ratio| ratio.value < 1.0),
        };
        if baseline_leads { (&self.baseline, &self.engine) } else { (&self.engine, &self.baseline) }
    }
}
