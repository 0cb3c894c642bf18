//! Least squares with no negative coefficient, by Lawson and Hanson's active sets, on the normal equations.

use crate::simulator::costs::{TERMS, Terms, dot};

/// Keeps the equations solvable where two terms always come together.
const RIDGE: f64 = 1e-9;

#[derive(Clone)]
pub struct NormalEquations {
    products: [Terms; TERMS],
    targets: Terms,
}

impl Default for NormalEquations {
    fn default() -> Self {
        NormalEquations { products: [[0.0; TERMS]; TERMS], targets: [0.0; TERMS] }
    }
}

impl NormalEquations {
    /// Asks that `terms` times the coefficients be `target`.
    pub fn add(&mut self, terms: &Terms, target: f64, weight: f64) {
        for (row, term) in terms.iter().enumerate().filter(|(_, term)| **term != 0.0) {
            self.targets[row] += weight * term * target;
            for column in 0..TERMS {
                self.products[row][column] += weight * term * terms[column];
            }
        }
    }

    pub fn merge(&mut self, other: &NormalEquations) {
        for row in 0..TERMS {
            self.targets[row] += other.targets[row];
            for column in 0..TERMS {
                self.products[row][column] += other.products[row][column];
            }
        }
    }

    pub fn solve(&self) -> Terms {
        // Terms differ by many powers of ten, so each is scaled to unit length.
        let scales: Terms = std::array::from_fn(|term| self.products[term][term].sqrt().recip())
            .map(|scale| if scale.is_finite() { scale } else { 0.0 });
        let scaled = NormalEquations {
            products: std::array::from_fn(|row| {
                std::array::from_fn(|column| self.products[row][column] * scales[row] * scales[column])
            }),
            targets: std::array::from_fn(|row| self.targets[row] * scales[row]),
        };
        let tolerance = 1e-10 * scaled.targets.iter().fold(0.0, |most: f64, target| most.max(target.abs()));
        let mut solution = [0.0; TERMS];
        let mut free: Vec<usize> = Vec::new();
        for _ in 0..4 * TERMS {
            let gains = (0..TERMS)
                .filter(|term| !free.contains(term))
                .map(|term| (term, scaled.targets[term] - dot(&scaled.products[term], &solution)));
            let Some((term, _)) = gains.filter(|(_, gain)| *gain > tolerance).max_by(|a, b| a.1.total_cmp(&b.1)) else {
                break;
            };
            free.push(term);
            while !free.is_empty() {
                let wanted = scaled.solve_for(&free);
                // Moves towards it as far as no coefficient turns negative, and fixes at 0 the one that stops it.
                let stops = free
                    .iter()
                    .filter(|term| wanted[**term] <= 0.0)
                    .map(|term| (*term, solution[*term] / (solution[*term] - wanted[*term])));
                let Some((stopped, share)) = stops.min_by(|a, b| a.1.total_cmp(&b.1)) else {
                    solution = wanted;
                    break;
                };
                let share = if share.is_finite() { share } else { 0.0 };
                solution =
                    std::array::from_fn(|term| (solution[term] + share * (wanted[term] - solution[term])).max(0.0));
                solution[stopped] = 0.0;
                free.retain(|term| *term != stopped);
            }
        }
        std::array::from_fn(|term| solution[term] * scales[term])
    }

    /// With all other coefficients at 0. The matrix is positive definite, so elimination needs no pivoting.
    fn solve_for(&self, free: &[usize]) -> Terms {
        let row_of = |row: &usize| {
            let products =
                free.iter().map(|column| self.products[*row][*column] + if column == row { RIDGE } else { 0.0 });
            products.chain([self.targets[*row]]).collect()
        };
        let mut rows: Vec<Vec<f64>> = free.iter().map(row_of).collect();
        for pivot in 0..free.len() {
            let pivot_row = rows[pivot].clone();
            for (_, row) in rows.iter_mut().enumerate().filter(|(number, _)| *number != pivot) {
                let factor = row[pivot] / pivot_row[pivot];
                row.iter_mut().zip(&pivot_row).for_each(|(value, above)| *value -= factor * above);
            }
        }
        let mut solution = [0.0; TERMS];
        for (position, term) in free.iter().enumerate() {
            solution[*term] = rows[position][free.len()] / rows[position][position];
        }
        solution
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line_through(points: &[(f64, f64)]) -> (f64, f64) {
        let mut equations = NormalEquations::default();
        for (x, y) in points {
            let mut terms = [0.0; TERMS];
            terms[0] = 1.0;
            terms[5] = *x;
            equations.add(&terms, *y, 1.0);
        }
        let solution = equations.solve();
        (solution[0], solution[5])
    }

    #[test]
    fn a_line_is_found_and_a_negative_slope_is_held_at_zero() {
        let (start, slope) = line_through(&[(0.0, 3.0), (1e6, 5.0), (2e6, 7.0)]);
        assert!((start - 3.0).abs() < 1e-6 && (slope * 1e6 - 2.0).abs() < 1e-6, "{start} {slope}");
        let (start, slope) = line_through(&[(0.0, 7.0), (1.0, 5.0), (2.0, 3.0)]);
        assert!((start - 5.0).abs() < 1e-6 && slope == 0.0, "{start} {slope}");
    }
}
