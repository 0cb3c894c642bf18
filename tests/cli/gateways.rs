//! The real engines behind a real nginx and a real LiteLLM proxy, which `scripts/test-slow` installs.

use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::harness::{Output, Scratch, column, eventually, int};
use crate::installed;

/// A server in a process group of its own. Dropping it ends all its processes.
struct Service {
    child: Child,
    port: u16,
}

impl Service {
    fn start(command: &mut Command, port: u16) -> Service {
        let child = command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Service { child, port }
    }

    /// The installed engine of this kind, serving its model as `tiny`.
    fn engine(kind: &str) -> Service {
        let (entry, port) = (installed::without_worker_process(installed::entry(kind)), installed::free_port());
        let mut command = Command::new(installed::program(&entry));
        let (before_model, flags) = match kind {
            "vllm" => {
                ("serve", "--served-model-name tiny --max-model-len 512 --block-size 32 --enable-prompt-tokens-details")
            }
            _ => ("--model", "--alias tiny --jinja --metrics --parallel 2 --ctx-size 1024"),
        };
        command
            .args([before_model, installed::model(&entry)])
            .args(flags.split(' '))
            .args(installed::arguments(&entry));
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]).env("VLLM_NO_USAGE_STATS", "1");
        command.envs(entry["env"].as_table().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap())));
        Service::start(&mut command, port)
    }

    fn healthy(mut self) -> Service {
        installed::wait_until_healthy(&mut self.child, self.port);
        self
    }

    fn listening(mut self) -> Service {
        eventually("the gateway's start", || {
            assert_eq!(self.child.try_wait().unwrap(), None, "the gateway ended while it started");
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
        self
    }

    fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}

/// `settings` go in its `http` block, and `locations` in its one server.
fn nginx(scratch: &Scratch, settings: &str, locations: &str) -> Service {
    let port = installed::free_port();
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|name| format!("{name}_temp_path {name};"));
    let folders = folders.concat();
    scratch.write(
        "nginx.conf",
        format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
            http {{ access_log off; {folders} {settings} server {{ listen 127.0.0.1:{port}; {locations} }} }}"
        ),
    );
    let mut command = Command::new(installed::variable("ABREAST_TEST_NGINX"));
    command.arg("-p").arg(scratch.path("")).args(["-c", "nginx.conf", "-e", "stderr"]);
    Service::start(&mut command, port).listening()
}

/// Every request was answered in full, as the server itself counted.
#[track_caller]
fn assert_whole_answers(rows: &[Value], requests: usize) {
    assert_eq!(column(rows, "outcome"), json!(vec!["ok"; requests]), "{}", column(rows, "error"));
    assert_eq!(column(rows, "output_tokens"), column(rows, "planned_output_tokens"));
    assert_eq!(column(rows, "output_tokens_source"), json!(vec!["server"; requests]));
}

const SHARED_PREFIX: &str = "--set lengths.input=160 --set prefix.tokens=130 --set arrival.users=1";

#[test]
#[ignore = "needs nginx; run scripts/test-slow"]
fn nginx_is_told_from_the_engine_as_a_prefix_a_balancer_a_limit_and_a_buffer() {
    let scratch = Scratch::new().with_workload();
    let [one, other] = [Service::engine("llama.cpp"), Service::engine("llama.cpp")].map(Service::healthy);
    let (engine, first, second) = (one.url(""), one.port, other.port);
    let settings = format!(
        "proxy_http_version 1.1; proxy_buffering off; limit_conn_zone $server_port zone=all:1m; limit_conn_status 429;
        upstream replicas {{ server 127.0.0.1:{first}; server 127.0.0.1:{second}; }}"
    );
    let locations = format!(
        "location /llm/ {{ proxy_pass {engine}/; }}
        location = /api/chat/completions {{ proxy_pass {engine}/v1/chat/completions; }}
        location /balanced/ {{ proxy_pass http://replicas/; }}
        location /limited/v1/ {{ limit_conn all 1; proxy_pass {engine}/v1/; }}
        location /buffered/ {{ proxy_buffering on; proxy_ignore_headers X-Accel-Buffering; proxy_pass {engine}/; }}"
    );
    let gateway = nginx(&scratch, &settings, &locations);

    // Under a prefix, all of the engine is seen.
    scratch.replay(&gateway.url("/llm"), SHARED_PREFIX).exits(0);
    let rows = scratch.requests("llama.cpp");
    assert_whole_answers(&rows, 4);
    assert_eq!(column(&rows, "input_tokens"), json!(vec![160; 4]));
    assert!(rows[1..].iter().all(|row| int(&row["cached_tokens"]) >= 130));
    assert_eq!(scratch.found("results")[0]["gauges"]["finished_output_tokens"]["increase"], 40.0);
    assert_eq!(scratch.warning("replicas"), None);

    scratch.replay(&gateway.url("/api/chat/completions"), "--model tiny").exits(0);
    assert_whole_answers(&scratch.requests("openai"), 4);

    scratch.replay(&gateway.url("/balanced"), "").exits(0);
    assert_whole_answers(&scratch.requests("llama.cpp"), 4);
    scratch.assert_warning("replicas", &[]);
    assert_eq!(scratch.found("results")[0]["gauges"]["finished_output_tokens"], Value::Null);

    let crowd = "--set arrival.users=8 --set window.requests=8 --set lengths.output=400";
    scratch.replay(&gateway.url("/limited"), crowd).exits(0);
    let counts = &scratch.found("results")[0]["requests"];
    assert!(int(&counts["rate_limited"]) > 0 && counts["rate_limited"] == counts["failed"], "{counts}");
    assert_eq!((scratch.warning("rate_limited").is_some(), scratch.warning("failures")), (true, None));

    scratch.replay(&gateway.url("/buffered"), "--set lengths.output=100").exits(0);
    assert_whole_answers(&scratch.requests("llama.cpp"), 4);
    scratch.assert_warning("merged_events", &["proxy"]);
}

const KEY: &str = "sk-abreast-test-7c1f0b52e9d84a36";

/// Serves each engine under its kind's name, and the first also as `limited`, with a limit on requests a minute.
fn litellm(scratch: &Scratch, llama: &Service, vllm: &Service) -> Service {
    let model = |name: &str, provider: &str, engine: &Service| {
        let upstream = json!({"model": format!("{provider}/tiny"), "api_base": engine.url("/v1"), "api_key": "none"});
        json!({"model_name": name, "litellm_params": upstream})
    };
    let mut limited = model("limited", "openai", llama);
    limited["litellm_params"]["rpm"] = 20.into();
    let config = json!({
        "model_list": [model("llama.cpp", "openai", llama), model("vllm", "hosted_vllm", vllm), limited],
        "router_settings": {"num_retries": 0, "optional_pre_call_checks": ["enforce_model_rate_limits"]},
        "general_settings": {"master_key": KEY},
    });
    scratch.write("litellm.yaml", config.to_string());
    let port = installed::free_port();
    let mut command = Command::new(installed::variable("ABREAST_TEST_LITELLM"));
    command.args(["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", &port.to_string()]);
    // Or it would fetch these from the internet.
    command.env("LITELLM_LOCAL_MODEL_COST_MAP", "True").env("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True");
    Service::start(command.current_dir(scratch.path("")), port)
}

#[test]
#[ignore = "needs LiteLLM, nginx and vLLM; run scripts/test-slow"]
fn both_engines_are_measured_through_litellm_and_vllm_through_nginx() {
    let scratch = Scratch::new().with_workload();
    let (llama, vllm) = (Service::engine("llama.cpp"), Service::engine("vllm"));
    let proxy = litellm(&scratch, &llama, &vllm);
    let (_llama, vllm, proxy) = (llama.healthy(), vllm.healthy(), proxy.listening());
    let through_proxy = |flags: &str| {
        let _ = std::fs::remove_dir_all(scratch.path("run"));
        let line = format!("run w.toml --out run --engine proxy={} {flags}", proxy.url(""));
        Output::of(scratch.command(&line).env("ABREAST_API_KEY", KEY))
    };
    scratch.replay(&proxy.url(""), "").exits(3).says("ABREAST_API_KEY");
    through_proxy("").exits(2).says("--model").says("llama.cpp");

    for model in ["llama.cpp", "vllm"] {
        for endpoint in ["chat", "completions"] {
            through_proxy(&format!("--model {model} --set endpoint={endpoint} {SHARED_PREFIX}")).exits(0);
            let rows = scratch.requests("proxy");
            assert_whole_answers(&rows, 4);
            // Without a tokenizer the prefix is only about 130 tokens long, and vLLM reuses whole blocks.
            let cached = column(&rows, "cached_tokens");
            assert!(
                rows[1..].iter().all(|row| row["cached_tokens"].as_u64() >= Some(96)),
                "{model} {endpoint} {cached}"
            );
            scratch.assert_warning("approximate_lengths", &[]);
            assert!(!scratch.read("run/manifest.json").contains(KEY));
        }
    }

    through_proxy("--model limited --set endpoint=chat --set window.requests=60").exits(0);
    let counts = &scratch.found("results")[0]["requests"];
    assert!(int(&counts["rate_limited"]) > 0 && counts["rate_limited"] == counts["failed"], "{counts}");
    assert_eq!((scratch.warning("rate_limited").is_some(), scratch.warning("failures")), (true, None));

    let location = format!("location /llm/ {{ proxy_pass {}; }}", vllm.url("/"));
    let gateway = nginx(&scratch, "proxy_http_version 1.1; proxy_buffering off;", &location);
    scratch.replay(&gateway.url("/llm/v1"), SHARED_PREFIX).exits(0);
    let rows = scratch.requests("vllm");
    assert_whole_answers(&rows, 4);
    assert_eq!(column(&rows[1..], "cached_tokens"), json!(vec![128; 3]));
    assert_eq!(scratch.found("results")[0]["gauges"]["output_tokens"]["increase"], 40.0);
}
