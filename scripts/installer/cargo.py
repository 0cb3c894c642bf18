"""Finds Cargo and builds abreast with it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import children
from messages import SetupError

PROJECT = Path(__file__).resolve().parents[2]

CPU_MINUTES = 14
# The last crate takes this long however many cores there are.
MIN_MINUTES = 2


def find() -> str:
    # Just after rustup's install, its folder is not yet on PATH.
    rustup = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo") / "bin"
    if cargo := shutil.which("cargo") or shutil.which("cargo", path=rustup):
        return cargo
    raise SetupError("cargo is not on PATH", "install Rust, with rustup or your package manager")


def build(quietly: bool = False) -> str:
    """The program's path, as Cargo reports it: its target folder can be set to be anywhere."""
    command = [find(), "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    if quietly:
        command.append("--quiet")
    with children.start(command, cwd=PROJECT, stdout=subprocess.PIPE) as child:
        output, _ = child.communicate()
    if child.returncode == 0:
        for message in map(json.loads, output.splitlines()):
            if message.get("executable") and message["target"]["name"] == "abreast":
                return str(message["executable"])
    raise SetupError(
        "abreast did not build; Cargo's output is above",
        "check for a C compiler, the network, and the rust-version that Cargo.toml names",
    )
