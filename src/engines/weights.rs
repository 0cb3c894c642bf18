//! Reads a local checkpoint's metadata: its precision, size, tokenizer and revision.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use serde_json::Value;

const BLOCKS: &str = "blocks";

pub fn facts(checkpoint: &Path) -> Vec<(&'static str, String)> {
    let mut facts =
        if checkpoint.is_dir() { folder_facts(checkpoint) } else { gguf_facts(checkpoint).unwrap_or_default() };
    facts.retain(|(fact, _)| *fact != BLOCKS);
    facts.extend(revision(checkpoint).map(|revision| ("revision", revision)));
    facts
}

/// The layers that can be put on a GPU: the repeating blocks, and the output layer.
pub fn gguf_layers(checkpoint: &Path) -> Option<u64> {
    let facts = checkpoint.is_file().then(|| gguf_facts(checkpoint))??;
    let (_, blocks) = facts.iter().find(|(fact, _)| *fact == BLOCKS)?;
    Some(u64::from(blocks.parse::<u32>().ok()?) + 1)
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

fn folder_facts(folder: &Path) -> Vec<(&'static str, String)> {
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path());
    let shards: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors")).collect();
    let parameters: Option<u64> = shards.iter().map(|shard| safetensors_parameters(shard)).sum();
    parameters.filter(|count| *count > 0).map(|count| ("parameters", count.to_string())).into_iter().collect()
}

fn safetensors_parameters(path: &Path) -> Option<u64> {
    let mut file = BufReader::new(File::open(path).ok()?);
    let length = u64::from_le_bytes(bytes(&mut file)?).min(100 << 20);
    let header: serde_json::Map<String, Value> = serde_json::from_reader(file.take(length)).ok()?;
    let size = |tensor: &Value| {
        tensor["shape"].as_array()?.iter().try_fold(1_u64, |size, side| size.checked_mul(side.as_u64()?))
    };
    Some(header.values().filter_map(size).fold(0, u64::saturating_add))
}

fn bytes<const N: usize>(file: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).ok().map(|()| bytes)
}

/// `general.file_type`, by llama.cpp's `llama_ftype`.
const FILE_TYPES: [(u32, &str); 19] = [
    (0, "f32"),
    (1, "f16"),
    (2, "q4_0"),
    (3, "q4_1"),
    (7, "q8_0"),
    (8, "q5_0"),
    (9, "q5_1"),
    (10, "q2_k"),
    (11, "q3_k_s"),
    (12, "q3_k_m"),
    (13, "q3_k_l"),
    (14, "q4_k_s"),
    (15, "q4_k_m"),
    (16, "q5_k_s"),
    (17, "q5_k_m"),
    (18, "q6_k"),
    (25, "iq4_nl"),
    (30, "iq4_xs"),
    (32, "bf16"),
];

const U32: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

fn gguf_facts(path: &Path) -> Option<Vec<(&'static str, String)>> {
    let file = &mut BufReader::new(File::open(path).ok()?);
    let header: [u8; 16] = bytes(file)?;
    if !header.starts_with(b"GGUF") {
        return None;
    }
    let entries = u64::from_le_bytes(bytes(file)?);
    let mut facts = Vec::new();
    for _ in 0..entries {
        match (gguf_string(file)?.as_str(), u32::from_le_bytes(bytes(file)?)) {
            ("general.file_type", U32) => {
                let number = u32::from_le_bytes(bytes(file)?);
                let name = FILE_TYPES.iter().find(|(known, _)| *known == number);
                facts.push((
                    "precision",
                    name.map_or(format!("GGUF file type {number}"), |(_, name)| (*name).to_owned()),
                ));
            }
            ("tokenizer.ggml.pre", STRING) => {
                facts.push(("tokenizer", format!("the checkpoint's ({})", gguf_string(file)?)))
            }
            (key, U32) if key.ends_with(".block_count") => {
                facts.push((BLOCKS, u32::from_le_bytes(bytes(file)?).to_string()));
            }
            (_, ARRAY) => {
                let kind = u32::from_le_bytes(bytes(file)?);
                let count = u64::from_le_bytes(bytes(file)?);
                (0..count.min(1 << 24)).try_for_each(|_| skip_value(file, kind))?;
            }
            (_, kind) => skip_value(file, kind)?,
        }
    }
    Some(facts)
}

fn gguf_string(file: &mut BufReader<File>) -> Option<String> {
    let length = u64::from_le_bytes(bytes(file)?).min(1 << 16);
    let mut text = String::new();
    file.take(length).read_to_string(&mut text).ok().map(|_| text)
}

fn skip_value(file: &mut BufReader<File>, kind: u32) -> Option<()> {
    let size = match kind {
        0 | 1 | 7 => 1,
        2 | 3 => 2,
        4..=6 => 4,
        10..=12 => 8,
        STRING => u64::from_le_bytes(bytes(file)?).try_into().ok()?,
        _ => return None,
    };
    file.seek_relative(size).ok()
}
