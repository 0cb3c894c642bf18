"""Installs packages from conda-forge and from pip's index, with no package manager to start from.

The chain is pip (the machine's, or a borrowed one), then py-rattler, then conda-forge's Python,
which brings a pip of its own.
"""

import importlib.util
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import borrowed_pip
import steps
from cache import Cache, Part

HERE = Path(__file__).resolve().parent
PINS = HERE / "pins"
PYTHON = ("python ==3.12.15", "pip ==26.2.1")

# Each pin file is complete, so nothing is resolved, and nothing is built from source.
PIP_INSTALL = ("install", "--no-deps", "--only-binary=:all:", "--no-compile", "--no-cache-dir")

# Conda environments share one folder of downloads, so jobs take turns to create them.
CONDA_TURN = threading.Lock()


def pip_unpack(cache: Cache, pins: Path, target: Path) -> None:
    """Unpacks wheels into a plain folder, which even an externally managed Python allows."""
    if spec := importlib.util.find_spec("pip"):
        pip = Path(str(spec.origin)).parent
    else:
        pip = cache.get(borrowed_pip.PIP) / "site-packages/pip"
    command: steps.Command = [sys.executable, pip, *PIP_INSTALL, "--target", target, "-r", pins]
    steps.run(cache, f"fetching the packages in {pins.name}", command)


def pip_install(cache: Cache, prefix: Path, pins: Path) -> None:
    command: steps.Command = [prefix / "bin/python", "-m", "pip", *PIP_INSTALL, "-r", pins]
    steps.run(cache, f"fetching the packages in {pins.name}", command)


RATTLER = Part(
    name="rattler",
    title="py-rattler, which installs conda packages,",
    megabytes=90,
    recipe=[PINS / "rattler.txt"],
    build=lambda cache, folder: pip_unpack(cache, PINS / "rattler.txt", folder),
)


def conda_create(cache: Cache, prefix: Path, specs: Sequence[str]) -> None:
    rattler = cache.get(RATTLER)
    with CONDA_TURN:
        steps.run(
            cache,
            f"fetching {', '.join(spec.split()[0] for spec in specs)} from conda-forge",
            [sys.executable, HERE / "conda_create.py", prefix, cache.downloads, *specs],
            PYTHONPATH=str(rattler),
        )


def environment(
    name: str, title: str, megabytes: int, specs: Sequence[str], pins: Sequence[Path] = ()
) -> Part:
    """A part that is only conda packages, with pip packages on top."""

    def build(cache: Cache, folder: Path) -> None:
        conda_create(cache, folder, specs)
        for file in pins:
            pip_install(cache, folder, file)

    return Part(name, title, megabytes, [*specs, *pins], build)
