//! A comparison of two runs with its warnings and its differences in set-up, as `compare --json` prints it.

use serde::Serialize;

use super::gaps::{self, Side};
use super::setup::{self, Difference};
use super::warnings;
use crate::error::{Error, Result};
use crate::findings::Findings;
use crate::findings::compare::{Absence, Comparison, Confounder, RunGap, Unmatched, relevant_warnings};
use crate::model::{Run, load_name};
use crate::text::{counted, listed};

const NO_REPEATS: &str = "an engine's speed can differ from one start to the next, which these intervals leave out; \
                          to count that as noise, run both with --set window.repeats=3";

#[derive(Serialize)]
pub struct ComparisonText {
    #[serde(flatten)]
    pub comparison: Comparison,
    pub differences: Vec<Difference>,
    pub warnings: Vec<String>,
    /// For each of the gaps.
    pub explanations: Vec<String>,
}

impl ComparisonText {
    pub fn of(before: &Findings, after: &Findings, threshold: f64) -> Result<ComparisonText> {
        let comparison =
            Comparison::of(before, after, threshold).ok_or_else(|| nothing_in_common(&before.run, &after.run))?;
        let (old, new) = (&before.run.manifest, &after.run.manifest);
        let differences = setup::differences(old, new, &comparison.matched_engines, &comparison.matched_levels);
        let mut warnings = confounders(&comparison.confounders);
        warnings.extend(left_out(&comparison.unmatched));
        warnings.extend(carried_over(before, after));
        if comparison.is_worse_without_repeats {
            warnings.push(NO_REPEATS.into());
        }
        let explanations = comparison.gaps.iter().filter_map(|gap| explanation(gap, before, after)).collect();
        Ok(ComparisonText { comparison, differences, warnings, explanations })
    }
}

fn explanation(found: &RunGap, before: &Findings, after: &Findings) -> Option<String> {
    let [(old_engine, old_level), (new_engine, new_level)] = &found.sides;
    let first = Side::of(before, old_engine, *old_level)?.named("the first run");
    let second = Side::of(after, new_engine, *new_level)?.named("the second run");
    let (slower, faster) = if found.is_after_slower { (second, first) } else { (first, second) };
    let text =
        gaps::describe(&found.gap, &format!("For {} at {}", found.engine, load_name(&found.label)), &slower, &faster);
    let advice = text.advice.filter(|_| found.is_after_slower);
    Some(
        [text.sentences, Vec::from_iter(advice), text.caveats]
            .concat()
            .iter()
            .map(|it| capitalized(it))
            .collect::<Vec<_>>()
            .join(" "),
    )
}

/// The runs' names may begin a sentence.
fn capitalized(sentence: &str) -> String {
    sentence.strip_prefix("the ").map_or_else(|| sentence.to_owned(), |rest| format!("The {rest}"))
}

fn confounders(confounders: &[Confounder]) -> Vec<String> {
    let mut reasons = Vec::new();
    let mut warnings = Vec::new();
    for confounder in confounders {
        match confounder {
            Confounder::Requests => reasons.push("their workloads sent different requests"),
            Confounder::Model => reasons.push("an engine served another model"),
            Confounder::Hardware => reasons.push("they ran on different hardware"),
            Confounder::Schedule => reasons.push("they differ in --mode, or in how many engines ran at once"),
            Confounder::OnlyOneSimulated => reasons.push("only one is simulated"),
            Confounder::HiddenVariables(names) => {
                warnings.push(format!(
                    "the values of {} are not stored, so a change in them cannot be seen",
                    listed(names)
                ));
            }
            Confounder::Slots { label, predicted, measured } => warnings.push(format!(
                "at {}, the prediction is of {} and the measurement had {measured}, which is part of the error there; \
                 predict it again and add --with slots={measured}",
                load_name(label),
                counted(*predicted, "slot")
            )),
            Confounder::SameSalt => {
                warnings.push(
                    "both had the same --salt, so an engine that stayed up may have had the prompts cached".into(),
                );
            }
        }
    }
    if !reasons.is_empty() {
        let reasons = listed(reasons);
        warnings.insert(0, format!("the runs are not comparable: {reasons}, so a change may be due to that alone"));
    }
    warnings
}

fn left_out(unmatched: &[Unmatched]) -> Vec<String> {
    let reasons = [
        (Absence::LostAfter, "planned after, and never measured"),
        (Absence::OnlyBefore, "measured only before, and so not compared"),
        (Absence::OnlyAfter, "measured only after, and so not compared"),
        (Absence::InNeither, "planned in both runs, and measured in neither"),
    ];
    let warning = |(reason, wording): (Absence, &str)| {
        let absent = unmatched.iter().filter(|absent| absent.reason == reason);
        let names: Vec<String> =
            absent.map(|absent| format!("{} at {}", absent.engine, load_name(&absent.label))).collect();
        match names.len() {
            0 => None,
            1..=4 => Some(format!("{wording}: {}", names.join("; "))),
            count => Some(format!("{wording}: {}; and {} more", names[..3].join("; "), count - 3)),
        }
    };
    reasons.into_iter().filter_map(warning).collect()
}

/// A warning that only one of the runs has says which.
fn carried_over(before: &Findings, after: &Findings) -> Vec<String> {
    let [first, second] = match [before, after].map(|findings| findings.run.manifest.prediction.is_some()) {
        [true, false] => ["in the prediction", "in the measurement"],
        [false, true] => ["in the measurement", "in the prediction"],
        _ => ["before", "after"],
    };
    let [before, after] = [before, after].map(|findings| {
        let manifest = &findings.run.manifest;
        let texts = warnings::describe(&relevant_warnings(findings), manifest);
        texts.iter().map(|warning| warning.sentence(manifest)).collect::<Vec<_>>()
    });
    let mut all = Vec::new();
    for warning in &before {
        all.push(if after.contains(warning) { warning.clone() } else { format!("{first}, {warning}") });
    }
    all.extend(after.iter().filter(|warning| !before.contains(warning)).map(|warning| format!("{second}, {warning}")));
    all
}

fn nothing_in_common(before: &Run, after: &Run) -> Error {
    let contents = |run: &Run| {
        let engines = listed(run.manifest.engines.iter().map(|engine| &engine.name));
        let levels = listed(run.manifest.levels.iter().take(6).map(|level| &level.label));
        format!("{} has {engines} at {levels}", run.path.display())
    };
    Error::input(format!(
        "no engine was measured at the same level in both runs: {}; {}",
        contents(before),
        contents(after)
    ))
    .help("run the same workload in both, and give the engines the same names, as in --engine NAME=URL")
}
