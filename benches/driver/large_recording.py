#!/usr/bin/env python3
"""Measures `inspect`, and the start of a replay, on a generated Azure file of 27 million rows.

Builds abreast for release and writes 1.1 GB to a temporary folder. Exits with 1 on a missed target.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
WEEK_SECONDS = 7 * 86_400
MOST_INSPECT_SECONDS = 30
MOST_START_SECONDS = 2
MOST_MEGABYTES = 200


def build() -> str:
    command = [
        "cargo",
        "build",
        "--release",
        "--locked",
        "--message-format=json-render-diagnostics",
    ]
    said = subprocess.run(
        command, cwd=PROJECT, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return str(
        [path for line in said.splitlines() if (path := json.loads(line).get("executable"))][-1]
    )


def generate(path: Path, rows: int) -> tuple[int, int]:
    """Writes a week as Azure's 2024 files spell it. Gives the rows and their input tokens."""
    draw = random.Random(1)
    each_second = -(-rows // WEEK_SECONDS)
    seconds = []
    for _ in range(997):
        micros = sorted(draw.randrange(1_000_000) for _ in range(each_second))
        inputs = [min(8000, 1 + int(draw.lognormvariate(7, 0.9))) for _ in micros]
        ends = [
            f".{at:06}+00:00,{size},{draw.randrange(1, 300)}\n"
            for at, size in zip(micros, inputs, strict=True)
        ]
        seconds.append((ends, sum(inputs)))
    count, total = -(-rows // each_second), 0
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for second in range(count):
            start = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(1_715_472_000 + second))
            ends, tokens = draw.choice(seconds)
            file.write(start + start.join(ends))
            total += tokens
    return count * each_second, total


def peak_megabytes(process: "subprocess.Popen[str]") -> float:
    """Waits for the process to end."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def inspect(abreast: str, path: Path, expected: tuple[int, int]) -> tuple[float, float]:
    start = time.monotonic()
    with subprocess.Popen(
        [abreast, "inspect", path, "--json"], stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        found = json.load(process.stdout)
        megabytes = peak_megabytes(process)
    if (found["requests"], found["input_tokens"]["sum"]) != expected:
        sys.exit(f"error: inspect did not find the {expected} rows and tokens that were written")
    return time.monotonic() - start, megabytes


def replay(abreast: str, path: Path) -> tuple[float, float]:
    """From the command's start to its first recorded request, and its memory over 10 s."""
    quick = ["--port", "0", "--ttft", "0s", "--tpot", "1ms"]
    with subprocess.Popen([abreast, "mock", *quick], stdout=subprocess.PIPE, text=True) as mock:
        assert mock.stdout
        url, out = mock.stdout.readline().split()[-1], path.with_name("run")
        command = [abreast, "run", str(path), "--engine", url, "--out", str(out)]
        start = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        run = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True
        )
        time.sleep(10)
        run.send_signal(signal.SIGINT)
        megabytes = peak_megabytes(run)
        mock.terminate()
    epoch = json.loads((out / "manifest.json").read_text())["epoch"]["monotonic_ns"]
    return (epoch + first_send(out) - start) / 1e9, megabytes


def first_send(out: Path) -> int:
    events = json.loads((out / "timeline.json").read_text())["traceEvents"]
    return int(min(event["ts"] for event in events if event.get("cat") == "request") * 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=27_000_000)
    parser.add_argument("--abreast", metavar="PROGRAM", help="measure this build")
    arguments = parser.parse_args()
    abreast = arguments.abreast or build()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "azure.csv"
        expected = generate(path, arguments.rows)
        print(f"{expected[0]:,} rows, {path.stat().st_size / 1e9:.2f} GB")
        results = [
            ("inspect", MOST_INSPECT_SECONDS, *inspect(abreast, path, expected)),
            ("run, to the first request", MOST_START_SECONDS, *replay(abreast, path)),
        ]
    for name, most, seconds, megabytes in results:
        memory = f"{megabytes:.0f} MB at most (target {MOST_MEGABYTES})"
        print(f"{name}: {seconds:.2f} s (target {most}), {memory}")
    sys.exit(
        any(
            seconds >= most or megabytes >= MOST_MEGABYTES
            for _, most, seconds, megabytes in results
        )
    )


if __name__ == "__main__":
    main()
