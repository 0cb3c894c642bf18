//! A comparison of two runs, for a terminal and as Markdown for a pull request.

use anstyle::Style;

use super::grid::{BOLD, DIM, GREEN, Grid, RED, YELLOW, paragraph, styled};
use super::sheets::markdown_text as escaped;
use crate::findings::compare::{
    Absence, Change, ChangeVerdict, Comparison, Conclusion, Difference, Measure, Obstacle, Pair,
};
use crate::text::{clipped, counted, figure, percent, printable};

const COLUMNS: [&str; 6] = ["", "before", "after", "change", "95% interval", ""];
const SAME_SETUP: &str = "No difference in the set-up was seen.";
const MAX_DIFFERENCES: usize = 30;
const MAX_VALUE_CHARS: usize = 200;

pub fn screen(comparison: &Comparison) -> String {
    let mut grid = Grid::new(1);
    for pair in &comparison.results {
        grid.heading([title(pair)].into_iter().chain(COLUMNS[1..].iter().map(|name| name.to_string())));
        for change in &pair.changes {
            let (style, [name, before, after, relative, interval, verdict]) =
                (style(change.verdict), cells(pair, change));
            let plain = Style::new();
            grid.styled_row([
                (plain, name),
                (plain, before),
                (plain, after),
                (style, relative),
                (DIM, interval),
                (style, verdict),
            ]);
        }
        grid.blank();
    }
    let mut text =
        format!("{}\n\n{}", styled(BOLD, &format!("{} → {}", comparison.before, comparison.after)), grid.render());
    text += &styled(BOLD, if comparison.differences.is_empty() { SAME_SETUP } else { "What differed" });
    text += "\n";
    for [what, before, after] in differences(comparison) {
        text += &paragraph("  · ", DIM, &format!("{what}: {before} → {after}"));
    }
    text += "\n";
    text.extend(comparison.warnings.iter().map(|warning| paragraph("warning: ", YELLOW, warning)));
    let (lead, rest) = conclusion(comparison);
    let style = match comparison.conclusion {
        Conclusion::Regression => RED,
        Conclusion::Inconclusive => YELLOW,
        Conclusion::NoRegression => BOLD,
    };
    text + &paragraph(&format!("{lead} "), style, &rest)
}

/// The conclusion comes first, and only the tables with a regression are unfolded.
pub fn markdown(comparison: &Comparison) -> String {
    let row = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let folded = |is_open: bool, summary: &str, body: String| {
        let summary = maud::html! { summary { (printable(summary)) } }.into_string();
        format!("\n<details{}>{summary}\n\n{body}\n</details>\n", if is_open { " open" } else { "" })
    };
    let (lead, rest) = conclusion(comparison);
    let mut text = format!(
        "### {} → {}\n\n**{lead}** {}\n",
        escaped(&comparison.before),
        escaped(&comparison.after),
        escaped(&rest)
    );
    text.extend(comparison.warnings.iter().map(|warning| format!("\n> **Warning:** {}\n", escaped(warning))));
    for pair in &comparison.results {
        let is_worse = |change: &Change| change.verdict == ChangeVerdict::Worse;
        let rows = pair.changes.iter().map(|change| {
            row(&cells(pair, change)
                .map(|cell| if is_worse(change) && !cell.is_empty() { format!("**{cell}**") } else { cell }))
        });
        let table = row(&COLUMNS.map(String::from)) + "|---|--:|--:|--:|--:|---|\n" + &rows.collect::<String>();
        text += &folded(comparison.results.len() == 1 || pair.is_worse(), &title(pair), table);
    }
    if comparison.differences.is_empty() {
        return format!("{text}\n{SAME_SETUP}\n");
    }
    let rows: String = differences(comparison).map(|cells| row(&cells.map(|cell| escaped(&cell)))).collect();
    text + &folded(true, "What differed", format!("| | before | after |\n|---|---|---|\n{rows}"))
}

fn title(pair: &Pair) -> String {
    format!("{}, {}", pair.engine, pair.label)
}

fn conclusion(comparison: &Comparison) -> (&'static str, String) {
    match comparison.conclusion {
        Conclusion::Regression => ("Regression:", regression(comparison)),
        Conclusion::Inconclusive => ("Inconclusive:", inconclusive(comparison)),
        Conclusion::NoRegression => ("No regression:", no_regression(comparison)),
    }
}

/// Failures and stalls come first, since they distort all else.
fn largest<'a>(changes: &[(&'a Pair, &'a Change)]) -> Option<(&'a Pair, &'a Change)> {
    let harm = |change: &Change| {
        let size = if change.metric.is_rate() { change.before / change.after } else { change.after / change.before };
        (change.metric == Measure::FailedShare, change.metric.is_share(), size)
    };
    let order = |a: &Change, b: &Change| harm(a).partial_cmp(&harm(b)).unwrap_or(std::cmp::Ordering::Equal);
    changes.iter().copied().max_by(|a, b| order(a.1, b.1))
}

fn went(pair: &Pair, change: &Change) -> String {
    let [name, before, after, relative, ..] = cells(pair, change);
    format!("{name} went from {before} to {after} ({relative}) on {}", title(pair))
}

fn regression(comparison: &Comparison) -> String {
    let mut sentences = Vec::new();
    let lost: Vec<_> = comparison.unmatched.iter().filter(|absent| absent.reason == Absence::LostAfter).collect();
    if let Some(first) = lost.first() {
        let others = if lost.len() > 1 { format!(", and {} more", lost.len() - 1) } else { String::new() };
        sentences
            .push(format!("the second run planned and never measured {} at {}{others}.", first.engine, first.label));
    }
    let worse: Vec<(&Pair, &Change)> = comparison.that_are(ChangeVerdict::Worse).collect();
    sentences.extend(largest(&worse).map(|(pair, change)| went(pair, change) + "."));
    if worse.len() > 1 {
        sentences.push(format!("{} are worse in all.", counted(worse.len(), "figure")));
    }
    sentences.join(" ")
}

fn inconclusive(comparison: &Comparison) -> String {
    let mut sentences =
        vec![format!("a regression of more than {} cannot be ruled out.", percent(comparison.threshold))];
    for obstacle in &comparison.obstacles {
        let sentence = match obstacle {
            Obstacle::Unmatched => "The runs did not measure the same engines and levels.",
            Obstacle::DifferentRequests => "The runs sent different requests.",
            Obstacle::PartialRun => "A run stopped early.",
            Obstacle::SloMissed => "The second run misses an SLO that the first met.",
            Obstacle::LessWork => "The second run had more short answers or unsent requests, so it did less work.",
        };
        sentences.push(sentence.into());
    }
    let open: Vec<(&Pair, &Change)> = comparison.changes().filter(|(_, change)| change.may_be_worse).collect();
    if let Some((pair, change)) = largest(&open) {
        let why = match (change.verdict, change.interval) {
            (ChangeVerdict::TooFewSamples, _) => "with too few requests for an interval",
            (_, None) => "with a growing queue that allows no interval",
            _ => &format!("with an interval of {}", cells(pair, change)[4]),
        };
        sentences.push(format!("{}, {why}.", went(pair, change)));
        sentences
            .push(format!("{} may be worse; lengthen the windows, or add repeats.", counted(open.len(), "figure")));
    }
    sentences.join(" ")
}

fn no_regression(comparison: &Comparison) -> String {
    let mut text = format!("nothing is worse by more than {}.", percent(comparison.threshold));
    let better = comparison.that_are(ChangeVerdict::Better).count();
    if better > 0 {
        text += &format!(" {} got better.", counted(better, "figure"));
    }
    let unjudged = comparison.changes().filter(|(_, change)| change.interval.is_none() && !change.metric.is_share());
    let unjudged = unjudged.count();
    if unjudged > 0 {
        text += &format!(" That leaves out {} without an interval.", counted(unjudged, "latency figure"));
    }
    text
}

fn cells(pair: &Pair, change: &Change) -> [String; 6] {
    let name = match change.metric {
        Measure::OutputTokensPerS => "Output tokens/s",
        Measure::InputTokensPerS => "Input tokens/s",
        Measure::RequestsPerS => "Requests/s",
        Measure::TtftP50Ms => "TTFT p50 (ms)",
        Measure::TtftP95Ms => "TTFT p95 (ms)",
        Measure::TpotP50Ms => "TPOT p50 (ms)",
        Measure::TpotP95Ms => "TPOT p95 (ms)",
        Measure::EndToEndP50Ms => "End to end p50 (ms)",
        Measure::EndToEndP95Ms => "End to end p95 (ms)",
        Measure::FailedShare if pair.unanswered == (0, 0) => "Failed",
        Measure::FailedShare => "Failed or unanswered",
        Measure::StalledShare => "Time stalled",
    };
    let (value, unit): (fn(f64) -> String, _) = if change.metric.is_share() { (percent, " pt") } else { (figure, "%") };
    let signed = |share: f64| match (share * 1e3).round() / 10.0 {
        0.0 => "0.0".to_owned(),
        large @ 100.0.. => format!("+{}", figure(large)),
        small => format!("{small:+.1}"),
    };
    let interval = change.interval.map(|(low, high)| format!("{} to {}{unit}", signed(low), signed(high)));
    let verdict = match change.verdict {
        ChangeVerdict::Worse => "worse",
        ChangeVerdict::Better => "better",
        ChangeVerdict::Unclear => "unclear",
        ChangeVerdict::Same | ChangeVerdict::TooFewSamples => "",
    };
    let no_interval = match change.verdict {
        ChangeVerdict::TooFewSamples => "too few samples",
        _ if change.metric.is_share() => "",
        _ => "queue growing",
    };
    let relative = signed(change.change) + unit;
    [
        name.into(),
        value(change.before),
        value(change.after),
        relative,
        interval.unwrap_or(no_interval.into()),
        verdict.into(),
    ]
}

fn style(verdict: ChangeVerdict) -> Style {
    match verdict {
        ChangeVerdict::Worse => RED,
        ChangeVerdict::Better => GREEN,
        ChangeVerdict::TooFewSamples => DIM,
        ChangeVerdict::Same | ChangeVerdict::Unclear => Style::new(),
    }
}

fn differences(comparison: &Comparison) -> impl Iterator<Item = [String; 3]> {
    let value = |value: &Option<String>| clipped(value.as_deref().unwrap_or("–"), MAX_VALUE_CHARS);
    let shown = comparison.differences.iter().take(MAX_DIFFERENCES);
    let more = comparison.differences.len().checked_sub(MAX_DIFFERENCES).filter(|more| *more > 0);
    shown
        .map(move |Difference { what, before, after }| [what.clone(), value(before), value(after)])
        .chain(more.map(|more| [format!("{more} more, which --json lists"), "…".into(), "…".into()]))
}
