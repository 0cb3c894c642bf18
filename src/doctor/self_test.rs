//! Real runs against a server inside this process: the error of token times, and the highest rate sent on time.

use serde::Serialize;

use super::check::DoctorCheck;
use super::clock_server;
use crate::engines::Lineup;
use crate::error::Result;
use crate::findings::stats::Sample;
use crate::findings::{self, Distribution};
use crate::interrupt::Interrupt;
use crate::model::Run;
use crate::probe::TempProbeFolder;
use crate::runner::{LevelPlan, RunOptions, Runner};
use crate::tables::Folder;
use crate::text::{count, figure};
use crate::time::Nanos;
use crate::workload::Suite;

const STREAMS: u32 = 100;
const FIRST_RATE: u32 = 250;
const MAX_RATE: u32 = 16_000;

/// A rate holds while 99% of its requests go out within this.
const ON_TIME_MS: f64 = 5.0;

#[derive(Serialize)]
pub struct SelfTest {
    /// Each token's recorded time, less the time at which the server wrote it.
    pub token_error_ms: Option<Distribution>,
    pub kernel_stamps: bool,
    /// The highest of the rates tried. The server shares the machine, so the real limit is higher.
    pub highest_rate: Option<u32>,
    pub send_lag_ms: Option<Distribution>,
}

pub fn measure(interrupt: Interrupt) -> Result<SelfTest> {
    let port = clock_server::start(interrupt)?;
    let lineup = Lineup::attach(&[format!("127.0.0.1:{port}")], None, None)?;
    let scratch = TempProbeFolder::create()?;
    let mut runner = Runner::new(RunOptions::new("doctor", lineup, Folder::create(scratch.path())?), interrupt);
    runner.say("Measuring abreast itself against a server of its own, for about ten seconds.");
    let streams = format!(
        "keep_text = true\nlengths.output = 100\n\
         arrival = {{ users = {STREAMS}, stagger = \"200ms\" }}\nwindow.requests = {STREAMS}"
    );
    let run = measure_load(&mut runner, &streams)?;
    let kernel_stamps = run.manifest.clock == "kernel" && run.passes.iter().all(|pass| pass.unstamped_reads == 0);
    let token_error_ms = token_error(&run)?;
    let (highest_rate, send_lag_ms) = highest_rate(&mut runner)?.unzip();
    Ok(SelfTest { token_error_ms, kernel_stamps, highest_rate, send_lag_ms })
}

fn measure_load(runner: &mut Runner, workload_keys: &str) -> Result<Run> {
    let suite = Suite::parse(&format!("lengths.input = 32\n{workload_keys}"))?;
    runner.measure(LevelPlan::all(&suite)?)
}

/// Doubles the rate until two rates in a row are sent late, since one may be a passing disturbance of the machine.
/// Returns the highest rate that was on time, with its send lag.
fn highest_rate(runner: &mut Runner) -> Result<Option<(u32, Distribution)>> {
    let mut highest = None;
    let mut misses = 0;
    let mut rate = FIRST_RATE;
    while rate <= MAX_RATE && misses < 2 {
        // The server shares this process's file descriptors. Once the client has taken them all, the server can accept
        // nothing, and only the timeout ends the trial.
        let load = format!(
            "stall_timeout = \"2s\"\nlengths.output = 1\n\
             arrival = {{ process = \"constant\", rate = {rate} }}\nwindow.duration = \"1s\""
        );
        let result = findings::results::measure(&measure_load(runner, &load)?)?.results.pop();
        let lag = result
            .filter(|result| result.requests.completed == result.requests.started)
            .and_then(|result| result.send_lag_ms);
        match lag.filter(|lag| lag.p99.value <= ON_TIME_MS) {
            Some(lag) => {
                highest = Some((rate, lag));
                misses = 0;
            }
            None => misses += 1,
        }
        rate *= 2;
    }
    Ok(highest)
}

fn token_error(run: &Run) -> Result<Option<Distribution>> {
    let mut errors = Sample::default();
    run.each_answer(|_, events| {
        for event in events {
            if let Some(written) = event.text.as_ref().and_then(|text| text.parse().ok()).map(Nanos) {
                let error = run.manifest.epoch.monotonic_ns + event.time_ns - written;
                errors.add(0, error.as_millis().abs());
            }
        }
    })?;
    Ok(errors.distribution())
}

impl SelfTest {
    pub fn checks(&self) -> [DoctorCheck; 3] {
        let spread = |all: &Distribution| {
            format!("{} ms at the median, {} ms at p99", figure(all.p50.value), figure(all.p99.value))
        };
        let stamps =
            if self.kernel_stamps { "the kernel stamps each read" } else { "tokens are timed when abreast reads them" };
        let error = self.token_error_ms.as_ref();
        let rate = self
            .highest_rate
            .zip(self.send_lag_ms.as_ref())
            .map(|(rate, lag)| format!("at least {} requests a second, sent late by {}", count(rate), spread(lag)));
        let free_core = "give abreast a core that nothing else uses, as with taskset";
        [
            DoctorCheck::new("Receive times", stamps.into())
                .remedy_unless(self.kernel_stamps, "for the most accurate times, send from Linux outside a sandbox"),
            DoctorCheck::new(
                "Token time error",
                error.map_or("no token came".into(), |error| format!("{}, over {STREAMS} streams", spread(error))),
            )
            .remedy_unless(error.is_some_and(|error| error.p99.value < 1.0), free_core),
            DoctorCheck::new(
                "Highest rate",
                rate.unwrap_or(format!("not even {FIRST_RATE} requests a second went out within {ON_TIME_MS} ms")),
            )
            .remedy_unless(self.highest_rate.is_some(), free_core),
        ]
    }
}
