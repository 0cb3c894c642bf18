//! `abreast watch`: polls the metrics of running engines. It sends no load.

pub mod dashboard;
mod histogram;
mod history;
mod status;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use history::{MetricsHistory, Snapshot};
use status::{Availability, EngineStatus, PollState};

use crate::engines::{self, Deployment, Http, Identity, Lineup, LineupEntry};
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::machine::{Gpus, ProcessTree};
use crate::model::REPLICA_CHECK_READINGS;
use crate::replay::sampler::{self, NoReading};
use crate::time::{Nanos, monotonic};

/// How often a wait checks for replies and for Ctrl-C.
const WAIT_STEP: Duration = Duration::from_millis(10);

/// A poll waits at least this long for a slow engine, even if the interval is shorter.
const MIN_POLL_TIMEOUT: Nanos = Nanos::secs(1);

/// An engine that has not answered for this long is shown as silent.
const SILENT_AFTER: Nanos = Nanos::secs(3);

/// No further reading of the check for replicas is begun after this long.
const REPLICA_CHECK_TIME: Nanos = Nanos::millis(300);

pub struct Watch {
    interrupt: Interrupt,
    engines: Vec<WatchedEngine>,
}

struct WatchedEngine {
    poller: Poller,
    /// The poll in progress, with its start time.
    pending: Option<(Nanos, JoinHandle<PollResult>)>,
    identity: Option<Identity>,
    /// Why the last poll failed, if it did.
    error: Option<Error>,
    /// The HTTP status of its metrics page, if that was an error.
    metrics_status: Option<u16>,
    history: MetricsHistory,
}

#[derive(Clone)]
struct Poller {
    entry: LineupEntry,
    http: Http,
    /// This machine's GPUs, if the engine runs here.
    gpus: Option<Arc<Gpus>>,
}

type PollResult = Result<(Identity, Vec<Snapshot>, Snapshot, Option<u16>)>;

impl Watch {
    /// Polls every engine once. Fails only if all are down.
    pub fn begin(lineup: &Lineup, interrupt: Interrupt) -> Result<Watch> {
        let gpus = Gpus::open().map(Arc::new);
        let mut engines = Vec::new();
        for entry in &lineup.entries {
            let Deployment::Attached(address) = &entry.deployment else { continue };
            let http = Http::new(address.clone(), entry.key.as_deref())?;
            let poller = Poller { entry: entry.clone(), http, gpus: gpus.clone().filter(|_| address.is_loopback()) };
            engines.push(WatchedEngine {
                poller,
                pending: None,
                identity: None,
                error: None,
                metrics_status: None,
                history: MetricsHistory::default(),
            });
        }
        let mut watch = Watch { engines, interrupt };
        watch.read(monotonic() + SILENT_AFTER)?;
        while watch.engines.iter().all(|engine| engine.identity.is_none()) {
            if watch.engines.iter().all(|engine| engine.error.is_some()) {
                return watch.engines.swap_remove(0).error.map_or(Ok(watch), Err);
            }
            watch.read(monotonic() + SILENT_AFTER)?;
        }
        Ok(watch)
    }

    /// Polls and calls `show` at each interval, `count` times or until `show` returns false.
    pub fn follow(
        &mut self,
        interval: Nanos,
        count: Option<u64>,
        show: impl Fn(&[EngineStatus]) -> bool,
    ) -> Result<()> {
        let mut next = monotonic();
        let mut shown = 1;
        while show(&self.statuses()) && count != Some(shown) {
            next = (next + interval).max(monotonic());
            shown += 1;
            wait(self.interrupt, next, || true)?;
            self.read(next + interval.max(MIN_POLL_TIMEOUT))?;
        }
        Ok(())
    }

    /// Polls every engine on its own thread, and waits until all have replied or until `deadline`.
    fn read(&mut self, deadline: Nanos) -> Result<()> {
        self.engines.iter_mut().for_each(WatchedEngine::start_poll);
        let is_pending =
            |engine: &WatchedEngine| engine.pending.as_ref().is_some_and(|(_, thread)| !thread.is_finished());
        wait(self.interrupt, deadline, || self.engines.iter().any(is_pending))?;
        self.engines.iter_mut().for_each(WatchedEngine::finish_poll);
        Ok(())
    }

    pub fn statuses(&self) -> Vec<EngineStatus> {
        let mut statuses: Vec<EngineStatus> = Vec::new();
        for engine in &self.engines {
            let Poller { entry, http, .. } = &engine.poller;
            let is_taken = |name: &str| {
                statuses.iter().any(|status| status.name == name)
                    || self.engines.iter().any(|other| other.poller.entry.name.as_deref() == Some(name))
            };
            let by_kind = engine.identity.as_ref().map(|identity| engines::unused_name(&identity.kind.name, is_taken));
            let name = entry.name.clone().or(by_kind).unwrap_or_else(|| http.address.authority().to_owned());
            statuses.push(EngineStatus::new(engine.poll_state(name)));
        }
        statuses
    }
}

/// Waits until `deadline`, or until `keep_waiting` returns false.
fn wait(interrupt: Interrupt, deadline: Nanos, keep_waiting: impl Fn() -> bool) -> Result<()> {
    while monotonic() < deadline && keep_waiting() && !interrupt.is_requested() {
        std::thread::sleep(WAIT_STEP);
    }
    interrupt.check()
}

impl WatchedEngine {
    fn start_poll(&mut self) {
        self.finish_poll();
        // After a failure or a restart the engine is identified again, since its model or limits may have changed.
        let known = self.identity.clone().filter(|_| self.error.is_none() && !self.history.has_just_restarted());
        let (poller, is_first) = (self.poller.clone(), self.identity.is_none());
        self.pending.get_or_insert_with(|| (monotonic(), std::thread::spawn(move || poller.poll(known, is_first))));
    }

    fn finish_poll(&mut self) {
        let Some((_, thread)) = self.pending.take_if(|(_, thread)| thread.is_finished()) else { return };
        match thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Ok((identity, earlier, snapshot, metrics_status)) => {
                earlier.iter().for_each(|snapshot| self.history.check_for_replicas(snapshot));
                self.identity = Some(identity);
                self.error = None;
                self.metrics_status = metrics_status;
                self.history.add(snapshot);
            }
            Err(error) => {
                self.error = Some(error);
                self.history.clear();
            }
        }
    }

    fn poll_state(&self, name: String) -> PollState<'_> {
        let silence = self.pending.as_ref().map(|(asked, _)| monotonic() - *asked);
        let silence = silence.filter(|silence| *silence >= SILENT_AFTER || self.identity.is_none());
        let (state, error) = match (&self.error, silence) {
            (Some(error), _) => (Availability::Down, Some(error.to_string())),
            (None, Some(silence)) => {
                let seconds = silence.as_secs() as i64;
                (
                    Availability::Silent,
                    Some(format!("no answer for {seconds} s; some engines give none during a long prefill")),
                )
            }
            (None, None) => (Availability::Up, None),
        };
        let url = self.poller.http.address.to_string();
        let identity = self.identity.as_ref();
        PollState { name, url, state, error, identity, metrics_status: self.metrics_status, history: &self.history }
    }
}

impl Poller {
    fn poll(&self, known: Option<Identity>, is_first: bool) -> PollResult {
        // An engine without a metrics page is identified at each poll, to check that it is still up.
        let known = known.filter(|identity| identity.kind.metrics.path.is_some());
        let identity = match known {
            Some(identity) => identity,
            None => Identity::find(&self.entry, self.http.clone(), None)?,
        };
        let earlier = if is_first { self.replica_check(&identity) } else { Vec::new() };
        let (mut series, metrics_status) = match sampler::scrape(&self.http, &identity.kind.metrics, &identity.model) {
            Ok(series) => (series, None),
            Err(NoReading::Absent(status)) => (Vec::new(), Some(status)),
            Err(NoReading::Failed(cause)) => return Err(Error::engine(format!("cannot read its metrics: {cause}"))),
        };
        if let Some(gpus) = &self.gpus {
            let address = &self.http.address;
            series.extend(sampler::of_gpus(gpus, &ProcessTree::listening_at(address.host(), address.port()).pids()));
        }
        Ok((identity, earlier, Snapshot::new(monotonic(), series), metrics_status))
    }

    /// Readings one after the other, which a balancer spreads over its replicas. A slow page gives fewer.
    fn replica_check(&self, identity: &Identity) -> Vec<Snapshot> {
        let deadline = monotonic() + REPLICA_CHECK_TIME;
        let read = |_| {
            let has_time = monotonic() < deadline;
            let series = has_time.then(|| sampler::scrape(&self.http, &identity.kind.metrics, &identity.model))?;
            Some(Snapshot::new(monotonic(), series.ok()?))
        };
        (0..REPLICA_CHECK_READINGS).map_while(read).collect()
    }
}
