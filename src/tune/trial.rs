//! One trial: a launch of one setting, and one or two brief passes. A clear loser gets no second.

use super::configured::Configured;
use super::space::Choice;
use super::tuner::{TRIALS, Tuner};
use crate::error::{Error, Exit, Result};
use crate::findings::launches;
use crate::findings::tuning::trial_figures;
use crate::model::{Run, TrialFigures, TuningTrial};
use crate::report::wording::answers::setting_name;
use crate::runner::{FinishedRun, LevelPlan, RunOptions, Runner};
use crate::secrets;
use crate::tables::Folder;
use crate::text::{clipped, count, figure, percent};
use crate::time::Nanos;

/// A setting with less than this share of the best score is dropped after its first pass.
const CLEAR_LOSS: f64 = 0.8;

/// An engine may round its cache up by this factor.
const KV_ROUNDING: f64 = 1.02;

const MAX_FAILURE_CHARS: usize = 300;

pub struct TrialRequest {
    pub space: usize,
    pub choice: Choice,
    /// Lighter loads to play after its own.
    pub profile: Vec<LevelPlan>,
    pub time_limit: Nanos,
}

/// False if the time ran out before it had a result.
pub fn play(tuner: &mut Tuner, request: TrialRequest) -> Result<bool> {
    tuner.interrupt.check()?;
    let space = &tuner.spaces[request.space];
    let Some(configured) =
        tuner.configure((request.space, &request.choice)).filter(|_| request.time_limit > Nanos::ZERO)
    else {
        return Ok(false);
    };
    tuner.folder.inner(TRIALS)?;
    let earlier = tuner.state.tuning.trials.last().map_or(0, |trial| trial.number);
    let number = (earlier.saturating_add(1)..u32::MAX).find(|number| !tuner.path_of(number).exists()).unwrap_or(0);
    let mut trial = TuningTrial {
        number,
        space: request.space,
        changes: space.changes(&request.choice),
        choice: request.choice.clone(),
        began_ns: tuner.spent(),
        is_profile: !request.profile.is_empty(),
        ..TuningTrial::default()
    };
    let left = tuner.whole_seconds_left();
    tuner.say(&format!("Trial {number}, {left} left: {}", setting_name(&tuner.state.tuning, &trial)));
    let limited = tuner.interrupt.or_after(request.time_limit.to_duration());
    let folder = Folder::create(&tuner.path_of(number))?;
    let options = RunOptions::new(&tuner.plan.experiment, configured.lineup.clone(), folder);
    let mut runner = Runner::new(options, limited);
    let plans = [vec![tuner.trial_plan(tuner.window())?], request.profile].concat();
    let played = play_passes(tuner, &mut runner, plans, &configured);
    let (run, error) = match runner.finish(played) {
        Ok(FinishedRun { findings, error }) => (Some(findings.run), error),
        Err(error) => (None, Some(error)),
    };
    trial.took_ns = tuner.spent() - trial.began_ns;
    tuner.interrupt.check()?;
    match error {
        Some(error) if error.exit == Exit::Engine => trial.failure = Some(summary(&error.to_string())),
        Some(error) if error.exit != Exit::Interrupted => return Err(error),
        _ => run.iter().for_each(|run| add_results(&mut trial, run)),
    }
    if trial.figures.is_none() && limited.is_requested() {
        tuner.say("  The time ran out before it had a result.");
        return tuner.store().map(|()| false);
    }
    if trial.figures.is_none() {
        trial.failure.get_or_insert("abreast lost some of its events".into());
    }
    trial.is_dropped_early = trial.figures.is_some() && trial.passes < tuner.window().passes;
    if let Some(figures) = &mut trial.figures {
        figures.mean_request_ns = figures.mean_request_ns.max(request_time(&tuner.plan, figures).unwrap_or_default());
    }
    tuner.state.tuning.trials.push(trial);
    tuner.state.tuning.leader = tuner.best_trial().map(|(best, _)| best.number);
    tuner.state.tuning.trials.last().into_iter().for_each(|trial| tuner.say(&outcome(tuner, trial)));
    tuner.store().map(|()| true)
}

fn play_passes(tuner: &Tuner, runner: &mut Runner, plans: Vec<LevelPlan>, configured: &Configured) -> Result<()> {
    let levels = plans.len();
    runner.begin_turns(plans, &[configured.sizing])?;
    runner.check_turn(0, 0)?;
    check_kv_memory(runner, configured)?;
    if !runner.play_turn(0, 0, 0)? {
        return Ok(());
    }
    if tuner.window().passes > 1 && may_win(tuner, &runner.results([0])?) {
        runner.play_turn(0, 0, 1)?;
    }
    (1..levels).try_for_each(|level| runner.play_turn(0, level, 0).map(drop))
}

fn may_win(tuner: &Tuner, run: &Run) -> bool {
    let figures = run.manifest.engines.first().and_then(|engine| trial_figures(run, &engine.name, 0));
    let best = tuner.best_trial().map_or(0.0, |(_, best)| tuner.score(best));
    figures.is_some_and(|figures| tuner.score(&figures) >= CLEAR_LOSS * best)
}

/// By Little's law, since a short trial cuts requests off. None unless the users are always waiting for whole answers.
fn request_time(plan: &LevelPlan, figures: &TrialFigures) -> Option<Nanos> {
    let (workload, demand) = (&plan.level.workload, &plan.demand);
    let pauses = workload.arrival.as_ref().is_some_and(|it| it.think_time.is_some()) || demand.has_conversations;
    let is_known = !pauses && workload.request.fixed_length && figures.broken_share == 0.0 && figures.completed > 0;
    let output_tokens = demand.output_tokens as f64 / demand.requests.max(1) as f64;
    let seconds = f64::from(plan.users()?) * output_tokens / figures.output_tokens_per_s;
    (is_known && seconds.is_finite()).then(|| Nanos::from_secs(seconds))
}

/// A flag that the engine file does not know may have made its cache larger.
fn check_kv_memory(runner: &Runner, configured: &Configured) -> Result<()> {
    match runner.engine(0).capacity.kv_tokens.zip(configured.max_kv_tokens) {
        Some((held, max)) if held as f64 > KV_ROUNDING * f64::from(max) => Err(Error::engine(format!(
            "its KV cache holds {} tokens, and the lineup allows {}",
            count(held),
            count(max)
        ))),
        _ => Ok(()),
    }
}

fn add_results(trial: &mut TuningTrial, run: &Run) {
    let Some(engine) = run.manifest.engines.first() else { return };
    trial.command = engine.launches.last().map(launches::command_line);
    // A launch that only showed the size of the engine's blocks is not needed again.
    let sizing_launches = engine.launches.iter().rev().skip(1).filter(|launch| launch.first_requests.is_empty());
    let passes = run.passes.iter().map(|pass| pass.end_ns - pass.start_ns);
    let other_times = passes.chain(sizing_launches.map(|launch| launch.ready_after_ns));
    trial.launch_ns = other_times.fold(trial.took_ns, |rest, time| rest - time);
    trial.passes = run.passes.iter().filter(|pass| pass.level == 0 && pass.complete).count() as u32;
    match &engine.died {
        Some(death) => trial.failure = Some(summary(death)),
        None => trial.figures = trial_figures(run, &engine.name, 0),
    }
}

/// An error's first line, and the last line of the engine's log that speaks of an error.
fn summary(error: &str) -> String {
    let mut lines = error.lines().map(str::trim).filter(|line| !line.is_empty());
    let first = lines.next().unwrap_or_default().trim_end_matches(" Its log ends:");
    let log: Vec<&str> = lines.collect();
    let with = |word: &str| log.iter().rfind(|line| line.to_lowercase().contains(word));
    let cause = with("error").or_else(|| with("fail")).or(log.last());
    let cause = cause.map_or(String::new(), |line| format!(" Its log says: {line}"));
    clipped(&secrets::redact(&format!("{first}{cause}")), MAX_FAILURE_CHARS)
}

fn outcome(tuner: &Tuner, trial: &TuningTrial) -> String {
    let Some(figures) = &trial.figures else {
        return format!("  It does not work: {}", trial.failure.as_deref().unwrap_or_default());
    };
    let speed = |figures: &TrialFigures| figure(figures.objective());
    let unit = if figures.goodput_tokens_per_s.is_some() { "tokens/s within the SLO" } else { "tokens/s" };
    let broken = match figures.broken_share > 0.0 {
        true => format!(", with {} of its requests failed or cut short", percent(figures.broken_share)),
        false => String::new(),
    };
    let unit = match figures.goodput_tokens_per_s {
        Some(goodput) if figure(goodput) != figure(figures.output_tokens_per_s) => {
            format!("{unit} and {} in all", figure(figures.output_tokens_per_s))
        }
        _ => unit.to_owned(),
    };
    let dropped = if trial.is_dropped_early { ", dropped early" } else { "" };
    let is_other = |(other, _): &(&TuningTrial, &TrialFigures)| other.number != trial.number;
    let ties = |(_, other): &(&TuningTrial, &TrialFigures)| {
        other.broken_share <= figures.broken_share && speed(other) == speed(figures)
    };
    let tied = || tuner.state.tuning.measured().filter(is_other).find(ties);
    match tuner.best_trial().filter(is_other).or_else(tied) {
        Some((_, of_best)) if of_best.objective() == 0.0 => format!("  {} {unit}{broken}{dropped}.", speed(figures)),
        Some((best, of_best)) => {
            format!("  {} {unit}{broken}{dropped}. Trial {} had {}.", speed(figures), best.number, speed(of_best))
        }
        None => format!("  {} {unit}{broken}, the best so far.", speed(figures)),
    }
}
