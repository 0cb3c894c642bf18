//! A prediction beside a measurement, for a terminal and as Markdown.

use crate::findings::prediction::PredictionError;
use crate::findings::stats::median;
use crate::model::load_name;
use crate::report::document::{Block, Cell, Document, Note, Section, Table, Tone};
use crate::report::wording::comparison::ComparisonText;
use crate::report::wording::prediction::{figure_name, signed_percent};
use crate::text::{counted, figure, percent};

pub fn document(text: &ComparisonText) -> Document {
    let comparison = &text.comparison;
    let errors = &comparison.prediction_errors;
    let levels = errors.chunk_by(|a, b| (&a.engine, &a.label) == (&b.engine, &b.label));
    let table = |errors: &[PredictionError]| {
        let mut table = Table::new().text([""]);
        table = table.figures(["predicted", "interval", "measured", "error"]).text([""]);
        errors.iter().for_each(|error| table.push(cells(error)));
        Block::Folded {
            name: format!("{}, {}", errors[0].engine, errors[0].label),
            is_open: true,
            blocks: vec![Block::Table(table)],
        }
    };
    let warnings = Block::notes(text.warnings.iter().map(|warning| Note::warning(warning.clone(), None)));
    let sections =
        vec![Section::untitled(levels.map(table)), Section::untitled(warnings.into_iter().chain([conclusion(errors)]))];
    Document::new(format!("{} → {}", comparison.before, comparison.after), sections)
}

fn cells(error: &PredictionError) -> [Cell; 6] {
    let (low, high) = error.interval;
    let (tone, remark) = if error.is_in_interval { (Tone::Plain, "") } else { (Tone::Warning, "outside") };
    [
        figure_name(error.figure).into(),
        figure(error.predicted).into(),
        Tone::Faint.cell(format!("{} to {}", figure(low), figure(high))),
        figure(error.measured).into(),
        tone.cell(signed_percent(error.error)),
        tone.cell(remark),
    ]
}

fn conclusion(errors: &[PredictionError]) -> Block {
    let Some(worst) = errors.iter().max_by(|a, b| a.error.abs().total_cmp(&b.error.abs())) else {
        return Block::Text("The prediction and the measurement have no figure in common.".into());
    };
    let text = format!(
        "its intervals hold {} of {}. The median error is {}, and the largest {}, in {} of {} at {}.",
        errors.iter().filter(|error| error.is_in_interval).count(),
        counted(errors.len(), "measured figure"),
        percent(median(errors.iter().map(|error| error.error.abs())).unwrap_or(0.0)),
        signed_percent(worst.error),
        figure_name(worst.figure),
        worst.engine,
        load_name(&worst.label)
    );
    Block::Labelled(Tone::Strong.cell("The prediction:"), text)
}
