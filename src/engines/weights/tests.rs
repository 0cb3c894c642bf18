//! Files are written here in the layouts that published checkpoints have, with sizes that can be added by hand.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn facts_of(path: &Path) -> BTreeMap<String, String> {
    let mut facts = BTreeMap::new();
    add_facts(path, &mut facts);
    facts
}

fn sizes_of(path: &Path) -> [Option<u64>; 3] {
    let facts = facts_of(path);
    ["parameters", "active_parameters", "active_weight_bytes"].map(|fact| facts.get(fact).map(|n| n.parse().unwrap()))
}

fn write_safetensors(path: &Path, tensors: &[(&str, &str, &[u64])]) {
    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut offset = 0;
    for (name, dtype, shape) in tensors {
        let bits: u64 = dtype.trim_start_matches(char::is_alphabetic).parse().unwrap();
        let end = offset + shape.iter().product::<u64>() * bits / 8;
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [offset, end]});
        offset = end;
    }
    let text = header.to_string();
    std::fs::write(path, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()).unwrap();
}

fn folder(config: Value, tensors: &[(&str, &str, &[u64])]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    write_safetensors(&folder.path().join("model.safetensors"), tensors);
    folder
}

/// Each tensor has its name, its parameters and its bytes.
fn gguf(architecture: &str, numbers: &[(&str, u32)], tensors: &[(&str, u64, usize)]) -> Vec<u8> {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let mut file = b"GGUF\x03\0\0\0".to_vec();
    file.extend((tensors.len() as u64).to_le_bytes());
    file.extend((numbers.len() as u64 + 1).to_le_bytes());
    file.extend([string("general.architecture"), vec![8, 0, 0, 0], string(architecture)].concat());
    for (key, number) in numbers {
        let key = if key.starts_with("general.") { (*key).to_owned() } else { format!("{architecture}.{key}") };
        file.extend([string(&key), vec![4, 0, 0, 0], number.to_le_bytes().to_vec()].concat());
    }
    let mut offset = 0;
    for (name, parameters, bytes) in tensors {
        file.extend([string(name), vec![1, 0, 0, 0], parameters.to_le_bytes().to_vec(), vec![0; 4]].concat());
        file.extend((offset as u64).to_le_bytes());
        offset += bytes;
    }
    file.resize(file.len().next_multiple_of(32) + offset, 0);
    file
}

fn gguf_facts(bytes: &[u8]) -> BTreeMap<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    facts_of(file.path())
}

#[test]
fn packed_weights_are_counted_one_by_one_and_their_scales_are_not() {
    // Each is a matrix of 128 × 64 weights.
    let awq: &[(&str, &str, &[u64])] =
        &[("a.qweight", "I32", &[128, 8]), ("a.qzeros", "I32", &[1, 8]), ("a.scales", "F16", &[1, 64])];
    let gptq: &[(&str, &str, &[u64])] = &[("a.qweight", "I32", &[32, 64]), ("a.g_idx", "I32", &[128])];
    let packed: &[(&str, &str, &[u64])] =
        &[("a.weight_packed", "I32", &[64, 16]), ("a.weight_scale", "F16", &[64, 1]), ("a.weight_shape", "I64", &[2])];
    let int8: &[(&str, &str, &[u64])] = &[("a.weight", "I8", &[64, 128]), ("a.weight_scale", "F16", &[64, 1])];
    let mxfp4: &[(&str, &str, &[u64])] = &[("a_blocks", "U8", &[64, 4, 16]), ("a_scales", "U8", &[64, 4])];
    let nf4: &[(&str, &str, &[u64])] = &[("a.weight", "U8", &[4096, 1]), ("a.weight.absmax", "F32", &[128])];
    let groups =
        |bits| json!({"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"num_bits": bits}}}});
    for (quantization, tensors, bytes) in [
        (json!({"quant_method": "awq", "bits": 4}), awq, 4096 + 32 + 128),
        (json!({"quant_method": "gptq", "bits": 8}), gptq, 8192 + 512),
        (groups(4), packed, 4096 + 128 + 16),
        (groups(8), int8, 8192 + 128),
        (json!({"quant_method": "mxfp4"}), mxfp4, 4096 + 256),
        (json!({"quant_method": "bitsandbytes", "load_in_4bit": true}), nf4, 4096 + 512),
    ] {
        let model = folder(json!({"quantization_config": quantization}), tensors);
        assert_eq!(sizes_of(model.path()), [8192, 8192, bytes].map(Some), "{quantization}");
    }
}

#[test]
fn weights_that_a_folder_holds_twice_count_once() {
    let model = folder(
        json!({"tie_word_embeddings": true}),
        &[("model.embed_tokens.weight", "BF16", &[100, 10]), ("lm_head.weight", "BF16", &[100, 10])],
    );
    write_safetensors(&model.path().join("consolidated.safetensors"), &[("tok_embeddings.weight", "BF16", &[100, 10])]);
    assert_eq!(sizes_of(model.path()), [Some(1000), Some(1000), None]);
    let index = json!({"weight_map": {"lm_head.weight": "model.safetensors"}});
    std::fs::write(model.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    write_safetensors(&model.path().join("adapter.safetensors"), &[("other", "BF16", &[7])]);
    assert_eq!(sizes_of(model.path())[0], Some(1000));
}

#[test]
fn a_token_reads_its_experts_and_neither_the_input_table_nor_other_modules() {
    let tensors: &[(&str, &str, &[u64])] = &[
        ("model.embed_tokens.weight", "BF16", &[1000]),
        ("lm_head.weight", "BF16", &[1000]),
        ("model.layers.0.mlp.shared_experts.up_proj.weight", "BF16", &[10]),
        ("model.layers.0.mlp.experts.gate_up_proj", "BF16", &[8, 100]),
        ("model.layers.1.eh_proj.weight", "BF16", &[50_000]),
        ("model.visual.blocks.0.weight", "BF16", &[70_000]),
    ];
    let config = json!({"text_config": {"num_hidden_layers": 1, "n_routed_experts": 8, "num_experts_per_tok": 2}});
    assert_eq!(sizes_of(folder(config, tensors).path()), [Some(2810), Some(1210), None]);
    let unknown_routing = folder(json!({"num_hidden_layers": 1}), tensors);
    assert_eq!(sizes_of(unknown_routing.path()), [Some(2810), None, None]);
}

#[test]
fn a_split_gguf_is_read_whole_or_has_no_size() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [1, 2].map(|part| folder.path().join(format!("m-0000{part}-of-00002.gguf")));
    let numbers = [("general.file_type", 38), ("expert_count", 32), ("expert_used_count", 4)];
    let tensors = [("token_embd.weight", 1000, 1024), ("blk.0.ffn_up_exps.weight", 6400, 3200)];
    std::fs::write(&first, gguf("gpt-oss", &numbers, &tensors)).unwrap();
    assert_eq!(sizes_of(&first), [None; 3]);
    std::fs::write(second, gguf("gpt-oss", &[], &[("output.weight", 1000, 1024)])).unwrap();
    assert_eq!(sizes_of(&first), [8400, 1800, 1424].map(Some));
    let facts = facts_of(&first);
    assert_eq!([&facts["precision"], &facts["experts"]], ["mxfp4_moe", "4 of 32"]);
}

#[test]
fn gguf_file_types_have_their_names() {
    for (number, name) in [(0, "f32"), (15, "q4_k_m"), (23, "iq3_xxs"), (32, "bf16"), (39, "nvfp4"), (42, "f8_e4m3")] {
        assert_eq!(gguf_facts(&gguf("llama", &[("general.file_type", number)], &[]))["precision"], name);
    }
    assert_eq!(gguf_facts(&gguf("llama", &[("general.file_type", 5)], &[]))["precision"], "GGUF file type 5");
}

#[test]
fn layers_are_known_in_both_formats() {
    for (config, attention) in [
        (json!({"sliding_window": null}), "full"),
        (json!({"sliding_window": 4096, "use_sliding_window": false}), "full"),
        (json!({"sliding_window": 262_144, "max_position_embeddings": 131_072}), "full"),
        (json!({"layer_types": ["attention"], "mamba_d_state": 128}), "full"),
        (json!({"text_config": {"sliding_window": 1024}}), "sliding window"),
        (json!({"layer_types": ["sliding_attention", "full_attention"]}), "sliding window"),
        (json!({"layer_types": ["linear_attention", "full_attention"]}), "recurrent"),
        (json!({"hybrid_override_pattern": "M-M*"}), "recurrent"),
    ] {
        assert_eq!(facts_of(folder(config.clone(), &[]).path())["attention"], attention, "{config}");
    }
    for (architecture, key, attention) in [
        ("llama", "block_count", "full"),
        ("phi3", "attention.sliding_window", "full"),
        ("gemma3", "attention.sliding_window", "sliding window"),
        ("llama4", "block_count", "sliding window"),
        ("qwen35", "ssm.conv_kernel", "recurrent"),
        ("lfm2", "shortconv.l_cache", "recurrent"),
    ] {
        assert_eq!(gguf_facts(&gguf(architecture, &[(key, 4)], &[]))["attention"], attention, "{architecture}");
    }
}

#[test]
fn a_file_of_another_size_than_the_engine_states_is_not_its_model() {
    let model = folder(json!({}), &[("a", "F32", &[1000])]);
    let mut facts = BTreeMap::from([("parameters".to_owned(), "5000".to_owned())]);
    add_facts(model.path(), &mut facts);
    assert_eq!(facts.len(), 1);
}

#[test]
fn a_hub_name_is_found_in_the_cache_if_it_has_one_revision() {
    let cache = tempfile::tempdir().unwrap();
    let snapshots = cache.path().join("models--acme--small/snapshots");
    std::fs::create_dir_all(snapshots.join("a")).unwrap();
    assert_eq!(only_snapshot(cache.path(), "acme/small"), Some(snapshots.join("a")));
    std::fs::create_dir(snapshots.join("b")).unwrap();
    assert_eq!(only_snapshot(cache.path(), "acme/small"), None);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_damaged_gguf_never_gives_more_bytes_than_it_has(at in 0..300_usize, byte: u8, length in 100..1400_usize) {
        let numbers = [("general.file_type", 1), ("general.alignment", 32), ("block_count", 1)];
        let mut file = gguf("llama", &numbers, &[("token_embd.weight", 256, 512), ("blk.0.a", 256, 512)]);
        file[at] = byte;
        file.truncate(length);
        let bytes = gguf_facts(&file).get("active_weight_bytes").map(|bytes| bytes.parse::<usize>().unwrap());
        prop_assert!(bytes <= Some(file.len()));
    }
}
