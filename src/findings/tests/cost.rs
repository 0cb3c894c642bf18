//! Energy and cost, on queues that write 50 tokens a second for each slot, with planted power.

use super::queue::{Load, Plan, Tables, engine, plan, slo};
use crate::findings::cost::LevelCost;
use crate::findings::energy::{EnergySource, NoEnergy};
use crate::findings::{Basis, Findings};
use crate::model::{
    BuildRecord, EngineRecord, EntryRecord, GpuUse, Metric, MetricRow, MetricStore, Outcome, Run, Shard,
};
use crate::time::Nanos;

/// What the engines of a test compute on.
#[derive(Clone, Copy)]
enum Device {
    Gpu(u32),
    Cpu,
    BehindTunnel,
    Remote,
}

fn tables(plan: &Plan, devices: &[Device]) -> Tables {
    let engines = [engine("a"), engine("b")].map(|engine| super::queue::Engine { slots: 2, noise: 0.0, ..engine });
    let mut tables = plan.tables(&engines[..devices.len()]);
    for (record, device) in tables.manifest.engines.iter_mut().zip(devices) {
        let gpu = Some(GpuUse { is_used: Some(matches!(device, Device::Gpu(_))), ..GpuUse::default() });
        let not_seen_here = matches!(device, Device::BehindTunnel).then(String::new);
        *record = EngineRecord {
            name: record.name.clone(),
            is_local: !matches!(device, Device::Remote),
            gpus: Some(if let Device::Gpu(index) = device { vec![*index] } else { Vec::new() }),
            build: Some(BuildRecord { gpu, not_seen_here, ..BuildRecord::default() }),
            ..EngineRecord::default()
        };
    }
    tables
}

/// Every engine gets a reading at each of `seconds`, of a device that drew `watts(second)` since the one before.
fn findings(tables: Tables, metric: Metric, seconds: impl Iterator<Item = i64>, watts: fn(i64) -> f64) -> Findings {
    let mut metrics = MetricStore::default();
    let mut joules = 0.0;
    for second in seconds {
        joules += watts(second);
        let is_counter = metric != Metric::GpuWatts;
        for engine in &tables.manifest.engines {
            metrics.add(&MetricRow {
                engine: engine.name.as_str().into(),
                time_ns: Nanos::secs(second),
                name: Some(metric),
                value: if is_counter { joules } else { watts(second) },
                rate: is_counter.then(|| watts(second)),
                ..MetricRow::default()
            });
        }
    }
    let Tables { manifest, passes, requests, tokens } = tables;
    Findings::of(Run::new("memory".into(), manifest, passes, requests, metrics, Box::new(tokens))).unwrap()
}

fn at_200_watts(tables: Tables, metric: Metric) -> Findings {
    findings(tables, metric, 0..100, |_| 200.0)
}

fn first(findings: &Findings) -> &LevelCost {
    &findings.costs().levels[0]
}

#[track_caller]
fn assert_near(found: Option<f64>, expected: f64) {
    assert!(found.is_some_and(|found| (found / expected - 1.0).abs() < 0.02), "{found:?} is not {expected}");
}

fn one_user() -> Plan {
    plan(&[Load::Users(1)])
}

#[test]
fn energy_and_price_are_spread_over_the_tokens_of_each_level_and_over_good_tokens_at_the_slo() {
    let plan = Plan { slo: slo(Some(0.05), None), ..plan(&[1, 2, 8].map(Load::Users)) };
    let mut tables = tables(&plan, &[Device::Gpu(0)]);
    tables.manifest.price_per_hour = Some(3.6);
    let findings = at_200_watts(tables, Metric::GpuJoules);
    let costs = findings.costs();
    for (cost, tokens_per_s) in costs.levels.iter().zip([50.0, 100.0, 100.0]) {
        assert_near(cost.joules_per_output_token, 200.0 / tokens_per_s);
        assert_near(cost.cost_per_million_output_tokens, 1000.0 / tokens_per_s);
        // Each request has 100 tokens in and 5 out.
        assert_near(cost.joules_per_total_token, 200.0 / (21.0 * tokens_per_s));
        assert_near(cost.cost_per_million_total_tokens, 1000.0 / (21.0 * tokens_per_s));
    }
    assert_eq!((costs.levels.len(), costs.at_slo[0].level), (3, 1));
    assert_near(costs.at_slo[0].joules_per_good_token, 2.0);
    assert_near(costs.at_slo[0].cost_per_million_good_tokens, 10.0);
}

#[test]
fn only_the_windows_energy_counts() {
    // The pass starts at 1 s, and its window is from 6 s to 16 s.
    let tables = tables(&Plan { warmup: 5.0, ..one_user() }, &[Device::Cpu]);
    let in_window = |second| if (7..=16).contains(&second) { 100.0 } else { 900.0 };
    let power = first(&findings(tables, Metric::CpuJoules, 0..30, in_window)).power.unwrap();
    assert_eq!((power.source, power.watts, power.basis), (EnergySource::CpuPackages, 100.0, Basis::Measured));
}

#[test]
fn failed_requests_use_energy_and_give_no_tokens() {
    for (failing_one_in, joules) in [(2, Some(8.0)), (1, None)] {
        let mut tables = tables(&one_user(), &[Device::Gpu(0)]);
        tables.requests.iter_mut().step_by(failing_one_in).for_each(|request| request.outcome = Outcome::Truncated);
        let found = first(&at_200_watts(tables, Metric::GpuJoules)).joules_per_output_token;
        assert_eq!(found.map(f64::round), joules);
    }
}

#[test]
fn energy_that_may_be_another_engines_or_another_machines_is_not_given() {
    use Device::{BehindTunnel, Cpu, Gpu, Remote};
    let shared = Some(NoEnergy::SharedDevice);
    for (devices, metric, expected) in [
        ([Gpu(0), Gpu(0)], Metric::GpuJoules, [shared, shared]),
        ([Gpu(0), Gpu(1)], Metric::GpuJoules, [None, None]),
        ([Gpu(0), BehindTunnel], Metric::GpuJoules, [shared, Some(NoEnergy::UnknownDevice)]),
        ([Gpu(0), Cpu], Metric::GpuJoules, [None, shared]),
        ([Cpu, Cpu], Metric::CpuJoules, [shared, shared]),
        ([Cpu, Remote], Metric::CpuJoules, [None, Some(NoEnergy::Remote)]),
    ] {
        let findings = at_200_watts(tables(&one_user(), &devices), metric);
        let costs = &findings.costs().levels;
        assert_eq!([costs[0].no_energy, costs[1].no_energy], expected);
        assert!(costs.iter().all(|cost| cost.joules_per_output_token.is_some() == cost.no_energy.is_none()));
    }
}

#[test]
fn readings_that_end_early_or_never_move_and_a_short_window_give_no_energy() {
    let on_gpu = |plan: &Plan| tables(plan, &[Device::Gpu(0)]);
    let reason = |findings: Findings| first(&findings).no_energy;
    assert_eq!(reason(findings(on_gpu(&one_user()), Metric::GpuJoules, 0..8, |_| 200.0)), Some(NoEnergy::NoReadings));
    assert_eq!(reason(findings(on_gpu(&one_user()), Metric::GpuJoules, 0..99, |_| 0.0)), Some(NoEnergy::NoReadings));
    let short = on_gpu(&Plan { window: 0.5, ..one_user() });
    assert_eq!(reason(at_200_watts(short, Metric::GpuJoules)), Some(NoEnergy::ShortWindow));
}

#[test]
fn energy_from_a_gauge_or_from_sparse_readings_is_an_estimate() {
    let on_gpu = || tables(&Plan { warmup: 20.0, ..one_user() }, &[Device::Gpu(0)]);
    let sparse = findings(on_gpu(), Metric::GpuJoules, [1, 32].into_iter(), |_| 200.0);
    for findings in [sparse, at_200_watts(on_gpu(), Metric::GpuWatts)] {
        assert_eq!(first(&findings).power.map(|power| (power.watts, power.basis)), Some((200.0, Basis::Estimated)));
    }
}

#[test]
fn an_engines_own_price_replaces_the_lineups_and_one_shard_has_no_cost() {
    let priced = |shard| {
        let mut tables = tables(&one_user(), &[Device::Remote, Device::Remote]);
        tables.manifest.price_per_hour = Some(3.6);
        tables.manifest.engines[1].entry = Some(EntryRecord { price_per_hour: Some(7.2), ..EntryRecord::default() });
        tables.manifest.shard = shard;
        let findings = Findings::of(tables.into_run()).unwrap();
        Vec::from_iter(findings.costs().levels.iter().map(|cost| cost.cost_per_million_output_tokens.map(f64::round)))
    };
    assert_eq!(priced(None), [Some(20.0), Some(40.0)]);
    assert_eq!(priced(Some(Shard { index: 0, count: 2 })), [None, None]);
}

#[test]
fn a_run_without_a_price_or_readings_has_no_costs() {
    assert!(one_user().findings(&[engine("a")]).costs().levels.is_empty());
}
