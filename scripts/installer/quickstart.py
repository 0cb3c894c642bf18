"""`scripts/quickstart`: builds abreast, gets engines and a model, and runs abreast on them."""

import math
import shlex
from collections.abc import Callable
from pathlib import Path

import cargo
import compilers
import cpus
import engines
import jobs
import lineups
import llama_build
import models
import steps
from cache import Cache, Part
from conda_specs import LLAMA_BUILD
from engines import Engine, Origin
from messages import say

COMMANDS_WITH_ENGINES = {"run", "study", "trace"}
FLAGS_THAT_NEED_NO_LINEUP = {"--lineup", "--engine", "--help", "-h"}
QUICK_STUDY = ["study", "--quick"]

DOWNLOAD_MINUTES = 2
STUDY_MINUTES = 10

NO_COMPILER_NOTICE = f"""\
Note: {{cause}}, so llama.cpp will be conda-forge's prebuilt b{LLAMA_BUILD}.
  On x86-64 it lacks AVX and all later vector instructions, which can halve its speed, and the
  report will flag the comparison as unfair. Its traces have no line numbers.
  fix: {{fix}}, and run this again"""
EAGER_NOTICE = """\
Note: PyTorch has no C++20 compiler with OpenMP, so vLLM will run in eager mode, which is slower.
  fix: install g++ 10 or later, or name it in CXX, and run this again"""


def main(arguments: list[str]) -> None:
    arguments = arguments or QUICK_STUDY
    if needs_lineup(arguments):
        program, lineup = prepare(Cache(), is_quick_study=arguments == QUICK_STUDY)
        command = [program, *arguments, "--lineup", str(lineup)]
    else:
        command = [build_abreast_alone(), *arguments]
    if arguments == QUICK_STUDY:
        say(f"The quick study takes about {STUDY_MINUTES} minutes. Keep the machine idle for it.")
    say(f"$ {shlex.join(command)}")
    steps.exec_command(command, {})


def needs_lineup(arguments: list[str]) -> bool:
    words = {argument.partition("=")[0] for argument in arguments}
    return bool(words & COMMANDS_WITH_ENGINES) and not words & FLAGS_THAT_NEED_NO_LINEUP


def prepare(cache: Cache, is_quick_study: bool) -> tuple[str, Path]:
    """Builds and installs what is missing. Returns abreast, and the lineup of the real model."""
    # An unsupported machine is refused before anything is downloaded.
    cargo.find()
    llama = own_or_supported(engines.LLAMA) or our_llama(cache)
    vllm = own_or_supported(engines.VLLM) or engines.pinned(cache, engines.VLLM)
    is_our_vllm = vllm.origin is Origin.PREBUILT
    eager = is_our_vllm and not compilers.torch_can_compile()
    if eager:
        say(EAGER_NOTICE)
    needed = [llama.part, vllm.part, models.MODELS]
    missing = [part for part in needed if part and not cache.has(part)]
    if missing:
        say_plan(missing, is_quick_study)
        program = build_together(cache, missing)
    else:
        program = build_abreast_alone()
    for kind, engine in ((engines.LLAMA, llama), (engines.VLLM, vllm)):
        title = engine.part.title.rstrip(",") if engine.part else f"your own {kind.name}"
        say(f"Using {title}: {engine.program}")
    if is_our_vllm and not eager and not lineups.kernel_folder(cache).exists():
        say("vLLM compiles the model when it first starts, which takes about 2 minutes.")
    return program, lineups.write(cache, llama, vllm, eager=eager)["smol"]


def own_or_supported(kind: engines.Kind) -> Engine | None:
    """The user's own engine, or None once it is known that ours can run here."""
    own = engines.users_own(kind)
    if not own:
        fix = f"install {kind.name} yourself, and put `{kind.program}` on PATH or in "
        engines.require_support(kind, fix + kind.variable)
    return own


def our_llama(cache: Cache) -> Engine:
    part = llama_build.LLAMA
    if cache.has(part) or compilers.for_llama():
        return Engine(cache.root / part.name / llama_build.PROGRAM, Origin.COMPILED, part)
    cause, fix = compilers.why_none_for_llama()
    say(NO_COMPILER_NOTICE.format(cause=cause, fix=fix))
    return engines.pinned(cache, engines.LLAMA)


def build_abreast_alone() -> str:
    minutes = max(cargo.MIN_MINUTES, math.ceil(cargo.CPU_MINUTES / cpus.usable()))
    say(f"Building abreast: about {minutes} minutes the first time, and seconds after that")
    return cargo.build()


def say_plan(missing: list[Part], is_quick_study: bool) -> None:
    say("These steps run side by side:")
    say(f"  [abreast]    compile it: about {cargo.CPU_MINUTES} CPU minutes, the first time")
    cpu_minutes, min_minutes = cargo.CPU_MINUTES, cargo.MIN_MINUTES
    if llama_build.LLAMA in missing:
        say(f"  [llama.cpp]  compile it for this CPU: about {llama_build.CPU_MINUTES} CPU minutes")
        cpu_minutes += llama_build.CPU_MINUTES
        min_minutes = max(min_minutes, llama_build.MIN_MINUTES)
    if downloads := downloads_among(missing):
        names = ", ".join(part.name for part in downloads)
        gigabytes = sum(part.megabytes for part in downloads) / 1000
        say(f"  [downloads]  {names} ({gigabytes:.1f} GB): about {DOWNLOAD_MINUTES} minutes")
        # With a fast network, that time goes on unpacking.
        cpu_minutes += DOWNLOAD_MINUTES
    cores = cpus.usable()
    minutes = max(min_minutes, math.ceil(cpu_minutes / cores))
    say(f"Together they take about {minutes} minutes on {cores} core{'s' if cores > 1 else ''}.")
    if is_quick_study:
        say(f"The quick study then takes about {STUDY_MINUTES} more.")
    say("")


def downloads_among(missing: list[Part]) -> list[Part]:
    return [part for part in missing if part is not llama_build.LLAMA]


def build_together(cache: Cache, missing: list[Part]) -> str:
    """Returns abreast's path."""
    work: dict[str, Callable[[], object]] = {"abreast": lambda: cargo.build(quietly=True)}
    if llama_build.LLAMA in missing:
        work["llama.cpp"] = lambda: cache.get(llama_build.LLAMA)
    if downloads := downloads_among(missing):
        work["downloads"] = lambda: [cache.get(part) for part in downloads]
    with cache.locked():
        results = jobs.run_together(work)
    return str(results["abreast"])
