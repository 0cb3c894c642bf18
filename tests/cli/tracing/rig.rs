//! Real engines for the tracing tests, and the checks that every version of them must pass.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

use crate::harness::Scratch;
use crate::installed;

/// One user and then eight, who together need more than 1,024 tokens of KV cache.
pub const LOAD: &str = "
    keep_text = true
    lengths = { input = 100, output = 64 }
    prefix = { ratio = 0.4 }
    [[case]]
    name = 'alone'
    arrival = { users = 1 }
    window = { requests = 3 }
    [[case]]
    name = 'crowded'
    arrival = { users = 8 }
    window = { requests = 8 }";

/// Writes `lineup.toml` with this llama-server alone.
pub fn llama_lineup(scratch: &Scratch, server: &Path, more: toml::Table) {
    let mut entry = installed::entry("llama.cpp");
    entry.insert("command".into(), vec![server.to_str().unwrap()].into());
    entry.extend(more);
    installed::write_lineup(scratch, vec![entry]);
}

/// An engine under `abreast probe`. Dropping it ends all its processes.
pub struct Wrapped {
    child: Child,
    pub port: u16,
}

impl Wrapped {
    /// `flags` go first, with `{model}` filled in.
    pub fn start(scratch: &Scratch, kind: &str, flags: &str) -> Wrapped {
        let entry = installed::entry(kind);
        let port = installed::free_port();
        let flags = flags.replace("{model}", &format!("'{}'", installed::model(&entry)));
        let program = installed::program(&entry).display();
        let mut command = scratch.command(&format!("probe -- '{program}' {flags} --host 127.0.0.1 --port {port}"));
        command.args(installed::arguments(&entry));
        command.envs(entry["env"].as_table().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap())));
        command.env("VLLM_NO_USAGE_STATS", "1").env("TMPDIR", scratch.path(""));
        let child = command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Wrapped { child, port }
    }

    pub fn wait_until_ready(&mut self) {
        installed::wait_until_healthy(&mut self.child, self.port);
    }
}

impl Drop for Wrapped {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}

pub fn rows(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

pub fn probe_warnings(summary: &Value) -> Vec<&Value> {
    rows(&summary["warnings"]).filter(|warning| warning["code"] == "probes").collect()
}

/// Every answer of a run's first level, where each request ran alone.
pub fn answers(scratch: &Scratch, run: &str) -> Vec<(String, String)> {
    let mut answers = std::collections::BTreeMap::<String, String>::new();
    for event in scratch.table(&format!("{run}/tokens.parquet")) {
        let id = event["request_id"].as_str().unwrap();
        if id.contains(".l0.") {
            *answers.entry(id.to_owned()).or_default() += event["text"].as_str().unwrap();
        }
    }
    assert!(!answers.is_empty() && answers.values().all(|text| text.len() >= 64), "{answers:?}");
    answers.into_iter().collect()
}

/// Probes followed every request of a run, named 95% of the time, and saw the cache hits that the server reports.
pub fn assert_followed(scratch: &Scratch, run: &str) {
    let summary = scratch.json(&format!("{run}/summary.json"));
    let requests = scratch.table(&format!("{run}/requests.parquet"));
    assert_eq!(probe_warnings(&summary), [&Value::Null; 0]);
    assert_eq!(rows(&summary["probed"]).count(), rows(&summary["results"]).count());
    for level in rows(&summary["probed"]) {
        let own =
            || requests.iter().filter(|row| (&row["engine"], &row["level"]) == (&level["engine"], &level["level"]));
        assert_eq!(level["requests"], own().count(), "{level}");
        assert_eq!(level["cached_tokens"], own().map(|row| row["cached_tokens"].as_u64().unwrap()).sum::<u64>());
        let unaccounted = rows(&level["stages"]["stages"]).find(|time| time["stage"] == "unaccounted");
        let unaccounted = unaccounted.map_or(0.0, |time| time["time_ns"].as_f64().unwrap());
        assert!(unaccounted < 0.05 * level["stages"]["total_ns"].as_f64().unwrap(), "{level}");
    }
}

/// Each call of a traced path that has a file in `root` has a line there that names it. Returns how many there are.
pub fn count_true_lines(path: &Value, root: &Path) -> usize {
    let check = |call: &Value| {
        let text = std::fs::read_to_string(root.join(call["file"].as_str()?)).ok()?;
        let line = text.lines().nth(call["line"].as_u64().unwrap_or_else(|| panic!("{call}")) as usize - 1).unwrap();
        let name = call["name"].as_str()?.rsplit(['.', ':']).next()?;
        let keyword = if call["file"].as_str()?.ends_with(".py") { "def " } else { "" };
        assert!(line.contains(&format!("{keyword}{name}(")), "{call} is not at: {line}");
        Some(())
    };
    rows(&path["calls"]).filter_map(check).count()
}
