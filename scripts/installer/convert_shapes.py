"""Writes four tiny models with random weights, each as safetensors and as GGUF, without PyTorch.

They have the shapes that change what a KV cache holds and what a token reads: sliding (Gemma 3),
hybrid (Granite 4 with Mamba-2 layers), moe (Qwen3-MoE) and quantized (Llama, as AWQ and as Q4_0).
The two files of a model have the same layers and sizes, and do not write the same text.
usage: convert_shapes.py TINY_MODEL FOLDER
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import convert

Arrays = dict[str, NDArray[Any]]

WIDTH, INNER, HEAD, HEADS = 128, 256, 64, 2
CONTEXT = 32768
WINDOW = 128
EXPERTS, EXPERTS_USED = 8, 2
# A Mamba layer's state is larger than a block of 128 tokens, so vLLM raises its block size.
STATE, CONVOLUTION, MAMBA_INNER, MAMBA_HEADS = 128, 4, 2 * WIDTH, 4
AWQ_GROUP = 128

RANDOM = np.random.default_rng(0)


def random(*shape: int) -> NDArray[np.float32]:
    return RANDOM.standard_normal(shape, np.float32) * np.float32(0.2)


def ones(*shape: int) -> NDArray[np.float32]:
    return np.ones(shape, np.float32)


class Model:
    """Collects each tensor under its name in both formats, and then writes both."""

    def __init__(self, tokenizer: Path, folder: Path, architecture: str, layers: int) -> None:
        self.folder = folder
        self.layers = layers
        folder.mkdir()
        for name in convert.SMALL_FILES:
            shutil.copyfile(tokenizer / name, folder / name)
        dense = convert.read_json(tokenizer / "config.json")
        kept = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id", "rms_norm_eps")
        self.config: dict[str, Any] = {key: dense[key] for key in kept} | {
            "hidden_size": WIDTH,
            "intermediate_size": INNER,
            "num_hidden_layers": layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": 1,
            "max_position_embeddings": CONTEXT,
            "rope_theta": dense["rope_theta"],
            "tie_word_embeddings": True,
            "torch_dtype": "float32",
        }
        self.gguf = gguf.GGUFWriter(f"{folder}.gguf", architecture)
        self.gguf.add_name(folder.name)
        convert.add_tokenizer(self.gguf, folder)
        self.safetensors: Arrays = {}
        self.embedding = random(dense["vocab_size"], WIDTH) * np.float32(0.1)
        self.embedding[convert.unwanted_tokens(tokenizer)] = 0
        self.add("model.embed_tokens.weight", "token_embd.weight", self.embedding)
        self.add("model.norm.weight", "output_norm.weight", ones(WIDTH))

    def add(self, name: str, gguf_name: str, array: NDArray[np.float32]) -> None:
        self.safetensors[name] = array
        self.gguf.add_tensor(gguf_name, array)

    def add_weight(self, layer: int, name: str, gguf_name: str, array: NDArray[np.float32]) -> None:
        self.add(f"model.layers.{layer}.{name}.weight", f"blk.{layer}.{gguf_name}.weight", array)

    def add_norms(self, layer: int, before_mlp: str = "post_attention_layernorm") -> None:
        self.add_weight(layer, "input_layernorm", "attn_norm", ones(WIDTH))
        self.add_weight(layer, before_mlp, "ffn_norm", ones(WIDTH))

    def add_attention(self, layer: int) -> None:
        self.add_weight(layer, "self_attn.q_proj", "attn_q", random(WIDTH, WIDTH))
        self.add_weight(layer, "self_attn.k_proj", "attn_k", random(HEAD, WIDTH))
        self.add_weight(layer, "self_attn.v_proj", "attn_v", random(HEAD, WIDTH))
        self.add_weight(layer, "self_attn.o_proj", "attn_output", random(WIDTH, WIDTH))

    def add_head_norms(self, layer: int) -> None:
        self.add_weight(layer, "self_attn.q_norm", "attn_q_norm", ones(HEAD))
        self.add_weight(layer, "self_attn.k_norm", "attn_k_norm", ones(HEAD))

    def add_mlp(self, layer: int) -> None:
        self.add_weight(layer, "mlp.gate_proj", "ffn_gate", random(INNER, WIDTH))
        self.add_weight(layer, "mlp.up_proj", "ffn_up", random(INNER, WIDTH))
        self.add_weight(layer, "mlp.down_proj", "ffn_down", random(WIDTH, INNER))

    def write(
        self,
        config: dict[str, Any],
        kv_heads: int | list[int] = 1,
        file_type: gguf.LlamaFileType = gguf.LlamaFileType.ALL_F32,
    ) -> None:
        (self.folder / "config.json").write_text(json.dumps(self.config | config, indent=1))
        convert.write_safetensors(self.folder / convert.WEIGHTS, self.safetensors)
        convert.add_architecture(self.gguf, self.config, kv_heads, file_type)
        convert.finish_gguf(self.gguf)


def write_sliding(tokenizer: Path, folder: Path) -> None:
    model = Model(tokenizer, folder, "gemma3", layers=6)
    for layer in range(model.layers):
        model.add_norms(layer, before_mlp="pre_feedforward_layernorm")
        model.add_weight(layer, "post_attention_layernorm", "post_attention_norm", ones(WIDTH))
        model.add_weight(layer, "post_feedforward_layernorm", "post_ffw_norm", ones(WIDTH))
        model.add_attention(layer)
        model.add_head_norms(layer)
        model.add_mlp(layer)
    model.gguf.add_sliding_window(WINDOW)
    model.write(
        {
            "architectures": ["Gemma3ForCausalLM"],
            "model_type": "gemma3_text",
            "head_dim": HEAD,
            "query_pre_attn_scalar": HEAD,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        }
    )


def add_mamba(model: Model, layer: int) -> None:
    name, gguf_name = f"model.layers.{layer}.mamba", f"blk.{layer}.ssm"
    channels = MAMBA_INNER + 2 * STATE
    projected = MAMBA_INNER + channels + MAMBA_HEADS
    model.add_weight(layer, "mamba.in_proj", "ssm_in", random(projected, WIDTH))
    model.add_weight(layer, "mamba.out_proj", "ssm_out", random(WIDTH, MAMBA_INNER))
    model.add(f"{name}.conv1d.bias", f"{gguf_name}_conv1d.bias", random(channels))
    model.add(f"{name}.dt_bias", f"{gguf_name}_dt.bias", random(MAMBA_HEADS))
    kernel, decay = random(channels, CONVOLUTION), random(MAMBA_HEADS)
    model.safetensors |= {
        f"{name}.conv1d.weight": kernel.reshape(channels, 1, CONVOLUTION),
        f"{name}.A_log": decay,
        f"{name}.D": ones(MAMBA_HEADS),
        f"{name}.norm.weight": ones(MAMBA_INNER),
    }
    model.gguf.add_tensor(f"{gguf_name}_conv1d.weight", kernel)
    model.gguf.add_tensor(f"{gguf_name}_a", -np.exp(decay).reshape(MAMBA_HEADS, 1))
    model.gguf.add_tensor(f"{gguf_name}_d", ones(MAMBA_HEADS, 1))
    model.gguf.add_tensor(f"{gguf_name}_norm.weight", ones(1, MAMBA_INNER))


def write_hybrid(tokenizer: Path, folder: Path) -> None:
    layer_types = ["mamba", "mamba", "attention"]
    model = Model(tokenizer, folder, "granitehybrid", len(layer_types))
    for layer, layer_type in enumerate(layer_types):
        model.add_norms(layer)
        if layer_type == "mamba":
            add_mamba(model, layer)
        else:
            model.add_attention(layer)
        gate, up = random(INNER, WIDTH), random(INNER, WIDTH)
        fused = np.concatenate([gate, up])
        model.safetensors[f"model.layers.{layer}.shared_mlp.input_linear.weight"] = fused
        model.gguf.add_tensor(f"blk.{layer}.ffn_gate.weight", gate)
        model.gguf.add_tensor(f"blk.{layer}.ffn_up.weight", up)
        model.add_weight(layer, "shared_mlp.output_linear", "ffn_down", random(WIDTH, INNER))
    model.gguf.add_ssm_conv_kernel(CONVOLUTION)
    model.gguf.add_ssm_inner_size(MAMBA_INNER)
    model.gguf.add_ssm_state_size(STATE)
    model.gguf.add_ssm_time_step_rank(MAMBA_HEADS)
    model.gguf.add_ssm_group_count(1)
    model.gguf.add_logit_scale(1.0)
    config = {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "layer_types": layer_types,
        "position_embedding_type": "rope",
        "attention_multiplier": HEAD**-0.5,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": INNER,
        "mamba_n_heads": MAMBA_HEADS,
        "mamba_d_head": MAMBA_INNER // MAMBA_HEADS,
        "mamba_d_state": STATE,
        "mamba_d_conv": CONVOLUTION,
        "mamba_n_groups": 1,
        "mamba_expand": 2,
    }
    # llama.cpp takes a layer without KV heads as recurrent.
    model.write(config, kv_heads=[int(kind == "attention") for kind in layer_types])


def write_moe(tokenizer: Path, folder: Path) -> None:
    model = Model(tokenizer, folder, "qwen3moe", layers=2)
    model.add("lm_head.weight", "output.weight", model.embedding)
    shapes = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
    for layer in range(model.layers):
        model.add_norms(layer)
        model.add_attention(layer)
        model.add_head_norms(layer)
        model.add_weight(layer, "mlp.gate", "ffn_gate_inp", random(EXPERTS, WIDTH))
        for part, shape in shapes.items():
            experts = random(EXPERTS, *shape)
            model.gguf.add_tensor(f"blk.{layer}.ffn_{part}_exps.weight", experts)
            for number, expert in enumerate(experts):
                name = f"model.layers.{layer}.mlp.experts.{number}.{part}_proj.weight"
                model.safetensors[name] = expert
    model.gguf.add_expert_count(EXPERTS)
    model.gguf.add_expert_used_count(EXPERTS_USED)
    model.gguf.add_expert_feed_forward_length(INNER)
    model.write(
        {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "head_dim": HEAD,
            "num_experts": EXPERTS,
            "num_experts_per_tok": EXPERTS_USED,
            "moe_intermediate_size": INNER,
            "norm_topk_prob": True,
            "tie_word_embeddings": False,
        }
    )


class QuantizedModel(Model):
    """Its layers' matrices have four bits a weight."""

    def add_weight(self, layer: int, name: str, gguf_name: str, array: NDArray[np.float32]) -> None:
        if array.ndim == 1:
            super().add_weight(layer, name, gguf_name, array)
            return
        kind = gguf.GGMLQuantizationType.Q4_0
        blocks = gguf.quants.quantize(array, kind)
        self.gguf.add_tensor(f"blk.{layer}.{gguf_name}.weight", blocks, raw_dtype=kind)
        outputs, inputs = array.shape
        groups = inputs // AWQ_GROUP
        # AWQ packs eight weights into an int32. Each is a random nibble, and the zero point is 8.
        packed = RANDOM.integers(0, 2**32, (inputs, outputs // 8), np.uint32)
        zeros = np.full((groups, outputs // 8), 0x88888888, np.uint32)
        prefix = f"model.layers.{layer}.{name}"
        self.safetensors |= {
            f"{prefix}.qweight": packed.view(np.int32),
            f"{prefix}.qzeros": zeros.view(np.int32),
            f"{prefix}.scales": np.full((groups, outputs), 0.04, np.float16),
        }


def write_quantized(tokenizer: Path, folder: Path) -> None:
    model = QuantizedModel(tokenizer, folder, "llama", layers=4)
    for layer in range(model.layers):
        model.add_norms(layer)
        model.add_attention(layer)
        model.add_mlp(layer)
    for name, array in model.safetensors.items():
        if array.dtype == np.float32:
            model.safetensors[name] = array.astype(np.float16)
    awq = {"bits": 4, "group_size": AWQ_GROUP, "zero_point": True, "version": "gemm"}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "float16",
        "quantization_config": {"quant_method": "awq", **awq},
    }
    model.write(config, file_type=gguf.LlamaFileType.MOSTLY_Q4_0)


if __name__ == "__main__":
    tiny, out = Path(sys.argv[1]), Path(sys.argv[2])
    write_sliding(tiny, out / "sliding")
    write_hybrid(tiny, out / "hybrid")
    write_moe(tiny, out / "moe")
    write_quantized(tiny, out / "quantized")
