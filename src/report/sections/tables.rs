//! The table behind each answer.

use crate::findings::depth::{Depth, MeanAndSd};
use crate::findings::exhaustion::Exhaustion;
use crate::findings::latency::Latency;
use crate::findings::path::{Boundary, HandOffEnd};
use crate::findings::ranking::Ranking;
use crate::findings::reuse::{MissedTokens, ReuseResult};
use crate::findings::scaling::{EnginePair, Scaling};
use crate::findings::stats::Percentile;
use crate::findings::verdict::Criterion;
use crate::findings::{Basis, Distribution, Estimate, Findings, LevelResult, Verdict};
use crate::model::{CachedSource, Run};
use crate::report::document::{NONE, Table};
use crate::report::wording::answers::Question;
use crate::report::wording::names::times;
use crate::report::wording::pools;
use crate::text::{count, figure, percent};

/// Only the tables that have rows.
pub fn of(question: Question, findings: &Findings) -> Vec<Table> {
    let run = &findings.run;
    let tables = match question {
        Question::Scaling => findings.scaling().iter().flat_map(|sweep| scaling(run, findings, sweep)).collect(),
        Question::Gap => vec![super::gaps::table(findings)],
        Question::Bound => vec![super::gaps::roofline_table(findings)],
        Question::Speculation => vec![super::speculation::table(findings)],
        Question::Greedy => vec![greedy(run, findings)],
        Question::Reuse => vec![reuse(run, findings)],
        Question::Crossings => vec![crossings(findings)],
        Question::Exhaustion => vec![exhaustion(run, findings)],
        Question::Depth => vec![depth(run, findings)],
        Question::ColdStart => vec![cold_start(findings)],
        Question::Ranking => findings.ranking().iter().map(|found| ranking(run, found)).collect(),
        Question::Capacity => vec![capacity(run, findings)],
        Question::Cost => vec![super::cost::table(findings)],
        Question::Prediction => vec![super::prediction::levels_table(findings)],
        Question::WhatIf => vec![super::prediction::what_if_table(findings)],
        Question::Replicas => vec![super::prediction::replicas_table(findings)],
        Question::Tuning | Question::Cliff | Question::Choice => Vec::new(),
    };
    tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
}

fn by_load<'a, T>(run: &Run, findings: &'a [T], level: fn(&T) -> u32) -> std::vec::IntoIter<&'a T> {
    let place = run.manifest.order_by_load();
    let mut sorted: Vec<&T> = findings.iter().collect();
    sorted.sort_by_key(|finding| place(level(finding)));
    sorted.into_iter()
}

fn or_none(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| NONE.into())
}

fn number(value: Option<f64>) -> String {
    or_none(value.map(figure))
}

/// "120 ±4%".
pub fn estimate(estimate: &Estimate) -> String {
    match estimate.interval.filter(|_| estimate.value > 0.0) {
        Some((_, high)) => {
            format!("{} ±{:.0}%", figure(estimate.value), (100.0 * (high / estimate.value - 1.0)).ceil())
        }
        None => figure(estimate.value),
    }
}

fn label(run: &Run, level: u32) -> String {
    or_none(pools::shared_label(run, level).or(run.manifest.short_label(level).map(str::to_owned)))
}

fn load(run: &Run, level: u32) -> String {
    or_none(run.manifest.level(level).map(|level| level.load_label().to_owned()))
}

fn marked(basis: Basis, cell: String) -> String {
    if basis == Basis::Measured || cell == NONE { cell } else { format!("~{cell}") }
}

fn scaling(run: &Run, findings: &Findings, scaling: &Scaling) -> Vec<Table> {
    let interval = if run.manifest.prediction.is_some() {
        "the prediction's interval"
    } else {
        "the 95% interval over the repeats"
    };
    let results =
        scaling.levels.iter().flat_map(|level| findings.results().iter().filter(|result| result.level == *level));
    let percentile = |of: &Option<Distribution>, which: fn(&Distribution) -> Percentile| {
        or_none(
            of.as_ref().map(which).map(|p| format!("{}{}", if p.too_few_samples { "*" } else { "" }, figure(p.value))),
        )
    };
    let row = |result: &LevelResult| {
        vec![
            load(run, result.level),
            result.engine.clone(),
            or_none(result.output_tokens_per_s.as_ref().map(estimate)),
            number(result.speed_per_request()),
            percentile(&result.ttft_ms, |all| all.p50),
            percentile(&result.ttft_ms, |all| all.p99),
            percentile(&result.tpot_ms, |all| all.p50),
            percentile(&result.tpot_ms, |all| all.p99),
            count(result.requests.completed),
            count(result.requests.failed),
            or_none((result.requests.unanswered > 0).then(|| count(result.requests.unanswered))),
            or_none((result.requests.short > 0).then(|| count(result.requests.short))),
        ]
    };
    let figures = Table::titled(format!("Speed in {}", scaling.name))
        .text(["Load", "Engine"])
        .figures([
            "Tokens/s in total",
            "Tokens/s per user",
            "TTFT p50 ms",
            "TTFT p99 ms",
            "TPOT p50 ms",
            "TPOT p99 ms",
            "Done",
            "Failed",
            "Unanswered",
            "Done but short",
        ])
        .with_rows(results.map(row))
        .without_empty_columns();
    let figures = figures.with_note(format!("± is {interval}; * marks a percentile with too few samples."));
    [figures].into_iter().chain(scaling.pairs.iter().map(|pair| ratios(run, pair))).collect()
}

fn criterion(criterion: Criterion) -> &'static str {
    match criterion {
        Criterion::RateLimit => "a rate limit",
        Criterion::Completion => "completions",
        Criterion::Slo => "the SLO",
        Criterion::Goodput => "goodput",
        Criterion::Overload => "keeping up",
        Criterion::Throughput => "throughput",
        Criterion::Losses => "failures",
        Criterion::EndToEnd => "end-to-end time",
        Criterion::Ttft => "TTFT",
        Criterion::Tpot => "TPOT",
        Criterion::TradeOff => "a trade-off",
    }
}

fn ratios(run: &Run, pair: &EnginePair) -> Table {
    let rows = pair.points.iter().map(|point| {
        let contest = &point.contest;
        let ratios = [&contest.throughput_ratio, &contest.ttft_ratio, &contest.tpot_ratio]
            .map(|ratio| or_none(ratio.as_ref().map(times)));
        let lead = match contest.verdict {
            Verdict::Ahead | Verdict::Behind => {
                format!("{}, by {}", pair.order(point).0, criterion(contest.decided_by))
            }
            Verdict::Equal => "neither".into(),
            Verdict::Unclear if contest.decided_by == Criterion::TradeOff => "a trade-off".into(),
            Verdict::Unclear if contest.decided_by == Criterion::RateLimit => "rate limited".into(),
            Verdict::Unclear => "cannot tell".into(),
        };
        [vec![load(run, point.level)], ratios.into(), vec![lead]].concat()
    });
    let title = format!("{} over {}", pair.engine, pair.baseline);
    let note = format!(
        "Each figure is {}'s divided by {}'s, with the 95% interval from paired repeats.",
        pair.engine, pair.baseline
    );
    Table::titled(title)
        .text(["Load"])
        .figures(["Tokens/s", "TTFT p50", "TPOT p50"])
        .text(["Ahead"])
        .with_rows(rows)
        .with_note(note)
}

fn greedy(run: &Run, findings: &Findings) -> Table {
    let rows = findings.greedy().iter().map(|agreement| {
        vec![
            format!("{}, {}", agreement.engine, load(run, agreement.level)),
            format!("{}, {}", agreement.other_engine, load(run, agreement.other_level)),
            count(agreement.prompts),
            count(agreement.differing),
            or_none(agreement.earliest.as_ref().map(|divergence| count(divergence.token))),
        ]
    });
    Table::titled("Greedy answers")
        .text(["Answers of", "Against"])
        .figures(["Prompts", "Differing", "First at token"])
        .with_rows(rows)
}

fn reuse(run: &Run, findings: &Findings) -> Table {
    let row = |result: &ReuseResult| {
        let share = |tokens: u64| percent(tokens as f64 / result.prompt_tokens.max(1) as f64);
        let is_counted = matches!(result.cached_tokens_source, Some(CachedSource::Server | CachedSource::Probes));
        let actual = marked(
            if is_counted { Basis::Measured } else { Basis::Estimated },
            or_none(result.cached_tokens.map(share)),
        );
        let shares = vec![
            label(run, result.level),
            result.engine.clone(),
            share(result.ideal_tokens),
            share(result.attainable_tokens),
            actual,
        ];
        let missed = result.missed_tokens.named().map(|(_, tokens)| or_none((tokens > 0).then(|| share(tokens))));
        let saved = marked(Basis::Estimated, number(result.ttft_saved_ms.filter(|saved| *saved > 0.0)));
        [shares, missed.into(), vec![number(result.ttft_p50_ms), saved]].concat()
    };
    let causes = MissedTokens::default().named().map(|(cause, _)| cause);
    let table = Table::titled("Prefix reuse").text(["Case", "Engine"]).figures(["Ideal", "Attainable", "Actual"]);
    let table = table
        .figures(causes)
        .figures(["TTFT p50 ms", "Saved ms"])
        .with_rows(by_load(run, findings.reuse(), |result| result.level).map(row))
        .without_empty_columns();
    table.with_note(
        "Shares of the prompt tokens; after the actual reuse come the causes of what it missed. Saved is the time that \
         reuse took off a request's TTFT. ~ is estimated.",
    )
}

fn exhaustion(run: &Run, findings: &Findings) -> Table {
    let row = |found: &Exhaustion| {
        let behaviours = found
            .behaviour
            .iter()
            .zip(&found.affected)
            .map(|(behaviour, affected)| format!("{} {affected}", behaviour.name()));
        let behaviours = behaviours.collect::<Vec<_>>().join(", ");
        vec![
            label(run, found.level),
            found.engine.clone(),
            or_none(found.capacity_tokens.map(|capacity| {
                percent((100.0 * found.demand_tokens as f64 / capacity.max(1) as f64).round() / 100.0)
            })),
            marked(
                found.peak_kv_usage_basis,
                or_none(found.peak_kv_usage.map(|usage| percent((usage * 100.0).round() / 100.0))),
            ),
            format!("{} of {}", if behaviours.is_empty() { "none" } else { &behaviours }, found.requests),
            number(Some(found.stalled_s + found.queued_s).filter(|seconds| *seconds > 0.0)),
            count(found.lost_tokens),
            number(found.goodput_tokens_per_s),
        ]
    };
    let table = Table::titled("KV exhaustion")
        .text(["Case", "Engine"])
        .figures(["Demand", "Peak use"])
        .text(["Requests hit"])
        .figures(["Held up s", "Lost tokens", "Good tokens/s"])
        .with_rows(by_load(run, findings.kv_exhaustion(), |found| found.level).map(row));
    table.with_note(
        "Demand and use are shares of the KV cache; ~ is derived. Held up is the time that requests were queued or \
         preempted. Lost tokens are all that were planned for a failed request, and those missing from a cut answer. \
         Good tokens are those of whole answers.",
    )
}

/// The columns and the test names of llama-benchy.
fn depth(run: &Run, findings: &Findings) -> Table {
    let spread = |spread: Option<MeanAndSd>| {
        let sd = |sd: f64| format!(" ± {sd:.2}");
        spread.map_or(String::new(), |spread| format!("{:.2}{}", spread.mean, spread.sd.map(sd).unwrap_or_default()))
    };
    let rows = |depth: &Depth| {
        let is_named_by_model = run.manifest.engine(&depth.engine).is_none_or(|engine| engine.model == engine.name);
        let model =
            run.manifest.engine(&depth.engine).filter(|engine| !is_named_by_model && engine.launches.is_empty());
        let model = model.map_or(depth.engine.clone(), |engine| format!("{} ({})", engine.model, engine.name));
        let at = if depth.depth_tokens > 0 { format!(" @ d{}", depth.depth_tokens) } else { String::new() };
        let at = at + &depth.users.filter(|users| *users > 1).map(|users| format!(" (c{users})")).unwrap_or_default();
        let prompt =
            [depth.prompt_tokens_per_s, None, depth.first_response_ms, depth.prompt_processing_ms, depth.ttft_ms];
        let answer = [depth.output_tokens_per_s, depth.peak_output_tokens_per_s, None, None, None];
        [(format!("pp{}{at}", depth.prompt_tokens), prompt), (format!("tg{}{at}", depth.output_tokens), answer)]
            .map(|(test, figures)| [vec![model.clone(), test], figures.map(spread).into()].concat())
    };
    let by_engine = run
        .manifest
        .engines
        .iter()
        .flat_map(|engine| findings.depth().iter().filter(|depth| depth.engine == engine.name));
    let note = "Mean ± standard deviation, under llama-benchy's names. pp512 is reading a prompt of 512 tokens, tg32 is \
         writing 32, @ d is the depth and (c) the users. t/s is tokens a second, and its peak is the best second. ttfr is the time \
         to the first response of any kind, and e2e_ttft is the TTFT. est_ppt is the engine's own prefill time, or else the \
         TTFT less a round trip.";
    Table::titled("Context depth")
        .text(["model"])
        .figures(["test", "t/s", "peak t/s", "ttfr (ms)", "est_ppt (ms)", "e2e_ttft (ms)"])
        .with_rows(by_engine.flat_map(rows))
        .with_note(note)
}

fn cold_start(findings: &Findings) -> Table {
    let rows = findings.cold_start().iter().flat_map(|start| {
        [("first", start.ready_s, start.first_request), ("next", start.ready_again_s, start.next_requests)].map(
            |(which, ready, split)| {
                let part = |ms| marked(start.split_basis, number(ms));
                let times = [
                    number(split.ttft_ms),
                    part(split.load_ms),
                    part(split.prefill_ms),
                    number(split.decode_ms_per_token),
                ];
                [vec![start.engine.clone(), which.into(), number(ready)], times.into()].concat()
            },
        )
    });
    Table::titled("Cold start")
        .text(["Engine", "Launch, request"])
        .figures(["Ready s", "TTFT ms", "Load ms", "Prefill ms", "Decode ms/token"])
        .with_rows(rows)
        .without_empty_columns()
        .with_note(
            "“first” is the first launch and the first request, and “next” the ones after them. Ready runs from the \
             launch until the engine answers. Load is the part of the TTFT that is not prefill.",
        )
}

fn ranking(run: &Run, ranking: &Ranking) -> Table {
    let rows = ranking.entries.iter().enumerate().map(|(position, entry)| {
        let speed = if position == 0 { "1×".into() } else { or_none(entry.relative_speed.as_ref().map(times)) };
        let latency =
            |latency| or_none(entry.against_first.as_ref().and_then(|contest| contest.ratio_of(latency)).map(times));
        let behind_by = or_none((entry.verdict == Verdict::Behind).then(|| criterion(entry.decided_by).into()));
        vec![
            entry.engine.clone(),
            entry.rank.to_string(),
            speed,
            latency(Latency::Ttft),
            latency(Latency::Tpot),
            behind_by,
            // The name of a matrix's entry has its settings in it.
            if entry.engine.contains('=') && run.manifest.is_one_matrix() {
                String::new()
            } else {
                entry.settings.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
            },
        ]
    });
    let speed = if ranking.by_latency { "1 ÷ the end-to-end time" } else { "throughput" };
    Table::titled(format!("Ranking in {}", ranking.name))
        .text(["Engine"])
        .figures(["Rank", "Speed", "TTFT p50", "TPOT p50"])
        .text(["Behind by", "Differs in"])
        .with_rows(rows)
        .without_empty_columns()
        .with_note(format!(
            "Each ratio is to the first entry, and speed is {speed}. Where some levels are overloaded, throughput is \
             of those and latency of the others. Entries that the data cannot tell apart share a rank."
        ))
}

fn capacity(run: &Run, findings: &Findings) -> Table {
    let rows = findings.capacity().iter().map(|capacity| {
        let [passing, failing] =
            [capacity.passing_level, capacity.failing_level].map(|level| or_none(level.map(|level| load(run, level))));
        let goodput = [capacity.goodput_requests_per_s, capacity.goodput_tokens_per_s].map(number);
        [vec![capacity.name.clone(), capacity.engine.clone(), passing], goodput.into(), vec![failing]].concat()
    });
    Table::titled("Capacity")
        .text(["Workload", "Engine"])
        .figures(["Meets the SLO at", "Good requests/s", "Good tokens/s", "Misses it at"])
        .with_rows(rows)
}

fn crossings(findings: &Findings) -> Table {
    let end = |end: &HandOffEnd| {
        format!("{}: {}", end.process.as_deref().unwrap_or("process"), end.thread.as_deref().unwrap_or("thread"))
    };
    let rows = findings.probes.paths.iter().flat_map(|traced| {
        traced.path.hand_offs.first_token.iter().map(|hand_off| {
            let crosses = if hand_off.crosses == Boundary::Process { "process" } else { "thread" };
            vec![
                traced.engine.clone(),
                end(&hand_off.from),
                end(&hand_off.to),
                crosses.into(),
                figure(hand_off.median_ns.as_micros()),
            ]
        })
    });
    let table = Table::titled("Hand-offs up to the first token")
        .text(["Engine", "From", "To", "To another"])
        .figures(["µs"])
        .with_rows(rows);
    table.with_note("Up to the first token, with any wait for a busy receiver. `abreast trace` prints the whole path.")
}
