//! `analysis/` holds: its SQL gives in DuckDB what abreast reports, and its pages define every column and key.

use serde_json::{Value, json};

use crate::harness::{Scratch, column, project_path};

fn a_run() -> Scratch {
    let scratch =
        Scratch::new().with_workload().with_mocks(&[("a", "--tpot 2ms --fault engine-error:5"), ("b", "--tpot 60ms")]);
    scratch.ok("run w.toml --lineup mocks.toml --out run --set window={requests=5,repeats=2} --set prefix.ratio=0.5");
    scratch
}

#[test]
#[ignore = "needs DuckDB; run scripts/test"]
fn each_recipe_agrees_with_the_summary() {
    let scratch = a_run();
    let code = format!(
        "import duckdb, json, os, pathlib\nos.chdir('run')\n\
         rows = lambda found: [dict(zip(found.columns, row)) for row in found.fetchall()]\n\
         print(json.dumps({{path.stem: rows(duckdb.sql(path.read_text())) for path in pathlib.Path({:?}).iterdir()}}))",
        project_path("analysis/recipes")
    );
    let found: Value = serde_json::from_str(&scratch.python(&code)).unwrap();
    let recipe = |name: &str| found[name].as_array().unwrap();
    assert_eq!(found.as_object().unwrap().len(), 6, "each recipe needs its check here");
    let is_close = |a: &Value, b: &Value| (a.as_f64().unwrap() / b.as_f64().unwrap() - 1.0).abs() < 1e-5;
    let results = scratch.found("results");
    for (place, (result, reuse)) in results.iter().zip(scratch.found("reuse")).enumerate() {
        let (latency, sums) = (&recipe("latency")[place], &recipe("reuse")[place]);
        for (ours, theirs) in [
            (&result["ttft_ms"]["p50"]["value"], &latency["ttft_p50_ms"]),
            (&result["tpot_ms"]["p99"]["value"], &latency["tpot_p99_ms"]),
            (&result["output_tokens_per_s"]["value"], &recipe("throughput")[place]["output_tokens_per_s"]),
            (&reuse["cached_tokens"], &sums["actual"]),
            (&reuse["missed_tokens"]["rounding"], &sums["rounding"]),
        ] {
            assert!(is_close(ours, theirs), "{ours} and {theirs}");
        }
    }
    assert_eq!(
        json!([results.len(), column(recipe("failures"), "requests"), column(recipe("head_to_head"), "sooner")]),
        json!([2, [2], [8]])
    );
    let longest =
        results.iter().map(|result| &result["event_gap_ms"]["max"]).filter_map(Value::as_f64).fold(0.0, f64::max);
    assert!(recipe("stalls")[0]["gap_ms"].as_f64().unwrap() >= longest * 0.9999);
}

#[test]
fn every_column_and_key_is_defined() {
    let scratch = a_run();
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    let tables = ["requests", "tokens", "passes", "metrics", "reuse"]
        .map(|name| keys(&scratch.table(&format!("run/{name}.parquet"))[0]));
    let summary = scratch.json("run/summary.json");
    for (page, names) in [
        ("columns.md", [tables.concat(), keys(&scratch.json("run/manifest.json"))].concat()),
        ("metrics.md", [keys(&summary), keys(&summary["results"][0])].concat()),
    ] {
        let text = std::fs::read_to_string(project_path("analysis").join(page)).unwrap();
        assert_eq!(
            names.iter().filter(|name| !text.contains(&format!("`{name}`"))).collect::<Vec<_>>(),
            [""; 0],
            "{page}"
        );
    }
}
