//! The screen after a run: the verdict, the engines side by side, the other answers, and then the warnings.

use super::{results, trace, warnings};
use crate::findings::Findings;
use crate::findings::fairness::{CheckStatus, FairnessCheck};
use crate::model::{LevelRole, Manifest, Mode};
use crate::report::document::{Block, Cell, Document, Section, Table, Tone};
use crate::report::render::markdown;
use crate::report::sections::{extras, method, notes, tables, tuning};
use crate::report::wording::answers::Question;
use crate::report::wording::fairness::unfairness;
use crate::text::{counted, listed};

/// A study's verdict, and then its evidence.
const QUESTIONS_OF_A_STUDY: [Question; 14] = [
    Question::Choice,
    Question::Scaling,
    Question::Gap,
    Question::Bound,
    Question::Speculation,
    Question::Greedy,
    Question::Reuse,
    Question::Crossings,
    Question::Exhaustion,
    Question::Depth,
    Question::ColdStart,
    Question::Ranking,
    Question::Capacity,
    Question::Cost,
];

/// What a plain run prints before its figures, and after them. Its report has the other answers.
const VERDICT_OF_A_RUN: [Question; 5] =
    [Question::Ranking, Question::Capacity, Question::Scaling, Question::Gap, Question::Bound];
const OTHER_QUESTIONS_OF_A_RUN: [Question; 6] =
    [Question::Cost, Question::Speculation, Question::Greedy, Question::Reuse, Question::Exhaustion, Question::Depth];

const QUESTIONS_OF_A_PREDICTION: [Question; 6] =
    [Question::Prediction, Question::WhatIf, Question::Cliff, Question::Replicas, Question::Capacity, Question::Cost];

const MAX_NAMED_ENGINES: usize = 4;

const UNFAIR: &str = "This contest is unfair, for the reasons in the warnings below.";

pub fn document(findings: &Findings) -> Document {
    let run = &findings.run;
    let mut sections = if run.is_trace() { trace::sections(findings) } else { figures_and_answers(findings) };
    sections.push(Section::untitled(warnings::block(findings)));
    if !run.is_trace() && run.manifest.tuning.is_none() {
        sections.push(Section::untitled(notes::diagnoses(findings)));
    }
    sections.push(Section::untitled([Block::Path(Tone::Faint.cell("Run folder:"), run.path.clone())]));
    Document::new(title(&run.manifest), sections)
}

fn figures_and_answers(findings: &Findings) -> Vec<Section> {
    let manifest = &findings.run.manifest;
    if manifest.prediction.is_some() {
        let has_tables = |question| question != Question::Capacity;
        return QUESTIONS_OF_A_PREDICTION
            .into_iter()
            .filter_map(|question| answered(question, findings, has_tables(question)))
            .collect();
    }
    if manifest.tuning.is_some() {
        let answered = answered(Question::Tuning, findings, false);
        return Vec::from_iter(answered.map(|section| Section { blocks: tuning::summary(findings), ..section }));
    }
    let is_study = manifest.role(0) == LevelRole::Calibration
        && findings.results().iter().any(|result| manifest.role(result.level) != LevelRole::Calibration);
    let unfair = unfairness(findings.fairness(), manifest).map(|_| Block::Text(UNFAIR.into()));
    let mut sections = vec![Section::untitled(unfair)];
    sections.extend(if is_study { study(findings) } else { plain_run(findings) });
    sections
}

fn study(findings: &Findings) -> Vec<Section> {
    // The greedy sentences say all that their table does, and the hand-offs are detail for the report.
    let has_tables = |question| !matches!(question, Question::Greedy | Question::Crossings | Question::Bound);
    let answers =
        QUESTIONS_OF_A_STUDY.into_iter().filter_map(|question| answered(question, findings, has_tables(question)));
    answers.chain([Section::new("Was it a fair contest?", fairness(findings))]).collect()
}

fn plain_run(findings: &Findings) -> Vec<Section> {
    // A matrix's ranking says in one sentence for each entry what the pairs would say in several.
    let is_ranked = !findings.run.manifest.matrices.is_empty() && !findings.ranking().is_empty();
    let verdict = VERDICT_OF_A_RUN.into_iter().filter(|question| !(is_ranked && *question == Question::Scaling));
    let mut sections: Vec<Section> =
        verdict.filter_map(|question| answered(question, findings, question == Question::Ranking)).collect();
    sections.push(Section::untitled(results::blocks(&findings.run, findings.results())));
    sections.extend(trace::probed_levels(findings));
    sections.extend(OTHER_QUESTIONS_OF_A_RUN.into_iter().filter_map(|question| answered(question, findings, true)));
    sections
}

fn answered(question: Question, findings: &Findings, with_tables: bool) -> Option<Section> {
    let answer = question.answer_beside_warnings(findings)?;
    let mut blocks = if question == Question::Ranking { extras::winners(findings) } else { Vec::new() };
    if with_tables {
        blocks.extend(tables::of(question, findings).into_iter().map(|table| table_block(question, table)));
    }
    let title = answer.title;
    Some(Section { answer: Some(answer), ..Section::new(title, blocks) })
}

/// The depth table is printed as Markdown, to be pasted beside those of llama-bench.
fn table_block(question: Question, table: Table) -> Block {
    if question == Question::Depth { Block::Verbatim(markdown::table(&table)) } else { Block::Table(table) }
}

/// As paragraphs, since a detail can be longer than a line. A check that fails has its detail among the warnings.
fn fairness(findings: &Findings) -> Vec<Block> {
    let rows = method::fairness_table(findings).rows.into_iter().zip(findings.fairness());
    let paragraph = |(row, check): (Vec<Cell>, &FairnessCheck)| {
        let detail = if check.status() == CheckStatus::Unfair { "see the warnings" } else { &row[2].text };
        Block::Labelled(format!("  {:<25}{:<8}", row[0].text, row[1].text).into(), detail.to_owned())
    };
    rows.map(paragraph).collect()
}

fn title(manifest: &Manifest) -> String {
    if let Some(tuning) = &manifest.tuning {
        return format!("{} on {}, tuned", manifest.title, listed(tuning.spaces.iter().map(|space| &space.engine)));
    }
    let engines = match &manifest.engines[..] {
        all @ [first, ..] if manifest.is_one_matrix() => format!("{} of {}", counted(all.len(), "setting"), first.kind),
        all if all.len() > MAX_NAMED_ENGINES => counted(all.len(), "engine"),
        all => listed(all.iter().map(|engine| &engine.name)),
    };
    let mode = match manifest.mode {
        _ if manifest.prediction.is_some() => ", predicted",
        _ if manifest.engines.len() < 2 => "",
        Mode::Together => ", at the same time",
        Mode::Alternate => ", in turn",
    };
    let shards = manifest.merged.as_ref().map_or(String::new(), |merged| format!(", from {}", merged.describe()));
    format!("{} on {engines}{mode}{shards}", manifest.title)
}
