pub mod engines;
pub mod error;
pub mod input;
pub mod interrupt;
pub mod machine;
pub mod plan;
pub mod secrets;
pub mod text;
pub mod time;
pub mod wire;
pub mod workload;
pub fn main() -> std::process::ExitCode {
    0.into()
}
/// Property tests draw the same cases every time. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer search.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let usual = Config::default();
    let rng_seed = if usual.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { usual.rng_seed };
    Config { rng_seed, failure_persistence: None, ..usual }
}
