"""Measures `inspect`, and the start of a replay, on a generated Azure file of 27 million rows.

Builds abreast for release and writes 1.1 GB to a temporary folder. Exits with 1 on a missed target.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import child

WEEK_SECONDS = 7 * 86_400
MAX_INSPECT_SECONDS = 30
MAX_START_SECONDS = 2
MAX_MEGABYTES = 200


def generate(path: Path, rows: int) -> tuple[int, int]:
    """Writes a week as Azure's 2024 files spell it. Gives the rows and their input tokens."""
    generator = random.Random(1)
    each_second = -(-rows // WEEK_SECONDS)
    seconds = []
    for _ in range(997):
        micros = sorted(generator.randrange(1_000_000) for _ in range(each_second))
        inputs = [min(8000, 1 + int(generator.lognormvariate(7, 0.9))) for _ in micros]
        ends = [
            f".{at:06}+00:00,{size},{generator.randrange(1, 300)}\n"
            for at, size in zip(micros, inputs, strict=True)
        ]
        seconds.append((ends, sum(inputs)))
    count, total = -(-rows // each_second), 0
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for second in range(count):
            start = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(1_715_472_000 + second))
            ends, tokens = generator.choice(seconds)
            file.write(start + start.join(ends))
            total += tokens
    return count * each_second, total


def inspect(abreast: str, path: Path, expected: tuple[int, int]) -> tuple[float, float]:
    start = time.monotonic()
    with subprocess.Popen(
        [abreast, "inspect", path, "--json"], stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        found = json.load(process.stdout)
        megabytes = child.wait(process).peak_mb
    if (found["requests"], found["input_tokens"]["sum"]) != expected:
        sys.exit(f"error: inspect did not find the {expected} rows and tokens that were written")
    return time.monotonic() - start, megabytes


def replay(abreast: str, path: Path) -> tuple[float, float]:
    """From the command's start to its first recorded request, and its memory over 10 s."""
    quick = ["--port", "0", "--ttft", "0s", "--tpot", "1ms"]
    with subprocess.Popen([abreast, "mock", *quick], stdout=subprocess.PIPE, text=True) as mock:
        assert mock.stdout
        url = mock.stdout.readline().split()[-1]
        out = path.with_name("run")
        command = [abreast, "run", str(path), "--engine", url, "--out", str(out)]
        start = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        run = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True
        )
        time.sleep(10)
        run.send_signal(signal.SIGINT)
        megabytes = child.wait(run).peak_mb
        mock.terminate()
    epoch = json.loads((out / "manifest.json").read_text())["epoch"]["monotonic_ns"]
    return (epoch + first_send(out) - start) / 1e9, megabytes


def first_send(out: Path) -> int:
    events = json.loads((out / "timeline.json").read_text())["traceEvents"]
    return int(min(event["ts"] for event in events if event.get("cat") == "request") * 1000)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/large-recording", description=__doc__)
    parser.add_argument("--rows", type=int, default=27_000_000)
    parser.add_argument("--abreast", metavar="PROGRAM", help="measure this, and build nothing")
    arguments = parser.parse_args()
    abreast = arguments.abreast
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "azure.csv"
        expected = generate(path, arguments.rows)
        print(f"{expected[0]:,} rows, {path.stat().st_size / 1e9:.2f} GB")
        results = [
            ("inspect", MAX_INSPECT_SECONDS, *inspect(abreast, path, expected)),
            ("run, to the first request", MAX_START_SECONDS, *replay(abreast, path)),
        ]
    for name, max_seconds, seconds, megabytes in results:
        memory = f"{megabytes:.0f} MB at most (target {MAX_MEGABYTES})"
        print(f"{name}: {seconds:.2f} s (target {max_seconds}), {memory}")
    sys.exit(
        any(
            seconds >= max_seconds or megabytes >= MAX_MEGABYTES
            for _, max_seconds, seconds, megabytes in results
        )
    )


if __name__ == "__main__":
    main()
