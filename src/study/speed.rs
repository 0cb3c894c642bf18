//! How long a level will take, from the few requests with which a study begins.

use crate::error::{Error, Result};
use crate::findings::{Findings, LevelResult};
use crate::model::{CALIBRATION, Mode, Phase, Run, Shard};
use crate::plan::{Load, Pass};
use crate::runner::Step;
use crate::time::Nanos;

/// An endless plan is judged by its first requests.
const SAMPLE: usize = 200;

/// By default, those of engines that take no time.
#[derive(Default)]
pub struct Speeds {
    engines: Vec<Speed>,
    mode: Mode,
    /// Of all launched engines, once.
    pub launch: Nanos,
}

/// In seconds.
struct Speed {
    prompt_token: f64,
    step: f64,
    /// What each further request in the batch adds to a step.
    per_neighbour: f64,
}

impl Speeds {
    pub fn of(run: &Run, findings: &Findings) -> Result<Speeds> {
        let speed = |engine: &crate::model::EngineRecord| {
            let is_ours = |result: &&LevelResult| {
                result.engine == engine.name
                    && run.manifest.level(result.level).is_some_and(|level| level.experiment == CALIBRATION)
            };
            let (alone, batched) = (findings.results.iter().find(is_ours)?, findings.results.iter().rfind(is_ours)?);
            let seconds = |of: &Option<crate::findings::Distribution>| of.as_ref().map(|all| all.p50.value / 1e3);
            let request = run.requests.iter().find(|request| request.level == alone.level)?;
            let step = seconds(&alone.tpot_ms).unwrap_or(0.0);
            let neighbours = f64::from(batched.users?.saturating_sub(1).max(1));
            Some(Speed {
                prompt_token: seconds(&alone.ttft_ms)? / f64::from(request.prompt_tokens().max(1)),
                step,
                per_neighbour: (seconds(&batched.tpot_ms).unwrap_or(step) - step).max(0.0) / neighbours,
            })
        };
        let engines: Vec<Speed> = run.manifest.engines.iter().filter_map(speed).collect();
        if engines.is_empty() {
            return Err(Error::engine("no engine completed the study's first requests"));
        }
        let launches = run.manifest.engines.iter().filter_map(|engine| Some(engine.launches.first()?.ready_after_ns));
        let mode = run.manifest.mode;
        Ok(Speeds { engines, mode, launch: combined(mode, launches) })
    }

    /// Of one repeat, if nothing is reused.
    pub fn time_of(&self, step: &Step) -> Nanos {
        let (level, window) = (&step.level, &step.level.workload.window);
        let pass = Pass { level: level.clone(), ordinal: 0, repeat: 0, run_salt: 0, shard: Shard::WHOLE };
        let sample: Vec<_> = pass.sessions(Phase::Measured).flat_map(|session| session.requests).take(SAMPLE).collect();
        let mean = |of: fn(&crate::plan::Request) -> u32| {
            sample.iter().map(|request| f64::from(of(request))).sum::<f64>() / sample.len().max(1) as f64
        };
        let (input, output) = (mean(|request| request.input_tokens()), mean(|request| request.output_tokens));
        let primed = pass.primers().iter().map(|primer| f64::from(primer.input_tokens())).fold(0.0, f64::max);
        let users = if let Load::Users(users) = level.load { f64::from(users) } else { 1.0 };
        // A timed level ends with the wait for its last round.
        let requests = window.requests.map_or(users, |requests| requests as f64);
        let time = |speed: &Speed| {
            let steps = (requests / users).ceil() * output;
            let prefill = (primed + requests * (input - primed)) * speed.prompt_token;
            let work = prefill + steps * speed.step + (requests * output - steps) * speed.per_neighbour;
            window.warmup.0 + level.duration().unwrap_or_default() + Nanos::from_secs(work)
        };
        combined(self.mode, self.engines.iter().map(time))
    }

    pub fn total(&self, steps: &[Step]) -> Nanos {
        steps
            .iter()
            .fold(Nanos::ZERO, |sum, step| sum + self.time_of(step).times(step.level.workload.window.repeats.into()))
    }
}

fn combined(mode: Mode, times: impl Iterator<Item = Nanos>) -> Nanos {
    times.fold(Nanos::ZERO, |all, time| if mode == Mode::Together { all.max(time) } else { all + time })
}
