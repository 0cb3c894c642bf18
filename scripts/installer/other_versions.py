"""Installs other versions of the engines than those that `scripts/test` uses."""

from pathlib import Path

import archives
import llama_build
import packages
from cache import Cache, Part
from conda_specs import NEWER_PYTHONS, OLD_LLAMA_BUILD

NEW_VLLM = archives.Sdist(
    name="vllm",
    version="0.35.0",
    sha256="758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a",
    folder_on_pypi="64/c3/9929190a0ccfb44c3f70183decc1d10a1189b0b9547aa347b6a79479a5c1",
)


def unpack_vllm(_: Cache, folder: Path) -> None:
    archives.unpack_sdist(NEW_VLLM, folder).rename(folder / "source")


OLD_LLAMA = packages.environment("llama.cpp-old", f"llama.cpp b{OLD_LLAMA_BUILD}", 1000)
VLLM_SOURCE = Part("vllm-source", "the newest vLLM's source", 200, NEW_VLLM.recipe, unpack_vllm)


def prepare(cache: Cache) -> dict[str, str]:
    return {
        "ABREAST_TEST_OLD_LLAMA": str(cache.get(OLD_LLAMA) / "bin/llama-server"),
        "ABREAST_TEST_NEW_LLAMA_SOURCE": str(cache.get(llama_build.LLAMA) / llama_build.SOURCE),
        "ABREAST_TEST_NEW_VLLM_SOURCE": str(cache.get(VLLM_SOURCE) / "source"),
    }


def newer_pythons(cache: Cache) -> list[str]:
    parts = (packages.environment(f"python-{it}", f"Python {it}", 250) for it in NEWER_PYTHONS)
    return [str(cache.get(part) / "bin/python") for part in parts]
