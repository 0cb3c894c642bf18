//! The operators of each shape. Sizes are those of scripts/installer/convert_shapes.py.

use super::both_engines::{ATTENTION, EMBEDDING, MLP};
use super::entry;
use crate::harness::Scratch;
use crate::installed;
use crate::tracing::operators::Sampled;

/// Its projections in and out.
const MAMBA: u64 = 128 * 772 + 256 * 128;

/// Its name, its layers and their weights.
type Shape = (&'static str, i64, u64);

pub const UNQUANTIZED: [Shape; 3] = [
    ("sliding", 6, 6 * (ATTENTION + MLP)),
    ("hybrid", 3, 2 * MAMBA + ATTENTION + 3 * MLP),
    ("moe", 2, 2 * (ATTENTION + 2 * MLP)),
];
pub const QUANTIZED: Shape = ("quantized", 4, 4 * (ATTENTION + MLP));

pub fn check_shapes(kind: &str, shapes: &[Shape], entry: fn(&str) -> toml::Table) {
    for &(shape, layers, weights) in shapes {
        let scratch = Scratch::new();
        installed::write_lineup(&scratch, vec![entry(shape)]);
        scratch.ok("trace --operators --lineup lineup.toml --out run");
        let sampled = Sampled::read(&scratch, "run", kind);
        sampled.assert_model(layers, EMBEDDING + weights);
        assert_eq!(sampled.layers_with("routing"), if shape == "moe" { vec![0, 1] } else { vec![] }, "{shape}");
        if shape == "quantized" {
            assert!(sampled.sum("matmul", "bytes") < 4 * EMBEDDING + 2 * weights);
        }
    }
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn llama_cpps_operators_have_their_classes_layers_and_arithmetic_in_each_shape() {
    check_shapes("llama.cpp", &[&UNQUANTIZED[..], &[QUANTIZED]].concat(), |shape| entry("llama.cpp", shape));
}
