//! Plays every level on every variant into a run folder, and then answers the questions.

use std::collections::HashMap;
use std::sync::Arc;

use super::fit::Fit;
use super::forecast::Forecasted;
use super::settings::Assignment;
use super::source::Source;
use super::trial::{Destination, Trial};
use super::variant::Variant;
use super::{cliff, fleet_size, what_if};
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::model::{
    About, Caveat, FORMAT, FleetSizes, Manifest, Mode, PredictedLevel, Prediction, SchedulerKind, ServerSettings,
    Setting, Status, WhatIfs,
};
use crate::plan::{Level, Load};
use crate::runner::{LevelPlan, fit_recordings, next_load};
use crate::secrets;
use crate::simulator::Leftovers;
use crate::tables::{Folder, RunWriter};
use crate::text::count;
use crate::time::{Epoch, Nanos};

/// The questions take about a hundred simulations. Above this size of one, in tokens, they must be asked for.
const MAX_UNASKED_SIZE: u64 = 250_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Ask {
    /// More and less load, cache, slots and batch
    WhatIf,
    /// The smallest KV cache for the load, and the heaviest load for the cache
    Cliff,
    /// The fewest replicas that meet the SLO, with their cost, for each way of routing
    Replicas,
    /// Only the workload itself
    Nothing,
}

pub struct Request<'a> {
    pub source: &'a Source,
    pub title: String,
    pub plans: Vec<LevelPlan>,
    /// The plans are those of the source, but for `--set`.
    pub is_own_workload: bool,
    /// Each combination of `--with`.
    pub with: &'a [Vec<Assignment>],
    /// Empty for those that are quick to answer.
    pub asked: &'a [Ask],
    pub price_per_hour: Option<f64>,
    pub interrupt: Interrupt,
}

struct Predictor<'a> {
    request: &'a Request<'a>,
    variants: &'a [Variant<'a>],
    /// By level number. A search adds to them.
    plans: Vec<LevelPlan>,
    manifest: Manifest,
    prediction: Prediction,
    writer: RunWriter,
    /// When each level starts. All variants play it from then, so that a timeline has them side by side.
    starts: Vec<Nanos>,
    end: Nanos,
    /// For each of the prediction's levels: its trial, and what one simulation of it takes, in tokens.
    trials: Vec<(Trial<'a>, u64)>,
    /// By variant, after its latest level. As in `run`, the engine is launched anew only for other settings.
    leftovers: HashMap<usize, (ServerSettings, Arc<Leftovers>)>,
}

/// `new_folder` is called once nothing in the request can be wrong any more.
pub fn predict(request: &Request, new_folder: impl FnOnce() -> Result<Folder>) -> Result<Folder> {
    if request.asked.contains(&Ask::Replicas) && !request.plans.iter().any(|plan| plan.level.workload.slo.is_set()) {
        return Err(
            Error::input("--ask replicas needs an SLO").help("give one, as in --set slo.ttft=1s --set slo.tpot=50ms")
        );
    }
    let source = request.source;
    let fits: Vec<Fit> = source.engines.iter().map(Fit::of).collect::<Result<_>>()?;
    let variants = Variant::all(&source.engines, &fits, request.with)?;
    let mut manifest = manifest(request, &variants);
    let mut plans = request.plans.clone();
    let contexts = variants.iter().map(|variant| Ok(variant.settings(variant.source.settings)?.context_tokens()));
    fit_recordings(&mut plans, contexts.collect::<Result<Vec<_>>>()?.into_iter().min());
    plans.iter().for_each(|plan| plan.add_to(&mut manifest));
    manifest.caveats.extend(caveats(&plans, &variants));
    let folder = new_folder()?;
    let prediction = Prediction {
        source: source.path.display().to_string(),
        fits: fits.iter().map(|fit| fit.record.clone()).collect(),
        ..Prediction::default()
    };
    let writer = RunWriter::create(&folder, &manifest)?;
    let predictor = Predictor {
        request,
        variants: &variants,
        plans,
        manifest,
        prediction,
        writer,
        starts: Vec::new(),
        end: Nanos::ZERO,
        trials: Vec::new(),
        leftovers: HashMap::new(),
    };
    match predictor.finish() {
        Ok(manifest) => folder.write_manifest(&manifest).map(|()| folder),
        Err(error) => {
            folder.remove_if_empty();
            Err(error)
        }
    }
}

fn manifest(request: &Request, variants: &[Variant]) -> Manifest {
    let command: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let about = About {
        title: request.title.clone(),
        abreast_version: env!("CARGO_PKG_VERSION").into(),
        command: secrets::redact_command(&command),
        mode: Mode::Together,
        clock: "virtual".into(),
        hardware: request.source.manifest.as_ref().map(|source| source.hardware.clone()).unwrap_or_default(),
        engines: variants.iter().map(|variant| variant.record(price_of(request, variant))).collect(),
        caveats: request.source.caveats.clone(),
        ..About::default()
    };
    Manifest { format: FORMAT, status: Status::Complete, epoch: Epoch::now(), about }
}

/// Of one replica.
fn price_of(request: &Request, variant: &Variant) -> Option<f64> {
    let own = variant.source.record.entry.as_ref().and_then(|entry| entry.price_per_hour);
    request.price_per_hour.or(own).or(request.source.manifest.as_ref().and_then(|source| source.price_per_hour))
}

fn caveats(plans: &[LevelPlan], variants: &[Variant]) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    if plans.iter().any(|plan| plan.demand.has_text) {
        caveats.push(Caveat {
            message: "prompts of text are taken at their logged lengths, or else at four bytes a token".into(),
            remedy: "for the engine's own counts, replay a part of them and name that run as the workload".into(),
        });
    }
    if plans.iter().any(|plan| !plan.level.workload.request.fixed_length) {
        caveats.push(Caveat {
            message: "every answer is simulated at its planned length, though this workload lets it end sooner".into(),
            remedy: "set `lengths.output` to the lengths that answers really have".into(),
        });
    }
    let longest = plans.iter().map(|plan| plan.demand.longest_tokens()).max().unwrap_or(0);
    for variant in variants {
        let record = &variant.source.record;
        let source = variant.source;
        if source.hides_slots() && variant.settings(source.settings).is_ok_and(|own| own.slots != source.settings.slots)
        {
            let caveat = Caveat {
                message: format!(
                    "the source does not show which slots of {} were busy together, so another number of slots may be \
                     off by more than its interval",
                    record.name
                ),
                remedy: "launch it from a lineup for the source, since its log shows them".into(),
            };
            caveats.extend(caveats.iter().all(|other: &Caveat| other.message != caveat.message).then_some(caveat));
        }
        let is_own_limit =
            record.launches.is_empty() && variant.source.settings.scheduler == SchedulerKind::TokenBudget;
        if let Some(context) = record.capacity.context_tokens.filter(|context| is_own_limit && *context < longest) {
            caveats.push(Caveat {
                message: format!(
                    "{} had a context of {} tokens, and is simulated with one that holds {}",
                    variant.name,
                    count(context),
                    count(longest)
                ),
                remedy: record.guide.advice.get("context").cloned().unwrap_or_else(|| "raise its context".into()),
            });
        }
    }
    caveats
}

impl<'a> Predictor<'a> {
    fn finish(mut self) -> Result<Manifest> {
        let planned = self.plans.len();
        for level in 0..planned {
            (0..self.variants.len()).try_for_each(|variant| self.play(variant, level))?;
        }
        let is_first_of_case = |level: &usize| *level == 0 || self.case(*level) != self.case(level - 1);
        let searched: Vec<usize> = (0..planned)
            .filter(is_first_of_case)
            .filter(|level| self.plans[*level].level.workload.slo.search)
            .collect();
        for level in searched {
            (0..self.variants.len()).try_for_each(|variant| self.search(variant, level))?;
        }
        self.answer(planned)?;
        self.writer.finish()?;
        self.manifest.prediction = Some(self.prediction);
        Ok(self.manifest)
    }

    fn case(&self, level: usize) -> &Option<String> {
        &self.manifest.levels[level].case
    }

    fn next_trial(&self, number: usize, level: usize) -> Result<Trial<'a>> {
        let (variant, plan, record) = (&self.variants[number], &self.plans[level], &self.manifest.levels[level]);
        let of_source = variant.source_settings(record, &plan.level.workload, self.request.is_own_workload);
        let settings = variant.settings(of_source)?;
        let same_launch = self.leftovers.get(&number).filter(|(earlier, _)| *earlier == settings);
        Ok(Trial {
            fit: variant.fit.1,
            settings,
            leftovers: same_launch.map(|(_, leftovers)| leftovers.clone()).unwrap_or_default(),
            level: plan.level.clone(),
            record: record.clone(),
            interrupt: self.request.interrupt,
        })
    }

    fn play(&mut self, number: usize, level: usize) -> Result<()> {
        let variant = &self.variants[number];
        let trial = self.next_trial(number, level)?;
        self.starts.resize(self.starts.len().max(level + 1), self.end);
        let engine = (number as u32, variant.name.as_str().into());
        let destination =
            Destination { writer: &mut self.writer, engine, level: level as u32, start: self.starts[level] };
        let Forecasted { forecast, size, end, leftovers } = trial.forecast(Some(destination))?;
        if let Some(broken) = trial.level.recorded.as_ref().and_then(|recorded| recorded.read_problems().broken) {
            return Err(Error::input(broken));
        }
        self.end = self.end.max(end);
        self.leftovers.insert(number, (trial.settings, Arc::new(leftovers)));
        self.trials.push((trial, size));
        self.prediction.levels.push(PredictedLevel {
            engine: variant.name.clone(),
            fit: variant.fit.0,
            level: level as u32,
            forecast,
        });
        Ok(())
    }

    /// The search of `run`, from the case that begins with level `first`.
    fn search(&mut self, variant: usize, first: usize) -> Result<()> {
        loop {
            let own = self.prediction.levels.iter().filter(|found| found.engine == self.variants[variant].name);
            let of_case = own.filter(|found| self.case(found.level as usize) == self.case(first));
            let verdicts: Vec<(f64, bool)> = of_case
                .filter_map(|found| Some((self.manifest.level(found.level)?.load()?, found.forecast.meets_slo?[0])))
                .collect();
            let failing = verdicts.iter().filter(|(_, meets)| !meets).map(|(load, _)| *load).reduce(f64::min);
            let below =
                verdicts.iter().map(|(load, _)| *load).filter(|load| failing.is_none_or(|failing| *load < failing));
            let Some(load) = next_load(self.plans[first].level.load, below.reduce(f64::max), failing) else {
                return Ok(());
            };
            let Some(level) = self.level_at(first, load)? else { return Ok(()) };
            if self.prediction.forecast(&self.variants[variant].name, level as u32).is_some() {
                return Ok(());
            }
            self.play(variant, level)?;
        }
    }

    /// None if no request falls inside its window.
    fn level_at(&mut self, first: usize, load: Load) -> Result<Option<usize>> {
        let known = (0..self.plans.len())
            .find(|level| self.case(*level) == self.case(first) && self.plans[*level].level.load == load);
        if known.is_some() {
            return Ok(known);
        }
        let like = &self.plans[first];
        let Some(plan) = LevelPlan::unless_empty(&like.experiment, Level { load, ..like.level.clone() })? else {
            return Ok(None);
        };
        plan.add_to(&mut self.manifest);
        self.plans.push(plan);
        Ok(Some(self.plans.len() - 1))
    }

    /// For the heaviest load of the first case. Several cases, and a list in `--with`, are questions already.
    fn answer(&mut self, planned: usize) -> Result<()> {
        let request = self.request;
        let load = |level: &usize| self.manifest.levels[*level].load().unwrap_or(0.0);
        let of_first_case = (0..planned).filter(|level| self.case(*level) == self.case(0));
        let Some(level) = of_first_case.max_by(|a, b| load(a).total_cmp(&load(b))) else { return Ok(()) };
        let is_one_question = self.case(planned - 1) == self.case(0) && request.with.len() == 1;
        for variant in self.variants {
            let position = self
                .prediction
                .levels
                .iter()
                .position(|found| found.engine == variant.name && found.level == level as u32);
            let Some((trial, size)) = position.map(|position| self.trials[position].clone()) else { continue };
            let is_unasked = request.asked.is_empty() && is_one_question;
            self.prediction.has_skipped_questions |= is_unasked && size > MAX_UNASKED_SIZE;
            let wants = |question: Ask| request.asked.contains(&question) || (is_unasked && size <= MAX_UNASKED_SIZE);
            let (engine, number, assumed) = (variant.name.clone(), level as u32, variant.assumed());
            if wants(Ask::WhatIf) {
                let as_it_was = variant.source_settings(&trial.record, &trial.level.workload, request.is_own_workload);
                let changes = what_if::changes(&trial, as_it_was, &assumed)?;
                self.prediction.what_ifs.push(WhatIfs { engine: engine.clone(), level: number, changes });
            }
            if wants(Ask::Cliff) {
                self.prediction.cliffs.push(cliff::find(
                    &trial,
                    &engine,
                    number,
                    !assumed.contains(&Setting::KvTokens),
                )?);
            }
            if wants(Ask::Replicas) && trial.level.workload.slo.is_set() {
                let price_per_hour = price_of(request, variant);
                let routings = fleet_size::find(&trial, price_per_hour)?;
                self.prediction.fleets.push(FleetSizes { engine, level: number, price_per_hour, routings });
            }
        }
        Ok(())
    }
}
