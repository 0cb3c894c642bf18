//! How much slower than its fitted costs an engine is simulated.

/// As logarithms. A negative one is a faster engine.
#[derive(Clone, Copy, Debug)]
pub struct Slowdown {
    pub of_all: f64,
    /// Steps with a prefill are slower by this too.
    pub of_prefills: f64,
    /// The same, but a margin has it at one end only: the slow one if it is positive, and else the fast one.
    pub one_sided: f64,
}

impl Slowdown {
    pub const NONE: Slowdown = Slowdown { of_all: 0.0, of_prefills: 0.0, one_sided: 0.0 };

    pub fn times(self, factor: f64) -> Slowdown {
        let one_sided = if factor * self.one_sided > 0.0 { factor.abs() * self.one_sided } else { 0.0 };
        Slowdown { of_all: factor * self.of_all, of_prefills: factor * self.of_prefills, one_sided }
    }
}
