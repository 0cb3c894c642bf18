//! The settings that one engine may have, and how each is launched within the KV memory that the lineup allows.

use std::sync::Arc;

use super::flag::{self, Flag};
use crate::engines::kind::{Kind, Launch};
use crate::engines::{
    Deployment, LaunchCommand, LaunchSettings, Lineup, LineupEntry, Sizing, Tunable, VariedValue, Vary, flag_value,
};
use crate::error::{Error, Result};
use crate::model::{KvPool, Setting, SpaceRecord, Tokens};
use crate::plan::Load;
use crate::runner::LevelPlan;
use crate::text::count;
use crate::workload::CacheRequest;

/// For one engine.
pub const MAX_SETTINGS: usize = 100_000;

const SLOTS: [&str; 1] = ["{slots}"];
const POOL: [&str; 2] = ["{pool_tokens}", "{kv_tokens}"];

/// For each flag of a space, the position of its value.
pub type Choice = Vec<usize>;

pub struct Space {
    pub flags: Vec<Flag>,
    pub kind: Arc<Kind>,
    launch: Launch,
    own: LaunchSettings,
    /// With the user's own entry alone.
    lineup: Lineup,
    plan: LevelPlan,
    own_sizing: Sizing,
    not_allowed: Vec<String>,
}

/// One setting, ready to be launched.
pub struct Configured {
    /// With its entry alone.
    pub lineup: Lineup,
    pub sizing: Sizing,
    /// None where the engine chooses them.
    pub slots: Option<u32>,
    pub pool_tokens: Option<Tokens>,
    pub kv_pool: KvPool,
    /// The most that its KV cache may hold at its precision. None without a limit.
    pub max_kv_tokens: Option<Tokens>,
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
        let entry = LineupEntry { kind: Some(kind.clone()), ..entry.clone() };
        let lineup = Lineup { entries: vec![entry.clone()], ..lineup.clone() };
        let workload = &plan.level.workload;
        let own_sizing = Sizing::new(&lineup, &workload.cache, users(plan), plan.longest_request(), workload.overload);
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
            let tunable = self.kind.tuning.iter().find(|tunable| own_spellings.contains(&tunable.flag.as_str()));
            self.flags.push(Flag::new(name, values.clone(), command.value(&self.launch, dashed), tunable));
            spellings.push(own_spellings);
        }
        Ok(())
    }

    fn add_listed_flags(&mut self, command: &LaunchCommand, allows_changed_answers: bool) -> Result<()> {
        let has_text = self.plan.demand.has_text || self.plan.level.workload.prompts.corpus.is_some();
        for tunable in self.kind.tuning.iter().filter(|tunable| has_text || !tunable.needs_text) {
            let given = command.value(&self.launch, &tunable.flag);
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
        if let Some(users) = users(&self.plan).filter(|_| tunable.simulates == Some(Setting::Slots)) {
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

    fn size(&self) -> usize {
        self.flags.iter().fold(1, |size, flag| size.saturating_mul(flag.listed))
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

    pub fn contains(&self, choice: &[usize]) -> bool {
        self.flags.iter().zip(choice).all(|(flag, position)| *position < flag.listed)
    }

    /// The flags that differ from the user's own, each with its position among the flags and that of its value.
    pub fn changed<'a>(&'a self, choice: &'a [usize]) -> impl Iterator<Item = (usize, &'a Flag, usize)> {
        let all = self.flags.iter().zip(choice).enumerate().map(|(at, (flag, position))| (at, flag, *position));
        all.filter(|(_, flag, position)| *position != flag.own)
    }

    pub fn changes(&self, choice: &[usize]) -> Vec<String> {
        self.changed(choice).map(|(_, flag, position)| flag.text(position)).collect()
    }

    /// None if it takes more KV memory than is allowed, or has no room for the longest request.
    pub fn configure(&self, choice: &[usize]) -> Option<Configured> {
        let mut settings = self.own.clone();
        if self.changed(choice).next().is_none() {
            return Some(self.configured(settings, self.lineup.clone(), self.own_sizing, None));
        }
        self.changed(choice).for_each(|(_, flag, position)| flag.apply(position, &self.launch, &mut settings));
        // Otherwise a change of the pool would change the slots too.
        if let Some(name) = self.launch.flag_for(&SLOTS).filter(|_| self.number_for(&SLOTS, &settings).is_none()) {
            flag::set(name, &VariedValue::Number(self.own_sizing.slots.into()), &self.launch, &mut settings);
        }
        let workload = &self.plan.level.workload;
        let of_lineup = workload.cache.kv_tokens.or(self.lineup.kv_tokens);
        let of_args = self.number_for(&POOL, &self.own);
        let at_precision = |tokens: Tokens| (f64::from(tokens) * self.tokens_per_own_token(choice)) as Tokens;
        let max_kv_tokens = of_lineup.max(of_args).map(at_precision);
        let chosen = self.number_for(&POOL, &settings).filter(|tokens| Some(*tokens) != of_args);
        let kv_tokens = chosen.or(of_args.or(of_lineup).map(at_precision));
        let kv_pool = match self.changed(choice).find(|(_, flag, _)| flag.simulates() == Some(Setting::KvPool)) {
            Some((_, flag, position)) if flag.values[position] == VariedValue::Present(false) => KvPool::Split,
            Some(_) => KvPool::Unified,
            None => self.pool_of(&self.own, self.own_sizing),
        };
        let slots = self.number_for(&SLOTS, &settings);
        let cache = CacheRequest { kv_tokens, kv_pool: Some(kv_pool), slots: slots.filter(|_| kv_tokens.is_some()) };
        let mut lineup = Lineup { kv_tokens, kv_pool, ..self.lineup.clone() };
        lineup.entries[0].deployment = Deployment::Launched(settings.clone());
        let sizing = Sizing::new(&lineup, &cache, users(&self.plan), self.plan.longest_request(), workload.overload);
        let is_in_slots = self.launch.slot_multiple.is_some();
        let shares = if is_in_slots && kv_pool == KvPool::Split { sizing.slots } else { 1 };
        let is_too_small = sizing.kv_tokens.is_some_and(|tokens| tokens / shares <= self.plan.longest_request());
        let is_too_large = sizing.kv_tokens.max(chosen).zip(max_kv_tokens).is_some_and(|(tokens, max)| tokens > max);
        let has_too_many_slots = slots.zip(self.launch.max_slots).is_some_and(|(slots, max)| slots > max);
        if (is_too_small && !workload.overload) || is_too_large || has_too_many_slots {
            return None;
        }
        // `run` sizes the pool for its own number of slots, so the entry must say what these slots get.
        let must_say_pool = chosen.is_none() && (is_in_slots || of_args.is_some());
        if let Some((name, tokens)) = self.launch.flag_for(&POOL).zip(sizing.kv_tokens).filter(|_| must_say_pool) {
            flag::set(name, &VariedValue::Number(tokens.into()), &self.launch, &mut settings);
        }
        Some(self.configured(settings, lineup, sizing, max_kv_tokens))
    }

    fn configured(
        &self,
        settings: LaunchSettings,
        mut lineup: Lineup,
        sizing: Sizing,
        max_kv_tokens: Option<Tokens>,
    ) -> Configured {
        let by_abreast = self.launch.flag_for(&SLOTS).map(|_| sizing.slots);
        let by_flag = self.value_for(Setting::Slots, &settings).and_then(|slots| slots.parse().ok());
        let slots = self.number_for(&SLOTS, &settings).or(by_flag.filter(|slots| *slots > 0)).or(by_abreast);
        let sized =
            if self.launch.flag_for(&POOL[..1]).is_some() { Some(sizing.pool_tokens()) } else { sizing.kv_tokens };
        let pool_tokens = self.number_for(&POOL, &settings).or(sized);
        let kv_pool = self.pool_of(&settings, sizing);
        lineup.entries[0].deployment = Deployment::Launched(settings);
        Configured { lineup, sizing, slots, pool_tokens, kv_pool, max_kv_tokens }
    }

    /// What `settings` give to the flag that abreast would otherwise fill with one of these placeholders.
    fn number_for(&self, placeholders: &[&str], settings: &LaunchSettings) -> Option<u32> {
        let spellings = self.launch.spellings_of(self.launch.flag_for(placeholders)?);
        flag_value(&settings.args, &spellings)?.parse().ok().filter(|number| *number > 0)
    }

    fn value_for(&self, setting: Setting, settings: &LaunchSettings) -> Option<String> {
        let tunable = self.kind.tuning.iter().find(|tunable| tunable.simulates == Some(setting))?;
        flag_value(&settings.args, &self.launch.spellings_of(&tunable.flag))
    }

    fn pool_of(&self, settings: &LaunchSettings, sizing: Sizing) -> KvPool {
        if self.value_for(Setting::KvPool, settings).is_some() { KvPool::Unified } else { sizing.kv_pool }
    }

    /// How many tokens fit into the memory of one at the user's own precision. Each flag stands for an equal share.
    fn tokens_per_own_token(&self, choice: &[usize]) -> f64 {
        let (mut own, mut chosen) = (0.0, 0.0);
        for tunable in self.kind.tuning.iter().filter(|tunable| !tunable.kv_bytes.is_empty()) {
            let spellings = self.launch.spellings_of(&tunable.flag);
            let given = flag_value(&self.own.args, &spellings).or(tunable.default.as_ref().map(|it| it.to_string()));
            let Some(own_bytes) = given.and_then(|value| tunable.kv_bytes.get(&value)) else { return 1.0 };
            let changed = self.changed(choice).find(|(_, flag, _)| spellings.contains(&flag.name.as_str()));
            own += own_bytes;
            chosen += changed.and_then(|(_, flag, position)| flag.kv_bytes(position)).unwrap_or(*own_bytes);
        }
        if chosen > 0.0 { own / chosen } else { 1.0 }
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

impl Configured {
    pub fn launch_settings(&mut self) -> Option<&mut LaunchSettings> {
        if let Deployment::Launched(settings) = &mut self.lineup.entries[0].deployment { Some(settings) } else { None }
    }
}

pub fn users(plan: &LevelPlan) -> Option<u32> {
    if let Load::Users(users) = plan.level.load { Some(users) } else { None }
}
