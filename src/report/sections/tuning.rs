//! A tuning's tables and charts: the final round, what each flag was worth, and the trials.

use crate::findings::Findings;
use crate::findings::latency::Latency;
use crate::findings::stats::Z_95;
use crate::findings::tuning::MIN_REPEATS;
use crate::model::{Entrant, FlagWorth, Objective, TrialFigures, Tuning, TuningTrial, WorthBasis};
use crate::report::chart::{Axis, Chart, Colour, Line, Lines, PlottedValue, Point};
use crate::report::document::{Block, NONE, Table};
use crate::report::wording::answers::setting_name;
use crate::report::wording::names::times;
use crate::text::{count, counted, figure, listed, percent};

/// For a terminal, which has no room for the trials.
pub fn summary(findings: &Findings) -> Vec<Block> {
    let Some((tuning, tuned)) = findings.run.manifest.tuning.as_ref().zip(findings.tuned()) else { return Vec::new() };
    let mut blocks = Vec::new();
    if let Some(command) = tuning.trial(tuned.trial).and_then(|trial| trial.command.clone()) {
        blocks.extend([
            Block::Text("tuned.toml is a lineup with these settings. Their command is:".into()),
            Block::Verbatim(command),
        ]);
        blocks.extend(context_limit(findings, tuning, tuned.trial).map(Block::Text));
    }
    let winner = entrants(tuning).iter().find(|entrant| Some(&entrant.name) == tuned.winner.as_ref());
    // A single flag is worth the whole gain, which the final round knows better.
    let flags = winner.map(|entrant| &entrant.worth[..]).filter(|flags| flags.len() > 1);
    let noise = tuned.gains.iter().filter_map(|gain| gain.log_deviation).reduce(f64::max);
    let tables = [final_round(findings, tuning), worth(flags.unwrap_or_default(), noise.unwrap_or(0.0))];
    blocks.extend(tables.into_iter().filter(|table| !table.rows.is_empty()).map(Block::Table));
    blocks.push(Block::Text(effort(tuning)));
    blocks
}

/// abreast sizes a launch for the workload, which may be too small for whoever deploys its command.
fn context_limit(findings: &Findings, tuning: &Tuning, trial: u32) -> Option<String> {
    let manifest = &findings.run.manifest;
    let entrant = entrants(tuning).iter().find(|entrant| entrant.trial == trial);
    let engine = entrant.and_then(|it| manifest.engine(&it.name)).or(manifest.engines.first())?;
    let tokens = count(engine.capacity.context_tokens?);
    let advice =
        engine.guide.advice.get("context").map_or(String::new(), |advice| format!(" For longer ones, {advice}."));
    Some(format!("It holds requests of up to {tokens} tokens, prompt and answer together.{advice}"))
}

pub fn blocks(findings: &Findings) -> Vec<Block> {
    let Some(tuning) = &findings.run.manifest.tuning else { return Vec::new() };
    let mut blocks = summary(findings);
    blocks
        .extend(Block::charts([Latency::Ttft, Latency::Tpot].into_iter().filter_map(|latency| trade(tuning, latency))));
    blocks.push(Block::folded(
        "The space and every trial",
        vec![Block::Table(space(tuning)), Block::Table(trials(tuning))],
    ));
    blocks
}

fn entrants(tuning: &Tuning) -> &[Entrant] {
    tuning.final_round.as_ref().map_or(&[], |round| &round.entrants)
}

fn optional(value: Option<f64>) -> String {
    value.map_or(NONE.into(), figure)
}

fn changes(trial: &TuningTrial) -> String {
    if trial.is_own() { "none".into() } else { trial.changes.join(", ") }
}

fn final_round(findings: &Findings, tuning: &Tuning) -> Table {
    let row = |entrant: &Entrant| {
        let result = findings.result(&entrant.name, 0)?;
        let gain = findings.tuned()?.gains.iter().find(|gain| gain.engine == entrant.name);
        Some(vec![
            entrant.name.clone(),
            optional(result.throughput()),
            optional(result.slo.as_ref().and_then(|slo| slo.goodput_tokens_per_s)),
            gain.filter(|gain| gain.repeats >= MIN_REPEATS as usize)
                .and_then(|gain| gain.ratio.as_ref())
                .map_or(NONE.into(), times),
            optional(Latency::Ttft.median_ms(result)),
            optional(Latency::Tpot.median_ms(result)),
            changes(tuning.trial(entrant.trial)?),
        ])
    };
    let table =
        Table::titled("The final round").text(["Setting"]).figures(["Tokens/s", "Within the SLO", "Against yours"]);
    let table = table.figures(["TTFT p50 (ms)", "TPOT p50 (ms)"]).text(["Changes"]);
    table.with_rows(entrants(tuning).iter().filter_map(row)).without_empty_columns()
}

/// `noise` is the standard deviation of the logarithm of the ratio of two passes.
fn worth(flags: &[FlagWorth], noise: f64) -> Table {
    let row = |flag: &FlagWorth| {
        let ratio = match flag.ratio {
            Some(ratio) if ratio >= FlagWorth::MAX_RATIO => format!("over {ratio}×"),
            Some(ratio) => format!("{ratio:.2}×"),
            None => NONE.into(),
        };
        let is_large = flag.ratio.is_none_or(|ratio| ratio.ln().abs() > Z_95 * noise);
        let noise = if flag.ratio.is_none() || (flag.is_beyond_noise && is_large) { "" } else { ", within noise" };
        let basis = match flag.basis {
            WorthBasis::Measured => "the search's model and a trial without it",
            WorthBasis::Simulated => "simulation",
            WorthBasis::Estimated if flag.ratio.is_none() => "the trials do not show that it does anything",
            WorthBasis::Estimated => "trials of other settings",
            WorthBasis::Required => "the others do not start or fit without it",
        };
        vec![flag.change.clone(), flag.own.clone(), ratio, format!("{basis}{noise}")]
    };
    let table = Table::titled("What each flag is worth").text(["Flag", "Yours"]).figures(["Worth"]).text(["From"]);
    table.with_rows(flags.iter().map(row)).with_note(
        "The search's estimate of the gain over the same settings with that one flag as you have it. It rests on \
         brief trials, and flags that depend on each other do not multiply to the whole gain.",
    )
}

fn effort(tuning: &Tuning) -> String {
    let settings: u64 = tuning.spaces.iter().map(|space| space.settings).sum();
    let simulated: u64 = tuning.spaces.iter().map(|space| space.simulated).sum();
    let failed = tuning.trials.iter().filter(|trial| trial.failure.is_some()).count();
    let parts = [
        Some(format!("made {}", counted(tuning.trials.len(), "trial"))),
        (failed > 0).then(|| format!("found that {} of them did not work", count(failed))),
        (simulated > 0).then(|| format!("simulated {} to schedule", counted(simulated, "way"))),
    ];
    let (spent, budget, parts) = (tuning.spent_ns, tuning.budget_ns, listed(parts.into_iter().flatten()));
    format!("In {spent} of a budget of {budget}, over a space of {}, it {parts}.", counted(settings, "setting"))
}

fn space(tuning: &Tuning) -> Table {
    let mut table = Table::titled("The space").text(["Engine", "Flag", "Values", "Yours", "Searched by"]);
    for space in &tuning.spaces {
        for flag in &space.flags {
            let means = if flag.is_simulated { "simulation, checked by trials" } else { "trials" };
            table.push([&space.engine, &flag.flag, &flag.values.join(", "), &flag.own, means]);
        }
    }
    table.with_note("`false` means that the flag is left out.")
}

fn trials(tuning: &Tuning) -> Table {
    let row = |trial: &TuningTrial| {
        let of = |figure: fn(TrialFigures) -> Option<f64>| optional(trial.figures.and_then(figure));
        let broken = trial.figures.map(|figures| figures.broken_share).filter(|share| *share > 0.0);
        let remarks = [
            trial.failure.clone(),
            broken.map(|share| format!("{} failed or cut short", percent(share))),
            trial.is_dropped_early.then(|| "dropped early".into()),
            trial.is_superseded.then(|| "at a lighter load or with a shorter window".into()),
        ];
        vec![
            trial.number.to_string(),
            tuning.engine_of(trial).to_owned(),
            changes(trial),
            of(|figures| Some(figures.output_tokens_per_s)),
            of(|figures| figures.goodput_tokens_per_s),
            of(|figures| figures.ttft_p50_ms),
            of(|figures| figures.tpot_p50_ms),
            listed(remarks.into_iter().flatten()),
        ]
    };
    let table =
        Table::titled("Every trial").text(["Trial", "Engine", "Changes"]).figures(["Tokens/s", "Within the SLO"]);
    let table = table.figures(["TTFT p50 (ms)", "TPOT p50 (ms)"]).text(["Remarks"]);
    let note = "Each is a run in trials/. It is too brief for an interval.";
    table.with_rows(tuning.trials.iter().map(row)).without_empty_columns().with_note(note)
}

/// Each trial's speed against a latency, with a line through those that no other beats in both.
fn trade(tuning: &Tuning, latency: Latency) -> Option<Chart> {
    let point = |(trial, figures): (&TuningTrial, &TrialFigures)| {
        let x = if latency == Latency::Ttft { figures.ttft_p50_ms } else { figures.tpot_p50_ms }?;
        let y = PlottedValue { value: figures.objective(), basis: "a brief trial".into(), ..PlottedValue::default() };
        let tag = if trial.is_own() { Some("yours") } else { (Some(trial.number) == tuning.leader).then_some("best") };
        Some(Point { x, y, label: setting_name(tuning, trial), tag: tag.map(String::from) })
    };
    let line = |(number, space): (usize, &crate::model::SpaceRecord)| {
        let mut points: Vec<Point> =
            tuning.measured().filter(|(trial, _)| trial.space == number).filter_map(point).collect();
        points.sort_by(|a, b| a.x.total_cmp(&b.x));
        let mut curve: Vec<(f64, f64)> = Vec::new();
        for point in &points {
            curve
                .extend(curve.last().is_none_or(|(_, best)| point.y.value > *best).then_some((point.x, point.y.value)));
        }
        // A tag is drawn unless an earlier point is in its way.
        points.sort_by_key(|point| point.tag.is_none());
        let colour = if tuning.spaces.len() > 1 { Colour::Engine(number) } else { Colour::Plain };
        (!points.is_empty()).then(|| Line { name: format!("Trials of {}", space.engine), colour, points, curve })
    };
    let series: Vec<Line> = tuning.spaces.iter().enumerate().filter_map(line).collect();
    let points = || series.iter().flat_map(|line| &line.points);
    points().nth(1)?;
    let speed = if tuning.objective == Objective::Goodput { "Goodput" } else { "Throughput" };
    let x = Axis::fitting(&format!("Median {}", latency.name()), "ms", points().map(|point| point.x));
    let y = Axis::linear(speed, "tokens/s", points().map(|point| point.y.value));
    let name = format!("tuning-{}", latency.name().to_lowercase());
    let caption = "Each point is a brief trial. The line joins those that no other beats in both.";
    Some(Chart::new(
        &name,
        format!("{speed} against {}", latency.name()),
        caption,
        Lines { x, y, series, mark: None }.draw(),
    ))
}
