//! Probes for an engine written in Python: a `sitecustomize` on its path, and a plan for that to follow.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::environment::{Environment, ProbeSetup};
use super::files::replace_file;
use super::table::{Probes, Relation};
use crate::error::{Error, Result};

const SOURCES: [(&str, &str); 6] = [
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    ("abreast_probe.py", include_str!("abreast_probe.py")),
    ("abreast_calls.py", include_str!("abreast_calls.py")),
    ("abreast_operators.py", include_str!("abreast_operators.py")),
    ("abreast_sampler.py", include_str!("abreast_sampler.py")),
    ("abreast_ring.py", include_str!("abreast_ring.py")),
];

pub fn prepare(probes: &Probes, env: &Environment, folder: &str) -> Result<ProbeSetup> {
    let entry = format!("{folder}/python");
    let sources = Path::new(&entry);
    std::fs::create_dir_all(sources).map_err(|error| Error::file("create", sources, error))?;
    for (name, text) in SOURCES {
        replace_file(&sources.join(name), text.as_bytes())?;
    }
    replace_file(&sources.join("plan.json"), plan(probes).to_string().as_bytes())?;
    Ok(ProbeSetup { env: vec![env.prepended("PYTHONPATH", &entry)], obstacle: None })
}

/// Why probes cannot run, if the interpreter in the script's first line is older than Python 3.12.
pub fn too_old(script: &Path) -> Option<String> {
    let first = BufReader::new(std::fs::File::open(script).ok()?.take(4096)).lines().next()?.ok()?;
    let python = first.strip_prefix("#!")?.split_whitespace().find(|word| word.contains("python"))?;
    let output = Command::new(python)
        .args(["-Sc", "import sys; hasattr(sys, 'monitoring') or print(sys.version.split()[0])"])
        .output()
        .ok()?;
    let version = String::from_utf8(output.stdout).ok().filter(|version| !version.trim().is_empty())?;
    Some(format!("{} runs on Python {}, and probes need 3.12", script.display(), version.trim()))
}

fn plan(probes: &Probes) -> Value {
    let mut modules: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    let points = probes.points.iter().enumerate();
    let sites = points.flat_map(|(number, point)| point.names().map(move |name| (number, point, name)));
    for (site, (number, point, (name, file))) in sites.enumerate() {
        let module = file.unwrap_or_default().trim_end_matches(".py").trim_end_matches("/__init__").replace('/', ".");
        modules.entry(module).or_default().push(json!({
            "site": site,
            "point": number,
            "name": name,
            "file": file,
            "in_context": point.ids == Some(Relation::Context),
            "request": point.request,
            "task": point.task,
            "batch": point.batch,
            "value": point.value,
            "operators": point.operators,
        }));
    }
    json!({ "package": probes.package, "capacity": probes.buffer_bytes(), "modules": modules })
}

#[cfg(test)]
mod tests;
