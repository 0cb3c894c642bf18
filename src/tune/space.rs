//! The settings that one engine may have.

use std::sync::Arc;

use super::flag::Flag;
use crate::engines::kind::{Kind, Launch};
use crate::engines::{
    Deployment, LaunchCommand, LaunchSettings, Lineup, LineupEntry, Sizing, Tunable, VariedValue, Vary,
};
use crate::error::{Error, Result};
use crate::model::{Setting, SpaceRecord};
use crate::runner::LevelPlan;
use crate::text::count;

/// For one engine.
pub const MAX_SETTINGS: usize = 100_000;

/// For each flag of a space, the position of its value.
pub type Choice = Vec<usize>;

pub struct Space {
    pub flags: Vec<Flag>,
    pub kind: Arc<Kind>,
    pub(super) launch: Launch,
    pub(super) own: LaunchSettings,
    /// With the user's own entry alone.
    pub(super) lineup: Lineup,
    pub(super) plan: LevelPlan,
    pub(super) own_sizing: Sizing,
    not_allowed: Vec<String>,
}

impl Space {
    pub fn new(
        lineup: &Lineup,
        entry: &LineupEntry,
        vary: &Vary,
        plan: &LevelPlan,
        allows_changed_answers: bool,
    ) -> Result<Space> {
        let (Deployment::Launched(own), Some(kind)) = (&entry.deployment, &entry.kind) else {
            return Err(Error::input("only an engine that abreast launches can be tuned"));
        };
        let mut kind = Kind::clone(kind);
        let launch = kind.launch.get_or_insert_default();
        // A varied value is shown in the results, so it is a setting and no secret.
        launch.env_settings.extend(vary.keys().filter(|key| !key.starts_with('-')).map(str::to_owned));
        let (launch, kind) = (launch.clone(), Arc::new(kind));
        let own = &with_absolute_program(own);
        let deployment = Deployment::Launched(own.clone());
        let entry = LineupEntry { kind: Some(kind.clone()), deployment, ..entry.clone() };
        let lineup = Lineup { entries: vec![entry.clone()], ..lineup.clone() };
        let workload = &plan.level.workload;
        let own_sizing = Sizing::new(&lineup, &workload.cache, plan.users(), plan.longest_request(), workload.overload);
        let command = LaunchCommand::new(&entry, &kind, &launch, own, &own_sizing, workload)?;
        let (flags, not_allowed) = (Vec::new(), Vec::new());
        let mut space =
            Space { flags, kind, launch, own: own.clone(), lineup, plan: plan.clone(), own_sizing, not_allowed };
        match vary.is_empty() {
            true => space.add_listed_flags(&command, allows_changed_answers)?,
            false => space.add_varied_flags(&command, vary)?,
        }
        Ok(space)
    }

    fn add_varied_flags(&mut self, command: &LaunchCommand, vary: &Vary) -> Result<()> {
        let mut spellings: Vec<Vec<&str>> = Vec::new();
        let dashed: Vec<String> =
            vary.keys().map(|key| if key.starts_with('-') { key.replace('_', "-") } else { key.into() }).collect();
        for ((name, values), dashed) in vary.lists().iter().zip(&dashed) {
            if let Some(earlier) = spellings.iter().position(|earlier| earlier.contains(&dashed.as_str())) {
                let error =
                    Error::input(format!("`vary` has {} and {name}, which are one flag", self.flags[earlier].name));
                return Err(error.help("remove one of them"));
            }
            let own_spellings = self.launch.spellings_of(dashed);
            let is_it = |it: &&Tunable| own_spellings.contains(&it.flag.as_str()) || it.variable.as_ref() == Some(name);
            let tunable = self.kind.tuning.iter().find(is_it);
            self.flags.push(Flag::new(name, values.clone(), command.value(&self.launch, dashed), tunable));
            spellings.push(own_spellings);
        }
        Ok(())
    }

    fn add_listed_flags(&mut self, command: &LaunchCommand, allows_changed_answers: bool) -> Result<()> {
        let has_text = self.plan.demand.has_text || self.plan.level.workload.prompts.corpus.is_some();
        for tunable in self.kind.tuning.iter().filter(|tunable| has_text || !tunable.needs_text) {
            let by_variable = || command.value(&self.launch, tunable.variable.as_ref()?);
            let given = command.value(&self.launch, &tunable.flag).or_else(by_variable);
            let values = self.values_to_try(tunable, given.as_deref());
            let flag = Flag::new(&tunable.flag, values, given, Some(tunable)).with_own_listed();
            match flag.listed {
                ..=1 => {}
                _ if tunable.changes_answers && !allows_changed_answers => self.not_allowed.push(flag.name),
                _ => self.flags.push(flag),
            }
        }
        if self.size() > MAX_SETTINGS {
            let (size, limit) = (count(self.size()), count(MAX_SETTINGS));
            let error = Error::input(format!("its engine file lists {size} combinations, and the limit is {limit}"));
            return Err(error.help("choose some with `vary`"));
        }
        Ok(())
    }

    /// More slots than users change nothing.
    fn values_to_try(&self, tunable: &Tunable, given: Option<&str>) -> Vec<VariedValue> {
        let number = |value: &VariedValue| value.to_string().parse::<u32>().ok();
        let mut values = tunable.values.clone();
        let allowed_cpus = || std::thread::available_parallelism().map_or(1, usize::from);
        let cpus = self.own.cpus.as_ref().map_or_else(allowed_cpus, Vec::len) as f64;
        let mut further: Vec<u32> = tunable.values_per_cpu.iter().map(|share| (share * cpus).ceil() as u32).collect();
        if let Some(users) = self.plan.users().filter(|_| tunable.simulates == Some(Setting::Slots)) {
            let most = values.iter().filter_map(number).max().unwrap_or(0).min(users);
            values.retain(|value| number(value).is_none_or(|slots| slots < most));
            let own = given.and_then(|slots| slots.parse::<u32>().ok());
            further.extend((own.is_some_and(|own| own < most) || most < users).then_some(most));
        }
        for value in further.into_iter().map(|number| VariedValue::Number(number.into())) {
            values.extend((!values.contains(&value)).then_some(value));
        }
        values
    }

    pub fn name(&self) -> &str {
        self.lineup.entries[0].name.as_deref().unwrap_or(&self.kind.name)
    }

    pub fn can_be_simulated(&self) -> bool {
        self.kind.simulation.is_some() && self.flags.iter().any(|flag| flag.simulates().is_some())
    }

    fn size(&self) -> usize {
        self.flags.iter().fold(1, |size, flag| size.saturating_mul(flag.listed))
    }

    /// The position of the flag that sets this.
    pub fn flag_for(&self, setting: Setting) -> Option<usize> {
        self.flags.iter().position(|flag| flag.simulates() == Some(setting))
    }

    pub fn own_choice(&self) -> Choice {
        self.flags.iter().map(|flag| flag.own).collect()
    }

    /// Every combination of the values to try, also those that do not fit.
    pub fn choices(&self) -> impl Iterator<Item = Choice> {
        (0..self.size()).map(|mut rest| {
            let digit = |flag: &Flag| {
                let position = rest % flag.listed;
                rest /= flag.listed;
                position
            };
            self.flags.iter().map(digit).collect()
        })
    }

    /// The flags that differ from the user's own, each with its position among the flags and that of its value.
    pub fn changed<'a>(&'a self, choice: &'a [usize]) -> impl Iterator<Item = (usize, &'a Flag, usize)> {
        let all = self.flags.iter().zip(choice).enumerate().map(|(at, (flag, position))| (at, flag, *position));
        all.filter(|(_, flag, position)| *position != flag.own)
    }

    pub fn changes(&self, choice: &[usize]) -> Vec<String> {
        self.changed(choice).map(|(_, flag, position)| flag.text(position)).collect()
    }

    pub fn record(&self) -> SpaceRecord {
        let settings = self.choices().filter(|choice| self.configure(choice).is_some()).count();
        SpaceRecord {
            engine: self.name().to_owned(),
            flags: self.flags.iter().map(|flag| flag.record(self.kind.simulation.is_some())).collect(),
            settings: settings as u64,
            excluded: (self.size() - settings) as u64,
            not_allowed: self.not_allowed.clone(),
            ..SpaceRecord::default()
        }
    }
}

/// So that the command which is printed and stored works from any folder.
fn with_absolute_program(settings: &LaunchSettings) -> LaunchSettings {
    let mut settings = settings.clone();
    let program = settings.command.iter_mut().flatten().next();
    if let Some(program) = program.filter(|program| program.contains('/') && settings.container.is_none()) {
        *program = std::path::absolute(&*program).map_or(program.clone(), |path| path.to_string_lossy().into_owned());
    }
    settings
}
