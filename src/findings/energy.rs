//! The power that an engine's device drew during a level, where that can be told from what others drew.

use serde::Serialize;

use super::engine_level::EngineLevel;
use super::gauges::MAX_LAST_READING_DELAY;
use super::stats::Basis;
use crate::model::{EngineRecord, Metric, MetricReading, PassRow, Run};
use crate::time::Nanos;

/// NVML's counter moves in steps of up to 0.1 s.
const MIN_WINDOW: Nanos = Nanos::secs(1);

/// Beyond this multiple of the window, the readings around it hold too much of the warm-up and the drain.
const MAX_SPAN_OF_READINGS: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EnergySource {
    /// The whole of each GPU that the engine computes on, and nothing of its host.
    Gpus,
    /// All CPU packages of the machine, for an engine that uses no GPU.
    CpuPackages,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NoEnergy {
    Simulated,
    Remote,
    /// It was seen on no NVIDIA GPU, and its process does not show that it computes on this machine's CPUs.
    UnknownDevice,
    /// Another engine had load at the same time, on a device that may be the same.
    SharedDevice,
    /// Its device has no counter that can be read, or the readings do not cover a window.
    NoReadings,
    ShortWindow,
}

/// The mean over a level's windows.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Power {
    pub source: EnergySource,
    pub watts: f64,
    pub basis: Basis,
}

/// Whether anything was read that energy could be had from.
pub fn has_readings(run: &Run) -> bool {
    let of_engine = |engine: &EngineRecord| {
        let is_energy = |metric: Metric| match metric {
            Metric::GpuJoules | Metric::GpuWatts => source_of(engine) == Ok(EnergySource::Gpus),
            Metric::CpuJoules => source_of(engine) == Ok(EnergySource::CpuPackages),
            _ => false,
        };
        run.metrics.of_engine(&engine.name).any(is_energy)
    };
    run.manifest.engines.iter().any(of_engine)
}

/// Over the passes that the level's throughput is from.
pub fn power(engine_level: &EngineLevel, engine: &EngineRecord) -> Result<Power, NoEnergy> {
    let run = engine_level.run;
    let source = source_of(engine)?;
    let passes = engine_level.counted_passes();
    if passes.iter().any(|pass| shares_its_device(run, pass, engine, source)) {
        return Err(NoEnergy::SharedDevice);
    }
    let has_counter = run.metrics.of_engine(&engine.name).any(|metric| metric == Metric::GpuJoules);
    let metric = match source {
        EnergySource::CpuPackages => Metric::CpuJoules,
        EnergySource::Gpus if has_counter => Metric::GpuJoules,
        EnergySource::Gpus => Metric::GpuWatts,
    };
    let mut sum = 0.0;
    let mut basis = if metric == Metric::GpuWatts { Basis::Estimated } else { Basis::Measured };
    for pass in &passes {
        let readings = readings_around_window(run, pass, metric).ok_or(NoEnergy::NoReadings)?;
        if pass.window_seconds() < MIN_WINDOW.as_secs() {
            return Err(NoEnergy::ShortWindow);
        }
        sum += joules_in_window(pass, readings, metric).ok_or(NoEnergy::NoReadings)? / pass.window_seconds();
        let span = readings[readings.len() - 1].time - readings[0].time;
        if span.as_secs() > MAX_SPAN_OF_READINGS * pass.window_seconds() {
            basis = Basis::Estimated;
        }
    }
    // A virtual machine may have a counter that never moves.
    let watts = Some(sum / passes.len() as f64).filter(|watts| *watts > 0.0).ok_or(NoEnergy::NoReadings)?;
    Ok(Power { source, watts, basis })
}

fn source_of(engine: &EngineRecord) -> Result<EnergySource, NoEnergy> {
    if engine.simulated {
        Err(NoEnergy::Simulated)
    } else if !engine.is_local {
        Err(NoEnergy::Remote)
    } else if engine.gpus.as_ref().is_some_and(|gpus| !gpus.is_empty()) {
        Ok(EnergySource::Gpus)
    } else if engine.computes_on_cpus_here() {
        Ok(EnergySource::CpuPackages)
    } else {
        Err(NoEnergy::UnknownDevice)
    }
}

fn shares_its_device(run: &Run, pass: &PassRow, engine: &EngineRecord, source: EnergySource) -> bool {
    let overlaps = |other: &&PassRow| {
        other.engine != pass.engine && other.start_ns < pass.window_end_ns && other.end_ns > pass.window_start_ns
    };
    let mut others = run.passes.iter().filter(overlaps).filter_map(|other| run.manifest.engine(&other.engine));
    others.any(|other| match (source, source_of(other)) {
        _ if !other.is_local => false,
        // An engine on a GPU keeps cores busy too.
        (EnergySource::CpuPackages, _) => true,
        (EnergySource::Gpus, Ok(EnergySource::Gpus)) => {
            other.gpus.iter().flatten().any(|gpu| engine.gpus.iter().flatten().any(|own| own == gpu))
        }
        (EnergySource::Gpus, of_other) => of_other == Err(NoEnergy::UnknownDevice),
    })
}

/// From the last reading before the window to the first one after it.
fn readings_around_window<'a>(run: &'a Run, pass: &PassRow, metric: Metric) -> Option<&'a [MetricReading]> {
    // Engines that run together are read once more when the last of them has ended.
    let simultaneous = run.passes.iter().filter(|other| other.start_ns == pass.start_ns);
    let end = simultaneous.map(|other| other.end_ns).fold(pass.end_ns, Nanos::max);
    let readings = run.metrics.series(&pass.engine, metric, Nanos::ZERO..=end + MAX_LAST_READING_DELAY);
    let first = readings.partition_point(|reading| reading.time <= pass.window_start_ns).checked_sub(1)?;
    let last = readings.partition_point(|reading| reading.time < pass.window_end_ns);
    readings.get(first..=last).filter(|readings| readings.len() > 1)
}

/// Between two readings the power is taken as constant. None if a counter began anew among them.
fn joules_in_window(pass: &PassRow, readings: &[MetricReading], metric: Metric) -> Option<f64> {
    let mut joules = 0.0;
    for pair in readings.windows(2) {
        let (earlier, later) = (&pair[0], &pair[1]);
        let watts = match metric {
            Metric::GpuWatts => earlier.value.midpoint(later.value),
            _ => later.rate().filter(|_| later.value >= earlier.value)?,
        };
        joules += watts * (later.time.min(pass.window_end_ns) - earlier.time.max(pass.window_start_ns)).as_secs();
    }
    Some(joules)
}
