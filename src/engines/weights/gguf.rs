//! Reads the header of a GGUF file, and those of its other parts if it is split.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use super::header::{Weights, read_u32, read_u64};
use super::sizes::{Experts, Size, Sizes, TensorUse};
use crate::model::Attention;

/// `general.file_type`, by llama.cpp's `llama_ftype`. Numbers that it has given up have no name.
#[rustfmt::skip]
const FILE_TYPES: [&str; 43] = [
    "f32", "f16", "q4_0", "q4_1", "", "", "", "q8_0", "q5_0", "q5_1",
    "q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k", "iq2_xxs",
    "iq2_xs", "q2_k_s", "iq3_xs", "iq3_xxs", "iq1_s", "iq4_nl", "iq3_s", "iq3_m", "iq2_s", "iq2_m",
    "iq4_xs", "iq1_m", "bf16", "", "", "", "tq1_0", "tq2_0", "mxfp4_moe", "nvfp4",
    "q1_0", "q2_0", "f8_e4m3",
];

/// Keys that only a model with recurrent layers has: Mamba and gated delta nets, LFM2, RWKV and Kimi Linear.
const RECURRENT_KEYS: [&str; 4] = ["ssm.conv_kernel", "shortconv.l_cache", "wkv.head_size", "kda.head_dim"];

/// Past these, a file is taken to be damaged.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_ARRAY_ITEMS: u64 = 1 << 22;
const MAX_PARTS: u32 = 1 << 10;

/// Longer strings, such as a chat template, are skipped.
const MAX_STRING_BYTES: u64 = 256;
const DEFAULT_ALIGNMENT: u64 = 32;

const U32: u32 = 4;
const I32: u32 = 5;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Default)]
struct Header {
    numbers: HashMap<String, u64>,
    strings: HashMap<String, String>,
    tensors: Vec<(String, Size)>,
}

impl Header {
    fn string(&self, key: &str) -> Option<&str> {
        self.strings.get(key).map(String::as_str)
    }

    /// A key under the name of the model's architecture.
    fn number(&self, key: &str) -> Option<u64> {
        self.numbers.get(&format!("{}.{key}", self.string("general.architecture")?)).copied()
    }
}

pub fn read(path: &Path) -> Option<Weights> {
    let mut header = read_header(path)?;
    let other_parts: Option<Vec<Header>> = other_parts(path).iter().map(|part| read_header(part)).collect();
    let sizes = other_parts.map(|parts| {
        header.tensors.extend(parts.into_iter().flat_map(|part| part.tensors));
        sizes(&header)
    });
    Some(Weights {
        precision: header.numbers.get("general.file_type").copied().map(file_type),
        bits: None,
        tokenizer: header.string("tokenizer.ggml.pre").map(|name| format!("the checkpoint's ({name})")),
        layers: header.number("block_count"),
        kv_numbers_per_token: kv_numbers_per_token(&header),
        attention: header.string("general.architecture").map(|architecture| attention(&header, architecture)),
        experts: Experts::new(header.number("expert_used_count"), header.number("expert_count")),
        sizes,
    })
}

/// None where the layers have different numbers of heads, which the file gives as a list.
fn kv_numbers_per_token(header: &Header) -> Option<u64> {
    let usual_length = || header.number("embedding_length")?.checked_div(header.number("attention.head_count")?);
    let length = |key: &str| header.number(key).or_else(usual_length);
    let per_head = length("attention.key_length")?.checked_add(length("attention.value_length")?)?;
    per_head.checked_mul(header.number("attention.head_count_kv")?)?.checked_mul(header.number("block_count")?)
}

fn file_type(number: u64) -> String {
    let name = usize::try_from(number).ok().and_then(|number| FILE_TYPES.get(number)).filter(|name| !name.is_empty());
    name.map_or(format!("GGUF file type {number}"), |name| (*name).to_owned())
}

fn attention(header: &Header, architecture: &str) -> Attention {
    let has_window = match header.number("attention.sliding_window") {
        // llama.cpp ignores the window in Phi-3's files, and gives Llama 4 one unless its file says 0.
        _ if architecture == "phi3" => false,
        None => architecture == "llama4",
        Some(window) => window > 0 && header.number("context_length").is_none_or(|context| window < context),
    };
    if RECURRENT_KEYS.iter().any(|key| header.number(key).is_some()) {
        Attention::Recurrent
    } else if has_window {
        Attention::SlidingWindow
    } else {
        Attention::Full
    }
}

fn sizes(header: &Header) -> Sizes {
    let is_tied = header.tensors.iter().all(|(name, _)| name != "output.weight");
    // The last blocks may predict further tokens, which only speculation runs.
    let draft_blocks = header.number("nextn_predict_layers").unwrap_or(0);
    let first_draft_block = header.number("block_count").unwrap_or(u64::MAX).saturating_sub(draft_blocks);
    let mut sizes = Sizes::default();
    for (name, size) in &header.tensors {
        let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<u64>().ok());
        let tensor_use = if block.is_some_and(|block| block >= first_draft_block) {
            TensorUse::None
        } else if name.contains("_exps.") {
            TensorUse::Expert
        } else if name.starts_with("per_layer_token_embd.") || (name.starts_with("token_embd.") && !is_tied) {
            TensorUse::Lookup
        } else {
            TensorUse::Whole
        };
        sizes.add(tensor_use, *size);
    }
    sizes
}

/// For `NAME-00001-of-00003.gguf`, its second and third parts.
fn other_parts(path: &Path) -> Vec<PathBuf> {
    let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".gguf")?.rsplit_once("-00001-of-"));
    let Some((stem, total)) = name else { return Vec::new() };
    let last = total.parse().unwrap_or(1).min(MAX_PARTS);
    (2..=last).map(|part| path.with_file_name(format!("{stem}-{part:05}-of-{total}.gguf"))).collect()
}

fn read_header(path: &Path) -> Option<Header> {
    let file = &mut BufReader::new(File::open(path).ok()?);
    if read_u32(file)?.to_le_bytes() != *b"GGUF" {
        return None;
    }
    let _version = read_u32(file)?;
    let tensors = read_u64(file).filter(|count| *count <= MAX_ENTRIES)?;
    let entries = read_u64(file).filter(|count| *count <= MAX_ENTRIES)?;
    let mut header = Header::default();
    for _ in 0..entries {
        let key = read_string(file)?;
        match read_u32(file)? {
            U32 | I32 => _ = header.numbers.insert(key, read_u32(file)?.into()),
            STRING => _ = header.strings.insert(key, read_string(file)?),
            ARRAY => {
                let item_type = read_u32(file)?;
                let items = read_u64(file).filter(|count| *count <= MAX_ARRAY_ITEMS)?;
                (0..items).try_for_each(|_| skip_value(file, item_type))?;
            }
            value_type => skip_value(file, value_type)?,
        }
    }
    let alignment = header.numbers.get("general.alignment").copied().unwrap_or(DEFAULT_ALIGNMENT);
    header.tensors = read_tensors(file, tensors, alignment)?;
    Some(header)
}

/// A tensor's bytes are those up to the next one, which holds for types that are not known here too.
fn read_tensors(file: &mut BufReader<File>, count: u64, alignment: u64) -> Option<Vec<(String, Size)>> {
    let mut by_offset = Vec::new();
    for _ in 0..count {
        let name = read_string(file)?;
        let dimensions = read_u32(file).filter(|dimensions| *dimensions <= 8)?;
        let parameters = (0..dimensions).try_fold(1_u64, |product, _| product.checked_mul(read_u64(file)?))?;
        let _type = read_u32(file)?;
        by_offset.push((read_u64(file)?, name, parameters));
    }
    by_offset.sort_unstable();
    let data_start = file.stream_position().ok()?.checked_next_multiple_of(alignment)?;
    let mut end = file.get_ref().metadata().ok()?.len().saturating_sub(data_start);
    let mut tensors = Vec::new();
    for (offset, name, parameters) in by_offset.into_iter().rev() {
        tensors.push((name, Size { parameters, bytes: end.checked_sub(offset)? }));
        end = offset;
    }
    Some(tensors)
}

fn read_string(file: &mut BufReader<File>) -> Option<String> {
    let length = read_u64(file)?;
    let mut bytes = Vec::new();
    if length <= MAX_STRING_BYTES {
        file.take(length).read_to_end(&mut bytes).ok()?;
    } else {
        file.seek_relative(length.try_into().ok()?).ok()?;
    }
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn skip_value(file: &mut BufReader<File>, value_type: u32) -> Option<()> {
    let size = match value_type {
        0 | 1 | 7 => 1,
        2 | 3 => 2,
        4..=6 => 4,
        10..=12 => 8,
        STRING => read_u64(file)?.try_into().ok()?,
        _ => return None,
    };
    file.seek_relative(size).ok()
}
