//! Reads an engine's metrics page and its processes through a run, each on a thread of its own, so that a slow
//! scrape delays nothing else.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::{EventSender, JournalEvent, Scrape, Series};
use crate::engines::kind::Metrics;
use crate::engines::{Http, Identity, path_for};
use crate::machine::{self, Gpus};
use crate::model::{ContentId, Metric};
use crate::time::{Epoch, Nanos};
use crate::wire::prometheus;

/// How long the run waits for a reading at the edge of a level.
const EDGE_PATIENCE: Duration = Duration::from_secs(1);

/// Beyond these, series that have no name of ours are left out.
const MAX_SERIES: usize = 5000;

pub type Reading = Vec<(Series, f64)>;

/// Why a metrics page gave no reading.
#[derive(Clone, Debug, PartialEq)]
pub enum NoReading {
    /// It is not there, or not for us, so asking again is no use.
    Absent(u16),
    Failed(String),
}

/// Stops when it is dropped.
pub struct Sampler {
    pokes: Sender<Sender<()>>,
    is_prompt: bool,
}

impl Sampler {
    pub fn of_metrics(
        engine: u32,
        identity: &Identity,
        interval: Nanos,
        epoch: Epoch,
        event_sender: EventSender,
    ) -> Sampler {
        let Identity { http, kind, model, .. } = identity.clone();
        Sampler::start(engine, interval, epoch, event_sender, move || match scrape(&http, &kind.metrics, &model) {
            Err(NoReading::Absent(_)) => None,
            other => Some(other.unwrap_or_default()),
        })
    }

    /// Of all processes below `supervisor`, and the GPUs that they use. Without one, of every GPU of this machine.
    pub fn of_processes(
        engine: u32,
        supervisor: Option<u32>,
        gpus: Option<Arc<Gpus>>,
        interval: Nanos,
        epoch: Epoch,
        event_sender: EventSender,
    ) -> Sampler {
        Sampler::start(engine, interval, epoch, event_sender, move || {
            let pids = supervisor.map(machine::descendants);
            let mut reading = Reading::new();
            if let Some(usage) = pids.as_deref().and_then(machine::usage) {
                reading.push((sampled(Metric::CpuSeconds, "proc:cpu_seconds", "{}"), usage.cpu_seconds));
                reading.push((sampled(Metric::MemoryBytes, "proc:resident_bytes", "{}"), usage.memory_bytes as f64));
            }
            reading.extend(gpus.iter().flat_map(|gpus| of_gpus(gpus, pids.as_deref())));
            Some(reading)
        })
    }

    /// `read` gives None when there will never be anything to read.
    fn start(
        engine: u32,
        interval: Nanos,
        epoch: Epoch,
        event_sender: EventSender,
        mut read: impl FnMut() -> Option<Reading> + Send + 'static,
    ) -> Sampler {
        let (pokes, poked) = mpsc::channel();
        std::thread::spawn(move || {
            let (mut numbers, mut next) = (HashMap::new(), Instant::now() + interval.to_duration());
            loop {
                let _receipt = match poked.recv_timeout(next.saturating_duration_since(Instant::now())) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    receipt => receipt,
                };
                next = Instant::now() + interval.to_duration();
                let Some(reading) = tracing::info_span!("sample", engine).in_scope(&mut read) else { return };
                let mut scrape = Scrape { engine, time: epoch.elapsed(), ..Scrape::default() };
                for (series, value) in reading {
                    let number = *numbers.entry(series).or_insert_with_key(|series: &Series| {
                        let number = ContentId::of_text(&format!("{}{}", series.source_name, series.labels)).0 >> 24;
                        scrape.new_series.push((
                            number,
                            Series { labels: crate::secrets::redact(&series.labels), ..series.clone() },
                        ));
                        number
                    });
                    scrape.values.push((number, value));
                }
                event_sender.send(vec![JournalEvent::Scrape(Box::new(scrape))]);
            }
        });
        Sampler { pokes, is_prompt: true }
    }

    /// Takes a reading from each now, so that counters have a value at both edges of a level. One that was too
    /// slow for that once is still asked, but no longer waited for.
    pub fn read_now<'a>(samplers: impl IntoIterator<Item = &'a mut Sampler>) {
        let poke = |sampler: &'a mut Sampler| {
            let (receipt, done) = mpsc::channel();
            let _ = sampler.pokes.send(receipt);
            (sampler, done)
        };
        let (poked, deadline) = (samplers.into_iter().map(poke).collect::<Vec<_>>(), Instant::now() + EDGE_PATIENCE);
        for (sampler, done) in poked.into_iter().filter(|(sampler, _)| sampler.is_prompt) {
            sampler.is_prompt =
                done.recv_timeout(deadline.saturating_duration_since(Instant::now())) != Err(RecvTimeoutError::Timeout);
        }
    }
}

fn sampled(name: Metric, source: &str, labels: &str) -> Series {
    Series {
        name: Some(name),
        source_name: source.into(),
        labels: labels.into(),
        is_counter: name == Metric::CpuSeconds,
    }
}

/// Of the GPUs on which any of `pids` computes, or of all.
pub fn of_gpus(gpus: &Gpus, pids: Option<&[u32]>) -> Reading {
    let mut reading = Reading::new();
    for gpu in gpus.sample(pids) {
        let values = [
            (Metric::GpuUsage, "nvml:utilization", gpu.usage),
            (Metric::GpuMemoryBytes, "nvml:memory_used", gpu.memory_bytes),
            (Metric::GpuWatts, "nvml:power", gpu.watts),
            (Metric::GpuCelsius, "nvml:temperature", gpu.celsius),
            (Metric::GpuThrottled, "nvml:throttled", gpu.throttled.map(|throttled| u8::from(throttled).into())),
        ];
        let labels = format!("{{\"gpu\":\"{}\"}}", gpu.index);
        reading.extend(
            values.into_iter().filter_map(|(name, source, value)| Some((sampled(name, source, &labels), value?))),
        );
    }
    reading
}

pub fn scrape(http: &Http, metrics: &Metrics, model: &str) -> Result<Reading, NoReading> {
    let path = metrics.path.as_ref().ok_or(NoReading::Absent(404))?;
    let reply = http.get(&path_for(path, model)).map_err(NoReading::Failed)?;
    match reply.status {
        200 => {}
        status @ (401 | 403 | 404 | 405 | 501) => return Err(NoReading::Absent(status)),
        status => return Err(NoReading::Failed(format!("HTTP {status}"))),
    }
    let mut samples = prometheus::parse(&reply.body);
    samples.retain(|sample| sample.value.is_finite() && !sample.name.ends_with("_created"));
    let is_present = |name: &&String| samples.iter().any(|sample| sample.name == **name);
    let ours: HashMap<String, Metric> = metrics
        .names
        .iter()
        .filter_map(|(ours, theirs)| Some((theirs.iter().find(is_present)?.clone(), *ours)))
        .collect();
    let series = samples.into_iter().map(|sample| {
        let labels = serde_json::to_string(&sample.labels).unwrap_or_default();
        (
            Series {
                name: ours.get(&sample.name).copied(),
                source_name: sample.name,
                labels,
                is_counter: sample.is_counter,
            },
            sample.value,
        )
    });
    Ok(series
        .enumerate()
        .filter(|(position, (series, _))| *position < MAX_SERIES || series.name.is_some())
        .map(|(_, value)| value)
        .collect())
}
