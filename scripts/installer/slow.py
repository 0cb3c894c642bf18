"""`scripts/test-slow`: installs other engine versions, Slurm and Podman, and runs their tests."""

import os
import shutil
import sys

import apt
import other_versions
import podman
import testing
from cache import Cache
from messages import SetupError

SLURM = ["slurmd", "slurmctld", "slurm-client", "munge"]


def slurm(cache: Cache) -> str:
    def find() -> str | None:
        return shutil.which("slurmctld", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")

    if found := find() or (apt.install(cache, "Slurm", SLURM) and find()):
        return found
    raise SetupError("Slurm is not installed", f"install your system's {', '.join(SLURM)}")


def main(_: list[str]) -> None:
    cache = Cache()
    variables = testing.prepare() | other_versions.prepare(cache)
    variables["ABREAST_TEST_SLURM"] = slurm(cache)
    variables |= podman.prepare(cache)
    sys.exit(testing.run(["--test", "cli", "--", *testing.SLOW_TESTS], variables, unavailable=()))
