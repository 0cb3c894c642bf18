//! Keys reach the engine, and neither a run folder nor the screen. Every key here contains `S3CRET`.

use std::path::Path;

use serde_json::json;

use crate::harness::{BINARY, Output, Scratch, column};
use crate::scripted::Scripted;

const MARK: &str = "S3CRET";

#[track_caller]
fn assert_no_key(scratch: &Scratch, output: &Output) {
    fn texts(scratch: &Scratch, path: &Path) -> Vec<String> {
        match path.to_str().unwrap() {
            _ if path.is_dir() => {
                path.read_dir().unwrap().flat_map(|file| texts(scratch, &file.unwrap().path())).collect()
            }
            name if name.ends_with(".parquet") => vec![json!(scratch.table(name)).to_string()],
            _ => std::fs::read(path).iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect(),
        }
    }
    for text in texts(scratch, &scratch.path("run")).iter().chain([&output.stdout, &output.stderr]) {
        assert_eq!(text.lines().find(|line| line.contains(MARK)), None);
    }
}

/// Echoes the request in its errors, in a metric's label, and at the place where a long message is truncated.
fn echoing_server() -> Scripted {
    Scripted::start(|asked, peer| {
        let all = format!("{} {:?} {}", asked.path, asked.headers.values(), asked.body["user_key"]).replace('"', "");
        let key = asked.headers["authorization"].split(' ').next_back().unwrap_or_default();
        match asked.index() {
            Some(0) => peer.whole(500, json!({"error": all})),
            Some(1) => peer.whole(200, format!("data: {}\n\n", json!({"error": {"message": all}}))),
            Some(2) => peer.whole(500, format!("{} {key}", "x".repeat(290))),
            _ if asked.path.starts_with("/metrics") => peer.whole(200, format!("seen{{by=\"{all}\"}} 1\n")),
            _ => Ok(()),
        }
    })
}

#[test]
fn keys_in_urls_headers_and_the_environment_are_sent_and_never_kept() {
    let scratch = Scratch::new().with_workload();
    let (a, b) = (echoing_server(), echoing_server());
    let headers = "request.headers.X-Api-Key = 'S3CRET-in-file'\nrequest.body.user_key = 'S3CRET-in-body'";
    scratch.write("w.toml", scratch.read("w.toml") + headers);
    let url = a.url.replace("http://", "me:S3CRET%2Fword@") + "/v1?sig=S3CRET%2Bquery";
    let line = format!("run w.toml --out run --self-trace --engine {url} --set request.headers.X-Pass=S3CRET-set");
    assert_no_key(&scratch, &scratch.ok(&line));
    let sent = &a.load()[0];
    assert_eq!(sent.headers["authorization"], "Basic bWU6UzNDUkVUL3dvcmQ=");
    assert_eq!([&sent.headers["x-api-key"], &sent.headers["x-pass"]], ["S3CRET-in-file", "S3CRET-set"]);
    assert!(!json!(scratch.table("run/requests.parquet")).to_string().contains("bWU6UzNDUkVUL3dvcmQ"));

    std::fs::remove_dir_all(scratch.path("run")).unwrap();
    let mut command = scratch.command(&format!("run w.toml --out run --engine {}", b.url));
    assert_no_key(&scratch, &Output::of(command.env("ABREAST_API_KEY", "S3CRET-in-env-and-long")).exits(0));
    assert_eq!(b.load()[0].headers["authorization"], "Bearer S3CRET-in-env-and-long");
}

#[test]
fn keys_that_a_launched_engine_logs_are_hidden_in_its_log_and_in_errors() {
    let scratch = Scratch::new().with_workload();
    for (then, code) in [(format!("exec {BINARY} \"$@\""), 0), ("exit 1".to_owned(), 3)] {
        scratch.write("engine.sh", format!("echo got $* and $HF_TOKEN and $CLOUD_SECRET\n{then}"));
        let entry = "kind = 'mock'\ncommand = ['sh', 'engine.sh']\nargs = ['--api-key', 'S3CRET-flag']";
        scratch.write("lineup.toml", format!("[[engine]]\n{entry}\nenv = {{ HF_TOKEN = 'S3CRET-given' }}"));
        let _ = std::fs::remove_dir_all(scratch.path("run"));
        let mut command = scratch.command("run w.toml --out run --lineup lineup.toml");
        assert_no_key(&scratch, &Output::of(command.env("CLOUD_SECRET", "S3CRET-inherited")).exits(code));
        assert!(scratch.read("run/logs/0-mock.log").contains("[redacted] and [redacted] and [redacted]"));
    }
}

#[test]
fn only_variables_that_are_settings_are_stored_with_their_values() {
    let scratch = Scratch::new().with_workload();
    scratch.write("engine.sh", format!("echo got $DB_PASS $SALT $WRAPPED\nexec {BINARY} \"$@\""));
    let command = "command = ['env', 'WRAPPED=S3CRET-word', 'sh', 'engine.sh']";
    let env = "env = { DB_PASS = 'S3CRET-pass', SALT = 'S3CRET-salt', OMP_NUM_THREADS = 3 }";
    scratch.write("lineup.toml", format!("[[engine]]\nkind = 'mock'\n{command}\n{env}"));
    assert_no_key(&scratch, &scratch.ok("run w.toml --out run --lineup lineup.toml"));
    let stored = json!({"DB_PASS": "[redacted]", "OMP_NUM_THREADS": "3", "SALT": "[redacted]"});
    assert_eq!(scratch.json("run/manifest.json")["engines"][0]["launches"][0]["env"], stored);
    assert!(scratch.read("run/report.html").contains("OMP_NUM_THREADS=3"));
}

#[test]
fn variables_that_an_older_run_stored_reach_no_new_report() {
    let scratch = Scratch::new().with_workload().with_mocks(&[("a", "")]);
    scratch.ok("run w.toml --out old --lineup mocks.toml");
    let mut manifest = scratch.json("old/manifest.json");
    let engine = manifest["engines"][0].as_object_mut().unwrap();
    engine.remove("env_settings");
    engine["kind"] = json!("vllm");
    engine["died"] = json!("it exited with code 1. Its log ends: cannot log in with S3CRET-pass");
    engine["launches"][0]["env"] = json!({"DB_PASS": "S3CRET-pass", "VLLM_CPU_KVCACHE_SPACE": "4"});
    scratch.write("old/manifest.json", manifest.to_string());
    assert_no_key(&scratch, &scratch.ok("report old --out run"));
    assert!(scratch.read("run/report.html").contains("VLLM_CPU_KVCACHE_SPACE=4"));
    scratch.ok("report old");
    assert!(["report.html", "summary.json"].iter().all(|name| !scratch.read(&format!("old/{name}")).contains(MARK)));
}

#[test]
fn errors_do_not_quote_keys() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--api-key another");
    scratch.write("broken.toml", "[[engine]]\nenv = { MY_KEY = 'S3CRET-here' ,, }");
    scratch.write("wrong.toml", "[[engine]]\nkind = 'mock'\nargs = ['--api-key', 'S3CRET-here', true]");
    scratch.write("url.toml", "[[engine]]\nurl = 'me:S3CRET-here@127.0.0.1:99999'");
    scratch.write("pasted.toml", format!("[[engine]]\nurl = '{}'\napi_key = 'S3CRET-here'", mock.url));
    scratch.write("long.toml", format!("[[engine]]\nenv = {{ MY_KEY = '{}' ,, }}", "S3CRET".repeat(40)));
    for flags in [
        "--lineup long.toml".to_owned(),
        format!("--engine {} --api-key S3CRET-flag", mock.url),
        format!("--engine {} --api-key-env S3CRET-pasted", mock.url),
        format!("--engine {} --set request.headers.Authorization='Bearer S3CRET-echoed'", mock.url),
        "--engine me:S3CRET@127.0.0.1:99999/?key=S3CRET".to_owned(),
        "--lineup broken.toml".to_owned(),
        "--lineup wrong.toml".to_owned(),
        "--lineup url.toml".to_owned(),
        "--lineup pasted.toml".to_owned(),
    ] {
        let output = scratch.run(&format!("run w.toml --out run {flags}")).says("error");
        assert_no_key(&scratch, &output);
    }
}

#[test]
fn a_key_that_is_also_an_engines_name_costs_no_result() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("");
    let mut command = scratch.command(&format!("run w.toml --out run --engine ollama={}", mock.url));
    Output::of(command.env("ABREAST_API_KEY", "ollama")).exits(0);
    let names = column(scratch.json("run/manifest.json")["engines"].as_array().unwrap(), "name");
    assert_eq!((names, scratch.requests("ollama").len()), (json!(["ollama"]), 4));
}
