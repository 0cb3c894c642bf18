//! Replays one workload on several LLM engines at once. The interface is the command line and the files.
//!
//! Data moves one way, and a stage imports only from those before it:
//!
//! ```text
//! workload ─► plan ─► replay ─► journal ─► tables ─► findings ─► report
//!                       ▲                               └─► timeline
//! wire ─► protocol ─► engines ◄─ probe
//! ```
//!
//! `model` holds the types of a run, which all of them share.
//! `runner` drives the stages through a run, and `cli` calls it.

mod cli;
mod doctor;
mod engines;
mod error;
mod findings;
mod input;
mod interrupt;
mod journal;
mod listen;
mod machine;
mod mock;
mod model;
mod plan;
mod predict;
mod probe;
mod protocol;
mod record;
mod replay;
mod report;
mod runner;
mod secrets;
mod simulator;
mod study;
mod tables;
mod text;
mod time;
mod timeline;
mod tune;
mod watch;
mod wire;
mod workload;

fn main() -> std::process::ExitCode {
    probe::answer_preloaded_library().unwrap_or_else(|| cli::main().into())
}

/// Property tests draw the same cases every time. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer search.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let usual = Config::default();
    let rng_seed = if usual.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { usual.rng_seed };
    Config { rng_seed, failure_persistence: None, ..usual }
}
