//! The answer to each of the report's questions. Every sentence is made from figures that `summary.json` has too.

mod breaks;
mod choice;
mod contest;
mod cost;
mod crossings;
mod exhaustion;
mod extras;
mod gaps;
mod prediction;
mod ranking;
mod reuse;
mod speculation;
mod speed;
mod tuning;
mod writer;

use serde::Serialize;

pub use self::gaps::told as told_gaps;
pub use self::prediction::replica_interval;
pub use self::ranking::winning_commands;
pub use self::tuning::setting_name;
use self::writer::AnswerWriter;
use crate::findings::Findings;
use crate::report::document::Answer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    Tuning,
    Prediction,
    WhatIf,
    Cliff,
    Replicas,
    Scaling,
    Gap,
    Bound,
    Speculation,
    Greedy,
    Reuse,
    Crossings,
    Exhaustion,
    Depth,
    ColdStart,
    Ranking,
    Capacity,
    Cost,
    Choice,
}

impl Question {
    pub const ALL: [Question; 19] = [
        Question::Tuning,
        Question::Prediction,
        Question::WhatIf,
        Question::Cliff,
        Question::Replicas,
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
        Question::Choice,
    ];

    /// None where the run has no data for it.
    pub fn answer(self, findings: &Findings) -> Option<Answer> {
        self.write(findings, false)
    }

    /// For a screen that ends with the warnings, and so leaves out what they say.
    pub fn answer_beside_warnings(self, findings: &Findings) -> Option<Answer> {
        self.write(findings, true)
    }

    fn write(self, findings: &Findings, is_beside_warnings: bool) -> Option<Answer> {
        // A tuning has one objective, and these weigh the same engines by other rules.
        if findings.run.manifest.tuning.is_some() && matches!(self, Question::Ranking | Question::Choice) {
            return None;
        }
        let write = match self {
            Question::Tuning => tuning::write,
            Question::Prediction => prediction::figures,
            Question::WhatIf => prediction::what_if,
            Question::Cliff => prediction::cliff,
            Question::Replicas => prediction::replicas,
            Question::Scaling => speed::scaling,
            Question::Gap => gaps::why,
            Question::Bound => gaps::bounds,
            Question::Speculation => speculation::write,
            Question::Greedy => speed::greedy,
            Question::Reuse => reuse::write,
            Question::Crossings => crossings::write,
            Question::Exhaustion => exhaustion::write,
            Question::Depth => extras::depth,
            Question::ColdStart => extras::cold_start,
            Question::Ranking => ranking::write,
            Question::Capacity => extras::capacity,
            Question::Cost => cost::write,
            Question::Choice => choice::write,
        };
        let mut writer = AnswerWriter::new(findings, self.title(findings));
        writer.is_beside_warnings = is_beside_warnings;
        write(&mut writer);
        let mut answer = writer.finish()?;
        // These answers are written for measurements too, and may be quoted alone.
        if findings.run.manifest.prediction.is_some() && self != Question::Prediction {
            answer.sentences[0].text.insert_str(0, "Predicted: ");
        }
        Some(answer)
    }

    pub fn title(self, findings: &Findings) -> &'static str {
        let is_contest = findings.run.manifest.engines.len() > 1;
        let is_sweep = findings.scaling().iter().any(|scaling| scaling.levels.len() > 1);
        match self {
            Question::Scaling if is_contest && !is_sweep => "Which engine is faster?",
            Question::Scaling if !is_contest && is_sweep => "What happens as the load grows?",
            Question::Scaling if !is_contest => "How fast is it?",
            Question::Reuse if !is_contest => "How much of a prompt is reused?",
            Question::Scaling => "How far does one engine pull ahead as the load grows?",
            Question::Tuning => "Which flags should I run?",
            Question::Prediction => "What is predicted?",
            Question::WhatIf => "What if the load or a setting changes?",
            Question::Cliff => "Where is the KV cliff?",
            Question::Replicas => "How many replicas does it need?",
            Question::Gap => "Why is one slower?",
            Question::Bound => "Does memory, arithmetic or the server set the speed?",
            Question::Speculation => "How much does speculation gain in a step?",
            Question::Greedy => "Do the answers themselves differ?",
            Question::Reuse => "Who reuses a prompt better?",
            Question::Crossings => "Where does a request cross a thread or process boundary?",
            Question::Exhaustion => "What happens when the KV cache runs out?",
            Question::Depth => "What does a deep context cost?",
            Question::ColdStart => "How long does a cold start take?",
            Question::Ranking => "Which settings are best?",
            Question::Capacity => "How much load meets the SLO?",
            Question::Cost => "What does a token cost?",
            Question::Choice => "So which one?",
        }
    }
}
