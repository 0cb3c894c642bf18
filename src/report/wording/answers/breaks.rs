//! The part of the answer about reuse that is the client's doing, and would be the same on any engine.

use super::writer::AnswerWriter;
use crate::findings::reuse::{ClientBreaks, MendGain};
use crate::model::BreakKind;
use crate::report::wording::cache_breaks::{COMPARE, break_sentence, no_break_sentence, remedy};
use crate::text::{count, counted, figure, listed};
use crate::time::Nanos;

/// Returns whether it named any break.
pub fn write(writer: &mut AnswerWriter) -> bool {
    let cases = writer.findings.cache_breaks();
    for case in cases {
        let name = writer.run.manifest.level(case.level).and_then(|level| level.case.as_deref());
        writer.begin_case(name.unwrap_or("the recording"), cases.len());
        write_case(writer, case);
    }
    writer.end_cases();
    cases.iter().any(|case| !case.breaks.kinds.is_empty())
}

fn write_case(writer: &mut AnswerWriter, case: &ClientBreaks) {
    let breaks = &case.breaks;
    if breaks.kinds.is_empty() {
        return writer.say(no_break_sentence(breaks));
    }
    for total in &breaks.kinds {
        writer.say(format!("{} {}", break_sentence(total, breaks.follow_ups), remedy(total.kind)));
    }
    let recording = writer.run.manifest.level(case.level).and_then(|level| level.recording.as_ref());
    if recording.is_some_and(|recording| recording.first_rows.is_some()) {
        writer
            .caveat("The cache breaks are those of the planned requests, and the window may have ended sooner.".into());
    }
    if !case.mended.is_empty() {
        let has_several_loads = case.mended.iter().any(|gain| gain.level != case.level);
        for gain in &case.mended {
            let load = if has_several_loads { format!(" at {}", writer.named_load(gain.level)) } else { String::new() };
            writer.say(gain_sentence(gain, &load));
        }
        return;
    }
    let time = |ms: f64| Nanos::from_secs(ms / 1e3);
    let costs = listed(case.costs.iter().map(|cost| format!("{} on {}", time(cost.estimated_lost_ms), cost.engine)));
    if !costs.is_empty() {
        writer.say(format!("At this run's prefill speeds, those tokens take an estimated {costs}."));
    }
    if breaks.kinds.iter().any(|total| total.kind != BreakKind::HistoryCompacted) {
        writer.say(format!("To measure the gain of mending this, add {COMPARE}."));
    }
}

fn gain_sentence(gain: &MendGain, load: &str) -> String {
    // The requests that fail are the longest, which lose the most to a break.
    if gain.left_out_requests * 10 > gain.requests {
        return format!(
            "The gain of mending them is not known for {}{load}: {} of {} did not complete both with the breaks and mended.",
            gain.engine,
            count(gain.left_out_requests),
            counted(gain.left_out_requests + gain.requests, "request")
        );
    }
    let (before, after) = gain.mean_ttft_ms;
    let tokens = gain.computed_tokens.map_or(String::new(), |(before, after)| {
        format!(" computed {} in place of {}, and", counted(after, "prompt token"), count(before))
    });
    let doubt = match gain.margin_ms {
        Some(margin) if (before - after).abs() > margin => "",
        _ => " That difference in time is within the noise; add repeats to narrow it.",
    };
    format!(
        "With the breaks mended, {}{load}{tokens} had a mean TTFT of {} ms in place of {} ms, over {}.{doubt}",
        gain.engine,
        figure(after),
        figure(before),
        counted(gain.requests, "request")
    )
}
