//! What the trials say of every setting, tried or not: a Gaussian process over the flags.
//!
//! It models the logarithm of a setting's speed less that of its simulation. Each flag adds an effect that is similar
//! for similar values, the flags may interact, and the machine's speed drifts. The size of the effects and of the noise
//! are those that make the trials most likely.

use statrs::function::erf::erfc;

/// Standard deviations: of all settings together, and of all settings of one engine.
const COMMON_SPREAD: f64 = 1.0;
const ENGINE_SPREAD: f64 = 0.5;

/// An interaction is this large beside the root of the flags' summed variances.
const INTERACTION_SHARE: f64 = 0.8;

/// Two numbers that differ by this logarithm, a factor of 4.5, still have effects that are correlated by 0.5.
const SIMILAR_LOG_DISTANCE: f64 = 1.5;

/// The drift of a machine's speed is correlated over this time.
const DRIFT_SECONDS: f64 = 120.0;

/// What is tried for the noise of a trial and for a factor on all effects, each with a prior that is log-normal.
const NOISES: [f64; 6] = [0.005, 0.01, 0.02, 0.04, 0.08, 0.16];
const USUAL_NOISE: f64 = 0.025;
const SCALES: [f64; 5] = [0.5, 1.0, 2.0, 4.0, 8.0];

/// What is expected of one flag before any trial.
pub struct FlagPrior {
    /// The standard deviation of its effect.
    pub spread: f64,
    /// For each of its values, the number if it is one.
    pub numbers: Vec<Option<f64>>,
}

/// An engine's position, and the position of each flag's value.
pub type Point<'a> = (usize, &'a [usize]);

pub struct Observation<'a> {
    pub point: Point<'a>,
    pub value: f64,
    pub at_s: f64,
}

pub struct Belief<'a> {
    /// For each engine.
    flags: &'a [Vec<FlagPrior>],
    observations: Vec<Observation<'a>>,
    scale: f64,
    /// The lower triangle of the Cholesky factor of the observations' covariance.
    factor: Vec<Vec<f64>>,
    /// The observed values, divided by that factor.
    whitened: Vec<f64>,
}

/// The belief at one point.
pub struct Posterior<'a> {
    point: Point<'a>,
    pub mean: f64,
    /// Its covariances with the observations, divided by their Cholesky factor.
    whitened: Vec<f64>,
}

impl FlagPrior {
    fn correlation(&self, a: usize, b: usize) -> f64 {
        match (self.numbers[a], self.numbers[b]) {
            _ if a == b => 1.0,
            (Some(a), Some(b)) if a > 0.0 && b > 0.0 => {
                0.85 * (-0.5 * ((a / b).ln() / SIMILAR_LOG_DISTANCE).powi(2)).exp()
            }
            _ => 0.0,
        }
    }
}

impl<'a> Belief<'a> {
    pub fn new(flags: &'a [Vec<FlagPrior>], observations: Vec<Observation<'a>>) -> Belief<'a> {
        let mut belief = Belief { flags, observations, scale: 1.0, factor: Vec::new(), whitened: Vec::new() };
        let mut best = (f64::NEG_INFINITY, 1.0, USUAL_NOISE);
        for scale in SCALES {
            for noise in NOISES {
                let log_prior = -0.5 * (scale.ln().powi(2) + (noise / USUAL_NOISE).ln().powi(2));
                let log_posterior = belief.condition(scale, noise) + log_prior;
                if log_posterior > best.0 {
                    best = (log_posterior, scale, noise);
                }
            }
        }
        belief.condition(best.1, best.2);
        belief
    }

    fn covariance(&self, (engine, a): Point, (other_engine, b): Point) -> f64 {
        if engine != other_engine {
            return COMMON_SPREAD.powi(2);
        }
        let flags = &self.flags[engine];
        let total: f64 = flags.iter().map(|flag| flag.spread.powi(2)).sum();
        let largest = flags.iter().map(|flag| flag.spread).fold(0.0, f64::max);
        let (mut added, mut together) = (0.0, 1.0);
        for ((flag, a), b) in flags.iter().zip(a).zip(b) {
            let correlation = flag.correlation(*a, *b);
            added += flag.spread.powi(2) * correlation;
            together *= 1.0 - 0.5 * flag.spread / largest * (1.0 - correlation);
        }
        let effects = added + INTERACTION_SHARE.powi(2) * total * together;
        COMMON_SPREAD.powi(2) + ENGINE_SPREAD.powi(2) + self.scale.powi(2) * effects
    }

    /// Returns the logarithm of the observations' likelihood, but for a constant.
    fn condition(&mut self, scale: f64, noise: f64) -> f64 {
        self.scale = scale;
        self.factor.clear();
        for (position, observation) in self.observations.iter().enumerate() {
            let with_earlier = self.observations[..position].iter().map(|earlier| {
                let drift = noise.powi(2) * (-(observation.at_s - earlier.at_s).abs() / DRIFT_SECONDS).exp();
                self.covariance(observation.point, earlier.point) + drift
            });
            let mut row = self.whiten(with_earlier);
            let own = self.covariance(observation.point, observation.point) + 2.0 * noise.powi(2);
            row.push((own - dot(&row, &row)).max(noise.powi(2)).sqrt());
            self.factor.push(row);
        }
        self.whitened = self.whiten(self.observations.iter().map(|observation| observation.value));
        let log_determinant: f64 = self.factor.iter().filter_map(|row| row.last()).map(|last| last.ln()).sum();
        -0.5 * dot(&self.whitened, &self.whitened) - log_determinant
    }

    /// Forward substitution.
    fn whiten(&self, values: impl Iterator<Item = f64>) -> Vec<f64> {
        let mut solved = Vec::with_capacity(self.factor.len() + 1);
        for (row, value) in self.factor.iter().zip(values) {
            solved.push((value - dot(row, &solved)) / row[solved.len()]);
        }
        solved
    }

    pub fn at<'p>(&self, point: Point<'p>) -> Posterior<'p> {
        let whitened = self.whiten(self.observations.iter().map(|observed| self.covariance(point, observed.point)));
        Posterior { point, mean: dot(&whitened, &self.whitened), whitened }
    }

    /// The standard deviation of the difference between two points.
    pub fn doubt(&self, a: &Posterior, b: &Posterior) -> f64 {
        let before = self.covariance(a.point, a.point) + self.covariance(b.point, b.point)
            - 2.0 * self.covariance(a.point, b.point);
        let explained: f64 = a.whitened.iter().zip(&b.whitened).map(|(a, b)| (a - b).powi(2)).sum();
        (before - explained).max(0.0).sqrt()
    }
}

/// The mean of the positive part of a normal variable.
pub fn expected_improvement(mean: f64, deviation: f64) -> f64 {
    if deviation <= 0.0 {
        return mean.max(0.0);
    }
    let z = mean / deviation;
    let density = (-0.5 * z * z).exp() / std::f64::consts::TAU.sqrt();
    mean * 0.5 * erfc(-z / std::f64::consts::SQRT_2) + deviation * density
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
