"""`scripts/quickstart`: builds abreast, gets engines and a model, and runs abreast on them."""

import shlex
from pathlib import Path

import cargo
import engines
import lineups
import steps
from cache import Cache
from messages import say

COMMANDS_WITH_ENGINES = {"run", "study", "trace"}
FLAGS_THAT_NEED_NO_LINEUP = {"--lineup", "--engine", "--help", "-h"}


def main(arguments: list[str]) -> None:
    arguments = arguments or ["study", "--quick"]
    command = [cargo.build(), *arguments]
    if needs_lineup(arguments):
        command += ["--lineup", str(prepare(Cache()))]
    say(f"$ {shlex.join(command)}")
    steps.become(command, {})


def needs_lineup(arguments: list[str]) -> bool:
    words = {argument.partition("=")[0] for argument in arguments}
    return bool(words & COMMANDS_WITH_ENGINES) and not words & FLAGS_THAT_NEED_NO_LINEUP


def prepare(cache: Cache) -> Path:
    """Installs what is missing, and returns the lineup of the real model."""
    found = [(kind, engines.users_own(kind)) for kind in (engines.LLAMA, engines.VLLM)]
    # Both are checked before either is downloaded.
    for kind, own in found:
        if not own:
            fix = f"install {kind.name} yourself, and put `{kind.program}` on PATH or in "
            engines.require_support(kind, fix + kind.variable)
    chosen = []
    for kind, own in found:
        engine = own or engines.ours(cache, kind)
        say(f"Using {f'your own {kind.name}' if own else kind.part.title}: {engine.program}")
        chosen.append(engine)
    llama, vllm = chosen
    return lineups.write(cache, llama, vllm)["smol"]
