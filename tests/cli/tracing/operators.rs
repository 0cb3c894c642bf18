//! Operators of the real engines' sampled steps. The expected arithmetic follows from the models' sizes.

use std::collections::BTreeSet;

use serde_json::Value;

use super::rig::{self, LOAD, rows};
use crate::harness::{Scratch, int};
use crate::installed;

/// Each operator with the layer and the batch that it is under.
const NESTING: &str = "
    select count(*) operators, count(batch.id) nested, count(distinct layer.name) layers from slice operator
    left join slice layer on layer.id = operator.parent_id and layer.category = 'layer'
    left join slice batch on batch.id = layer.parent_id and batch.name like '%sampled'
    where operator.category = 'operator'";

/// One engine's sampled steps in a run.
pub struct Sampled {
    /// Each batch's span, with its operators.
    steps: Vec<(Value, Vec<Value>)>,
}

impl Sampled {
    /// Checks that each sampled batch has operators, in order and while it was sampled.
    pub fn read(scratch: &Scratch, run: &str, engine: &str) -> Sampled {
        let operators = scratch.table(&format!("{run}/operators.parquet"));
        let mut steps = Vec::new();
        for span in scratch.table(&format!("{run}/spans.parquet")) {
            assert_eq!(span["step"].is_null(), span["mark"] != "batch", "{span}");
            if span["engine"] != engine || span["sampling_start_ns"].is_null() {
                continue;
            }
            let is_own = |row: &&Value| ["engine", "level", "repeat", "step"].iter().all(|key| row[key] == span[key]);
            let own: Vec<Value> = operators.iter().filter(is_own).cloned().collect();
            let mut times = vec![int(&span["sampling_start_ns"])];
            times.extend(own.iter().flat_map(|row| [int(&row["start_ns"]), int(&row["end_ns"])]));
            times.push(int(&span["sampling_end_ns"]));
            assert!(!own.is_empty() && times.is_sorted(), "{span}");
            steps.push((span, own));
        }
        let joined: usize = steps.iter().map(|(_, own)| own.len()).sum();
        assert_eq!(joined, operators.iter().filter(|row| row["engine"] == engine).count());
        Sampled { steps }
    }

    /// The operators of a step in which one request decoded.
    fn single_decode(&self) -> &[Value] {
        let is_single = |span: &Value| span["tokens"] == serde_json::json!([1]) && span["prefill_tokens"][0] == 0;
        &self.steps.iter().find(|(span, _)| is_single(span)).unwrap().1
    }

    fn of_class<'a>(&'a self, class: &'a str) -> impl Iterator<Item = &'a Value> {
        self.single_decode().iter().filter(move |row| row["class"] == class)
    }

    pub fn layers_with(&self, class: &str) -> Vec<i64> {
        Vec::from_iter(BTreeSet::from_iter(self.of_class(class).filter_map(|row| row["layer"].as_i64())))
    }

    pub fn sum(&self, class: &str, column: &str) -> u64 {
        self.of_class(class).filter_map(|row| row[column].as_u64()).sum()
    }

    /// A token takes two operations for each weight that it meets, and has attention, a norm and more in every layer.
    pub fn assert_model(&self, layers: i64, weights: u64) {
        for class in ["matmul", "attention", "norm", "elementwise"] {
            assert_eq!(self.layers_with(class), Vec::from_iter(0..layers), "{class}");
        }
        assert!(self.of_class("embedding").next().is_some() && self.of_class("kv_cache").next().is_some());
        assert!(self.sum("attention", "flops") > 0);
        assert_eq!(self.sum("matmul", "flops"), 2 * weights);
    }
}

/// Of a run of [`LOAD`] with the tiny model.
pub fn assert_sampled(scratch: &Scratch, run: &str, engine: &str) {
    let config = std::path::Path::new(installed::model(&installed::entry("vllm"))).join("config.json");
    let config: Value = serde_json::from_slice(&std::fs::read(config).unwrap()).unwrap();
    let size = |key: &str| config[key].as_u64().unwrap();
    let hidden = size("hidden_size");
    let kv_size = hidden / size("num_attention_heads") * size("num_key_value_heads");
    let layer = hidden * (2 * hidden + 2 * kv_size + 3 * size("intermediate_size"));
    let weights = size("num_hidden_layers") * layer + size("vocab_size") * hidden;
    let sampled = Sampled::read(scratch, run, engine);
    sampled.assert_model(int(&config["num_hidden_layers"]), weights);
    assert!((4 * weights..5 * weights).contains(&sampled.sum("matmul", "bytes")));

    let summary = scratch.json(&format!("{run}/summary.json"));
    for level in rows(&summary["operator_sampling"]).filter(|level| level["engine"] == engine) {
        let decode = &level["steps"]["decode"];
        assert!((1..int(&decode["all"]) / 2).contains(&int(&decode["sampled"])), "{level}");
        assert!(int(&level["steps"]["prefill"]["sampled"]) > 0, "{level}");
    }
    for level in rows(&summary["probed"]).filter(|level| level["engine"] == engine) {
        let decode = rows(&level["stages"]["stages"]).find(|time| time["stage"] == "decode").unwrap();
        let classes = level["stages"]["forward_ns"]["decode"].as_object().unwrap();
        assert_eq!(classes.values().map(int).sum::<i64>(), int(&decode["time_ns"]));
    }
}

#[test]
#[ignore = "needs llama.cpp and Perfetto; run scripts/test"]
fn llama_cpps_operators_are_timed_and_its_answers_stay_the_same() {
    let scratch = Scratch::new();
    installed::write_lineup(&scratch, vec![installed::entry("llama.cpp")]);
    scratch.write("load.toml", LOAD);
    scratch.ok("run load.toml --lineup lineup.toml --salt 1 --out stock");
    scratch.ok("run load.toml --lineup lineup.toml --salt 1 --out run --operators").says("matrix products");
    assert_eq!(rig::answers(&scratch, "run"), rig::answers(&scratch, "stock"));
    assert_sampled(&scratch, "run", "llama.cpp");
    assert!(!scratch.path("stock/operators.parquet").exists());

    scratch.ok("report run --out copy");
    scratch.ok("explain copy e0.l1.r0.7").says("matrix products").says("attention");
    let nesting = scratch.perfetto("copy/timeline.json", &[NESTING])[0].remove(0);
    let operators = scratch.table("run/operators.parquet");
    let layers = BTreeSet::from_iter(operators.iter().map(|row| row["layer"].as_i64())).len();
    assert_eq!(nesting, serde_json::json!({"operators": operators.len(), "nested": operators.len(), "layers": layers}));
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn without_a_budget_only_the_first_step_of_each_phase_is_sampled() {
    let scratch = Scratch::new();
    installed::write_lineup(&scratch, vec![installed::entry("llama.cpp")]);
    let load = "--input-len 32 --output-len 32 --concurrency 1 --num-prompts 4";
    scratch.ok(&format!("run {load} --lineup lineup.toml --out run --operators --operator-budget 0.000001"));
    let sampled = Sampled::read(&scratch, "run", "llama.cpp");
    assert_eq!(Vec::from_iter(sampled.steps.iter().map(|(span, _)| int(&span["step"]))), [0, 2]);
}

#[test]
fn a_budget_is_a_percentage_and_needs_operators() {
    let scratch = Scratch::new();
    for budget in ["0", "101", "nan", "much"] {
        scratch.run(&format!("run chat --operators --operator-budget {budget}")).exits(2).says("percentage");
    }
    scratch.run("run chat --operator-budget 5").exits(2).says("--operators");
}
