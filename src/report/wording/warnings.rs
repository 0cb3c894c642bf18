//! Each warning as a message and a remedy.

use std::collections::BTreeSet;

use serde::Serialize;

use super::fairness;
use super::names::at_levels;
use crate::findings::path::{IdProblem, PathPoint};
use crate::findings::warnings::{Affected, Problem, Warning, WarningKind};
use crate::model::{Caveat, EngineRecord, FirstRows, Manifest, Outcome, RequestChange, Skipped, Unsent, load_name};
use crate::text::{clipped, count, counted, figure, listed, percent};
use crate::time::Nanos;

pub const CLIENT_REMEDY: &str = "give abreast a free core or more --threads; `abreast doctor` shows its ceiling";

pub const REPLICAS_MESSAGE: &str =
    "several replicas seem to answer at this address, since its counters jump back and forth";
pub const REPLICAS_REMEDY: &str = "attach to each replica's own address for its queue and cache";

const MAX_ERROR_CHARS: usize = 240;
const MAX_NAMED_FUNCTIONS: usize = 3;

/// A warning as `summary.json` has it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WarningText {
    pub code: WarningKind,
    pub engine: Option<String>,
    pub levels: Vec<u32>,
    pub message: String,
    pub remedy: String,
}

impl WarningText {
    /// The message, after the engine and the levels that it is about.
    pub fn sentence(&self, manifest: &Manifest) -> String {
        match &self.engine {
            Some(engine) => format!("{engine}{}: {}", at_levels(&self.levels, manifest), self.message),
            None => self.message.clone(),
        }
    }
}

/// Warnings that read the same, such as those of a handicap that all engines share, are given once.
pub fn describe(warnings: &[Warning], manifest: &Manifest) -> Vec<WarningText> {
    let mut texts = Vec::new();
    for warning in warnings {
        for message in messages(warning, manifest) {
            let text = WarningText {
                code: warning.problem.kind(),
                engine: warning.engine.clone(),
                levels: warning.levels.clone(),
                message,
                remedy: match warning.problem {
                    Problem::Partial if manifest.tuning.is_some() => "add --resume to go on".into(),
                    _ => remedy(&warning.problem, warning.engine.as_ref().and_then(|name| manifest.engine(name))),
                },
            };
            if !texts.contains(&text) {
                texts.push(text);
            }
        }
        if let (Problem::Predicted, Some(prediction)) = (&warning.problem, &manifest.prediction) {
            for Caveat { message, remedy } in super::prediction::doubts(prediction, manifest) {
                texts.push(WarningText {
                    code: WarningKind::Predicted,
                    engine: None,
                    levels: Vec::new(),
                    message,
                    remedy,
                });
            }
        }
    }
    texts
}

fn some(affected: &Affected) -> String {
    format!("{} of {}", count(affected.requests), counted(affected.of, "request"))
}

/// One message, except that skipped rows have one for each reason.
fn messages(warning: &Warning, manifest: &Manifest) -> Vec<String> {
    // Names the level that the figures are from, where the warning is about several.
    let at = |level: &u32| {
        if warning.levels.len() > 1 { format!("at {}, ", load_name(&manifest.label(*level))) } else { String::new() }
    };
    let message = match &warning.problem {
        Problem::Predicted => "every figure here is predicted, and none was measured".into(),
        Problem::Simulated { engines } => format!("the figures of {} are simulated", listed(engines)),
        Problem::Partial => {
            let why = manifest.notes.last().map_or("it was killed, or is still going", String::as_str);
            format!("the run is partial: {why}")
        }
        Problem::OneShard(shard) => {
            format!("this is shard {} of {}, with its part of the load", shard.index, shard.count)
        }
        Problem::MissingShards { shards, missing } => {
            format!("of {shards} shards these are missing, so their load is not in the figures: {}", listed(missing))
        }
        Problem::ShardClocksApart(apart) => {
            let apart = apart.map_or("any distance".into(), |apart| apart.to_string());
            format!(
                "the shards' clocks may have been {apart} apart, which shifts the window's edges and changes no latency"
            )
        }
        Problem::Uncontrolled(caveat) => caveat.message.clone(),
        Problem::SkippedRows(skipped) => {
            return BTreeSet::from_iter(skipped.iter().flat_map(Skipped::sentences)).into_iter().collect();
        }
        Problem::UnsentParts(unsent) => {
            return BTreeSet::from_iter(unsent.iter().flat_map(Unsent::sentences)).into_iter().collect();
        }
        Problem::UnrepresentativeSample { level, rows } => {
            first_rows(rows, &manifest.label(*level), warning.levels.len())
        }
        Problem::FailedCheck(check) => fairness::detail(check, manifest),
        Problem::Handicap(handicap) => fairness::handicap_warning(handicap),

        Problem::EngineDied { log_tail } => format!("during the run {log_tail}"),
        Problem::Failures { affected, outcome, error } => {
            let error = clipped(error.as_deref().unwrap_or_default(), MAX_ERROR_CHARS);
            format!("{} failed ({}): {error}", some(affected), outcome.name())
        }
        Problem::RateLimited { affected, error } => format!(
            "{} were refused by its host's rate limit, so throughput there shows that limit and not the engine's speed: {}",
            some(affected),
            clipped(error.as_deref().unwrap_or_default(), MAX_ERROR_CHARS)
        ),
        Problem::NotSent { affected, error } => {
            format!("{} were not sent: {}", some(affected), error.as_deref().unwrap_or_default())
        }
        Problem::Unfinished(affected) => {
            format!("{} were still open when the drain ended, so latencies leave out the slowest", some(affected))
        }
        Problem::FewerUsers { begun, planned } => {
            format!("only {begun} of {planned} users had begun a tenth into the window, so the load was lighter")
        }
        Problem::ShortAnswers { affected, tokens, planned, .. } => {
            format!("{} got a short answer, such as {tokens} of {planned} tokens", some(affected))
        }
        Problem::RepeatingAnswers(affected) => {
            format!("{} were ended early by the engine, because the model repeated one token", some(affected))
        }
        Problem::LongAnswers { affected, tokens, planned } => {
            format!("{} got a longer answer than was asked for, such as {tokens} tokens for {planned}", some(affected))
        }
        Problem::HiddenReasoning { affected, hidden, tokens } => format!(
            "{} had reasoning that was not streamed, such as {hidden} of {tokens} tokens. TTFT includes the time to \
             write it, throughput counts it, and TPOT is of the streamed tokens",
            some(affected)
        ),
        Problem::InputLengths { affected, tokens, planned } => {
            format!("{} were not as long as planned, such as {tokens} tokens for {planned}", some(affected))
        }
        Problem::SpeculationOnRandomWords => {
            "it decodes speculatively, and the prompts are random words. How much of a \
                                              draft is accepted depends on the text, so its speed on real text may be \
                                              much higher or lower"
                .into()
        }
        Problem::NoTokenizer => "it has no /tokenize, so prompt lengths are approximate".into(),
        Problem::LostEvents(events) => {
            format!(
                "{} were lost because the disk fell behind, so the level is invalid",
                counted(*events, "token event")
            )
        }
        Problem::ClockStep => "the system clock was stepped, and token times within 20 ms of that may be off".into(),
        Problem::SendLag { p99 } => {
            format!("requests went out up to {p99} late (p99), because abreast was busy or connecting was slow")
        }
        Problem::MergedEvents { unseen_share, .. } => format!(
            "up to {} of the gaps between events were not seen, because events came in one read with another; \
             the gap percentiles leave them out",
            percent(*unseen_share)
        ),
        Problem::ModelLoad(affected) => {
            format!("{} waited for a router to load the model, and are left out of the latencies", some(affected))
        }
        Problem::NoUsage(affected) => {
            format!("{} came without usage, so their tokens are estimated by counting events", some(affected))
        }
        Problem::SeveralTokensPerEvent { mean } => format!(
            "its events hold {} tokens on average without saying how many each, so only gaps between events are known",
            figure(*mean)
        ),
        Problem::RefusedOptions(options) => {
            format!("it refused {}, so requests were sent without that", listed(options))
        }
        Problem::ChangedRequests(change) => request_change(*change).into(),
        Problem::Replicas => format!(
            "{REPLICAS_MESSAGE}. Its metrics are left out, its slots and cache size are one replica's, and prefix reuse \
             depends on the routing"
        ),
        Problem::NoCachedTokens => "it reports no cached tokens, so its reuse is only estimated".into(),
        Problem::NoMetrics => "it gave no metrics, so its queue is unknown".into(),

        Problem::Stalled { level, stalls } => format!(
            "{}it wrote no token for {} of the window while requests were open ({}, {} in all)",
            at(level),
            percent(stalls.share),
            counted(stalls.seconds.len(), "stall"),
            Nanos::from_secs(stalls.seconds.iter().sum()),
        ),
        Problem::Overloaded { level, overload, served_per_s } => format!(
            "overloaded: {}{} requests/s arrived and {} completed, so the backlog grew from {} to {} requests. \
             Its latencies depend on how long the level ran{}",
            at(level),
            figure(overload.arrivals_per_s),
            figure(*served_per_s),
            figure(overload.backlog.0),
            figure(overload.backlog.1),
            if manifest.prediction.is_some() { "" } else { ", and have no intervals" },
        ),
        Problem::StillFilling => "the requests in flight were still rising when the window ended, so it is too short \
                                  to show whether the engine can sustain this load"
            .into(),
        Problem::WindowEdges { level, counted, spread } => format!(
            "its throughput depends on where the window cuts its requests: {}{} tokens/s fell inside, and {} with each \
             request spread over its whole cycle",
            at(level),
            figure(*counted),
            figure(*spread),
        ),
        Problem::Drift(drift) => format!(
            "its speed changed during the run: at the same loads, TPOT was {} times as long in repeat {} as in repeat {}",
            figure(drift.tpot_ratio),
            drift.slowest_repeat + 1,
            drift.fastest_repeat + 1,
        ),

        Problem::NoProbes { notes } => {
            format!("it has no probes, so only the phases that it reports are known: {}", notes.join("; "))
        }
        Problem::MissedProbes(missed) => {
            let mut names: Vec<String> =
                missed.iter().take(MAX_NAMED_FUNCTIONS).map(|missed| missed.name.clone()).collect();
            if missed.len() > names.len() {
                names.push(format!("{} more", count(missed.len() - names.len())));
            }
            format!("probes missed {} ({})", listed(names), missed.first().map_or("", |first| &first.reason))
        }
        Problem::ProbeIds { request_id, problem } => {
            format!("{}, so no figure rests on its probes", id_problem(request_id, *problem))
        }
        Problem::NoRequestFollowed => "its probes followed none of the requests".into(),
        Problem::LostProbeEvents(events) => {
            format!("up to {} did not fit in the buffer", counted(*events, "probe event"))
        }
        Problem::ProbeNotes(notes) => notes.join("; "),
        Problem::NoOperators => "none of its operators were timed".into(),
        Problem::InflatedSamples(inflation) => format!(
            "most of its sampled steps took at least {} longer than plain steps of the same shape, so their shares by class \
             may not hold for plain steps",
            percent(*inflation)
        ),
    };
    vec![message]
}

fn request_change(change: RequestChange) -> &'static str {
    match change {
        RequestChange::MaxTokensRefused => "it refused max_tokens, so requests were sent with max_completion_tokens",
        RequestChange::MaxTokensIgnored => "it ignored max_tokens, so requests were sent with max_completion_tokens",
        RequestChange::ChatEndpoint => "the workload is for another API, and was sent to the chat endpoint in its URL",
        RequestChange::CompletionsEndpoint => {
            "the workload is for another API, and was sent to the completions endpoint in its URL"
        }
        RequestChange::ResponsesEndpoint => {
            "the workload is for another API, and was sent to the Responses endpoint in its URL"
        }
        RequestChange::MessagesEndpoint => {
            "the workload is for another API, and was sent to the Messages endpoint in its URL"
        }
        RequestChange::ToolsRefused => {
            "it refused tools, so their definitions, calls and results were sent as the text of ordinary messages"
        }
        RequestChange::ToolsNotRendered => {
            "its chat template leaves out tools or their calls, so they were sent as the text of ordinary messages"
        }
        RequestChange::ReasoningRefused => {
            "it refused the reasoning of earlier answers, so that was left out and prompts were shorter"
        }
    }
}

fn first_rows(FirstRows { sent, slice, is_slice_whole }: &FirstRows, label: &str, levels: usize) -> String {
    let (all, rest) = match is_slice_whole {
        true => (count(slice.requests), "the whole slice".to_owned()),
        false => (format!("{} or more", count(slice.requests)), format!("the first {}", count(slice.requests))),
    };
    let others = match levels {
        ..=1 => String::new(),
        _ => format!(". Likewise at {}", counted(levels - 1, "other level")),
    };
    format!(
        "the level “{label}” sent only the first {} of the recording's {all} requests. They average {} tokens in and \
         {} out, against {} and {} in {rest}{others}",
        count(sent.requests),
        figure(sent.input_tokens),
        figure(sent.output_tokens),
        figure(slice.input_tokens),
        figure(slice.output_tokens),
    )
}

fn id_problem(request_id: &str, problem: IdProblem) -> String {
    match problem {
        IdProblem::NeverSeen => {
            format!("no probe saw the request {request_id}; its X-Request-Id must reach the engine over plain HTTP")
        }
        IdProblem::NotFollowedTo(point) => {
            let point = match point {
                PathPoint::Queue => "the queue",
                PathPoint::Batch => "a batch",
                PathPoint::Model => "the model",
                PathPoint::Response => "its answer",
            };
            format!("the request {request_id} could not be followed to {point}")
        }
        IdProblem::OtherClock => {
            format!("the batches of {request_id} lie outside its time: the engine's clock is not this machine's")
        }
        IdProblem::PromptLength { seen, reported } => {
            format!("the batches of {request_id} show a prompt of {seen} tokens, and the server reports {reported}")
        }
    }
}

/// The engine's file gives the remedy where it knows one.
fn remedy(problem: &Problem, engine: Option<&EngineRecord>) -> String {
    let guide = engine.map(|engine| &engine.guide);
    let advice = |key: &str| guide?.advice.get(key).map(String::as_str);
    let remedy = match problem {
        Problem::Predicted => "measure the load that decides, and `abreast compare` then gives the error",
        Problem::Simulated { .. } => "measure a real engine before drawing conclusions",
        Problem::Partial => "the figures that it has are valid; run it again for the rest",
        Problem::OneShard(_) => "`abreast report` merges the shards' folders",
        Problem::MissingShards { .. } => {
            "name every shard's folder; if one never ran, the engines had less load than planned"
        }
        Problem::ShardClocksApart(_) => "run chrony or another NTP client on each machine",
        Problem::Uncontrolled(caveat) => &caveat.remedy,
        Problem::SkippedRows(_) => "correct those lines, if they should have been sent",
        Problem::UnsentParts(_) => {
            "prompts that are sent as text lack those parts; in a recording without text, words of the same length stand in"
        }
        Problem::UnrepresentativeSample { .. } => {
            "remove window.duration and window.requests, so that every load sends the whole slice; recording.sample \
             shortens it evenly, and recording.speed varies the load on the recording's own timing"
        }
        Problem::FailedCheck(check) => fairness::remedy(check.kind),
        Problem::Handicap(handicap) => &handicap.remedy,

        Problem::EngineDied { .. } => "its whole log is in the run's logs folder",
        Problem::Failures { outcome, error, .. } => {
            let known = guide.zip(error.as_deref()).and_then(|(guide, error)| guide.explain(error));
            known.map_or(usual_remedy(*outcome), |known| &known.remedy)
        }
        Problem::RateLimited { error, .. } => {
            let known = guide.zip(error.as_deref()).and_then(|(guide, error)| guide.explain(error));
            known.map_or("lower the load, or have the limit raised for this key", |known| &known.remedy)
        }
        Problem::RepeatingAnswers(_) => "give it real text with prompts.corpus, or a temperature under [request.body]",
        Problem::LongAnswers { .. } => {
            "it does not keep to the token limit; compare by TTFT and TPOT, or add its own limit field under [request.body]"
        }
        Problem::HiddenReasoning { .. } => {
            "to time the prompt alone, turn reasoning off under [request.body], as with reasoning_effort"
        }
        Problem::ChangedRequests(RequestChange::MaxTokensRefused | RequestChange::MaxTokensIgnored) => {
            "nothing needs to change; that limit also counts reasoning tokens"
        }
        Problem::ChangedRequests(RequestChange::ChatEndpoint) => {
            "add --set endpoint=chat, so that every engine gets chats"
        }
        Problem::ChangedRequests(RequestChange::CompletionsEndpoint) => {
            "add --set endpoint=completions, or give the URL of its chat endpoint"
        }
        Problem::ChangedRequests(RequestChange::ResponsesEndpoint) => {
            "add --set endpoint=responses, so that every engine gets that API"
        }
        Problem::ChangedRequests(RequestChange::MessagesEndpoint) => {
            "add --set endpoint=messages, so that every engine gets that API"
        }
        Problem::ChangedRequests(RequestChange::ToolsRefused | RequestChange::ToolsNotRendered) => {
            let fix = advice("tools").unwrap_or("give it a model and a chat template that take tools");
            &format!("the prompts still hold them; to send them as tools, {fix}")
        }
        Problem::ChangedRequests(RequestChange::ReasoningRefused) => {
            "compare by the `input_tokens` column, or try another `endpoint`"
        }
        Problem::Replicas => REPLICAS_REMEDY,
        Problem::NotSent { .. } => "the cause is on the client's side; run `abreast doctor`",
        Problem::Unfinished(_) => "raise window.drain if they were only slow; if they hung, see its log",
        Problem::FewerUsers { .. } => {
            "make window.warmup as long as arrival.stagger, and plan at least one request for each user"
        }
        Problem::ShortAnswers { reached_context_limit: true, .. } => {
            advice("context").unwrap_or("it ran out of context; raise its limit")
        }
        Problem::ShortAnswers { .. } => advice("short_answers").unwrap_or(
            "it stops at its end-of-sequence token; if it has an option to ignore that, add it under [request.body]",
        ),
        Problem::InputLengths { tokens, planned, .. } => match engine.and_then(|engine| engine.template_tokens) {
            Some(template) if *planned <= template && tokens > planned => {
                &format!("its chat template alone takes {template} tokens; give the lengths a `min` above that")
            }
            _ => "compare by the `input_tokens` column, or use endpoint = \"completions\"",
        },
        Problem::SpeculationOnRandomWords => {
            "cut prompts from text like your own with --set prompts.corpus=FILE, or replay a recording that has the text"
        }
        Problem::NoTokenizer => "name its tokenizer's path in an engine file, if it has one",
        Problem::LostEvents(_) => "write the run to a faster disk",
        Problem::ClockStep => "let NTP slew the clock, and run again",
        Problem::SendLag { .. } => CLIENT_REMEDY,
        Problem::MergedEvents { by_speculation: true, .. } => {
            "speculative decoding writes the tokens of one step together; compare by TPOT"
        }
        Problem::MergedEvents { longest_read_delay, .. } => &format!(
            "abreast read at most {longest_read_delay} late; if that is below the ITL, the server or a proxy buffers the stream"
        ),
        Problem::ModelLoad(_) => "use --mode alternate, which loads it before each level",
        Problem::NoUsage(_) => "let it send usage for stream_options.include_usage",
        Problem::SeveralTokensPerEvent { .. } => "compare by TPOT",
        Problem::RefusedOptions(_) => "an engine file can give the engine's own name for an option",
        Problem::NoCachedTokens => {
            advice("cached_tokens").unwrap_or("let it send usage.prompt_tokens_details.cached_tokens")
        }
        Problem::NoMetrics => guide.and_then(|guide| guide.enable_metrics.as_deref()).unwrap_or_default(),

        Problem::Stalled { .. } => {
            "see its log for that time; the latency percentiles show little of a stall, since few requests were in it"
        }
        Problem::Overloaded { .. } => {
            "offer a lower rate or add capacity; `abreast run capacity` finds the highest load that meets an SLO"
        }
        Problem::StillFilling => "make window.warmup and window.duration each several times as long as a request",
        Problem::WindowEdges { .. } => {
            "lengthen window.duration, or set arrival.stagger so that users do not start together"
        }
        Problem::Drift(_) => {
            "look for other work on the machine, heat or a shared host; the intervals include this change, \
             but another run may differ by more"
        }

        Problem::NoProbes { .. } => {
            "launch it from a lineup, or start it as `abreast probe -- COMMAND`; docs/tracing.md says what probes need"
        }
        Problem::MissedProbes(_) => "manifest.json gives each reason; an engine file can give a function's other names",
        Problem::ProbeIds { .. } => "probe a build that has its symbols, or correct the ids in its engine file",
        Problem::NoRequestFollowed => {
            "check that the probe folder is this engine's, and that X-Request-Id reaches it over plain HTTP"
        }
        Problem::LostProbeEvents(_) => "shorten the window, or raise probes.buffer_mib in its engine file",
        Problem::ProbeNotes(_) => "see docs/tracing.md",
        Problem::NoOperators => "docs/operators.md says what an engine needs for that",
        Problem::InflatedSamples(_) => {
            "timing adds about as much to every operator, so small ones look larger than they are; use a larger batch \
             or a quieter machine"
        }
    };
    remedy.to_owned()
}

fn usual_remedy(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Timeout => "if it was only slow, raise stall_timeout or lower the load",
        Outcome::ConnectError => "it was down or its backlog was full; see its log",
        Outcome::Truncated => "see whether it crashed, or whether a proxy cut the stream",
        Outcome::ProtocolError => "check any proxy between abreast and the engine",
        _ => "see its log, and the `error` column of requests.parquet",
    }
}
