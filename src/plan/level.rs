//! A workload at one load, and the sessions that it generates.

use std::sync::Arc;

use super::interleave::interleaved;
use super::{Load, Recorded, Request, Sessions, arrivals, random, synthetic};
use crate::model::{Phase, mix};
use crate::time::Nanos;
use crate::workload::{ArrivalProcess, Workload};

const DEFAULT_DURATION: Nanos = Nanos::secs(60);

/// Keeps the seeds of repeats apart from those of phases, which are mixed with the phase's number.
const REPEAT_STREAM: u64 = 100;

/// One workload at one load.
#[derive(Clone)]
pub struct Level {
    pub workload: Arc<Workload>,
    pub load: Load,
    pub recorded: Option<Arc<Recorded>>,
}

impl Level {
    /// A level for each value of the workload's sweep.
    pub fn sweep(workload: Workload, recorded: Option<Recorded>) -> Vec<Level> {
        let loads = match &workload.arrival {
            None => recorded_speeds(&workload, recorded.as_ref())
                .into_iter()
                .map(|speed| Load::Recorded { speed })
                .collect(),
            Some(arrival) => match (&arrival.users, &arrival.rate) {
                (Some(users), _) => users.values().iter().copied().map(Load::Users).collect(),
                (_, Some(rates)) => rates.values().iter().copied().map(Load::Rate).collect(),
                _ => vec![Load::Stages],
            },
        };
        let workload = Arc::new(workload);
        let recorded = recorded.map(Arc::new);
        loads.into_iter().map(|load| Level { workload: workload.clone(), load, recorded: recorded.clone() }).collect()
    }

    pub fn label(&self) -> String {
        self.workload.name.as_ref().map_or_else(|| self.load.to_string(), |name| format!("{name}, {}", self.load))
    }

    /// The level as one of its repeats sends it. Each repeat draws its own arrivals and lengths, so that repeats are
    /// independent samples. The first uses the workload's seed itself.
    pub fn for_repeat(&self, repeat: u32) -> Level {
        if repeat == 0 {
            return self.clone();
        }
        let mut workload = Workload::clone(&self.workload);
        workload.seed = mix(mix(workload.seed, REPEAT_STREAM), repeat.into());
        Level { workload: Arc::new(workload), ..self.clone() }
    }

    /// How long requests are started for. None where the window ends with its last request.
    pub fn duration(&self) -> Option<Nanos> {
        let Workload { window, arrival, .. } = &*self.workload;
        if let Some(duration) = window.duration {
            return Some(duration.0);
        }
        let stages = arrival.iter().flat_map(|arrival| &arrival.stages);
        let stages_total = stages.map(|stage| stage.duration.0).reduce(|a, b| a + b);
        stages_total.or((!self.can_run_out()).then_some(DEFAULT_DURATION))
    }

    /// Whether its requests may all have been sent before its duration is over.
    pub fn can_run_out(&self) -> bool {
        self.recorded.is_some() || self.workload.window.requests.is_some()
    }

    /// How long after the start this user of a closed loop begins.
    pub fn stagger(&self, user: u32) -> Nanos {
        match (self.load, self.workload.arrival.as_ref().and_then(|arrival| arrival.stagger)) {
            (Load::Users(users), Some(span)) => span.0.times(f64::from(user) / f64::from(users)),
            _ => Nanos::ZERO,
        }
    }

    /// The requests of its window, in the order in which an engine with no latency would get them.
    pub fn measured_requests(&self) -> impl Iterator<Item = Request> + use<> {
        interleaved(self.unsalted_sessions(Phase::Measured), self.load)
    }

    /// Every session of a phase, before salting. Recorded rows that cannot be sent are still included.
    pub(super) fn unsalted_sessions(&self, phase: Phase) -> Sessions {
        let seed = if phase == Phase::Measured { self.workload.seed } else { mix(self.workload.seed, phase as u64) };
        let sessions = match &self.recorded {
            Some(recorded) => recorded.sessions(&self.workload, self.load),
            None => synthetic::sessions(self.workload.clone(), seed),
        };
        let mut sessions = random::with_think_time_and_cancellations(self.workload.clone(), seed, sessions);
        if let (Some(arrival), Load::Rate(_) | Load::Stages) = (&self.workload.arrival, self.load) {
            debug_assert_ne!(arrival.process(), ArrivalProcess::Closed);
            let times = arrivals::times(arrival, self.load, seed, phase);
            sessions = Box::new(sessions.zip(times).map(|(mut session, time)| {
                session.requests.iter_mut().for_each(|request| request.at = time);
                session
            }));
        }
        let (duration, count) = match phase {
            Phase::Warmup => (Some(self.workload.window.warmup.0), None),
            Phase::Measured => (self.duration(), self.workload.window.requests),
            Phase::Cooldown | Phase::Abandoned => (None, None),
        };
        let end = duration.unwrap_or(Nanos::NEVER);
        let mut left = count.unwrap_or(u64::MAX);
        Box::new(sessions.map_while(move |mut session| {
            session.requests.retain(|request| {
                let is_inside = left > 0;
                left -= u64::from(is_inside && request.is_sendable());
                is_inside
            });
            (session.requests.first()?.at < end).then_some(session)
        }))
    }
}

/// A search starts from the speed that the recording would otherwise be played at.
fn recorded_speeds(workload: &Workload, recorded: Option<&Recorded>) -> Vec<Option<f64>> {
    match workload.recording.as_ref().map(|recording| recording.speeds()) {
        Some(speeds @ [_, _, ..]) => speeds.iter().copied().map(Some).collect(),
        _ => vec![recorded.filter(|_| workload.slo.search).map(Recorded::speed)],
    }
}
