//! Whether the engines met on equal terms. Each difference is named, and so is whatever could not be checked.

use std::collections::HashMap;

use serde::Serialize;

use super::disclosure::{kv_precision, precision};
use super::handicaps::{self, Handicap};
use super::warnings::{Warning, WarningKind};
use crate::model::{EngineRecord, Metric, Mode, RequestRow, ReuseRow, Run};
use crate::text::{count, counted, listed};

/// A tokenizer may put a token or two of its own ahead of every prompt.
const FREE_HIT: u32 = 2;

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub check: Term,
    pub status: Standing,
    pub detail: String,
    /// Those that the check `build` found.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub handicaps: Vec<Handicap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Term {
    Prompts,
    PromptTokens,
    OutputTokens,
    KvSize,
    Precision,
    CacheHits,
    Device,
    Build,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Fair,
    Unfair,
    Unknown,
}

impl Term {
    pub fn title(self) -> &'static str {
        match self {
            Term::Prompts => "Same prompts",
            Term::PromptTokens => "Same token counts",
            Term::OutputTokens => "Same output lengths",
            Term::KvSize => "Same KV size",
            Term::Precision => "Same weights",
            Term::CacheHits => "No unplanned cache hits",
            Term::Device => "No shared device",
            Term::Build => "Comparable builds",
        }
    }

    fn remedy(self) -> &'static str {
        match self {
            Term::Prompts => "use scripted history, so that each engine gets the same bytes",
            Term::PromptTokens => "their templates or tokenizers differ; endpoint = \"completions\" sends token ids",
            Term::OutputTokens => "compare by TPOT, or make every engine write to the planned length",
            Term::KvSize => "launch them from a lineup with `kv_tokens`, and leave the cache's flags to abreast",
            Term::Precision => "give each the same checkpoint at the same precision, unless that is the comparison",
            Term::CacheHits => "leave out --salt, or restart the engine first",
            Term::Device => "use --mode alternate, or give each engine its own `cpus` or GPU",
            Term::Build => "build and start each engine as its makers advise",
        }
    }
}

impl Check {
    /// A short clause for each thing that failed the check, such as "vllm runs in eager mode".
    pub fn failures(&self) -> Vec<&str> {
        match self.status {
            Standing::Unfair if self.handicaps.is_empty() => vec![&self.detail],
            _ => self.handicaps.iter().filter(|found| found.is_unfair()).map(|found| found.summary.as_str()).collect(),
        }
    }

    /// Each handicap has a remedy of its own. One that all engines share fails no check, and is still warned of.
    pub fn warnings(&self) -> Vec<Warning> {
        if self.status == Standing::Unfair && self.handicaps.is_empty() {
            return vec![Warning::new(WarningKind::Unfair, &self.detail, self.check.remedy())];
        }
        let mut warnings: Vec<Warning> = Vec::new();
        for warning in self.handicaps.iter().map(Handicap::warning) {
            if !warnings.iter().any(|known| (&known.message, &known.remedy) == (&warning.message, &warning.remedy)) {
                warnings.push(warning);
            }
        }
        warnings
    }
}

type CheckResult = (Standing, String);

pub fn check(run: &Run, reuse: &[ReuseRow]) -> Vec<Check> {
    let mut checks = Vec::new();
    if run.manifest.engines.len() > 1 {
        let twins = twins(run);
        checks.extend([
            (Term::Prompts, prompts(&twins)),
            (Term::PromptTokens, same_count(&twins, "prompt", |request| request.input_tokens)),
            (Term::OutputTokens, same_count(&twins, "answer", |request| output_length(run, request))),
            (Term::KvSize, kv_size(run)),
            (Term::Precision, weights(run)),
            (Term::Device, device(run)),
        ]);
    }
    checks.push((Term::CacheHits, cache_hits(run, reuse)));
    let plain = |(check, (status, detail))| Check { check, status, detail, handicaps: Vec::new() };
    let mut checks: Vec<Check> = checks.into_iter().map(plain).collect();
    let build = handicaps::check(&run.manifest);
    checks.push(Check { check: Term::Build, status: build.status, detail: build.detail, handicaps: build.handicaps });
    checks
}

/// Each measured request with the first other engine's that has its index.
fn twins(run: &Run) -> Vec<(&RequestRow, &RequestRow)> {
    let mut twins = Vec::new();
    for requests in run.requests.chunk_by(|a, b| (a.level, a.repeat) == (b.level, b.repeat)) {
        let mut firsts = HashMap::new();
        for request in requests.iter().filter(|request| request.is_measured()) {
            let first = *firsts.entry(request.index).or_insert(request);
            twins.extend((first.engine != request.engine).then_some((first, request)));
        }
    }
    twins
}

fn prompts(twins: &[(&RequestRow, &RequestRow)]) -> CheckResult {
    let is_live = |request: &RequestRow| request.answer_id.is_some() && request.turn > Some(0);
    let planned = |request: &RequestRow| (request.planned_input_tokens, request.planned_output_tokens);
    let differing = twins.iter().filter(|(a, b)| is_live(a) || planned(a) != planned(b)).count();
    match (twins.len(), differing) {
        (0, _) => (Standing::Unknown, "no request went to more than one engine".into()),
        (all, 0) => (Standing::Fair, format!("{} matched by index", counted(all, "request"))),
        (all, _) => (
            Standing::Unfair,
            format!("{} of {} differed between the engines", count(differing), counted(all, "prompt")),
        ),
    }
}

/// A length that an engine was free to choose, or that overloading it cut, is a result and not a condition.
fn output_length(run: &Run, request: &RequestRow) -> Option<u32> {
    let level = run.manifest.level(request.level)?;
    request.output_tokens.filter(|_| request.is_ok() && !level.overload && (level.fixed_length || !level.unsalted))
}

fn same_count(
    twins: &[(&RequestRow, &RequestRow)],
    noun: &str,
    of: impl Fn(&RequestRow) -> Option<u32>,
) -> CheckResult {
    let known: Vec<_> = twins.iter().filter_map(|(a, b)| Some(((a, of(a)?), (b, of(b)?)))).collect();
    let differing: Vec<_> = known.iter().filter(|(a, b)| a.1 != b.1).collect();
    match differing.first() {
        None if known.is_empty() => (Standing::Unknown, format!("no {noun} was counted by two engines")),
        None => (Standing::Fair, format!("equal in {}", counted(known.len(), noun))),
        Some(((a, ours), (b, theirs))) => {
            let some = format!("{} of {}", count(differing.len()), counted(known.len(), noun));
            let example = format!("{} tokens on {} and {} on {}", count(*ours), a.engine, count(*theirs), b.engine);
            (Standing::Unfair, format!("{some} differed in length, such as {example}"))
        }
    }
}

fn kv_size(run: &Run) -> CheckResult {
    let extra = run.manifest.engines.iter().filter_map(|engine| {
        let size = engine.fact("host_cache_mib").filter(|size| *size != "0")?;
        Some(format!("; {} also keeps up to {size} MiB of prompts in host memory", engine.name))
    });
    let extra: String = extra.collect();
    let (mut sizes, mut hidden) = (Vec::new(), Vec::new());
    for passes in run.passes.chunk_by(|a, b| (a.level, a.repeat) == (b.level, b.repeat)) {
        let known: Vec<_> = passes.iter().filter_map(|pass| Some((&pass.engine, pass.kv_tokens?))).collect();
        if known.iter().any(|(_, size)| *size != known[0].1) {
            let each = listed(known.iter().map(|(engine, size)| format!("{} on {engine}", count(*size))));
            let holds_everywhere =
                run.passes.iter().all(|pass| pass.kv_tokens.is_none_or(|size| known.contains(&(&pass.engine, size))));
            let level = run.manifest.level(passes[0].level).filter(|_| !holds_everywhere);
            let example = level.map_or(String::new(), |level| format!(", such as at {}", level.label));
            return (Standing::Unfair, format!("the KV caches differ{example}, in tokens: {each}{extra}"));
        }
        sizes.extend(known.first().map(|(_, size)| *size));
        hidden.extend(passes.iter().filter(|pass| pass.kv_tokens.is_none()).map(|pass| &pass.engine));
    }
    match distinct(hidden) {
        hidden if hidden.is_empty() && !sizes.is_empty() => {
            (Standing::Fair, format!("{} tokens each{extra}", listed(distinct(sizes).into_iter().map(count))))
        }
        hidden => (Standing::Unknown, format!("not known for {}{extra}", listed(hidden))),
    }
}

fn distinct<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    std::collections::BTreeSet::from_iter(items).into_iter().collect()
}

fn weights(run: &Run) -> CheckResult {
    let engines = &run.manifest.engines;
    let each = |of: &dyn Fn(&EngineRecord) -> Option<String>| {
        listed(engines.iter().map(|engine| format!("{} on {}", of(engine).unwrap_or("unknown".into()), engine.name)))
    };
    let parameters = |engine: &EngineRecord| engine.fact("parameters")?.parse::<f64>().ok();
    let sizes = || engines.iter().filter_map(parameters);
    let precisions = distinct(engines.iter().filter_map(precision));
    // One format may store the embeddings twice where another ties them.
    let (status, mut detail) = if sizes().any(|a| sizes().any(|b| a > 1.3 * b)) {
        let sizes = each(&|engine| parameters(engine).map(|size| count(size as u64)));
        (Standing::Unfair, format!("the models differ, in parameters: {sizes}"))
    } else if precisions.len() > 1 {
        (Standing::Unfair, format!("the weights' precision differs: {}", each(&precision)))
    } else if engines.iter().any(|engine| precision(engine).is_none()) {
        (Standing::Unknown, format!("precision {}", each(&precision)))
    } else {
        (Standing::Fair, format!("{} on each", listed(precisions)))
    };
    // The engines' defaults differ in this, so it is disclosed and does not fail the check.
    let of_cache = |engine: &EngineRecord| kv_precision(&engine.facts);
    if distinct(engines.iter().filter_map(of_cache)).len() > 1 {
        detail += &format!("; the KV cache's precision differs: {}", each(&of_cache));
    }
    (status, detail)
}

fn cache_hits(run: &Run, reuse: &[ReuseRow]) -> CheckResult {
    let is_salted = |row: &&ReuseRow| run.manifest.level(row.level).is_some_and(|level| !level.unsalted);
    let is_exact = |row: &&ReuseRow| {
        run.position_of(&row.request_id).is_some_and(|position| run.requests[position].planned_input_tokens.is_some())
    };
    let reported = || {
        reuse
            .iter()
            .filter(is_salted)
            .filter(|row| row.cached_tokens_source == Some(crate::model::CachedSource::Server))
    };
    let beyond = |row: &&ReuseRow| {
        let slack = if is_exact(row) { FREE_HIT } else { row.prompt_tokens / 5 + 32 };
        row.cached_tokens > Some(row.ideal_tokens.saturating_add(slack))
    };
    let lucky: Vec<&ReuseRow> = reported().filter(beyond).collect();
    let silent = run.manifest.engines.iter().filter(|engine| reported().all(|row| *row.engine != engine.name));
    match (distinct(lucky.iter().map(|row| &row.engine)), listed(silent.map(|engine| &engine.name))) {
        (engines, _) if !engines.is_empty() => {
            let some = counted(lucky.len(), "request");
            (
                Standing::Unfair,
                format!("{some} on {} found more in the cache than the plan had put there", listed(engines)),
            )
        }
        (_, silent) if silent.is_empty() => {
            (Standing::Fair, format!("none in {}", counted(reported().count(), "request")))
        }
        (_, silent) => (Standing::Unknown, format!("no count of cached tokens from {silent}")),
    }
}

fn device(run: &Run) -> CheckResult {
    if run.manifest.mode == Mode::Alternate {
        return (Standing::Fair, "they ran in turn".into());
    }
    let engines = &run.manifest.engines;
    let pairs =
        engines.iter().enumerate().flat_map(|(position, a)| engines[position + 1..].iter().map(move |b| (a, b)));
    let outcomes: Vec<CheckResult> = pairs.map(|(a, b)| shared(run, a, b)).collect();
    let worst = |standing| outcomes.iter().find(|(found, _)| *found == standing);
    worst(Standing::Unfair)
        .or(worst(Standing::Unknown))
        .or(outcomes.first())
        .cloned()
        .unwrap_or((Standing::Fair, String::new()))
}

fn shared(run: &Run, a: &EngineRecord, b: &EngineRecord) -> CheckResult {
    let both = format!("{} and {}", a.name, b.name);
    let host = |engine: &EngineRecord| url::Url::parse(&engine.url).ok()?.host_str().map(str::to_owned);
    let gpus = |engine: &EngineRecord| {
        let rows =
            run.metrics.iter().filter(|row| *row.engine == engine.name && row.name == Some(Metric::GpuMemoryBytes));
        distinct(rows.filter(|row| row.value > 0.0).map(|row| row.labels.clone()))
    };
    let (ours, theirs) = (gpus(a), gpus(b));
    match (&a.cpus, &b.cpus) {
        _ if a.simulated || b.simulated => (Standing::Fair, "a simulated engine uses no device".into()),
        _ if !(a.is_local && b.is_local) && host(a) != host(b) => (Standing::Fair, "they have different hosts".into()),
        _ if !a.is_local => (Standing::Unknown, format!("{both} ran at once behind one host name")),
        _ if ours.iter().any(|gpu| theirs.contains(gpu)) => {
            (Standing::Unfair, format!("{both} ran at once on the same GPU"))
        }
        _ if !ours.is_empty() && !theirs.is_empty() => (Standing::Fair, "each had its own GPU".into()),
        (Some(ours), Some(theirs)) if ours.iter().all(|cpu| !theirs.contains(cpu)) => {
            (Standing::Fair, "each was pinned to its own CPUs, though memory bandwidth is shared".into())
        }
        _ if a.launches.is_empty() && b.launches.is_empty() => {
            (Standing::Unfair, format!("{both} ran at once on this machine, and may have shared its cores"))
        }
        _ => (Standing::Unfair, format!("{both} ran at once on the same cores")),
    }
}
