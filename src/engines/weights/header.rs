//! What is read from a checkpoint in either format.

use std::io::Read;

use super::sizes::{Experts, Sizes};
use crate::model::Attention;

/// What a checkpoint's files say of its model.
#[derive(Debug, Default)]
pub struct Weights {
    /// None where the engine chooses it when it loads them.
    pub precision: Option<String>,
    /// Of a quantization method that has several widths.
    pub bits: Option<u64>,
    pub tokenizer: Option<String>,
    pub layers: Option<u64>,
    /// In the KV cache, keys and values of all layers together.
    pub kv_numbers_per_token: Option<u64>,
    pub attention: Option<Attention>,
    pub experts: Option<Experts>,
    pub sizes: Option<Sizes>,
}

pub fn read_u32(file: &mut impl Read) -> Option<u32> {
    let mut bytes = [0; 4];
    file.read_exact(&mut bytes).ok().map(|()| u32::from_le_bytes(bytes))
}

pub fn read_u64(file: &mut impl Read) -> Option<u64> {
    let mut bytes = [0; 8];
    file.read_exact(&mut bytes).ok().map(|()| u64::from_le_bytes(bytes))
}
