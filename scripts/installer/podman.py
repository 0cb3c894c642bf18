"""Podman, and an image that is made from the installed llama.cpp, so that nothing is pulled.

The image and its containers are stored in the cache folder, apart from the user's own.
"""

import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import apt
import engines
import steps
from cache import Cache, Part
from messages import SetupError

PACKAGES = ["podman", "runc"]
IMAGE = "localhost/abreast-test-llama.cpp:latest"
PREFIX = Path("/app")

# MKL opens these at run time. With the variables, it needs none of its larger kernels.
MKL_PARTS = ("core", "intel_lp64", "sequential", "def", "mc3")
MKL_ENV = ("MKL_THREADING_LAYER=SEQUENTIAL", "MKL_ENABLE_INSTRUCTIONS=SSE4_2")

# crun and the default limits need privileges that a virtual machine or a CI runner may lack.
CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]

[engine]
runtime = "runc"
"""
STORAGE_CONF = """\
[storage]
driver = "vfs"
graphroot = {graphroot}
rootless_storage_path = {graphroot}
runroot = {runroot}
"""


def variables(folder: Path) -> dict[str, str]:
    return {
        "CONTAINERS_CONF": str(folder / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
    }


def libraries(program: Path) -> list[Path]:
    listing = steps.output_of(["ldd", program]) or ""
    return [Path(os.path.normpath(path)) for path in re.findall(r"(/\S+) \(0x", listing)]


def write_files(llama: Path, archive: Path) -> None:
    """llama-server under another path than this machine has it, and this machine's C library."""
    server = llama / "bin/llama-server"
    kernels = [path for part in MKL_PARTS for path in llama.glob(f"lib/libmkl_{part}.so.*")]
    # Native probes run abreast's own program in the container, which needs the system's libgcc.
    system = steps.output_of(["cc", "-print-file-name=libgcc_s.so.1"]) or ""
    with tarfile.open(archive, "w", dereference=True) as files:
        files.add(system, "/usr/lib/libgcc_s.so.1")
        for path in {server, *libraries(server), *kernels}:
            inside = PREFIX / path.relative_to(llama) if path.is_relative_to(llama) else path
            files.add(path, str(inside))


def build(cache: Cache, folder: Path) -> None:
    paths = {name: json.dumps(str(folder / name)) for name in ("graphroot", "runroot")}
    (folder / "containers.conf").write_text(CONTAINERS_CONF)
    (folder / "storage.conf").write_text(STORAGE_CONF.format(**paths))
    archive = folder / "files.tar"
    write_files(cache.get(engines.LLAMA.part), archive)
    # As in llama.cpp's own images, the program is the entry point and is not on PATH.
    entrypoint = f'--change=ENTRYPOINT ["{PREFIX}/bin/llama-server"]'
    env = [f"--change=ENV {variable}" for variable in MKL_ENV]
    command: steps.Command = ["podman", "import", entrypoint, *env, archive, IMAGE]
    steps.run(cache, "importing it", command, **variables(folder))
    archive.unlink()


PART = Part(
    "podman", "an image of llama.cpp", 1500, [*engines.LLAMA.part.recipe, Path(__file__)], build
)


def prepare(cache: Cache) -> dict[str, str]:
    is_installed = all(map(shutil.which, PACKAGES)) or apt.install(cache, "Podman", PACKAGES)
    if not is_installed:
        raise SetupError("Podman is not installed", "install your system's podman and runc")
    return {"ABREAST_TEST_IMAGE": IMAGE, **variables(cache.get(PART))}
