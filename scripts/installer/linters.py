"""Installs ruff, mypy and ShellCheck for `.ci/run`, and prints the folder that holds them."""

import packages
from cache import Cache

LINTERS = packages.environment(
    "linters",
    "ruff, mypy and ShellCheck",
    450,
    [*packages.PYTHON, "shellcheck ==0.11.0"],
    # The others hold the libraries whose types mypy checks our calls against.
    [
        packages.PINS / name
        for name in ("linters.txt", "converter.txt", "rattler.txt", "readers.txt")
    ],
)


def main(_: list[str]) -> None:
    print(Cache().get(LINTERS) / "bin")
