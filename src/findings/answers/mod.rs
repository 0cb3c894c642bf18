//! The findings in plain sentences. Each is computed from the figures beside it in `summary.json`.

mod choice;
mod contest;
mod crossings;
mod exhaustion;
mod extras;
mod ranking;
mod reuse;
mod speed;

use serde::Serialize;

use super::Findings;
use super::fairness::Standing;
use super::stats::Estimate;
use crate::model::Run;
use crate::text::figure;

#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    pub question: Question,
    pub title: &'static str,
    pub sentences: Vec<String>,
    pub caveats: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    Scaling,
    Greedy,
    Reuse,
    Crossings,
    Exhaustion,
    Depth,
    ColdStart,
    Ranking,
    Capacity,
    Choice,
}

impl Question {
    pub fn title(self) -> &'static str {
        match self {
            Question::Scaling => "How far does one engine pull ahead as the load grows?",
            Question::Greedy => "Do the answers themselves differ?",
            Question::Reuse => "Who reuses a prompt better?",
            Question::Crossings => "Where does a request cross a thread or process boundary?",
            Question::Exhaustion => "What happens when the KV cache runs out?",
            Question::Depth => "What does a deep context cost?",
            Question::ColdStart => "How long does a cold start take?",
            Question::Ranking => "Which settings are best?",
            Question::Capacity => "How much load meets the SLO?",
            Question::Choice => "So which one?",
        }
    }
}

/// An answer being written.
struct Writer<'a> {
    run: &'a Run,
    findings: &'a Findings,
    sentences: Vec<String>,
    caveats: Vec<String>,
}

/// Only the questions that the run has data for.
pub fn find(run: &Run, findings: &Findings) -> Vec<Answer> {
    type Write = fn(&mut Writer);
    let writers: [(Question, Write); 10] = [
        (Question::Scaling, speed::scaling),
        (Question::Greedy, speed::greedy),
        (Question::Reuse, reuse::write),
        (Question::Crossings, crossings::write),
        (Question::Exhaustion, exhaustion::write),
        (Question::Depth, extras::depth),
        (Question::ColdStart, extras::cold_start),
        (Question::Ranking, ranking::write),
        (Question::Capacity, extras::capacity),
        (Question::Choice, choice::write),
    ];
    let answer = |(question, write): (Question, Write)| {
        let mut writer = Writer { run, findings, sentences: Vec::new(), caveats: Vec::new() };
        write(&mut writer);
        let Writer { sentences, caveats, .. } = writer;
        let is_sweep = findings.scaling.iter().any(|scaling| scaling.levels.len() > 1);
        let title = match (question, run.manifest.engines.len() > 1, is_sweep) {
            (Question::Scaling, true, false) => "Which engine is faster?",
            (Question::Scaling, false, true) => "What happens as the load grows?",
            (Question::Scaling, false, false) => "How fast is it?",
            (Question::Reuse, false, _) => "How much of a prompt is reused?",
            _ => question.title(),
        };
        (!sentences.is_empty()).then_some(Answer { question, title, sentences, caveats })
    };
    writers.into_iter().filter_map(answer).collect()
}

impl<'a> Writer<'a> {
    fn say(&mut self, sentence: String) {
        self.sentences.push(sentence);
    }

    fn caveat(&mut self, caveat: String) {
        if !self.caveats.contains(&caveat) {
            self.caveats.push(caveat);
        }
    }

    fn engines(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.run.manifest.engines.iter().map(|engine| engine.name.as_str())
    }

    /// A level with its case, as in "split pool, 4 users".
    fn label(&self, level: u32) -> &'a str {
        self.run.manifest.short_label(level).unwrap_or("?")
    }

    /// A level without its case, as in "4 users".
    fn load(&self, level: u32) -> &'a str {
        self.run.manifest.level(level).map_or("?", |level| level.load_label())
    }
}

/// What made the contest unfair, for the head of a report. None if nothing did, or there was no contest.
pub fn unfairness(run: &Run, findings: &Findings) -> Option<String> {
    let failed = findings.fairness.iter().filter(|check| check.status == Standing::Unfair);
    let details: Vec<&str> = failed.flat_map(|check| check.failures()).collect();
    let is_contest = run.manifest.engines.len() > 1;
    (is_contest && !details.is_empty()).then(|| format!("This contest is unfair: {}.", details.join("; ")))
}

/// "2.1× (1.9 to 2.3)".
pub fn times(ratio: &Estimate) -> String {
    let interval = ratio.interval.map(|(low, high)| format!(" ({} to {})", figure(low), figure(high)));
    format!("{}×{}", figure(ratio.value), interval.unwrap_or_default())
}

/// "Name: " where there are several.
fn heading(name: &str, of: usize) -> String {
    if of > 1 { format!("In {name}: ") } else { String::new() }
}
