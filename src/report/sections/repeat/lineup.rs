//! The lineup file that starts or reaches a run's engines again.

use serde_json::{Value, json};

use super::launch_commands;
use super::toml_text::{self, Keys};
use crate::engines::kind::Kind;
use crate::model::{EngineRecord, EntryRecord, KvPool, Run};
use crate::report::sections::local_paths::{LocalPaths, is_path};
use crate::time::Period;

pub struct LineupText {
    pub text: String,
    /// Those that it looks for on `PATH`.
    pub programs: Vec<String>,
    /// The engine files that it names.
    pub engine_files: Vec<String>,
    /// The run did not store its lineup.
    pub is_reconstructed: bool,
}

pub fn file(run: &Run, paths: &mut LocalPaths) -> LineupText {
    let manifest = &run.manifest;
    let is_reconstructed = manifest.engines.iter().any(|engine| engine.entry.is_none() && !engine.launches.is_empty());
    let mut lineup =
        LineupText { text: String::new(), programs: Vec::new(), engine_files: Vec::new(), is_reconstructed };
    let is_in_an_earlier_table = |engine: &EngineRecord| {
        let matrix = manifest.matrices.iter().find(|names| names.contains(&engine.name));
        let first = matrix.and_then(|names| names.iter().find(|name| manifest.engine(name).is_some()));
        engine.entry.as_ref().is_some_and(|entry| !entry.vary.is_empty())
            && first.is_some_and(|first| *first != engine.name)
    };
    let engines = manifest.engines.iter().filter(|engine| !is_in_an_earlier_table(engine));
    let engines: Vec<Keys> = engines.map(|engine| lineup.engine_table(engine, paths)).collect();
    let kv_pool = if is_reconstructed { launch_commands::kv_pool(run) } else { manifest.kv_pool };
    let keys = given([
        ("kv_tokens", json!(if is_reconstructed { launch_commands::kv_tokens(run) } else { manifest.kv_tokens })),
        ("kv_pool", json!(Some(kv_pool).filter(|pool| *pool != KvPool::default()))),
        ("exclusive", json!(manifest.exclusive)),
        ("memory_bandwidth_gb_s", json!(manifest.memory_bandwidth_gb_s)),
        ("peak_tflop_s", json!(manifest.peak_tflop_s)),
        ("price_per_hour", json!(manifest.price_per_hour)),
        ("published", json!(manifest.published)),
    ]);
    lineup.text = toml_text::file(&keys, "engine", &engines);
    lineup
}

impl LineupText {
    fn engine_table(&mut self, engine: &EngineRecord, paths: &mut LocalPaths) -> Keys {
        let entry = engine.entry.clone().unwrap_or_else(|| launch_commands::entry(engine));
        let kind = entry.kind.as_deref().map(|kind| self.kind(kind));
        let name = entry.name.as_ref().or(entry.vary.is_empty().then_some(&engine.name));
        let mut keys = given([("name", json!(name)), ("kind", json!(kind))]);
        keys.extend(match entry.kind.is_none() || entry.is_attached {
            true => attached(engine),
            false => self.launched(engine, &entry, paths),
        });
        let disclosure: Keys =
            entry.disclosure.iter().map(|(fact, value)| (fact.clone(), json!(paths.in_word(value)))).collect();
        keys.extend(given([
            ("source", json!(entry.source.map(|folder| paths.name(&folder)))),
            ("probe_dir", json!(entry.probe_dir.map(|folder| paths.name(&folder)))),
            ("price_per_hour", json!(entry.price_per_hour)),
            ("disclosure", json!(disclosure)),
        ]));
        keys
    }

    fn kind(&mut self, name: &str) -> String {
        if Kind::built_in_names().any(|built_in| built_in == name) {
            return name.to_owned();
        }
        self.engine_files.push(format!("{name}.toml"));
        format!("{name}.toml")
    }

    fn launched(&mut self, engine: &EngineRecord, entry: &EntryRecord, paths: &mut LocalPaths) -> Keys {
        let mut command = Vec::new();
        if entry.image.is_some() {
            command = entry.command.clone().unwrap_or_default();
        } else if let Some((program, words)) = entry.command.as_deref().and_then(<[String]>::split_first) {
            let program = if program.contains('/') { paths.name(program) } else { program.clone() };
            self.programs.extend((!program.contains('/')).then(|| program.clone()));
            command = [vec![program], paths.in_words(words)].concat();
        }
        let model = entry.model.as_ref().map(|model| if is_path(model) { paths.name(model) } else { model.clone() });
        let env: Keys = entry.env.iter().map(|(name, value)| (name.clone(), json!(paths.in_word(value)))).collect();
        let mut vary = entry.vary.clone();
        for value in vary.values_mut().filter_map(Value::as_array_mut).flatten() {
            if let Value::String(text) = value {
                *text = paths.in_word(text);
            }
        }
        given([
            ("model", json!(model)),
            ("image", json!(entry.image)),
            ("container", json!(entry.container)),
            ("container_args", json!(paths.in_words(&entry.container_args))),
            ("command", json!(command)),
            ("args", json!(paths.in_words(&entry.args))),
            ("env", json!(env)),
            ("vary", json!(vary)),
            ("cpus", json!(engine.cpus.as_deref().map(cpu_ranges))),
            ("ready_timeout", json!(entry.ready_timeout_ns.map(Period))),
        ])
    }
}

/// An engine that serves its model under a path has only that one, and needs no `model`.
fn attached(engine: &EngineRecord) -> Keys {
    let model = Some(&engine.model).filter(|model| !is_path(model) && !model.is_empty());
    given([("url", json!(engine.url)), ("model", json!(model))])
}

/// Those that are neither null nor empty.
fn given<const N: usize>(keys: [(&str, Value); N]) -> Keys {
    let is_given = |value: &Value| ![Value::Null, json!([]), json!({})].contains(value);
    keys.into_iter().filter(|(_, value)| is_given(value)).map(|(name, value)| (name.to_owned(), value)).collect()
}

/// As in "0-3,8".
fn cpu_ranges(cpus: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(usize::to_string).collect(),
    };
    cpus.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(range).collect::<Vec<_>>().join(",")
}
