"""Lineups of the bundle's engines. On a GPU they have the flags of the project's own GPU lineup."""

import json
import re
from pathlib import Path

from gpu_session import BUNDLE, Session, StageError

KV_TOKENS = 32768
PRICE_PER_HOUR = 3.6

# CPU builds of vLLM size their cache in bytes. This is more than the tiny model needs.
VLLM_CPU_ARGS = ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", str(1 << 28)]
VLLM_ENV = 'env = { HF_HUB_OFFLINE = 1, VLLM_HOST_IP = "127.0.0.1", GLOO_SOCKET_IFNAME = "lo" }\n'


def published_args(kind: str) -> list[str]:
    """Python 3.10 has no TOML parser, and these lists are JSON too."""
    tables = (BUNDLE / "gpu.toml").read_text().split("[[engine]]")
    table = next(table for table in tables if f'kind = "{kind}"' in table)
    found = re.search(r"^args = (\[.*\])", table, re.MULTILINE)
    return list(json.loads(found[1])) if found else []


def entry(name: str, kind: str, program: str | Path, model: Path, args: list[str]) -> str:
    if not Path(program).exists() or not model.exists():
        raise StageError(f"{name} or its model is missing\n  fix: run the stages build and model")
    keys = {
        "name": name,
        "kind": kind,
        "command": [str(program)],
        "model": str(model),
        "args": args,
    }
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())
    return "[[engine]]\n" + "".join(lines)


def llama(session: Session, name: str = "llama.cpp", more_args: tuple[str, ...] = ()) -> str:
    args = published_args("llama.cpp") if session.gpu else ["--threads", "1"]
    table = entry(name, "llama.cpp", session.server, session.gguf, [*args, *more_args])
    return table + f"source = {json.dumps(str(BUNDLE / 'llama.cpp'), ensure_ascii=False)}\n"


def engines(session: Session) -> list[str]:
    """llama.cpp, and vLLM where it is installed."""
    if not session.vllm:
        return [llama(session)]
    args = published_args("vllm") if session.gpu else VLLM_CPU_ARGS
    return [
        llama(session),
        entry("vllm", "vllm", session.vllm, session.safetensors, args) + VLLM_ENV,
    ]


def write(session: Session, entries: list[str]) -> Path:
    """On a GPU it leaves `exclusive` out, so that abreast has to find the shared GPU itself."""
    keys = f"kv_tokens = {KV_TOKENS}\nprice_per_hour = {PRICE_PER_HOUR}\n"
    if not session.gpu:
        keys += "exclusive = true\n"
    path = session.work / f"{session.stage}.toml"
    path.write_text("\n".join([keys, *entries]))
    return path
