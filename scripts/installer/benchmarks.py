"""The scripts in `benches/` but for `clients`: builds abreast, and runs one."""

import os

import cargo
import steps
import testing
from cache import Cache


def main(arguments: list[str]) -> None:
    script, *options = arguments
    python = Cache().get(testing.READERS) / "bin/python"
    needs_program = not any(option.startswith(("--abreast", "--help", "-h")) for option in options)
    if needs_program:
        options += ["--abreast", os.environ.get("ABREAST") or cargo.build()]
    steps.exec_command(
        [str(python), "-B", str(cargo.PROJECT / "benches/driver" / script), *options], {}
    )
