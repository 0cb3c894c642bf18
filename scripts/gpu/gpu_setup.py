"""The stages that make what the others run: llama.cpp and a model."""

import json
import os
import shutil

from gpu_session import BUNDLE, Session, StageError
from random_model import SHAPES, RandomModel

BYTES_PER_COMPILER = 2 << 30


def require(program: str) -> str:
    if found := shutil.which(program):
        return found
    raise StageError(f"{program} is not on PATH\n  fix: install it, or add its folder to PATH")


def build(session: Session) -> None:
    cmake, folder = require("cmake"), session.build_folder
    flags = json.loads((BUNDLE / "cmake-flags.json").read_text())
    flags.append(f"-DCMAKE_PROJECT_INCLUDE={BUNDLE / 'groups.cmake'}")
    if session.gpu:
        flags += ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={require('nvcc')}"]
        flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={session.gpu.architecture}-real")
    if shutil.which("ninja") and not (folder / "CMakeCache.txt").exists():
        flags += ["-G", "Ninja"]
    session.run([cmake, "-S", BUNDLE / "llama.cpp", "-B", folder, *flags])
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = max(1, min(len(os.sched_getaffinity(0)), memory // BYTES_PER_COMPILER))
    session.run([cmake, "--build", folder, "--target", "llama-server", "--parallel", str(jobs)])
    session.check("llama.cpp is built", session.server.exists(), session.server)


def model(session: Session) -> None:
    weights = RandomModel(SHAPES[session.size], BUNDLE / "tokenizer", session.check_time)
    needs_gguf = not session.gguf.exists()
    needs_safetensors = bool(session.vllm) and not any(session.safetensors.glob("*.safetensors"))
    needed = weights.weight_bytes * (needs_gguf + needs_safetensors)
    needed -= sum(draft.stat().st_size for draft in session.work.rglob("*.draft"))
    if shutil.disk_usage(session.work).free < needed:
        raise StageError(
            f"the model needs {needed / 1e9:.1f} GB in {session.work}\n"
            "  fix: name another disk with --work, or choose a smaller --size"
        )
    if needs_gguf:
        weights.write_gguf(session.gguf)
    if needs_safetensors:
        weights.write_safetensors(session.safetensors)
    size = session.gguf.stat().st_size
    session.check("the model is written", size > weights.weight_bytes, f"{size / 1e9:.2f} GB")
