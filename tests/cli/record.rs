//! `abreast record`: what passes through it, and what it writes down.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Scratch, Server};
use crate::recordings::skipped_lines;

const FAST: &str = "--ttft 0s --tpot 0s";
const KEY: &str = "sk-very-secret";

pub fn recorder(scratch: &Scratch, upstream: &str, flags: &str) -> Server {
    scratch.serve(&format!("record --port 0 --upstream {upstream} --out rec.jsonl {flags}"))
}

/// Presses Ctrl-C, and returns the exit code and the rest of stdout.
pub fn stop(mut recorder: Server) -> (Option<i32>, String) {
    kill_process(Pid::from_child(&recorder.child), Signal::INT).unwrap();
    let said = std::io::read_to_string(recorder.child.stdout.take().unwrap()).unwrap();
    (recorder.child.wait().unwrap().code(), said)
}

pub fn lines(scratch: &Scratch, name: &str) -> Vec<Value> {
    scratch.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn numbers(rows: &[Value], name: &str) -> Vec<i64> {
    rows.iter().map(|row| row[name].as_i64().unwrap_or(-1)).collect()
}

/// HTTP/1.0, so that the answer comes without chunk marks.
fn send(recorder: &Server, path: &str, body: &str) -> TcpStream {
    let mut stream = TcpStream::connect(recorder.url.trim_start_matches("http://").trim_end_matches("/v1")).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let head = format!("POST {path} HTTP/1.0\r\nauthorization: Bearer {KEY}\r\ncontent-length: {}", body.len());
    write!(stream, "{head}\r\n\r\n{body}").unwrap();
    stream
}

pub fn post(recorder: &Server, path: &str, body: &Value) -> String {
    std::io::read_to_string(send(recorder, path, &body.to_string())).unwrap()
}

/// Asks the mock, and returns the answer's text. A word is one of its tokens.
pub fn chat(recorder: &Server, messages: &[(&str, &str)], tokens: u32) -> String {
    let messages: Vec<Value> = messages.iter().map(|(role, text)| json!({"role": role, "content": text})).collect();
    let body =
        json!({"messages": messages, "max_tokens": tokens, "stream": true, "stream_options": {"include_usage": true}});
    let reply = post(recorder, "/v1/chat/completions", &body);
    let events = reply.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    events.filter_map(|event| event["choices"][0]["delta"]["content"].as_str().map(str::to_owned)).collect()
}

pub fn words(stem: &str, count: usize) -> String {
    (0..count).map(|number| format!("{stem}{number:03} ")).collect()
}

/// Two users behind one system prompt, of whom the first asks again.
fn two_users(recorder: &Server) {
    let (system, question) = (words("rule", 600), words("private", 50));
    let answer = chat(recorder, &[("system", &system), ("user", &question)], 70);
    chat(recorder, &[("system", &system), ("user", &words("other", 20))], 5);
    let followup = words("more", 30);
    chat(recorder, &[("system", &system), ("user", &question), ("assistant", &answer), ("user", &followup)], 9);
}

/// An upstream that the test itself plays.
pub struct Upstream(TcpListener);

impl Upstream {
    pub fn new() -> Upstream {
        Upstream(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    pub fn address(&self) -> String {
        self.0.local_addr().unwrap().to_string()
    }

    /// The next call that a client made, with its text. Anything else gets a 404.
    fn next_post(&self) -> (TcpStream, String) {
        loop {
            let (mut reader, mut text) = (BufReader::new(self.0.accept().unwrap().0), String::new());
            while reader.read_line(&mut text).unwrap() > 2 {}
            let length = text.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            reader.by_ref().take(length.unwrap_or(0)).read_to_string(&mut text).unwrap();
            let mut stream = reader.into_inner();
            stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            if text.starts_with("POST /v1") {
                return (stream, text);
            }
            stream.write_all(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n").unwrap();
        }
    }

    pub fn exchange(&self, recorder: &Server, path: &str, request: &str, status: &str, reply: &str) -> String {
        let client = send(recorder, path, request);
        write!(self.next_post().0, "HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{reply}", reply.len()).unwrap();
        std::io::read_to_string(client).unwrap()
    }
}

#[test]
fn a_recording_has_lengths_sessions_and_prefixes_and_no_text_or_key() {
    let scratch = Scratch::new();
    let mock = scratch.mock(&format!("{FAST} --api-key {KEY}"));
    let recorder = recorder(&scratch, &mock.url, "--mooncake moon.jsonl");
    two_users(&recorder);
    let (code, said) = stop(recorder);
    assert!(
        code == Some(0) && ["3 requests", "2 sessions", "0 failed"].iter().all(|count| said.contains(count)),
        "{said}"
    );

    // The mock's template puts three tokens around each message, and two at the end.
    let rows = lines(&scratch, "rec.jsonl");
    assert_eq!(numbers(&rows, "input_tokens"), [658, 628, 764]);
    assert_eq!(numbers(&rows, "output_tokens"), [70, 5, 9]);
    assert_eq!((numbers(&rows, "session"), numbers(&rows, "parent")), (vec![0, 1, 0], vec![-1, -1, 0]));
    let text = scratch.read("rec.jsonl");
    assert!(!["rule", "private", "tide", KEY, "estimated"].iter().any(|word| text.contains(word)), "{text}");
    // The whole 16-token blocks of the 605 and the 658 tokens that are shared.
    assert_eq!(scratch.ok("inspect rec.jsonl --json").json()["ideal_cached_tokens"], 592 + 656);

    let exported = lines(&scratch, "moon.jsonl");
    let ids: Vec<&Value> = exported.iter().map(|row| &row["hash_ids"]).collect();
    assert_eq!(json!(ids), json!([[0, 1], [0, 2], [0, 3]]));
    assert_eq!((numbers(&exported, "input_length"), &exported[0]["timestamp"]), (vec![658, 628, 764], &json!(0)));
    scratch.ok("record --from rec.jsonl --mooncake again.jsonl");
    assert_eq!(scratch.read("again.jsonl"), scratch.read("moon.jsonl"));
}

#[test]
fn a_replay_has_the_recorded_lengths_and_reuse() {
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    let recorder = recorder(&scratch, &mock.url, "");
    two_users(&recorder);
    stop(recorder);
    let recorded = lines(&scratch, "rec.jsonl");
    for (history, last_cached) in [("scripted", 656), ("live", 720)] {
        let slow = "--set recording.speed=0.1";
        scratch.ok(&format!(
            "run rec.jsonl --engine {} {slow} --set conversation.history={history} --out {history}",
            mock.url
        ));
        let replayed = scratch.table(&format!("{history}/requests.parquet"));
        assert_eq!(numbers(&replayed, "input_tokens"), numbers(&recorded, "input_tokens"));
        assert_eq!(numbers(&replayed, "output_tokens"), numbers(&recorded, "output_tokens"));
        assert_eq!(replayed[2]["cached_tokens"], last_cached, "{history}");
    }
    assert_eq!(numbers(&recorded, "cached_tokens"), [0, 592, 720]);
}

#[test]
fn hashes_differ_from_one_recording_to_the_next() {
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    let [first, second] = [(); 2].map(|()| {
        let recorder = recorder(&scratch, &mock.url, "");
        chat(&recorder, &[("user", "yes")], 1);
        stop(recorder);
        let hash = lines(&scratch, "rec.jsonl")[0]["hash_ids"][0].as_u64().unwrap();
        std::fs::remove_file(scratch.path("rec.jsonl")).unwrap();
        hash
    });
    assert_ne!(first, second);
}

#[test]
fn without_a_tokenizer_shared_prefixes_are_estimated_and_marked() {
    let scratch = Scratch::new();
    let mock = scratch.mock(&format!("{FAST} --hide tokenizer"));
    let recorder = recorder(&scratch, &mock.url, "");
    two_users(&recorder);
    assert!(stop(recorder).1.contains("3 rows"));
    assert_eq!(lines(&scratch, "rec.jsonl")[2]["estimated"], json!(["hash_ids"]));
    let shared = scratch.ok("inspect rec.jsonl --json").json()["ideal_cached_tokens"].as_i64().unwrap();
    assert!((shared - (605 + 658)).abs() < 3 * 16, "{shared}");
}

#[test]
fn text_is_kept_on_request_and_replays_as_chat() {
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    let recorder = recorder(&scratch, &mock.url, "--keep-text");
    chat(&recorder, &[("user", "what is \"tide\"?")], 3);
    stop(recorder);
    assert_eq!(lines(&scratch, "rec.jsonl")[0]["messages"], json!([{"role": "user", "content": "what is \"tide\"?"}]));
    scratch.ok(&format!("run rec.jsonl --engine {} --set keep_text=true --out run", mock.url));
    assert_eq!(scratch.json("run/manifest.json")["workloads"][0]["endpoint"], "chat");
}

#[test]
fn chunks_pass_at_once_and_unchanged_and_a_hang_up_reaches_the_upstream() {
    let (scratch, upstream) = (Scratch::new(), Upstream::new());
    let recorder = recorder(&scratch, &upstream.address(), "");
    let request = r#"{ "prompt" : [1,2,3], "stream":true }"#;
    let mut client = BufReader::new(send(&recorder, "/v1/completions?api-version=7", request));
    let (mut engine, got) = upstream.next_post();
    assert!(
        got.starts_with("POST /v1/completions?api-version=7 ") && got.contains(KEY) && got.ends_with(request),
        "{got}"
    );

    // The upstream writes nothing more until the client has read this.
    let event = "data: {\"choices\":[{\"text\":\"\\u00e9\"}],  \"odd\":1.0}\n\n";
    let head = "HTTP/1.1 200 OK\r\nx-served-by: gpu-7\r\ntransfer-encoding: chunked\r\n\r\n";
    write!(engine, "{head}{:x}\r\n{event}\r\n", event.len()).unwrap();
    let mut seen = String::new();
    while !seen.ends_with("\n\n") {
        assert_ne!(client.read_line(&mut seen).unwrap(), 0, "{seen}");
    }
    assert!(seen.contains("x-served-by: gpu-7") && seen.ends_with(&format!("\r\n\r\n{event}")), "{seen}");

    drop(client);
    assert_eq!(engine.read(&mut [0]).unwrap(), 0);
    drop(upstream);
    stop(recorder);
    let row = &lines(&scratch, "rec.jsonl")[0];
    assert_eq!(json!([row["outcome"], row["input_tokens"], row["output_tokens"]]), json!(["cancelled", 3, 1]));
}

#[test]
fn a_hang_up_before_any_answer_reaches_the_upstream() {
    let (scratch, upstream) = (Scratch::new(), Upstream::new());
    let recorder = recorder(&scratch, &upstream.address(), "");
    let client = send(&recorder, "/v1/completions", r#"{"prompt":[1]}"#);
    let (mut engine, _) = upstream.next_post();
    drop(client);
    assert_eq!(engine.read(&mut [0]).unwrap(), 0);
}

#[test]
fn whole_answers_errors_and_other_calls_pass_and_are_accounted_for() {
    let (scratch, upstream) = (Scratch::new(), Upstream::new());
    let recorder = recorder(&scratch, &upstream.address(), "");
    let (chat, asked) = ("/v1/chat/completions", r#"{"messages":[{"role":"user","content":"Hi"}],"max_tokens":7}"#);
    let whole = r#"{"choices":[{"message":{"role":"assistant","content":"Ho"},"finish_reason":"stop"}],
        "usage":{"prompt_tokens":31,"completion_tokens":2}}"#;
    let uncounted = "data: {\"choices\":[{\"delta\":{\"content\":\"a b\"},\"finish_reason\":\"length\"}]}\n\n";
    let response = "event: response.completed\ndata: {\"type\":\"response.completed\",\"response\":\
        {\"usage\":{\"input_tokens\":40,\"output_tokens\":6}}}\n\n";
    for (path, request, status, reply) in [
        (chat, asked, "200 OK", whole),
        (chat, asked, "200 OK", uncounted),
        ("/v1/responses", r#"{"input":"Hi"}"#, "200 OK", response),
        (chat, asked, "429 Too Many Requests", r#"{"error":"later"}"#),
        (chat, "not JSON", "400 Bad Request", "no"),
        ("/v1/embeddings", r#"{"input":"Hi"}"#, "200 OK", "{}"),
    ] {
        let got = upstream.exchange(&recorder, path, request, status, reply);
        assert!(got.contains(status) && got.ends_with(&format!("\r\n\r\n{reply}")), "{got}");
    }
    drop(upstream);
    assert!(post(&recorder, chat, &serde_json::from_str(asked).unwrap()).contains("502 Bad Gateway"));
    let (_, said) = stop(recorder);
    assert!(said.contains("2 failed") && said.contains("1 request"), "{said}");
    let rows = lines(&scratch, "rec.jsonl");
    assert_eq!(numbers(&rows, "output_tokens"), [2, 7, 6, 0, 0]);
    assert_eq!(json!([rows[0]["input_tokens"], rows[2]["input_tokens"]]), json!([31, 40]));
    assert_eq!(json!([rows[3]["outcome"], rows[4]["outcome"]]), json!(["http_error", "connect_error"]));
    assert_eq!(skipped_lines(&scratch.ok("inspect rec.jsonl --json").json()), [4, 5]);
}

#[test]
#[cfg(target_os = "linux")]
fn traffic_goes_on_when_the_file_cannot_grow() {
    use rustix::process::{Resource, Rlimit, prlimit};
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    let recorder = recorder(&scratch, &mock.url, "");
    let limit = Rlimit { current: Some(400), maximum: Some(400) };
    prlimit(Some(Pid::from_child(&recorder.child)), Resource::Fsize, limit).unwrap();
    for _ in 0..4 {
        assert_eq!(chat(&recorder, &[("user", "Hi")], 3).split_whitespace().count(), 3);
    }
    let (code, said) = stop(recorder);
    assert!(code == Some(2) && said.contains("3 requests"), "{said}");
    assert_eq!(lines(&scratch, "rec.jsonl").len(), 1);
}

#[test]
fn nothing_is_overwritten_and_no_loop_is_made() {
    let (scratch, upstream) = (Scratch::new(), Upstream::new());
    let (address, port) = (upstream.address(), upstream.0.local_addr().unwrap().port());
    scratch.write("old.jsonl", "mine");
    scratch.run(&format!("record --port 0 --upstream {address} --out old.jsonl")).exits(2).says("old.jsonl");
    scratch.run(&format!("record --port 0 --upstream {address} --mooncake old.jsonl")).exits(2).says("old.jsonl");
    scratch.run(&format!("record --port {port} --upstream {address}")).exits(2).says("--port");
    assert_eq!(scratch.read("old.jsonl"), "mine");
}
