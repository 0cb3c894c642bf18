//! Warnings about one engine's requests: their outcomes, lengths and timing, and what the engine did not report.

use std::collections::BTreeSet;

use super::warning::{Affected, Problem, Warning};
use crate::findings::results::LevelResult;
use crate::findings::send_lag::client_delay_ms;
use crate::model::{CountSource, EngineRecord, LevelRole, Outcome, PassRow, REPETITION, RequestRow, Run, Status};
use crate::time::Nanos;

/// From this share on, the gaps that were left out could have been the 99th percentile.
const NOTABLE_UNSEEN_SHARE: f64 = 0.01;

pub fn find(run: &Run, engine: &EngineRecord, results: &[LevelResult]) -> Vec<Warning> {
    let passes: Vec<&PassRow> = run.passes.iter().filter(|pass| *pass.engine == engine.name).collect();
    let mut requests = Vec::new();
    for pass in &passes {
        requests.extend(run.requests_of(pass).1.iter().filter(|request| pass.is_answerable_for(request)));
    }
    // A tuning uses no figure of its other levels.
    let is_used = |result: &&LevelResult| run.manifest.tuning.is_none() || result.level == 0;
    let results = results.iter().filter(|result| result.engine == engine.name).filter(is_used).collect();
    let mut review = EngineReview { run, engine, passes, requests, results, warnings: Vec::new() };
    review.outcomes();
    review.users();
    review.lengths();
    review.speculation();
    review.timing();
    review.reporting();
    review.warnings
}

struct EngineReview<'a> {
    run: &'a Run,
    engine: &'a EngineRecord,
    passes: Vec<&'a PassRow>,
    requests: Vec<&'a RequestRow>,
    results: Vec<&'a LevelResult>,
    warnings: Vec<Warning>,
}

impl EngineReview<'_> {
    fn warn(&mut self, problem: Problem) {
        self.warnings.push(Warning::new(problem));
    }

    /// Does nothing if there are no such levels.
    fn warn_at(&mut self, levels: Vec<u32>, problem: Problem) {
        if !levels.is_empty() {
            self.warnings.push(Warning::at(levels, problem));
        }
    }

    /// Warns of the requests that `applies` to, if there are any. `problem` gets the first as the example.
    fn warn_of_requests(
        &mut self,
        applies: impl Fn(&RequestRow) -> bool,
        problem: impl FnOnce(Affected, &RequestRow) -> Problem,
    ) {
        let chosen: Vec<&RequestRow> = self.requests.iter().copied().filter(|request| applies(request)).collect();
        if let Some(first) = chosen.first() {
            let levels: BTreeSet<u32> = chosen.iter().map(|request| request.level).collect();
            let of = self.requests.iter().filter(|request| levels.contains(&request.level)).count();
            let affected = Affected { requests: chosen.len(), of };
            self.warn_at(chosen.iter().map(|request| request.level).collect(), problem(affected, first));
        }
    }

    fn levels_of_passes(&self, applies: fn(&PassRow) -> bool) -> Vec<u32> {
        self.passes.iter().filter(|pass| applies(pass)).map(|pass| pass.level).collect()
    }

    fn outcomes(&mut self) {
        let (engine, manifest) = (self.engine, &self.run.manifest);
        if let Some(log_tail) = engine.died.clone() {
            self.warn(Problem::EngineDied { log_tail });
        }
        // Failures share a warning if they have the same outcome and the same known remedy.
        let failure_group = |request: &RequestRow| {
            let is_unexpected = request.outcome.is_failure()
                && !request.is_rate_limited()
                && manifest.role(request.level) != LevelRole::Overload;
            let known = request.error.as_deref().and_then(|error| engine.guide.explain(error));
            is_unexpected.then_some((request.outcome, known.map(|known| &known.remedy)))
        };
        let groups: BTreeSet<_> = self.requests.iter().filter_map(|request| failure_group(request)).collect();
        for group in groups {
            self.warn_of_requests(
                |request| failure_group(request) == Some(group),
                |affected, first| Problem::Failures { affected, outcome: first.outcome, error: first.error.clone() },
            );
        }
        self.warn_of_requests(RequestRow::is_rate_limited, |affected, first| Problem::RateLimited {
            affected,
            error: first.error.clone(),
        });
        // In a run that was stopped, requests that are unsent or unfinished are to be expected.
        if manifest.status == Status::Complete {
            self.warn_of_requests(
                |request| request.outcome == Outcome::NotSent,
                |affected, first| Problem::NotSent { affected, error: first.error.clone() },
            );
            self.warn_of_requests(RequestRow::was_cut_off, |affected, _| Problem::Unfinished(affected));
        }
    }

    /// Whether all of a level's users had begun within the first tenth of its window. A shard has only some of them.
    fn users(&mut self) {
        let manifest = &self.run.manifest;
        if manifest.shard.is_some() || manifest.merged.is_some() {
            return;
        }
        let mut levels = Vec::new();
        let mut example = None;
        for pass in self.passes.iter().filter(|pass| pass.complete) {
            let Some(planned) = manifest.level(pass.level).and_then(|level| level.users) else { continue };
            let early = pass.window_start_ns + (pass.window_end_ns - pass.window_start_ns).times(0.1);
            let early_requests = self.run.requests_of(pass).1.iter().filter(|request| request.due_ns <= early);
            let begun = early_requests.filter_map(|request| request.user).collect::<BTreeSet<_>>().len();
            if begun < planned as usize {
                levels.push(pass.level);
                example = Some(Problem::FewerUsers { begun, planned: planned as usize });
            }
        }
        if let Some(problem) = example {
            self.warn_at(levels, problem);
        }
    }

    fn lengths(&mut self) {
        let manifest = &self.run.manifest;
        let must_be_whole = |level: u32| {
            manifest.level(level).is_some_and(|level| level.fixed_length) && manifest.role(level) != LevelRole::Overload
        };
        let is_repeating = |request: &RequestRow| request.finish_reason.as_deref() == Some(REPETITION);
        self.warn_of_requests(is_repeating, |affected, _| Problem::RepeatingAnswers(affected));
        self.warn_of_requests(
            |request| request.is_short() && must_be_whole(request.level) && !is_repeating(request),
            |affected, first| Problem::ShortAnswers {
                affected,
                tokens: first.output_tokens.unwrap_or(0),
                planned: first.planned_output_tokens,
                reached_context_limit: first.finish_reason.as_deref() == Some("length"),
            },
        );
        self.warn_of_requests(is_long, |affected, first| Problem::LongAnswers {
            affected,
            tokens: first.output_tokens.unwrap_or(0),
            planned: first.planned_output_tokens,
        });
        self.warn_of_requests(RequestRow::has_hidden_reasoning, |affected, first| Problem::HiddenReasoning {
            affected,
            hidden: first.hidden_reasoning_tokens.unwrap_or(0),
            tokens: first.output_tokens.unwrap_or(0),
        });
        self.warn_of_requests(
            |request| {
                request.input_tokens.zip(request.planned_input_tokens).is_some_and(|(got, planned)| got != planned)
            },
            |affected, first| Problem::InputLengths {
                affected,
                tokens: first.input_tokens.unwrap_or(0),
                planned: first.planned_input_tokens.unwrap_or(0),
            },
        );
        if !self.engine.exact_lengths {
            self.warn(Problem::NoTokenizer);
        }
    }

    fn speculation(&mut self) {
        let speculating = self.results.iter().filter(|result| result.speculation.is_some() || self.engine.speculates());
        let has_random_words = |level: &u32| self.run.manifest.level(*level).is_some_and(|level| level.random_words);
        let levels = speculating.map(|result| result.level).filter(has_random_words).collect();
        self.warn_at(levels, Problem::SpeculationOnRandomWords);
    }

    fn timing(&mut self) {
        let lost = self.passes.iter().map(|pass| pass.lost_events).fold(0, u64::saturating_add);
        self.warn_at(self.levels_of_passes(|pass| pass.lost_events > 0), Problem::LostEvents(lost));
        self.warn_at(self.levels_of_passes(|pass| pass.clock_steps > 0), Problem::ClockStep);

        let lags = self.results.iter().filter_map(|result| Some((result.level, client_delay_ms(self.run, result)?)));
        let (levels, lags_ms): (Vec<u32>, Vec<f64>) = lags.unzip();
        let p99 = Nanos::from_secs(lags_ms.into_iter().fold(0.0, f64::max) / 1e3);
        self.warn_at(levels, Problem::SendLag { p99 });

        let shares = self.results.iter().map(|result| (result.level, unseen_share(result)));
        let (levels, shares): (Vec<u32>, Vec<f64>) = shares.filter(|(_, share)| *share >= NOTABLE_UNSEEN_SHARE).unzip();
        let unseen_share = shares.into_iter().fold(0.0, f64::max);
        let longest_read_delay = self.passes.iter().map(|pass| pass.longest_read_delay_ns).max().unwrap_or_default();
        let mut affected = self.results.iter().filter(|result| levels.contains(&result.level));
        let by_speculation =
            affected.all(|result| result.speculation.as_ref().is_some_and(|found| found.accepted_tokens > 0));
        self.warn_at(levels, Problem::MergedEvents { unseen_share, longest_read_delay, by_speculation });

        self.warn_of_requests(|request| request.model_load, |affected, _| Problem::ModelLoad(affected));
    }

    fn reporting(&mut self) {
        let engine = self.engine;
        self.warn_of_requests(
            |request| request.is_ok() && request.output_tokens_source == Some(CountSource::Events),
            |affected, _| Problem::NoUsage(affected),
        );
        let mut event_counts = self.results.iter().map(|result| result.events);
        if let Some(counts) = event_counts.find(|counts| counts.uncounted * 2 > counts.events) {
            self.warn(Problem::SeveralTokensPerEvent { mean: counts.tokens as f64 / counts.events as f64 });
        }
        if !engine.refused_options.is_empty() {
            self.warn(Problem::RefusedOptions(engine.refused_options.clone()));
        }
        for change in &engine.request_changes {
            self.warn(Problem::ChangedRequests(*change));
        }
        if self.run.metrics.has_replicas(&engine.name) {
            self.warn(Problem::Replicas);
        }
        let completed = || self.requests.iter().filter(|request| request.is_ok());
        let template_tokens = engine.template_tokens.unwrap_or(0);
        let could_reuse = completed().any(|request| request.ideal_cached_tokens > template_tokens + 1);
        if could_reuse && completed().all(|request| request.cached_tokens.is_none()) {
            self.warn(Problem::NoCachedTokens);
        }
        let can_have_metrics = engine.guide.enable_metrics.is_some() && !self.requests.is_empty();
        if can_have_metrics && !self.run.metrics.was_scraped(&engine.name) {
            self.warn(Problem::NoMetrics);
        }
    }
}

/// A few tokens more than planned may be a last speculated step, or a gateway's own count.
fn is_long(request: &RequestRow) -> bool {
    let planned = request.planned_output_tokens;
    request.is_ok() && request.output_tokens > Some(planned.saturating_add(2 + planned / 20))
}

fn unseen_share(result: &LevelResult) -> f64 {
    let seen = result.event_gap_ms.as_ref().map_or(0, |gaps| gaps.n);
    result.events.unseen_gaps as f64 / (seen + result.events.unseen_gaps).max(1) as f64
}
