//! Reads an engine's metrics page and its processes through a run, each on a thread of its own, so that a slow
//! scrape delays nothing else.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::duplicate_series;
use super::event_queue::EventSender;
use super::events::{JournalEvent, MetricSeries, Scrape};
use crate::engines::kind::Metrics;
use crate::engines::{Http, Identity, path_for};
use crate::machine::{self, CpuPackages, Gpus, ProcessTree};
use crate::model::{ContentId, Metric};
use crate::time::{Epoch, Nanos};
use crate::wire::prometheus;

/// How long the run waits for a reading at the start or end of a pass.
const EDGE_TIMEOUT: Duration = Duration::from_secs(1);

/// Beyond these, series that map to no `Metric` are left out.
const MAX_SERIES: usize = 5000;

pub type SeriesValues = Vec<(MetricSeries, f64)>;

/// Why a metrics page gave no reading.
#[derive(Clone, Debug, PartialEq)]
pub enum NoReading {
    /// The page does not exist or access is denied, with the HTTP status. Asking again is of no use.
    Absent(u16),
    Failed(String),
}

/// Stops when it is dropped.
pub struct Sampler {
    /// Asks for a reading now. The sender that is passed is dropped when the reading has been taken.
    triggers: Sender<Sender<()>>,
    /// It once missed `EDGE_TIMEOUT`, so it is no longer waited for.
    is_slow: bool,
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

    /// Of an engine's processes, and the GPUs that they use.
    pub fn of_processes(
        engine: u32,
        mut processes: ProcessTree,
        gpus: Option<Arc<Gpus>>,
        interval: Nanos,
        epoch: Epoch,
        event_sender: EventSender,
    ) -> Sampler {
        Sampler::start(engine, interval, epoch, event_sender, move || {
            let pids = processes.pids();
            let mut reading = SeriesValues::new();
            // What listens on an attached engine's port may be a proxy, whose CPU time and memory would mislead.
            let is_launched = !matches!(processes, ProcessTree::Listening { .. });
            if is_launched && let Some(usage) = machine::usage(&pids) {
                reading.push((sampled(Metric::CpuSeconds, "proc:cpu_seconds", "{}"), usage.cpu_seconds));
                reading.push((sampled(Metric::MemoryBytes, "proc:resident_bytes", "{}"), usage.memory_bytes as f64));
            }
            reading.extend(gpus.iter().flat_map(|gpus| of_gpus(gpus, &pids)));
            Some(reading)
        })
    }

    /// Of the energy that this machine's CPUs use. None where that cannot be read.
    pub fn of_cpu_energy(engine: u32, interval: Nanos, epoch: Epoch, event_sender: EventSender) -> Option<Sampler> {
        let mut packages = CpuPackages::open()?;
        Some(Sampler::start(engine, interval.min(CpuPackages::MAX_INTERVAL), epoch, event_sender, move || {
            Some(vec![(sampled(Metric::CpuJoules, "rapl:package_energy", "{}"), packages.joules()?)])
        }))
    }

    /// `read` gives None when there will never be anything to read.
    fn start(
        engine: u32,
        interval: Nanos,
        epoch: Epoch,
        event_sender: EventSender,
        mut read: impl FnMut() -> Option<SeriesValues> + Send + 'static,
    ) -> Sampler {
        let (triggers, triggered) = mpsc::channel();
        std::thread::spawn(move || {
            let mut numbers = HashMap::new();
            let mut next = Instant::now() + interval.to_duration();
            loop {
                let _done = match triggered.recv_timeout(next.saturating_duration_since(Instant::now())) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    done => done,
                };
                next = Instant::now() + interval.to_duration();
                let Some(reading) = tracing::info_span!("sample", engine).in_scope(&mut read) else { return };
                let mut scrape = Scrape { engine, time: epoch.elapsed(), ..Scrape::default() };
                for (series, value) in reading {
                    let number = *numbers.entry(series).or_insert_with_key(|series: &MetricSeries| {
                        let number = ContentId::of_text(&format!("{}{}", series.source_name, series.labels)).0 >> 24;
                        scrape.new_series.push((
                            number,
                            MetricSeries { labels: crate::secrets::redact(&series.labels), ..series.clone() },
                        ));
                        number
                    });
                    scrape.values.push((number, value));
                }
                event_sender.send(vec![JournalEvent::Scrape(Box::new(scrape))]);
            }
        });
        Sampler { triggers, is_slow: false }
    }

    /// Takes a reading from each sampler now, so that counters have a value at the start and the end of a pass.
    pub fn read_now<'a>(samplers: impl IntoIterator<Item = &'a mut Sampler>) {
        let mut awaited = Vec::new();
        for sampler in samplers {
            let (done_sender, done) = mpsc::channel();
            let _ = sampler.triggers.send(done_sender);
            if !sampler.is_slow {
                awaited.push((sampler, done));
            }
        }
        let deadline = Instant::now() + EDGE_TIMEOUT;
        for (sampler, done) in awaited {
            let time_left = deadline.saturating_duration_since(Instant::now());
            sampler.is_slow = done.recv_timeout(time_left) == Err(RecvTimeoutError::Timeout);
        }
    }
}

fn sampled(name: Metric, source: &str, labels: &str) -> MetricSeries {
    MetricSeries {
        name: Some(name),
        source_name: source.into(),
        labels: labels.into(),
        is_counter: matches!(name, Metric::CpuSeconds | Metric::GpuJoules | Metric::CpuJoules),
    }
}

/// Of the GPUs on which any of `pids` computes.
pub fn of_gpus(gpus: &Gpus, pids: &[u32]) -> SeriesValues {
    let mut reading = SeriesValues::new();
    for gpu in gpus.sample(pids) {
        let values = [
            (Metric::GpuUsage, "nvml:utilization", gpu.usage),
            (Metric::GpuMemoryBytes, "nvml:memory_used", gpu.memory_bytes),
            (Metric::GpuWatts, "nvml:power", gpu.watts),
            (Metric::GpuJoules, "nvml:energy", gpu.joules),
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

pub fn scrape(http: &Http, metrics: &Metrics, model: &str) -> Result<SeriesValues, NoReading> {
    let path = metrics.path.as_ref().ok_or(NoReading::Absent(404))?;
    let reply = http.get(&path_for(path, model)).map_err(NoReading::Failed)?;
    match reply.status {
        200 => {}
        status @ (401 | 403 | 404 | 405 | 501) => return Err(NoReading::Absent(status)),
        status => return Err(NoReading::Failed(format!("HTTP {status}"))),
    }
    let mut samples = prometheus::parse(&reply.body);
    samples.retain(|sample| sample.value.is_finite() && !sample.name.ends_with("_created"));
    // Each metric is read from the first of its source names that the page has.
    let is_present = |name: &&String| samples.iter().any(|sample| sample.name == **name);
    let mut metric_by_source: HashMap<String, Metric> = HashMap::new();
    for (metric, source_names) in &metrics.names {
        if let Some(source_name) = source_names.iter().find(is_present) {
            metric_by_source.insert(source_name.clone(), *metric);
        }
    }
    let duplicates = duplicate_series::find(&samples, metrics);
    let mut reading = SeriesValues::new();
    for (position, sample) in samples.into_iter().enumerate() {
        let name = metric_by_source.get(&sample.name).copied().filter(|_| !duplicates.contains(&position));
        if position < MAX_SERIES || name.is_some() {
            let labels = serde_json::to_string(&sample.labels).unwrap_or_default();
            let series = MetricSeries { name, source_name: sample.name, labels, is_counter: sample.is_counter };
            reading.push((series, sample.value));
        }
    }
    Ok(reading)
}
