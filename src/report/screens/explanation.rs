//! The screen of `abreast explain`.

use crate::findings::explanation::{Explanation, TimingSource};
use crate::model::Manifest;
use crate::report::document::{Block, Document, Section};
use crate::report::sections::forward_time;
use crate::report::sections::stages::{self, StageColumn};
use crate::report::wording::explanation::sentences;

pub fn document(manifest: &Manifest, explanation: &Explanation) -> Document {
    let Explanation { engine, request_id, level, stages, evidence, .. } = explanation;
    let indented = |sentence: String| Block::Labelled(" ".into(), sentence);
    let mut blocks: Vec<Block> = sentences(explanation).into_iter().map(indented).collect();
    if !stages.stages.is_empty() {
        let columns = [StageColumn { heading: "", stages, requests: 1, figures: Vec::new() }];
        blocks.push(Block::Table(stages::table(&columns)));
        blocks.extend(forward_time::table(&columns).map(Block::Table));
    }
    let source = match evidence {
        _ if manifest.prediction.is_some() => "This request is predicted, and was never sent.",
        TimingSource::Probes if stages.forward_ns.is_some() => {
            "Observed by probes inside the engine. The time that sampling operators added is left out."
        }
        TimingSource::Probes => "Observed by probes inside the engine.",
        TimingSource::Reported => {
            "From the phases that the engine reports, and causes are inferred; `run --probe` observes them."
        }
        TimingSource::Client => "From the client's times alone, and causes are inferred; `run --probe` observes them.",
    };
    let title = format!("Request {request_id}, on {engine} ({})", manifest.label(*level));
    Document::new(title, vec![Section::untitled(blocks), Section::untitled([Block::Aside(source.into())])])
}
