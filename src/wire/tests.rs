use std::path::{Path, PathBuf};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::model::Outcome;
use crate::seeded;
use crate::time::Nanos;

fn fixtures(folder: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(folder)
}

#[derive(Debug, PartialEq)]
struct Reading {
    verdict: Disposition,
    reported: Reported,
    outputs: Vec<Output>,
}

/// Each part arrives at the time that it is paired with.
fn read<'a>(parts: impl IntoIterator<Item = (i64, &'a [u8])>, ending: Ending) -> Reading {
    let (mut answer, mut outputs, mut last) = (Answer::new(true), Vec::new(), -1);
    for (time, bytes) in parts {
        answer.feed(Nanos(time), std::mem::replace(&mut last, time) == time, bytes, |output| outputs.push(output));
    }
    let (verdict, reported) = answer.finish(Nanos(last), ending, |output| outputs.push(output));
    Reading { verdict, reported, outputs }
}

fn read_events(events: &[Value]) -> Reading {
    let texts: Vec<String> = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    read((0..).zip(texts.iter().map(|text| text.as_bytes())), Ending::Closed)
}

fn tokens(reading: &Reading) -> Vec<(u32, bool)> {
    reading.outputs.iter().map(|output| (output.tokens, output.assumed)).collect()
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
        let ending = || if script["end"] == "hang" { Ending::Stalled(Nanos::secs(1)) } else { Ending::Closed };
        let whole = read((0..).zip(writes.iter().map(Vec::as_slice)), ending());
        let found = json!({
            "outcome": whole.verdict.outcome,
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
        let whole = read([(0, &bytes[..])], Ending::Closed);
        let shown = |count: Option<u32>| count.map_or("-".to_owned(), |count| count.to_string());
        let Reading { verdict, reported, outputs } = &whole;
        let outcome = json!(verdict.outcome);
        let counts =
            [reported.best_output_tokens(), Some(outputs.len() as u32), reported.input_tokens, reported.cached_tokens];
        assert_eq!(format!("{file} {} {}", outcome.as_str().unwrap(), counts.map(shown).join(" ")), line);
        for size in [1, 2, 3, 7, 64, 333] {
            assert_eq!(read(bytes.chunks(size).map(|piece| (0, piece)), Ending::Closed), whole, "{file} by {size}");
        }
    }
}

#[test]
fn running_counts_give_each_event_its_tokens() {
    let read_capture = |file| read([(0, &std::fs::read(fixtures("captures").join(file)).unwrap()[..])], Ending::Closed);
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
    let reading = read_events(&[text, last, zeros]);
    assert_eq!(tokens(&reading), [(1, true), (1, true)]);
    let Reported { input_tokens, output_tokens, cached_tokens, .. } = reading.reported;
    assert_eq!((input_tokens, output_tokens, cached_tokens), (Some(5), Some(9), None));
}

#[test]
fn the_whole_grammar_holds() {
    let stream = "\u{feff}retry: 5\rid: 1\revent: message\rdata:{\"choices\":\rdata: [{\"text\":\" \"}]}\r\r\
                  data\n\nevent: ping\ndata: 12:00\n\ndata: {\"choices\":[{\"finish_reason\":\"stop\"}]}";
    let reading = read([(0, stream.as_bytes())], Ending::Closed);
    assert_eq!((reading.verdict.outcome, reading.outputs[0].text.as_deref()), (Outcome::Ok, Some(" ")));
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
            read([(0, stream.as_bytes())], Ending::Closed).verdict,
            Disposition::new(Outcome::EngineError, "full"),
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
        read([(0, &b"data: {\"choices\":[{\"text\":\"a\"}]}\n\ndata: {\"choi"[..])], Ending::Broken("reset".into()));
    assert_eq!((cut.verdict.outcome, cut.outputs.len()), (Outcome::Truncated, 1));
    let filler = vec![b'x'; 1 << 20];
    assert_eq!(read([(0, &filler[..]); 17], Ending::Closed).verdict.outcome, Outcome::ProtocolError);
}

#[test]
fn metrics_pages_keep_names_with_colons_and_their_types() {
    let page = std::fs::read_to_string(fixtures("captures/vllm-0.32.0/metrics.prom")).unwrap();
    let samples = prometheus::parse(&page);
    assert_eq!(samples.len(), page.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).count());
    let find = |name| samples.iter().find(|sample| sample.name == name).unwrap();
    assert_eq!(find("vllm:cache_config_info").labels["block_size"], "128");
    assert!(find("vllm:generation_tokens_total").is_counter && !find("vllm:num_requests_running").is_counter);
    let odd = prometheus::parse("a { x = \"}\\\"\\n,\", } -Inf 17\nbroken{x=\"\nb NaN\n");
    assert_eq!((odd.len(), odd[0].labels["x"].as_str(), odd[0].value), (2, "}\"\n,", f64::NEG_INFINITY));
}

fn stream_soup() -> impl Strategy<Value = Vec<u8>> {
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
    fn any_bytes_read_alike_wherever_they_are_split(bytes in stream_soup(), size in 1..40_usize) {
        prop_assert_eq!(read(bytes.chunks(size).map(|piece| (0, piece)), Ending::Closed), read([(0, &bytes[..])], Ending::Closed));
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
        let reading = read(stream.as_bytes().chunks(size).map(|piece| (0, piece)), Ending::Closed);
        prop_assert_eq!(reading.outputs.into_iter().filter_map(|output| output.text).collect::<Vec<_>>(), texts);
    }

    #[test]
    fn any_value_survives_any_page_before_it(value in prop::num::f64::NORMAL, page in r#"(?s)([a{}=", \\\n]|# TYPE |.){0,40}"#) {
        let samples = prometheus::parse(&format!("{page}\nours {value:e} 1700000000"));
        prop_assert_eq!(samples.last().map(|sample| (sample.name.as_str(), sample.value)), Some(("ours", value)));
    }

    #[test]
    fn a_label_survives_its_escaping_after_any_line(value in any::<String>(), noise in r#"[a-c{}=", \\é#0-9]{0,20}"#) {
        let escaped = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let samples = prometheus::parse(&format!("{noise}\nour:total{{label=\"{escaped}\"}} 2.5"));
        prop_assert_eq!(samples.last().map(|sample| (&sample.labels["label"], sample.value)), Some((&value, 2.5)));
    }
}
