//! Collects the sentences and caveats of one answer.

use crate::findings::Findings;
use crate::model::{AS_RECORDED, LevelRole, Run, load_name};
use crate::report::document::{Answer, Sentence};

pub struct AnswerWriter<'a> {
    pub run: &'a Run,
    pub findings: &'a Findings,
    answer: Answer,
    /// The case that the next sentence begins.
    next_case: Option<String>,
    /// The warnings are shown with this answer, so it does not restate them.
    pub is_beside_warnings: bool,
}

impl<'a> AnswerWriter<'a> {
    pub fn new(findings: &'a Findings, title: &'static str) -> AnswerWriter<'a> {
        AnswerWriter {
            run: &findings.run,
            findings,
            answer: Answer { title, ..Answer::default() },
            next_case: None,
            is_beside_warnings: false,
        }
    }

    /// None if nothing was said.
    pub fn finish(self) -> Option<Answer> {
        (!self.answer.sentences.is_empty()).then_some(self.answer)
    }

    /// Puts what follows under the heading `name`, unless it is the only one of the answer's `cases`.
    pub fn begin_case(&mut self, name: &str, cases: usize) {
        self.next_case = (cases > 1).then(|| name.to_owned());
    }

    /// What follows is about the whole run again. It gets a heading if earlier sentences have one.
    pub fn end_cases(&mut self) {
        let has_cases = self.answer.sentences.iter().any(|sentence| sentence.case.is_some());
        self.next_case = has_cases.then(|| "the whole run".to_owned());
    }

    pub fn say(&mut self, text: String) {
        self.answer.sentences.push(Sentence { case: self.next_case.take(), text });
    }

    pub fn say_all(&mut self, sentences: impl IntoIterator<Item = String>) {
        sentences.into_iter().for_each(|sentence| self.say(sentence));
    }

    pub fn caveat(&mut self, caveat: String) {
        if !self.answer.caveats.contains(&caveat) {
            self.answer.caveats.push(caveat);
        }
    }

    /// A caveat that one of the run's warnings gives too.
    pub fn restate_warning(&mut self, caveat: String) {
        if !self.is_beside_warnings {
            self.caveat(caveat);
        }
    }

    /// Why no lead is stated after a single repeat.
    pub fn lack_of_repeats(&self) -> String {
        match self.run.manifest.prediction {
            Some(_) => "These figures are predicted, so no gap in speed is called real.".into(),
            None => "One repeat gives no interval, so no gap in speed is called real: add --repeats 3.".into(),
        }
    }

    pub fn engines(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.run.manifest.engines.iter().map(|engine| engine.name.as_str())
    }

    /// A level with its case, as in "split pool, 4 users".
    pub fn label(&self, level: u32) -> &'a str {
        self.run.manifest.short_label(level).unwrap_or("?")
    }

    /// Opens a sentence about a level, as in "At 4 users".
    pub fn at(&self, level: u32) -> String {
        let Some(record) = self.run.manifest.level(level) else { return "Here".into() };
        match (&record.case, record.load()) {
            _ if self.run.manifest.role(level) == LevelRole::Operators => {
                format!("At {}, in a pass with operators", record.label)
            }
            (None, None) => "With this traffic".into(),
            (None, Some(_)) => format!("At {}", record.label),
            (Some(case), None) => format!("In “{case}”"),
            (Some(case), Some(_)) => format!("In “{case}” at {}", record.load_label()),
        }
    }

    /// The same as [`AnswerWriter::load`], in words that can follow "at".
    pub fn named_load(&self, level: u32) -> &'a str {
        match self.run.manifest.level(level) {
            Some(record) if record.load().is_none() && record.recording.is_some() => load_name(AS_RECORDED),
            _ => self.load(level),
        }
    }

    /// A level without its case, as in "4 users".
    pub fn load(&self, level: u32) -> &'a str {
        let Some(level) = self.run.manifest.level(level) else { return "?" };
        // A recording's load alone would call mended prompts "as recorded".
        let is_mended = level.recording.as_ref().is_some_and(|recording| recording.is_mended);
        if is_mended { &level.label } else { level.load_label() }
    }
}
