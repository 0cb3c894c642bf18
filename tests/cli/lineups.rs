//! Engines that abreast launches from a lineup, and kinds that exist only as a file.

use serde_json::json;

use crate::harness::{BINARY, Scratch, column};
use crate::scripted::Scripted;

const RUN: &str = "run w.toml --out run --lineup lineup.toml";

#[test]
fn a_lineup_launches_each_engine_sized_on_a_fresh_port_and_keeps_its_log() {
    let scratch = Scratch::new().with_workload();
    let attached = scratch.mock("");
    let engines = "{ kind = 'mock' }, { kind = 'mock', name = '../odd one', args = ['--slots', 1] }";
    scratch.write("lineup.toml", format!("kv_tokens = 1024\nengine = [{engines}, {{ url = '{}' }}]", attached.url));
    scratch.ok(&format!("{RUN} --restart --set window.repeats=2"));
    let manifest = scratch.json("run/manifest.json");
    let engines = manifest["engines"].as_array().unwrap();
    assert_eq!(column(engines, "name"), json!(["mock", "../odd one", "mock-2"]));
    let capacities = engines.iter().map(|engine| [&engine["capacity"]["slots"], &engine["capacity"]["kv_tokens"]]);
    assert_eq!(json!(capacities.collect::<Vec<_>>()), json!([[2, 1024], [1, 1024], [1024, 1 << 24]]));
    assert_eq!(
        engines.iter().map(|engine| engine["launches"].as_array().unwrap().len()).collect::<Vec<_>>(),
        [2, 2, 0]
    );
    assert_eq!(scratch.read("run/logs/1-..-odd-one.log").matches("listening on http://127.0.0.1:").count(), 2);
    assert_eq!(column(&scratch.table("run/requests.parquet"), "outcome"), json!(vec!["ok"; 24]));
}

#[test]
fn a_new_kind_takes_a_file_and_no_rust() {
    let scratch = Scratch::new().with_workload();
    std::fs::create_dir(scratch.path("kinds")).unwrap();
    let kind = r#"
        [launch]
        command = ["PROGRAM"]
        args = [["mock"], ["--hide", "identity"], ["--port", "{port}"], ["--slots", "{slots}"], ["--no-such-flag"]]
        optional = ["--no-such-flag"]
        [tokenize]
        text = { path = "/tokenize", body = { prompt = "{text}" }, pointer = "/tokens" }
        [facts]
        slots = [{ flag = "--slots" }]
        inherited = [{ flag = "--no-such-flag" }, { flag = "CARGO_PKG_NAME", default = "unset" }]
        greeting = [{ log = '(\w+) on http' }]
        [metrics]
        path = "/metrics"
        names = { output_tokens = ["an_older_name", "mock:output_tokens_total"] }
        [[errors]]
        contains = "planted"
        kind = "overloaded"
        remedy = "water it less"
    "#;
    scratch.write("kinds/sapling.toml", kind.replace("PROGRAM", BINARY));
    scratch.write("lineup.toml", "[[engine]]\nkind = 'kinds/sapling.toml'\nargs = ['--fault', 'http-error:4']");
    scratch.ok(RUN);
    scratch.assert_warning("failures", &["water it less"]);
    let engine = &scratch.json("run/manifest.json")["engines"][0];
    assert_eq!(engine["facts"], json!({"greeting": "listening", "inherited": "abreast", "slots": "2"}));
    assert_eq!((&engine["name"], &engine["exact_lengths"]), (&json!("sapling"), &json!(true)));
    assert_eq!(scratch.json("run/summary.json")["results"][0]["gauges"]["output_tokens"]["increase"], 30.0);
}

#[test]
fn a_models_name_stays_one_value_in_an_engine_files_query() {
    let scratch = Scratch::new().with_workload();
    let router = Scripted::start(|asked, peer| match asked.path.as_str() {
        "/v1/models" => peer.whole(200, json!({"data": [{"id": "org/a b&c=d"}]})),
        "/props?model=org%2Fa%20b%26c%3Dd" => peer.whole(200, json!({"slots": 3})),
        _ => Ok(()),
    });
    scratch.write("router.toml", "facts.slots = [{ path = '/props?model={model}', pointer = '/slots' }]");
    scratch.write("lineup.toml", format!("[[engine]]\nkind = 'router.toml'\nurl = '{}'", router.url));
    scratch.ok(RUN);
    assert_eq!(scratch.json("run/manifest.json")["engines"][0]["capacity"]["slots"], 3);
}

#[test]
fn a_mistake_in_a_lineup_is_pointed_at_with_its_fix() {
    let scratch = Scratch::new().with_workload();
    for (second_line, said) in [
        ("kind = 'lama.cpp'", "did you mean `llama.cpp`?"),
        ("knid = 'mock'", "did you mean `kind`?"),
        ("model = 'gone.gguf'\nkind = 'llama.cpp'", "gone.gguf"),
        ("cpus = '3-1'\nkind = 'mock'", "CPUs"),
        ("args = ['-t', 1]\nurl = '127.0.0.1:1'", "`url`"),
        ("kind = 'openai'", "`kind`"),
        ("command = []\nkind = 'mock'", "empty"),
    ] {
        scratch.write("lineup.toml", format!("[[engine]]\n{second_line}"));
        scratch.run(RUN).exits(2).says("lineup.toml:2:").says(said);
    }
    scratch.write("lineup.toml", format!("a = {}", "[".repeat(100_000)));
    scratch.run(RUN).exits(2).says("lineup.toml:1:");
    scratch.run("run w.toml --lineup /dev/zero").exits(2).says("4 MiB");
    scratch.write("lineup.toml", "[[engine]]\nkind = 'mock'\ncommand = ['no-such-engine']");
    scratch.run(RUN).exits(3).says("`no-such-engine`");
    assert!(!scratch.path("run").exists());
}

#[test]
fn a_mistake_in_an_engine_file_is_pointed_at_with_its_fix() {
    let scratch = Scratch::new().with_workload();
    scratch.write("lineup.toml", "[[engine]]\nkind = 'mine.toml'");
    for (line, said) in [
        ("launch.args = [['--port', '{prot}']]", "`{prot}`"),
        ("launch.command = ['{home}/serve']", "`{home}`"),
        ("metrics.names.runing = ['x']", "did you mean `running`?"),
        ("facts.slots = [{ path = '/props', pointer = 'slots' }]", "\"/slots\""),
        ("facts.slots = [{ path = '/props' }]", "exactly one"),
        ("facts.slots = [{ log = '(' }]", "regular expression"),
    ] {
        scratch.write("mine.toml", format!("\n{line}"));
        scratch.run(RUN).exits(2).says("mine.toml:2:").says(said);
    }
}
