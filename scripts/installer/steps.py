"""Runs other programs: an install step, with its output in the log, or the final command."""

import os
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import NoReturn

import children
from cache import Cache
from messages import UNKNOWN, SetupError, diagnose, job_name, say

Command = Sequence[str | Path]

HEARTBEAT_SECONDS = 30
SHOWN_LINES = 12

# These would mix the user's packages into ours, or send ours elsewhere.
UNSET_VARIABLES = (
    "PYTHONPATH",
    "PYTHONHOME",
    "PIP_TARGET",
    "PIP_PREFIX",
    "PIP_ROOT",
    "PIP_CONSTRAINT",
)


def run(
    cache: Cache,
    doing: str,
    command: Command,
    failure: tuple[str, str] = UNKNOWN,
    /,
    **variables: str,
) -> str:
    """Runs one step of an install, and returns its output, which is shown only if it fails.

    `failure` is the cause and the fix to give when the output points to no other.
    """
    say(f"  {doing}")
    with cache.log.open("a+b", buffering=0) as log:
        log.write(f"\n$ {shlex.join(map(str, command))}\n".encode())
        start = log.tell()
        with children.start(
            command,
            env=environment() | variables,
            stdout=log,
            stderr=log,
            close_fds=False,  # The child shares the cache's lock.
        ) as child:
            # Jobs share one heartbeat.
            status = child.wait() if job_name() else wait_with_heartbeat(child)
        log.seek(start)
        output = log.read().decode(errors="replace")
    if status == 0:
        return output
    for line in output.splitlines()[-SHOWN_LINES:]:
        say(f"  | {line[:200]}")
    cause, fix = diagnose(output, failure)
    raise SetupError(f"{doing} failed with status {status}: {cause}\n  log: {cache.log}", fix)


def wait_with_heartbeat(child: children.Child) -> int:
    beats = count(HEARTBEAT_SECONDS, HEARTBEAT_SECONDS)
    while True:
        try:
            return child.wait(HEARTBEAT_SECONDS)
        except subprocess.TimeoutExpired:
            say(f"    still working ({next(beats)} s)")


def environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in UNSET_VARIABLES}
    # pip and Node each take a private certificate authority from a variable of their own.
    bundle = os.environ.get("SSL_CERT_FILE")
    trust = {"PIP_CERT": bundle, "NODE_EXTRA_CA_CERTS": bundle} if bundle else {}
    isolation = {"PYTHONNOUSERSITE": "1", "PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0"}
    return trust | inherited | isolation


def output_of(command: Command) -> str | None:
    """What a quick query prints, or None if the program is missing or fails."""
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def exec_command(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Replaces this process, so that signals and the exit status are the command's own."""
    # Python ignores these, and ignoring would be inherited.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), {**os.environ, **variables})
