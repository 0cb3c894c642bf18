//! The labels of levels whose case is named after a KV pool. An engine without that choice does not get the name.

use crate::model::{KvPool, LevelRecord, Run};
use crate::text::listed;

/// The pool that a level's workload asked for.
fn asked_pool(run: &Run, level: u32) -> Option<KvPool> {
    let workload = run.manifest.workloads.get(run.manifest.level(level)?.workload)?;
    serde::Deserialize::deserialize(workload.pointer("/cache/kv_pool")?).ok()
}

/// The level and the name of its case, if that says which pool it asked for.
fn named_after_pool(run: &Run, level: u32) -> Option<(&LevelRecord, &str)> {
    let word = match asked_pool(run, level)? {
        KvPool::Split => "split",
        KvPool::Unified => "unified",
    };
    let record = run.manifest.level(level)?;
    Some((record, record.case.as_deref().filter(|case| case.to_lowercase().contains(word))?))
}

/// Whether the engine had the pool that was asked for, wherever one was.
fn takes_pool(run: &Run, engine: &str) -> bool {
    let mut passes = run.passes.iter().filter(|pass| *pass.engine == *engine);
    passes.all(|pass| asked_pool(run, pass.level).is_none_or(|asked| pass.kv_pool == Some(asked)))
}

/// As in "case 2", by its position in its workload.
fn numbered_case(run: &Run, record: &LevelRecord) -> String {
    let mut cases = Vec::new();
    for level in run.manifest.levels.iter().filter(|level| level.experiment == record.experiment) {
        if !cases.contains(&&level.case) {
            cases.push(&level.case);
        }
    }
    format!("case {}", cases.iter().position(|case| **case == record.case).unwrap_or(0) + 1)
}

/// A level's label for one engine. None where the stored label is right.
pub fn label_on(run: &Run, engine: &str, level: u32) -> Option<String> {
    let (record, _) = named_after_pool(run, level).filter(|_| !takes_pool(run, engine))?;
    Some(format!("{}, {}", record.load_label(), numbered_case(run, record)))
}

/// The name of a level's case above the figures of all engines. None where the stored name is right.
pub fn shared_case(run: &Run, level: u32) -> Option<String> {
    let (record, case) = named_after_pool(run, level)?;
    let engines = &run.manifest.engines;
    let taking: Vec<&str> = engines.iter().map(|engine| &*engine.name).filter(|name| takes_pool(run, name)).collect();
    match taking.len() {
        0 => Some(numbered_case(run, record)),
        all if all == engines.len() => None,
        _ => Some(format!("{case} on {}", listed(taking))),
    }
}

/// A level's label above the figures of all engines. None where the stored label is right.
pub fn shared_label(run: &Run, level: u32) -> Option<String> {
    Some(format!("{}, {}", run.manifest.level(level)?.load_label(), shared_case(run, level)?))
}
