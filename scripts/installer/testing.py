"""`scripts/test`: installs what the tests need, and tells them where it is through variables."""

import os
import shlex
from pathlib import Path

import browser
import cargo
import engines
import lineups
import packages
import steps
from cache import Cache
from messages import SetupError, say

RECORDINGS = "ABREAST_TEST_RECORDINGS"

READERS = packages.environment(
    "readers", "pyarrow, DuckDB and openai", 500, packages.PYTHON, [packages.PINS / "readers.txt"]
)
OLLAMA = packages.environment("ollama", "Ollama", 100, ["ollama ==0.24.0 cpu*"])


def main(arguments: list[str]) -> None:
    if arguments == ["--env"]:
        for name, value in prepare().items():
            print(f"export {name}={shlex.quote(value)}")
        return
    command = [cargo.find(), "test", "--locked", *with_ignored_tests(arguments)]
    variables = prepare()
    os.chdir(cargo.PROJECT)
    steps.become(command, variables)


def with_ignored_tests(arguments: list[str]) -> list[str]:
    if {"--ignored", "--include-ignored"} & set(arguments):
        return arguments
    split = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:split], "--", "--include-ignored", *arguments[split + 1 :]]


def recordings() -> dict[str, str]:
    folder = os.environ.get(RECORDINGS)
    if not folder:
        say(f"The tests on public recordings are skipped: {RECORDINGS} does not name their folder.")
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
    llama, vllm = engines.ours(cache, engines.LLAMA), engines.ours(cache, engines.VLLM)
    lineup = lineups.write(cache, llama, vllm, eager=True, prefix="test-")
    if (path := browser.search_path(cache)) != os.environ.get("PATH"):
        variables["PATH"] = path
    return variables | {
        "ABREAST_TEST_LINEUP": str(lineup["tiny"]),
        "ABREAST_TEST_SMOL_LINEUP": str(lineup["smol"]),
        "ABREAST_TEST_PYTHON": str(cache.get(READERS) / "bin/python"),
        "ABREAST_TEST_OLLAMA": str(cache.get(OLLAMA) / "bin/ollama"),
        "ABREAST_TEST_PROBE_PYTHON": str(cache.get(READERS) / "bin/python"),
        "ABREAST_PERFETTO_HOME": str(cache.get(browser.PERFETTO)),
        "CHROMIUM": browser.chromium(cache),
    }
