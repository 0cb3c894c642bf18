"""`benches/clients`: builds abreast and the rig, installs the peers, and runs the driver."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import cargo
import engines
import models
import other_versions
import packages
import steps
import testing
from cache import Cache, Part
from messages import SetupError

AIPERF_VERSION = "0.13.0"
BENCHES = cargo.PROJECT / "benches"

# Only vllm-bench's mm-processor command needs crates from git, so it is left out.
# The serving benchmark is unchanged.
SOURCE_EDITS = {
    "Cargo.toml": [
        (r"^members = \[.*?\]", 'members = ["src/bench", "src/build-info", "src/tracing"]'),
        (r"^\[patch.crates-io\]\npcre2[^\n]*\n", ""),
    ],
    "src/bench/Cargo.toml": [
        (r"^vllm-(chat|engine-core-client|llm|managed-engine|text)\.[^\n]*\n", "")
    ],
    "src/bench/src/lib.rs": [(r"^[^\n]*mm_processor[^\n]*\n", "")],
    "src/bench/src/main.rs": [
        (r"^    MmProcessor\([^\n]*", "    MmProcessor,"),
        (
            r"Some\(Command::MmProcessor\(args\)\) => \{.*?^        \}",
            'Some(Command::MmProcessor) => anyhow::bail!("not built"),',
        ),
    ],
}


def build_vllm_bench(cache: Cache, folder: Path) -> None:
    source = Path(
        shutil.copytree(cache.get(other_versions.VLLM_SOURCE) / "source/rust", folder / "source")
    )
    for name, edits in SOURCE_EDITS.items():
        text = (source / name).read_text()
        for pattern, replacement in edits:
            text = re.sub(pattern, replacement, text, flags=re.S | re.M)
        (source / name).write_text(text)
    build: steps.Command = [cargo.find(), "build", "--release", "-p", "vllm-bench"]
    target = source / "target"
    steps.run(
        cache,
        "compiling it",
        [*build, "--manifest-path", source / "Cargo.toml"],
        CARGO_TARGET_DIR=str(target),
    )
    (target / "release/vllm-bench").rename(folder / "vllm-bench")
    shutil.rmtree(source)


def build_aiperf(cache: Cache, folder: Path) -> None:
    packages.conda_create(cache, "python", folder)
    steps.run(
        cache,
        "fetching it",
        [folder / "bin/python", "-m", "pip", "install", f"aiperf=={AIPERF_VERSION}"],
    )


VLLM_BENCH = Part(
    "vllm-bench",
    "vllm-bench",
    2000,
    [*other_versions.NEW_VLLM.recipe, repr(SOURCE_EDITS)],
    build_vllm_bench,
)
AIPERF = Part("aiperf", f"aiperf {AIPERF_VERSION}", 1200, [AIPERF_VERSION], build_aiperf)


def build_rig() -> Path:
    target = cargo.PROJECT / "target/rig"
    command = [cargo.find(), "build", "--release", "--locked", "--target-dir", str(target)]
    if subprocess.run(command, cwd=BENCHES / "rig", check=False).returncode != 0:
        raise SetupError(
            "the benchmark's server did not build; Cargo's output is above", "it needs Linux"
        )
    return target / "release"


def main(arguments: list[str]) -> None:
    cache = Cache()
    driver = [
        str(cache.get(testing.READERS) / "bin/python"),
        "-B",
        str(BENCHES / "driver"),
        *arguments,
    ]
    if {"--help", "-h"} & set(arguments):
        steps.exec_command(driver, {})
    programs = {"ABREAST": os.environ.get("ABREAST") or cargo.build(), "RIG": str(build_rig())}
    if "--alone" not in arguments:
        programs |= {
            "VLLM_BENCH": str(cache.get(VLLM_BENCH) / "vllm-bench"),
            "VLLM": str(engines.install_pinned(cache, engines.VLLM).program),
            "AIPERF": str(cache.get(AIPERF) / "bin/aiperf"),
            "TOKENIZER": str(cache.get(models.MODELS) / "tiny"),
            "PEERS": f"vllm-bench {other_versions.NEW_VLLM.version}, vLLM {engines.VLLM_VERSION}, "
            f"aiperf {AIPERF_VERSION}",
        }
    steps.exec_command(driver, programs)
