//! Which levels a study plays, and what it must say that it could not do.

use std::sync::Arc;

use clap::ValueEnum;

use super::sizes::{self, Size};
use super::speed::Speeds;
use crate::engines::{Deployment, Lineup, LineupEntry, Sizing};
use crate::error::{Error, Result};
use crate::model::{Capacity, Caveat, EngineRecord, Tokens};
use crate::plan::{Level, Load};
use crate::runner::Step;
use crate::text::{count, counted, listed};
use crate::time::Nanos;
use crate::workload::{Length, Suite, Workload};

/// Each launched engine's cache, where the lineup gives no size.
const DEFAULT_KV_TOKENS: Tokens = 32_768;

/// The longest that the full study spends on filling a running engine's cache.
const MAX_EXHAUSTION_TIME: Nanos = Nanos::secs(1800);

/// A quick repeat of a fast engine goes on for about this long.
const QUICK_REPEAT: Nanos = Nanos::secs(3);

/// In the order in which they are played. Those that need probes come last, since that takes a launch of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Experiment {
    Scaling,
    Greedy,
    Reuse,
    Depth,
    Exhaustion,
    Trace,
}

pub struct Design {
    pub lineup: Lineup,
    is_quick: bool,
    /// Each with its `--set` values.
    experiments: Vec<(Experiment, Vec<String>)>,
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub caveats: Vec<Caveat>,
}

impl Experiment {
    /// Also the name of its built-in workload.
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

impl Design {
    /// `settings` are `--set` values, each with its experiment's name in front. An empty `only` means all.
    pub fn new(mut lineup: Lineup, is_quick: bool, only: &[Experiment], settings: &[String]) -> Result<Design> {
        lineup.kv_tokens.get_or_insert(DEFAULT_KV_TOKENS);
        let chosen =
            Experiment::value_variants().iter().filter(|experiment| only.is_empty() || only.contains(experiment));
        let mut experiments: Vec<_> = chosen.map(|experiment| (*experiment, Vec::new())).collect();
        for setting in settings {
            let (name, rest) = setting.split_once('.').unwrap_or_default();
            let mut settable = experiments.iter_mut().filter(|(experiment, _)| *experiment != Experiment::Trace);
            let Some((_, own)) = settable.find(|(experiment, _)| experiment.name() == name.trim()) else {
                let error = Error::input(format!("--set {setting} does not start with one of this study's workloads"));
                return Err(error.help("write it like --set scaling.arrival.users=[1,4]"));
            };
            own.push(rest.to_owned());
        }
        Ok(Design { lineup, is_quick, experiments })
    }

    pub fn title(&self) -> &'static str {
        if self.is_quick { "quick study" } else { "study" }
    }

    pub fn restarts(&self) -> bool {
        !self.is_quick && self.launches_any()
    }

    fn launches_any(&self) -> bool {
        self.lineup.entries.iter().any(|entry| matches!(entry.deployment, Deployment::Launched(_)))
    }

    /// What can be said of its duration before the engines' speed is known.
    pub fn opening(&self, steps: &[Step]) -> String {
        if self.is_quick {
            return "The quick study measures the engines' speed, and sizes its load to about seven minutes. Launches add to that.".into();
        }
        let timed = steps.iter().filter_map(Step::duration).fold(Nanos::ZERO, |sum, time| sum + time);
        let repeats: u32 = steps.iter().map(|step| step.level.workload.window.repeats).sum();
        let restarts =
            if self.restarts() { format!(", launches it {}", counted(repeats, "time")) } else { String::new() };
        format!(
            "The study puts {timed} of timed load on each engine{restarts}, and adds levels that last as long as it needs. \
             The whole duration follows once their speed is known. After Ctrl-C, --resume goes on."
        )
    }

    /// Without `engines`, as if they had no limits.
    pub fn plan(&self, speeds: &Speeds, engines: &[EngineRecord]) -> Result<Plan> {
        let attached: Vec<&EngineRecord> = engines.iter().filter(|engine| engine.launches.is_empty()).collect();
        let mut planner = Planner {
            design: self,
            speeds,
            attached: attached.iter().map(|engine| engine.capacity).collect(),
            plan: Plan::default(),
        };
        if !attached.is_empty() {
            planner.caveat(
                format!(
                    "{} ran already, so the study could not set the KV size or the slots, \
                     or restart anything between levels",
                    listed(attached.iter().map(|engine| &engine.name))
                ),
                "launch the engines from a lineup; until then, salted prompts keep the levels apart",
            );
        }
        self.experiments.iter().try_for_each(|(experiment, settings)| planner.add(*experiment, settings))?;
        Ok(planner.plan)
    }
}

struct Planner<'a> {
    design: &'a Design,
    speeds: &'a Speeds,
    attached: Vec<Capacity>,
    plan: Plan,
}

impl Planner<'_> {
    fn caveat(&mut self, message: String, remedy: &str) {
        self.plan.caveats.push(Caveat { message, remedy: remedy.into() });
    }

    fn add(&mut self, experiment: Experiment, settings: &[String]) -> Result<()> {
        let (is_quick, name) = (self.design.is_quick, experiment.name());
        let must_fill = experiment == Experiment::Exhaustion && !self.attached.is_empty();
        let budget = if is_quick {
            sizes::quick_budget(experiment)
        } else if must_fill {
            MAX_EXHAUSTION_TIME
        } else {
            Nanos::NEVER
        };
        let mut choices = self.choices(experiment, settings, must_fill)?;
        let is_affordable = |steps: &Vec<Step>| self.speeds.total(steps) <= budget;
        let whole = choices
            .iter()
            .position(|steps| is_affordable(steps) && steps.iter().all(|step| self.has_context_for(step)));
        let is_optional = settings.is_empty() && (must_fill || experiment == Experiment::Depth);
        let smallest = choices.len().checked_sub(1).filter(|last| !is_optional || is_affordable(&choices[*last]));
        let Some(mut steps) = whole.or(smallest).map(|place| choices.swap_remove(place)) else {
            let why = choices.last().map_or("no engine tells the size of its cache".into(), |steps| {
                format!("it would take about {}", super::roughly(self.speeds.total(steps)))
            });
            self.caveat(
                format!("the {name} experiment was left out: {why}"),
                &format!("`abreast run {name}` runs it, with --set for its size"),
            );
            return Ok(());
        };
        let unfit: Vec<Step> =
            steps.extract_if(.., |step| !self.has_context_for(step) || !self.has_slots_for(step)).collect();
        if !unfit.is_empty() {
            let levels = listed(unfit.iter().map(|step| format!("“{}”", step.level.label())));
            self.caveat(
                format!("the {name} experiment left out {levels}, which the engines have no room for"),
                "raise `kv_tokens` in the lineup, or a running engine's context",
            );
        }
        let is_probed = matches!(experiment, Experiment::Exhaustion | Experiment::Trace)
            || (experiment == Experiment::Reuse && !is_quick);
        // Only the trace is worth a warning that an engine has no probes.
        let has_probes = |entry: &LineupEntry| entry.kind.as_ref().is_some_and(|kind| kind.probes.is_some());
        let all_have_them = self.attached.is_empty() && self.design.lineup.entries.iter().all(has_probes);
        let can_probe = all_have_them || experiment == Experiment::Trace;
        self.plan.steps.extend(steps.into_iter().map(|step| Step { probe: is_probed && can_probe, ..step }));
        Ok(())
    }

    /// The experiment in each of its sizes, from the largest down.
    fn choices(&self, experiment: Experiment, settings: &[String], must_fill: bool) -> Result<Vec<Vec<Step>>> {
        let is_quick = self.design.is_quick;
        let load = |size: &Size| Suite::built_in(&experiment.name(), &[size, settings].concat());
        let is_set = |table: &str| settings.iter().any(|setting| setting.trim_start().starts_with(table));
        match experiment {
            Experiment::Trace => Ok(vec![vec![self.trace()?]]),
            Experiment::Exhaustion if must_fill => {
                let one_pool = |mut suite: Suite| {
                    suite.cases.truncate(1);
                    suite
                        .cases
                        .iter_mut()
                        .for_each(|case| (case.name, case.cache.kv_pool) = (Some("filling the cache".into()), None));
                    Step::all(&suite)
                };
                sizes::to_exhaust(&self.attached).iter().map(|size| one_pool(load(size)?)).collect()
            }
            _ if !is_quick => Ok(vec![Step::all(&load(&Size::new())?)?]),
            Experiment::Depth if !is_set("lengths") && !is_set("prefix") => sizes::DEPTH_DIVISORS
                .iter()
                .map(|divisor| Step::all(&shallower(load(&Size::new())?, *divisor)))
                .collect(),
            Experiment::Scaling if !is_set("window.requests") && !is_set("window.duration") => {
                let in_rounds = |size| Step::all(&load(size)?)?.iter().map(|step| self.in_whole_rounds(step)).collect();
                sizes::quick(experiment).iter().map(in_rounds).collect()
            }
            _ => sizes::quick(experiment).iter().map(|size| Step::all(&load(size)?)).collect(),
        }
    }

    /// It keeps the cache of the probed level before it, which spares a launch.
    fn trace(&self) -> Result<Step> {
        let mut step = Step::trace(None)?;
        let before = self.plan.steps.last().filter(|before| before.probe);
        Arc::make_mut(&mut step.level.workload).cache.kv_tokens =
            before.and_then(|before| before.level.workload.cache.kv_tokens);
        Ok(step)
    }

    /// A window of a few seconds would cut the users' rounds of prefill and decode at a random place, and would waste
    /// its warm-up and its drain. Whole rounds are measured from their first request to their last token.
    fn in_whole_rounds(&self, step: &Step) -> Result<Step> {
        let users = if let Load::Users(users) = step.level.load { users } else { 8 };
        let of = |rounds: u32| {
            let mut workload = Workload::clone(&step.level.workload);
            workload.window.requests = Some(u64::from(users) * u64::from(rounds));
            Step::new(&step.experiment, Level { workload: Arc::new(workload), ..step.level.clone() })
        };
        let rounds = QUICK_REPEAT.as_secs() / self.speeds.time_of(&of(1)?).as_secs();
        of((rounds as u32).clamp(1, 16))
    }

    fn has_context_for(&self, step: &Step) -> bool {
        let launched =
            step.level.workload.cache.kv_tokens.or(self.design.lineup.kv_tokens).filter(|_| self.design.launches_any());
        let mut limits = self.attached.iter().filter_map(Capacity::longest_request).chain(launched);
        step.level.workload.overload || limits.all(|limit| step.longest() < limit)
    }

    /// A split pool must hold a slot for each user.
    fn has_slots_for(&self, step: &Step) -> bool {
        let (Load::Users(users), workload) = (step.level.load, &step.level.workload) else { return true };
        let sizing = Sizing::new(&self.design.lineup, &workload.cache, Some(users), step.longest(), workload.overload);
        workload.overload || workload.cache.slots.is_some() || sizing.slots >= users
    }
}

/// The first and the last depth alone, with shorter prompts.
fn shallower(mut suite: Suite, divisor: u32) -> Suite {
    let last = suite.cases.len().saturating_sub(1);
    suite.cases.drain(1.min(last)..last);
    for case in &mut suite.cases {
        let input = case.lengths.as_mut().and_then(|lengths| lengths.input.as_mut());
        input.into_iter().for_each(|input| *input = Length::fixed(input.max / divisor));
        case.prefix.tokens = case.prefix.tokens.map(|depth| depth / divisor);
        case.name = case.prefix.tokens.map(|depth| format!("depth {}", count(depth)));
        case.window.requests = case.window.requests.map(|requests| requests.min(3));
    }
    suite
}
