"""Runs independent steps side by side. The first failure, or Ctrl-C, ends them all."""

import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import children
from messages import say

HEARTBEAT_SECONDS = 60

Outcome = tuple[str, Exception | None]


def run_together(jobs: Mapping[str, Callable[[], object]]) -> dict[str, object]:
    """Returns each job's result. Its lines start with its name, which is also its thread's."""
    results: dict[str, object] = {}
    outcomes: queue.Queue[Outcome] = queue.Queue()

    def work(name: str) -> None:
        try:
            results[name] = jobs[name]()
        except Exception as error:
            outcomes.put((name, error))
        else:
            outcomes.put((name, None))

    with signals_as_interrupts():
        try:
            for name in jobs:
                # A daemon, so that a stalled download cannot hold up Ctrl-C.
                threading.Thread(target=work, args=[name], name=name, daemon=True).start()
            wait(list(jobs), outcomes)
        except BaseException:
            children.stop_all()
            raise
    return results


def wait(running: list[str], outcomes: queue.Queue[Outcome]) -> None:
    started = time.monotonic()

    def elapsed() -> str:
        minutes, seconds = divmod(int(time.monotonic() - started), 60)
        return f"{minutes} min {seconds} s"

    while running:
        try:
            name, error = outcomes.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            say(f"Still working after {elapsed()}: {', '.join(running)}")
            continue
        if error:
            raise error
        running.remove(name)
        say(f"[{name}] Done after {elapsed()}")


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """The jobs' programs are in sessions of their own, so the terminal's signals miss them."""
    signals = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    # Under nohup, SIGHUP is ignored and must stay so.
    taken = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
