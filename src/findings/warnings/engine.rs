//! Doubts about one engine's figures.

use std::collections::{BTreeMap, BTreeSet};

use super::{CLIENT_REMEDY, LevelResult, Warning, WarningKind, client_delay_ms, outcome_name};
use crate::model::{CountSource, EngineRecord, Outcome, PassRow, RequestRow, Run, Status};
use crate::text::{clipped, count, counted, figure, listed, percent};
use crate::time::Nanos;

pub fn find(run: &Run, engine: &EngineRecord, results: &[LevelResult]) -> Vec<Warning> {
    let mut requests = Vec::new();
    for pass in run.passes.iter().filter(|pass| *pass.engine == engine.name) {
        requests.extend(run.requests_of(pass).1.iter().filter(|request| pass.is_answerable_for(request)));
    }
    let results = results.iter().filter(|result| result.engine == engine.name).collect();
    let check = EngineCheck { run, engine, requests, results };
    let found = [check.outcomes(), check.lengths(), check.timing(), check.reporting()].into_iter().flatten();
    found.chain(check.fewer_users()).map(|warning| Warning { engine: Some(engine.name.clone()), ..warning }).collect()
}

struct EngineCheck<'a> {
    run: &'a Run,
    engine: &'a EngineRecord,
    requests: Vec<&'a RequestRow>,
    results: Vec<&'a LevelResult>,
}

impl EngineCheck<'_> {
    /// A warning about the requests that `applies` to, if there are any. `say` gets "3 of 40 requests" and the first.
    fn about(
        &self,
        code: WarningKind,
        applies: impl Fn(&RequestRow) -> bool,
        say: impl FnOnce(String, &RequestRow) -> (String, String),
    ) -> Option<Warning> {
        let chosen: Vec<&&RequestRow> = self.requests.iter().filter(|request| applies(request)).collect();
        let (message, remedy) =
            say(format!("{} of {}", count(chosen.len()), counted(self.requests.len(), "request")), chosen.first()?);
        Some(Warning::new(code, message, remedy).at(chosen.iter().map(|request| request.level)))
    }

    fn is_expected(&self, request: &RequestRow) -> bool {
        self.run.manifest.level(request.level).is_some_and(|level| level.overload)
    }

    fn outcomes(&self) -> Vec<Warning> {
        let died = self.engine.died.iter().map(|death| {
            Warning::new(
                WarningKind::EngineDied,
                format!("during the run {death}"),
                "its whole log is in the run's logs folder",
            )
        });
        let known = |request: &RequestRow| {
            self.engine.guide.explain(request.error.as_deref()?).map(|known| known.remedy.as_str())
        };
        let failures =
            self.requests.iter().filter(|request| request.outcome.is_failure() && !self.is_expected(request));
        let groups: BTreeMap<_, ()> = failures.map(|request| ((request.outcome, known(request)), ())).collect();
        let failed = groups.into_keys().filter_map(|(outcome, remedy)| {
            self.about(
                WarningKind::Failures,
                |request| (request.outcome, known(request)) == (outcome, remedy) && !self.is_expected(request),
                |some, first| {
                    let message = format!(
                        "{some} failed ({}): {}",
                        outcome_name(outcome),
                        clipped(first.error.as_deref().unwrap_or_default(), 240)
                    );
                    (message, remedy.unwrap_or(usual_remedy(outcome)).to_owned())
                },
            )
        });
        let is_whole = self.run.manifest.status == Status::Complete;
        let not_sent = self.about(
            WarningKind::NotSent,
            |request| request.outcome == Outcome::NotSent && is_whole,
            |some, first| {
                (
                    format!("{some} were not sent: {}", first.error.as_deref().unwrap_or_default()),
                    "this is not the engine's doing; run `abreast doctor`".into(),
                )
            },
        );
        let is_cut_off = |request: &RequestRow| request.was_cut_off() && is_whole;
        let unfinished = self.about(WarningKind::Unfinished, is_cut_off, |some, _| {
            (
                format!("{some} were still open when the drain ended, so latencies leave out the slowest"),
                "raise window.drain if they were only slow; if they hung, see its log".into(),
            )
        });
        died.chain(failed).chain(not_sent).chain(unfinished).collect()
    }

    /// Whether all of a level's users had begun within the first tenth of its window. A shard has only some of them.
    fn fewer_users(&self) -> Option<Warning> {
        let manifest = &self.run.manifest;
        let is_part = manifest.shard.is_some() || manifest.merged.is_some();
        let shortfall = |pass: &PassRow| {
            let early = pass.window_start_ns + (pass.window_end_ns - pass.window_start_ns).times(0.1);
            let begun = self.run.requests_of(pass).1.iter().filter(|request| request.due_ns <= early);
            let begun = begun.filter_map(|request| request.user).collect::<BTreeSet<_>>().len();
            let planned = manifest.level(pass.level)?.users? as usize;
            (begun < planned).then_some((pass.level, begun, planned))
        };
        let passes =
            self.run.passes.iter().filter(|pass| *pass.engine == self.engine.name && pass.complete && !is_part);
        let short: Vec<_> = passes.filter_map(shortfall).collect();
        let (_, begun, planned) = short.last()?;
        let message =
            format!("only {begun} of {planned} users had begun a tenth into the window, so the load was lighter");
        let remedy = "make window.warmup as long as arrival.stagger, and plan at least one request for each user";
        Some(Warning::new(WarningKind::FewerUsers, message, remedy).at(short.iter().map(|(level, ..)| *level)))
    }

    fn lengths(&self) -> Vec<Warning> {
        let is_fixed = |request: &RequestRow| {
            self.run.manifest.level(request.level).is_some_and(|level| level.fixed_length && !level.overload)
        };
        let short = self.about(
            WarningKind::ShortAnswers,
            |request| request.is_short() && is_fixed(request),
            |some, first| {
                let remedy = match first.finish_reason.as_deref() {
                    Some("length") => self
                        .engine
                        .guide
                        .advice
                        .get("context")
                        .map_or("it ran out of context; raise its limit", String::as_str),
                    _ => {
                        "it does not go on past its end token; look for an option that makes it, \
                      and add that under [request.body]"
                    }
                };
                let (got, planned) = (first.output_tokens.unwrap_or(0), first.planned_output_tokens);
                (format!("{some} got a short answer, such as {got} of {planned} tokens"), remedy.into())
            },
        );
        let differs = |request: &RequestRow| {
            request.input_tokens.zip(request.planned_input_tokens).is_some_and(|(counted, planned)| counted != planned)
        };
        let inexact = self.about(WarningKind::InputLengths, differs, |some, first| {
            let (counted, planned) = (first.input_tokens.unwrap_or(0), first.planned_input_tokens.unwrap_or(0));
            let remedy = match self.engine.template_tokens.filter(|template| planned <= *template && counted > planned)
            {
                Some(template) => {
                    format!("its chat template alone takes {template} tokens; give the lengths a `min` above that")
                }
                None => "compare by the `input_tokens` column, or use endpoint = \"completions\"".into(),
            };
            (format!("{some} were not as long as planned, such as {counted} tokens for {planned}"), remedy)
        });
        let approximate = (!self.engine.exact_lengths).then(|| {
            Warning::new(
                WarningKind::ApproximateLengths,
                "it has no /tokenize, so prompt lengths are approximate",
                "name its tokenizer's path in an engine file, if it has one",
            )
        });
        short.into_iter().chain(inexact).chain(approximate).collect()
    }

    fn timing(&self) -> Vec<Warning> {
        let passes = || self.run.passes.iter().filter(|pass| *pass.engine == self.engine.name);
        let mut warnings = Vec::new();
        let mut add = |code, levels: Vec<u32>, message: String, remedy: &str| {
            warnings.extend((!levels.is_empty()).then(|| Warning::new(code, message, remedy).at(levels)))
        };
        let lost: u64 = passes().map(|pass| pass.lost_events).fold(0, u64::saturating_add);
        let levels = passes().filter(|pass| pass.lost_events > 0).map(|pass| pass.level).collect();
        add(
            WarningKind::LostEvents,
            levels,
            format!("{} were lost because the disk fell behind, so the level is invalid", counted(lost, "token event")),
            "write the run to a faster disk",
        );
        let levels = passes().filter(|pass| pass.clock_steps > 0).map(|pass| pass.level).collect();
        add(
            WarningKind::ClockStep,
            levels,
            "the system clock was stepped, and token times within 20 ms of that may be off".into(),
            "let NTP slew the clock, and run again",
        );
        let late: Vec<(u32, f64)> =
            self.results.iter().filter_map(|result| Some((result.level, client_delay_ms(self.run, result)?))).collect();
        let worst = Nanos::from_secs(late.iter().map(|(_, lag)| lag / 1e3).fold(0.0, f64::max));
        let message =
            format!("requests went out up to {worst} late (p99), through abreast itself or through connecting");
        add(WarningKind::ClientLimit, late.iter().map(|(level, _)| *level).collect(), message, CLIENT_REMEDY);
        // From a hundredth on, the gaps that were left out could have been the 99th percentile.
        let merged: Vec<&&LevelResult> = self.results.iter().filter(|result| unseen_share(result) >= 0.01).collect();
        let share = merged.iter().map(|result| unseen_share(result)).fold(0.0, f64::max);
        let delay = passes().map(|pass| pass.longest_read_delay_ns).max().unwrap_or_default();
        let message = format!(
            "up to {} of the gaps between events were not seen, because events came in one read with another; \
             the gap percentiles leave them out",
            percent(share)
        );
        let remedy = format!(
            "abreast read at most {delay} late; if that is below a token's gap, the server or a proxy buffers the stream"
        );
        add(WarningKind::MergedEvents, merged.iter().map(|result| result.level).collect(), message, &remedy);
        warnings.extend(self.about(
            WarningKind::ModelLoad,
            |request| request.model_load,
            |some, _| {
                (
                    format!("{some} waited for a router to load the model, and are left out of the latencies"),
                    "use --mode alternate, which loads it before each level".into(),
                )
            },
        ));
        warnings
    }

    fn reporting(&self) -> Vec<Warning> {
        let (EngineRecord { guide, refused_options, name, .. }, completed) =
            (self.engine, || self.requests.iter().filter(|request| request.is_ok()));
        let uncounted = self.about(
            WarningKind::UncountedTokens,
            |request| request.is_ok() && request.output_tokens_source == Some(CountSource::Events),
            |some, _| {
                (
                    format!("{some} came without usage, so their tokens are estimated by counting events"),
                    "let it send usage for stream_options.include_usage".into(),
                )
            },
        );
        let bundled = self
            .results
            .iter()
            .filter(|result| result.events.uncounted * 2 > result.events.events)
            .map(|result| result.events)
            .next()
            .map(|events| {
                let message = format!(
                    "its events hold {} tokens on average without saying how many each, \
                     so only gaps between events are known",
                    figure(events.tokens as f64 / events.events as f64)
                );
                Warning::new(WarningKind::UncountedTokens, message, "compare by TPOT")
            });
        let refused = (!refused_options.is_empty()).then(|| {
            Warning::new(
                WarningKind::RefusedOptions,
                format!("it refused {}, so requests went without", listed(refused_options)),
                "an engine file can give its own spelling",
            )
        });
        let could_reuse =
            completed().any(|request| request.ideal_cached_tokens > self.engine.template_tokens.unwrap_or(0) + 1);
        let silent = (could_reuse && completed().all(|request| request.cached_tokens.is_none())).then(|| {
            let remedy = guide
                .advice
                .get("cached_tokens")
                .map_or("let it send usage.prompt_tokens_details.cached_tokens", String::as_str);
            Warning::new(
                WarningKind::NoCachedTokens,
                "it reports no cached tokens, so its reuse is only estimated",
                remedy,
            )
        });
        let has_metrics = self
            .run
            .metrics
            .iter()
            .any(|row| *row.engine == *name && row.name < Some(crate::model::Metric::CpuSeconds));
        let no_metrics = guide.enable_metrics.as_ref().filter(|_| !has_metrics && !self.requests.is_empty());
        let no_metrics = no_metrics
            .map(|remedy| Warning::new(WarningKind::NoMetrics, "it gave no metrics, so its queue is unknown", remedy));
        [uncounted, bundled, refused, silent, no_metrics].into_iter().flatten().collect()
    }
}

fn unseen_share(result: &LevelResult) -> f64 {
    let seen = result.event_gap_ms.as_ref().map_or(0, |gaps| gaps.n);
    result.events.unseen_gaps as f64 / (seen + result.events.unseen_gaps).max(1) as f64
}

fn usual_remedy(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Timeout => "if it was only slow, raise stall_timeout or lower the load",
        Outcome::ConnectError => "it was down or its backlog was full; see its log",
        Outcome::Truncated => "see whether it crashed, or whether a proxy cut the stream",
        Outcome::ProtocolError => "check what stands between abreast and the engine",
        _ => "see its log, and the `error` column of requests.parquet",
    }
}
