//! Which settings a tuning recommends, and whether their gain is beyond noise.

use serde::Serialize;

use super::trial_figures;
use crate::findings::results::{LevelResult, Repeat, result_of};
use crate::findings::stats::{Estimate, mean_and_error, sectioning_margin};
use crate::findings::verdict::{Contest, Verdict};
use crate::model::{Entrant, Objective, Run, Slo, Tuning};

/// Fewer prove nothing.
pub const MIN_REPEATS: u32 = 3;

/// The share of its requests that a setting may fail or cut short beyond those that the user's own does.
const MAX_MORE_BROKEN: f64 = 0.01;

#[derive(Clone, Debug, Serialize)]
pub struct Tuned {
    pub conclusion: Conclusion,
    /// The number of a trial with the settings that are recommended.
    pub trial: u32,
    /// Their engine in the final round, if they were in it.
    pub winner: Option<String>,
    /// Each finalist against the user's own settings.
    pub gains: Vec<Gain>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    Gain,
    /// Nothing was better than the user's own settings beyond noise.
    Keep,
    /// The user's own settings did not work, and the recommended ones do.
    OwnFailed,
    /// The final round has too few repeats, or none. The settings are the search's best.
    Unproven,
}

#[derive(Clone, Debug, Serialize)]
pub struct Gain {
    pub engine: String,
    /// Those that both completed.
    pub repeats: usize,
    /// None where one of the two had no goodput in a repeat.
    pub ratio: Option<Estimate>,
    /// In tokens a second.
    pub difference: Estimate,
    /// It failed or cut short more requests, so it cannot win.
    pub breaks_more: bool,
    pub is_beyond_noise: bool,
    /// Of one repeat's ratio, which shows how far one pair of trials can be trusted.
    #[serde(skip)]
    pub log_deviation: Option<f64>,
}

/// Whether a setting fails or cuts short too large a share of its requests, beside that of the user's own. Shedding
/// load can raise goodput, but only an SLO's error rate allows it.
pub fn breaks_more(share: f64, own_share: f64, slo: Option<&Slo>) -> bool {
    share > slo.and_then(|slo| slo.error_rate).map_or(own_share + MAX_MORE_BROKEN, |allowed| allowed.max(own_share))
}

pub fn find(run: &Run, results: &[LevelResult]) -> Option<Tuned> {
    let tuning = run.manifest.tuning.as_ref()?;
    let entrants = tuning.final_round.as_ref().map_or(&[][..], |round| &round.entrants);
    let measured: Vec<(&Entrant, &LevelResult)> =
        entrants.iter().filter_map(|entrant| Some((entrant, result_of(results, &entrant.name, 0)?))).collect();
    let own = measured.iter().find(|(entrant, _)| entrant.is_own);
    let finalists = measured.iter().filter(|(entrant, _)| !entrant.is_own);
    let gains: Vec<Gain> =
        finalists.clone().filter_map(|(_, result)| gain(run, tuning.objective, result, own?.1)).collect();
    let has_enough = |gain: &&Gain| gain.repeats >= MIN_REPEATS as usize;
    let best = gains.iter().filter(|gain| gain.is_beyond_noise);
    let best = best.max_by(|a, b| a.difference.value.total_cmp(&b.difference.value));
    let proven = finalists.filter(|(_, result)| complete(result).count() >= MIN_REPEATS as usize);
    let mean = |result: &LevelResult| objective_of(tuning.objective, result).unwrap_or(0.0);
    let strongest = proven.max_by(|a, b| mean(a.1).total_cmp(&mean(b.1))).filter(|_| !has_working_own(tuning));
    let (conclusion, winner) = match (best, strongest) {
        (Some(best), _) => (Conclusion::Gain, entrants.iter().find(|entrant| entrant.name == best.engine)),
        (_, Some((entrant, _))) => (Conclusion::OwnFailed, Some(*entrant)),
        _ if gains.iter().any(|gain| has_enough(&gain)) => (Conclusion::Keep, own.map(|(entrant, _)| *entrant)),
        _ if has_no_rival(tuning) => (Conclusion::Keep, None),
        _ => (Conclusion::Unproven, None),
    };
    let trial = winner.map(|entrant| entrant.trial).or(tuning.leader)?;
    Some(Tuned { conclusion, trial, winner: winner.map(|entrant| entrant.name.clone()), gains })
}

fn has_working_own(tuning: &Tuning) -> bool {
    tuning.measured().any(|(trial, _)| trial.is_own())
}

/// The search ended by itself, and found nothing to set against the user's own settings.
fn has_no_rival(tuning: &Tuning) -> bool {
    tuning.final_round.as_ref().is_some_and(|round| round.entrants.iter().all(|entrant| entrant.is_own))
}

fn complete(result: &LevelResult) -> impl Iterator<Item = &Repeat> {
    result.repeats.iter().filter(|repeat| repeat.complete)
}

fn objective_of(objective: Objective, result: &LevelResult) -> Option<f64> {
    match objective {
        Objective::Throughput => result.throughput(),
        Objective::Goodput => result.slo.as_ref()?.goodput_tokens_per_s,
    }
}

fn gain(run: &Run, objective: Objective, ours: &LevelResult, own: &LevelResult) -> Option<Gain> {
    let value = |repeat: &Repeat| repeat.goodput_tokens_per_s.unwrap_or(repeat.output_tokens_per_s);
    let paired = |repeat: &Repeat| Some((value(repeat), value(complete(own).find(|it| it.repeat == repeat.repeat)?)));
    let pairs: Vec<(f64, f64)> = complete(ours).filter_map(paired).collect();
    let differences: Vec<f64> = pairs.iter().map(|(ours, own)| ours - own).collect();
    let (mean, _) = mean_and_error(&differences)?;
    let interval = sectioning_margin(mean, &differences).map(|margin| (mean - margin, mean + margin));
    let contest = Contest::of(&[ours], &[own]);
    let ratio = if objective == Objective::Goodput { contest.goodput_ratio } else { contest.throughput_ratio };
    let ratio = ratio.filter(|_| pairs.iter().all(|(ours, own)| *ours > 0.0 && *own > 0.0));
    // Goodput also counts the tokens of warm-up requests that reach into the window, so it may be all of that.
    let ratio = ratio.filter(|_| !own.has_no_good_request());
    let is_ahead = match &ratio {
        Some(ratio) => Verdict::of(ratio) == Verdict::Ahead,
        None => interval.is_some_and(|(low, _)| low > 0.0),
    };
    let is_ahead = is_ahead && !ours.has_no_good_request();
    let figures = |result: &LevelResult| trial_figures(run, &result.engine, result.level);
    let slo = run.manifest.level(ours.level).and_then(|level| level.slo.as_ref());
    let shares = figures(ours).zip(figures(own)).map(|(ours, own)| (ours.broken_share, own.broken_share));
    let breaks_more = shares.is_some_and(|(ours, own)| breaks_more(ours, own, slo));
    let logs: Vec<f64> = pairs.iter().map(|(ours, own)| (ours / own).ln()).collect();
    let log_deviation = mean_and_error(&logs).and_then(|(_, error)| Some(error? * (logs.len() as f64).sqrt()));
    Some(Gain {
        engine: ours.engine.clone(),
        repeats: pairs.len(),
        ratio,
        difference: Estimate { value: mean, interval, n: pairs.len() },
        breaks_more,
        log_deviation,
        is_beyond_noise: is_ahead && !breaks_more && pairs.len() >= MIN_REPEATS as usize && ours.valid && own.valid,
    })
}
