//! A gate passes only what was shown to be good.

use super::queue::{Engine, Load, Plan, engine, plan, slo};
use crate::findings::Findings;
use crate::findings::compare::{Absence, ChangeVerdict, Comparison, Conclusion, Measure, Obstacle};
use crate::findings::warnings::WarningKind;
use crate::model::{Outcome, RequestRow, Run, Slo};
use crate::time::{Nanos, Period};

fn compare(before: &Findings, after: Run) -> Comparison {
    Comparison::of(before, &Findings::of(after).unwrap(), 0.05).unwrap()
}

fn worse(comparison: &Comparison) -> Vec<Measure> {
    comparison.that_are(ChangeVerdict::Worse).map(|(_, change)| change.metric).collect()
}

fn roomy() -> Engine {
    Engine { slots: 64, ..engine("a") }
}

fn frozen(from: f64, until: f64) -> Engine {
    Engine { freeze: Some((from, until)), ..roomy() }
}

#[test]
fn equal_runs_are_no_regression_and_a_fifth_slower_is_one() {
    for load in [Load::Users(4), Load::Rate(20.0)] {
        let plan = plan(&[load]);
        let before = plan.findings(&[roomy()]);
        let twin = Engine { name: "b", ..roomy() };
        assert_eq!(compare(&before, plan.run(&[twin])).conclusion, Conclusion::NoRegression);
        let slower = compare(&before, plan.run(&[Engine { tpot: 0.024, ..roomy() }]));
        assert!(slower.conclusion == Conclusion::Regression && worse(&slower).contains(&Measure::TpotP50Ms));
    }
}

#[test]
fn a_level_that_the_second_run_planned_and_never_measured_is_a_regression() {
    let plan = plan(&[Load::Users(1), Load::Users(4)]);
    for first_lost in [0, 1] {
        let mut after = plan.tables(&[roomy()]);
        after.passes.retain(|pass| pass.level < first_lost);
        after.requests.retain(|request| request.level < first_lost);
        let compared = compare(&plan.findings(&[roomy()]), after.into_run());
        assert_eq!((compared.conclusion, compared.unmatched[0].reason), (Conclusion::Regression, Absence::LostAfter));
        assert_eq!(compared.unmatched.len() as u32, 2 - first_lost);
    }
}

#[test]
fn an_engine_that_freezes_is_a_regression_whether_or_not_it_recovers() {
    for load in [Load::Users(4), Load::Rate(20.0)] {
        let plan = Plan { drain: 1.0, ..plan(&[load]) };
        let before = plan.findings(&[roomy()]);
        let for_good = compare(&before, plan.run(&[frozen(5.0, 1e5)]));
        assert!(worse(&for_good).contains(&Measure::FailedShare), "{:?}", worse(&for_good));
        let for_a_while = compare(&before, plan.run(&[frozen(2.0, 5.0)]));
        let (_, stalled) = for_a_while.changes().find(|(_, change)| change.metric == Measure::StalledShare).unwrap();
        assert!(stalled.verdict == ChangeVerdict::Worse && (stalled.after - 0.3).abs() < 0.02, "{stalled:?}");
    }
}

#[test]
fn an_engine_that_no_longer_keeps_up_is_a_regression() {
    let plan = Plan { window: 30.0, ..plan(&[Load::Rate(7.0)]) };
    let compared = compare(&plan.findings(&[engine("a")]), plan.run(&[Engine { prefill: 0.15, ..engine("a") }]));
    assert!(worse(&compared).contains(&Measure::TtftP50Ms), "{:?}", worse(&compared));
}

#[test]
fn too_few_requests_other_levels_or_a_wide_interval_are_inconclusive() {
    let few = Plan { window: 0.01, ..plan(&[Load::Users(4)]) };
    let slow = Engine { prefill: 0.2, tpot: 0.2, ..roomy() };
    let mut before = few.tables(&[roomy()]);
    let mut after = few.tables(&[slow]);
    for pass in before.passes.iter_mut().chain(&mut after.passes) {
        pass.window_end_ns = pass.end_ns;
    }
    assert_eq!(
        compare(&Findings::of(before.into_run()).unwrap(), after.into_run()).conclusion,
        Conclusion::Inconclusive
    );

    let [a, b] = [1, 4].map(|users| plan(&[Load::Users(2), Load::Users(users)]).run(&[roomy()]));
    let compared = compare(&Findings::of(a).unwrap(), b);
    assert_eq!((compared.conclusion, compared.obstacles), (Conclusion::Inconclusive, vec![Obstacle::Unmatched]));

    let noisy = |name| Plan { window: 3.0, ..plan(&[Load::Users(1)]) }.run(&[Engine { noise: 0.5, ..engine(name) }]);
    assert_eq!(compare(&Findings::of(noisy("a")).unwrap(), noisy("b")).conclusion, Conclusion::Inconclusive);
}

fn misses_slo(plan: &Plan, engine: Engine) -> bool {
    plan.findings(&[engine]).misses_slo()
}

#[test]
fn a_closed_loop_misses_any_slo_on_an_engine_that_froze_for_most_of_the_window() {
    let errors_only = Some(Slo { error_rate: Some(0.01), ..Slo::default() });
    for slo in [slo(Some(0.5), None), slo(None, Some(0.05)), errors_only] {
        let plan = Plan { slo, warmup: 2.0, drain: 1.0, ..plan(&[Load::Users(4)]) };
        assert!(!misses_slo(&plan, roomy()));
        for (from, until) in [(4.05, 11.05), (1.05, 9.0), (5.05, 1e5)] {
            assert!(misses_slo(&plan, frozen(from, until)), "{:?} from {from}", plan.slo);
            let findings = plan.findings(&[frozen(from, until)]);
            assert!(findings.warnings().iter().any(|warning| warning.problem.kind() == WarningKind::Stalled));
        }
    }
}

#[test]
fn a_user_whose_request_hangs_counts_with_all_that_the_user_would_have_sent() {
    let plan = Plan { slo: slo(Some(0.5), None), drain: 0.5, ..plan(&[Load::Users(4)]) };
    let mut tables = plan.tables(&[Engine { noise: 0.0, ..roomy() }]);
    let hangs_from = tables.passes[0].start_ns + Nanos::millis(2950);
    let hanging =
        tables.requests.iter().position(|request| request.user == Some(0) && request.due_ns > hangs_from).unwrap();
    let index = tables.requests[hanging].index;
    tables.requests[hanging].outcome = Outcome::Cancelled;
    tables.requests[hanging].end_ns = Some(tables.passes[0].window_end_ns);
    tables.requests.retain(|request| request.user != Some(0) || request.index <= index);
    let slo = Findings::of(tables.into_run()).unwrap().measurements.results.remove(0).slo.unwrap();
    // One of four users was held up for 70% of the window.
    assert!(!slo.passed && (slo.good_share.unwrap() - (1.0 - 0.7 / 4.0)).abs() < 0.01, "{slo:?}");
}

#[test]
fn a_workload_named_calibration_is_gated_like_any_other() {
    let plan = Plan { name: "calibration", slo: slo(Some(0.001), None), ..plan(&[Load::Users(1)]) };
    assert!(misses_slo(&plan, roomy()));
}

#[test]
fn a_rate_that_cannot_be_served_misses_an_slo_that_the_window_was_too_short_to_break() {
    let at = |rate| Plan { slo: slo(Some(60.0), None), ..plan(&[Load::Rate(rate)]) };
    assert_eq!([5.0, 20.0].map(|rate| misses_slo(&at(rate), engine("a"))), [false, true]);
}

#[test]
fn a_window_that_ends_before_the_batch_has_filled_passes_no_slo_and_claims_no_overload() {
    let batching = Engine { slots: 1000, tpot: 0.2, batch_cost: 0.02, ..engine("a") };
    let plan = Plan { slo: slo(Some(1.0), None), window: 3.0, ..plan(&[Load::Rate(60.0)]) };
    let result = plan.findings(&[batching]).measurements.results.remove(0);
    assert_eq!((result.overload.unwrap().confirmed, result.slo.unwrap().passed), (false, false));
}

#[test]
fn answers_that_are_cut_stopped_early_or_sent_in_one_piece_earn_no_pass() {
    let passes = |slo: Option<Slo>, change: fn(&mut RequestRow)| {
        let mut tables = Plan { slo, ..plan(&[Load::Users(1)]) }.tables(&[roomy()]);
        tables.manifest.levels[0].fixed_length = true;
        tables.requests.iter_mut().for_each(change);
        Findings::of(tables.into_run()).unwrap().measurements.results.remove(0).slo.unwrap().passed
    };
    let within = |millis| Some(Slo { e2e: Some(Period(Nanos::millis(millis))), ..Slo::default() });
    let stopped_halfway: fn(&mut RequestRow) = |request| request.planned_output_tokens = 10;
    assert_eq!([passes(within(150), stopped_halfway), passes(within(250), stopped_halfway)], [false, true]);
    let cut: fn(&mut RequestRow) = |request| {
        request.planned_output_tokens = 10;
        request.finish_reason = Some("length".into());
    };
    assert!(!passes(within(250), cut) && !passes(Some(Slo { error_rate: Some(0.5), ..Slo::default() }), cut));
    let in_one_piece: fn(&mut RequestRow) = |request| request.first_token_ns = request.last_token_ns;
    assert_eq!([0.01, 0.03].map(|tpot| passes(slo(None, Some(tpot)), in_one_piece)), [false, true]);
}

#[test]
fn a_request_that_hangs_from_the_warmup_on_counts_against_the_window() {
    let no_errors = Some(Slo { error_rate: Some(0.0), ..Slo::default() });
    let plan = Plan { slo: no_errors, warmup: 2.0, ..plan(&[Load::Users(2)]) };
    let mut tables = plan.tables(&[roomy()]);
    tables.requests[0].outcome = Outcome::Cancelled;
    tables.requests[0].end_ns = Some(tables.passes[0].end_ns);
    tables.requests.retain(|request| request.user != Some(0) || request.index == 0);
    let findings = Findings::of(tables.into_run()).unwrap();
    assert!(
        findings.misses_slo()
            && findings.warnings().iter().any(|warning| warning.problem.kind() == WarningKind::Unfinished)
    );
    assert!(worse(&compare(&plan.findings(&[roomy()]), findings.run)).contains(&Measure::FailedShare));
}
