//! A Prometheus histogram. A percentile is given as its bucket, without interpolation.

use serde::Serialize;

/// Engines have a few dozen buckets. Any beyond this limit are ignored.
const MAX_BUCKETS: usize = 1000;

/// Each bucket's upper bound, in order, with the count of all values up to it.
#[derive(Clone, Default)]
pub struct Histogram(Vec<(f64, f64)>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Bucket {
    pub above: f64,
    /// None for the last bucket.
    pub up_to: Option<f64>,
}

impl Histogram {
    /// Buckets with the same bound, under other labels, add up.
    pub fn add(&mut self, bound: f64, count: f64) {
        match self.0.binary_search_by(|(known, _)| known.total_cmp(&bound)) {
            Ok(position) => self.0[position].1 += count,
            Err(position) if self.0.len() < MAX_BUCKETS || bound == f64::INFINITY => {
                self.0.insert(position, (bound, count))
            }
            Err(_) => {}
        }
    }

    pub fn count(&self) -> f64 {
        self.0.last().map_or(0.0, |(_, count)| *count)
    }

    pub fn since(&self, earlier: &Histogram) -> Histogram {
        let mut difference = self.clone();
        earlier.0.iter().for_each(|(bound, count)| difference.add(*bound, -count));
        difference
    }

    pub fn percentile(&self, percent: f64) -> Option<Bucket> {
        let rank = Some((self.count() * percent / 100.0).ceil()).filter(|rank| *rank > 0.0)?;
        let position = self.0.iter().position(|(_, count)| *count >= rank)?;
        let above = position.checked_sub(1).map_or(0.0, |before| self.0[before].0);
        Some(Bucket { above, up_to: Some(self.0[position].0).filter(|bound| bound.is_finite()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn histogram(counts: [f64; 3]) -> Histogram {
        let mut histogram = Histogram::default();
        [f64::INFINITY, 0.5, 0.1].into_iter().zip(counts).for_each(|(bound, count)| histogram.add(bound, count));
        histogram
    }

    #[test]
    fn percentiles_are_of_what_came_since_the_earlier_reading() {
        // 1,000 fast requests before; then 10 fast, 8 slower and 2 beyond the last bound.
        let (earlier, later) = (histogram([1000.0; 3]), histogram([1020.0, 1018.0, 1010.0]));
        let buckets = [50.0, 90.0, 95.0].map(|percent| later.since(&earlier).percentile(percent).unwrap());
        let expected = [(0.0, Some(0.1)), (0.1, Some(0.5)), (0.5, None)].map(|(above, up_to)| Bucket { above, up_to });
        assert_eq!(buckets, expected);
        assert_eq!(later.since(&later).percentile(50.0), None);
    }
}
