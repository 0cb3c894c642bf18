//! The results of `vllm bench serve --save-result --save-detailed`, which have a list for each figure.

use serde_json::Value;

use super::cells::{CellValue, CommaMeaning};
use super::json::{Object, Objects, field};
use super::row::{Detail, ReadResult, ReadResults, Row};
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::model::{Format, Reading, TimeUnit};
use crate::time::Nanos;

pub fn is_result(object: &Object) -> bool {
    let has = |name| field(object, name).is_some();
    (has("input_lens") && has("output_lens")) || (has("total_input_tokens") && has("request_throughput"))
}

pub fn read(settings: &Settings, first: &Object, results: Objects) -> Result<(Reading, ReadResults)> {
    if list(first, "output_lens").is_empty() {
        let error = Error::file("read", &settings.path, "this result of `vllm bench` has only totals, and no requests");
        return Err(error.help("run `vllm bench serve` again with --save-result --save-detailed"));
    }
    // Older versions do not save when each request started.
    let has_times = !list(first, "start_times").is_empty();
    let time_unit = has_times.then_some(TimeUnit::S);
    let reading = Reading { format: Format::VllmBench, time_unit, block_tokens: None, has_times, has_messages: false };
    let entries = results.flat_map(move |parsed| match parsed {
        Ok((line, result)) => {
            let requests = 0..list(&result, "input_lens").len();
            requests.map(|request| ReadResult::of(line, row(line, &result, request, has_times))).collect()
        }
        Err(entry) => vec![entry],
    });
    Ok((reading, Box::new(entries)))
}

fn list<'a>(result: &'a Object, name: &str) -> &'a [Value] {
    field(result, name).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn seconds(value: &Value) -> Option<Nanos> {
    TimeUnit::S.read(CellValue::from_json(value)?, CommaMeaning::Unknown)
}

fn row(line: u64, result: &Object, request: usize, has_times: bool) -> std::result::Result<Row, String> {
    let item = |name| list(result, name).get(request);
    let tokens = |name| {
        let cell = item(name).and_then(CellValue::from_json).ok_or("is missing");
        cell.and_then(|cell| cell.tokens(CommaMeaning::Unknown)).map_err(|why| format!("an item of `{name}` {why}"))
    };
    let start = item("start_times").and_then(seconds);
    let time = if has_times { start.ok_or("an item of `start_times` is not a time")? } else { Nanos::ZERO };
    let first_token = item("ttfts").and_then(seconds).filter(|ttft| *ttft > Nanos::ZERO);
    let gaps = item("itls").and_then(Value::as_array);
    let last_token = first_token
        .zip(gaps)
        .and_then(|(first, gaps)| gaps.iter().try_fold(first, |time, gap| Some(time + seconds(gap)?)));
    let mut detail = Detail::default();
    detail.set_timing(first_token, last_token);
    Ok(Row { line, time, input: tokens("input_lens")?, output: tokens("output_lens")?, detail: Some(Box::new(detail)) })
}
