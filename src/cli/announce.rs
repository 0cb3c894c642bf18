//! What `run` says before it sends any load: one line for each case of the workload.

use std::ops::Range;

use crate::plan::{Level, Load};
use crate::runner::{LevelPlan, Runner};
use crate::text::{count, counted, figure, listed, percent};
use crate::time::Nanos;
use crate::workload::{ArrivalProcess, Endpoint, Length, Workload};

/// A longer sweep is given by its ends.
const MAX_LISTED_LOADS: usize = 8;

pub fn announce(runner: &Runner, levels: Range<usize>) {
    let plans: Vec<&LevelPlan> = levels.map(|level| runner.level(level)).collect();
    if let Some((recorded, load)) = plans.iter().find_map(|plan| Some((plan.level.recorded.as_ref()?, plan.level.load)))
    {
        let mut changes = recorded.changes(load);
        let skipped = recorded.read_problems().skipped.rows();
        changes.extend((skipped > 0).then(|| format!("{} left out", counted(skipped, "row"))));
        let changes = if changes.is_empty() { String::new() } else { format!(" Changed: {}.", listed(changes)) };
        runner.say(&format!("Read as {}.{changes}", recorded.reading()));
        recorded.tally().assumptions().iter().for_each(|sentence| runner.say(&format!("Assumed: {sentence}.")));
        recorded
            .read_problems()
            .unsent
            .sentences()
            .for_each(|sentence| runner.say(&format!("Of the recording, {sentence}.")));
    }
    for case in plans.chunk_by(|a, b| std::sync::Arc::ptr_eq(&a.level.workload, &b.level.workload)) {
        runner.say(&what_is_sent(case));
    }
    runner.say(&format!("{} Ctrl-C keeps what was measured.", how_long(&plans, runner)));
}

/// `plans` are the levels of one case.
fn what_is_sent(plans: &[&LevelPlan]) -> String {
    let workload = &plans[0].level.workload;
    let case = workload.name.as_ref().map_or(String::new(), |name| format!(" for {name}"));
    let kind = match workload.endpoint {
        Endpoint::Completions => "completions",
        Endpoint::Chat => "chats",
        Endpoint::Responses => "Responses API requests",
        Endpoint::Messages => "Messages API requests",
    };
    let (first, last) = (lengths(plans[0]), lengths(plans[plans.len() - 1]));
    // A timed window holds more of a recording at a higher speed.
    let lengths = match plans[0].level.recorded.is_some() && first != last {
        true => format!("{first} at the first level, and of {last} at the last"),
        false => first,
    };
    format!("Sending{case}: {kind} of {lengths}; {}; {}; {}.", sharing(plans[0]), loads(plans), size(plans))
}

fn lengths(plan: &LevelPlan) -> String {
    let demand = &plan.demand;
    let input = demand.input.figures(false);
    let input = match input.min == input.max {
        true => format!("{} tokens in", count(input.min)),
        false => format!("{} to {} tokens in (mean {})", count(input.min), count(input.max), figure(input.mean)),
    };
    let estimated = if demand.has_text { "about " } else { "" };
    let output = match plan.level.workload.lengths.as_ref().map(|lengths| &lengths.output) {
        Some(Length { min, max, .. }) if min == max => count(*min),
        _ => format!("a mean of {}", figure(demand.output_tokens as f64 / demand.requests.max(1) as f64)),
    };
    let at_most = if plan.level.workload.request.fixed_length { "" } else { " at most" };
    format!("{estimated}{input} and {output} out{at_most}")
}

fn sharing(plan: &LevelPlan) -> String {
    let Level { workload, recorded, .. } = &plan.level;
    let Workload { prefix, prompts, conversation, .. } = &**workload;
    if recorded.as_ref().is_some_and(|recorded| recorded.is_mended()) {
        return "each turn starting as the one before it did".into();
    }
    if recorded.is_some() {
        let tells_prefixes = plan.demand.has_text || plan.demand.has_shared_words;
        return if tells_prefixes { "shared prefixes as recorded" } else { "no shared prefix" }.into();
    }
    let groups = if prefix.groups > 1 { format!(", one of {}", count(prefix.groups)) } else { String::new() };
    let size = match prefix.tokens {
        Some(tokens) if tokens > 0 => Some(counted(tokens, "token")),
        _ if prefix.ratio > 0.0 => Some(format!("{} of each prompt", percent(prefix.ratio))),
        _ => None,
    };
    let behind = match prefix.unique_head {
        0 => String::new(),
        tokens => format!(", behind {}", counted(tokens, "unique token")),
    };
    let primed = if prefix.prime { ", cached ahead" } else { "" };
    let system = conversation.as_ref().map(|conversation| conversation.system).filter(|tokens| *tokens > 0);
    let tools = conversation.as_ref().map(|conversation| conversation.tools).filter(|tokens| *tokens > 0);
    let shared = [
        size.map(|size| format!("a shared prefix of {size}{groups}{behind}{primed}")),
        system.map(|tokens| format!("a shared system prompt of {}{groups}", counted(tokens, "token"))),
        tools.map(|tokens| format!("shared tool definitions of {}", counted(tokens, "token"))),
        plan.demand.has_conversations.then(|| "turns that repeat their history".to_owned()),
        (!prompts.texts.is_empty())
            .then(|| format!("{} in turn, which may be cached", counted(prompts.texts.len(), "given text"))),
    ];
    Some(listed(shared.into_iter().flatten())).filter(|shared| !shared.is_empty()).unwrap_or("no shared prefix".into())
}

fn loads(plans: &[&LevelPlan]) -> String {
    let Level { workload, load, .. } = &plans[0].level;
    let value = |plan: &&LevelPlan| match plan.level.load {
        Load::Users(users) => Some(f64::from(users)),
        Load::Rate(rate) => Some(rate),
        other => other.speed(),
    };
    let mut values: Vec<f64> = plans.iter().filter_map(value).collect();
    values.sort_by(f64::total_cmp);
    let values = match values[..] {
        [first, .., last] if values.len() > MAX_LISTED_LOADS => format!("{} to {}", figure(first), figure(last)),
        _ => listed(values.into_iter().map(figure)),
    };
    let process = match workload.arrival.as_ref().map(|arrival| arrival.process()) {
        Some(ArrivalProcess::Constant) => "evenly spaced",
        Some(ArrivalProcess::Gamma) => "gamma",
        _ => "Poisson",
    };
    let arrivals = if workload.conversation.is_some() { "conversations" } else { "requests" };
    let loads = match load {
        Load::Users(_) => format!("concurrency {values}"),
        Load::Rate(_) => format!("{values} {arrivals}/s, {process}"),
        Load::Stages => format!("a rate in stages, {process}"),
        Load::Recorded { speed: Some(_) } => format!("the recorded times at speed {values}"),
        Load::Recorded { speed: None } => "the recorded times".into(),
    };
    if workload.slo.search { format!("{loads}, and then a search") } else { loads }
}

fn size(plans: &[&LevelPlan]) -> String {
    let Level { workload, recorded, .. } = &plans[0].level;
    let window = &workload.window;
    let requests = window.requests.map(|requests| counted(requests, "request"));
    let size = match (plans[0].level.duration(), requests) {
        (Some(duration), Some(requests)) => format!("at most {duration} or {requests}"),
        (Some(duration), None) if recorded.is_some() => format!("at most {duration}"),
        (Some(duration), None) => duration.to_string(),
        (None, Some(requests)) if recorded.is_some() => format!("at most {requests}"),
        (None, Some(requests)) => requests,
        (None, None) => "the whole slice".into(),
    };
    let each = if plans.len() > 1 || workload.slo.search { " at each level" } else { "" };
    let warmup =
        if window.warmup.0 > Nanos::ZERO { format!(" after {} of warm-up", window.warmup.0) } else { String::new() };
    let repeats = if window.repeats > 1 { format!(", {} times", window.repeats) } else { String::new() };
    format!("{size}{each}{warmup}{repeats}")
}

fn how_long(plans: &[&LevelPlan], runner: &Runner) -> String {
    let requests: Option<u64> =
        plans.iter().map(|plan| plan.demand.is_whole.then_some(plan.demand.requests_in_all_repeats)).sum();
    let requests =
        requests.map_or(String::new(), |requests| format!(", {} for each engine", counted(requests, "request")));
    let duration = plans.iter().try_fold(Nanos::ZERO, |sum, plan| Some(sum + plan.duration()?));
    let duration = duration.map_or("as long as the engines take".into(), |duration| {
        let launches = if runner.launches_for_each_pass() { "each launch and " } else { "" };
        format!("{}, and the wait for {launches}the last answers", duration.times(runner.passes_per_repeat() as f64))
    });
    let search = if plans.iter().any(|plan| plan.level.workload.slo.search) { " before the search" } else { "" };
    format!("{}{search}{requests}: {duration}.", counted(plans.len(), "level"))
}
