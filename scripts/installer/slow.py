"""`scripts/test-slow`: installs other engine versions and the slow tests' tools, and runs them."""

import sys

import apt
import cpus
import gateways
import other_versions
import podman
import testing
from cache import Cache

SLURM = ["slurmd", "slurmctld", "slurm-client", "munge"]
PYTHON_PROBE_TESTS = ["--bins", "--", "probe::python::"]

# vLLM's CPU kernel for AWQ is only in its AVX-512 build.
AVX512_TESTS = ("two_quantizations_", "vllms_awq_")


def main(_: list[str]) -> None:
    cache = Cache()
    variables = testing.prepare() | other_versions.prepare(cache) | gateways.prepare(cache)
    variables["ABREAST_TEST_SLURM"] = apt.program(cache, "slurmctld", "Slurm", SLURM)
    variables |= podman.prepare(cache)
    unavailable = () if "avx512f" in cpus.features().split() else AVX512_TESTS
    status = testing.run(["--test", "cli", "--", *testing.SLOW_TESTS], variables, unavailable)
    for python in other_versions.newer_pythons(cache):
        on_python = variables | {"ABREAST_TEST_PROBE_PYTHON": python}
        status = testing.run(PYTHON_PROBE_TESTS, on_python, unavailable=()) or status
    sys.exit(status)
