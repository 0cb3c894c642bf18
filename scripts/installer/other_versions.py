"""Installs other versions of the engines than those that `scripts/test` uses."""

from pathlib import Path

import llama_build
import packages
import sdists
from cache import Cache, Part

OLD_BUILD = "8646"
NEW_VLLM = sdists.Sdist(
    "vllm", "0.35.0", "758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a"
)


def unpack_vllm(cache: Cache, folder: Path) -> None:
    sdists.unpack(cache, NEW_VLLM, folder).rename(folder / "source")


OLD_LLAMA = packages.environment(
    "llama.cpp-old", f"llama.cpp b{OLD_BUILD}", 1000, [f"llama.cpp =={OLD_BUILD} cpu*"]
)
VLLM_SOURCE = Part("vllm-source", "the newest vLLM's source", 200, NEW_VLLM, unpack_vllm)


def prepare(cache: Cache) -> dict[str, str]:
    return {
        "ABREAST_TEST_OLD_LLAMA": str(cache.get(OLD_LLAMA) / "bin/llama-server"),
        "ABREAST_TEST_NEW_LLAMA_SOURCE": str(cache.get(llama_build.LLAMA) / llama_build.SOURCE),
        "ABREAST_TEST_NEW_VLLM_SOURCE": str(cache.get(VLLM_SOURCE) / "source"),
    }
