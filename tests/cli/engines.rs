//! Attaching to an engine, and what the preflight finds out or refuses before any load.

use std::net::TcpListener;

use rustls::pki_types::PrivateKeyDer;
use serde_json::{Value, json};

use crate::harness::{Output, Scratch, column, project_path};
use crate::scripted::Scripted;

fn captured(file: &str) -> String {
    std::fs::read_to_string(project_path("tests/fixtures/captures").join(file)).unwrap()
}

/// Answers `/v1/models` with these, and all else as usual.
fn serving(models: Value) -> Scripted {
    Scripted::start(move |asked, peer| match asked.path.as_str() {
        "/v1/models" => peer.whole(200, json!({"data": models})),
        _ => Ok(()),
    })
}

#[test]
fn a_url_is_taken_as_people_paste_it() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("");
    let port = mock.url.rsplit(':').next().unwrap();
    let spellings = ["127.0.0.1:P", "localhost:P/v1", "http://127.0.0.1:P/v1/", "mine=127.0.0.1:P/v1/chat/completions"];
    scratch.replay(&spellings.join(" --engine ").replace('P', port), "").exits(0);
    let manifest = scratch.json("run/manifest.json");
    let engines = manifest["engines"].as_array().unwrap();
    assert_eq!(column(engines, "name"), json!(["mock", "mock-2", "mock-3", "mine"]));
    assert_eq!(column(&scratch.table("run/requests.parquet"), "outcome"), json!(vec!["ok"; 16]));
    scratch.replay(port, "").exits(2).says("host");
    scratch.replay(&format!("ftp://127.0.0.1:{port}"), "").exits(2).says("https");
    scratch.replay(&format!("a={0} --engine a={0}", mock.url), "").exits(2).says("`a`");
}

#[test]
fn a_path_and_a_query_go_with_every_request_and_no_proxy_is_used() {
    let scratch = Scratch::new().with_workload();
    let (server, proxy) = (Scripted::plain(), Scripted::plain());
    let mut command = scratch.command(&format!("run w.toml --engine {}/team/llm/v1?api-version=7", server.url));
    Output::of(command.envs(["http_proxy", "ALL_PROXY"].map(|name| (name, &proxy.url))).env("no_proxy", "")).exits(0);
    let is_ours = |path: &str| path.starts_with("/team/llm/") && path.ends_with("?api-version=7");
    assert!(server.asked().iter().all(|asked| is_ours(&asked.path)), "{:?}", server.asked());
    assert_eq!((server.load().len(), proxy.asked().len()), (4, 0));
    assert_eq!(std::fs::read_dir(scratch.path("traces")).unwrap().count(), 1);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux takes trusted certificates from SSL_CERT_FILE")]
fn https_works_with_a_trusted_certificate_and_only_then() {
    let scratch = Scratch::new().with_workload();
    let [ours, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    scratch.write("ours.pem", ours.cert.pem());
    scratch.write("other.pem", other.cert.pem());
    let key = PrivateKeyDer::Pkcs8(ours.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "it is the provider that abreast is built with")]
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let server = Scripted::over_tls(
        config.unwrap().with_no_client_auth().with_single_cert(vec![ours.cert.der().clone()], key).unwrap(),
    );
    let trusting = |file: &str| {
        let mut command = scratch.command(&format!("run w.toml --out run --engine {}", server.url));
        Output::of(command.env("SSL_CERT_FILE", file).env_remove("SSL_CERT_DIR"))
    };
    trusting("other.pem").exits(3).says("SSL_CERT_FILE");
    assert!(server.asked().is_empty());
    trusting("ours.pem").exits(0);
    assert_eq!(column(&scratch.requests("openai"), "output_tokens"), json!(vec![10; 4]));
}

#[test]
fn the_key_comes_from_the_environment() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--api-key open-sesame");
    let with = |variable: &str, flags: &str| {
        Output::of(scratch.command(&format!("run w.toml --engine {} {flags}", mock.url)).env(variable, "open-sesame\n"))
    };
    with("ABREAST_API_KEY", "").exits(0);
    with("MINE", "--api-key-env MINE").exits(0);
    with("MINE", "").exits(3).says("HTTP 401").says("ABREAST_API_KEY");
    with("MINE", "--api-key-env YOURS").exits(2).says("YOURS");
}

#[test]
fn what_is_not_a_ready_engine_is_refused_with_its_fix_and_leaves_no_folder() {
    let scratch = Scratch::new().with_workload();
    let answering = |status, body: String| Scripted::start(move |_, peer| peer.whole(status, &body));
    let hanging_up = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = hanging_up.local_addr().unwrap().to_string();
    std::thread::spawn(move || hanging_up.incoming().for_each(drop));
    let redirecting =
        Scripted::start(|_, peer| peer.raw(b"HTTP/1.1 307 Moved\r\nlocation: /new\r\ncontent-length: 0\r\n\r\n"));
    for (url, fix) in [
        (silent, "running"),
        (answering(503, captured("llama.cpp-b9222/error-loading.json")).url, "Loading model"),
        (answering(200, "<html>\x1b[2J".into()).url, "OpenAI-compatible"),
        (redirecting.url.clone(), "/new"),
        (serving(json!([])).url, "no model"),
    ] {
        assert!(!scratch.replay(&url, "").exits(3).says(fix).stderr.contains('\x1b'));
        assert!(!scratch.path("run").exists());
    }
    assert_eq!(redirecting.asked().len(), 1);
}

#[test]
fn one_of_several_models_must_be_chosen() {
    let scratch = Scratch::new().with_workload();
    let router = serving(json!([{"id": "qwen-7b"}, {"id": "llama-8b"}]));
    scratch.replay(&router.url, "").exits(2).says("`qwen-7b`").says("`llama-8b`");
    scratch.replay(&router.url, "--model lama-8b").exits(2).says("did you mean `llama-8b`?");
    assert!(router.load().is_empty());
    scratch.replay(&router.url, "--model llama-8b").exits(0);
    assert_eq!(router.load()[0].body["model"], "llama-8b");
}

#[test]
fn a_request_that_cannot_fit_is_refused_and_a_load_that_is_only_heavy_is_not() {
    let scratch = Scratch::new().with_workload();
    let small = serving(json!([{"id": "m", "owned_by": "vllm", "max_model_len": 49}]));
    scratch.replay(&small.url, "").exits(2).says("40").says("49").says("--max-model-len");
    assert!(small.load().is_empty());
    let mock = scratch.mock("--kv-tokens 64");
    scratch.replay(&mock.url, "--set arrival.users=4").exits(0);
    scratch.replay(&mock.url, "--set endpoint=chat --set lengths.input=4").exits(2).says("template");
    scratch.replay(&mock.url, "--set lengths.input=100 --set overload=true").exits(0);
    assert_eq!(column(&scratch.requests("mock"), "http_status"), json!(vec![400; 4]));
}

#[test]
fn a_strict_server_loses_only_the_option_that_it_refuses() {
    let scratch = Scratch::new().with_workload();
    let strict = Scripted::start(|asked, peer| match asked.body.get("ignore_eos").or(asked.body.get("typo")) {
        Some(_) => peer.whole(400, json!({"error": {"message": "Unrecognized request argument"}})),
        None if asked.path.contains("chat") => peer.whole(404, "no chat here"),
        None => Ok(()),
    });
    scratch.replay(&strict.url, "").exits(0);
    scratch.assert_warning("refused_options", &["ignore_eos"]);
    assert_eq!(strict.load()[0].body["stream_options"], json!({"include_usage": true, "continuous_usage_stats": true}));
    scratch.replay(&strict.url, "--set request.body.typo=1").exits(3).says("request.body");
    scratch.replay(&strict.url, "--set endpoint=chat").exits(3).says("--set endpoint=completions");
}

#[test]
fn a_server_that_takes_no_token_ids_gets_text() {
    let scratch = Scratch::new().with_workload();
    let server = Scripted::start(|asked, peer| match (asked.path.as_str(), &asked.body["prompt"]) {
        ("/tokenize", Value::String(text)) => {
            let id = |word: &str| word.bytes().fold(0, |id, byte| (id * 131 + u64::from(byte)) % 1_000_000_007);
            peer.whole(200, json!({"tokens": text.split_whitespace().map(id).collect::<Vec<_>>()}))
        }
        (_, Value::Array(_)) => peer.whole(422, json!({"detail": "the prompt must be a string"})),
        _ => Ok(()),
    });
    scratch.replay(&server.url, "").exits(0);
    assert_eq!(server.load()[0].body["prompt"].as_str().unwrap().split_whitespace().count(), 40);
    assert_eq!((scratch.warning("refused_options"), scratch.warning("approximate_lengths")), (None, None));
}

#[test]
fn an_engines_error_is_explained_even_behind_a_router() {
    let scratch = Scratch::new().with_workload();
    let router = Scripted::start(|asked, peer| match asked.index() {
        Some(0) => peer.whole(200, captured("llama.cpp-b9222/completions-pool-full.sse")),
        Some(1) => peer.whole(400, captured("vllm-0.32.0/error-prompt-too-long.json")),
        _ => Ok(()),
    });
    scratch.replay(&router.url, "").exits(0);
    scratch.assert_warning("failures", &["engine_error", "--ctx-size"]);
    scratch.assert_warning("failures", &["http_error", "--max-model-len"]);
}
