"""Measures how time and memory grow with the turns of conversations and the size of a run."""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import child

USERS = 32
# Each case has this many requests, or one conversation for each user if that is more.
CONVERSATION_REQUESTS = 9600
TURNS = (30, 300, 1000)
ENGINES = ("llama.cpp", "vllm")


@dataclass(frozen=True)
class LargeRun:
    label: str
    # The rate and the duration of the short run that is repeated.
    rate: float
    seconds: int
    copies: int
    with_real_metrics: bool


LARGE_RUNS = {
    "million": LargeRun("A million requests", 50, 4, 2500, with_real_metrics=False),
    "day": LargeRun("A day of metrics", 0.25, 4, 21_600, with_real_metrics=True),
}


def measure(case: str, command: list[str]) -> None:
    """Runs the command, and prints its row of the table."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, text=True)
        usage = child.wait(process)
        if process.returncode != 0:
            errors.seek(0)
            sys.exit(f"{errors.read()}error: {' '.join(command)} exited with {process.returncode}")
    seconds = time.monotonic() - start
    figures = f"{seconds:.2f} s | {usage.cpu_seconds:.2f} s | {usage.peak_mb:,.0f} MB"
    print(f"| {case} | `{command[1]}` | {figures} |", flush=True)


@contextmanager
def mock(abreast: str) -> Iterator[str]:
    """Yields the URL of a mock. A mock that abreast launched would count in its peak memory."""
    command = [abreast, "mock", "--port", "0", "--ttft", "0s", "--tpot", "1ms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def conversations(abreast: str, scratch: Path) -> None:
    for turns in TURNS:
        requests = max(CONVERSATION_REQUESTS, USERS * turns)
        workload = scratch / f"turns-{turns}.toml"
        workload.write_text(
            f"lengths = {{ input = 8, output = 2 }}\nconversation.turns = {turns}\n"
            f"arrival.users = {USERS}\nwindow.requests = {requests}\n"
        )
        case = f"{USERS} users, {turns:,} turns, {requests:,} requests"
        measure(case, [abreast, "inspect", str(workload)])
        with mock(abreast) as url:
            out = scratch / f"turns-{turns}"
            measure(case, [abreast, "run", str(workload), "--engine", url, "--out", str(out)])


def repeat_run(source: Path, out: Path, run: LargeRun) -> None:
    # A child process inherits its parent's peak memory, so the parent never loads DuckDB.
    import large_runs

    large_runs.repeat_run(source, out, run.copies, run.with_real_metrics)


def generate(abreast: str, run: LargeRun, scratch: Path, out: Path) -> None:
    workload = scratch / f"{out.name}.toml"
    workload.write_text(
        f'lengths = {{ input = 32, output = 8 }}\nwindow.duration = "{run.seconds}s"\n'
        f'arrival = {{ process = "constant", rate = {run.rate} }}\n'
    )
    lineup = scratch / "lineup.toml"
    lineup.write_text("".join(f'[[engine]]\nname = "{name}"\nkind = "mock"\n' for name in ENGINES))
    source = scratch / f"{out.name}-source"
    command = [abreast, "run", str(workload), "--lineup", str(lineup), "--out", str(source)]
    subprocess.run(command, check=True, capture_output=True)
    generator = multiprocessing.Process(target=repeat_run, args=(source, out, run))
    generator.start()
    generator.join()
    if generator.exitcode != 0:
        sys.exit(f"error: could not generate {out}")


def main() -> None:
    parts = ["conversations", *LARGE_RUNS]
    parser = argparse.ArgumentParser(prog="benches/growth", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all"
    )
    parser.add_argument("--abreast", metavar="PROGRAM", help="measure this, and build nothing")
    parser.add_argument(
        "--keep", metavar="DIR", type=Path, help="keep the large run folders here, and reuse them"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part called {', '.join(unknown)}")
    print("| Case | Command | Time | CPU time | Peak memory |\n|---|---|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for part in arguments.parts or parts:
            if part == "conversations":
                conversations(arguments.abreast, scratch)
                continue
            run = LARGE_RUNS[part]
            folder = (arguments.keep or scratch) / part
            if not folder.exists():
                generate(arguments.abreast, run, scratch, folder)
            measure(run.label, [arguments.abreast, "explain", str(folder), "e1.l0.r0.12345"])
            measure(run.label, [arguments.abreast, "report", str(folder)])


if __name__ == "__main__":
    main()
