//! How much slower than its fitted costs an engine is simulated.

/// As logarithms. A negative one is a faster engine.
#[derive(Clone, Copy, Debug)]
pub struct Slowdown {
    pub of_all: f64,
    /// Steps with a prefill are slower by this too.
    pub of_prefills: f64,
}

impl Slowdown {
    pub const NONE: Slowdown = Slowdown { of_all: 0.0, of_prefills: 0.0 };

    pub fn times(self, factor: f64) -> Slowdown {
        Slowdown { of_all: factor * self.of_all, of_prefills: factor * self.of_prefills }
    }
}
