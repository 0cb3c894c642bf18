//! The sizes in which an experiment can run, as `--set` values for its built-in workload, from the largest down.

use super::experiment::Experiment;
use crate::model::Capacity;
use crate::time::Nanos;

/// The `--set` values that give an experiment one size.
pub type Overrides = Vec<String>;

/// Together they come to less than seven minutes.
pub fn quick_budget(experiment: Experiment) -> Nanos {
    Nanos::secs(match experiment {
        Experiment::Scaling => 125,
        Experiment::Greedy => 30,
        Experiment::Depth => 45,
        Experiment::Reuse => 60,
        Experiment::Exhaustion => 100,
        Experiment::Trace => 10,
        Experiment::Operators => 25,
    })
}

pub fn quick(experiment: Experiment) -> Vec<Overrides> {
    let lengths = |input: u32, output: u32| [format!("lengths.input={input}"), format!("lengths.output={output}")];
    match experiment {
        Experiment::Scaling => {
            let size = |(users, input, output): (&[u32], u32, u32)| {
                let window = ["window.warmup=0s", "window.requests=1", "arrival.stagger=0s"].map(String::from);
                [&window[..], &lengths(input, output), &[format!("arrival.users={users:?}")]].concat()
            };
            let sizes: [(&[u32], u32, u32); 6] = [
                (&[1, 2, 4, 8, 16, 32, 64], 128, 96),
                (&[1, 2, 4, 8, 16, 32], 64, 64),
                (&[1, 2, 4, 8, 16], 48, 48),
                (&[1, 2, 4, 8], 32, 32),
                (&[1, 4, 8], 24, 24),
                (&[1, 4], 16, 16),
            ];
            sizes.map(size).into()
        }
        Experiment::Greedy => [64, 32, 16, 8].map(|output| vec![format!("lengths.output={output}")]).into(),
        Experiment::Reuse => [600, 300, 200, 100].map(|input| vec![format!("lengths.input={input}")]).into(),
        Experiment::Depth => vec![Overrides::new()],
        Experiment::Exhaustion => {
            let size = |(kv_tokens, input, output, users): (u32, u32, u32, &[u32])| {
                let load =
                    [format!("arrival.users={users:?}"), format!("window.requests={}", users[users.len() - 1] + 1)];
                [&load[..], &lengths(input, output), &[format!("cache.kv_tokens={kv_tokens}")]].concat()
            };
            let sizes: [(u32, u32, u32, &[u32]); 4] = [
                (2048, 256, 320, &[2, 4, 8]),
                (1024, 160, 128, &[2, 4, 8]),
                (1024, 160, 128, &[2, 4]),
                (1024, 208, 80, &[2, 4]),
            ];
            sizes.map(size).into()
        }
        Experiment::Trace | Experiment::Operators => vec![Overrides::new()],
    }
}

/// What the quick study divides the depth experiment's lengths by.
pub const DEPTH_DIVISORS: [u32; 3] = [4, 8, 16];

/// A running engine's cache cannot be made small, so the load is made large: a size for each cache that is known.
pub fn to_exhaust(attached: &[Capacity]) -> Vec<Overrides> {
    let cache_tokens = |capacity: &Capacity| {
        capacity
            .kv_tokens
            .or(capacity.context_tokens.zip(capacity.slots).map(|(each, slots)| u64::from(each) * u64::from(slots)))
    };
    let mut caches: Vec<u64> =
        attached.iter().filter_map(cache_tokens).filter(|tokens| (256..1 << 31).contains(tokens)).collect();
    caches.sort_by(|a, b| b.cmp(a));
    let context = |capacity: &Capacity| capacity.context_tokens.map(|tokens| u64::from(tokens.max(16)));
    let shortest_pooled_context =
        attached.iter().filter(|capacity| capacity.kv_tokens.is_some()).filter_map(context).min();
    let shortest_context = attached.iter().filter_map(context).min();
    // A request takes 9/32 of the cache if the context allows, and the higher load needs 9/8 of the cache.
    let size = |cache: u64| {
        let request = (cache * 9 / 32).min(shortest_pooled_context.map_or(u64::MAX, |context| context - 1));
        let input = (request * 3 / 4).min(shortest_context.map_or(u64::MAX, |context| context * 3 / 4));
        let users = (cache * 9 / 8).div_ceil(request);
        vec![
            format!("cache.kv_tokens={cache}"),
            format!("lengths.input={input}"),
            format!("lengths.output={}", request - input),
            format!("arrival.users=[{}, {users}]", users / 2),
            format!("window.requests={}", users + 1),
        ]
    };
    caches.into_iter().map(size).collect()
}
