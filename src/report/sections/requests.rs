//! Single requests: one's path through each engine, and the slowest with their causes.

use std::collections::HashSet;

use super::input::ReportInput;
use super::stages::{self, StageColumn};
use crate::findings::explanation::{Explanation, TimingSource, group_alike};
use crate::findings::path::{Boundary, Breakdown, Call, HandOff, RequestStage};
use crate::findings::probes::{EnginePath, ProbedLevel};
use crate::model::{Coverage, Work, load_name};
use crate::report::chart::{Axis, Bar, Bars, Chart, Group, Key, Lane, LaneStep, Lanes, Part, PlottedValue, Swatch};
use crate::report::document::{Block, ExplainedRequest, SimilarRequest};
use crate::report::wording::names::shortfall;
use crate::report::wording::{coverage, explanation};
use crate::text::{count, listed};
use crate::time::Nanos;

/// Stages are too many to tell apart in one bar, so it shows these kinds of them.
const KINDS: [(&str, Swatch); 7] = [
    ("waiting to start", Swatch::Striped),
    ("queue and prefill", Swatch::Light),
    ("prefill", Swatch::Medium),
    ("decode", Swatch::Solid),
    ("held up by others", Swatch::Dotted),
    ("the rest of the server", Swatch::Faint),
    ("unaccounted", Swatch::Outline),
];

fn kind_of(stage: RequestStage) -> usize {
    match stage {
        RequestStage::Queue | RequestStage::BeforePrefill => 0,
        RequestStage::BeforeFirstToken => 1,
        RequestStage::Prefill => 2,
        RequestStage::Decode | RequestStage::Draft => 3,
        RequestStage::BehindPrefill | RequestStage::BehindOthers | RequestStage::Preempted => 4,
        RequestStage::Unaccounted => 6,
        _ => 5,
    }
}

pub fn paths(source: ReportInput) -> Vec<Block> {
    let mut blocks = Vec::from_iter(Block::charts(side_by_side(source)));
    for traced in &source.findings.probes.paths {
        blocks.extend(Block::charts(swim_lanes(source, traced)));
        blocks
            .extend(coverage::missing_lines(&traced.path.calls, coverage_of(source, &traced.engine)).map(Block::Aside));
        blocks.push(Block::Timeline(traced.path.request_id.clone()));
    }
    blocks.extend(Block::charts(under_load(source)));
    blocks
}

fn has_probes(source: ReportInput) -> bool {
    source.run.manifest.engines.iter().any(|engine| engine.probes.is_some())
}

fn coverage_of<'a>(source: ReportInput<'a>, engine: &str) -> Option<&'a Coverage> {
    source.run.manifest.engine(engine)?.probes.as_ref()
}

pub fn not_probed(source: ReportInput) -> Vec<Block> {
    if !has_probes(source) {
        return Vec::new();
    }
    let mut blocks = vec![Block::Heading("What was not probed".into())];
    for engine in &source.run.manifest.engines {
        blocks.push(Block::Labelled(format!("{}:", engine.name).into(), coverage::gaps(source.findings, engine)));
    }
    blocks.extend((!source.findings.probes.paths.is_empty()).then(|| Block::Text(coverage::BEYOND_PROBES.into())));
    blocks
}

fn side_by_side(source: ReportInput) -> Option<Chart> {
    let columns: Vec<_> =
        source.findings.probes.paths.iter().map(|traced| (&*traced.engine, &traced.path.stages)).collect();
    let bars: Vec<Bar> = columns.iter().map(|(engine, stages)| stacked(source, engine, stages, 1)).collect();
    let groups = Some(vec![Group { name: String::new(), bars }]).filter(|_| !columns.is_empty())?;
    let caption = "As probes inside each engine observed it. The table of values lists every stage.";
    let mut chart = time_chart("stages", "Where one request's time went", caption, groups);
    let columns =
        columns.into_iter().map(|(heading, stages)| StageColumn { heading, stages, requests: 1, figures: Vec::new() });
    chart.drawing.values = stages::table(&columns.collect::<Vec<_>>());
    Some(chart)
}

pub fn slowest(source: ReportInput) -> Vec<Block> {
    let slowest = &source.findings.slowest();
    // A trace has one request, and its path says all that there is to say.
    let is_told = source.run.is_trace() && source.findings.probes.paths.len() == slowest.len();
    let groups = source.run.manifest.engines.iter().map(|engine| {
        let ours = slowest.iter().filter(|explanation| explanation.engine == engine.name);
        let bar = |explanation: &Explanation| Bar {
            name: explanation.request_id.clone(),
            ..stacked(source, &engine.name, &explanation.stages, 1)
        };
        Group { name: engine.name.clone(), bars: ours.map(bar).collect() }
    });
    let groups: Vec<Group> = groups.filter(|group| !group.bars.is_empty() && !is_told).collect();
    let caption = match slowest.iter().filter(|explanation| explanation.evidence == TimingSource::Probes).count() {
        0 => "From the client's times and what each engine reports.",
        all if all == slowest.len() => "As probes inside each engine observed it.",
        _ => "Probes followed only some of them. For the others, decode is all the time after the first token.",
    };
    if groups.is_empty() {
        return Vec::new();
    }
    let mut blocks =
        Vec::from_iter(Block::charts([time_chart("slowest", "Each engine's slowest requests", caption, groups)]));
    let (mut first, mut others) = (Vec::new(), Vec::new());
    let mut engines_told = HashSet::new();
    for alike in group_alike(slowest) {
        let told = if engines_told.insert(&alike[0].engine) { &mut first } else { &mut others };
        told.push(explained(source, alike[0], &alike[1..]));
    }
    blocks.push(Block::Requests(first));
    if !others.is_empty() {
        blocks.push(Block::folded("The next slowest, which had other causes", vec![Block::Requests(others)]));
    }
    if !has_probes(source) {
        blocks.push(Block::Aside(coverage::NO_PROBES.into()));
    }
    blocks
}

fn explained(source: ReportInput, first: &Explanation, others: &[&Explanation]) -> ExplainedRequest {
    let similar = |other: &&Explanation| {
        let level = (other.level != first.level).then(|| source.label_on(&other.engine, other.level));
        SimilarRequest { request_id: other.request_id.clone(), detail: explanation::similar(other, level) }
    };
    let mut sentences = explanation::sentences(first);
    if has_probes(source) && first.evidence != TimingSource::Probes {
        sentences.push("Probes did not follow it, so these causes are inferred.".into());
    }
    ExplainedRequest {
        request_id: first.request_id.clone(),
        colour: source.colour(&first.engine),
        setting: format!("{} at {}", first.engine, load_name(&source.label_on(&first.engine, first.level))),
        sentences,
        similar: others.iter().map(similar).collect(),
    }
}

/// `stages` is the sum over `requests`.
fn stacked(source: ReportInput, engine: &str, stages: &Breakdown, requests: u64) -> Bar {
    let (colour, millis) = (source.colour(engine), |time: Nanos| time.as_millis() / requests.max(1) as f64);
    let part = |(kind, (label, swatch)): (usize, (&str, Swatch))| Part {
        key: Key::new(colour, swatch, label),
        value: stages.stages.iter().filter(|time| kind_of(time.stage) == kind).map(|time| millis(time.time_ns)).sum(),
    };
    let reading = PlottedValue { value: millis(stages.total_ns), ..PlottedValue::default() };
    Bar { parts: KINDS.into_iter().enumerate().map(part).collect(), ..Bar::new(engine, colour, reading) }
}

fn time_chart(name: &str, title: &str, caption: &str, groups: Vec<Group>) -> Chart {
    let axis = Axis::linear("Time", "ms", groups.iter().flat_map(|group| &group.bars).map(|bar| bar.reading.value));
    Chart::new(name, title, caption, Bars { axis, groups }.draw())
}

fn under_load(source: ReportInput) -> Option<Chart> {
    let mut levels: Vec<&ProbedLevel> =
        source.findings.probes.levels.iter().filter(|level| level.requests > 1).collect();
    levels.sort_by_key(|level| (level.level, source.run.manifest.engine_index(&level.engine)));
    let group = |engines: &[&ProbedLevel]| Group {
        name: source.label(engines[0].level),
        bars: engines.iter().map(|level| stacked(source, &level.engine, &level.stages, level.requests)).collect(),
    };
    let groups: Vec<Group> = levels.chunk_by(|a, b| a.level == b.level).map(group).collect();
    let results = levels.iter().filter_map(|level| source.findings.result(&level.engine, level.level));
    let shortfalls = listed(results.filter_map(|result| {
        Some(format!("at {}, {} {}", load_name(&source.label(result.level)), result.engine, shortfall(result)?))
    }));
    let mut caption = "Over all that probes followed from start to end.".to_owned();
    if !shortfalls.is_empty() {
        caption += &format!(" A request that ends early takes less time: {shortfalls}.");
    }
    (!groups.is_empty()).then(|| time_chart("stages-by-level", "Where the mean request's time went", &caption, groups))
}

fn lane(pid: u32, tid: u32, process: &Option<String>, thread: &Option<String>) -> Lane {
    Lane {
        pid,
        process: process.clone().unwrap_or(format!("process {pid}")),
        thread: thread.clone().unwrap_or(format!("thread {tid}")),
    }
}

fn swim_lanes(source: ReportInput, EnginePath { engine, level, path }: &EnginePath) -> Option<Chart> {
    let hand_offs = &path.hand_offs.first_token;
    let ends = hand_offs.iter().flat_map(|hand_off| [&hand_off.from, &hand_off.to]);
    let seen = path.calls.iter().map(|call| (call.pid, call.tid, &call.process, &call.thread));
    let mut threads: Vec<(u32, Lane)> = Vec::new();
    for (pid, tid, process, thread) in seen.chain(ends.map(|end| (end.pid, end.tid, &end.process, &end.thread))) {
        if threads.iter().all(|(known, lane)| (lane.pid, *known) != (pid, tid)) {
            let beside = threads.iter().rposition(|(_, lane)| lane.pid == pid).map_or(threads.len(), |last| last + 1);
            threads.insert(beside, (tid, lane(pid, tid, process, thread)));
        }
    }
    let lane_of =
        |pid: u32, tid: u32| threads.iter().position(|(known, lane)| (lane.pid, *known) == (pid, tid)).unwrap_or(0);
    let calls = path
        .calls
        .iter()
        .map(|call| (call.at_ns, step(call, lane_of(call.pid, call.tid), coverage_of(source, engine))));
    let crossings = hand_offs.iter().map(|hand_off @ HandOff { from, to, .. }| {
        (hand_off.at_ns, crossing(hand_off, lane_of(from.pid, from.tid), lane_of(to.pid, to.tid)))
    });
    let mut steps: Vec<(Nanos, LaneStep)> = calls.chain(crossings).collect();
    steps.sort_by_key(|(at, _)| *at);
    let steps = steps.into_iter().map(|(_, step)| step).collect();
    let lanes =
        Lanes { colour: source.colour(engine), lanes: threads.into_iter().map(|(_, lane)| lane).collect(), steps };
    let caption = format!(
        "Request {} at {}. A lane is a thread, and a grey band a process. Each function stands where it was first reached, \
         with the time of all its calls and their number after ×; a pale one only waited. “At” counts from the sending, so it \
         is negative for a connection that was opened ahead. The arrows are the first token's hand-offs.",
        path.request_id,
        load_name(&source.label_on(engine, *level))
    );
    Some(Chart::new(
        &format!("path-{}", source.run.manifest.engine_index(engine)?),
        format!("Through {engine}"),
        caption,
        lanes.draw(),
    ))
}

fn crossing(hand_off: &HandOff, from: usize, to: usize) -> LaneStep {
    let crosses = if hand_off.crosses == Boundary::Process { "process" } else { "thread" };
    LaneStep::HandOff {
        from,
        to,
        through: format!("to another {crosses}: {}", hand_off.through),
        took: hand_off.median_ns.to_string(),
    }
}

fn step(call: &Call, lane: usize, coverage: Option<&Coverage>) -> LaneStep {
    let library = coverage::is_library_call(call, coverage).then(|| "system library".to_owned());
    let file = call.file.clone().or(library).unwrap_or_default();
    LaneStep::Call {
        lane,
        depth: call.depth,
        at: call.at_ns.to_string(),
        name: if call.calls > 1 { format!("{} ×{}", call.name, count(call.calls)) } else { call.name.clone() },
        source: call.line.map_or(file.clone(), |line| format!("{file}:{line}")),
        // A run folder may be a stranger's, and another kind of link could run a script.
        link: call.link.clone().filter(|link| link.starts_with("https://")),
        took: call.total_ns.to_string(),
        waits: call.stage == Work::Wait,
    }
}
