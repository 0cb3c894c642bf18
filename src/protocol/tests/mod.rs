use std::path::{Path, PathBuf};

use proptest::prelude::*;
use serde_json::{Value, json};

mod agents;

use super::*;
use crate::model::Outcome;
use crate::seeded;
use crate::time::Nanos;

fn fixtures(folder: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(folder)
}

#[derive(Debug, PartialEq)]
struct Decoded {
    status: RequestStatus,
    reported: Reported,
    outputs: Vec<Output>,
}

/// Each part arrives at the time that it is paired with.
fn read<'a>(parts: impl IntoIterator<Item = (i64, &'a [u8])>, end: StreamEnd) -> Decoded {
    let mut decoder = ResponseDecoder::new(&chat::Chat, true);
    let mut outputs = Vec::new();
    let mut last_time = -1;
    for (time, bytes) in parts {
        decoder.feed(Nanos(time), time == last_time, bytes, |output| outputs.push(output));
        last_time = time;
    }
    let (status, reported) = decoder.finish(Nanos(last_time), end, |output| outputs.push(output));
    Decoded { status, reported, outputs }
}

fn read_events(events: &[Value]) -> Decoded {
    let texts: Vec<String> = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    read((0..).zip(texts.iter().map(|text| text.as_bytes())), StreamEnd::Closed)
}

fn tokens(decoded: &Decoded) -> Vec<(u32, bool)> {
    decoded.outputs.iter().map(|output| (output.tokens, output.assumed)).collect()
}

#[test]
fn every_scripted_stream_reads_as_expected_whole_and_byte_by_byte() {
    let mut scripts = 0;
    for file in std::fs::read_dir(fixtures("streams")).unwrap() {
        let path = file.unwrap().path();
        let script: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        if script["status"] != 200 {
            continue;
        }
        let bytes = |write: &Value| match write["hex"].as_str() {
            Some(hex) => {
                (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
            }
            None => write["text"].as_str().unwrap().as_bytes().to_vec(),
        };
        let writes: Vec<Vec<u8>> = script["writes"].as_array().unwrap().iter().map(bytes).collect();
        let ending = || if script["end"] == "hang" { StreamEnd::Stalled(Nanos::secs(1)) } else { StreamEnd::Closed };
        let whole = read((0..).zip(writes.iter().map(Vec::as_slice)), ending());
        let found = json!({
            "outcome": whole.status.outcome,
            "output_tokens": whole.reported.best_output_tokens(),
            "first_token_write": whole.outputs.first().map(|output| output.time),
            "input_tokens": whole.reported.input_tokens,
            "cached_tokens": whole.reported.cached_tokens,
        });
        assert_eq!(found, script["expect"], "{}", path.display());
        let bytewise = (0..).zip(&writes).flat_map(|(time, write)| write.chunks(1).map(move |byte| (time, byte)));
        assert_eq!(read(bytewise, ending()), whole, "{}", path.display());
        scripts += 1;
    }
    assert_eq!(scripts, 25);
}

#[test]
fn every_captured_stream_reads_as_expected_in_pieces_of_any_size() {
    let expected = std::fs::read_to_string(fixtures("captures/expected.txt")).unwrap();
    for line in expected.lines().filter(|line| !line.starts_with('#')) {
        let file = line.split(' ').next().unwrap();
        let bytes = std::fs::read(fixtures("captures").join(file)).unwrap();
        let whole = read([(0, &bytes[..])], StreamEnd::Closed);
        let shown = |count: Option<u32>| count.map_or("-".to_owned(), |count| count.to_string());
        let Decoded { status, reported, outputs } = &whole;
        let outcome = json!(status.outcome);
        let counts =
            [reported.best_output_tokens(), Some(outputs.len() as u32), reported.input_tokens, reported.cached_tokens];
        assert_eq!(format!("{file} {} {}", outcome.as_str().unwrap(), counts.map(shown).join(" ")), line);
        for size in [1, 2, 3, 7, 64, 333] {
            assert_eq!(read(bytes.chunks(size).map(|piece| (0, piece)), StreamEnd::Closed), whole, "{file} by {size}");
        }
    }
}

#[test]
fn running_counts_give_each_event_its_tokens() {
    let read_capture =
        |file| read([(0, &std::fs::read(fixtures("captures").join(file)).unwrap()[..])], StreamEnd::Closed);
    let multibyte = read_capture("llama.cpp-b9222/native-utf8-multibyte.sse");
    assert_eq!(tokens(&multibyte)[..4], [(1, false), (3, false), (3, false), (1, false)]);
    assert_eq!(tokens(&read_capture("llama.cpp-b9222/chat-all-options.sse")), [(1, false); 2]);
    assert_eq!(
        tokens(&read_capture("vllm-0.32.0/completions-multi-token-events.sse")).iter().map(|(n, _)| n).sum::<u32>(),
        7
    );
}

#[test]
fn a_total_on_the_last_event_is_not_that_events_count() {
    let text = json!({"choices": [{"text": "a"}], "usage": {"prompt_tokens": 0, "completion_tokens": 0}});
    let last = json!({"choices": [{"text": "b", "finish_reason": "stop"}], "usage": {"prompt_tokens": 5, "completion_tokens": 9}});
    let zeros = json!({"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 0, "prompt_tokens_details": {"cached_tokens": 0}}});
    let decoded = read_events(&[text, last, zeros]);
    assert_eq!(tokens(&decoded), [(1, true), (1, true)]);
    let Reported { input_tokens, output_tokens, cached_tokens, .. } = decoded.reported;
    assert_eq!((input_tokens, output_tokens, cached_tokens), (Some(5), Some(9), None));
}

#[test]
fn the_whole_grammar_holds() {
    let stream = "\u{feff}retry: 5\rid: 1\revent: message\rdata:{\"choices\":\rdata: [{\"text\":\" \"}]}\r\r\
                  data\n\nevent: ping\ndata: 12:00\n\ndata: {\"choices\":[{\"finish_reason\":\"stop\"}]}";
    let decoded = read([(0, stream.as_bytes())], StreamEnd::Closed);
    assert_eq!((decoded.status.outcome, decoded.outputs[0].text.as_deref()), (Outcome::Ok, Some(" ")));
}

#[test]
fn errors_are_found_in_every_spelling() {
    for stream in [
        "error: {\"message\":\"full\"}\n\n",
        "event: error\ndata: full\n\n",
        "data: {\"error\":\"full\"}\n\n",
        "{\"error\": {\n\"message\": \"full\"}}",
    ] {
        assert_eq!(
            read([(0, stream.as_bytes())], StreamEnd::Closed).status,
            RequestStatus::new(Outcome::EngineError, "full"),
            "{stream}"
        );
    }
    let message = |file| error_message(&std::fs::read_to_string(fixtures("captures").join(file)).unwrap());
    assert!(message("llama.cpp-b9222/error-prompt-too-long.json").ends_with("(n_prompt_tokens = 300, n_ctx = 256)"));
    assert_eq!(message("vllm-0.32.0/error-unauthorized.json"), "Unauthorized");
}

#[test]
fn a_stream_cut_inside_an_event_is_truncated_and_an_endless_line_refused() {
    let cut =
        read([(0, &b"data: {\"choices\":[{\"text\":\"a\"}]}\n\ndata: {\"choi"[..])], StreamEnd::Broken("reset".into()));
    assert_eq!((cut.status.outcome, cut.outputs.len()), (Outcome::Truncated, 1));
    let filler = vec![b'x'; 1 << 20];
    assert_eq!(read([(0, &filler[..]); 17], StreamEnd::Closed).status.outcome, Outcome::ProtocolError);
}

/// The outcome, the text, and the input, cached and output tokens. A list is streamed, and an object is a whole body.
fn decode_at(path: &str, response: &Value) -> (Outcome, String, [Option<u32>; 3]) {
    let mut decoder = ResponseDecoder::new(for_path(path).unwrap(), true);
    let mut text = String::new();
    let mut on_output = |output: Output| text.extend(output.text);
    match response.as_array() {
        Some(events) => {
            let stream: String = events.iter().map(|event| format!("event: any\ndata: {event}\n\n")).collect();
            decoder.feed(Nanos::ZERO, false, stream.as_bytes(), &mut on_output);
        }
        None => decoder.feed_body(Nanos::ZERO, &format!("\n{response:#}"), &mut on_output),
    }
    let (status, reported) = decoder.finish(Nanos::ZERO, StreamEnd::Closed, &mut on_output);
    (status.outcome, text, [reported.input_tokens, reported.cached_tokens, reported.output_tokens])
}

#[test]
fn each_protocol_gives_the_same_result_for_the_same_answer() {
    let usage = json!({"prompt_tokens": 40, "completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 32}});
    let response = json!({
        "status": "completed",
        "error": null,
        "output": [
            {"type": "reasoning", "content": [{"text": "hm"}]},
            {"type": "message", "content": [{"type": "output_text", "text": "Hi "}, {"text": "you"}]},
        ],
        "usage": {"input_tokens": 40, "output_tokens": 6, "input_tokens_details": {"cached_tokens": 32}},
    });
    let events = json!([
        {"type": "response.created", "response": {"status": "in_progress", "usage": null}},
        {"type": "response.output_text.delta", "delta": "Hi "},
        {"type": "response.output_text.delta", "delta": "you"},
        {"type": "response.output_text.done", "text": "Hi you"},
        {"type": "response.completed", "response": response},
    ]);
    let message = json!({"role": "assistant", "content": "Hi you"});
    for (path, response) in [
        ("/v1/completions", json!({"choices": [{"text": "Hi you", "finish_reason": "stop"}], "usage": usage})),
        ("/v1/chat/completions", json!({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})),
        ("/v1/responses", response),
        ("/v1/responses", events),
    ] {
        assert_eq!(decode_at(path, &response), (Outcome::Ok, "Hi you".into(), [40, 32, 6].map(Some)), "{response}");
    }
}

#[test]
fn a_responses_stream_that_fails_or_stops_early_is_not_ok() {
    let delta = json!({"type": "response.output_text.delta", "delta": "Hi"});
    for (last, outcome) in [
        (json!({"type": "response.failed", "response": {"error": {"message": "full"}}}), Outcome::EngineError),
        (json!({"type": "response.failed", "response": {"status": "failed"}}), Outcome::EngineError),
        (json!({"type": "error", "message": "full"}), Outcome::EngineError),
        (json!({"error": {"message": "full"}}), Outcome::EngineError),
        (json!({"type": "response.output_text.done", "text": "Hi"}), Outcome::Truncated),
        (json!({"type": "response.incomplete", "response": {"status": "incomplete"}}), Outcome::Ok),
    ] {
        assert_eq!(decode_at("/v1/responses", &json!([delta, last])).0, outcome, "{last}");
    }
}

#[test]
fn a_path_under_any_prefix_finds_its_protocol() {
    let found = |path| for_path(path).map(Protocol::path);
    assert_eq!(found("/openai/deployments/m/chat/completions/"), Some("/v1/chat/completions"));
    assert_eq!(found("/completions"), Some("/v1/completions"));
    assert_eq!(found("/v1/embeddings"), None);
}

#[test]
fn a_clients_request_gives_its_prompt_and_limit() {
    let decode = |path, body: Value| {
        let request = for_path(path).unwrap().decode_request(&body)?;
        Some((request.prompt, request.max_tokens))
    };
    let ids = decode("/v1/completions", json!({"prompt": [[1, 2]], "max_tokens": 3}));
    assert_eq!(ids, Some((ClientPrompt::Ids(vec![1, 2]), Some(3))));
    assert_eq!(decode("/v1/completions", json!({"prompt": ["a", "b"]})), None);
    let messages = json!([{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]);
    let chat = json!({"messages": messages, "tools": [], "max_tokens": 9, "max_completion_tokens": 5});
    let responses = json!({"instructions": "Be brief", "input": "Hi", "tools": [], "max_output_tokens": 5});
    let expected = ClientPrompt::Chat {
        messages: messages.as_array().unwrap().clone(),
        template_fields: [("tools".to_owned(), json!([]))].into_iter().collect(),
    };
    let expected = Some((expected, Some(5)));
    assert_eq!(decode("/v1/chat/completions", chat), expected);
    assert_eq!(decode("/v1/responses", responses), expected);
}

fn random_stream() -> impl Strategy<Value = Vec<u8>> {
    let pieces = [
        "data:",
        " ",
        "\n",
        "\r",
        "\r\n",
        "\n\n",
        ":",
        "event: error",
        "[DONE]",
        "é",
        "{",
        "[",
        "\u{feff}",
        "data: {\"choices\":[{\"text\":\"é\"}]}\n\n",
        "data: {\"choices\":[{\"token_ids\":[1,2]}],\"usage\":{\"completion_tokens\":2147483647}}\n\n",
        "data: {\"timings\":{\"prompt_n\":2147483647,\"cache_n\":2147483647,\"prompt_ms\":1e300}}\n\n",
        "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n",
    ];
    let piece = prop_oneof![9 => prop::sample::select(pieces.to_vec()).prop_map(|text| text.as_bytes().to_vec()), 1 => any::<Vec<u8>>()];
    prop::collection::vec(piece, 0..16).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_bytes_read_alike_wherever_they_are_split(bytes in random_stream(), size in 1..40_usize) {
        prop_assert_eq!(read(bytes.chunks(size).map(|piece| (0, piece)), StreamEnd::Closed), read([(0, &bytes[..])], StreamEnd::Closed));
    }

    #[test]
    fn any_text_comes_through_any_framing(
        texts in prop::collection::vec("(?s).{1,8}", 0..6),
        line_end in prop::sample::select(vec!["\n", "\r", "\r\n"]),
        aside in prop::sample::select(vec!["", ": ping\n", "id: 7\n", "event: ping\ndata: 12:00\n\n"]),
        size in 1..40_usize,
    ) {
        let event = |text| format!("{aside}data:{}\n\n", json!({"choices": [{"text": text}]}));
        let stream = texts.iter().map(event).collect::<String>().replace('\n', line_end);
        let decoded = read(stream.as_bytes().chunks(size).map(|piece| (0, piece)), StreamEnd::Closed);
        prop_assert_eq!(decoded.outputs.into_iter().filter_map(|output| output.text.map(String::from)).collect::<Vec<_>>(), texts);
    }
}
