//! A comparison of two runs, for a terminal and as Markdown for a pull request.

use anstyle::Style;

use super::grid::{BOLD, DIM, GREEN, Grid, RED, YELLOW, paragraph, styled};
use super::sheets::markdown_text as escaped;
use crate::findings::compare::{Change, Comparison, Difference, Measure, Pair, Verdict};
use crate::text::{clipped, counted, figure, percent, printable};

const COLUMNS: [&str; 6] = ["", "before", "after", "change", "95% interval", ""];
const SAME_SETUP: &str = "No difference in the set-up was seen.";
const MOST_DIFFERENCES: usize = 30;
const LONGEST_VALUE: usize = 200;

pub fn screen(comparison: &Comparison) -> String {
    let mut grid = Grid::new(1);
    for pair in &comparison.results {
        grid.heading([title(pair)].into_iter().chain(COLUMNS[1..].iter().map(|name| name.to_string())));
        for change in &pair.changes {
            let (style, [name, before, after, relative, interval, verdict]) = (style(change.verdict), cells(change));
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
    text + &paragraph(&format!("{lead} "), if comparison.regression { RED } else { BOLD }, &rest)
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
        let is_worse = |change: &Change| change.verdict == Verdict::Worse;
        let rows = pair.changes.iter().map(|change| {
            row(&cells(change)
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
    let (threshold, number) = (percent(comparison.threshold), |verdict| comparison.that_are(verdict).count());
    let mut worse: Vec<(&Pair, &Change)> = comparison.that_are(Verdict::Worse).collect();
    // Failures come first, since they distort all else.
    let harm = |change: &Change| if change.metric == Measure::FailedShare { f64::MAX } else { change.change.abs() };
    worse.sort_by(|(_, a), (_, b)| harm(b).total_cmp(&harm(a)));
    if let Some((pair, change)) = worse.first() {
        let [name, before, after, relative, ..] = cells(change);
        let others = if worse.len() > 1 {
            format!(" {} are worse in all.", counted(worse.len(), "figure"))
        } else {
            String::new()
        };
        return (
            "Regression:",
            format!("{name} went from {before} to {after} ({relative}) on {}.{others}", title(pair)),
        );
    }
    let all = comparison.results.iter().flat_map(|pair| &pair.changes);
    if all.filter(|change| change.metric != Measure::FailedShare).all(|change| change.verdict == Verdict::TooFewSamples)
    {
        return ("Cannot tell:", "the runs have too few requests for any interval; lengthen their windows.".into());
    }
    let mut rest = format!("nothing is worse by more than {threshold} beyond noise.");
    if number(Verdict::Better) > 0 {
        rest += &format!(" {} got better.", counted(number(Verdict::Better), "figure"));
    }
    if number(Verdict::Unclear) > 0 {
        let unclear = counted(number(Verdict::Unclear), "figure");
        rest += &format!(
            " {unclear} moved by more, but noise may account for it; longer windows or more repeats would tell."
        );
    }
    ("No regression:", rest)
}

fn cells(change: &Change) -> [String; 6] {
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
        Measure::FailedShare => "Failed",
    };
    let (value, unit): (fn(f64) -> String, _) =
        if change.metric == Measure::FailedShare { (percent, " pt") } else { (figure, "%") };
    let signed = |share: f64| match (share * 1e3).round() / 10.0 {
        0.0 => "0.0".to_owned(),
        large @ 100.0.. => format!("+{}", figure(large)),
        small => format!("{small:+.1}"),
    };
    let interval = change.interval.map(|(low, high)| format!("{} to {}{unit}", signed(low), signed(high)));
    let verdict = match change.verdict {
        Verdict::Worse => "worse",
        Verdict::Better => "better",
        Verdict::Unclear => "unclear",
        Verdict::Same | Verdict::TooFewSamples => "",
    };
    let relative = signed(change.change) + unit;
    [
        name.into(),
        value(change.before),
        value(change.after),
        relative,
        interval.unwrap_or("too few samples".into()),
        verdict.into(),
    ]
}

fn style(verdict: Verdict) -> Style {
    match verdict {
        Verdict::Worse => RED,
        Verdict::Better => GREEN,
        Verdict::TooFewSamples => DIM,
        Verdict::Same | Verdict::Unclear => Style::new(),
    }
}

fn differences(comparison: &Comparison) -> impl Iterator<Item = [String; 3]> {
    let value = |value: &Option<String>| clipped(value.as_deref().unwrap_or("–"), LONGEST_VALUE);
    let shown = comparison.differences.iter().take(MOST_DIFFERENCES);
    let more = comparison.differences.len().checked_sub(MOST_DIFFERENCES).filter(|more| *more > 0);
    shown
        .map(move |Difference { what, before, after }| [what.clone(), value(before), value(after)])
        .chain(more.map(|more| [format!("{more} more, which --json lists"), "…".into(), "…".into()]))
}
