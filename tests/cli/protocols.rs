//! The Responses and Messages APIs, and tools in all three chat protocols.

use serde_json::{Value, json};

use crate::harness::{Output, Scratch, column, int, project_path};
use crate::installed;
use crate::record::{post, recorder, stop};
use crate::scripted::{Asked, Scripted};

/// Two conversations of three turns in each protocol.
const AGENT: &str = r#"
keep_text = true
window.requests = 6
arrival.users = 1
lengths.input = { dist = "uniform", min = 60, max = 90 }
lengths.output = { dist = "uniform", min = 8, max = 12 }
conversation = { turns = 3, system = 50, tools = 600, followup = 90 }
case = [
  { name = "chat", endpoint = "chat" },
  { name = "responses", endpoint = "responses" },
  { name = "messages", endpoint = "messages" },
]
"#;

fn with_agent() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("w.toml", AGENT);
    scratch
}

/// Every request had its planned lengths, and each later turn reused the one before it to within `block` tokens.
#[track_caller]
fn assert_as_planned(rows: &[Value], block: i64) {
    assert_eq!(rows.len(), 18);
    for row in rows {
        let counted = [&row["outcome"], &row["output_tokens_source"], &row["input_tokens"], &row["output_tokens"]];
        assert_eq!(json!(counted), json!(["ok", "server", row["planned_input_tokens"], row["planned_output_tokens"]]));
    }
    for turns in rows.windows(2).filter(|turns| turns[1]["turn"] != 0) {
        assert_eq!(int(&turns[1]["cached_tokens"]), int(&turns[0]["input_tokens"]) / block * block);
        assert_eq!(turns[1]["ideal_cached_tokens"], turns[0]["input_tokens"]);
    }
}

fn prompt(row: &Value) -> Value {
    serde_json::from_str(row["prompt"].as_str().unwrap()).unwrap()
}

#[test]
fn an_agents_tools_calls_and_results_have_exact_lengths_in_every_protocol() {
    let scratch = with_agent();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    scratch.replay(&mock.url, "").exits(0).says("tool definitions of 600 tokens");
    let rows = scratch.requests("mock");
    assert_as_planned(&rows, 16);
    let [chat, responses, messages] = [2, 8, 14].map(|third_turn| prompt(&rows[third_turn]));
    let each = |list: &Value, key: &str| column(list.as_array().unwrap(), key);
    assert_eq!(each(&chat["messages"], "role"), json!(["system", "user", "assistant", "tool", "assistant", "tool"]));
    assert_eq!(chat["messages"][4]["tool_calls"][0]["id"], chat["messages"][5]["tool_call_id"]);
    assert_eq!(responses["input"][5]["type"], "function_call_output");
    assert_eq!(messages["messages"][4]["content"][0]["type"], "tool_result");
    assert_eq!(each(&messages["tools"], "name"), json!(["tool_0", "tool_1"]));
    assert_eq!(scratch.warning("refused_options"), None);
}

#[test]
fn tools_that_the_template_leaves_out_are_sent_as_text_of_the_same_length() {
    let scratch = with_agent();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms --hide tools");
    scratch.replay(&mock.url, "").exits(0);
    assert_as_planned(&scratch.requests("mock"), 16);
    scratch.assert_warning("refused_options", &["template leaves out tools", "as the text"]);
    assert_eq!(scratch.json("run/manifest.json")["engines"][0]["request_changes"], json!(["tools_not_rendered"]));
}

/// Runs two turns with tools against a server that answers 400 to what `refuses` picks. Returns the second turn.
fn second_turn(scratch: &Scratch, refuses: fn(&Asked) -> bool, flags: &str) -> Result<Value, String> {
    let server = Scripted::start(move |asked, peer| if refuses(asked) { peer.whole(400, "not that") } else { Ok(()) });
    let agent = "--set endpoint=chat --set arrival.users=1 --set conversation.turns=2 --set conversation.tools=100";
    let output = scratch.replay(&server.url, &format!("{agent} {flags}"));
    server.load().get(1).map(|asked| asked.body.clone()).ok_or_else(|| output.exits(3).stderr)
}

#[test]
fn what_a_host_refuses_about_tools_is_sent_another_way_unless_the_workload_asks_for_it() {
    let scratch = Scratch::new().with_workload();
    let body = second_turn(&scratch, |_| false, "").unwrap();
    assert_eq!((&body["tool_choice"], &body["messages"][2]["role"]), (&json!("none"), &json!("tool")));
    let body = second_turn(&scratch, |asked| asked.body["tool_choice"] == "none", "").unwrap();
    assert!(body["tools"].is_array() && body["tool_choice"].is_null());

    let has_tools = |asked: &Asked| asked.body["tools"].is_array();
    let body = second_turn(&scratch, has_tools, "").unwrap();
    assert_eq!(column(body["messages"].as_array().unwrap(), "role"), json!(["system", "user", "assistant", "user"]));
    scratch.assert_warning("refused_options", &["it refused tools"]);

    let auto = "--set request.body.tool_choice=auto";
    let lacks_tools = |asked: &Asked| asked.body["tool_choice"].is_string() && asked.body["tools"].is_null();
    assert_eq!(second_turn(&scratch, lacks_tools, auto).unwrap()["tool_choice"], "auto");
    assert!(second_turn(&scratch, has_tools, auto).unwrap_err().contains("request.body.tool_choice"));
}

#[test]
fn a_host_of_messages_gets_its_key_and_version_in_its_own_headers() {
    let scratch = Scratch::new().with_workload();
    let server = Scripted::start(|asked, peer| {
        let has = |name: &str, value: &str| asked.headers.get(name).is_some_and(|found| found == value);
        if !has("x-api-key", "sk-planted-key") || !has("anthropic-version", "2023-06-01") {
            return peer.whole(401, "no key");
        }
        if asked.path == "/v1/models" {
            return Ok(());
        }
        let fields = asked.body.as_object().unwrap().keys();
        let known = ["model", "stream", "temperature", "max_tokens", "messages"];
        match (asked.path.as_str(), fields.into_iter().find(|field| !known.contains(&field.as_str()))) {
            ("/v1/messages", None) => {}
            ("/v1/messages", Some(field)) => {
                return peer.whole(400, format!("{field}: Extra inputs are not permitted"));
            }
            _ => return peer.whole(404, "no such path"),
        }
        let usage = json!({"input_tokens": 5, "cache_read_input_tokens": 32, "cache_creation_input_tokens": 3});
        let events = [
            json!({"type": "message_start", "message": {"usage": usage}}),
            json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Many words"}}),
            json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 10}}),
        ];
        peer.whole(
            200,
            events.map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())).concat(),
        )
    });
    for (engine, flags) in
        [(server.url.clone(), "--set endpoint=messages"), (format!("{}/v1/messages", server.url), "")]
    {
        let _ = std::fs::remove_dir_all(scratch.path("run"));
        let mut command = scratch.command(&format!("run w.toml --out run --engine host={engine} {flags}"));
        Output::of(command.env("ABREAST_API_KEY", "sk-planted-key")).exits(0);
        let row = &scratch.requests("host")[0];
        let counts = json!([row["input_tokens"], row["cached_tokens"], row["output_tokens"], row["finish_reason"]]);
        assert_eq!(counts, json!([40, 32, 10, "length"]));
        assert!(!scratch.read("run/manifest.json").contains("sk-planted-key"));
    }
    scratch.assert_warning("refused_options", &["Messages endpoint in its URL"]);
}

/// Three turns of an agent as it sent them to the Messages API, with an image and encrypted reasoning.
fn write_agent_log(scratch: &Scratch) {
    let schema = json!({"type": "object", "properties": {"path": {"type": "string"}}});
    let tools = json!([{"name": "read", "description": "Reads \"one\" file. ".repeat(20), "input_schema": schema}]);
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}});
    let mut messages = vec![json!({"role": "user", "content": [{"type": "text", "text": "Compare them."}, image]})];
    let mut lines = String::new();
    for _ in 0..3 {
        lines +=
            &format!("{}\n", json!({"max_tokens": 8, "system": "Be brief.", "tools": tools, "messages": messages}));
        messages.push(json!({"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Two files."},
            {"type": "redacted_thinking", "data": "opaque"},
            {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "a\\b"}},
            {"type": "tool_use", "id": "b", "name": "read", "input": {}},
        ]}));
        messages.push(json!({"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": "a b c d e\n".repeat(20)},
            {"type": "tool_result", "tool_use_id": "b"},
        ]}));
    }
    scratch.write("agent.jsonl", lines);
    let cases = &AGENT[AGENT.find("case =").unwrap()..];
    scratch.write("log.toml", format!("keep_text = true\nrecording.path = 'agent.jsonl'\narrival.users = 1\n{cases}"));
}

/// The three protocols gave prompts of the same lengths, and each turn reused the one before it.
#[track_caller]
fn assert_log_was_replayed(rows: &[Value], block: i64) {
    assert_eq!(column(rows, "outcome"), json!(vec!["ok"; 9]));
    for level in rows.chunks(3) {
        assert_eq!(column(level, "input_tokens"), column(&rows[..3], "input_tokens"));
        assert!(int(&level[0]["cached_tokens"]) < 32, "no tool is cached from another level");
        for turns in level.windows(2) {
            assert_eq!(int(&turns[1]["cached_tokens"]), int(&turns[0]["input_tokens"]) / block * block);
            assert_eq!(turns[1]["ideal_cached_tokens"], turns[0]["input_tokens"]);
        }
    }
}

#[test]
fn a_log_of_one_protocol_replays_in_all_and_what_is_not_sent_is_named() {
    let scratch = Scratch::new();
    write_agent_log(&scratch);
    let unsent = json!({"image": {"parts": 3, "requests": 3}, "encrypted_reasoning": {"parts": 3, "requests": 2}});
    assert_eq!(scratch.ok("inspect agent.jsonl --json").json()["unsent"], unsent);
    scratch.ok("inspect agent.jsonl").says("3 images");
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    scratch.ok(&format!("run log.toml --out run --engine {}", mock.url));
    let rows = scratch.requests("mock");
    assert_log_was_replayed(&rows, 16);
    let chat = prompt(&rows[1]);
    assert_eq!(chat["tools"][0]["function"]["parameters"]["properties"]["path"]["type"], "string");
    let answer = &chat["messages"][2];
    assert_eq!(answer["reasoning_content"], "Two files.");
    assert_eq!(answer["tool_calls"][0]["function"], json!({"name": "read", "arguments": r#"{"path":"a\\b"}"#}));
    assert_eq!(answer["tool_calls"][1]["id"], chat["messages"][4]["tool_call_id"]);
    assert_eq!(scratch.json("run/manifest.json")["levels"][0]["recording"]["unsent"], unsent);
    scratch.assert_warning("unsent_parts", &["3 blocks of encrypted reasoning"]);
    scratch.ok(&format!("run log.toml --out cut --engine {} --set recording.length_scale=0.3", mock.url));
}

#[test]
fn a_recording_without_text_names_the_images_that_passed() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    let recorder = recorder(&scratch, &mock.url, "");
    let content =
        json!([{"type": "input_text", "text": "What is it?"}, {"type": "input_image", "image_url": "data:,"}]);
    let body = json!({"stream": true, "max_output_tokens": 2, "input": [{"role": "user", "content": content}]});
    post(&recorder, "/v1/responses", &body);
    assert!(stop(recorder).1.contains("1 image in 1 request"));
    let found = scratch.ok("inspect rec.jsonl --json").json();
    assert_eq!(found["unsent"], json!({"image": {"parts": 1, "requests": 1}}));
}

#[test]
fn reasoning_that_a_host_refuses_is_left_out_with_a_warning() {
    let scratch = Scratch::new();
    write_agent_log(&scratch);
    let has_reasoning = |asked: &Asked| asked.body.to_string().contains("reasoning_content");
    let server = Scripted::start(move |asked, peer| if has_reasoning(asked) { peer.whole(400, "no") } else { Ok(()) });
    scratch.ok(&format!("run agent.jsonl --out run --engine {} --set arrival.users=1", server.url));
    assert_eq!(server.load()[1].body["messages"][2]["tool_calls"][1]["function"]["name"], "read");
    scratch.assert_warning("refused_options", &["reasoning of earlier answers"]);
}

#[test]
fn logged_bodies_give_their_lengths_in_every_spelling() {
    let scratch = Scratch::new();
    let text = |tokens: usize| "word".repeat(tokens);
    let (question, answer) =
        (json!({"role": "user", "content": text(5)}), json!({"role": "assistant", "content": text(900)}));
    // The JSON around its description takes 16 tokens.
    let tools = json!([{"type": "function", "function": {"name": "abcd", "description": text(2000)}}]);
    let cached = json!({"usage": {"input_tokens": 2, "cache_read_input_tokens": 7, "output_tokens": 3}});
    for (line, input, output) in [
        (json!({"messages": [question, answer]}), 5, 900),
        (json!({"messages": [question, answer], "max_tokens": 7}), 905, 7),
        (json!({"messages": [question], "max_tokens": -1}), 5, 256),
        (json!({"messages": [question], "tools": tools, "max_tokens": 7}), 2021, 7),
        (json!({"timestamp": 0, "messages": [question], "tools": tools, "output_length": 20}), 2021, 20),
        (json!({"timestamp": 0, "system": text(3), "messages": [question], "output_length": 20}), 8, 20),
        (json!({"request": {"system": text(3), "messages": [question]}, "response": cached}), 9, 3),
        (
            json!({"url": "/v1/responses", "body": {"instructions": text(3), "input": text(5), "max_output_tokens": 7}}),
            8,
            7,
        ),
        (json!({"prompt": Vec::from_iter(100..140), "max_tokens": 7}), 40, 7),
    ] {
        scratch.write("log.jsonl", format!("{line}\n"));
        let found = scratch.ok("inspect log.jsonl --json").json();
        assert_eq!(
            json!([found["input_tokens"]["sum"], found["output_tokens"]["sum"]]),
            json!([input, output]),
            "{line}"
        );
    }
    let ids =
        |end: u32| format!("{}\n", json!({"prompt": Vec::from_iter((0..32).chain(end..end + 9)), "max_tokens": 1}));
    scratch.write("log.jsonl", ids(100) + &ids(200));
    let found = scratch.ok("inspect log.jsonl --json").json();
    assert_eq!((&found["ideal_cached_tokens"], &found["unsent"]["token_ids"]["requests"]), (&json!(32), &json!(2)));
}

#[test]
fn the_mocks_faults_are_failures_in_responses_and_messages() {
    let scratch = Scratch::new().with_workload();
    for (fault, outcome) in [("engine-error", "engine_error"), ("truncate", "truncated")] {
        let mock = scratch.mock(&format!("--ttft 1ms --tpot 1ms --fault {fault}:2"));
        for endpoint in ["responses", "messages"] {
            scratch.replay(&mock.url, &format!("--set endpoint={endpoint} --set arrival.users=1"));
            assert_eq!(column(&scratch.requests("mock"), "outcome"), json!(["ok", outcome, "ok", outcome]));
        }
    }
}

/// One launch of each engine plays the generated agent and then the logged one, with probes.
#[test]
#[ignore = "needs llama.cpp and vLLM; run scripts/test-slow"]
fn both_real_engines_get_tools_at_exact_lengths_and_are_traced_in_every_protocol() {
    let scratch = Scratch::new();
    write_agent_log(&scratch);
    let generated = &AGENT[..AGENT.find("case =").unwrap()];
    let mut workload = String::new();
    for (name, keys) in [("generated", generated), ("logged", "recording.path = 'agent.jsonl'\narrival.users = 1")] {
        for endpoint in ["chat", "responses", "messages"] {
            workload += &format!("[[case]]\nname = '{name} {endpoint}'\nendpoint = '{endpoint}'\n{keys}\n");
        }
    }
    scratch.write("w.toml", workload);
    let with_template = |mut entry: toml::Table, flag: &str| {
        let template = project_path("tests/fixtures/templates/tools.jinja");
        entry["args"].as_array_mut().unwrap().extend([flag.into(), template.to_str().unwrap().into()]);
        entry
    };
    let llama = with_template(installed::entry("llama.cpp"), "--chat-template-file");
    let vllm = with_template(installed::without_worker_process(installed::entry("vllm")), "--chat-template");
    installed::write_lineup(&scratch, vec![llama, vllm]);
    // With this salt, none of vLLM's answers to Messages ends by itself.
    scratch.ok("run w.toml --out run --salt 1 --probe --lineup lineup.toml");

    assert_eq!(scratch.warning("refused_options"), None);
    let (llama, vllm) = (scratch.requests("llama.cpp"), scratch.requests("vllm"));
    for (rows, block) in [(&llama, 1), (&vllm, 32)] {
        assert_as_planned(&rows[..18], block);
        assert_log_was_replayed(&rows[18..], block);
    }
    assert_eq!(column(&llama, "prompt"), column(&vllm, "prompt"));
    assert!(scratch.json("run/manifest.json")["engines"][0]["launches"].to_string().contains("--ignore-eos"));
    let probed = scratch.found("probed");
    assert_eq!(probed.iter().map(|level| int(&level["requests"])).sum::<i64>(), 54, "every request was followed");
    let functions = column(&scratch.table("run/spans.parquet"), "name").to_string();
    assert!(functions.contains("responses_stream_generator") && functions.contains("message_stream_converter"));
}
