//! Property tests of the readers: no damage makes them panic, and no way of saving a file changes its rows.

use std::io::Write;

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;

const SAMPLES: [&str; 18] = [
    "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.6805900,374,44\r\n11/16/2023 6:15:50 PM,396,109",
    "Timestamp;Session ID;Request tokens;Response tokens\n5,5;a;1.472;18\n45;a;1087;0\n46;;10;3\n",
    "num_prefill_tokens\tnum_decode_tokens\n3772\t54\n",
    r#"{"timestamp":0,"input_length":600,"output_length":5,"hash_ids":[0,1],"session_id":"a"}
{"delay":250,"text_input":"héllo","output_length":5,"session_id":"a"}"#,
    r#"{"chat_id":1,"parent_chat_id":-1,"timestamp":0.5,"input_length":20,"output_length":3,"hash_ids":[7,8]}
{"chat_id":2,"parent_chat_id":1,"timestamp":9.5,"input_length":40,"output_length":3,"hash_ids":[7,9,4]}"#,
    r#"{"block_size":64,"requests":[{"t":0,"in":130,"out":9,"hash_ids":[1,2],"api_time":1},
{"t":2,"type":"subagent","requests":[{"t":0,"in":70,"out":4,"hash_ids":[3]}]},
{"t":9,"in":200,"out":9,"hash_ids":[1,2,4],"think_time":3}]}"#,
    r#"[{"id":"a","conversations":[{"from":"human","value":"Hi {\""},{"from":"gpt","value":"Hé"},
{"from":"human","value":"And?"},{"from":"gpt","value":"So."}]}]"#,
    r#"{"timestamp":1700000000,"body":{"messages":[{"role":"user","content":[{"text":"Hi"}]}],"max_tokens":9},"usage":{"prompt_tokens":9}}"#,
    r#"{"time_ms":1.5,"id":0,"session":0,"parent":null,"delay_ms":null,"input_tokens":20,"output_tokens":2,"block_tokens":16,"hash_ids":[5,6]}"#,
    "arrival_s,input_tokens,output_tokens,first_token_s,last_token_s\n1,9,3,1.5,2\n2,9,3,,\n",
    r#"{"type":"user","sessionId":"s","uuid":"a","parentUuid":null,"timestamp":"2026-03-02T08:00:00Z"}
{"type":"assistant","sessionId":"s","uuid":"b","parentUuid":"a","timestamp":"2026-03-02T08:00:01Z","message":{"id":"m","usage":{"input_tokens":1,"cache_creation_input_tokens":90,"output_tokens":4}}}
{"type":"assistant","sessionId":"s","uuid":"c","parentUuid":"b","timestamp":"2026-03-02T08:00:05Z","message":{"id":"n","usage":{"input_tokens":30,"cache_read_input_tokens":80,"output_tokens":4}}}"#,
    r#"{"timestamp":1772438400,"type":"session_meta","payload":{"id":"t","forked_from_id":"p"}}
{"timestamp":1772438402,"type":"event_msg","payload":{"type":"token_count","info":{"last_token_usage":{"input_tokens":9,"cached_input_tokens":8,"output_tokens":2}}}}"#,
    r#"{"resourceSpans":[{"scopeSpans":[{"spans":[{"traceId":"a","spanId":"b","startTimeUnixNano":"1772438400000000000","attributes":[{"key":"gen_ai.usage.input_tokens","value":{"intValue":"9"}},{"key":"gen_ai.response.time_to_first_chunk","value":{"doubleValue":0.5}}]}]}]}]}"#,
    r#"{"observations":[{"id":"a","traceId":"t","type":"GENERATION","startTime":"2026-03-02T08:00:00Z","usageDetails":{"input":5,"input_cache_read":9,"output":2},"input":[{"role":"user","parts":[{"type":"text","content":"Hi"}]}]}]}"#,
    "request_id,session_id,startTime,prompt_tokens,completion_tokens,messages\nr,s,2026-03-02 08:00:01.25,100,30,{}\n",
    r#"{"input_lens":[9,8],"output_lens":[2,1],"start_times":[5.5,5],"ttfts":[0.1,0.2],"itls":[[0.1],[]]}"#,
    r#"{"timestamp":20,"requests":[{"prompt":"Hi","prompt_length":90,"session_id":1},{"prompt":"So","session_id":1}]}"#,
    r#"{"tstamp":1772438400.5,"turns":["Why?",{"content":"And?"}]}"#,
];

#[rustfmt::skip]
const INSERTIONS: [&str; 24] = [
    "", "0", "-1", "-9223372036854775808", "18446744073709551615", "9999999", "1e308", "NaN", "null", "\"", "\\", "{",
    "}", "[", "]", ",", ";", ":", "/", ".", "\n", "\r", "é", "\0",
];

fn rows_of(bytes: &[u8]) -> Result<Vec<Row>> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let recording = Recording::open(&Settings { path: file.path().into(), ..Settings::default() })?;
    Ok(recording
        .entries()
        .filter_map(|entry| if let ReadResult::Row(row) = entry { Some(row) } else { None })
        .collect())
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_row_of_the_samples_is_read() {
    assert_eq!(
        SAMPLES.map(|sample| rows_of(sample.as_bytes()).unwrap().len()),
        [2, 3, 1, 2, 2, 3, 2, 1, 1, 2, 2, 1, 1, 1, 1, 2, 2, 2]
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn damage_gives_an_error_or_rows_in_order(
        sample in prop::sample::select(&SAMPLES[..]),
        edits in prop::collection::vec((any::<Index>(), 0..6_usize, prop::sample::select(&INSERTIONS[..])), 1..5),
        cut_zip in prop::option::weighted(0.1, any::<Index>()),
    ) {
        let mut bytes = sample.as_bytes().to_vec();
        for (position, removed, insertion) in edits {
            let start = position.index(bytes.len() + 1);
            bytes.splice(start..(start + removed).min(bytes.len()), insertion.bytes());
        }
        if let Some(cut) = cut_zip {
            bytes = gzipped(&bytes);
            bytes.truncate(cut.index(bytes.len()));
        }
        let rows = rows_of(&bytes).unwrap_or_default();
        prop_assert!(rows.is_sorted_by_key(|row| row.time));
        for row in rows {
            prop_assert!(crate::workload::total_tokens(&row.segments()) <= row.input);
        }
    }

    #[test]
    fn rows_survive_any_way_of_saving_them(
        mut written in prop::collection::vec((0..100_000_i64, 1..200_000_u32, 1..5000_u32), 1..30),
        separator in prop::sample::select(&[",", ";", "\t"][..]),
        line_end in prop::sample::select(&["\n", "\r\n", "\r", "\n\n"][..]),
        start in prop::sample::select(&["", "\u{feff}", "Export of Monday"][..]),
        (as_json, zipped) in any::<(bool, bool)>(),
    ) {
        let line = |(centis, input, output): &(i64, u32, u32)| match as_json {
            true => format!(r#"{{"arrived_at":{}e-2,"Num_Prefill_Tokens":{input},"num_decode_tokens":{output}}}"#, centis),
            false => {
                let mark = if separator == ";" { ',' } else { '.' };
                format!("{}{mark}{:02}{separator}{input}{separator}{output}", centis / 100, centis % 100)
            }
        };
        let header = if as_json { String::new() } else { ["Arrived At", "num_prefill_tokens", "NUM_DECODE_TOKENS"].join(separator) };
        let text = [start.to_owned(), header].into_iter().chain(written.iter().map(line)).collect::<Vec<_>>().join(line_end);
        let read = rows_of(&if zipped { gzipped(text.as_bytes()) } else { text.into_bytes() }).unwrap();
        written.sort_by_key(|(time, ..)| *time);
        let read: Vec<_> = read.iter().map(|row| (row.time.0 / 10_000_000, row.input, row.output)).collect();
        prop_assert_eq!(read, written);
    }
}
