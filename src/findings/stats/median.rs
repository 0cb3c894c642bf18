//! The median of every analysis. Like every percentile here it is a value that occurred: of two middle values, the lower.

use std::cmp::Ordering;

pub fn median_by<T>(values: impl IntoIterator<Item = T>, compare: impl FnMut(&T, &T) -> Ordering) -> Option<T> {
    let mut values: Vec<T> = values.into_iter().collect();
    let rank = values.len().checked_sub(1)? / 2;
    values.select_nth_unstable_by(rank, compare);
    Some(values.swap_remove(rank))
}

/// Of durations, rates or counts. A negative one, which a stepped clock can cause, counts as 0.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    median_by(values, f64::total_cmp).map(|value| value.max(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_lower_middle_value() {
        assert_eq!((median([9.0, 1.0, 4.0, 2.0]), median([9.0, 1.0, 4.0]), median([])), (Some(2.0), Some(4.0), None));
    }
}
