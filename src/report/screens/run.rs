//! The screen after a run: the engines side by side, the answers, and then the warnings.

use super::{results, trace};
use crate::findings::Findings;
use crate::model::{LevelRole, Manifest, Mode};
use crate::report::document::{Block, Document, Section, Table, Tone};
use crate::report::render::markdown;
use crate::report::sections::{method, notes, tables};
use crate::report::wording::answers::Question;
use crate::report::wording::fairness::unfairness;
use crate::text::listed;

/// A plain run does not set out to answer these. Its report has them.
const QUESTIONS_OF_A_STUDY_ONLY: [Question; 3] = [Question::ColdStart, Question::Crossings, Question::Choice];

pub fn document(findings: &Findings) -> Document {
    let run = &findings.run;
    let mut sections = if run.is_trace() { trace::sections(findings) } else { figures_and_answers(findings) };
    sections.push(Section::untitled(notes::all_warnings(findings)));
    if !run.is_trace() {
        sections.push(Section::untitled(notes::diagnoses(findings)));
    }
    sections.push(Section::untitled([Block::Path(Tone::Faint.cell("Run folder:"), run.path.clone())]));
    Document::new(title(&run.manifest), sections)
}

fn figures_and_answers(findings: &Findings) -> Vec<Section> {
    let run = &findings.run;
    let mut sections = vec![Section::untitled(unfairness(findings.fairness(), &run.manifest).map(Block::Text))];
    let answered: Vec<_> =
        Question::ALL.into_iter().filter_map(|question| Some((question, question.answer(findings)?))).collect();
    let is_study = run.manifest.role(0) == LevelRole::Calibration && answered.len() > 1;
    if !is_study {
        sections.push(Section::untitled(results::blocks(run, findings.results())));
        sections.extend(trace::probed_levels(findings));
    }
    for (question, answer) in answered {
        if !is_study && QUESTIONS_OF_A_STUDY_ONLY.contains(&question) {
            continue;
        }
        // A study's greedy sentences say all that their table does, and a plain run has shown its speeds above.
        let has_tables = question != if is_study { Question::Greedy } else { Question::Scaling };
        let tables = if has_tables { tables::of(question, findings) } else { Vec::new() };
        let blocks = tables.into_iter().map(|table| table_block(question, table));
        sections.push(Section { answer: Some(answer.clone()), ..Section::new(answer.title, blocks) });
    }
    if is_study {
        sections.push(Section::new("Was it a fair contest?", fairness(findings)));
    }
    sections
}

/// The depth table is printed as Markdown, to be pasted beside those of llama-bench.
fn table_block(question: Question, table: Table) -> Block {
    if question == Question::Depth { Block::Verbatim(markdown::table(&table)) } else { Block::Table(table) }
}

/// As paragraphs, since a detail can be longer than a line.
fn fairness(findings: &Findings) -> Vec<Block> {
    let rows = method::fairness_table(findings).rows.into_iter();
    rows.map(|row| Block::Labelled(format!("  {:<25}{:<8}", row[0].text, row[1].text).into(), row[2].text.clone()))
        .collect()
}

fn title(manifest: &Manifest) -> String {
    let engines = listed(manifest.engines.iter().map(|engine| &engine.name));
    let mode = match manifest.mode {
        _ if manifest.engines.len() < 2 => "",
        Mode::Together => ", at the same time",
        Mode::Alternate => ", in turn",
    };
    let shards = manifest.merged.as_ref().map_or(String::new(), |merged| format!(", from {}", merged.describe()));
    format!("{} on {engines}{mode}{shards}", manifest.title)
}
