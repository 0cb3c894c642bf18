//! A first-come, first-served engine with a fixed number of slots, on a virtual clock. All times are in seconds.

use std::collections::HashMap;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Exp1, StandardNormal};

use crate::findings::Findings;
use crate::model::{
    About, CountSource, EngineRecord, FORMAT, LevelRecord, Manifest, MetricStore, Outcome, PassRow, Phase, RequestId,
    RequestRow, Run, Slo, Status, TokenEvent, mix,
};
use crate::time::{Epoch, Nanos, Period};

#[derive(Clone)]
pub struct Engine {
    pub name: &'static str,
    pub slots: usize,
    pub prefill: f64,
    pub tpot: f64,
    /// Added to the TPOT for each other slot that is busy when a request begins.
    pub batch_cost: f64,
    /// The standard deviation of the logarithm of a request's times.
    pub noise: f64,
    /// It does nothing from the first time into a pass until the second.
    pub freeze: Option<(f64, f64)>,
    /// What its times are multiplied by in each repeat.
    pub slowdown: fn(u32) -> f64,
    pub send_lag: f64,
}

#[derive(Clone, Copy)]
pub enum Load {
    Users(u32),
    Rate(f64),
}

#[derive(Clone)]
pub struct Plan {
    pub name: &'static str,
    pub loads: Vec<Load>,
    pub output_tokens: u32,
    pub warmup: f64,
    pub window: f64,
    pub drain: f64,
    pub repeats: u32,
    pub slo: Option<Slo>,
    pub seed: u64,
}

/// The tables of a run, which a test may change before it builds the run.
pub struct Tables {
    pub manifest: Manifest,
    pub passes: Vec<PassRow>,
    pub requests: Vec<RequestRow>,
    pub tokens: HashMap<RequestId, Vec<TokenEvent>>,
}

/// A request of the default plan takes 0.1 s on it.
pub fn engine(name: &'static str) -> Engine {
    Engine {
        name,
        slots: 1,
        prefill: 0.02,
        tpot: 0.02,
        batch_cost: 0.0,
        noise: 0.01,
        freeze: None,
        slowdown: |_| 1.0,
        send_lag: 0.0,
    }
}

pub fn plan(loads: &[Load]) -> Plan {
    Plan {
        name: "test",
        loads: loads.to_vec(),
        output_tokens: 5,
        warmup: 0.0,
        window: 10.0,
        drain: 1e6,
        repeats: 1,
        slo: None,
        seed: 1,
    }
}

pub fn slo(ttft: Option<f64>, tpot: Option<f64>) -> Option<Slo> {
    let period = |seconds: f64| Period(Nanos::from_secs(seconds));
    Some(Slo { ttft: ttft.map(period), tpot: tpot.map(period), ..Slo::default() })
}

impl Plan {
    pub fn findings(&self, engines: &[Engine]) -> Findings {
        Findings::of(self.run(engines)).unwrap()
    }

    pub fn run(&self, engines: &[Engine]) -> Run {
        self.tables(engines).into_run()
    }

    pub fn tables(&self, engines: &[Engine]) -> Tables {
        let record = |engine: &Engine| {
            let mut record = EngineRecord { name: engine.name.into(), exact_lengths: true, ..EngineRecord::default() };
            record.simulated = true;
            record
        };
        let about = About {
            title: self.name.into(),
            engines: engines.iter().map(record).collect(),
            levels: self.loads.iter().map(|load| self.level(*load)).collect(),
            ..About::default()
        };
        let manifest = Manifest { format: FORMAT, status: Status::Complete, epoch: Epoch::now(), about };
        let mut tables = Tables { manifest, passes: Vec::new(), requests: Vec::new(), tokens: HashMap::new() };
        for level in 0..self.loads.len() as u32 {
            for repeat in 0..self.repeats {
                let start = tables.passes.iter().map(|pass| pass.end_ns).max().unwrap_or_default() + Nanos::secs(1);
                for engine in engines {
                    let pass = PassRow {
                        engine: engine.name.into(),
                        level,
                        repeat,
                        start_ns: start,
                        window_start_ns: start + Nanos::from_secs(self.warmup),
                        window_end_ns: start + Nanos::from_secs(self.warmup + self.window),
                        complete: true,
                        slots: Some(engine.slots as u32),
                        ..PassRow::default()
                    };
                    self.play(engine, pass, &mut tables);
                }
            }
        }
        tables
    }

    fn level(&self, load: Load) -> LevelRecord {
        let (users, rate, label) = match load {
            Load::Users(users) => (Some(users), None, format!("{users} users")),
            Load::Rate(rate) => (None, Some(rate), format!("{rate} req/s")),
        };
        LevelRecord {
            experiment: self.name.into(),
            label,
            users,
            rate,
            repeats: self.repeats,
            independent_repeats: true,
            slo: self.slo.clone(),
            ..LevelRecord::default()
        }
    }

    /// Every engine gets the same arrivals, and has noise of its own.
    fn play(&self, engine: &Engine, mut pass: PassRow, tables: &mut Tables) {
        let seed = mix(mix(self.seed, pass.level.into()), pass.repeat.into());
        let mut arrivals = ChaCha8Rng::seed_from_u64(seed);
        let mut noise = ChaCha8Rng::seed_from_u64(engine.name.bytes().fold(seed, |seed, byte| mix(seed, byte.into())));
        let load = self.loads[pass.level as usize];
        let mut slots_free_at = vec![0.0; engine.slots];
        let mut users_free_at = vec![0.0; if let Load::Users(users) = load { users as usize } else { 0 }];
        let mut last_arrival = 0.0;
        pass.end_ns = pass.window_end_ns;
        for index in 0.. {
            let user = earliest(&users_free_at);
            if let Load::Rate(rate) = load {
                last_arrival += arrivals.sample::<f64, _>(Exp1) / rate;
            }
            let due = user.map_or(last_arrival, |user| users_free_at[user]);
            if due >= self.warmup + self.window {
                break;
            }
            let slot = earliest(&slots_free_at).unwrap();
            let begin = slots_free_at[slot].max(due + engine.send_lag);
            let busy = slots_free_at.iter().filter(|free_at| **free_at > begin).count() as f64;
            let factor = (engine.slowdown)(pass.repeat) * (engine.noise * noise.sample::<f64, _>(StandardNormal)).exp();
            let mut times = vec![engine.finish(begin, engine.prefill * factor)];
            for token in 1..self.output_tokens as usize {
                times.push(engine.finish(times[token - 1], (engine.tpot + busy * engine.batch_cost) * factor));
            }
            slots_free_at[slot] = times[times.len() - 1];
            if let Some(user) = user {
                users_free_at[user] = slots_free_at[slot];
            }
            let at = |seconds: f64| pass.start_ns + Nanos::from_secs(seconds);
            let request = RequestRow {
                index,
                user: user.map(|user| user as u32),
                due_ns: at(due),
                sent_ns: Some(at(due + engine.send_lag)),
                admitted_ns: Some(at(begin)),
                ..RequestRow::default()
            };
            let end = self.record(&pass, request, times.into_iter().map(at).collect(), tables);
            pass.end_ns = pass.end_ns.max(end);
        }
        tables.passes.push(pass);
    }

    /// Adds a request with the tokens that came before the drain ended. Gives its end.
    fn record(&self, pass: &PassRow, request: RequestRow, mut times: Vec<Nanos>, tables: &mut Tables) -> Nanos {
        let drain_end = pass.window_end_ns + Nanos::from_secs(self.drain);
        let end = times[times.len() - 1].min(drain_end);
        times.retain(|time| *time <= drain_end);
        let level = &tables.manifest.levels[pass.level as usize];
        let request = RequestRow {
            engine: pass.engine.clone(),
            level: pass.level,
            users: level.users,
            rate: level.rate,
            repeat: pass.repeat,
            request_id: format!("{}.l{}.r{}.{}", pass.engine, pass.level, pass.repeat, request.index).into(),
            phase: if request.due_ns < pass.window_start_ns { Phase::Warmup } else { Phase::Measured },
            first_token_ns: times.first().copied(),
            last_token_ns: times.last().copied(),
            end_ns: Some(end),
            planned_input_tokens: Some(100),
            planned_output_tokens: self.output_tokens,
            output_tokens: Some(times.len() as u32),
            output_tokens_source: Some(CountSource::Server),
            outcome: if times.len() == self.output_tokens as usize { Outcome::Ok } else { Outcome::Cancelled },
            ..request
        };
        let events = times.into_iter().map(|time_ns| TokenEvent { time_ns, tokens: 1, ..TokenEvent::default() });
        tables.tokens.insert(request.request_id.clone(), events.collect());
        tables.requests.push(request);
        end
    }
}

impl Engine {
    /// When work that begins at `begin` is done.
    fn finish(&self, begin: f64, work: f64) -> f64 {
        match self.freeze {
            Some((from, until)) if begin < until && begin + work > from => until + work - (from - begin).max(0.0),
            _ => begin + work,
        }
    }
}

fn earliest(times: &[f64]) -> Option<usize> {
    (0..times.len()).min_by(|a, b| times[*a].total_cmp(&times[*b]))
}

impl Tables {
    pub fn into_run(self) -> Run {
        Run::new(
            "memory".into(),
            self.manifest,
            self.passes,
            self.requests,
            MetricStore::default(),
            Box::new(self.tokens),
        )
    }
}
