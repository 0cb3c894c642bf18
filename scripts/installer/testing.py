"""`scripts/test`: installs what the tests need, and tells them where it is through variables."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import browser
import cargo
import cpus
import engines
import lineups
import models
import packages
from cache import Cache
from messages import SetupError

RECORDINGS = "ABREAST_TEST_RECORDINGS"
CARGO_FLAGS = ("--locked", "--no-fail-fast")
RECORDING_TESTS = ("real_recordings::", "predict::gpu_runs::")
SLOW_TESTS = (
    "agents::real::planted_breaks_are_named_and_counted_on_vllm",
    "containers::podman::",
    "gateways::",
    "model_shapes::both_engines::",
    "predict::real::vllm_",
    "protocols::both_real_engines_",
    "slurm::",
    "speculation::vllm::",
    "tracing::other_versions::",
)

READERS = packages.environment(
    "readers", "pyarrow, DuckDB and API clients", 500, ["readers.txt"], base="python"
)
OLLAMA = packages.environment("ollama", "Ollama", 100)


def main(arguments: list[str]) -> None:
    if arguments == ["--env"]:
        for name, value in prepare().items():
            print(f"export {name}={shlex.quote(value)}")
        return
    cargo.find()
    variables = prepare()
    unavailable = SLOW_TESTS if RECORDINGS in variables else SLOW_TESTS + RECORDING_TESTS
    sys.exit(run(arguments, variables, unavailable))


def run(arguments: list[str], variables: Mapping[str, str], unavailable: Sequence[str]) -> int:
    """Runs the plain tests, and then those marked `#[ignore]` but for the `unavailable` modules.

    Cargo reports each test once: as passed, as failed, or as ignored with the reason.
    """
    split = arguments.index("--") if "--" in arguments else len(arguments)
    cargo_arguments = [word for word in arguments[:split] if word not in CARGO_FLAGS]
    test_arguments = arguments[split + 1 :]
    command = [cargo.find(), "test", *CARGO_FLAGS, *cargo_arguments, "--", *test_arguments]
    env = {**os.environ, **variables}
    if {"--ignored", "--include-ignored"} & set(test_arguments):
        return subprocess.call(command, cwd=cargo.PROJECT, env=env)
    heavy = [*command, "--ignored", *skipping(unavailable)]
    listing = subprocess.run(
        [*heavy, "--list"], cwd=cargo.PROJECT, env=env, stdout=subprocess.PIPE, text=True
    )
    if listing.returncode != 0:
        return listing.returncode
    heavy_tests = re.findall(r"^(\S+): test$", listing.stdout, re.MULTILINE)
    status = subprocess.call([*command, *skipping(heavy_tests)], cwd=cargo.PROJECT, env=env)
    if not heavy_tests:
        return status
    # A real engine or a browser keeps a core busy, and would delay the other tests' mocks.
    env.setdefault("RUST_TEST_THREADS", str(min(2, cpus.usable())))
    return subprocess.call(heavy, cwd=cargo.PROJECT, env=env) or status


def skipping(names: Sequence[str]) -> list[str]:
    return [f"--skip={name}" for name in names]


def recordings() -> dict[str, str]:
    folder = os.environ.get(RECORDINGS)
    if not folder:
        return {}
    if not Path(folder).is_dir():
        raise SetupError(f"{RECORDINGS} is {folder}, which is no folder", "correct it, or unset it")
    return {RECORDINGS: str(Path(folder).resolve())}


def prepare() -> dict[str, str]:
    """The tests expect exact figures, so they never run on the user's own engines."""
    variables = recordings()
    for kind in (engines.LLAMA, engines.VLLM):
        engines.require_support(kind, "run plain `cargo test`, which needs no engine")
    cache = Cache()
    llama = engines.install_pinned(cache, engines.LLAMA)
    vllm = engines.install_pinned(cache, engines.VLLM)
    lineup = lineups.write(cache, llama, vllm, eager=True, prefix="test-")
    if (path := browser.search_path(cache)) != os.environ.get("PATH"):
        variables["PATH"] = path
    return variables | {
        "ABREAST_TEST_LINEUP": str(lineup["tiny"]),
        "ABREAST_TEST_SHAPES": str(cache.get(models.SHAPE_MODELS)),
        "ABREAST_TEST_PYTHON": str(cache.get(READERS) / "bin/python"),
        "ABREAST_TEST_OLLAMA": str(cache.get(OLLAMA) / "bin/ollama"),
        "ABREAST_TEST_PROBE_PYTHON": str(cache.get(READERS) / "bin/python"),
        "ABREAST_PERFETTO_HOME": str(cache.get(browser.PERFETTO)),
        "CHROMIUM": browser.chromium(cache),
    }
