//! Estimates how long a level will take, from the calibration with which a study begins.

use crate::error::{Error, Result};
use crate::findings::{self, Distribution, LevelResult};
use crate::model::{Mode, Phase, Run, Shard};
use crate::plan::{Load, Pass, Request};
use crate::runner::LevelPlan;
use crate::text::counted;
use crate::time::Nanos;

/// How many of a plan's first requests give its mean lengths.
const SAMPLED_REQUESTS: usize = 200;

/// The default is for engines that take no time.
#[derive(Default)]
pub struct Speeds {
    engines: Vec<EngineSpeed>,
    mode: Mode,
    /// The time to launch all launched engines once.
    pub launch: Nanos,
}

struct EngineSpeed {
    prefill_s_per_token: f64,
    /// With one request in the batch.
    tpot_s: f64,
    /// What each further request in the batch adds to the TPOT.
    tpot_s_per_extra_request: f64,
}

impl EngineSpeed {
    /// From the calibration's first level, which has one user, and its last, which has several.
    fn of(engine: &str, run: &Run, results: &[LevelResult]) -> Option<EngineSpeed> {
        let alone = results.iter().find(|result| result.engine == engine)?;
        let batched = results.iter().rfind(|result| result.engine == engine)?;
        let median_s = |ms: &Option<Distribution>| ms.as_ref().map(|ms| ms.p50.value / 1e3);
        let request = run.requests.iter().find(|request| request.level == alone.level)?;
        let tpot_s = median_s(&alone.tpot_ms).unwrap_or(0.0);
        let batched_tpot_s = median_s(&batched.tpot_ms).unwrap_or(tpot_s);
        let extra_requests = f64::from(batched.users?.saturating_sub(1).max(1));
        Some(EngineSpeed {
            prefill_s_per_token: median_s(&alone.ttft_ms)? / f64::from(request.prompt_tokens().max(1)),
            tpot_s,
            tpot_s_per_extra_request: (batched_tpot_s - tpot_s).max(0.0) / extra_requests,
        })
    }
}

impl Speeds {
    /// `run` holds only the calibration's levels.
    pub fn of(run: &Run) -> Result<Speeds> {
        let results = findings::results::measure(run)?.results;
        let records = &run.manifest.engines;
        let engines: Vec<EngineSpeed> =
            records.iter().filter_map(|engine| EngineSpeed::of(&engine.name, run, &results)).collect();
        if engines.is_empty() {
            return Err(Error::engine("no engine completed the study's first requests"));
        }
        let launches = records.iter().filter_map(|engine| Some(engine.launches.first()?.ready_after_ns));
        let mode = run.manifest.mode;
        Ok(Speeds { engines, mode, launch: time_for_all(mode, launches) })
    }

    /// The time of one repeat, if only primed prefixes are reused.
    pub fn time_of(&self, plan: &LevelPlan) -> Nanos {
        let level = &plan.level;
        let window = &level.workload.window;
        let pass = Pass { level: level.clone(), ordinal: 0, repeat: 0, run_salt: 0, shard: Shard::WHOLE };
        let planned = pass.sessions(Phase::Measured).flat_map(|session| session.requests);
        let sample: Vec<Request> = planned.take(SAMPLED_REQUESTS).collect();
        let mean = |tokens: fn(&Request) -> u32| {
            sample.iter().map(|request| f64::from(tokens(request))).sum::<f64>() / sample.len().max(1) as f64
        };
        let input = mean(Request::input_tokens);
        let output = mean(|request| request.output_tokens);
        let primed = pass.primers().iter().map(|primer| f64::from(primer.input_tokens())).fold(0.0, f64::max);
        let users = if let Load::Users(users) = level.load { f64::from(users) } else { 1.0 };
        // A level with a duration takes that, and then one more request for each user.
        let requests = window.requests.map_or(users, |requests| requests as f64);
        let prefill_tokens = primed + requests * (input - primed);
        let decode_steps = (requests / users).ceil() * output;
        let extra_tokens = requests * output - decode_steps;
        let time = |speed: &EngineSpeed| {
            let prefill_s = prefill_tokens * speed.prefill_s_per_token;
            let decode_s = decode_steps * speed.tpot_s + extra_tokens * speed.tpot_s_per_extra_request;
            window.warmup.0 + level.duration().unwrap_or_default() + Nanos::from_secs(prefill_s + decode_s)
        };
        time_for_all(self.mode, self.engines.iter().map(time))
    }

    /// The time of all repeats of these levels.
    pub fn total(&self, plans: &[LevelPlan]) -> Nanos {
        let times = plans.iter().map(|plan| self.time_of(plan).times(plan.level.workload.window.repeats.into()));
        times.fold(Nanos::ZERO, |sum, time| sum + time)
    }
}

/// The time for all engines, given the time of each.
fn time_for_all(mode: Mode, times: impl Iterator<Item = Nanos>) -> Nanos {
    times.fold(Nanos::ZERO, |all, time| if mode == Mode::Together { all.max(time) } else { all + time })
}

pub fn roughly(time: Nanos) -> String {
    match (time.as_secs() / 60.0).round() as u64 {
        0 => format!("{} s", time.as_secs().ceil()),
        minutes @ ..120 => counted(minutes, "minute"),
        minutes => format!("{} h {} min", minutes / 60, minutes % 60),
    }
}
