"""Writes two models into a folder, each as safetensors and as F32 GGUF, without PyTorch.

smol is SmolLM2-135M-Instruct. tiny is two layers of random weights behind the same tokenizer.
usage: convert.py FOLDER
"""

import hashlib
import json
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

Weights = dict[str, NDArray[np.float32]]

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
WEIGHTS = "model.safetensors"
WEIGHTS_SHA256 = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


def read_json(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(path.read_bytes())
    return content


def download(smol: Path) -> None:
    for name in (*SMALL_FILES, WEIGHTS):
        hf_hub_download(REPOSITORY, name, revision=REVISION, local_dir=smol)
    if hashlib.sha256((smol / WEIGHTS).read_bytes()).hexdigest() != WEIGHTS_SHA256:
        sys.exit(f"hash mismatch: {smol / WEIGHTS}")


def read_bf16_safetensors(path: Path) -> Weights:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = memoryview(file.read())
    header.pop("__metadata__", None)
    weights: Weights = {}
    for name, tensor in header.items():
        start, end = tensor["data_offsets"]
        # NumPy has no BF16, which is the upper half of an F32.
        bits = np.frombuffer(data[start:end], "<u2").astype(np.uint32) << 16
        weights[name] = bits.view(np.float32).reshape(tensor["shape"])
    return weights


def write_safetensors(path: Path, weights: Mapping[str, NDArray[Any]]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, array in weights.items():
        span = [offset, offset + array.nbytes]
        dtype = f"{array.dtype.kind.upper()}{array.itemsize * 8}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = b"".join(array.tobytes() for array in weights.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def unwanted_tokens(model: Path) -> list[int]:
    """End tokens cut an answer short, and stray bytes make some llama.cpp builds fail it."""
    tokenizer = read_json(model / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"].items()
    # "Ġ" is how a byte-level vocabulary spells a space.
    not_ascii = [index for text, index in vocabulary if not text.replace("Ġ", " ").isascii()]
    return not_ascii + [token["id"] for token in tokenizer["added_tokens"]]


def write_tiny(smol: Path, tiny: Path) -> Weights:
    width, inner, head, layers = 128, 256, 64, 2
    tiny.mkdir()
    for name in SMALL_FILES:
        shutil.copyfile(smol / name, tiny / name)
    config: dict[str, Any] = read_json(smol / "config.json") | {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": width // head,
        "num_key_value_heads": 1,
        "max_position_embeddings": 32768,
        "torch_dtype": "float32",
    }
    (tiny / "config.json").write_text(json.dumps(config, indent=1))

    random = np.random.default_rng(0)
    ones = np.ones(width, np.float32)
    embedding = random.standard_normal((config["vocab_size"], width), np.float32) * 0.02
    # The output layer is tied to this table, so greedy decoding never picks a zeroed row.
    embedding[unwanted_tokens(smol)] = 0
    weights: Weights = {"model.embed_tokens.weight": embedding, "model.norm.weight": ones}
    shapes = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (head, width),
        "self_attn.v_proj": (head, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        for name, shape in shapes.items():
            weights[f"{prefix}.{name}.weight"] = random.standard_normal(shape, np.float32) * 0.2
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{prefix}.{name}.weight"] = ones
    write_safetensors(tiny / WEIGHTS, weights)
    return weights


def add_architecture(
    out: gguf.GGUFWriter,
    config: dict[str, Any],
    kv_heads: int | list[int],
    file_type: gguf.LlamaFileType,
) -> None:
    out.add_file_type(file_type)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(kv_heads)
    out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(out: gguf.GGUFWriter, model: Path) -> None:
    tokenizer = read_json(model / "tokenizer.json")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    types = [gguf.TokenType.NORMAL] * len(vocabulary)
    for token in tokenizer["added_tokens"]:
        if token["special"]:
            types[token["id"]] = gguf.TokenType.CONTROL
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(vocabulary, key=vocabulary.get))
    out.add_token_types(types)
    out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    out.add_add_bos_token(False)
    out.add_chat_template(read_json(model / "tokenizer_config.json")["chat_template"])


def pair_halves(array: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """llama.cpp rotates adjacent pairs, where Transformers rotates the two halves of a head."""
    return array.reshape(heads, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)


def write_gguf(model: Path, weights: Weights) -> None:
    config = read_json(model / "config.json")
    out = gguf.GGUFWriter(f"{model}-f32.gguf", "llama")
    out.add_name(model.name)
    add_architecture(out, config, config["num_key_value_heads"], gguf.LlamaFileType.ALL_F32)
    add_tokenizer(out, model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in weights.items():
        if "q_proj" in name:
            array = pair_halves(array, config["num_attention_heads"])
        elif "k_proj" in name:
            array = pair_halves(array, config["num_key_value_heads"])
        out.add_tensor(names[name.removesuffix(".weight")] + ".weight", array)
    finish_gguf(out)


def finish_gguf(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    smol, tiny = Path(sys.argv[1], "smol"), Path(sys.argv[1], "tiny")
    download(smol)
    write_gguf(smol, read_bf16_safetensors(smol / WEIGHTS))
    write_gguf(tiny, write_tiny(smol, tiny))
