"""Writes one Llama-shaped model of random weights, as GGUF and as safetensors, with no library.

Each row of a tensor is a slice of one pool of random numbers, so writing is as fast as the disk.
"""

import json
import math
import os
import random
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

POOL_NUMBERS = 1 << 22
CONTEXT_TOKENS = 32768
ROPE_BASE = 500000.0
NORM_EPSILON = 1e-5
GGUF_ALIGNMENT = 32
# BF16 and F32.
GGUF_TYPE_BY_BYTES = {2: 30, 4: 0}


@dataclass(frozen=True)
class Shape:
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    is_bf16: bool = True

    @property
    def number_bytes(self) -> int:
        return 2 if self.is_bf16 else 4


# The layers of Llama 3.1 8B and Llama 3.2 1B. Not every CPU computes in BF16.
SHAPES = {
    "8b": Shape(width=4096, inner=14336, layers=32, heads=32, kv_heads=8),
    "1b": Shape(width=2048, inner=8192, layers=16, heads=32, kv_heads=8),
    "tiny": Shape(width=256, inner=512, layers=4, heads=4, kv_heads=2, is_bf16=False),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    gguf_name: str
    dimensions: tuple[int, ...]
    """Rows and columns, or only the length of a norm."""
    rotated_heads: int = 0

    @property
    def is_norm(self) -> bool:
        return len(self.dimensions) == 1


def tensors(shape: Shape, vocabulary: int) -> Iterator[Tensor]:
    width, inner = shape.width, shape.inner
    kv_width = width // shape.heads * shape.kv_heads
    yield Tensor("model.embed_tokens", "token_embd", (vocabulary, width))
    yield Tensor("model.norm", "output_norm", (width,))
    yield Tensor("lm_head", "output", (vocabulary, width))
    of_layer = [
        Tensor("input_layernorm", "attn_norm", (width,)),
        Tensor("self_attn.q_proj", "attn_q", (width, width), shape.heads),
        Tensor("self_attn.k_proj", "attn_k", (kv_width, width), shape.kv_heads),
        Tensor("self_attn.v_proj", "attn_v", (kv_width, width)),
        Tensor("self_attn.o_proj", "attn_output", (width, width)),
        Tensor("post_attention_layernorm", "ffn_norm", (width,)),
        Tensor("mlp.gate_proj", "ffn_gate", (inner, width)),
        Tensor("mlp.up_proj", "ffn_up", (inner, width)),
        Tensor("mlp.down_proj", "ffn_down", (width, inner)),
    ]
    for layer in range(shape.layers):
        for part in of_layer:
            names = f"model.layers.{layer}.{part.name}", f"blk.{layer}.{part.gguf_name}"
            yield Tensor(*names, part.dimensions, part.rotated_heads)


def random_pool(number_bytes: int) -> bytes:
    """Numbers of either sign from 0.002 to 0.03, which keeps a layer's output near its input."""
    source = random.Random(0)
    high_bytes = bytes([0x3B, 0x3C, 0xBB, 0xBC] * 64)
    pool = bytearray(source.randbytes(POOL_NUMBERS * number_bytes))
    pool[number_bytes - 1 :: number_bytes] = source.randbytes(POOL_NUMBERS).translate(high_bytes)
    return bytes(pool)


def text(value: str) -> bytes:
    encoded = value.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def gguf_value(value: object) -> tuple[int, bytes]:
    """GGUF's number for the value's type, and its bytes."""
    if isinstance(value, bool):
        return 7, struct.pack("<?", value)
    if isinstance(value, int):
        return 4, struct.pack("<I", value)
    if isinstance(value, float):
        return 6, struct.pack("<f", value)
    if isinstance(value, list) and isinstance(value[0], int):
        return 9, struct.pack(f"<IQ{len(value)}i", 5, len(value), *value)
    if isinstance(value, list):
        return 9, struct.pack("<IQ", 8, len(value)) + b"".join(map(text, value))
    return 8, text(str(value))


class RandomModel:
    def __init__(
        self, shape: Shape, tokenizer_folder: Path, before_tensor: Callable[[], None]
    ) -> None:
        """`before_tensor` may raise an exception to stop the writing."""
        self.before_tensor = before_tensor
        self.shape = shape
        self.tokenizer_folder = tokenizer_folder
        self.tokenizer = json.loads((tokenizer_folder / "tokenizer.json").read_bytes())
        self.settings = json.loads((tokenizer_folder / "tokenizer_config.json").read_bytes())
        self.vocabulary: dict[str, int] = self.tokenizer["model"]["vocab"]
        self.special = {token["id"] for token in self.tokenizer["added_tokens"]}
        # End tokens cut an answer short, and stray bytes fail it. "Ġ" is a space.
        self.unwanted = self.special | {
            index for word, index in self.vocabulary.items() if not word.replace("Ġ", "").isascii()
        }
        self.tensors = list(tensors(shape, len(self.vocabulary)))
        self.pool = memoryview(random_pool(shape.number_bytes))

    @property
    def weight_bytes(self) -> int:
        return sum(math.prod(each.dimensions) for each in self.tensors) * self.shape.number_bytes

    def number_bytes(self, tensor: Tensor, for_gguf: bool) -> int:
        """llama.cpp wants its norms in F32."""
        return 4 if for_gguf and tensor.is_norm else self.shape.number_bytes

    def rows(self, tensor: Tensor, for_gguf: bool) -> Iterator[bytes | memoryview]:
        size = self.number_bytes(tensor, for_gguf)
        if tensor.is_norm:
            # BF16 is the upper half of an F32.
            yield struct.pack("<f", 1)[-size:] * tensor.dimensions[0]
            return
        count, columns = tensor.dimensions
        for row in range(count):
            if for_gguf and tensor.rotated_heads:
                # llama.cpp rotates adjacent pairs, and Transformers the two halves of a head.
                head = count // tensor.rotated_heads
                row += row % head // 2 + row % 2 * head // 2 - row % head
            if tensor.name == "lm_head" and row in self.unwanted:
                yield bytes(columns * size)
            else:
                start = zlib.crc32(f"{tensor.name} {row}".encode()) % (POOL_NUMBERS - columns)
                yield self.pool[start * size : (start + columns) * size]

    def token_id(self, setting: str) -> int:
        return self.vocabulary[self.settings[setting]]

    def gguf_metadata(self) -> dict[str, object]:
        shape, merges = self.shape, self.tokenizer["model"]["merges"]
        normal, control = 1, 3
        return {
            "general.architecture": "llama",
            "general.name": "random",
            "general.file_type": 32 if shape.is_bf16 else 0,
            "llama.context_length": CONTEXT_TOKENS,
            "llama.embedding_length": shape.width,
            "llama.block_count": shape.layers,
            "llama.feed_forward_length": shape.inner,
            "llama.attention.head_count": shape.heads,
            "llama.attention.head_count_kv": shape.kv_heads,
            "llama.attention.layer_norm_rms_epsilon": NORM_EPSILON,
            "llama.rope.dimension_count": shape.width // shape.heads,
            "llama.rope.freq_base": ROPE_BASE,
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "smollm",
            "tokenizer.ggml.tokens": sorted(self.vocabulary, key=self.vocabulary.__getitem__),
            "tokenizer.ggml.token_type": [
                control if index in self.special else normal
                for index in range(len(self.vocabulary))
            ],
            "tokenizer.ggml.merges": [
                pair if isinstance(pair, str) else " ".join(pair) for pair in merges
            ],
            "tokenizer.ggml.bos_token_id": self.token_id("bos_token"),
            "tokenizer.ggml.eos_token_id": self.token_id("eos_token"),
            "tokenizer.ggml.add_bos_token": False,
            "tokenizer.chat_template": self.settings["chat_template"],
        }

    def write_gguf(self, path: Path) -> None:
        metadata = self.gguf_metadata()
        header = b"GGUF" + struct.pack("<IQQ", 3, len(self.tensors), len(metadata))
        for key, value in metadata.items():
            kind, encoded = gguf_value(value)
            header += text(key) + struct.pack("<I", kind) + encoded
        # Every width is a multiple of the alignment, so tensors need no padding.
        offset = 0
        for tensor in self.tensors:
            size = self.number_bytes(tensor, for_gguf=True)
            rank = len(tensor.dimensions)
            fields = rank, *reversed(tensor.dimensions), GGUF_TYPE_BY_BYTES[size], offset
            header += text(f"{tensor.gguf_name}.weight") + struct.pack(f"<I{rank}QIQ", *fields)
            offset += math.prod(tensor.dimensions) * size
        self.write(path, header + bytes(-len(header) % GGUF_ALIGNMENT), for_gguf=True)

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": self.shape.width,
            "intermediate_size": self.shape.inner,
            "num_hidden_layers": self.shape.layers,
            "num_attention_heads": self.shape.heads,
            "num_key_value_heads": self.shape.kv_heads,
            "max_position_embeddings": CONTEXT_TOKENS,
            "rms_norm_eps": NORM_EPSILON,
            "rope_theta": ROPE_BASE,
            "vocab_size": len(self.vocabulary),
            "bos_token_id": self.token_id("bos_token"),
            "eos_token_id": self.token_id("eos_token"),
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16" if self.shape.is_bf16 else "float32",
        }

    def write_safetensors(self, folder: Path) -> None:
        shutil.copytree(self.tokenizer_folder, folder, dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config(), indent=1))
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for tensor in self.tensors:
            end = offset + math.prod(tensor.dimensions) * self.shape.number_bytes
            entries[f"{tensor.name}.weight"] = {
                "dtype": "BF16" if self.shape.is_bf16 else "F32",
                "shape": tensor.dimensions,
                "data_offsets": [offset, end],
            }
            offset = end
        header = json.dumps(entries)
        padded = header + " " * (-len(header) % 8)
        self.write(folder / "model.safetensors", text(padded), for_gguf=False)

    def write(self, path: Path, header: bytes, for_gguf: bool) -> None:
        """The file appears only once it is whole. An interrupted call is continued."""
        draft = path.with_suffix(".draft")
        draft.touch()
        written = draft.stat().st_size
        with draft.open("r+b", buffering=1 << 24) as file:
            file.write(header)
            for tensor in self.tensors:
                size = math.prod(tensor.dimensions) * self.number_bytes(tensor, for_gguf)
                if file.tell() + size <= written:
                    file.seek(size, os.SEEK_CUR)
                else:
                    self.before_tensor()
                    file.writelines(self.rows(tensor, for_gguf))
        draft.replace(path)
