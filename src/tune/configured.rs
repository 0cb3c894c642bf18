//! How a setting of a space is launched, within the KV memory that the lineup allows.

use super::flag;
use super::space::Space;
use crate::engines::{Deployment, LaunchSettings, Lineup, Sizing, Tunable, VariedValue, flag_value};
use crate::model::{KvPool, Setting, Tokens};
use crate::workload::CacheRequest;

const SLOTS: [&str; 1] = ["{slots}"];
const POOL: [&str; 2] = ["{pool_tokens}", "{kv_tokens}"];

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
    /// None if it takes more KV memory than is allowed, or has no room for the longest request.
    pub fn configure(&self, choice: &[usize]) -> Option<Configured> {
        let mut settings = self.own.clone();
        if self.changed(choice).next().is_none() {
            return Some(self.configured(settings, self.lineup.clone(), self.own_sizing, None));
        }
        self.changed(choice).for_each(|(_, flag, position)| flag.apply(position, &self.launch, &mut settings));
        // Otherwise a change of the pool would change the slots too.
        if let Some(name) = self
            .launch
            .flag_for(&SLOTS)
            .filter(|name| flag_value(&settings.args, &self.launch.spellings_of(name)).is_none())
        {
            flag::set(name, &VariedValue::Number(self.own_sizing.slots.into()), &self.launch, &mut settings);
        }
        let workload = &self.plan.level.workload;
        let of_lineup = workload.cache.kv_tokens.or(self.lineup.kv_tokens);
        let of_args = self.number_for(&POOL, &self.own);
        let tokens_per_own_token = self.tokens_per_own_token(&settings);
        let at_precision = |tokens: Tokens| (f64::from(tokens) * tokens_per_own_token) as Tokens;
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
        let sizing = Sizing::new(&lineup, &cache, self.plan.users(), self.plan.longest_request(), workload.overload);
        let own_slots =
            self.number_for(&SLOTS, &self.own).or(self.launch.flag_for(&SLOTS).map(|_| self.own_sizing.slots));
        let own_pool = self.pool_of(&self.own, self.own_sizing);
        if of_args.is_some() && (kv_tokens, slots, kv_pool) == (of_args, own_slots, own_pool) {
            // It is the user's own cache, which the engine rounds as it did for them.
            return Some(self.configured(settings, lineup, sizing, None));
        }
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
    fn tokens_per_own_token(&self, settings: &LaunchSettings) -> f64 {
        let bytes = |settings: &LaunchSettings| -> Option<f64> {
            let of_flag = |tunable: &Tunable| {
                let by_flag = flag_value(&settings.args, &self.launch.spellings_of(&tunable.flag));
                let by_variable = |name: &String| settings.env.get(name).cloned().or_else(|| std::env::var(name).ok());
                let value = by_flag.or_else(|| by_variable(tunable.variable.as_ref()?));
                tunable.kv_bytes.get(&value.or(tunable.default.as_ref().map(VariedValue::to_string))?).copied()
            };
            self.kind.tuning.iter().filter(|tunable| !tunable.kv_bytes.is_empty()).map(of_flag).sum()
        };
        bytes(&self.own)
            .zip(bytes(settings))
            .filter(|(_, chosen)| *chosen > 0.0)
            .map_or(1.0, |(own, chosen)| own / chosen)
    }
}
