//! Reads a local checkpoint's metadata: its layers, precision, size, tokenizer and revision.

mod gguf;
mod header;
mod safetensors;
mod sizes;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::header::Weights;
use crate::model::Attention;

/// Adds what the files of the model at `checkpoint` say to what its engine said.
pub fn add_facts(checkpoint: &Path, facts: &mut BTreeMap<String, String>) {
    let Some(path) = locate(checkpoint) else { return };
    let weights = if path.is_dir() { Some(safetensors::read(&path)) } else { gguf::read(&path) };
    let Weights { precision, bits, tokenizer, attention, experts, sizes, kv_numbers_per_token, .. } =
        weights.unwrap_or_default();
    let parameters = sizes.map(|sizes| sizes.parameters).filter(|parameters| *parameters > 0);
    // Behind a tunnel, the engine's path may name another model on this machine.
    let stated = facts.get("parameters").and_then(|stated| stated.parse::<u64>().ok());
    if stated.zip(parameters).is_some_and(|(stated, counted)| stated.abs_diff(counted) > counted / 10) {
        return;
    }
    // vLLM calls the precision of any GGUF file "gguf".
    if path.is_file() && precision.is_some() {
        facts.remove("precision");
    }
    let active = sizes.filter(|_| parameters.is_some()).and_then(|sizes| sizes.active(experts));
    let number = |number: Option<u64>| number.map(|number| number.to_string());
    let found = [
        ("parameters", number(parameters)),
        ("active_parameters", number(active.map(|active| active.parameters))),
        ("active_weight_bytes", number(active.filter(|_| precision.is_some()).map(|active| active.bytes))),
        ("kv_numbers_per_token", number(kv_numbers_per_token)),
        ("precision", precision),
        ("weight_bits", number(bits)),
        ("tokenizer", tokenizer),
        ("attention", attention.map(|attention| attention.name().to_owned())),
        ("experts", experts.map(|experts| format!("{} of {}", experts.used, experts.total))),
        ("revision", revision(&path)),
    ];
    for (fact, value) in found {
        if let Some(value) = value {
            facts.entry(fact.to_owned()).or_insert(crate::secrets::excerpt(&value, 500));
        }
    }
}

/// None if the model is not on this machine yet.
pub fn attention(checkpoint: &Path) -> Option<Attention> {
    let path = locate(checkpoint)?;
    if path.is_dir() { safetensors::attention(&path) } else { gguf::read(&path)?.attention }
}

/// The layers that can be put on a GPU: the repeating blocks, and the output layer.
pub fn gguf_layers(checkpoint: &Path) -> Option<u64> {
    checkpoint.is_file().then(|| gguf::read(checkpoint))??.layers?.checked_add(1)
}

/// A file or folder, or the download of a model that is named as on the Hugging Face Hub.
fn locate(checkpoint: &Path) -> Option<PathBuf> {
    if checkpoint.is_file() || checkpoint.is_dir() {
        return Some(checkpoint.to_owned());
    }
    in_hub_cache(checkpoint.to_str()?)
}

pub fn in_hub_cache(name: &str) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = variable("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
    only_snapshot(&variable("HF_HUB_CACHE").or_else(|| Some(home?.join("hub")))?, name)
}

/// None if it holds several revisions, since any of them may be the one that is served.
fn only_snapshot(cache: &Path, name: &str) -> Option<PathBuf> {
    let snapshots = cache.join(format!("models--{}", name.replace('/', "--"))).join("snapshots");
    let mut revisions = std::fs::read_dir(snapshots).ok()?.flatten();
    let only = revisions.next().filter(|_| revisions.next().is_none())?;
    Some(only.path())
}

/// The hub's cache names the commit in the path; a download into a folder leaves it in a file.
fn revision(checkpoint: &Path) -> Option<String> {
    let in_path = checkpoint
        .iter()
        .skip_while(|part| *part != "snapshots")
        .nth(1)
        .map(|part| part.to_string_lossy().into_owned());
    let noted = || std::fs::read_to_string(checkpoint.join(".cache/huggingface/download/config.json.metadata")).ok();
    let commit = in_path.or_else(|| Some(noted()?.lines().next()?.to_owned()))?;
    (commit.len() == 40 && commit.chars().all(|c| c.is_ascii_hexdigit())).then_some(commit)
}
