//! What the findings claim about queues whose behaviour is planted.

use super::queue::{Engine, Load, Plan, engine, plan, slo};
use crate::findings::diagnosis::{SlotsEffect, Symptom};
use crate::findings::explanation::Explanation;
use crate::findings::latency::Latency;
use crate::findings::saturation::Saturation;
use crate::findings::verdict::{Contest, Criterion};
use crate::findings::warnings::WarningKind;
use crate::findings::{Findings, Verdict};
use crate::model::Outcome;
use crate::text::figure;
use crate::time::Nanos;

fn roomy(name: &'static str) -> Engine {
    Engine { slots: 64, ..engine(name) }
}

fn repeated(loads: &[Load]) -> Plan {
    Plan { repeats: 3, ..plan(loads) }
}

fn saturation(loads: &[Load], engine: Engine) -> Saturation {
    repeated(loads).findings(&[engine]).scaling()[0].engines[0].saturation
}

fn contest(findings: &Findings) -> &Contest {
    &findings.scaling()[0].pairs[0].points[0].contest
}

fn warned(findings: &Findings, code: WarningKind) -> Vec<&str> {
    let warnings = findings.warnings().iter().filter(|warning| warning.problem.kind() == code);
    warnings.map(|warning| warning.engine.as_deref().unwrap()).collect()
}

#[test]
fn a_knee_is_claimed_only_where_more_load_was_seen_to_add_little() {
    let users = |counts: &[u32]| counts.iter().copied().map(Load::Users).collect::<Vec<_>>();
    assert_eq!(saturation(&[Load::Rate(10.0), Load::Rate(11.0)], roomy("a")), Saturation::KeptUp);
    assert_eq!(saturation(&users(&[10, 11]), roomy("a")), Saturation::Unclear);
    assert_eq!(saturation(&users(&[1, 2, 4, 8]), Engine { slots: 2, ..engine("a") }), Saturation::Knee { level: 1 });
    assert_eq!(saturation(&users(&[1, 2, 4]), roomy("a")), Saturation::Rising { from_level: 1 });
}

#[test]
fn an_engine_that_wrote_nothing_is_not_gaining() {
    let mut tables = plan(&[Load::Users(1), Load::Users(2)]).tables(&[roomy("a")]);
    tables.requests.iter_mut().for_each(|request| request.outcome = Outcome::EngineError);
    assert_eq!(Findings::of(tables.into_run()).unwrap().scaling()[0].engines[0].saturation, Saturation::NoOutput);
}

#[test]
fn a_rate_that_an_engine_cannot_serve_is_named_as_overload() {
    let findings = repeated(&[Load::Rate(4.0), Load::Rate(16.0)]).findings(&[engine("small"), roomy("large")]);
    let curves = &findings.scaling()[0].engines;
    assert_eq!((curves[0].saturation, curves[1].saturation), (Saturation::Overloaded { level: 1 }, Saturation::KeptUp));
    assert_eq!(warned(&findings, WarningKind::Overloaded), ["small"]);
    let contest = &findings.scaling()[0].pairs[0].points[1].contest;
    assert_eq!((contest.verdict, contest.decided_by), (Verdict::Ahead, Criterion::Overload));
    assert_eq!(contest.ttft_ratio.as_ref().unwrap().interval, None);
}

#[test]
fn a_burst_is_overload_and_a_large_batch_that_fills_from_empty_is_not() {
    let burst = Plan { window: 0.05, ..plan(&[Load::Rate(1000.0)]) }.findings(&[engine("a")]);
    assert!(burst.results()[0].overload.is_some());
    let slow_answers = Engine { slots: 1000, tpot: 2.0, ..engine("a") };
    assert!(plan(&[Load::Rate(20.0)]).findings(&[slow_answers]).results()[0].overload.is_none());
}

#[test]
fn a_ratio_is_that_of_the_two_figures_beside_it() {
    let uneven = Engine { slowdown: |repeat| [0.5, 1.4, 1.5][repeat as usize], ..roomy("b") };
    let findings = repeated(&[Load::Users(4)]).findings(&[roomy("a"), uneven]);
    let (a, b, contest) = (&findings.results()[0], &findings.results()[1], contest(&findings));
    assert!(
        (contest.throughput_ratio.as_ref().unwrap().value * a.throughput().unwrap() - b.throughput().unwrap()).abs()
            < 1e-6
    );
    for latency in Latency::ALL {
        let ratio = contest.ratio_of(latency).unwrap().value;
        assert!((ratio * latency.median_ms(a).unwrap() - latency.median_ms(b).unwrap()).abs() < 1e-6);
    }
}

#[test]
fn the_allowance_for_a_windows_edge_widens_no_latency_ratio() {
    let exact = |name, tpot| Engine { noise: 0.0, tpot, ..roomy(name) };
    let findings = Plan { window: 0.25, ..repeated(&[Load::Users(8)]) }.findings(&[exact("a", 0.02), exact("b", 0.04)]);
    let width = |(low, high): (f64, f64)| high / low;
    let contest = contest(&findings);
    assert!(width(contest.tpot_ratio.as_ref().unwrap().interval.unwrap()) < 1.001);
    assert!(width(contest.throughput_ratio.as_ref().unwrap().interval.unwrap()) > 1.1);
}

#[test]
fn settings_that_miss_the_slo_rank_below_those_that_meet_it_however_fast_they_are() {
    let engines = [
        Engine { prefill: 0.06, tpot: 0.005, ..roomy("late") },
        roomy("meets"),
        Engine { prefill: 0.06, tpot: 0.01, ..roomy("as fast") },
    ];
    for repeats in [1, 3] {
        let findings = Plan { slo: slo(Some(0.04), None), repeats, ..plan(&[Load::Users(4)]) }.findings(&engines);
        let entries = &findings.ranking()[0].entries;
        assert_eq!((&*entries[0].engine, entries[1].rank, entries[1].decided_by), ("meets", 2, Criterion::Slo));
        assert_eq!((contest(&findings).verdict, contest(&findings).decided_by), (Verdict::Ahead, Criterion::Slo));
    }
}

#[test]
fn a_threefold_tpot_gap_is_stated_although_throughput_is_equal() {
    let engines =
        [Engine { slots: 4, ..engine("queues") }, Engine { slots: 12, prefill: 0.06, tpot: 0.06, ..engine("batches") }];
    let findings = Plan { warmup: 1.0, ..repeated(&[Load::Users(12)]) }.findings(&engines);
    let contest = contest(&findings);
    assert_eq!(Verdict::of(contest.throughput_ratio.as_ref().unwrap()), Verdict::Equal);
    assert_eq!((contest.verdict, contest.decided_by), (Verdict::Unclear, Criterion::TradeOff));
    let gaps: Vec<_> = contest.latency_gaps.iter().map(|gap| (gap.latency, gap.ahead, gap.confirmed)).collect();
    assert_eq!(gaps, [(Latency::Ttft, true, true), (Latency::Tpot, false, true)]);
    assert!((contest.tpot_ratio.as_ref().unwrap().value - 3.0).abs() < 0.05);
}

#[test]
fn goodput_is_a_part_of_throughput() {
    let plan = Plan { slo: slo(Some(1000.0), None), ..repeated(&[Load::Rate(5.0), Load::Rate(30.0), Load::Users(8)]) };
    for result in plan.findings(&[engine("a")]).measurements.results {
        let slo = result.slo.as_ref().unwrap();
        assert_eq!(slo.goodput_tokens_per_s, result.throughput());
        assert_eq!(slo.goodput_requests_per_s, result.requests_per_s.map(|rate| rate.value));
    }
}

#[test]
fn drift_is_found_in_the_engine_that_had_it() {
    let drifting = Engine { slowdown: |repeat| [1.0, 1.1, 1.3][repeat as usize], ..roomy("drifting") };
    let findings = repeated(&[Load::Users(1), Load::Users(4)]).findings(&[roomy("steady"), drifting]);
    assert_eq!(warned(&findings, WarningKind::Drift), ["drifting"]);
    let drift = &findings.drift()[0];
    assert!(
        (drift.fastest_repeat, drift.slowest_repeat) == (0, 2) && (drift.tpot_ratio - 1.3).abs() < 0.01,
        "{drift:?}"
    );
}

#[test]
fn a_request_is_set_against_the_median_of_all_repeats_of_its_level() {
    let slow_at_last = Engine { noise: 0.0, slowdown: |repeat| if repeat == 2 { 4.0 } else { 1.0 }, ..engine("a") };
    let run = repeated(&[Load::Users(1)]).run(&[slow_at_last]);
    let explanation = Explanation::of(&run, run.requests.len() - 1).unwrap().unwrap();
    let median = explanation.median_request.unwrap().end_to_end;
    assert_eq!(figure(explanation.request.end_to_end().unwrap().as_secs() / median.as_secs()), "4");
}

#[test]
fn neither_gap_around_a_merged_read_counts() {
    let exact = Engine { noise: 0.0, tpot: 0.017, ..engine("a") };
    let mut tables = Plan { output_tokens: 50, ..plan(&[Load::Users(1)]) }.tables(&[exact]);
    for answer in tables.tokens.values_mut() {
        answer[20].time_ns = answer[21].time_ns;
        answer[21].merged = true;
    }
    let findings = Findings::of(tables.into_run()).unwrap();
    let result = &findings.results()[0];
    assert_eq!(figure(result.token_gap_ms.as_ref().unwrap().max), "17");
    assert_eq!(result.events.unseen_gaps, 3 * result.requests.completed);
    assert_eq!(warned(&findings, WarningKind::MergedEvents), ["a"]);
}

#[test]
fn send_lag_is_a_warning_only_where_it_could_change_the_conclusion() {
    let lagging = |send_lag, slo| {
        let findings = Plan { slo, ..plan(&[Load::Rate(5.0)]) }.findings(&[Engine { send_lag, ..roomy("a") }]);
        !warned(&findings, WarningKind::ClientLimit).is_empty()
    };
    let half_a_second = || slo(Some(0.5), None);
    assert_eq!(
        [lagging(0.008, half_a_second()), lagging(0.1, half_a_second()), lagging(0.008, None)],
        [false, true, true]
    );
}

#[test]
fn more_slots_are_advised_only_where_they_would_help() {
    let advice = |engine: Engine, slo| {
        let findings =
            Plan { slo, ..plan(&[Load::Users(2), Load::Users(8)]) }.findings(&[Engine { slots: 4, ..engine }]);
        findings.diagnoses().iter().find_map(|diagnosis| match diagnosis.symptom {
            Symptom::SlotsBusy { more_slots, .. } => Some(matches!(more_slots, SlotsEffect::Gain(..))),
            _ => None,
        })
    };
    assert_eq!(advice(engine("batches for free"), None), Some(true));
    assert_eq!(advice(Engine { batch_cost: 0.02, ..engine("gains nothing from a batch") }, None), Some(false));
    assert_eq!(advice(Engine { prefill: 0.3, ..engine("mostly prefills") }, None), Some(false));
    assert_eq!(advice(engine("misses its TPOT"), slo(None, Some(0.01))), Some(false));
    assert_eq!(advice(engine("meets its SLO"), slo(Some(1.0), None)), None);
    assert_eq!(advice(Engine { freeze: Some((1.0, 9.0)), ..engine("froze") }, None), None);
}

#[test]
fn only_a_large_batch_that_gains_nothing_rules_out_more_slots() {
    let rules_out = |slots: u32| {
        let loads = [Load::Users(slots / 2), Load::Users(2 * slots)];
        let findings = plan(&loads).findings(&[Engine { slots: slots as usize, batch_cost: 0.02, ..engine("a") }]);
        findings.diagnoses().iter().find_map(|diagnosis| match diagnosis.symptom {
            Symptom::SlotsBusy { more_slots: SlotsEffect::LittleGain(..), .. } => Some(true),
            Symptom::SlotsBusy { more_slots: SlotsEffect::LittleGainSoFar(..), .. } => Some(false),
            _ => None,
        })
    };
    assert_eq!([rules_out(2), rules_out(16)], [Some(false), Some(true)]);
}

#[test]
fn one_long_prefill_is_no_stall() {
    let mut tables =
        Plan { window: 2.0, ..plan(&[Load::Users(1)]) }.tables(&[Engine { freeze: Some((0.0, 1.0)), ..engine("a") }]);
    assert!(tables.requests[0].ttft() > Some(Nanos::secs(1)));
    tables.requests[0].planned_input_tokens = Some(5000);
    assert!(Findings::of(tables.into_run()).unwrap().results()[0].stalls.is_none());
}

#[test]
fn users_in_step_do_not_make_the_slower_engine_the_faster() {
    let with_prefill = |name, prefill| Engine { prefill, tpot: 0.01, noise: 0.0, ..roomy(name) };
    let plan = Plan { output_tokens: 10, warmup: 2.45, window: 10.2, ..repeated(&[Load::Users(4)]) };
    let findings = plan.findings(&[with_prefill("fast", 1.1), with_prefill("slow", 1.16)]);
    let ratio = contest(&findings).throughput_ratio.clone().unwrap();
    let (low, high) = ratio.interval.unwrap();
    assert!(ratio.value > 1.05 && (low..high).contains(&(1.19 / 1.25)), "{ratio:?}");
    assert_eq!(
        (contest(&findings).verdict, warned(&findings, WarningKind::ShortWindow)),
        (Verdict::Unclear, vec!["fast", "slow"])
    );
    let (low, high) = findings.results()[1].requests_per_s.as_ref().unwrap().interval.unwrap();
    assert!((low - 1e-6..high).contains(&(4.0 / 1.25)), "{low} to {high}");
}

#[test]
fn an_engine_that_loses_a_third_of_its_requests_is_behind_however_fast_it_is() {
    let mut tables = repeated(&[Load::Users(4)]).tables(&[roomy("sound"), Engine { tpot: 0.002, ..roomy("lossy") }]);
    for request in tables.requests.iter_mut().filter(|request| &*request.engine == "lossy" && request.index % 3 == 0) {
        request.outcome = Outcome::EngineError;
    }
    let findings = Findings::of(tables.into_run()).unwrap();
    assert_eq!((contest(&findings).verdict, contest(&findings).decided_by), (Verdict::Behind, Criterion::Losses));
}
