//! Seeded statistical tests. Each bound is the test's 0.1% critical value, so a right generator passes nearly any seed.

use super::*;
use crate::model::{Phase, Shard, Tokens};
use crate::time::Nanos;
use crate::workload::Suite;

const DRAWS: usize = 20_000;

fn pass(text: &str) -> Pass {
    let workload = Suite::parse(text).unwrap().cases.remove(0);
    Pass { level: Level::sweep(workload, None).remove(0), ordinal: 0, repeat: 0, run_salt: 1, shard: Shard::WHOLE }
}

fn requests(input: &str, rest: &str) -> Vec<Request> {
    let text = format!("window.requests = {DRAWS}\nlengths.output = 8\nlengths.input = {input}\n{rest}");
    pass(&text).sessions(Phase::Measured).flat_map(|session| session.requests).collect()
}

fn inputs(input: &str) -> Vec<f64> {
    requests(input, "arrival.users = 1").iter().map(|request| request.input_tokens().into()).collect()
}

fn gaps(arrival: &str) -> Vec<f64> {
    requests("8", arrival).windows(2).map(|pair| (pair[1].at - pair[0].at).as_secs()).collect()
}

/// Kolmogorov and Smirnov's test, at the given points of the true distribution function.
#[track_caller]
fn assert_follows(values: &[f64], points: &[(f64, f64)]) {
    for (value, expected) in points {
        let share = values.iter().filter(|drawn| *drawn <= value).count() as f64 / values.len() as f64;
        assert!((share - expected).abs() < 1.95 / (values.len() as f64).sqrt(), "at {value}: {share}, not {expected}");
    }
}

#[test]
fn uniform_lengths_include_both_bounds() {
    let drawn = inputs(r#"{ dist = "uniform", min = 11, max = 14 }"#);
    assert_follows(&drawn, &[(10.0, 0.0), (11.0, 0.25), (12.0, 0.5), (13.0, 0.75), (14.0, 1.0)]);
}

#[test]
fn normal_lengths_follow_the_bell_curve() {
    let drawn = inputs(r#"{ dist = "normal", mean = 10000, sd = 1000 }"#);
    assert_follows(&drawn, &[(8000.0, 0.0228), (9000.0, 0.1587), (10000.0, 0.5), (11000.0, 0.8413), (12000.0, 0.9772)]);
}

#[test]
fn lognormal_lengths_have_their_median_and_p95_within_bounds() {
    let drawn = inputs(r#"{ dist = "lognormal", median = 1500, p95 = 3000, max = 3840 }"#);
    assert_follows(&drawn, &[(750.0, 0.05), (1500.0, 0.5), (3000.0, 0.95)]);
    assert_eq!(drawn.iter().copied().fold(0.0, f64::max), 3840.0);
}

#[test]
fn a_lognormal_can_be_given_by_its_mean() {
    let drawn = inputs(r#"{ dist = "lognormal", mean = 1000, sd = 500 }"#);
    assert!((drawn.iter().sum::<f64>() / DRAWS as f64 - 1000.0).abs() < 3.3 * 500.0 / (DRAWS as f64).sqrt());
}

#[test]
fn histograms_and_mixtures_keep_their_weights() {
    let bins = inputs(r#"{ dist = "histogram", edges = [100, 200, 1000], weights = [3, 1] }"#);
    assert_follows(&bins, &[(99.0, 0.0), (149.0, 0.375), (199.0, 0.75), (600.0, 0.875), (1000.0, 1.0)]);
    let mixed =
        inputs(r#"{ dist = "mixture", weights = [9, 1], parts = [5, { dist = "uniform", min = 101, max = 200 }] }"#);
    assert_follows(&mixed, &[(4.0, 0.0), (100.0, 0.9), (150.0, 0.95)]);
}

#[test]
fn poisson_gaps_are_exponential() {
    let points = [0.01, 0.05, 0.1, 0.2, 0.4].map(|gap: f64| (gap, 1.0 - (-10.0 * gap).exp()));
    assert_follows(&gaps("arrival.rate = 10"), &points);
}

#[test]
fn gamma_gaps_have_the_asked_unevenness() {
    // A cv of 1/√2 is shape 2, whose distribution function is 1 − (1 + x)·e^−x with x = 2·rate·gap.
    let points = [0.02, 0.05, 0.1, 0.2].map(|gap: f64| (gap, 1.0 - (1.0 + 20.0 * gap) * (-20.0 * gap).exp()));
    assert_follows(&gaps("arrival = { process = 'gamma', rate = 10, cv = 0.70711 }"), &points);
}

#[test]
fn constant_arrivals_do_not_drift() {
    let planned = requests("8", "arrival = { process = 'constant', rate = 3 }");
    assert_eq!((planned[0].at, planned[18_000].at), (Nanos::ZERO, Nanos::secs(6000)));
}

#[test]
fn a_ramp_sends_the_area_under_it() {
    let stages =
        "[{ duration = '10s', rate = 0, to = 20 }, { duration = '5s', rate = 0 }, { duration = '2s', rate = 50 }]";
    let planned = requests("8", &format!("arrival = {{ process = 'constant', stages = {stages} }}"));
    let before = |seconds| planned.iter().filter(|request| request.at < Nanos::secs(seconds)).count();
    assert_eq!([before(5), before(10), before(15), before(16), planned.len()], [25, 100, 100, 150, 200]);
}

#[test]
fn zipf_groups_are_chosen_by_rank() {
    let planned = requests("100", "arrival.users = 1\nprefix = { ratio = 0.3, groups = 3, popularity = 'zipf' }");
    let mut counts = std::collections::HashMap::new();
    for request in &planned {
        assert_eq!(request.prompt[0].tokens, 30);
        *counts.entry(request.prompt[0].content).or_insert(0.0) += 1.0 / DRAWS as f64;
    }
    let mut shares: Vec<f64> = counts.into_values().collect();
    shares.sort_by(f64::total_cmp);
    assert_eq!(shares.len(), 3);
    assert!(
        shares.iter().zip([2.0, 3.0, 6.0]).all(|(share, elevenths)| (share - elevenths / 11.0).abs() < 0.012),
        "{shares:?}"
    );
}

#[test]
fn the_rate_does_not_change_the_lengths() {
    let lengths = |arrival| {
        requests("{ dist = 'uniform', min = 1, max = 999 }", arrival)
            .iter()
            .map(Request::input_tokens)
            .collect::<Vec<_>>()
    };
    assert_eq!(lengths("arrival.rate = 1"), lengths("arrival.rate = 70"));
    assert_eq!(lengths("arrival.rate = 1"), lengths("arrival.users = 5"));
}

#[test]
fn no_prefix_is_shared_between_levels_repeats_runs_or_with_the_warmup() {
    let base = pass("lengths = { input = 64, output = 1 }\nprefix.ratio = 1\narrival.users = 1\nwindow.warmup = '1s'");
    let passes =
        [Pass { ordinal: 1, ..base.clone() }, Pass { repeat: 1, ..base.clone() }, Pass { run_salt: 2, ..base.clone() }];
    let first = |pass: &Pass, phase| pass.sessions(phase).next().unwrap().requests[0].prompt[0].content;
    let mut contents: std::collections::HashSet<_> = passes.iter().map(|pass| first(pass, Phase::Measured)).collect();
    contents.extend([Phase::Measured, Phase::Warmup, Phase::Cooldown].map(|phase| first(&base, phase)));
    assert_eq!(contents.len(), 6);
}

#[test]
fn a_turn_repeats_the_history_and_waits_for_the_turn_before() {
    let planned = requests(
        "40",
        "arrival.users = 1\nconversation = { turns = 3, system = 100, followup = 10, think_time = '2s' }",
    );
    assert_eq!(planned[..4].iter().map(Request::input_tokens).collect::<Vec<_>>(), [140, 158, 176, 140]);
    assert!(planned[2].prompt.starts_with(&planned[1].prompt));
    assert_eq!((planned[2].after, planned[3].after), (Some(After { index: 1, pause: Nanos::secs(2) }), None));
    assert_eq!(planned[0].prompt[0], planned[3].prompt[0]);
}

#[test]
fn the_turns_of_a_conversation_and_of_each_subagent_share_one_copy_of_their_history() {
    let planned = pass(
        "lengths = { input = 9, output = 2 }\narrival.users = 1\n\
         conversation = { turns = 500, subagents = 2, subagent_turns = 100 }",
    );
    let session = planned.sessions(Phase::Measured).next().unwrap();
    let mut histories: Vec<_> = session.requests.iter().map(|turn| turn.prompt.shared_history().unwrap()).collect();
    histories.dedup_by(|a, b| std::sync::Arc::ptr_eq(a, b));
    // The main conversation's first turn comes before the sub-agents, and the rest after them.
    assert_eq!(histories.iter().map(|history| history.len()).collect::<Vec<_>>(), [1000, 200, 200, 1000]);
    assert_eq!(session.requests[699].input_tokens(), 500 * 9 + 499 * 2);
}

#[test]
fn the_planned_share_of_users_hang_up_inside_their_answers() {
    let cancels: Vec<_> = requests("8", "arrival.users = 1\ncancel.share = 0.25")
        .iter()
        .filter_map(|request| request.cancel_after)
        .collect();
    assert!((cancels.len() as f64 / DRAWS as f64 - 0.25).abs() < 0.011);
    assert!(cancels.iter().all(|after| (1..8).contains(after)));
}

#[test]
fn shards_together_are_exactly_the_whole_plan() {
    for arrival in ["arrival.rate = 9", "arrival.users = 7"] {
        let whole = pass(&format!(
            "lengths = {{ input = 9, output = 2 }}\nconversation.turns = 2\nwindow.requests = 101\n{arrival}"
        ));
        let part = |shard| {
            Pass { shard, ..whole.clone() }
                .sessions(Phase::Measured)
                .flat_map(|session| session.requests)
                .collect::<Vec<_>>()
        };
        let mut joined: Vec<Request> = (0..3).flat_map(|index| part(Shard { index, count: 3 })).collect();
        joined.sort_by_key(|request| request.index);
        assert_eq!((joined.len(), joined), (101, part(Shard::WHOLE)));
    }
}

#[test]
fn each_repeat_draws_its_own_arrivals_and_lengths_and_the_demand_covers_them_all() {
    let text = "lengths = { input = { dist = 'uniform', min = 10, max = 9000 }, output = 5 }\n\
                arrival.rate = 2\nwindow = { duration = '10s', repeats = 8 }";
    let level = Level::sweep(crate::workload::Suite::parse(text).unwrap().cases.remove(0), None).remove(0);
    let sent = |repeat: u32, run_salt: u64| -> Vec<(Nanos, Tokens)> {
        let pass = Pass { level: level.clone(), ordinal: 0, repeat, run_salt, shard: Shard::WHOLE };
        let requests = pass.sessions(Phase::Measured).flat_map(|session| session.requests);
        requests.map(|request| (request.at, request.input_tokens())).collect()
    };
    assert_eq!(sent(1, 1), sent(1, 2));
    assert!(sent(0, 1).iter().zip(sent(1, 1)).all(|(first, second)| first.0 != second.0 && first.1 != second.1));
    let all: Vec<(Nanos, Tokens)> = (0..8).flat_map(|repeat| sent(repeat, 1)).collect();
    let demand = Demand::of(&level);
    assert_eq!(demand.requests_in_all_repeats, all.len() as u64);
    assert_eq!(Some(demand.longest.0), all.iter().map(|(_, input)| *input).max());
}
