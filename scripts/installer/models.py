"""The models, each as safetensors for vLLM and as GGUF for llama.cpp.

They are made in a small environment of their own, so that neither engine is needed for it.
"""

from pathlib import Path

import packages
import steps
from cache import Cache, Part

NAMES = ("smol", "tiny")
PROGRAM = packages.HERE / "convert.py"

CONVERTER = packages.environment(
    "converter", "the model converter", 300, ["converter.txt"], base="python"
)


def build(cache: Cache, folder: Path) -> None:
    python = cache.get(CONVERTER) / "bin/python"
    steps.run(cache, "fetching from huggingface.co and converting", [python, PROGRAM, folder])


MODELS = Part("models", "SmolLM2-135M-Instruct and a tiny test model", 900, [PROGRAM], build)

SHAPES_PROGRAM = packages.HERE / "convert_shapes.py"


def build_shapes(cache: Cache, folder: Path) -> None:
    python = cache.get(CONVERTER) / "bin/python"
    tiny = cache.get(MODELS) / "tiny"
    steps.run(cache, "writing random weights", [python, "-B", SHAPES_PROGRAM, tiny, folder])


SHAPE_MODELS = Part(
    "shape-models", "four more tiny test models", 300, [PROGRAM, SHAPES_PROGRAM], build_shapes
)
