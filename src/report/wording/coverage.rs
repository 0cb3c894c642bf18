//! What probes did not see, and why a probed function has no line.

use super::launches::name_levels;
use crate::findings::Findings;
use crate::findings::path::Call;
use crate::model::{Coverage, EngineRecord, LevelRole, Means};
use crate::text::{clipped, count, counted, listed};

const MAX_NAMED_FUNCTIONS: usize = 6;

pub const NO_PROBES: &str = "Nothing was probed in this run, so the engines' threads, functions and batches were not \
    seen, and causes are inferred. To see them, launch the engines from a lineup and add --probe.";

pub const BEYOND_PROBES: &str = "Probes time only the functions that abreast lists for each engine. What happens \
    inside one, such as the model's layers and kernels, is not broken down.";

/// The levels, functions and events that probes missed in one engine of a run that has probes.
pub fn gaps(findings: &Findings, engine: &EngineRecord) -> String {
    let Some(coverage) = engine.probes.as_ref().filter(|coverage| !coverage.found.is_empty()) else {
        let notes = engine.probes.as_ref().map_or(String::new(), |coverage| coverage.notes.join("; "));
        return if notes.is_empty() { "It was not probed.".into() } else { format!("It was not probed: {notes}.") };
    };
    let mut sentences = vec![levels(findings, engine), functions(coverage)];
    if coverage.events_lost > 0 {
        sentences.push(format!("Up to {} did not fit in the buffer.", counted(coverage.events_lost, "probed call")));
    }
    if !coverage.notes.is_empty() {
        sentences.push(format!("Note that {}.", coverage.notes.join("; ")));
    }
    sentences.join(" ")
}

fn levels(findings: &Findings, engine: &EngineRecord) -> String {
    let manifest = &findings.run.manifest;
    let was_followed = |level: &u32| {
        let mut probed = findings.probes.levels.iter();
        probed.any(|probed| probed.engine == engine.name && probed.level == *level && probed.requests > 0)
    };
    let played = findings.results().iter().filter(|result| result.engine == engine.name).map(|result| result.level);
    let measured = played.filter(|level| manifest.role(*level) != LevelRole::Calibration);
    let (followed, others): (Vec<u32>, Vec<u32>) = measured.partition(was_followed);
    match (followed.is_empty(), others.is_empty()) {
        (true, _) => "Probes followed none of its requests from start to end.".into(),
        (false, true) => "Probes followed requests at every level.".into(),
        (false, false) => format!(
            "Probes followed requests at {}, and none at {}, where causes are inferred.",
            name_levels(manifest, &followed),
            name_levels(manifest, &others)
        ),
    }
}

/// An optional function exists only in some versions, so its absence is no gap.
fn functions(coverage: &Coverage) -> String {
    let probed = counted(coverage.found.len(), "function");
    let missed = coverage.missed.iter().filter(|missed| !missed.optional);
    let missed = first_few(missed.map(|missed| format!("{} ({})", clipped(&missed.name, 80), missed.reason)).collect());
    match missed.is_empty() {
        true => format!("They timed {probed}, and missed none that they need."),
        false => format!("They timed {probed}, and missed {missed}."),
    }
}

fn first_few(mut names: Vec<String>) -> String {
    let more = names.split_off(names.len().min(MAX_NAMED_FUNCTIONS)).len();
    names.extend((more > 0).then(|| format!("{} more", count(more))));
    listed(names)
}

/// It is seen where the engine imports it, and has no file in the engine's source.
pub fn is_library_call(call: &Call, coverage: Option<&Coverage>) -> bool {
    let mut found = coverage.into_iter().flat_map(|coverage| &coverage.found);
    call.file.is_none() && found.any(|found| found.name == call.name && found.by == Means::Interposition)
}

/// None where every function has its line.
pub fn missing_lines(calls: &[Call], coverage: Option<&Coverage>) -> Option<String> {
    let without_line = calls.iter().filter(|call| call.line.is_none());
    let (library, own): (Vec<&Call>, Vec<&Call>) = without_line.partition(|call| is_library_call(call, coverage));
    let names = |calls: &[&Call]| {
        let mut names: Vec<String> = calls.iter().map(|call| call.name.clone()).collect();
        names.sort();
        names.dedup();
        first_few(names)
    };
    let mut sentences = Vec::new();
    if !own.is_empty() {
        sentences.push(match calls.iter().any(|call| call.line.is_some()) {
            true => format!(
                "There is no line for {}: the build's debug info has none, and no single definition was found in the source.",
                names(&own)
            ),
            false => "No function has a line, because this build has no debug info and its source folder was not found. \
                      Build it with -g1, or set source in the lineup to that folder."
                .into(),
        });
    }
    if !library.is_empty() {
        sentences
            .push(format!("Calls into a system library have no line in the engine's source: {}.", names(&library)));
    }
    (!sentences.is_empty()).then(|| sentences.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Work;
    use crate::time::Nanos;

    fn call(name: &str, line: Option<u32>) -> Call {
        Call {
            name: name.into(),
            file: Some("server.cpp".into()),
            line,
            link: None,
            pid: 1,
            tid: 1,
            process: None,
            thread: None,
            stage: Work::Wait,
            blocks: false,
            depth: 0,
            at_ns: Nanos::ZERO,
            first_ns: Nanos::ZERO,
            calls: 1,
            total_ns: Nanos::ZERO,
        }
    }

    #[test]
    fn a_build_without_lines_gets_a_remedy_and_a_single_function_without_one_is_named() {
        let said = |first, second| missing_lines(&[call("first", first), call("second", second)], None);
        assert_eq!(said(Some(1), Some(2)), None);
        assert!(said(None, None).unwrap().contains("-g1"));
        let one = said(Some(1), None).unwrap();
        assert!(one.contains("second") && !one.contains("first") && !one.contains("-g1"), "{one}");
    }
}
