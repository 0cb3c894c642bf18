//! A difference that is planted in one part of a request is blamed on that part, at its size.

use super::queue::{Engine, Load, Plan, engine, plan};
use crate::findings::Findings;
use crate::findings::gaps::{Evidence, Gap, LevelTimes, Part, PartTime, TimeSplit, ms_in};
use crate::findings::steps::ClassTimes;
use crate::model::OperatorClass;
use crate::time::Nanos;

fn repeated(load: Load) -> Plan {
    Plan { repeats: 3, warmup: 1.0, ..plan(&[load]) }
}

fn wide(name: &'static str) -> Engine {
    Engine { slots: 8, ..engine(name) }
}

/// With or without the engines' own word on when each prefill began.
fn only_gap(plan: &Plan, engines: &[Engine], is_reported: bool) -> Gap {
    let mut tables = plan.tables(engines);
    tables.requests.iter_mut().filter(|_| !is_reported).for_each(|request| request.admitted_ns = None);
    let findings = Findings::of(tables.into_run()).unwrap();
    let [gap] = findings.gaps() else { panic!("{:?}", findings.gaps()) };
    assert_eq!(gap.evidence, if is_reported { Evidence::Reported } else { Evidence::Client });
    let mean = |engine: &str| findings.result(engine, 0).unwrap().end_to_end_ms.as_ref().unwrap().mean;
    let sum: f64 = gap.parts.iter().map(|part| part.ms).sum();
    assert!((sum - (mean(&gap.slower) - mean(&gap.faster))).abs() < 1e-3, "{gap:?}");
    gap.clone()
}

#[test]
fn each_planted_difference_is_blamed_on_its_part() {
    // A request takes 20 ms of prefill, and then four tokens of 20 ms.
    let cases = [
        (Engine { tpot: 0.03, ..wide("slow") }, Load::Users(4), Part::Decode, 40.0),
        (Engine { prefill: 0.07, ..wide("slow") }, Load::Users(4), Part::Prefill, 50.0),
        (Engine { prefill: 0.07, ..wide("slow") }, Load::Rate(10.0), Part::Prefill, 50.0),
        (engine("slow"), Load::Users(4), Part::Waiting, 300.0),
    ];
    for (slow, load, part, planted_ms) in cases {
        for is_reported in [true, false] {
            let gap = only_gap(&repeated(load), &[wide("fast"), slow.clone()], is_reported);
            assert_eq!((&*gap.slower, gap.parts[0].name, gap.confirmed), ("slow", part, true), "{gap:?}");
            assert!((gap.parts[0].ms / planted_ms - 1.0).abs() < 0.1, "{gap:?}");
            assert!(ms_in(&gap.parts, Part::OthersPrefill).abs() < 1.0, "these prefills delay nobody: {gap:?}");
        }
    }
}

/// A 95% interval errs on one side in one level of forty.
#[test]
fn equal_engines_are_blamed_less_often_than_an_interval_errs() {
    let noisy = |name| Engine { noise: 0.3, slots: 2, ..engine(name) };
    let blamed = (0..40).zip([1, 3].into_iter().cycle()).map(|(seed, repeats)| {
        let plan = Plan { seed, repeats, ..plan(&[Load::Users(1), Load::Users(4), Load::Rate(8.0)]) };
        plan.findings(&[noisy("a"), noisy("b")]).gaps().len()
    });
    let blamed: usize = blamed.sum();
    assert!(blamed <= 2, "{blamed} of 120 levels");
}

#[test]
fn one_repeat_does_not_confirm_a_gap() {
    let gap = only_gap(&plan(&[Load::Users(1)]), &[engine("fast"), Engine { tpot: 0.04, ..engine("slow") }], true);
    assert!(!gap.confirmed);
}

#[test]
fn step_time_is_found_for_each_batch_size() {
    let batching = Engine { batch_cost: 0.005, prefill: 0.001, ..wide("a") };
    let plan = Plan { output_tokens: 50, warmup: 3.0, ..plan(&[Load::Users(1), Load::Users(4), Load::Users(8)]) };
    let findings = plan.findings(&[batching]);
    let steps = &findings.step_times()[0].steps;
    for (batch, planted_ms) in [(1, 20.0), (4, 35.0), (8, 55.0)] {
        let found = steps.iter().find(|step| step.batch == batch).unwrap();
        assert!((found.ms / planted_ms - 1.0).abs() < 0.03, "{steps:?}");
    }
}

/// A request that is all matrix products and attention. `slowdowns` is what the machine does to each repeat.
fn with_operators(attention_ms: [f64; 3], slowdowns: [f64; 3]) -> LevelTimes {
    let repeats = attention_ms.into_iter().zip(slowdowns).map(|(attention_ms, slowdown)| {
        let mut times = ClassTimes::default();
        times.count(OperatorClass::Matmul, Nanos::from_secs(0.075 * slowdown));
        times.count(OperatorClass::Attention, Nanos::from_secs(attention_ms / 1e3 * slowdown));
        times
    });
    let classes_in_repeats: Vec<ClassTimes> = repeats.collect();
    let mean = |class: OperatorClass| PartTime {
        name: Part::Class(class),
        ms: classes_in_repeats.iter().map(|times| times.of(class).as_millis()).sum::<f64>() / 3.0,
    };
    let classes = vec![mean(OperatorClass::Matmul), mean(OperatorClass::Attention)];
    let total_ms = classes.iter().map(|part| part.ms).sum();
    let split = TimeSplit::new(total_ms, Evidence::Operators, &[(Part::Decode, total_ms)], Default::default());
    LevelTimes {
        engine: String::new(),
        level: 0,
        section_ms: classes_in_repeats.iter().map(|times| Some(times.total().as_millis())).collect(),
        by_probes: Some(TimeSplit { classes, classes_in_repeats, ..split.clone() }),
        by_client: split,
        has_repeats: true,
        output_tokens: 1.0,
        computed_prompt_tokens: None,
        slots: None,
        reuse_saving_ms: None,
    }
}

#[test]
fn a_slower_class_is_found_on_a_machine_whose_speed_changes() {
    let fast = with_operators([25.0; 3], [1.0; 3]);
    let changing = [1.05, 1.12, 0.9];
    let gap = Gap::between(&with_operators([47.0, 50.0, 48.0], changing), &fast).unwrap();
    let attention = Part::Class(OperatorClass::Attention);
    assert_eq!((gap.parts[0].name, gap.confirmed, gap.class_confirmed), (attention, false, true));

    let only_the_machine = with_operators([25.0; 3], [1.25, 1.35, 1.0]);
    assert!(Gap::between(&only_the_machine, &fast).is_none());
    let one_disturbed_sample = with_operators([25.0, 90.0, 26.0], [1.0; 3]);
    assert!(Gap::between(&one_disturbed_sample, &fast).is_none());
}
