"""Installs ruff, mypy and ShellCheck for `.ci/run`, and prints the folder that holds them."""

import packages
from cache import Cache

# The last three hold the libraries whose types mypy checks our calls against.
PINS = ["linters.txt", "converter.txt", "rattler.txt", "readers.txt"]
LINTERS = packages.environment("linters", "ruff, mypy and ShellCheck", 450, PINS)


def main(_: list[str]) -> None:
    print(Cache().get(LINTERS) / "bin")
