//! The layers of operators whose names have none.

use crate::model::{Operator, OperatorClass};

/// An operator between two that have layers is in the lower of those. ggml may begin a layer's loading of its state
/// before the layer below has ended.
pub fn fill_gaps(operators: &mut [Operator]) {
    let known: Vec<usize> = (0..operators.len()).filter(|at| operators[*at].layer.is_some()).collect();
    for pair in known.windows(2) {
        let layer = operators[pair[0]].layer.min(operators[pair[1]].layer);
        operators[pair[0] + 1..pair[1]].iter_mut().for_each(|operator| operator.layer = layer);
    }
}

/// Counts layers by `marks`, the positions of an operator that runs once in each.
///
/// A layer begins with what leads up to its first matrix product, which is taken to be the last before its mark.
/// The last layer has as many products after its mark as the one before it.
pub fn count(operators: &mut [Operator], marks: &[usize]) {
    let is_product = |at: &usize| operators[*at].class == OperatorClass::Matmul;
    let ends_layer = |at: &usize| is_product(at) || operators[*at].class == OperatorClass::Embedding;
    let mut bounds: Vec<usize> = Vec::new();
    let mut earliest = 0;
    for &mark in marks {
        let first_product = (earliest..mark).rfind(is_product).unwrap_or(mark);
        bounds.push((earliest..first_product).rfind(ends_layer).map_or(first_product, |last| last + 1));
        earliest = mark + 1;
    }
    let (Some(&last_mark), Some(&last_start)) = (marks.last(), bounds.last()) else { return };
    let products = marks.iter().rev().nth(1).map(|mark| (*mark..last_start).filter(is_product).count());
    let last_product = (last_mark..operators.len()).filter(is_product).take(products.unwrap_or(0)).last();
    bounds.push(last_product.unwrap_or(last_mark) + 1);
    for (layer, bound) in (0..).zip(bounds.windows(2)) {
        operators[bound[0]..bound[1]].iter_mut().for_each(|operator| operator.layer = Some(layer));
    }
}
