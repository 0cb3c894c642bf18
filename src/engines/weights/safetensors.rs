//! Reads a model folder in the Hugging Face layout: its `config.json`, and the headers of its safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::header::{Weights, read_u64};
use super::sizes::{Experts, Size, Sizes, TensorUse};
use crate::model::Attention;

const MAX_JSON_BYTES: u64 = 100 << 20;

/// Keys of the configuration that only a model with recurrent layers has.
const RECURRENT_KEYS: [&str; 7] = [
    "mamba_d_state",
    "ssm_state_size",
    "state_size",
    "conv_L_cache",
    "linear_conv_kernel_dim",
    "linear_attn_config",
    "hybrid_override_pattern",
];
const EXPERT_COUNT_KEYS: [&str; 4] = ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"];
const EXPERTS_USED_KEYS: [&str; 5] =
    ["num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k"];

/// Parts of the names of tensors that say how to unpack quantized weights, and are no weights themselves.
const QUANTIZATION_DATA: [&str; 8] =
    ["scale", "zero", "g_idx", "weight_shape", "absmax", "quant_map", "quant_state", "SCB"];
/// Parts of the names of modules for images and sound, and for predicting further tokens.
const OTHER_MODULES: [&str; 5] = ["vision", "visual", "audio", "multi_modal", "mtp"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tensor {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

/// `config.json`, which is null where there is none.
struct Config(Value);

impl Config {
    fn read(folder: &Path) -> Config {
        Config(read_json(&folder.join("config.json")).unwrap_or_default())
    }

    /// A multimodal model keeps its language model's keys in a table of their own.
    fn get(&self, key: &str) -> &Value {
        Some(&self.0["text_config"][key]).filter(|value| !value.is_null()).unwrap_or(&self.0[key])
    }

    fn first_number(&self, keys: &[&str]) -> Option<u64> {
        keys.iter().find_map(|key| self.get(key).as_u64())
    }

    fn attention(&self) -> Option<Attention> {
        self.0.as_object()?;
        let layer_types = self.get("layer_types").as_array();
        let has_layer =
            |names: &[&str]| layer_types.into_iter().flatten().any(|kind| names.iter().any(|name| kind == name));
        let has_window = if layer_types.is_some() {
            has_layer(&["sliding_attention", "chunked_attention"])
        } else {
            let window = self.first_number(&["sliding_window", "attention_chunk_size"]);
            let context = self.get("max_position_embeddings").as_u64().unwrap_or(u64::MAX);
            window.is_some_and(|window| (1..context).contains(&window)) && self.get("use_sliding_window") != false
        };
        let is_recurrent = match layer_types {
            Some(_) if has_layer(&["linear_attention", "mamba", "conv"]) => true,
            Some(types) if types.iter().all(|kind| kind.as_str().is_some_and(|kind| kind.ends_with("attention"))) => {
                false
            }
            _ => RECURRENT_KEYS.iter().any(|key| !self.get(key).is_null()),
        };
        Some(match (is_recurrent, has_window) {
            (true, _) => Attention::Recurrent,
            (false, true) => Attention::SlidingWindow,
            (false, false) => Attention::Full,
        })
    }

    /// The bits of one quantized weight, as AWQ, GPTQ, compressed-tensors, ModelOpt and bitsandbytes state them.
    fn bits(&self) -> Option<u64> {
        let quantization = self.get("quantization_config");
        let mut groups = quantization["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let of_groups = groups.find_map(|group| group["weights"]["num_bits"].as_u64());
        let of_switches = [4, 8].into_iter().find(|bits| quantization[format!("load_in_{bits}bit")] == true);
        quantization["bits"].as_u64().or(of_groups).or(of_switches).filter(|bits| (1..=16).contains(bits))
    }
}

pub fn attention(folder: &Path) -> Option<Attention> {
    Config::read(folder).attention()
}

pub fn read(folder: &Path) -> Weights {
    let config = Config::read(folder);
    let headers: Option<Vec<_>> = shards(folder).iter().map(|shard| read_header(shard)).collect();
    let tensors: Option<Vec<(String, Tensor)>> = headers.map(|headers| headers.into_iter().flatten().collect());
    Weights {
        precision: config.get("quantization_config")["quant_method"].as_str().map(str::to_owned),
        bits: config.bits(),
        attention: config.attention(),
        experts: Experts::new(config.first_number(&EXPERTS_USED_KEYS), config.first_number(&EXPERT_COUNT_KEYS)),
        sizes: tensors.and_then(|tensors| sizes(&config, &tensors)),
        ..Weights::default()
    }
}

/// A folder may hold the weights twice, as Mistral's do in `consolidated.safetensors`.
fn shards(folder: &Path) -> BTreeSet<PathBuf> {
    let index = read_json(&folder.join("model.safetensors.index.json")).unwrap_or_default();
    if let Some(files) = index["weight_map"].as_object() {
        return files.values().filter_map(Value::as_str).map(|name| folder.join(name)).collect();
    }
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path());
    let all = files.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    let is_consolidated =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("consolidated"));
    let (consolidated, others): (BTreeSet<_>, BTreeSet<_>) = all.partition(is_consolidated);
    if others.is_empty() { consolidated } else { others }
}

fn sizes(config: &Config, tensors: &[(String, Tensor)]) -> Option<Sizes> {
    let is_output = |name: &str| name.split('.').any(|part| part == "lm_head") || name.starts_with("output.");
    let is_tied = config.get("tie_word_embeddings") == true || !tensors.iter().any(|(name, _)| is_output(name));
    let layers = config.get("num_hidden_layers").as_u64().unwrap_or(u64::MAX);
    // MXFP4 and NVFP4 do not state their width.
    let bits = config.bits().unwrap_or(4);
    let mut sizes = Sizes::default();
    for (name, tensor) in tensors {
        let has_part = |wanted: &str| name.split('.').any(|part| part == wanted);
        let layer = name.split('.').skip_while(|part| *part != "layers").nth(1).and_then(|layer| layer.parse().ok());
        let is_other_module = OTHER_MODULES.iter().any(|module| name.contains(module));
        let is_input = has_part("embed_tokens") || has_part("tok_embeddings") || has_part("embeddings");
        let tensor_use = if is_other_module || layer >= Some(layers) || (is_tied && is_output(name)) {
            TensorUse::None
        } else if has_part("experts") || (has_part("block_sparse_moe") && name.contains("put_linear")) {
            TensorUse::Expert
        } else if has_part("embed_tokens_per_layer") || (is_input && !is_tied) {
            TensorUse::Lookup
        } else {
            TensorUse::Whole
        };
        let [start, end] = tensor.data_offsets;
        sizes.add(tensor_use, Size { parameters: parameters(name, tensor, bits)?, bytes: end.checked_sub(start)? });
    }
    Some(sizes)
}

/// Quantized weights of `bits` each are packed into wider integers.
fn parameters(name: &str, tensor: &Tensor, bits: u64) -> Option<u64> {
    let last_part = name.rsplit('.').next()?;
    if QUANTIZATION_DATA.iter().any(|part| last_part.contains(part)) || name.contains(".quant_state.") {
        return Some(0);
    }
    let elements = tensor.shape.iter().try_fold(1_u64, |product, side| product.checked_mul(*side))?;
    match tensor.dtype.as_str() {
        "I32" | "U32" => Some(elements.checked_mul(32)? / bits),
        "U8" => Some(elements.checked_mul(8)? / bits),
        _ => Some(elements),
    }
}

fn read_header(path: &Path) -> Option<BTreeMap<String, Tensor>> {
    let mut file = BufReader::new(path.is_file().then(|| File::open(path).ok())??);
    let length = read_u64(&mut file)?.min(MAX_JSON_BYTES);
    let mut entries: BTreeMap<String, Value> = serde_json::from_reader(file.take(length)).ok()?;
    entries.remove("__metadata__");
    entries.into_iter().map(|(name, entry)| Some((name, serde_json::from_value(entry).ok()?))).collect()
}

fn read_json(path: &Path) -> Option<Value> {
    let file = path.is_file().then(|| File::open(path).ok())??;
    serde_json::from_reader(BufReader::new(file).take(MAX_JSON_BYTES)).ok()
}
