"""Type-checks abreast for systems that it is not tested on, with its oldest supported Rust."""

import json
import os
import subprocess
from pathlib import Path

import packages
from cache import Cache
from cargo import PROJECT
from conda_specs import RUST_TARGETS
from messages import SetupError, say

RUST = packages.environment("rust", "Rust with the standard libraries of macOS and Arm Linux", 2000)


def native_libraries(cargo: Path, target: str, env: dict[str, str]) -> list[str]:
    """The `links` names of the dependencies that compile C."""
    command = [str(cargo), "metadata", "--locked", "--format-version=1"]
    command += ["--filter-platform", target]
    listed = subprocess.run(command, cwd=PROJECT, env=env, stdout=subprocess.PIPE, check=False)
    if listed.returncode != 0:
        raise SetupError("cargo could not list the dependencies", "see its message above")
    return [crate["links"] for crate in json.loads(listed.stdout)["packages"] if crate["links"]]


def main(_: list[str]) -> None:
    programs = Cache().get(RUST) / "bin"
    cargo, env = programs / "cargo", {**os.environ, "RUSTC": str(programs / "rustc")}
    command = [str(cargo), "check", "--locked", "--all-targets"]
    command += ["--target-dir=target/other-systems"]
    for target in RUST_TARGETS:
        command += ["--target", target]
        # Nothing is linked, so their build scripts are skipped, and no C cross-compiler is needed.
        for library in native_libraries(cargo, target, env):
            command += ["--config", f"target.{target}.{library}.rustc-link-lib=[]"]
    say(f"Type-checking for {' and '.join(RUST_TARGETS)}")
    os.chdir(PROJECT)
    os.execve(cargo, command, env)
