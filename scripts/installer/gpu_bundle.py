"""`scripts/test-gpu`: packs all that scripts/gpu needs on a machine without a network."""

import argparse
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import cargo
import llama_build
import models
import steps
from cache import Cache, Part
from messages import SetupError, say

NAME = "abreast-gpu"
MAX_BYTES = 60 << 20
CHECKS = cargo.PROJECT / "scripts/gpu"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
# llama-server is built without these folders, which are most of the source.
UNUSED_SOURCE = {"models", "docs", "benches", "tests", "examples", "media", ".git"}


def fetch_source(_: Cache, folder: Path) -> None:
    llama_build.fetch_source(folder)


SOURCE = Part("llama.cpp-source", "llama.cpp's source", 400, llama_build.SDIST.recipe, fetch_source)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/test-gpu",
        description="Prepares a bundle for an NVIDIA machine. docs/gpus.md says how to run it.",
    )
    parser.add_argument("--cpu", action="store_true", help="also run its checks here, on the CPU")
    parser.add_argument("--abreast", type=Path, help="the program [default: a release build]")
    default = cargo.PROJECT / "target/gpu"
    parser.add_argument("--out", type=Path, default=default, help="[default: target/gpu]")
    parser.add_argument("stages", nargs="*", help="with --cpu, the stages to run [default: all]")
    options = parser.parse_args(arguments)
    if options.stages and not options.cpu:
        parser.error("stages are run from the bundle, or here with --cpu")
    return options


def write(cache: Cache, abreast: Path, bundle: Path) -> None:
    source = cache.get(SOURCE) / llama_build.SOURCE
    members = {f"llama.cpp/{path.name}": path for path in source.iterdir()}
    for name in UNUSED_SOURCE:
        members.pop(f"llama.cpp/{name}", None)
    members |= {path.name: path for path in CHECKS.glob("*.py")}
    tokenizer = cache.get(models.MODELS) / "smol"
    members |= {f"tokenizer/{name}": tokenizer / name for name in TOKENIZER_FILES}
    members["groups.cmake"] = llama_build.GROUPS
    members["gpu.toml"] = cargo.PROJECT / "lineups/gpu.toml"
    say(f"Packing {bundle}")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(bundle, "w:xz", preset=3) as files:
        stripped, flags = Path(scratch, "abreast"), Path(scratch, "cmake-flags.json")
        if steps.output_of(["strip", "-o", stripped, abreast]) is None:
            shutil.copy(abreast, stripped)
        flags.write_text(json.dumps(llama_build.CMAKE_FLAGS))
        members |= {path.name: path for path in (stripped, flags)}
        for name, path in sorted(members.items()):
            files.add(path, f"{NAME}/{name}")


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    if sys.platform != "linux":
        raise SetupError("the bundle holds this system's abreast", "prepare it on Linux")
    abreast = options.abreast or Path(cargo.build())
    if steps.output_of([abreast.absolute(), "--version"]) is None:
        raise SetupError(f"{abreast} does not run", "give --abreast the path of abreast's program")
    cache = Cache()
    options.out.mkdir(parents=True, exist_ok=True)
    bundle = options.out / f"{NAME}.tar.xz"
    write(cache, abreast, bundle)
    size = bundle.stat().st_size
    if size > MAX_BYTES:
        cause = f"{bundle} has {size >> 20} MiB, and the limit is {MAX_BYTES >> 20} MiB"
        raise SetupError(cause, "pack a release build of abreast")
    say(f"It has {size / (1 << 20):.1f} MiB.")
    if not options.cpu:
        say(f"On the GPU's machine, run: tar xf {bundle.name} && python3 {NAME}/gpu_check.py")
        return
    # Files keep their times, so an earlier build is not compiled again.
    steps.run(cache, "unpacking it", ["tar", "xf", bundle, "-C", options.out])
    search = os.pathsep.join(
        [os.environ.get("PATH", ""), str(cache.get(llama_build.CMAKE) / "bin")]
    )
    check = [sys.executable, "-B", str(options.out / NAME / "gpu_check.py"), "--cpu"]
    steps.exec_command([*check, *options.stages], {"PATH": search})
