//! The answers about depth, cold start and capacity.

use super::writer::AnswerWriter;
use crate::findings::depth::{Depth, MeanAndSd};
use crate::report::wording::names::too_short;
use crate::text::{count, figure};
use crate::time::Nanos;

pub fn depth(writer: &mut AnswerWriter) {
    for engine in writer.engines() {
        let ours = || {
            writer
                .findings
                .depth()
                .iter()
                .filter(|depth| depth.engine == engine && depth.users.is_none_or(|users| users == 1))
        };
        let by_depth = |depth: &&Depth| depth.depth_tokens;
        let Some((shallow, deep)) = ours().min_by_key(by_depth).zip(ours().max_by_key(by_depth)) else { continue };
        let speed = |spread: Option<MeanAndSd>| spread.map_or("?".into(), |spread| figure(spread.mean));
        let at = |depth: &Depth| {
            let (reads, writes) = (speed(depth.prompt_tokens_per_s), speed(depth.output_tokens_per_s));
            format!("reads {reads} and writes {writes} tokens/s at depth {}", count(depth.depth_tokens))
        };
        let deeper = if deep.level == shallow.level { String::new() } else { format!(", and {}", at(deep)) };
        writer.say(format!("{engine} {}{deeper}.", at(shallow)));
        if ours().any(|depth| depth.depth_was_cached == Some(false)) {
            writer.caveat(format!(
                "{engine} did not always keep the depth cached, so its TTFT there includes computing it again."
            ));
        }
    }
}

pub fn cold_start(writer: &mut AnswerWriter) {
    for start in writer.findings.cold_start() {
        let time = |ms: Option<f64>| ms.map_or("?".into(), |ms| Nanos::from_secs(ms / 1e3).to_string());
        let ready =
            start.ready_s.map_or(String::new(), |ready| format!(" was ready after {}, and", Nanos::from_secs(ready)));
        let (first, next) = (time(start.first_request.ttft_ms), time(start.next_requests.ttft_ms));
        writer.say(format!(
            "{}{ready} took {first} to its first token, against {next} in the next requests.",
            start.engine
        ));
        if start.ready_s.is_none() {
            writer.caveat(format!("{} was already running, so it may have been warm.", start.engine));
        }
    }
}

pub fn capacity(writer: &mut AnswerWriter) {
    let all = writer.findings.capacity();
    let names = all.chunk_by(|a, b| a.name == b.name).count();
    for (position, capacity) in all.iter().enumerate() {
        if position == 0 || all[position - 1].name != capacity.name {
            writer.begin_case(&capacity.name, names);
        }
        let goodput = capacity
            .goodput_requests_per_s
            .filter(|goodput| *goodput > 0.0)
            .map(|goodput| format!(" ({} good requests/s)", figure(goodput)));
        let meets = capacity
            .passing_level
            .map(|level| format!("meets the SLO at {}{}", writer.named_load(level), goodput.unwrap_or_default()));
        let misses = capacity.failing_level.map(|level| {
            format!(
                "at {}: {}",
                writer.named_load(level),
                capacity.misses.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
            )
        });
        let verdict = match (meets, misses) {
            (Some(meets), Some(misses)) => format!("{meets}, and misses it {misses}"),
            (Some(meets), None) => format!("{meets}, the heaviest load tried"),
            (None, Some(misses)) => format!("misses the SLO already {misses}"),
            (None, None) => continue,
        };
        writer.say(format!("{} {verdict}.", capacity.engine));
        if capacity.rate_limited {
            writer.say(format!("That is the host's limit, and the capacity of {} itself is unknown.", capacity.engine));
        }
        let passing = capacity.passing_level.and_then(|level| writer.findings.result(&capacity.engine, level));
        if let Some((level, burst)) = passing.and_then(|result| Some((result.level, result.burst?))) {
            let load = writer.load(level);
            writer.say(format!(
                "That does not show that {} can sustain {load}: {}.",
                capacity.engine,
                too_short(burst)
            ));
        }
    }
}
