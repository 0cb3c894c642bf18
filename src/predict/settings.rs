//! A simulated server's settings: what the source says, the engine file's defaults, and `--was` and `--with`.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::findings::precision::{kv_precision, values_precision};
use crate::model::{
    Capacity, Hardware, KvPool, LargeGpu, MAX_REPLICAS, Routing, SchedulerKind, ServerSettings, Setting, Simulation,
    fact_number,
};
use crate::text::{closest, count, counted, decimal, listed, without_note};

/// Where the source does not say. It is more than most engines have, so nothing is predicted to run out.
const ASSUMED_KV_TOKENS: u64 = 1 << 22;

/// Those of Llama 3.1 8B in 16 bits.
const ASSUMED_KV_BYTES_PER_TOKEN: f64 = 131_072.0;

const MAX_COMBINATIONS: usize = 64;

/// Each with its key, and the largest number that it takes.
const SETTINGS: [(Setting, &str, u64); 10] = [
    (Setting::Slots, "slots", 65_536),
    (Setting::BatchTokens, "batch_tokens", 1 << 24),
    (Setting::MicroBatchTokens, "micro_batch_tokens", 1 << 24),
    (Setting::KvTokens, "kv_tokens", 1 << 31),
    (Setting::BlockTokens, "block_tokens", 65_536),
    (Setting::KvPool, "kv_pool", 0),
    (Setting::PrefixCaching, "prefix_caching", 0),
    (Setting::HostCacheTokens, "host_cache_tokens", 1 << 40),
    (Setting::Replicas, "replicas", MAX_REPLICAS as u64),
    (Setting::Routing, "routing", 0),
];

/// One `KEY=VALUE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub setting: Setting,
    value: Value,
    /// As it was typed.
    text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Value {
    Number(u64),
    /// Of the source's value.
    Multiple(f64),
    Pool(KvPool),
    Switch(bool),
    Routing(Routing),
}

impl Setting {
    pub fn key(self) -> &'static str {
        SETTINGS[self as usize].1
    }

    /// False where the scheduler has no such setting.
    pub fn applies_to(self, scheduler: SchedulerKind) -> bool {
        match self {
            Setting::KvPool | Setting::HostCacheTokens | Setting::MicroBatchTokens => scheduler == SchedulerKind::Slots,
            Setting::BlockTokens => scheduler == SchedulerKind::TokenBudget,
            _ => true,
        }
    }
}

impl Assignment {
    pub fn multiple(setting: Setting, factor: f64) -> Assignment {
        Assignment { setting, value: Value::Multiple(factor), text: format!("{factor}x") }
    }

    pub fn is_absolute(&self) -> bool {
        !matches!(self.value, Value::Multiple(_))
    }

    pub fn label(&self) -> String {
        format!("{}={}", self.setting.key(), self.text)
    }

    pub fn apply(&self, settings: &mut ServerSettings) {
        let most = SETTINGS[self.setting as usize].2;
        let number = |old: u64| match self.value {
            Value::Number(number) => number,
            Value::Multiple(factor) => ((old as f64 * factor).round() as u64).clamp(1, most),
            _ => old,
        };
        let small = |old: u32| number(old.into()) as u32;
        match (self.setting, self.value) {
            (setting, _) if !setting.applies_to(settings.scheduler) => {}
            (_, Value::Pool(pool)) => settings.kv_pool = pool,
            (_, Value::Switch(is_on)) => settings.prefix_caching = is_on,
            (_, Value::Routing(routing)) => settings.routing = routing,
            (Setting::Slots, _) => settings.slots = small(settings.slots),
            (Setting::BatchTokens, _) => settings.batch_tokens = small(settings.batch_tokens),
            (Setting::MicroBatchTokens, _) => settings.micro_batch_tokens = settings.micro_batch_tokens.map(small),
            (Setting::KvTokens, _) => settings.kv_tokens = number(settings.kv_tokens),
            (Setting::BlockTokens, _) => settings.block_tokens = small(settings.block_tokens),
            (Setting::HostCacheTokens, _) => settings.host_cache_tokens = number(settings.host_cache_tokens),
            _ => settings.replicas = small(settings.replicas),
        }
    }
}

pub fn applied(mut settings: ServerSettings, assignments: &[Assignment]) -> ServerSettings {
    assignments.iter().for_each(|assignment| assignment.apply(&mut settings));
    settings
}

/// Every combination of the values of a flag's `KEY=VALUE,VALUE` arguments. With none there is one, which is empty.
pub fn combinations(flag: &str, arguments: &[String]) -> Result<Vec<Vec<Assignment>>> {
    let mut all: Vec<Vec<Assignment>> = vec![Vec::new()];
    for argument in arguments {
        let values = parse(argument).map_err(|error| error.about(&format!("{flag} {argument}")))?;
        if all[0].iter().any(|earlier| earlier.setting == values[0].setting) {
            let error = Error::input(format!("{flag} gives `{}` twice", values[0].setting.key()));
            return Err(error.help("give it once; a list such as slots=4,8 predicts each value"));
        }
        if all.len() * values.len() > MAX_COMBINATIONS {
            return Err(Error::input(format!("{flag} makes more than {MAX_COMBINATIONS} combinations"))
                .help("give fewer values"));
        }
        let with_each = |earlier: &Vec<Assignment>| {
            values.iter().map(|value| [&earlier[..], std::slice::from_ref(value)].concat()).collect::<Vec<_>>()
        };
        all = all.iter().flat_map(with_each).collect();
    }
    Ok(all)
}

fn parse(argument: &str) -> Result<Vec<Assignment>> {
    let keys = || SETTINGS.iter().map(|(_, key, _)| *key);
    let (key, values) =
        argument.split_once('=').ok_or_else(|| Error::input("it has no `=`").help("write it like slots=8"))?;
    let key = key.trim().to_lowercase().replace('-', "_");
    let Some(&(setting, _, most)) = SETTINGS.iter().find(|(_, known, _)| *known == key) else {
        return Err(Error::input(format!("`{key}` is not a setting that is simulated")).help(
            match closest(&key, keys()) {
                Some(guess) => format!("did you mean `{guess}`?"),
                None => format!("the settings are {}; --set changes the workload", listed(keys())),
            },
        ));
    };
    let mut assignments: Vec<Assignment> = Vec::new();
    for text in values.trim().trim_matches(['[', ']']).split(',') {
        let text = text.trim().trim_matches('"').to_lowercase();
        if text.len() == 3 && text.starts_with('0') && !text.contains('.') && !assignments.is_empty() {
            return Err(Error::input("a comma separates values").help("write a number without one, as in 16000"));
        }
        let value = value(setting, most, &text)?;
        if assignments.iter().all(|earlier| earlier.value != value) {
            assignments.push(Assignment { setting, value, text });
        }
    }
    Ok(assignments)
}

fn value(setting: Setting, most: u64, text: &str) -> Result<Value> {
    let least = u64::from(setting != Setting::HostCacheTokens);
    let (value, expected) = match setting {
        Setting::KvPool => (serde_json::from_value(text.into()).ok().map(Value::Pool), "split or unified".into()),
        Setting::PrefixCaching => (text.parse().ok().map(Value::Switch), "true or false".into()),
        Setting::Routing => {
            let routing = Routing::ALL.into_iter().find(|routing| routing.name() == text.replace('_', "-"));
            (routing.map(Value::Routing), format!("one of {}", listed(Routing::ALL.map(Routing::name))))
        }
        _ => {
            let multiple =
                text.strip_suffix(['x', '×']).and_then(decimal).filter(|factor| (1e-6..1e6).contains(factor));
            let number = text.replace('_', "").parse().ok().filter(|number| (least..=most).contains(number));
            let expected =
                format!("a whole number from {least} to {}, or a multiple of the source's such as 0.5x", count(most));
            (multiple.map(Value::Multiple).or(number.map(Value::Number)), expected)
        }
    };
    value.ok_or_else(|| {
        Error::input(format!("`{text}` is not a value of `{}`", setting.key())).help(format!("give {expected}"))
    })
}

/// Settings that no engine would start with.
pub fn check(settings: &ServerSettings) -> Result<()> {
    if settings.batch_tokens < settings.slots {
        let error = Error::input(format!(
            "a batch of {} cannot hold a token for each of {} slots",
            counted(settings.batch_tokens, "token"),
            count(settings.slots)
        ));
        return Err(error.help("raise batch_tokens, or lower slots"));
    }
    if settings.context_tokens() < 2 {
        return Err(
            Error::input("the KV cache holds less than one block").help("raise kv_tokens, or lower block_tokens")
        );
    }
    Ok(())
}

/// What an engine had in one pass, with the settings that had to be assumed.
pub fn of_source(
    simulation: &Simulation,
    capacity: Capacity,
    facts: &BTreeMap<String, String>,
    hardware: Option<&Hardware>,
) -> (ServerSettings, Vec<Setting>) {
    let has_large_gpu = |large: &&LargeGpu| {
        let gpu = hardware.and_then(|hardware| hardware.gpus.first());
        gpu.is_some_and(|gpu| {
            gpu.memory_bytes >= Some(large.from_gib << 30)
                && !gpu.model.as_ref().is_some_and(|model| model.contains(&large.except))
        })
    };
    let large = simulation.large_gpu.as_ref().filter(has_large_gpu);
    let is_slots = simulation.scheduler == SchedulerKind::Slots;
    let batch_tokens = fact_number(facts, "batch_tokens");
    let in_slots = capacity.context_tokens.zip(capacity.slots).map(|(each, slots)| u64::from(each) * u64::from(slots));
    let kv_tokens = capacity.kv_tokens.or(in_slots.filter(|_| is_slots));
    let host_cache_mib = facts.get("host_cache_mib").and_then(|mib| without_note(mib).parse::<f64>().ok());
    let bytes_per_token = kv_bytes_per_token(facts);
    let host_cache_tokens = host_cache_tokens(host_cache_mib.unwrap_or(simulation.host_cache_mib.into()), facts);
    let stated = [
        (Setting::Slots, capacity.slots.is_some()),
        (Setting::BatchTokens, batch_tokens.is_some()),
        (Setting::KvTokens, kv_tokens.is_some()),
        (Setting::BlockTokens, capacity.block_tokens.is_some()),
        (Setting::KvPool, capacity.kv_pool.is_some()),
        (Setting::HostCacheTokens, host_cache_tokens == 0 || (host_cache_mib.is_some() && bytes_per_token.is_some())),
    ];
    let assumed =
        stated.into_iter().filter(|(setting, is_stated)| !is_stated && setting.applies_to(simulation.scheduler));
    let batch_tokens = batch_tokens.unwrap_or(large.map_or(simulation.batch_tokens, |large| large.batch_tokens)).max(1);
    let default_slots = large.map_or(simulation.slots, |large| large.slots).min(batch_tokens);
    let settings = ServerSettings {
        scheduler: simulation.scheduler,
        slots: capacity.slots.unwrap_or(default_slots).clamp(1, 65_536),
        batch_tokens,
        micro_batch_tokens: simulation
            .micro_batch_tokens
            .map(|default| fact_number(facts, "micro_batch_tokens").unwrap_or(default.max(1))),
        kv_tokens: kv_tokens.unwrap_or(ASSUMED_KV_TOKENS).min(1 << 31),
        block_tokens: capacity.block_tokens.filter(|_| !is_slots).unwrap_or(simulation.block_tokens).max(1),
        kv_pool: if is_slots { capacity.kv_pool.unwrap_or_default() } else { KvPool::Unified },
        prefix_caching: !facts.get("prefix_caching").is_some_and(|is_on| is_on.to_lowercase().starts_with("false")),
        host_cache_tokens,
        replicas: 1,
        routing: Routing::LeastLoaded,
    };
    (settings, assumed.map(|(setting, _)| setting).collect())
}

/// A negative size means no limit.
pub fn host_cache_tokens(mib: f64, facts: &BTreeMap<String, String>) -> u64 {
    let bytes_per_token = kv_bytes_per_token(facts).unwrap_or(ASSUMED_KV_BYTES_PER_TOKEN);
    if mib < 0.0 { 1 << 40 } else { (mib * 1024.0 * 1024.0 / bytes_per_token) as u64 }
}

/// Keys and values are taken to be equally many.
fn kv_bytes_per_token(facts: &BTreeMap<String, String>) -> Option<f64> {
    let bytes = |precision: &str| match precision {
        "f32" => Some(4.0_f64),
        "f16" | "bf16" => Some(2.0),
        "q8_0" => Some(34.0 / 32.0),
        "q5_0" | "q5_1" => Some(23.0 / 32.0),
        "q4_0" | "q4_1" | "iq4_nl" => Some(19.0 / 32.0),
        _ => None,
    };
    let both = kv_precision(facts)?;
    let keys = bytes(both.trim_start_matches("K ").split(',').next()?)?;
    let values = values_precision(facts).map_or(Some(keys), |precision| bytes(&precision))?;
    Some(f64::from(fact_number(facts, "kv_numbers_per_token")?) * keys.midpoint(values))
}
