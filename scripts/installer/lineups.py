"""Writes a lineup for each model. It holds only what abreast's engine files do not add."""

import hashlib
import json
from pathlib import Path

import cpus
import models
from cache import Cache
from engines import VLLM_ENV, Engine, Origin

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


def write(
    cache: Cache, llama: Engine, vllm: Engine, *, eager: bool, prefix: str = ""
) -> dict[str, Path]:
    """Each model's lineup, by the model's name. `eager` keeps our vLLM from compiling the model."""
    folder = cache.get(models.MODELS)
    kernels = None if eager else kernel_folder(cache)
    first, second = cpus.halves()
    return {
        name: cache.write(
            f"{prefix}{name}.toml",
            HEADER
            + llama_entry(llama, folder / f"{name}-f32.gguf", first)
            + vllm_entry(vllm, folder / name, second, kernels),
        )
        for name in models.NAMES
    }


def kernel_folder(cache: Cache) -> Path:
    """Where PyTorch keeps the code that it compiles, which suits only this kind of CPU."""
    return cache.root / "vllm-kernels" / hashlib.sha256(cpus.features().encode()).hexdigest()[:8]


def llama_entry(engine: Engine, model: Path, share: cpus.Share) -> str:
    args = ["-t", str(share.threads)]
    if engine.origin is Origin.PREBUILT:
        # conda-forge builds without AVX, which makes every 16-bit path slow.
        args += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    return entry("llama.cpp", engine, model, share, args, {})


def vllm_entry(engine: Engine, model: Path, share: cpus.Share, kernels: Path | None) -> str:
    args = []
    # Left to itself, a CPU build binds its threads to cores of its own choosing.
    env = {"OMP_NUM_THREADS": str(share.threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if engine.origin is Origin.PREBUILT:
        # With the block size given, abreast needs no extra launch to learn it.
        args = ["--dtype", "float32", "--block-size", "32"]
        args += ["--kv-cache-memory-bytes", str(KV_BYTES)]
        env |= VLLM_ENV
        if kernels is None:
            args.append("--enforce-eager")
        else:
            # vLLM's own cache fails to load on CPUs, and is per context length. PyTorch's works.
            env |= {"VLLM_USE_AOT_COMPILE": "0", "TORCHINDUCTOR_CACHE_DIR": str(kernels)}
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
