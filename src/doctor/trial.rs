//! Real runs against a server inside this process: how true the token times are, and how fast requests go out on time.

use serde::Serialize;

use super::{Check, beat};
use crate::engines::Lineup;
use crate::error::Result;
use crate::findings::stats::Sample;
use crate::findings::{Distribution, Findings};
use crate::model::Run;
use crate::probe::TempProbeFolder;
use crate::runner::{Options, Runner, Step};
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
pub struct Measured {
    /// Each token's recorded time, less the time at which the server wrote it.
    pub token_error_ms: Option<Distribution>,
    pub kernel_stamps: bool,
    /// The highest of the rates tried. The server shares the machine, so the real limit is higher.
    pub highest_rate: Option<u32>,
    pub send_lag_ms: Option<Distribution>,
}

pub fn measure() -> Result<Measured> {
    let lineup = Lineup::attach(&[format!("127.0.0.1:{}", beat::start()?)], None, None)?;
    let scratch = TempProbeFolder::create()?;
    let mut runner = Runner::new(Options::new("doctor", lineup, Folder::create(scratch.path())?));
    runner.say("Measuring abreast itself against a server of its own, for about ten seconds.");
    let mut play = |load: &str| {
        let workload = format!("lengths.input = 32\n{load}");
        let levels = runner.add(Step::all(&Suite::parse(&workload)?)?)?;
        runner.play(levels).and_then(|()| runner.findings_so_far())
    };
    let (run, _) = play(&format!(
        "keep_text = true\nlengths.output = 100\n\
         arrival = {{ users = {STREAMS}, stagger = \"200ms\" }}\nwindow.requests = {STREAMS}"
    ))?;
    let kernel_stamps = run.manifest.clock == "kernel" && run.passes.iter().all(|pass| pass.unstamped_reads == 0);
    let mut measured =
        Measured { token_error_ms: token_error(&run)?, kernel_stamps, highest_rate: None, send_lag_ms: None };
    let mut misses = 0;
    for rate in std::iter::successors(Some(FIRST_RATE), |rate| Some(rate * 2)).take_while(|rate| *rate <= MAX_RATE) {
        let load = format!(
            "lengths.output = 1\narrival = {{ process = \"constant\", rate = {rate} }}\nwindow.duration = \"1s\""
        );
        match lag_if_on_time(play(&load)?.1) {
            Some(lag) => (measured.highest_rate, measured.send_lag_ms, misses) = (Some(rate), Some(lag), 0),
            // One hiccup of the machine is no ceiling.
            None if misses == 0 => misses += 1,
            None => break,
        }
    }
    Ok(measured)
}

fn token_error(run: &Run) -> Result<Option<Distribution>> {
    let mut errors = Sample::default();
    run.each_answer(|_, events| {
        for event in events {
            let written = event.text.as_ref().and_then(|text| text.parse().ok()).map(Nanos);
            let error = written.map(|written| run.manifest.epoch.monotonic_ns + event.time_ns - written);
            error.into_iter().for_each(|error| errors.add(0, error.as_millis().abs()));
        }
    })?;
    Ok(errors.distribution())
}

fn lag_if_on_time(mut findings: Findings) -> Option<Distribution> {
    let result = findings.results.pop().filter(|result| result.requests.completed == result.requests.started)?;
    result.send_lag_ms.filter(|lag| lag.p99.value <= ON_TIME_MS)
}

impl Measured {
    pub fn checks(&self) -> [Check; 3] {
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
            Check::new("Receive times", stamps.into())
                .unless(self.kernel_stamps, "for the truest times, send from Linux outside a sandbox"),
            Check::new(
                "Token time error",
                error.map_or("no token came".into(), |error| format!("{}, over {STREAMS} streams", spread(error))),
            )
            .unless(error.is_some_and(|error| error.p99.value < 1.0), free_core),
            Check::new(
                "Highest rate",
                rate.unwrap_or(format!("not even {FIRST_RATE} requests a second went out within {ON_TIME_MS} ms")),
            )
            .unless(self.highest_rate.is_some(), free_core),
        ]
    }
}
