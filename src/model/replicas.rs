//! Tells a balancer in front of several replicas from one server that restarts, by the readings of a counter.

/// Readings that are taken one after the other from a new engine, so that a short run also meets several replicas.
pub const REPLICA_CHECK_READINGS: usize = 6;

/// A restart drops a counter to about zero, from where it climbs. Readings from several replicas drop, and then leap
/// back to where they were.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicaDetector {
    previous: f64,
    /// The values before and after the latest drop, until the counter is back.
    drop: Option<(f64, f64)>,
    /// Leaps back from zero. One may be a restarted server's first event.
    leaps_from_zero: u32,
    has_replicas: bool,
}

impl ReplicaDetector {
    /// Whether the readings up to this one came from several replicas.
    pub fn add(&mut self, value: f64) -> bool {
        if value < self.previous {
            self.drop = Some((self.previous, value));
        } else if let Some((high, low)) = self.drop.take_if(|(high, _)| value >= *high)
            && value - self.previous > (high - low) / 2.0
        {
            self.leaps_from_zero += u32::from(low == 0.0);
            self.has_replicas |= low > 0.0 || self.leaps_from_zero > 1;
        }
        self.previous = value;
        self.has_replicas
    }
}

#[cfg(test)]
mod tests {
    use super::ReplicaDetector;

    fn has_replicas(readings: &[u32]) -> bool {
        let mut detector = ReplicaDetector::default();
        readings.iter().any(|value| detector.add((*value).into()))
    }

    #[test]
    fn replicas_in_any_order_are_told_from_restarts() {
        assert!(has_replicas(&[40, 3, 40]));
        assert!(has_replicas(&[900, 500, 100, 110, 910]));
        assert!(has_replicas(&[40, 0, 40, 0, 40]));
        assert!(!has_replicas(&[0, 100, 100, 5000]));
        assert!(!has_replicas(&[300, 400, 20, 120, 220, 320, 420, 10, 110]));
        assert!(!has_replicas(&[1, 0, 0, 1]));
    }
}
