//! The screen after a run: the engines side by side, and then what to be wary of.

use anstyle::Style;

use super::grid::{self, BOLD, CYAN, DIM, Grid, RED, YELLOW, paragraph, styled};
use super::sheets::{self, NONE, estimate};
use crate::findings::answers::{Answer, Question};
use crate::findings::diagnosis::{Diagnosis, Symptom};
use crate::findings::stats::Percentile;
use crate::findings::{Basis, Distribution, Findings, LevelResult, Warning};
use crate::model::{Mode, Run};
use crate::text::{count, figure, listed, percent};

const TOO_FEW: &str = "*";

/// Room for a figure or an engine's name, and the gap before it.
const COLUMN: usize = 12;
const LABELS: usize = 28;

pub fn render(run: &Run, findings: &Findings) -> String {
    if crate::findings::traced::is_trace(run) {
        return super::traced::trace(run, findings);
    }
    let mut screen = heading(run);
    if let Some(unfairness) = crate::findings::answers::unfairness(run, findings) {
        screen += &paragraph("", YELLOW, &unfairness);
        screen += "\n";
    }
    if run.manifest.is_calibration(0) && findings.answers.len() > 1 {
        screen.extend(
            findings
                .answers
                .iter()
                .map(|found| answer(run, findings, found, found.question != Question::Greedy) + "\n"),
        );
        screen += &format!("{}\n{}", styled(BOLD, "Was it a fair contest?"), fairness(findings));
    } else {
        screen += &figures(run, &findings.results.iter().collect::<Vec<_>>());
        screen += &super::traced::levels(run, findings);
        // The figures above are the table of the first, and a plain run does not ask the others.
        let asked = findings
            .answers
            .iter()
            .filter(|found| ![Question::ColdStart, Question::Crossings, Question::Choice].contains(&found.question));
        screen.extend(
            asked.map(|found| format!("\n{}", answer(run, findings, found, found.question != Question::Scaling))),
        );
    }
    screen += &warnings(run, &findings.warnings);
    screen += &diagnoses(run, &findings.diagnoses);
    screen
}

fn answer(run: &Run, findings: &Findings, answer: &Answer, with_tables: bool) -> String {
    let mut text = styled(BOLD, answer.title) + "\n";
    text.extend(answer.sentences.iter().map(|sentence| paragraph("  ", Style::new(), sentence)));
    text.extend(answer.caveats.iter().map(|caveat| grid::aside(caveat)));
    for sheet in sheets::of(answer.question, run, findings).iter().filter(|_| with_tables) {
        // A depth table is for pasting.
        text +=
            &format!("\n{}", if answer.question == Question::Depth { sheet.markdown() } else { sheet.for_terminal() });
    }
    text
}

fn fairness(findings: &Findings) -> String {
    let line = |row: &Vec<String>| paragraph(&format!("  {:<25}{:<9}", row[0], row[1]), Style::new(), &row[2]);
    sheets::fairness(findings).rows.iter().map(line).collect()
}

pub fn folder(run: &Run) -> String {
    format!("\n{} {}\n", styled(DIM, "Run folder:"), crate::text::printable(&run.path.display().to_string()))
}

pub fn heading(run: &Run) -> String {
    let manifest = &run.manifest;
    let engines = listed(manifest.engines.iter().map(|engine| &engine.name));
    let mode = match manifest.mode {
        _ if manifest.engines.len() < 2 => "",
        Mode::Together => ", at the same time",
        Mode::Alternate => ", in turn",
    };
    let shards = manifest.merged.as_ref().map_or(String::new(), |merged| format!(", from {}", merged.describe()));
    format!("{}\n\n", styled(BOLD, &format!("{} on {engines}{mode}{shards}", manifest.title)))
}

/// As many levels beside each other as the terminal has room for.
pub fn figures(run: &Run, results: &[&LevelResult]) -> String {
    let levels: Vec<&[&LevelResult]> = results.chunk_by(|a, b| a.level == b.level).collect();
    let widest_name =
        run.manifest.engines.iter().map(|engine| engine.name.chars().count() + 3).fold(COLUMN, usize::max);
    let widest_label = results.iter().map(|result| result.label.chars().count() + 3).max().unwrap_or(0);
    let per_level = widest_name.max(widest_label) + widest_name * run.manifest.engines.len().saturating_sub(1);
    let tables: Vec<String> =
        levels.chunks(((grid::width() - LABELS) / per_level).max(1)).map(|levels| table(&levels.concat())).collect();
    let notes = [
        (TOO_FEW, "too few samples: a p50 needs at least 7, a p90 44 and a p99 459"),
        ("±", "95% interval over the repeats"),
        ("~", "estimated"),
    ];
    let used = notes.iter().filter(|(mark, _)| tables.iter().any(|table| table.contains(mark)));
    tables.join("\n")
        + &used.map(|(mark, meaning)| styled(DIM, &format!("{mark} {meaning}")) + "\n").collect::<String>()
}

fn table(results: &[&LevelResult]) -> String {
    let mut grid = Grid::new(1);
    let starts_level = |position: usize| position == 0 || results[position - 1].level != results[position].level;
    grid.heading(
        [""].into_iter().chain(
            (0..results.len()).map(|position| if starts_level(position) { &results[position].label } else { "" }),
        ),
    );
    grid.heading([""].into_iter().chain(results.iter().map(|result| result.engine.as_str())));
    let mut row = |label: &str, cell: &dyn Fn(&LevelResult) -> Option<(Style, String)>| {
        let cells: Vec<_> = results.iter().map(|result| cell(result)).collect();
        if cells.iter().any(Option::is_some) {
            grid.styled_row(
                [(Style::new(), label.to_owned())]
                    .into_iter()
                    .chain(cells.into_iter().map(|cell| cell.unwrap_or((DIM, NONE.into())))),
            );
        }
    };
    let plain = |text: String| (Style::new(), text);
    let others = |result: &LevelResult| {
        result.requests.started - result.requests.completed - result.requests.failed - result.requests.unanswered
    };
    let any = |of: &dyn Fn(&LevelResult) -> u64| results.iter().any(|result| of(result) > 0);
    row("Completed", &|result| Some(plain(count(result.requests.completed))));
    row("  of them short", &|result| any(&|result| result.requests.short).then(|| plain(count(result.requests.short))));
    row("Failed", &|result| {
        Some((if result.requests.failed > 0 { RED } else { Style::new() }, count(result.requests.failed)))
    });
    row("Unanswered at the end", &|result| {
        any(&|result| result.requests.unanswered).then(|| plain(count(result.requests.unanswered)))
    });
    row("Cancelled or not sent", &|result| any(&others).then(|| plain(count(others(result)))));
    let one_token_events = results.iter().all(|result| {
        result.event_gap_ms.as_ref().map(|gaps| gaps.n) == result.token_gap_ms.as_ref().map(|gaps| gaps.n)
    });
    type Latency = fn(&LevelResult) -> Option<&Distribution>;
    let latencies: [(&str, Latency); 4] = [
        ("TTFT", |result| result.ttft_ms.as_ref()),
        ("TPOT", |result| result.tpot_ms.as_ref()),
        (if one_token_events { "Token gap" } else { "Event gap" }, |result| result.event_gap_ms.as_ref()),
        ("End to end", |result| result.end_to_end_ms.as_ref()),
    ];
    for (name, of) in latencies {
        row(&format!("{:<21}p50", format!("{name} (ms)")), &|result| Some(percentile(of(result)?.p50)));
        row(&format!("{:<21}p90", ""), &|result| Some(percentile(of(result)?.p90)));
        row(&format!("{:<21}p99", ""), &|result| Some(percentile(of(result)?.p99)));
    }
    let guessed = |result: &LevelResult| if result.output_tokens_basis == Basis::Estimated { "~" } else { "" };
    row("Requests/s", &|result| Some(plain(estimate(result.requests_per_s.as_ref()?))));
    row("Input tokens/s", &|result| Some(plain(estimate(result.input_tokens_per_s.as_ref()?))));
    row("Output tokens/s, total", &|result| {
        Some((BOLD, guessed(result).to_owned() + &estimate(result.output_tokens_per_s.as_ref()?)))
    });
    row("  per request, p50", &|result| Some(percentile(result.output_tokens_per_s_per_request.as_ref()?.p50)));
    row("  lost in failures", &|result| {
        Some(plain(figure(result.failed_output_tokens_per_s.as_ref().filter(|lost| lost.value > 0.0)?.value)))
    });
    row("Cached share", &|result| Some(plain(percent(result.cached_share?))));
    row("  ideal", &|result| Some(plain(percent(result.ideal_cached_share?))));
    row("Goodput, requests/s", &|result| Some(plain(figure(result.slo.as_ref()?.goodput_requests_per_s?))));
    row("SLO", &|result| Some(if result.slo.as_ref()?.passed { plain("met".into()) } else { (RED, "missed".into()) }));
    row("Send lag (ms), p99", &|result| Some((DIM, figure(result.send_lag_ms.as_ref()?.p99.value))));
    grid.render()
}

fn percentile(percentile: Percentile) -> (Style, String) {
    match percentile.too_few_samples {
        true => (DIM, format!("{TOO_FEW}{}", figure(percentile.value))),
        false => (Style::new(), figure(percentile.value)),
    }
}

pub fn warnings(run: &Run, warnings: &[Warning]) -> String {
    let shown = warnings.iter().map(|warning| {
        paragraph("warning: ", YELLOW, &warning.sentence(&run.manifest)) + &paragraph("       → ", DIM, &warning.remedy)
    });
    shown.fold(String::from(if warnings.is_empty() { "" } else { "\n" }), |text, warning| text + &warning)
}

/// That the client was the limit is a doubt about the figures too, so it stands among the warnings.
fn diagnoses(run: &Run, diagnoses: &[Diagnosis]) -> String {
    let shown = diagnoses.iter().filter(|found| found.code != Symptom::ClientLimit);
    let text: String = shown.map(|found| diagnosis(&found.sentence(&run.manifest), found.advice.as_deref())).collect();
    if text.is_empty() { text } else { format!("\n{text}") }
}

pub fn diagnosis(sentence: &str, advice: Option<&str>) -> String {
    paragraph("symptom: ", CYAN, sentence)
        + &advice.map(|advice| paragraph("       → ", DIM, advice)).unwrap_or_default()
}
