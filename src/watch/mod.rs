//! `abreast watch`: what running engines say of themselves, read at an interval. It sends no load.

pub mod card;
mod histogram;
mod history;
mod view;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use history::{History, Reading};
use view::{State, Subject, View};

use crate::engines::{self, Entry, Http, Identity, Lineup, Place};
use crate::error::{Error, Result};
use crate::interrupt;
use crate::machine::Gpus;
use crate::replay::sampler::{self, NoReading};
use crate::time::{Nanos, monotonic};

/// How often a wait looks for answers and for Ctrl-C.
const GLANCE: Duration = Duration::from_millis(10);

/// However short the interval, a reading waits this long for a slow engine.
const PATIENCE: Nanos = Nanos::secs(1);

/// An engine that has not answered for this long is shown as silent.
const SILENCE: Nanos = Nanos::secs(3);

pub struct Watch {
    engines: Vec<Watched>,
}

struct Watched {
    poller: Poller,
    /// The question that is out, and when it was asked.
    pending: Option<(Nanos, JoinHandle<Answer>)>,
    identity: Option<Identity>,
    /// Why its last answer was none.
    trouble: Option<Error>,
    /// The status with which its metrics page was refused.
    refusal: Option<u16>,
    history: History,
}

#[derive(Clone)]
struct Poller {
    entry: Entry,
    http: Http,
    /// This machine's, if the engine is on it.
    gpus: Option<Arc<Gpus>>,
}

type Answer = Result<(Identity, Reading, Option<u16>)>;

impl Watch {
    /// Takes the first reading. An engine that is down is waited for, unless all are.
    pub fn begin(lineup: &Lineup) -> Result<Watch> {
        let (gpus, mut engines) = (Gpus::open().map(Arc::new), Vec::new());
        for entry in &lineup.entries {
            let Place::Attached(address) = &entry.place else { continue };
            let http = Http::new(address.clone(), entry.key.as_deref())?;
            let poller = Poller { entry: entry.clone(), http, gpus: gpus.clone().filter(|_| address.is_loopback()) };
            let (pending, identity, trouble, refusal, history) = Default::default();
            engines.push(Watched { poller, pending, identity, trouble, refusal, history });
        }
        let mut watch = Watch { engines };
        watch.read(monotonic() + SILENCE)?;
        while watch.engines.iter().all(|engine| engine.identity.is_none()) {
            if watch.engines.iter().all(|engine| engine.trouble.is_some()) {
                return watch.engines.swap_remove(0).trouble.map_or(Ok(watch), Err);
            }
            watch.read(monotonic() + SILENCE)?;
        }
        Ok(watch)
    }

    /// Shows a reading at each interval, `count` times or until `show` gives false.
    pub fn follow(&mut self, interval: Nanos, count: Option<u64>, show: impl Fn(&[View]) -> bool) -> Result<()> {
        let (mut next, mut shown) = (monotonic(), 1);
        while show(&self.views()) && count != Some(shown) {
            (next, shown) = ((next + interval).max(monotonic()), shown + 1);
            wait(next, || true)?;
            self.read(next + interval.max(PATIENCE))?;
        }
        Ok(())
    }

    /// Asks every engine, each on a thread of its own, and waits until all have answered or until `deadline`.
    fn read(&mut self, deadline: Nanos) -> Result<()> {
        self.engines.iter_mut().for_each(Watched::ask);
        let is_out = |engine: &Watched| engine.pending.as_ref().is_some_and(|(_, thread)| !thread.is_finished());
        wait(deadline, || self.engines.iter().any(is_out))?;
        self.engines.iter_mut().for_each(Watched::take_answer);
        Ok(())
    }

    pub fn views(&self) -> Vec<View> {
        let mut views: Vec<View> = Vec::new();
        for engine in &self.engines {
            let Poller { entry, http, .. } = &engine.poller;
            let is_taken = |name: &str| {
                views.iter().any(|view| view.name == name)
                    || self.engines.iter().any(|other| other.poller.entry.name.as_deref() == Some(name))
            };
            let by_kind = engine.identity.as_ref().map(|identity| engines::free_name(&identity.kind.name, is_taken));
            let name = entry.name.clone().or(by_kind).unwrap_or_else(|| http.address.authority().to_owned());
            views.push(View::new(engine.subject(name)));
        }
        views
    }
}

/// Waits until `deadline`, for as long as `goes_on`.
fn wait(deadline: Nanos, goes_on: impl Fn() -> bool) -> Result<()> {
    while monotonic() < deadline && goes_on() && !interrupt::requested() {
        std::thread::sleep(GLANCE);
    }
    interrupt::check()
}

impl Watched {
    fn ask(&mut self) {
        self.take_answer();
        // It may come back with another model or other limits.
        let known = self.identity.clone().filter(|_| self.trouble.is_none() && !self.history.has_just_restarted());
        let poller = self.poller.clone();
        self.pending.get_or_insert_with(|| (monotonic(), std::thread::spawn(move || poller.poll(known))));
    }

    fn take_answer(&mut self) {
        let Some((_, thread)) = self.pending.take_if(|(_, thread)| thread.is_finished()) else { return };
        match thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Ok((identity, reading, refusal)) => {
                (self.identity, self.trouble, self.refusal) = (Some(identity), None, refusal);
                self.history.add(reading);
            }
            Err(trouble) => {
                self.trouble = Some(trouble);
                self.history.break_off();
            }
        }
    }

    fn subject(&self, name: String) -> Subject<'_> {
        let silence = self.pending.as_ref().map(|(asked, _)| monotonic() - *asked);
        let silence = silence.filter(|silence| *silence >= SILENCE || self.identity.is_none());
        let (state, trouble) = match (&self.trouble, silence) {
            (Some(trouble), _) => (State::Down, Some(trouble.to_string())),
            (None, Some(silence)) => {
                let seconds = silence.as_secs() as i64;
                (
                    State::Silent,
                    Some(format!("no answer for {seconds} s; some engines give none during a long prefill")),
                )
            }
            (None, None) => (State::Up, None),
        };
        let (url, identity) = (self.poller.http.address.to_string(), self.identity.as_ref());
        Subject { name, url, state, trouble, identity, refusal: self.refusal, history: &self.history }
    }
}

impl Poller {
    fn poll(&self, known: Option<Identity>) -> Answer {
        // Without a metrics page, only asking who it is shows that it is still there.
        let known = known.filter(|identity| identity.kind.metrics.path.is_some());
        let identity = known.map_or_else(|| Identity::find(&self.entry, self.http.clone(), None), Ok)?;
        let (mut series, refusal) = match sampler::scrape(&self.http, &identity.kind.metrics, &identity.model) {
            Ok(series) => (series, None),
            Err(NoReading::Absent(status)) => (Vec::new(), Some(status)),
            Err(NoReading::Failed(cause)) => return Err(Error::engine(format!("cannot read its metrics: {cause}"))),
        };
        series.extend(self.gpus.iter().flat_map(|gpus| sampler::of_gpus(gpus, None)));
        Ok((identity, Reading::new(monotonic(), series), refusal))
    }
}
