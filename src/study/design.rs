//! Chooses a study's levels, and the caveats for what it leaves out or cannot control.

use std::sync::Arc;

use clap::ValueEnum;

use super::experiment::Experiment;
use super::operators;
use super::sizes::{self, Overrides};
use super::speed::{Speeds, roughly};
use crate::engines::{Deployment, Lineup, LineupEntry, Sizing};
use crate::error::{Error, Result};
use crate::input::Override;
use crate::model::{Capacity, Caveat, EngineRecord, Tokens};
use crate::plan::{Level, Load};
use crate::runner::LevelPlan;
use crate::text::{count, counted, listed};
use crate::time::Nanos;
use crate::workload::{Endpoint, Length, Suite, Workload};

/// Each launched engine's cache, where the lineup gives no size.
const DEFAULT_KV_TOKENS: Tokens = 32_768;

/// The longest that the full study spends on filling a running engine's cache.
const MAX_EXHAUSTION_TIME: Nanos = Nanos::secs(1800);

/// What the full study spends on timing operators, if its engines are fast enough.
const OPERATORS_TIME: Nanos = Nanos::secs(60);

/// A quick repeat of a fast engine goes on for about this long.
const QUICK_REPEAT: Nanos = Nanos::secs(3);

pub struct Design {
    pub lineup: Lineup,
    is_quick: bool,
    /// Each with its `--set` values.
    experiments: Vec<(Experiment, Vec<String>)>,
}

#[derive(Default)]
pub struct StudyPlan {
    pub levels: Vec<LevelPlan>,
    pub caveats: Vec<Caveat>,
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
            let mut settable = experiments.iter_mut().filter(|(experiment, _)| experiment.has_own_workload());
            let Some((_, own_settings)) = settable.find(|(experiment, _)| experiment.name() == name.trim()) else {
                let error = Error::input(format!("--set {setting} does not start with one of this study's workloads"));
                return Err(error.help("write it like --set scaling.arrival.users=[1,4]"));
            };
            own_settings.push(rest.to_owned());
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

    /// The message about its duration that is shown before the engines' speed is known.
    pub fn introduction(&self, plans: &[LevelPlan]) -> String {
        if self.is_quick {
            return "The quick study measures the engines' speed, and sizes its load to about seven minutes. Launches add to that.".into();
        }
        let timed = plans.iter().filter_map(LevelPlan::duration).fold(Nanos::ZERO, |sum, time| sum + time);
        let repeats: u32 = plans.iter().map(|plan| plan.level.workload.window.repeats).sum();
        let restarts =
            if self.restarts() { format!(", launches it {}", counted(repeats, "time")) } else { String::new() };
        format!(
            "The study puts {timed} of timed load on each engine{restarts}, and adds levels that last as long as it needs. \
             The expected duration follows once their speed is known. After Ctrl-C, --resume goes on."
        )
    }

    /// With no `engines`, it plans as if they had no limits.
    pub fn plan(&self, speeds: &Speeds, engines: &[EngineRecord]) -> Result<StudyPlan> {
        let attached: Vec<&EngineRecord> = engines.iter().filter(|engine| engine.launches.is_empty()).collect();
        let mut planner = Planner {
            design: self,
            speeds,
            attached: attached.iter().map(|engine| engine.capacity).collect(),
            planned: StudyPlan::default(),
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
        Ok(planner.planned)
    }
}

struct Planner<'a> {
    design: &'a Design,
    speeds: &'a Speeds,
    attached: Vec<Capacity>,
    planned: StudyPlan,
}

impl Planner<'_> {
    fn caveat(&mut self, message: String, remedy: &str) {
        self.planned.caveats.push(Caveat { message, remedy: remedy.into() });
    }

    fn add(&mut self, experiment: Experiment, settings: &[String]) -> Result<()> {
        if experiment == Experiment::Operators {
            return self.add_operators();
        }
        let is_quick = self.design.is_quick;
        let name = experiment.name();
        // An attached engine's cache cannot be made small, so the load must be large enough to fill it.
        let must_fill = experiment == Experiment::Exhaustion && !self.attached.is_empty();
        let budget = if is_quick {
            sizes::quick_budget(experiment)
        } else if must_fill {
            MAX_EXHAUSTION_TIME
        } else {
            Nanos::NEVER
        };
        let mut candidates = self.candidates(experiment, settings, must_fill)?;
        let is_affordable = |plans: &Vec<LevelPlan>| self.speeds.total(plans) <= budget;
        let largest_fitting = candidates
            .iter()
            .position(|plans| is_affordable(plans) && plans.iter().all(|plan| self.has_context_for(plan)));
        let is_optional = settings.is_empty() && (must_fill || experiment == Experiment::Depth);
        let smallest = candidates.len().checked_sub(1).filter(|last| !is_optional || is_affordable(&candidates[*last]));
        let Some(mut plans) = largest_fitting.or(smallest).map(|position| candidates.swap_remove(position)) else {
            let why = candidates.last().map_or("no engine tells the size of its cache".into(), |plans| {
                format!("it would take about {}", roughly(self.speeds.total(plans)))
            });
            self.caveat(
                format!("the {name} experiment was left out: {why}"),
                &format!("`abreast run {name}` runs it, with --set for its size"),
            );
            return Ok(());
        };
        let unfit: Vec<LevelPlan> =
            plans.extract_if(.., |plan| !self.has_context_for(plan) || !self.has_slots_for(plan)).collect();
        if !unfit.is_empty() {
            let levels = listed(unfit.iter().map(|plan| format!("“{}”", plan.level.label())));
            self.caveat(
                format!("the {name} experiment left out {levels}, which the engines have no room for"),
                "raise `kv_tokens` in the lineup, or a running engine's context",
            );
        }
        self.append(experiment, plans);
        Ok(())
    }

    /// Appends an experiment's levels to the study, with probes where it uses them.
    fn append(&mut self, experiment: Experiment, plans: Vec<LevelPlan>) {
        let is_probed = matches!(experiment, Experiment::Exhaustion | Experiment::Trace)
            || (experiment == Experiment::Reuse && !self.design.is_quick);
        // Only the trace asks for probes from an engine that may have none, since that gives a warning.
        let can_probe = self.all_have_probes() || experiment == Experiment::Trace;
        self.planned.levels.extend(plans.into_iter().map(|plan| LevelPlan { probe: is_probed && can_probe, ..plan }));
    }

    fn all_have_probes(&self) -> bool {
        let has_probes = |entry: &LineupEntry| entry.kind.as_ref().is_some_and(|kind| kind.probes.is_some());
        self.attached.is_empty() && self.design.lineup.entries.iter().all(has_probes)
    }

    /// The scaling experiment's lightest and heaviest load once more, with operators.
    fn add_operators(&mut self) -> Result<()> {
        if !self.all_have_probes() {
            return Ok(());
        }
        let is_scaling = |plan: &&LevelPlan| plan.experiment == Experiment::Scaling.name();
        let mut scaling: Vec<LevelPlan> = self.planned.levels.iter().filter(is_scaling).cloned().collect();
        if scaling.is_empty() {
            let mut alone = Planner { attached: Vec::new(), planned: StudyPlan::default(), ..*self };
            alone.add(Experiment::Scaling, &[])?;
            scaling = alone.planned.levels;
        }
        let budget = if self.design.is_quick { sizes::quick_budget(Experiment::Operators) } else { OPERATORS_TIME };
        self.planned.levels.extend(operators::plans(&scaling, self.speeds, budget)?);
        Ok(())
    }

    /// The experiment in each of its sizes, from the largest down.
    fn candidates(&self, experiment: Experiment, settings: &[String], must_fill: bool) -> Result<Vec<Vec<LevelPlan>>> {
        let is_quick = self.design.is_quick;
        let load = |size: &Overrides| Suite::built_in(&experiment.name(), &Override::all(&[size, settings].concat()));
        let is_set = |table: &str| settings.iter().any(|setting| setting.trim_start().starts_with(table));
        match experiment {
            Experiment::Trace => Ok(vec![vec![self.trace()?]]),
            Experiment::Exhaustion if must_fill => {
                let one_pool = |mut suite: Suite| {
                    suite.cases.truncate(1);
                    for case in &mut suite.cases {
                        case.name = Some("filling the cache".into());
                        case.cache.kv_pool = None;
                    }
                    LevelPlan::all(&suite)
                };
                sizes::to_exhaust(&self.attached).iter().map(|size| one_pool(load(size)?)).collect()
            }
            _ if !is_quick => Ok(vec![LevelPlan::all(&load(&Overrides::new())?)?]),
            Experiment::Depth if !is_set("lengths") && !is_set("prefix") => sizes::DEPTH_DIVISORS
                .iter()
                .map(|divisor| LevelPlan::all(&shorter_depths(load(&Overrides::new())?, *divisor)))
                .collect(),
            Experiment::Scaling if !is_set("window.requests") && !is_set("window.duration") => {
                let in_rounds =
                    |size| LevelPlan::all(&load(size)?)?.iter().map(|plan| self.in_whole_rounds(plan)).collect();
                sizes::quick(experiment).iter().map(in_rounds).collect()
            }
            _ => sizes::quick(experiment).iter().map(|size| LevelPlan::all(&load(size)?)).collect(),
        }
    }

    /// It keeps the cache of the probed level before it, which saves a launch.
    fn trace(&self) -> Result<LevelPlan> {
        let mut plan = LevelPlan::trace(None, Endpoint::Chat)?;
        let before = self.planned.levels.last().filter(|before| before.probe);
        Arc::make_mut(&mut plan.level.workload).cache.kv_tokens =
            before.and_then(|before| before.level.workload.cache.kv_tokens);
        Ok(plan)
    }

    /// A window of a few seconds would cut the users' rounds of prefill and decode at a random point, and would waste
    /// its warm-up and its drain. Whole rounds are measured from their first request to their last token.
    fn in_whole_rounds(&self, plan: &LevelPlan) -> Result<LevelPlan> {
        let users = if let Load::Users(users) = plan.level.load { users } else { 8 };
        let with_rounds = |rounds: u32| {
            let mut workload = Workload::clone(&plan.level.workload);
            workload.window.requests = Some(u64::from(users) * u64::from(rounds));
            LevelPlan::new(&plan.experiment, Level { workload: Arc::new(workload), ..plan.level.clone() })
        };
        let rounds = QUICK_REPEAT.as_secs() / self.speeds.time_of(&with_rounds(1)?).as_secs();
        with_rounds((rounds as u32).clamp(1, 16))
    }

    fn has_context_for(&self, plan: &LevelPlan) -> bool {
        let launched =
            plan.level.workload.cache.kv_tokens.or(self.design.lineup.kv_tokens).filter(|_| self.design.launches_any());
        let mut limits = self.attached.iter().filter_map(Capacity::longest_request).chain(launched);
        plan.level.workload.overload || limits.all(|limit| plan.longest_request() < limit)
    }

    /// A split pool must hold a slot for each user.
    fn has_slots_for(&self, plan: &LevelPlan) -> bool {
        let Load::Users(users) = plan.level.load else { return true };
        let workload = &plan.level.workload;
        let sizing =
            Sizing::new(&self.design.lineup, &workload.cache, Some(users), plan.longest_request(), workload.overload);
        workload.overload || workload.cache.slots.is_some() || sizing.slots >= users
    }
}

/// The first and the last depth alone, with shorter prompts.
fn shorter_depths(mut suite: Suite, divisor: u32) -> Suite {
    let last = suite.cases.len().saturating_sub(1);
    suite.cases.drain(1.min(last)..last);
    for case in &mut suite.cases {
        if let Some(input) = case.lengths.as_mut().and_then(|lengths| lengths.input.as_mut()) {
            *input = Length::fixed(input.max / divisor);
        }
        case.prefix.tokens = case.prefix.tokens.map(|depth| depth / divisor);
        case.name = case.prefix.tokens.map(|depth| format!("depth {}", count(depth)));
        case.window.requests = case.window.requests.map(|requests| requests.min(3));
    }
    suite
}
