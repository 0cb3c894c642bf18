//! Real Ollama, of which abreast knows nothing but its engine file.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Output, Scratch, Server, column, eventually, int, signal};
use crate::installed;

/// Ollama with its home, and so its models, in the scratch folder.
fn ollama(scratch: &Scratch, address: &str) -> Command {
    let mut command = Command::new(installed::variable("ABREAST_TEST_OLLAMA"));
    command.current_dir(scratch.path("")).env("HOME", scratch.path("")).env_remove("OLLAMA_MODELS");
    command.env("OLLAMA_HOST", address).env("OLLAMA_NO_CLOUD", "1");
    command
}

#[test]
#[ignore = "needs Ollama; run scripts/test"]
fn ollama_is_detected_and_launched_and_never_measured_with_another_model_than_was_named() {
    let scratch = Scratch::new().with_workload();
    let llama = installed::entry("llama.cpp");
    scratch.write("Modelfile", format!("FROM {}\nPARAMETER num_thread 1", installed::model(&llama)));
    let url = format!("127.0.0.1:{}", installed::free_port());
    let child = ollama(&scratch, &url).arg("serve").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut server = Server { child, url };
    eventually("Ollama's start", || TcpStream::connect(&server.url).is_ok());
    Output::of(ollama(&scratch, &server.url).args(["create", "tiny"])).exits(0);
    let card = scratch.ok(&format!("watch {} --count 1", server.url));
    card.says("tiny:latest").says("ollama").says("no metrics");
    signal(server.child.id(), Signal::TERM);
    server.child.wait().unwrap();

    let launch = |model: &str, folder: &str| {
        let (program, home) = (installed::variable("ABREAST_TEST_OLLAMA"), scratch.path(""));
        let env = format!("{{ HOME = '{0}', OLLAMA_MODELS = '{0}/.ollama/models' }}", home.display());
        scratch.write(
            "lineup.toml",
            format!("[[engine]]\nkind = 'ollama'\nmodel = '{model}'\ncommand = ['{program}']\nenv = {env}"),
        );
        scratch.run(&format!("run w.toml --lineup lineup.toml --out {folder}"))
    };
    launch("huge", "refused").exits(2).says("`huge`");
    launch("tiny", "run").exits(0);
    scratch.assert_warning("approximate_lengths", &[]);
    let (rows, engine) = (scratch.requests("ollama"), &scratch.json("run/manifest.json")["engines"][0]);
    assert_eq!(
        [column(&rows, "outcome"), column(&rows, "output_tokens_source")],
        [json!(vec!["ok"; 4]), json!(vec!["server"; 4])]
    );
    assert!(rows.iter().all(|row| (1..=10).contains(&int(&row["output_tokens"])) && int(&row["input_tokens"]) > 0));
    assert_eq!([&engine["facts"]["version"], &engine["capacity"]["slots"]], [&json!("0.24.0"), &json!(2)]);
}
