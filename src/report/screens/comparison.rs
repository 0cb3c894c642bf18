//! A comparison of two runs, for a terminal and as Markdown for a pull request.

use crate::findings::compare::{
    Absence, Change, ChangeVerdict, Comparison, Conclusion, LevelChanges, Measure, Obstacle, RunGap,
};
use crate::findings::gaps::PartTime;
use crate::model::load_name;
use crate::report::document::{Block, Cell, Document, NONE, Note, Section, Table, Tone};
use crate::report::sections::gaps::{MIN_SHARE, signed};
use crate::report::wording::comparison::ComparisonText;
use crate::report::wording::gaps::part_name;
use crate::report::wording::setup::Difference;
use crate::text::{clipped, counted, figure, percent};

const SAME_SETUP: &str = "No difference in the set-up was seen.";
const MAX_DIFFERENCES: usize = 30;
const MAX_VALUE_CHARS: usize = 200;

/// The conclusion comes last, next to the prompt.
pub fn for_terminal(text: &ComparisonText) -> Document {
    let differences = text.differences.iter().take(MAX_DIFFERENCES).map(|difference| {
        let [what, before, after] = difference_cells(difference);
        Block::Labelled(Tone::Faint.cell("  ·"), format!("{what}: {before} → {after}"))
    });
    let setup = match text.differences.is_empty() {
        true => Section::untitled([Block::Text(SAME_SETUP.into())]),
        false => Section::new("What differed", differences.chain(more_differences(text))),
    };
    let ending = Section::untitled(warnings(text).into_iter().chain([conclusion(&text.comparison)]));
    document(&text.comparison, vec![changes(&text.comparison), why(text), setup, ending])
}

/// The conclusion comes first, and only the tables with a regression are unfolded.
pub fn for_pull_request(text: &ComparisonText) -> Document {
    let rows = text.differences.iter().take(MAX_DIFFERENCES).map(|difference| difference_cells(difference).into());
    let table = Block::Table(Table::new().text(["", "before", "after"]).with_rows(rows));
    let setup = match text.differences.is_empty() {
        true => Block::Text(SAME_SETUP.into()),
        false => {
            let blocks = [table].into_iter().chain(more_differences(text)).collect();
            Block::Folded { name: "What differed".into(), is_open: true, blocks }
        }
    };
    let opening = Section::untitled([conclusion(&text.comparison)].into_iter().chain(warnings(text)));
    document(&text.comparison, vec![opening, changes(&text.comparison), why(text), Section::untitled([setup])])
}

fn why(text: &ComparisonText) -> Section {
    let mut blocks = Vec::new();
    for (RunGap { gap, .. }, explanation) in text.comparison.gaps.iter().zip(&text.explanations) {
        let row = |part: &PartTime| {
            [vec![part_name(part.name).to_owned()], signed(part.ms, gap.share_of(part)).into()].concat()
        };
        let rows = gap.parts.iter().filter(|part| gap.share_of(part).abs() >= MIN_SHARE).map(row);
        let table = Table::new().text([format!("Longer {}", gap.slower)]).figures(["ms", "share"]).with_rows(rows);
        blocks.extend([Block::Text(explanation.clone()), Block::Table(table)]);
    }
    Section::new("Where the time went", blocks)
}

fn document(comparison: &Comparison, mut sections: Vec<Section>) -> Document {
    sections.retain(|section| !section.is_empty());
    Document::new(format!("{} → {}", comparison.before, comparison.after), sections)
}

fn warnings(text: &ComparisonText) -> Option<Block> {
    Block::notes(text.warnings.iter().map(|warning| Note::warning(warning.clone(), None)))
}

fn changes(comparison: &Comparison) -> Section {
    let block = |pair: &LevelChanges| {
        let mut table = Table::new().text([""]).figures(["before", "after", "change", "95% interval"]).text([""]);
        for change in &pair.changes {
            let [name, before, after, relative, interval, verdict] = cells(pair, change);
            let tone = tone(change.verdict);
            let plain: [Cell; 3] = [name, before, after].map(Cell::from);
            table.push(plain.into_iter().chain([tone.cell(relative), Tone::Faint.cell(interval), tone.cell(verdict)]));
        }
        let is_open = comparison.results.len() == 1 || pair.is_worse();
        Block::Folded { name: title(pair), is_open, blocks: vec![Block::Table(table)] }
    };
    Section::untitled(comparison.results.iter().map(block))
}

fn title(pair: &LevelChanges) -> String {
    format!("{}, {}", pair.engine, pair.label)
}

fn conclusion(comparison: &Comparison) -> Block {
    match comparison.conclusion {
        Conclusion::Regression => Block::Labelled(Tone::Bad.cell("Regression:"), regression(comparison)),
        Conclusion::Inconclusive => Block::Labelled(Tone::Warning.cell("Inconclusive:"), inconclusive(comparison)),
        Conclusion::NoRegression => Block::Labelled(Tone::Strong.cell("No regression:"), no_regression(comparison)),
    }
}

/// Failures and stalls come first, since they distort all else.
fn largest<'a>(changes: &[(&'a LevelChanges, &'a Change)]) -> Option<(&'a LevelChanges, &'a Change)> {
    let harm = |change: &Change| {
        let size = if change.metric.is_rate() { change.before / change.after } else { change.after / change.before };
        (change.metric == Measure::FailedShare, change.metric.is_share(), size)
    };
    let order = |a: &Change, b: &Change| harm(a).partial_cmp(&harm(b)).unwrap_or(std::cmp::Ordering::Equal);
    changes.iter().copied().max_by(|a, b| order(a.1, b.1))
}

fn went(pair: &LevelChanges, change: &Change) -> String {
    let [name, before, after, relative, ..] = cells(pair, change);
    format!("{name} went from {before} to {after} ({relative}) on {}", title(pair))
}

fn regression(comparison: &Comparison) -> String {
    let mut sentences = Vec::new();
    let lost: Vec<_> = comparison.unmatched.iter().filter(|absent| absent.reason == Absence::LostAfter).collect();
    if let Some(first) = lost.first() {
        let others = if lost.len() > 1 { format!(", and {} more", lost.len() - 1) } else { String::new() };
        sentences.push(format!(
            "the second run planned and never measured {} at {}{others}.",
            first.engine,
            load_name(&first.label)
        ));
    }
    let worse: Vec<(&LevelChanges, &Change)> = comparison.that_are(ChangeVerdict::Worse).collect();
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
            Obstacle::Predicted => "Predicted figures are not evidence of one.",
            Obstacle::Unmatched => "The runs did not measure the same engines and levels.",
            Obstacle::DifferentRequests => "The runs sent different requests.",
            Obstacle::PartialRun => "A run stopped early.",
            Obstacle::SloMissed => "The second run misses an SLO that the first met.",
            Obstacle::RateLimited => "A host's rate limit refused requests, so the engine's own speed is unknown.",
            Obstacle::LessWork => "The second run had more short answers or unsent requests, so it did less work.",
        };
        sentences.push(sentence.into());
    }
    let open: Vec<(&LevelChanges, &Change)> = comparison.changes().filter(|(_, change)| change.may_be_worse).collect();
    if let Some((pair, change)) = largest(&open).filter(|_| !comparison.obstacles.contains(&Obstacle::Predicted)) {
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

fn cells(pair: &LevelChanges, change: &Change) -> [String; 6] {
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

fn tone(verdict: ChangeVerdict) -> Tone {
    match verdict {
        ChangeVerdict::Worse => Tone::Bad,
        ChangeVerdict::Better => Tone::Good,
        ChangeVerdict::TooFewSamples => Tone::Faint,
        ChangeVerdict::Same | ChangeVerdict::Unclear => Tone::Plain,
    }
}

fn difference_cells(Difference { what, before, after }: &Difference) -> [String; 3] {
    let value = |value: &Option<String>| clipped(value.as_deref().unwrap_or(NONE), MAX_VALUE_CHARS);
    [what.clone(), value(before), value(after)]
}

fn more_differences(text: &ComparisonText) -> Option<Block> {
    let more = text.differences.len().saturating_sub(MAX_DIFFERENCES);
    (more > 0).then(|| Block::Aside(format!("{more} more, which --json lists.")))
}
