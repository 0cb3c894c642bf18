//! Probes on other versions than the pinned ones, which `scripts/test-slow` installs.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::operators::assert_sampled;
use super::rig::{self, LOAD, rows};
use crate::harness::{Scratch, project_path};
use crate::installed;

/// Returns the path of a traced request.
fn follow_through_llama(scratch: &Scratch, server: &Path) -> Value {
    rig::llama_lineup(scratch, server, toml::Table::new());
    scratch.write("load.toml", LOAD);
    scratch.ok("run load.toml --lineup lineup.toml --salt 1 --out stock");
    scratch.ok("run load.toml --lineup lineup.toml --salt 1 --out load --operators");
    assert_eq!(rig::answers(scratch, "load"), rig::answers(scratch, "stock"));
    rig::assert_followed(scratch, "load");
    assert_sampled(scratch, "load", "llama.cpp");
    scratch.ok("trace --lineup lineup.toml --out trace");
    let path = scratch.json("trace/summary.json")["paths"][0].take();
    let mut through: Vec<_> = rows(&path["hand_offs"]["first_token"]).map(|hand_off| &hand_off["through"]).collect();
    through.dedup();
    assert_eq!(through, ["thread pool queue", "task queue", "result queue"]);
    path
}

#[test]
#[ignore = "needs another version of the engine; run scripts/test-slow"]
fn an_older_llama_cpp_is_followed() {
    let server = PathBuf::from(installed::variable("ABREAST_TEST_OLD_LLAMA"));
    let path = follow_through_llama(&Scratch::new(), &server);
    let decode = rows(&path["calls"]).find(|call| call["name"] == "llama_decode").unwrap();
    assert_eq!(decode["link"], "https://github.com/ggml-org/llama.cpp/blob/b8646/src/llama-context.cpp");
}

#[test]
#[ignore = "needs another version of the engine; run scripts/test-slow"]
fn the_newest_llama_cpp_is_followed_to_its_lines() {
    let source = PathBuf::from(installed::variable("ABREAST_TEST_NEW_LLAMA_SOURCE"));
    let path = follow_through_llama(&Scratch::new(), &source.join("build/bin/llama-server"));
    assert!(rows(&path["calls"]).any(|call| call["name"] == "llama_process"), "{path}");
    assert!(rig::count_true_lines(&path, &source) >= 20);
}

#[test]
#[ignore = "needs another version of the engine; run scripts/test-slow"]
fn the_newest_vllm_defines_every_probed_function() {
    let source = PathBuf::from(installed::variable("ABREAST_TEST_NEW_VLLM_SOURCE"));
    let code = format!(
        "
import pathlib, tomllib
def names(code):
    yield code.co_qualname
    for inner in code.co_consts:
        yield from names(inner) if hasattr(inner, 'co_consts') else ()
def is_defined(name, file, **_):
    path = pathlib.Path({source:?}, file)
    return path.exists() and name in names(compile(path.read_bytes(), file, 'exec'))
for point in tomllib.load(open({:?}, 'rb'))['probes']['point']:
    if point['file'].startswith('vllm/'):
        print(any(is_defined(**point | other) for other in [{{}}, *point.get('also', [])]), point['name'])",
        project_path("engines/vllm.toml")
    );
    let verdicts = Scratch::new().python(&code);
    assert!(verdicts.lines().count() > 30 && verdicts.lines().all(|line| line.starts_with("True")), "{verdicts}");
}
