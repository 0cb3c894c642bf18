//! The lineup entry of an engine in a run that did not store it, worked out from the commands that launched it.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::engines::kind::{Kind, Launch};
use crate::model::{EngineRecord, EntryRecord, FOLDER_VARIABLE, KvPool, LaunchRecord, PassRow, Reuse, Run, Tokens};

/// Placeholders that a lineup cannot fix to one value as a flag.
const IDENTIFYING: [&str; 3] = ["{port}", "{model}", "{alias}"];

/// The sizes of KV cache that a lineup takes.
const KV_TOKENS: std::ops::RangeInclusive<Tokens> = 256..=Tokens::MAX;

/// A group of an engine file's `args`, and the words of a command that came from it.
struct FilledGroup<'a> {
    pattern: &'a [String],
    words: Range<usize>,
}

pub fn entry(engine: &EngineRecord) -> EntryRecord {
    let Some(first) = engine.launches.first() else { return EntryRecord::default() };
    let kind = Kind::built_in(&engine.kind).and_then(Result::ok).unwrap_or_default();
    let launch = kind.launch.clone().unwrap_or_default();
    let command = &first.command;
    let mut groups = filled_groups(&launch, command);
    let program_end = groups.first().map_or(command.len(), |group| group.words.start);
    let model = groups.iter().find_map(|group| {
        let position = group.pattern.iter().position(|word| word == "{model}")?;
        command.get(group.words.start + position).cloned()
    });
    // A last flag may be the user's in place of abreast's. If no launch differs in it, giving it changes nothing.
    let is_fixed = |group: &mut FilledGroup| {
        let words = &command[group.words.clone()];
        group.pattern.iter().any(|word| word.contains('{'))
            && !group.pattern.iter().any(|word| IDENTIFYING.iter().any(|name| word.contains(name)))
            && engine.launches.iter().all(|other| other.command.windows(words.len()).any(|found| found == words))
    };
    while groups.pop_if(is_fixed).is_some() {}
    let args_start = groups.last().map_or(program_end, |group| group.words.end);
    let runs_abreast = launch.command == ["{abreast}"] && program_end == 1;
    EntryRecord {
        kind: Some(engine.kind.clone()),
        model: model.or(Some(engine.model.clone())),
        command: (!runs_abreast && !groups.is_empty()).then(|| command[..program_end].to_vec()),
        args: command[args_start..].to_vec(),
        env: own_variables(&launch, first),
        ..EntryRecord::default()
    }
}

/// The engine file's groups follow the program in their order, and any of them may be missing. A wrapper's own flags
/// can look like one of them, so this takes the start from which the most follow.
fn filled_groups<'a>(launch: &'a Launch, command: &[String]) -> Vec<FilledGroup<'a>> {
    let from = |mut at: usize| {
        let mut groups = Vec::new();
        for pattern in &launch.args {
            let expected: Vec<&String> = pattern.iter().filter(|word| !word.starts_with("{if_")).collect();
            let words = at..at + expected.len();
            let fits =
                |found: &[String]| found.iter().zip(&expected).all(|(word, own)| own.contains('{') || word == *own);
            if !words.is_empty() && command.get(words.clone()).is_some_and(fits) {
                at = words.end;
                groups.push(FilledGroup { pattern, words });
            }
        }
        groups
    };
    (1..command.len()).rev().map(from).max_by_key(Vec::len).unwrap_or_default()
}

/// Without those that the engine file sets, and those that load probes.
fn own_variables(launch: &Launch, record: &LaunchRecord) -> BTreeMap<String, String> {
    let probe_folder = record.env.get(FOLDER_VARIABLE).filter(|folder| !folder.is_empty());
    let mut variables = BTreeMap::new();
    for (name, value) in &record.env {
        let is_from_file = launch.env.get(name).is_some_and(|own| own == value || own.contains('{'));
        let loads_probes =
            |part: &&str| probe_folder.is_some_and(|folder| part.starts_with(folder) || part.starts_with("libabreast"));
        let parts: Vec<&str> = value.split(':').filter(|part| !loads_probes(part)).collect();
        if !is_from_file && !name.starts_with("ABREAST_PROBE_") && !parts.is_empty() {
            variables.insert(name.clone(), parts.join(":"));
        }
    }
    variables
}

/// The passes of launched engines at the levels whose workload leaves this key of `[cache]` to the lineup.
fn sized_by_lineup<'a>(run: &'a Run, key: &'a str) -> impl Iterator<Item = &'a PassRow> {
    let manifest = &run.manifest;
    let is_set_by_workload = move |level: u32| {
        let workload = manifest.level(level).and_then(|level| manifest.workloads.get(level.workload));
        workload.is_some_and(|workload| !workload["cache"][key].is_null())
    };
    let is_launched = |name: &str| manifest.engine(name).is_some_and(|engine| !engine.launches.is_empty());
    run.passes.iter().filter(move |pass| is_launched(&pass.engine) && !is_set_by_workload(pass.level))
}

/// The size that all launched engines had, if they had the same.
pub fn kv_tokens(run: &Run) -> Option<Tokens> {
    let sizes: Vec<u64> = sized_by_lineup(run, "kv_tokens").filter_map(|pass| pass.kv_tokens).collect();
    let (smallest, largest) = (*sizes.iter().min()?, *sizes.iter().max()?);
    // Rounding down to whole slots takes less than half.
    Tokens::try_from(largest).ok().filter(|size| KV_TOKENS.contains(size) && smallest > largest / 2)
}

/// Only an engine that caches by slots has a choice of pool.
pub fn kv_pool(run: &Run) -> KvPool {
    let has_choice = |pass: &&PassRow| {
        run.manifest.engine(&pass.engine).is_some_and(|engine| engine.guide.cache.reuse == Some(Reuse::Slots))
    };
    let pools: Vec<KvPool> =
        sized_by_lineup(run, "kv_pool").filter(has_choice).filter_map(|pass| pass.kv_pool).collect();
    if pools.is_empty() || pools.contains(&KvPool::Split) { KvPool::Split } else { KvPool::Unified }
}
