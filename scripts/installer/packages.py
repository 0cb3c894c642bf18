"""Installs locked packages from conda-forge and pinned ones from PyPI, with no tool to start from.

py-rattler, the library behind pixi, comes as a wheel that only needs unzipping. It installs
conda-forge's Python, whose pip installs the rest.
"""

import platform
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import archives
import steps
from archives import Archive
from cache import Cache, Part
from conda_specs import SPECS
from messages import SetupError

HERE = Path(__file__).resolve().parent
PINS = HERE / "pins"

# Each pin file is complete, so nothing is resolved, and nothing is built from source.
PIP_INSTALL = ("install", "--no-deps", "--only-binary=:all:", "--no-compile", "--no-cache-dir")

# pins/rattler.txt has the same version, for mypy.
WHEEL = "py_rattler-0.30.0-cp310-abi3"
RATTLER_WHEELS = {
    "Linux x86_64": Archive(
        "f4/19/91e7f1bc8a3714efa901f45b1abec19eac22bdf1a6ec5fe7fb900703d81a/"
        f"{WHEEL}-manylinux2014_x86_64.manylinux_2_17_x86_64.whl",
        "01f325df4a174af9f7ebdc286f2c8dcda71f9719d2c3a96c8d6768aa76714a6d",
    ),
    "Linux aarch64": Archive(
        "f5/46/a47309361aa1e854ae7e9989f9c97b02899e5a4fa914298790ad0b81fcce/"
        f"{WHEEL}-manylinux_2_28_aarch64.whl",
        "30b3a85d4b722cf4337834ccc6d614484de10ae95cb84e00582531f09147ed0a",
    ),
    "Linux ppc64le": Archive(
        "5c/df/db75d7de041245e3853da715c1f42f9c3c7ee26b826dc5420aa5033c6a07/"
        f"{WHEEL}-manylinux_2_28_ppc64le.whl",
        "172878376c10ad9db06422e7cdf63a102a9824e62c84fa56e1bedd7e3bdf6afc",
    ),
    "macOS": Archive(
        "1d/90/4d76cffaf135ebf475676895c8ec71f83814de9d5aadb52d9390e6e4a707/"
        f"{WHEEL}-macosx_10_12_universal2.macosx_10_12_x86_64.macosx_11_0_arm64.whl",
        "61109958a5f0ae70bb4c94d71f7ebd72108661e35422b4bd4a823758aaaff138",
    ),
}

# Conda environments share one folder of downloads, so jobs create them one at a time.
CONDA_LOCK = threading.Lock()


def unpack_rattler(_: Cache, folder: Path) -> None:
    system = "macOS" if sys.platform == "darwin" else f"{platform.system()} {platform.machine()}"
    if system not in RATTLER_WHEELS:
        raise SetupError(
            f"the installer does not support {system}",
            "run `cargo install --locked --path .`, and use engines of your own",
        )
    archives.unpack(RATTLER_WHEELS[system], folder)


RATTLER = Part("rattler", "py-rattler, which installs conda packages,", 90, [WHEEL], unpack_rattler)


def conda(cache: Cache, doing: str, *arguments: str | Path) -> None:
    rattler = cache.get(RATTLER)
    command: steps.Command = [sys.executable, "-B", HERE / "conda.py", cache.downloads, *arguments]
    with CONDA_LOCK:
        steps.run(cache, doing, command, PYTHONPATH=str(rattler))


def conda_create(cache: Cache, name: str, prefix: Path) -> None:
    names = ", ".join(spec.split()[0] for spec in SPECS[name])
    conda(cache, f"fetching {names} from conda-forge", "create", name, prefix)


def pip_install(cache: Cache, prefix: Path, pins: Path, *flags: str | Path) -> None:
    command: steps.Command = [prefix / "bin/python", "-m", "pip", *PIP_INSTALL, *flags, "-r", pins]
    steps.run(cache, f"fetching the packages in {pins.name}", command)


def environment(
    name: str, title: str, megabytes: int, pins: Sequence[str] = (), base: str | None = None
) -> Part:
    """The conda environment `base`, or else `name`, with the packages of these files in pins/."""
    files = [PINS / file for file in pins]

    def build(cache: Cache, folder: Path) -> None:
        conda_create(cache, base or name, folder)
        for file in files:
            pip_install(cache, folder, file)

    return Part(name, title, megabytes, [*SPECS[base or name], *files], build)


def write_lock(_: list[str]) -> None:
    conda(Cache(), "solving each environment for conda.lock", "lock")
