//! The answers on why one engine is slower, and on what bounds each.

use super::writer::AnswerWriter;
use crate::findings::Findings;
use crate::findings::gaps::Gap;
use crate::findings::roofline::{Bound, Roofline};
use crate::report::wording::gaps::{GapText, Side, describe};
use crate::text::{listed, percent};

/// At one level, the slowest of a larger lineup.
const MAX_ENGINES: usize = 3;

/// With less of its peak, it is the engine's code that limits a step, and not the device.
const NEAR_PEAK: f64 = 0.5;

/// The gaps that are put into words: for each case, those of its lightest and its heaviest load that has one. A study
/// has passes of its own for this.
pub fn told(findings: &Findings) -> Vec<&Gap> {
    let manifest = &findings.run.manifest;
    let mut gaps: Vec<&Gap> = findings.gaps().iter().collect();
    let in_sweeps: Vec<u32> = findings.scaling().iter().flat_map(|scaling| scaling.levels.iter().copied()).collect();
    gaps.retain(|gap| in_sweeps.is_empty() || in_sweeps.contains(&gap.level));
    let place = manifest.order_by_load();
    gaps.sort_by(|a, b| place(a.level).cmp(&place(b.level)).then(b.slower_ms.total_cmp(&a.slower_ms)));
    let case = |gap: &Gap| manifest.level(gap.level).map(|level| (&level.experiment, &level.case));
    let mut told: Vec<&Gap> = Vec::new();
    for of_case in gaps.chunk_by(|a, b| case(a) == case(b)) {
        let levels: Vec<&[&Gap]> = of_case.chunk_by(|a, b| a.level == b.level).collect();
        let lightest = levels.first().filter(|gaps| levels.len() > 1 && gaps.len() == 1);
        told.extend(lightest.into_iter().chain(levels.last()).flat_map(|gaps| gaps.iter().take(MAX_ENGINES)));
    }
    let with_operators = |gap| findings.gaps().iter().find(|other| Gap::is_repeated_by(gap, other, &findings.run));
    told.into_iter().map(|gap| with_operators(gap).unwrap_or(gap)).collect()
}

pub fn text_of(writer: &AnswerWriter, gap: &Gap) -> Option<GapText> {
    let side = |engine: &str| Side::of(writer.findings, engine, gap.level);
    Some(describe(gap, &writer.at(gap.level), &side(&gap.slower)?, &side(&gap.faster)?))
}

pub fn why(writer: &mut AnswerWriter) {
    let texts: Vec<GapText> = told(writer.findings).into_iter().filter_map(|gap| text_of(writer, gap)).collect();
    let mut advice = Vec::new();
    for text in texts {
        writer.say(text.sentences.join(" "));
        advice.extend(text.advice.filter(|new| !advice.contains(new)));
        text.caveats.into_iter().for_each(|caveat| writer.caveat(caveat));
    }
    writer.say_all(advice);
}

pub fn bounds(writer: &mut AnswerWriter) {
    let place = writer.run.manifest.order_by_load();
    let mut without_peak = Vec::new();
    for engine in writer.engines() {
        let mut own: Vec<&Roofline> =
            writer.findings.rooflines().iter().filter(|found| found.engine == engine).collect();
        own.sort_by_key(|found| place(found.level));
        for found in own.first().into_iter().chain(own.last().filter(|_| own.len() > 1)) {
            writer.say(format!("{}, {}", writer.at(found.level), bound(found)));
        }
        if own.iter().any(|found| found.peak_reached.is_some_and(|reached| reached < NEAR_PEAK)) {
            writer.caveat(
                "Far below a peak, the kernels or the number of threads set the speed, and not the device.".into(),
            );
        }
        if own.iter().any(|found| found.peak_gflop_s.is_none() || found.peak_gb_s.is_none()) {
            without_peak.push(engine);
        }
    }
    if !without_peak.is_empty() {
        writer.caveat(format!(
            "The peaks of {}'s device are not known: give `peak_tflop_s` and `memory_bandwidth_gb_s` in the lineup.",
            listed(without_peak)
        ));
    }
}

fn bound(found: &Roofline) -> String {
    let (engine, server) = (&found.engine, percent(found.server_share));
    let (limit, share, peak) = match found.bound {
        Some(Bound::Memory) => ("memory", found.memory_share, "bandwidth"),
        Some(Bound::Arithmetic) => ("arithmetic", found.arithmetic_share, "arithmetic"),
        Some(Bound::Server) => {
            return format!("{engine} is bound by the server: {server} of its time is in no operator.");
        }
        None => {
            return format!(
                "{server} of {engine}'s time is in no operator. Whether memory or arithmetic bounds the rest is not known."
            );
        }
    };
    let reached = found.peak_reached.unwrap_or(0.0);
    let remark = match reached {
        1.05.. if limit == "memory" => ", which is possible where the weights fit in a cache",
        1.05.. => ", which is possible with narrower numbers than those of the peak",
        _ => "",
    };
    format!(
        "{engine} is bound by {limit} for {} of its time, at {} of the peak {peak}{remark}. The server takes {server}.",
        percent(share),
        percent(reached)
    )
}
