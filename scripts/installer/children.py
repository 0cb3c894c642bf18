"""Starts the programs that build and install, and ends them together with what they started."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from messages import job_name

Child = subprocess.Popen[bytes]

GRACE_SECONDS = 5

_lock = threading.Lock()
_of_jobs: set[Child] = set()
_stopping = threading.Event()


class StoppedError(Exception):
    """Ends a job once another has failed, or the user has interrupted. It is never shown."""


@contextmanager
def start(command: Sequence[str | Path], **options: Any) -> Iterator[Child]:
    """A job's program leads a process group, since Cargo does not end its compilers itself."""
    in_job = job_name() is not None
    with _lock:
        if _stopping.is_set():
            raise StoppedError
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=in_job, **options
        )
        if in_job:
            _of_jobs.add(child)
    try:
        yield child
    except KeyboardInterrupt:
        # Not SIGKILL at once: Ninja has to end its compilers, each in a process group of its own.
        child.terminate()
        if not ends_in_time(child):
            child.kill()
        raise
    finally:
        with _lock:
            _of_jobs.discard(child)
    if _stopping.is_set():
        raise StoppedError


def stop_all() -> None:
    """Ends every job's programs, and lets no more start."""
    with _lock:
        _stopping.set()
        running = list(_of_jobs)
    for child in running:
        signal_group(child, signal.SIGTERM)
    for child in running:
        if not ends_in_time(child):
            signal_group(child, signal.SIGKILL)


def signal_group(child: Child, number: signal.Signals) -> None:
    # For a group that has just ended, macOS reports a lack of permission.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)


def ends_in_time(child: Child) -> bool:
    try:
        child.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True
