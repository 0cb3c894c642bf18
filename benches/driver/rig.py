"""The server on one core, and a client on another, with what the client cost."""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Command = Sequence[str | Path]

CLIENT_CORE, SERVER_CORE = sorted(os.sched_getaffinity(0))[0], sorted(os.sched_getaffinity(0))[-1]
TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Load:
    """Closed with `streams`, or open at `rate`."""

    requests: int
    streams: int = 0
    rate: int = 0
    prompt: int = 32
    tokens: int = 100
    ttft_ms: float = 50
    itl_ms: float = 20
    log_tokens: bool = False


@dataclass
class Cost:
    began_ns: int
    seconds: float = 0
    cpu_seconds: float = 0
    # Of its largest process.
    peak_mb: float = 0
    # Until it printed that its level was over. Only abreast says so.
    replay_cpu_seconds: float | None = None
    memory_mb: list[float] = field(default_factory=list)
    failure: str | None = None


@dataclass
class Bench:
    folder: Path
    url: str
    server: "subprocess.Popen[str]"

    def truth(self) -> list[dict[str, Any]]:
        """Stops the server, and gives its log in order of arrival."""
        self.server.terminate()
        self.server.wait()
        with (self.folder / "truth.jsonl").open() as lines:
            return sorted(map(json.loads, lines), key=lambda row: row["arrival_ns"])


def pinned(core: int, command: Command) -> list[str]:
    return ["taskset", "-c", str(core), *map(str, command)]


@contextmanager
def serving(load: Load) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as name:
        timing = [
            "--ttft-ms",
            str(load.ttft_ms),
            "--itl-ms",
            str(load.itl_ms),
            *["--log-tokens"] * load.log_tokens,
        ]
        command = [
            f"{os.environ['RIG']}/metronome",
            "--port",
            "0",
            "--log",
            f"{name}/truth.jsonl",
            *timing,
        ]
        with subprocess.Popen(
            pinned(SERVER_CORE, command), stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                assert server.stdout
                yield Bench(Path(name), server.stdout.readline().split()[-1], server)
            finally:
                server.terminate()


@contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [
        subprocess.Popen(pinned(CLIENT_CORE, ["sh", "-c", "while :; do :; done"]))
        for _ in range(count)
    ]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def run(command: Command, folder: Path) -> Cost:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    os.sched_setaffinity(0, {SERVER_CORE})
    print(f"  running {Path(command[0]).name}", file=sys.stderr)
    cost = Cost(time.monotonic_ns())
    lines = []
    is_over = threading.Event()
    weighed = pinned(CLIENT_CORE, [f"{os.environ['RIG']}/weigh", "cost", *command])
    output = subprocess.PIPE
    with subprocess.Popen(weighed, cwd=folder, stdout=output, stderr=subprocess.STDOUT) as client:
        assert client.stdout
        pid = int(client.stdout.readline())
        threading.Thread(target=watch, args=(pid, cost, is_over)).start()
        for line in client.stdout:
            lines.append(line.decode(errors="replace"))
            if line.startswith(b"[1/1]") and b" completed, " in line:
                cost.replay_cpu_seconds = sum(stat(pid)[11:13]) / os.sysconf("SC_CLK_TCK")
        is_over.set()
    cost.seconds = (time.monotonic_ns() - cost.began_ns) / 1e9
    cost.cpu_seconds, peak_kib = map(float, (folder / "cost").read_text().split())
    cost.peak_mb = peak_kib * 1024 / 1e6
    if client.returncode != 0:
        cost.failure = f"exit {client.returncode}"
        print("".join(lines[-15:]), file=sys.stderr)
    return cost


def watch(pid: int, cost: Cost, is_over: threading.Event) -> None:
    with suppress(FileNotFoundError, ProcessLookupError):
        while not is_over.wait(1):
            if cost.replay_cpu_seconds is None:
                cost.memory_mb.append(stat(pid)[21] * resource.getpagesize() / 1e6)
            if time.monotonic_ns() - cost.began_ns > TIMEOUT_SECONDS * 1e9:
                os.kill(pid, signal.SIGTERM)


def stat(pid: int) -> list[int]:
    """The fields of /proc/PID/stat from the third on, with 0 for the state."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return [0, *map(int, fields[1:])]
