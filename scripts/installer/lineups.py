"""Writes a lineup for each model. It holds only what abreast's engine files do not add."""

import json
from pathlib import Path

import cpus
import models
from cache import Cache
from engines import VLLM_ENV, Engine

Value = str | list[str] | dict[str, str]

KV_TOKENS = 16384
# smol's keys and values in F32: 30 layers of 3 heads of 64.
KV_BYTES_PER_TOKEN = 2 * 4 * 30 * 3 * 64
# vLLM keeps one block of up to 128 tokens for itself.
KV_BYTES = (KV_TOKENS + 2 * 128) * KV_BYTES_PER_TOKEN

HEADER = f"""\
# Written anew by each run of abreast's scripts. To change it, change a copy.
kv_tokens = {KV_TOKENS}
"""


def write(cache: Cache, llama: Engine, vllm: Engine, prefix: str = "") -> dict[str, Path]:
    """Each model's lineup, by the model's name."""
    folder = cache.get(models.MODELS)
    first, second = cpus.halves()
    return {
        name: cache.write(
            f"{prefix}{name}.toml",
            HEADER
            + llama_entry(llama, folder / f"{name}-f32.gguf", first)
            + vllm_entry(vllm, folder / name, second),
        )
        for name in models.NAMES
    }


def llama_entry(engine: Engine, model: Path, share: cpus.Share) -> str:
    args = ["-t", str(share.threads)]
    if engine.is_ours:
        # conda-forge builds without AVX, which makes every 16-bit path slow.
        args += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    return entry("llama.cpp", engine, model, share, args, {})


def vllm_entry(engine: Engine, model: Path, share: cpus.Share) -> str:
    args = []
    # Left to itself, a CPU build binds its threads to cores of its own choosing.
    env = {"OMP_NUM_THREADS": str(share.threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if engine.is_ours:
        args = ["--dtype", "float32", "--kv-cache-memory-bytes", str(KV_BYTES), "--enforce-eager"]
        env |= VLLM_ENV
    return entry("vllm", engine, model, share, args, env)


def entry(
    kind: str, engine: Engine, model: Path, share: cpus.Share, args: list[str], env: dict[str, str]
) -> str:
    fields: dict[str, Value] = {
        "name": kind,
        "kind": kind,
        "model": str(model),
        "command": [str(engine.program)],
        "args": args,
        "env": env,
    }
    if share.cpus:
        fields["cpus"] = ",".join(map(str, share.cpus))
    return "\n[[engine]]\n" + "".join(f"{key} = {toml(value)}\n" for key, value in fields.items())


def toml(value: Value) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{key} = {toml(text)}" for key, text in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    # JSON's strings, and lists of them, are also TOML's.
    return json.dumps(value, ensure_ascii=False)
