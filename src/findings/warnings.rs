//! Doubts about a measurement. Each names its remedy.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::results::LevelResult;
use crate::engines::EngineRecord;
use crate::tables::{CountSource, RequestRow, Run, Status};
use crate::text::{clipped, count, counted, figure, listed, percent};
use crate::time::Nanos;
use crate::wire::Outcome;

/// Sends later than this, and later than a hundredth of the TTFT, are abreast's own delay.
const LATE_MS: f64 = 5.0;

pub const CLIENT_REMEDY: &str = "give abreast a free core or more --threads; `abreast doctor` shows its ceiling";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    Simulated,
    Partial,
    EngineDied,
    LostEvents,
    Failures,
    NotSent,
    ClientLimit,
    Unfair,
    Uncontrolled,
    ShortAnswers,
    InputLengths,
    ApproximateLengths,
    UncountedTokens,
    MergedEvents,
    ModelLoad,
    Unfinished,
    ClockStep,
    RefusedOptions,
    SkippedRows,
    NoCachedTokens,
    NoMetrics,
    Probes,
    Shards,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Warning {
    pub code: Doubt,
    pub engine: Option<String>,
    /// The levels that it is about; none where it is about all.
    pub levels: Vec<u32>,
    pub message: String,
    pub remedy: String,
}

impl Warning {
    pub fn new(code: Doubt, message: impl Into<String>, remedy: impl Into<String>) -> Warning {
        Warning { code, engine: None, levels: Vec::new(), message: message.into(), remedy: remedy.into() }
    }

    /// The message, after whom and which levels it is about.
    pub fn sentence(&self, manifest: &crate::tables::Manifest) -> String {
        let levels = at_levels(&self.levels, manifest);
        self.engine
            .as_ref()
            .map_or_else(|| self.message.clone(), |engine| format!("{engine}{levels}: {}", self.message))
    }

    fn at(mut self, levels: impl IntoIterator<Item = u32>) -> Warning {
        self.levels = std::collections::BTreeSet::from_iter(levels).into_iter().collect();
        self
    }
}

/// As in " at 4 users". Nothing where they are all of the run's levels, or none.
pub fn at_levels(levels: &[u32], manifest: &crate::tables::Manifest) -> String {
    let labels = levels.iter().filter_map(|level| manifest.level(*level)).map(|level| &*level.label);
    match levels.len() {
        count if count == 0 || count == manifest.levels.len() => String::new(),
        1..=3 => format!(" at {}", labels.collect::<Vec<_>>().join("; ")),
        count => format!(" at {count} levels"),
    }
}

pub fn find(run: &Run, results: &[LevelResult]) -> Vec<Warning> {
    let mut warnings = about_the_run(run);
    for engine in &run.manifest.engines {
        let requests: Vec<&RequestRow> =
            run.requests.iter().filter(|request| request.is_measured() && *request.engine == engine.name).collect();
        let results: Vec<&LevelResult> = results.iter().filter(|result| result.engine == engine.name).collect();
        let check = EngineCheck { run, engine, requests, results };
        let found = [check.outcomes(), check.lengths(), check.timing(), check.reporting()].into_iter().flatten();
        warnings.extend(found.map(|warning| Warning { engine: Some(engine.name.clone()), ..warning }));
    }
    warnings
}

fn about_the_run(run: &Run) -> Vec<Warning> {
    let (manifest, mut warnings) = (&run.manifest, Vec::new());
    let simulated: Vec<&str> =
        manifest.engines.iter().filter(|engine| engine.simulated).map(|engine| &*engine.name).collect();
    if !simulated.is_empty() {
        warnings.push(Warning::new(
            Doubt::Simulated,
            format!("the figures of {} are simulated", listed(simulated)),
            "measure a real engine before drawing conclusions",
        ));
    }
    if manifest.status == Status::Partial {
        let why = manifest.notes.last().map_or("it was killed, or is still going", String::as_str);
        warnings.push(Warning::new(
            Doubt::Partial,
            format!("the run is partial: {why}"),
            "what was measured stands; run it again for the rest",
        ));
    }
    warnings.extend(about_shards(manifest));
    let caveats = manifest.caveats.iter();
    warnings.extend(caveats.map(|caveat| Warning::new(Doubt::Uncontrolled, &caveat.message, &caveat.remedy)));
    let skipped = manifest
        .levels
        .iter()
        .filter_map(|level| level.recording.as_ref())
        .flat_map(|recording| recording.skipped.sentences());
    let remedy = "mend those lines, if they should have been sent";
    warnings.extend(
        std::collections::BTreeSet::from_iter(skipped)
            .into_iter()
            .map(|sentence| Warning::new(Doubt::SkippedRows, sentence, remedy)),
    );
    warnings
}

fn about_shards(manifest: &crate::tables::Manifest) -> Vec<Warning> {
    let warn = |message: String, remedy: &str| Warning::new(Doubt::Shards, message, remedy);
    let part = manifest.shard.map(|shard| {
        warn(
            format!("this is shard {} of {}, with its part of the load", shard.index, shard.count),
            "`abreast report` merges the shards' folders",
        )
    });
    let missing = manifest.merged.as_ref().filter(|merged| !merged.missing.is_empty()).map(|merged| {
        let message = format!(
            "of {} shards these are missing, and their load with them: {}",
            merged.shards,
            listed(&merged.missing)
        );
        warn(message, "name every shard's folder; if one never ran, the engines had less load than planned")
    });
    let unsure = manifest
        .merged
        .as_ref()
        .filter(|merged| merged.clock_uncertainty_ns.is_none_or(|apart| apart > Nanos::millis(50)));
    let unsure = unsure.map(|merged| {
        let apart = merged.clock_uncertainty_ns.map_or("any distance".into(), |apart| apart.to_string());
        let message =
            format!("the shards' clocks may have been {apart} apart, which blurs the window's edges but no latency");
        warn(message, "run chrony or another NTP client on each machine")
    });
    [part, missing, unsure].into_iter().flatten().collect()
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
        code: Doubt,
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
                Doubt::EngineDied,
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
                Doubt::Failures,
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
            Doubt::NotSent,
            |request| request.outcome == Outcome::NotSent && is_whole,
            |some, first| {
                (
                    format!("{some} were not sent: {}", first.error.as_deref().unwrap_or_default()),
                    "this is not the engine's doing; run `abreast doctor`".into(),
                )
            },
        );
        let is_cut_off = |request: &RequestRow| {
            request.outcome == Outcome::Cancelled && request.planned_cancel_tokens.is_none() && is_whole
        };
        let unfinished = self.about(Doubt::Unfinished, is_cut_off, |some, _| {
            (
                format!("{some} were still open when the drain ended, so latencies leave out the slowest"),
                "raise window.drain".into(),
            )
        });
        died.chain(failed).chain(not_sent).chain(unfinished).collect()
    }

    fn lengths(&self) -> Vec<Warning> {
        let is_fixed = |request: &RequestRow| {
            self.run.manifest.level(request.level).is_some_and(|level| level.fixed_length && !level.overload)
        };
        let short = self.about(Doubt::ShortAnswers, |request| request.is_short() && is_fixed(request), |some, first| {
            let remedy = match first.finish_reason.as_deref() {
                Some("length") => self.engine.guide.advice.get("context").map_or("it ran out of context; raise its limit", String::as_str),
                _ => "it does not go on past its end token; look for an option that makes it, and add that under [request.body]",
            };
            (format!("{some} got a short answer, such as {} of {} tokens", first.output_tokens.unwrap_or(0), first.planned_output_tokens), remedy.into())
        });
        let differs = |request: &RequestRow| {
            request.input_tokens.zip(request.planned_input_tokens).is_some_and(|(counted, planned)| counted != planned)
        };
        let inexact = self.about(Doubt::InputLengths, differs, |some, first| {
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
                Doubt::ApproximateLengths,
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
            Doubt::LostEvents,
            levels,
            format!("{} were lost because the disk fell behind, so the level is invalid", counted(lost, "token event")),
            "write the run to a faster disk",
        );
        let levels = passes().filter(|pass| pass.clock_steps > 0).map(|pass| pass.level).collect();
        add(
            Doubt::ClockStep,
            levels,
            "the system clock was stepped, and token times within 0.1 s of that may be off".into(),
            "let NTP slew the clock, and run again",
        );
        let late: Vec<(u32, f64)> =
            self.results.iter().filter_map(|result| Some((result.level, client_delay_ms(result)?))).collect();
        let worst = Nanos::from_secs(late.iter().map(|(_, lag)| lag / 1e3).fold(0.0, f64::max));
        let message =
            format!("abreast itself, or connecting, was the limit: requests went out up to {worst} late (p99)");
        add(Doubt::ClientLimit, late.iter().map(|(level, _)| *level).collect(), message, CLIENT_REMEDY);
        let merged: Vec<&&LevelResult> =
            self.results.iter().filter(|result| result.events.merged * 20 > result.events.events).collect();
        let share =
            merged.iter().map(|result| result.events.merged as f64 / result.events.events as f64).fold(0.0, f64::max);
        let delay = passes().map(|pass| pass.longest_read_delay_ns).max().unwrap_or_default();
        let message =
            format!("up to {} of events came in one read with another, so their gaps were not seen", percent(share));
        let remedy = format!(
            "abreast read at most {delay} late; if that is below a token's gap, the server or a proxy buffers the stream"
        );
        add(Doubt::MergedEvents, merged.iter().map(|result| result.level).collect(), message, &remedy);
        warnings.extend(self.about(
            Doubt::ModelLoad,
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
            Doubt::UncountedTokens,
            |request| request.is_ok() && request.output_tokens_source == Some(CountSource::Events),
            |some, _| {
                (
                    format!("{some} came without usage, so their tokens are estimated by counting events"),
                    "let it send usage for stream_options.include_usage".into(),
                )
            },
        );
        let bundled = self.results.iter().filter(|result| result.events.uncounted * 2 > result.events.events).map(|result| result.events).next().map(|events| {
            let message = format!("its events hold {} tokens on average without saying how many each, so only gaps between events are known", figure(events.tokens as f64 / events.events as f64));
            Warning::new(Doubt::UncountedTokens, message, "compare by TPOT")
        });
        let refused = (!refused_options.is_empty()).then(|| {
            Warning::new(
                Doubt::RefusedOptions,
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
            Warning::new(Doubt::NoCachedTokens, "it reports no cached tokens, so its reuse is only estimated", remedy)
        });
        let has_metrics = self
            .run
            .metrics
            .iter()
            .any(|row| *row.engine == *name && row.name < Some(crate::engines::kind::Metric::CpuSeconds));
        let no_metrics = guide.enable_metrics.as_ref().filter(|_| !has_metrics && !self.requests.is_empty());
        let no_metrics = no_metrics
            .map(|remedy| Warning::new(Doubt::NoMetrics, "it gave no metrics, so its queue is unknown", remedy));
        [uncounted, bundled, refused, silent, no_metrics].into_iter().flatten().collect()
    }
}

/// The 99th percentile of the send lag, where it is long enough to matter. A closed loop's latencies leave the lag
/// out, so there it matters only as idle time.
pub fn client_delay_ms(result: &LevelResult) -> Option<f64> {
    let lag = result.send_lag_ms.as_ref()?;
    let typical = |of: &Option<super::Distribution>| of.as_ref().map_or(0.0, |distribution| distribution.p50.value);
    let matters = match result.users {
        Some(_) => lag.mean > (typical(&result.end_to_end_ms) / 50.0).max(1.0),
        None => lag.p99.value > (typical(&result.ttft_ms) / 100.0).max(LATE_MS),
    };
    matters.then_some(lag.p99.value)
}

pub fn outcome_name(outcome: Outcome) -> String {
    serde_json::json!(outcome).as_str().unwrap_or_default().to_owned()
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
