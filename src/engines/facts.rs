//! Reads facts about an engine, such as its version and limits, from the sources that its engine file names.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::http::read_reply;
use super::kind::{FactSource, Kind};
use super::kv_blocks::BlockPool;
use super::{Http, LaunchCommand, path_for, weights};
use crate::machine;
use crate::model::{Capacity, KvPool, fact_number};
use crate::wire::prometheus::{self, PrometheusSample};

/// A slow metrics page must not delay the run, so its facts are left unknown after this long.
const SCRAPE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3);

const POST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

/// How a launched engine was started, and what it wrote while starting.
pub struct LaunchInfo {
    pub command: LaunchCommand,
    pub log: String,
    /// Empty if its processes cannot be seen.
    pub pids: Vec<u32>,
    /// The runtime and the image, if it is in a container.
    pub container: Option<String>,
}

pub struct FactReader<'a> {
    pub http: &'a Http,
    pub kind: &'a Kind,
    pub model: &'a str,
    pub model_entry: &'a Value,
    pub launched: Option<&'a LaunchInfo>,
}

impl FactReader<'_> {
    pub fn facts(&self) -> BTreeMap<String, String> {
        let mut pages = HashMap::new();
        let mut metrics = None;
        let mut facts = BTreeMap::new();
        for (fact, sources) in &self.kind.facts {
            let found = sources.iter().find_map(|source| {
                let value = source.fact_from(self.read_source(source, &mut pages, &mut metrics)?)?;
                Some(source.note.as_ref().map_or(value.clone(), |note| format!("{value} ({note})")))
            });
            if let Some(value) = found {
                facts.insert(fact.clone(), crate::secrets::excerpt(&value, 500));
            }
        }
        if let Some(checkpoint) = facts.get("checkpoint").and_then(|name| self.local_checkpoint(Path::new(name))) {
            weights::add_facts(&checkpoint, &mut facts);
        }
        if let Some(tokens) = BlockPool::from_facts(&facts).and_then(BlockPool::request_tokens) {
            facts.insert("kv_request_tokens".into(), tokens.to_string());
        }
        if let Some(container) = self.launched.and_then(|launched| launched.container.clone()) {
            facts.insert("container".into(), container);
        }
        facts
    }

    /// Where to read the model that the engine calls `name`. None for an engine on another machine.
    fn local_checkpoint(&self, name: &Path) -> Option<PathBuf> {
        let address = &self.http.address;
        if self.launched.is_some() {
            return Some(name.to_owned());
        }
        let engine = address.is_loopback().then(|| machine::listeners(address.host(), address.port()).pop())??;
        Some(engine.resolve(name)).filter(|path| path.exists()).or_else(|| weights::in_hub_cache(name.to_str()?))
    }

    fn scrape(&self) -> Option<Vec<PrometheusSample>> {
        let path = path_for(self.kind.metrics.path.as_deref()?, self.model);
        Some(prometheus::parse(&self.http.get_within(&path, SCRAPE_TIMEOUT).ok()?.body))
    }

    fn with_model(&self, body: &Map<String, Value>) -> Value {
        let filled = |value: &Value| if value == "{model}" { self.model.into() } else { value.clone() };
        body.iter().map(|(name, value)| (name.clone(), filled(value))).collect()
    }

    fn page(&self, path: &str, body: Option<Value>) -> Option<Value> {
        let path = path_for(path, self.model);
        let reply = match body {
            Some(body) => self.http.post(&path, body.to_string().into_bytes(), POST_TIMEOUT).and_then(read_reply),
            None => self.http.get(&path),
        };
        reply.ok()?.json()
    }

    /// `pages` and `metrics` cache the engine's replies, since several facts come from each.
    fn read_source(
        &self,
        source: &FactSource,
        pages: &mut HashMap<String, Option<Value>>,
        metrics: &mut Option<Vec<PrometheusSample>>,
    ) -> Option<String> {
        let as_text =
            |value: &Value| value.as_str().map(str::to_owned).or_else(|| (!value.is_null()).then(|| value.to_string()));
        if let (Some(path), Some(pointer)) = (&source.path, &source.pointer) {
            let body = source.body.as_ref().map(|body| self.with_model(body));
            let page = pages.entry(format!("{path} {body:?}")).or_insert_with(|| self.page(path, body)).as_ref()?;
            return match pointer.split_once("/*") {
                Some((list, within)) => sum_over(page.pointer(list)?, within).map(|sum| sum.to_string()),
                None => as_text(page.pointer(pointer)?),
            };
        }
        if let Some(pointer) = &source.model {
            return as_text(self.model_entry.pointer(pointer)?);
        }
        if let Some(name) = &source.metric {
            let samples = metrics.get_or_insert_with(|| self.scrape().unwrap_or_default());
            let mut series = samples.iter().filter(|sample| sample.name == *name);
            if let Some(label) = &source.count {
                let values: BTreeSet<_> = series.filter_map(|sample| sample.labels.get(label)).collect();
                return (!values.is_empty()).then(|| values.len().to_string());
            }
            let sample = series.next()?;
            return match &source.label {
                Some(label) => sample.labels.get(label).cloned(),
                None => Some(sample.value.to_string()),
            };
        }
        let LaunchInfo { command, log, container, .. } = self.launched?;
        if let Some(flag) = &source.flag {
            return command.value(self.kind.launch.as_ref()?, flag).or(source.default.clone());
        }
        if let Some(pattern) = &source.log {
            return Some(regex_lite::Regex::new(pattern).ok()?.captures(log)?.get(1)?.as_str().to_owned());
        }
        let program = command.find_program().ok().filter(|_| container.is_none())?;
        conda_version(&program, source.package.as_ref()?)
    }
}

impl FactSource {
    /// None if the next source is to be tried.
    fn fact_from(&self, read: String) -> Option<String> {
        if self.unless.as_ref() == Some(&read) {
            return None;
        }
        if let Some(pattern) = &self.only {
            regex_lite::Regex::new(&format!("^(?:{pattern})$")).ok()?.find(&read)?;
        }
        match (&self.value, self.plus) {
            (Some(value), _) => Some(value.clone()),
            (None, Some(plus)) => Some(read.parse::<i64>().ok()?.checked_add(plus)?.to_string()),
            (None, None) => Some(read),
        }
    }
}

/// None unless the list has items, and each has a number at `pointer`.
fn sum_over(list: &Value, pointer: &str) -> Option<f64> {
    let items = list.as_array().filter(|items| !items.is_empty())?;
    items.iter().map(|item| item.pointer(pointer)?.as_f64()).sum()
}

/// From the record that conda keeps beside a program's `bin` folder, named `NAME-VERSION-BUILD.json`.
fn conda_version(program: &Path, package: &str) -> Option<String> {
    let records = std::fs::read_dir(program.canonicalize().ok()?.parent()?.parent()?.join("conda-meta")).ok()?;
    records.flatten().find_map(|record| {
        let name = record.file_name().into_string().ok()?;
        let (version, build) = name.strip_prefix(package)?.strip_prefix('-')?.strip_suffix(".json")?.split_once('-')?;
        (!build.contains('-')).then(|| format!("{version} (conda package)"))
    })
}

impl Capacity {
    pub fn from_facts(facts: &BTreeMap<String, String>, kind: &Kind) -> Capacity {
        let number = |fact: &str| fact_number(facts, fact);
        let context_tokens = number("context_tokens");
        let slots = number("slots");
        let block_tokens = number("block_tokens");
        let kv_pool = match facts.get("kv_unified").map(String::as_str) {
            Some("true" | "1" | "on" | "enabled") => Some(KvPool::Unified),
            Some(_) => Some(KvPool::Split),
            None => number("kv_blocks").map(|_| KvPool::Unified),
        };
        let in_blocks = BlockPool::from_facts(facts).map(|pool| pool.tokens(kind.cache.reserved_blocks));
        let in_pool = number("pool_tokens").map(|asked| {
            let parts = u64::from(number("pool_slots").filter(|_| kv_pool == Some(KvPool::Split)).unwrap_or(1));
            let multiple = kind.launch.as_ref().and_then(|launch| launch.slot_multiple).unwrap_or(1).max(1);
            (u64::from(asked) / parts).next_multiple_of(multiple.into()) * parts
        });
        let kv_tokens = number("kv_tokens").map(u64::from).or(in_blocks).or(in_pool);
        Capacity { context_tokens, slots, block_tokens, kv_tokens, kv_pool }
    }
}
