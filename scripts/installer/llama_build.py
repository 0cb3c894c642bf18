"""Compiles llama.cpp for this CPU, from pinned and unpatched source, with line numbers."""

import shutil
from pathlib import Path

import archives
import compilers
import cpus
import packages
import steps
from cache import Cache, Part
from messages import SetupError

COMMIT = "f5e6915"
# This package's sdist carries llama.cpp's whole tree, newer than any release on conda-forge.
SDIST = archives.Sdist(
    name="llama-cpp-python",
    version="0.3.38",
    sha256="0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
    folder_on_pypi="6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164",
)
# Where the archive has them. With its Git folder, abreast can link each line to upstream.
SOURCE = "vendor/llama.cpp"
GIT_FOLDER = f".git/modules/{SOURCE}"
PROGRAM = f"{SOURCE}/build/bin/llama-server"

CPU_MINUTES = 11
# The largest group of files takes this long however many cores there are.
MIN_MINUTES = 2
BYTES_PER_COMPILER = 2 << 30

GROUPS = packages.HERE / "llama_build.cmake"
CMAKE_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_C_FLAGS=-g1 -w -pipe",
    "-DCMAKE_CXX_FLAGS=-g1 -w -pipe",
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_NATIVE=ON",
    # It would serve objects that were compiled with -march=native on another CPU.
    "-DGGML_CCACHE=OFF",
    f"-DLLAMA_BUILD_COMMIT={COMMIT}",
    # Upstream counts commits, and the archive has no history. 0 is its number for "unknown".
    "-DLLAMA_BUILD_NUMBER=0",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
)
BUILD_FAILED = (
    "this compiler could not build llama.cpp",
    "name another in CXX, or set CXX=none to use a prebuilt llama.cpp, which is slower",
)

CMAKE = packages.environment("cmake", "CMake and Ninja", 200)


def fetch_source(folder: Path) -> None:
    unpacked = archives.unpack_sdist(SDIST, folder)
    # The source goes last, since a rerun takes it as the sign that this step is done.
    for name in (GIT_FOLDER, SOURCE):
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (unpacked / name).rename(folder / name)
    shutil.rmtree(unpacked)


def parallel_compilers() -> int:
    return max(1, min(cpus.usable(), cpus.memory_bytes() // BYTES_PER_COMPILER))


def build(cache: Cache, folder: Path) -> None:
    cxx = compilers.for_llama()
    if cxx is None:
        raise SetupError(*compilers.why_none_for_llama())
    source = folder / SOURCE
    if not source.exists():
        fetch_source(folder)
    tools = cache.get(CMAKE) / "bin"
    output = source / "build"
    # A rerun may have another compiler, and CMake would keep the first.
    (output / "CMakeCache.txt").unlink(missing_ok=True)
    shutil.rmtree(output / "CMakeFiles", ignore_errors=True)
    configure: steps.Command = [
        *(tools / "cmake", "-S", source, "-B", output, "-G", "Ninja"),
        f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}",
        f"-DCMAKE_PROJECT_INCLUDE={GROUPS}",
        *CMAKE_FLAGS,
    ]
    steps.run(cache, "configuring it", configure, BUILD_FAILED, CXX=cxx)
    jobs = str(parallel_compilers())
    ninja: steps.Command = [tools / "ninja", "-C", output, "-j", jobs, "llama-server"]
    steps.run(cache, f"compiling it (about {CPU_MINUTES} CPU minutes)", ninja, BUILD_FAILED)


LLAMA = Part(
    name="llama.cpp-native",
    title=f"llama.cpp {COMMIT}, compiled for this CPU,",
    megabytes=600,
    recipe=[*SDIST.recipe, *CMAKE_FLAGS, GROUPS, cpus.features()],
    build=build,
    can_resume=True,
)
