"""Finds C++ compilers. One on PATH may be too old, or lack headers, so each is tried out."""

import os
import shlex
import subprocess
from collections.abc import Sequence


def for_llama() -> str | None:
    """The command of a C++17 compiler. If CXX is set, no other is tried."""
    named = os.environ.get("CXX")
    for command in [named] if named else ["c++", "g++", "clang++"]:
        if compiles([*words_of(command), "-std=c++17"], header="filesystem"):
            return command
    return None


def why_none_for_llama() -> tuple[str, str]:
    """The cause and the fix."""
    if named := os.environ.get("CXX"):
        return f"CXX is {named}, which does not compile C++17", "correct CXX or unset it"
    return "no C++17 compiler was found", "install g++"


def torch_can_compile() -> bool:
    """Tries the one program that PyTorch runs, with what PyTorch asks of it."""
    return compiles([os.environ.get("CXX", "g++"), "-std=c++20", "-fopenmp"], header="omp.h")


def words_of(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return [command]


def compiles(command: Sequence[str], header: str) -> bool:
    check = [*command, "-fsyntax-only", "-x", "c++", "-"]
    try:
        subprocess.run(
            check, input=f"#include <{header}>\n".encode(), capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return False
    return True
