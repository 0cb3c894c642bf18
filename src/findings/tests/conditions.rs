//! What the findings say of how a run was measured: the roles of levels, fairness, and warnings.

use super::queue::{Engine, Load, Tables, engine, plan};
use crate::findings::Findings;
use crate::findings::fairness::{CheckKind, CheckResult, CheckStatus, DeviceSharing};
use crate::findings::warnings::Problem;
use crate::model::{KvPool, LevelRole, Mode, Outcome};

/// Two real engines on this machine, which take turns at two users.
fn even_contest() -> Tables {
    let roomy = |name| Engine { slots: 8, ..engine(name) };
    let mut tables = plan(&[Load::Users(2)]).tables(&[roomy("a"), roomy("b")]);
    tables.manifest.mode = Mode::Alternate;
    for engine in &mut tables.manifest.engines {
        engine.simulated = false;
        engine.is_local = true;
        engine.facts.insert("precision".into(), "F16".into());
    }
    for pass in &mut tables.passes {
        pass.kv_tokens = Some(4096);
        pass.kv_pool = Some(KvPool::Unified);
    }
    for request in &mut tables.requests {
        request.input_tokens = Some(100);
        request.cached_tokens = Some(0);
    }
    tables
}

fn findings(change: impl FnOnce(&mut Tables)) -> Findings {
    let mut tables = even_contest();
    change(&mut tables);
    Findings::of(tables.into_run()).unwrap()
}

fn failed_checks(change: impl FnOnce(&mut Tables)) -> Vec<CheckKind> {
    let findings = findings(change);
    findings.fairness().iter().filter(|check| check.status() == CheckStatus::Unfair).map(|check| check.kind).collect()
}

#[test]
fn each_inequality_fails_its_own_check_and_no_other() {
    assert_eq!(failed_checks(|_| ()), []);
    assert_eq!(failed_checks(|tables| tables.requests[5].planned_input_tokens = Some(99)), [CheckKind::Prompts]);
    assert_eq!(failed_checks(|tables| tables.requests[5].input_tokens = Some(99)), [CheckKind::PromptTokens]);
    assert_eq!(failed_checks(|tables| tables.requests[5].output_tokens = Some(2)), [CheckKind::OutputTokens]);
    assert_eq!(failed_checks(|tables| tables.passes[1].kv_tokens = Some(2048)), [CheckKind::KvSize]);
    assert_eq!(failed_checks(|tables| tables.requests[5].cached_tokens = Some(50)), [CheckKind::CacheHits]);
    assert_eq!(failed_checks(|tables| tables.manifest.mode = Mode::Together), [CheckKind::Device]);
    let precision = |name: &'static str| {
        failed_checks(|tables| drop(tables.manifest.engines[1].facts.insert("precision".into(), name.into())))
    };
    assert_eq!((precision("Q4_K_M"), precision("float16")), (vec![CheckKind::Precision], vec![]));
}

#[test]
fn engines_that_run_together_on_their_own_cpus_share_no_device() {
    let findings = findings(|tables| {
        tables.manifest.mode = Mode::Together;
        tables.manifest.engines[0].cpus = Some(vec![0, 1]);
        tables.manifest.engines[1].cpus = Some(vec![2, 3]);
    });
    let device = findings.fairness().iter().find(|check| check.kind == CheckKind::Device).unwrap();
    assert!(matches!(device.result, CheckResult::Device { sharing: DeviceSharing::OwnCpus, .. }), "{device:?}");
}

#[test]
fn failures_are_counted_by_outcome_and_are_no_warning_in_a_level_that_is_meant_to_overload() {
    let failures = |is_meant: bool| {
        let findings = findings(|tables| {
            tables.manifest.levels[0].overload = is_meant;
            for (position, outcome) in [(1, Outcome::Timeout), (2, Outcome::HttpError), (3, Outcome::Timeout)] {
                tables.requests[position].outcome = outcome;
            }
        });
        let counts = findings.warnings().iter().filter_map(|warning| match warning.problem {
            Problem::Failures { affected, outcome, .. } => Some((outcome, affected.requests)),
            _ => None,
        });
        counts.collect::<Vec<_>>()
    };
    assert_eq!(failures(false), [(Outcome::HttpError, 1), (Outcome::Timeout, 2)]);
    assert_eq!(failures(true), []);
}

#[test]
fn a_level_named_calibration_has_that_role_only_in_a_study() {
    let role_and_sweeps = |title: &str| {
        let findings = findings(|tables| {
            tables.manifest.title = title.into();
            tables.manifest.levels[0].experiment = "calibration".into();
        });
        (findings.run.manifest.role(0), findings.scaling().len())
    };
    assert_eq!(role_and_sweeps("study"), (LevelRole::Calibration, 0));
    assert_eq!(role_and_sweeps("calibration"), (LevelRole::Speed, 1));
}
