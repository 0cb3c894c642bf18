"""An `abreast run` that is paused between two passes, so that something else can be measured.

A signal alone would land in a health check, which then times out, or while an engine still writes
its log. So the run's stderr is filled up, which blocks it at the line that ends a pass. It is
stopped only when its engine has gone idle. This needs Linux.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from product import Product

END_OF_A_PASS = re.compile(r"\[\d+/\d+\] .* completed")

# Of one CPU, over one second.
IDLE_SHARE = 0.15
MAX_SECONDS_UNTIL_IDLE = 120

# The machine is slower while it takes back the memory of an engine that has ended.
SETTLE_SECONDS = 4


class PausedRun:
    def __init__(self, product: Product, *arguments: str) -> None:
        reader, writer = os.pipe()
        self.process = subprocess.Popen(
            [product.program, "run", *arguments],
            cwd=product.folder,
            stdout=subprocess.DEVNULL,
            stderr=writer,
            start_new_session=True,
        )
        os.close(writer)
        self.stderr = os.fdopen(reader)

    def __enter__(self) -> "PausedRun":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self.process.terminate()
        with self.stderr:
            rest = self.stderr.read().strip()
        if self.process.wait() and not error:
            sys.exit(f"error: the paused run failed:\n{rest}")

    @contextlib.contextmanager
    def paused_after_two_passes(self) -> Iterator[None]:
        self.read_end_of_a_pass()
        self.fill_stderr()
        self.wait_until_idle()
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
            time.sleep(SETTLE_SECONDS)
        finally:
            self.process.send_signal(signal.SIGCONT)
        self.read_end_of_a_pass()

    def read_end_of_a_pass(self) -> None:
        if not any(END_OF_A_PASS.match(line) for line in self.stderr):
            sys.exit("error: the paused run ended early")

    def fill_stderr(self) -> None:
        pipe = os.open(f"/proc/{self.process.pid}/fd/2", os.O_WRONLY | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(pipe, b"\n")
        os.close(pipe)

    def wait_until_idle(self) -> None:
        for _ in range(MAX_SECONDS_UNTIL_IDLE):
            before = self.cpu_seconds()
            time.sleep(1)
            if 0 <= self.cpu_seconds() - before < IDLE_SHARE:
                return
        sys.exit("error: the engine of the paused run does not go idle")

    def cpu_seconds(self) -> float:
        """Of its session, which holds the engines that it launched."""
        ticks = 0
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = path.read_text().rpartition(")")[2].split()
                session, user, system = (int(fields[at]) for at in (3, 11, 12))
                ticks += user + system if session == self.process.pid else 0
        return ticks / os.sysconf("SC_CLK_TCK")
