//! Operators from planted nodes and profiles, by the rules of the built-in engine files.

use super::ggml::{Node, Shape};
use super::rules::{Classifier, OperatorRules};
use super::torch::Event;
use super::work::AttentionLoad;
use super::{flatten, ggml, torch};
use crate::model::OperatorClass::{self, *};
use crate::model::{Operator, Span};
use crate::time::Nanos;

fn rules(engine_file: &str) -> OperatorRules {
    toml::from_str::<toml::Table>(engine_file).unwrap()["probes"]["operators"].clone().try_into().unwrap()
}

/// Each request's tokens and position.
fn batch(requests: &[(u32, u32)]) -> Span {
    let (tokens, positions) = requests.iter().copied().unzip();
    Span { tokens, positions, ..Span::default() }
}

fn floats(elements: [u32; 4]) -> Shape {
    Shape { elements: elements.map(f64::from), bytes: 4.0 * f64::from(elements.iter().product::<u32>()) }
}

fn node(op: &str, name: &str, source_name: &str, shapes: &[[u32; 4]]) -> Node {
    let shape = |at: usize| shapes.get(at).copied().map(floats).unwrap_or_default();
    let (op, name, source_name) = (op.into(), name.into(), source_name.into());
    Node { op, name, source_name, result: shape(0), sources: [1, 2, 3, 4].map(shape), ..Node::default() }
}

fn of_nodes(nodes: &[Node], batch: &Span) -> Vec<Operator> {
    let rules = rules(include_str!("../../../engines/llama.cpp.toml"));
    ggml::operators(nodes, batch, &Classifier::new(&rules).unwrap())
}

fn event(name: &str, start: i64, end: i64) -> Event {
    Event { name: name.into(), start: Nanos(start), end: Nanos(end), ..Event::default() }
}

fn with_floats(event: Event, shapes: &[&[f64]]) -> Event {
    Event {
        shapes: shapes.iter().map(|shape| shape.to_vec()).collect(),
        types: vec!["float".into(); shapes.len()],
        ..event
    }
}

fn of_events(events: &[Event]) -> Vec<Operator> {
    let rules = rules(include_str!("../../../engines/vllm.toml"));
    flatten::operators(events, &batch(&[(1, 99)]), &Classifier::new(&rules).unwrap())
}

fn classes_and_layers(operators: &[Operator]) -> Vec<(OperatorClass, Option<u32>)> {
    operators.iter().map(|operator| (operator.class, operator.layer)).collect()
}

#[test]
fn ggml_nodes_get_their_classes_and_layers_from_their_names() {
    let expected = [
        ("GET_ROWS", "embd", "token_embd.weight", Embedding, None),
        ("MUL", "attn_norm-0", "norm-0", Norm, Some(0)),
        ("MUL_MAT", "node_5", "blk.0.attn_q.weight", Matmul, Some(0)),
        ("SET_ROWS", "cache_k_l0 (view)", "Kcur-0 (view)", KvCache, Some(0)),
        ("MUL_MAT", "kq-0", "cache_k_l0 (view) (permuted)", Attention, Some(0)),
        ("CPY", "cache_v_l0 (view) (permuted) (copy)", "cache_v_l0 (view) (permuted)", Attention, Some(0)),
        ("SILU", "node_9", "node_8", Elementwise, Some(0)),
        ("SSM_SCAN", "node_40", "cache_s_l1 (reshaped)", Attention, Some(1)),
        ("MUL_MAT", "ffn_moe_logits-1", "blk.1.ffn_gate_inp.weight", Routing, Some(1)),
        ("MUL_MAT_ID", "ffn_moe_up-1", "blk.1.ffn_up_exps.weight", Matmul, Some(1)),
        ("RMS_NORM", "norm", "l_out-1", Norm, None),
        ("NEW_OP", "node_77", "norm", Other, None),
    ];
    let nodes = expected.map(|(op, name, source, ..)| node(op, name, source, &[]));
    let operators = of_nodes(&nodes, &batch(&[(1, 0)]));
    assert_eq!(classes_and_layers(&operators), expected.map(|(.., class, layer)| (class, layer)));
    assert_eq!([1, 2, 3].map(|at| &*operators[at].name), ["MUL attn_norm", "MUL_MAT attn_q", "SET_ROWS cache_k"]);
    assert!(operators.iter().all(|operator| operator.flops.is_none()), "their shapes were not read");
}

#[test]
fn ggml_shapes_give_what_is_computed_and_read_and_not_what_is_padding() {
    let nodes = [
        node("MUL_MAT", "up-0", "", &[[30, 2, 1, 1], [10, 30, 1, 1], [10, 2, 1, 1]]),
        // One token, and 2 of 8 experts.
        node("MUL_MAT_ID", "up-0", "", &[[30, 2, 1, 1], [10, 30, 8, 1], [10, 1, 1, 1], [2, 1, 1, 1]]),
        // Two queries with 4 heads of 8, and a cache of 256 with one head, of which they attend to 10 and 30.
        node("FLASH_ATTN_EXT", "", "", &[[8, 4, 2, 1], [8, 2, 4, 1], [8, 256, 1, 1], [8, 256, 1, 1]]),
    ];
    let operators = of_nodes(&nodes, &batch(&[(1, 9), (1, 29)]));
    let work: Vec<_> =
        operators.iter().map(|operator| (operator.flops.unwrap(), operator.bytes.unwrap() / 4)).collect();
    assert_eq!(work, [(1200, 60 + 300 + 20), (1200, 60 + 600 + 10 + 2), (2 * 16 * 4 * 40, 64 + 64 + 2 * 8 * 40)]);
}

#[test]
fn attention_counts_the_keys_before_each_token_and_inside_its_window() {
    let load = |window| AttentionLoad::of(&batch(&[(4, 1)]), window).map(|load| (load.pairs, load.keys));
    assert_eq!(load(f64::INFINITY), Some((2.0 + 3.0 + 4.0 + 5.0, 5.0)));
    assert_eq!(load(3.0), Some((2.0 + 3.0 + 3.0 + 3.0, 5.0)));
    assert_eq!(load(1.0), Some((4.0, 4.0)));
}

#[test]
fn a_module_with_a_rule_is_one_operator_and_the_python_around_it_is_none() {
    let operators = of_events(&[
        event("nn.Module Gemma3DecoderLayer model.layers.3", 0, 100),
        event("nn.Module RMSNorm model.layers.3.input_layernorm", 5, 15),
        event("aten::mul", 6, 8),
        event("nn.Module QKVParallelLinear model.layers.3.self_attn.qkv_proj", 20, 40),
        with_floats(event("_C::onednn_mm", 25, 39), &[&[1.0, 30.0], &[1.0, 10.0]]),
        // All layers share it, so it has the first one's path.
        event("nn.Module RotaryEmbedding model.layers.0.self_attn.rotary_emb", 41, 45),
        event("nn.Module Attention model.layers.3.self_attn.attn", 50, 90),
        event("vllm::unified_kv_cache_update", 50, 60),
        with_floats(event("vllm::unified_attention_with_output", 65, 90), &[&[1.0, 4.0, 8.0], &[1.0, 1.0, 8.0]]),
    ]);
    let seen: Vec<_> =
        operators.iter().map(|row| (&*row.name, row.class, row.duration().as_micros(), row.flops)).collect();
    let expected = [
        ("RMSNorm", Norm, 0.010, None),
        ("QKVParallelLinear _C::onednn_mm", Matmul, 0.020, Some(600)),
        ("RotaryEmbedding", Elementwise, 0.004, None),
        ("vllm::unified_kv_cache_update", KvCache, 0.010, None),
        ("Attention", Attention, 0.005, None),
        ("vllm::unified_attention_with_output", Attention, 0.025, Some(4 * 8 * 4 * 100)),
    ];
    assert_eq!(seen, expected);
    assert!(operators.iter().all(|operator| operator.layer == Some(3)));
}

#[test]
fn kernels_of_a_cuda_graph_get_their_classes_from_their_names_and_their_layers_by_counting() {
    let layer = [
        ("void vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>(c10::BFloat16*)", Norm),
        ("nvjet_tst_128x8_64x12_4x1_v_bz_TNT", Matmul),
        ("_grouped_gemma_rmsnorm_kernel", Norm),
        ("triton_poi_fused_cat_3", Elementwise),
        ("void vllm::reshape_and_cache_flash_kernel<__nv_bfloat16>(__nv_bfloat16 const*)", KvCache),
        ("void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<>>>()", Attention),
        ("void vllm::moe::topkGating<8, 8, 4>(float const*)", Routing),
        ("fused_moe_kernel", Matmul),
    ];
    let in_layer = |number| layer.map(|(name, class)| (name, class, Some(number)));
    let ends = [("Memcpy HtoD (Pinned -> Device)", Copy, None), ("sm90_xmma_gemm_bf16bf16_bf16f32", Matmul, None)];
    let embedding = ("void at::native::indexSelectSmallIndex<c10::BFloat16>()", Embedding, None);
    let expected = [&[ends[0], embedding][..], &in_layer(0), &in_layer(1), &ends[1..]].concat();
    let kernel = |((name, ..), start): (&(&str, _, _), i64)| Event { on_device: true, ..event(name, start, start + 1) };
    let operators = of_events(&expected.iter().zip(0..).map(kernel).collect::<Vec<_>>());
    assert_eq!(
        classes_and_layers(&operators),
        Vec::from_iter(expected.iter().map(|(_, class, layer)| (*class, *layer)))
    );
}

#[test]
fn a_kernel_that_no_rule_knows_has_the_class_and_the_work_of_its_operator() {
    let operators = of_events(&[
        event("nn.Module RowParallelLinear model.layers.7.mlp.down_proj", 0, 10),
        Event { id: 5, ..with_floats(event("aten::mm", 1, 9), &[&[2.0, 10.0], &[10.0, 30.0]]) },
        Event { on_device: true, launched_by: 5, ..event("unheard_of", 20, 50) },
        Event { on_device: true, launched_by: 5, ..event("its_reduction", 50, 52) },
    ]);
    assert_eq!(classes_and_layers(&operators), [(Matmul, Some(7)); 2]);
    assert_eq!([operators[0].flops, operators[1].flops], [Some(1200), None]);
}

#[test]
fn a_step_whose_profile_was_cut_off_is_still_known_as_sampled() {
    let steps = torch::parse(
        b"{\"step\":{\"start\":1,\"end\":9,\"running\":5}}\n{\"events\":{\"start\":1,\"events\":[[\"a\",2",
    );
    assert!(matches!(&steps[..], [(times, events)] if times.end == Nanos(9) && events.is_empty()));
}

#[test]
fn a_pattern_that_cannot_work_says_why() {
    for (table, expected) in
        [("layer = ['-\\d+']\nrule = []", "needs a group"), ("layer = ['(']\nrule = []", "`(` is not")]
    {
        let problem = toml::from_str::<OperatorRules>(table).unwrap().validate().unwrap_err();
        assert!(problem.contains(expected), "{problem}");
    }
}
