//! `summary.json`: every finding of a run, with its sentences. analysis/metrics.md defines the keys.

use serde::Serialize;

use super::document::Answer;
use super::wording::answers::Question;
use super::wording::{diagnosis, disclosure, explanation, fairness, warnings};
use crate::findings::Findings;
use crate::findings::explanation::Explanation;
use crate::model::FORMAT;

pub const FILE: &str = "summary.json";

pub struct Summary<'a>(pub &'a Findings);

impl Serialize for Summary<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;

        let findings = self.0;
        let manifest = &findings.run.manifest;
        let answers = Question::ALL.map(|question| Some(AnswerText::new(question, question.answer(findings)?)));
        let slowest = findings.slowest();
        let slowest = slowest.iter().map(ExplanationText::new);
        let mut summary = serializer.serialize_map(None)?;
        summary.serialize_entry("format", &FORMAT)?;
        summary.serialize_entry("title", &manifest.title)?;
        summary.serialize_entry("status", &manifest.status)?;
        summary.serialize_entry("mode", &manifest.mode)?;
        summary.serialize_entry("simulated", &manifest.has_simulated_engine())?;
        summary.serialize_entry("prediction", &manifest.prediction)?;
        summary.serialize_entry("tuning", &manifest.tuning)?;
        summary.serialize_entry("tuned", &findings.tuned())?;
        summary.serialize_entry("answers", &answers.iter().flatten().collect::<Vec<_>>())?;
        summary.serialize_entry("warnings", &warnings::describe(findings.warnings(), manifest))?;
        summary.serialize_entry("diagnoses", &diagnosis::describe(findings.diagnoses(), manifest))?;
        summary.serialize_entry("scaling", findings.scaling())?;
        summary.serialize_entry("gaps", findings.gaps())?;
        summary.serialize_entry("step_times", findings.step_times())?;
        summary.serialize_entry("roofline", findings.rooflines())?;
        summary.serialize_entry("greedy", findings.greedy())?;
        summary.serialize_entry("reuse", findings.reuse())?;
        summary.serialize_entry("cache_breaks", findings.cache_breaks())?;
        summary.serialize_entry("kv_exhaustion", findings.kv_exhaustion())?;
        summary.serialize_entry("depth", findings.depth())?;
        summary.serialize_entry("cold_start", findings.cold_start())?;
        summary.serialize_entry("ranking", findings.ranking())?;
        summary.serialize_entry("capacity", findings.capacity())?;
        summary.serialize_entry("cost", &findings.costs().levels)?;
        summary.serialize_entry("cost_at_slo", &findings.costs().at_slo)?;
        summary.serialize_entry("drift", findings.drift())?;
        summary.serialize_entry("fairness", &fairness::describe(findings.fairness(), manifest))?;
        summary.serialize_entry("disclosure", &disclosure::describe(&findings.run, findings.results()))?;
        summary.serialize_entry("results", findings.results())?;
        summary.serialize_entry("slowest", &slowest.collect::<Vec<_>>())?;
        summary.serialize_entry("paths", &findings.probes.paths)?;
        summary.serialize_entry("probed", &findings.probes.levels)?;
        summary.serialize_entry("operator_sampling", &findings.probes.sampling)?;
        summary.end()
    }
}

#[derive(Serialize)]
struct AnswerText {
    question: Question,
    title: &'static str,
    sentences: Vec<String>,
    caveats: Vec<String>,
}

impl AnswerText {
    /// A list of sentences has no headings, so the first sentence of each case names it.
    fn new(question: Question, Answer { title, sentences, caveats }: Answer) -> AnswerText {
        let sentences = sentences.into_iter().map(|sentence| match sentence.case {
            Some(case) => format!("In {case}: {}", sentence.text),
            None => sentence.text,
        });
        AnswerText { question, title, sentences: sentences.collect(), caveats }
    }
}

#[derive(Serialize)]
struct ExplanationText<'a> {
    #[serde(flatten)]
    explanation: &'a Explanation,
    sentences: Vec<String>,
}

impl ExplanationText<'_> {
    fn new(explanation: &Explanation) -> ExplanationText<'_> {
        ExplanationText { explanation, sentences: explanation::sentences(explanation) }
    }
}
