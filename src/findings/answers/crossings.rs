//! The answer about thread and process boundaries.

use super::Writer;
use crate::findings::path::{Boundary, HandOff};
use crate::text::{counted, listed};
use crate::time::Nanos;

pub fn write(writer: &mut Writer) {
    for traced in &writer.findings.paths {
        let (engine, first, steady) =
            (&traced.engine, &traced.path.hand_offs.first_token, &traced.path.hand_offs.steady);
        let mut threads: Vec<(u32, u32)> = traced.path.calls.iter().map(|call| (call.pid, call.tid)).collect();
        threads.sort_unstable();
        threads.dedup();
        let processes = match threads.chunk_by(|a, b| a.0 == b.0).count() {
            1 => "one process".to_owned(),
            several => format!("{several} processes"),
        };
        let mut requests = writer.run.requests.iter();
        let request = requests.find(|row| *row.engine == *traced.engine && *row.request_id == *traced.path.request_id);
        let later = match request.and_then(|request| request.output_tokens) {
            Some(tokens) if tokens > 1 && !steady.is_empty() => {
                format!(", and each later token takes {}", crossed(&per_token(steady, tokens as usize - 1)))
            }
            _ => String::new(),
        };
        let threads = counted(threads.len(), "thread");
        writer.say(format!(
            "In {engine} a request runs on {threads} in {processes}. Its first token takes {}{later}.",
            crossed(first)
        ));
    }
    let unseen = writer.engines().filter(|engine| writer.findings.paths.iter().all(|traced| traced.engine != *engine));
    let unseen = listed(unseen);
    if !unseen.is_empty() {
        writer.caveat(format!("No probe followed a request through {unseen}."));
    }
}

/// The hand-offs of one later token. A route that every token takes twice is listed twice.
fn per_token(steady: &[HandOff], later_tokens: usize) -> Vec<HandOff> {
    let times = |hand_off: &HandOff| ((hand_off.count + later_tokens / 2) / later_tokens).max(1);
    steady.iter().flat_map(|hand_off| std::iter::repeat_n(hand_off.clone(), times(hand_off))).collect()
}

fn crossed(hand_offs: &[HandOff]) -> String {
    let between_processes = hand_offs.iter().filter(|hand_off| hand_off.crosses == Boundary::Process).count();
    let time = hand_offs.iter().fold(Nanos::ZERO, |sum, hand_off| sum + hand_off.median_ns);
    let which = if between_processes > 0 { format!("{between_processes} between processes, ") } else { String::new() };
    format!("{} ({which}{time} in all)", counted(hand_offs.len(), "hand-off"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(crosses: &str, count: usize) -> HandOff {
        let end = serde_json::json!({ "function": "f", "pid": 1, "tid": 1 });
        serde_json::from_value(serde_json::json!({
            "from": end, "to": end, "crosses": crosses, "through": "queue", "at_ns": 0,
            "count": count, "median_ns": 1_000_000, "min_ns": 1_000_000, "max_ns": 1_000_000,
        }))
        .unwrap()
    }

    #[test]
    fn a_route_taken_twice_for_each_token_counts_twice() {
        let steady = [route("process", 15), route("process", 30), route("thread", 16)];
        assert_eq!(crossed(&per_token(&steady, 15)), "4 hand-offs (3 between processes, 4 ms in all)");
    }
}
