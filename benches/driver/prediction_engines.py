"""Predicts loads and settings from one `profile` run, and sets them beside their measurements.

A machine's speed drifts, so the profile is paused after every second pass for a run of the cases. A
folder that has the runs already is only predicted again.
"""

import json
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import tomllib

from product import Json, Product

ROUNDS = 5
END_OF_A_PASS = re.compile(r"\[\d+/\d+\] .* completed")
KV_TOKENS = 32768

# The machine is slower while it takes back the memory of engines that have ended.
SETTLE_SECONDS = 4

# Each figure with its name and the error that it may have.
FIGURES = {
    "output_tokens_per_s": ("Throughput", 0.03),
    "tpot_mean_ms": ("TPOT", 0.05),
    "ttft_mean_ms": ("TTFT", 0.10),
    "ttft_p99_ms": ("TTFT p99", 0.15),
}

WORKLOADS = {
    "same": """
cache.slots = 16
[[case]]
name = "short answers"
lengths = { input = 300, output = { dist = "uniform", min = 8, max = 24 } }
arrival.users = 2
window.requests = 24
[[case]]
name = "long answers"
lengths = { input = 60, output = { dist = "uniform", min = 100, max = 300 } }
arrival.users = 12
window.requests = 24
[[case]]
name = "open loop"
lengths.input = { dist = "lognormal", median = 150, p95 = 500, max = 1500 }
lengths.output = { dist = "uniform", min = 10, max = 50 }
arrival.rate = 2
window.requests = 20
[[case]]
name = "shared prefixes"
lengths = { input = 800, output = { dist = "uniform", min = 20, max = 60 } }
prefix = { ratio = 0.85, groups = 2 }
arrival.users = 5
window.requests = 20
""",
    "small": """
cache = { slots = 4, kv_tokens = 2048 }
[[case]]
name = "4 slots, batches of 256"
lengths = { input = 200, output = { dist = "uniform", min = 20, max = 80 } }
arrival.users = 10
window.requests = 30
[[case]]
name = "the same, near its cache's size"
lengths = { input = 400, output = { dist = "uniform", min = 60, max = 110 } }
arrival.users = 6
window.requests = 12
""",
}
SMALL_FLAGS = {
    "llama.cpp": ["--batch-size", "256"],
    "vllm": ["--max-num-batched-tokens", "256", "--max-num-seqs", "4"],
}
WITH = {"same": [], "small": ["--with", "slots=4", "--with", "batch_tokens=256"]}


def measure(product: Product, lineup: Path) -> None:
    engines = tomllib.loads(lineup.read_text())["engine"]
    small = [engine | {"args": engine["args"] + SMALL_FLAGS[engine["kind"]]} for engine in engines]
    product.write_lineup("same.lineup.toml", engines, kv_tokens=KV_TOKENS)
    product.write_lineup("small.lineup.toml", small, kv_tokens=KV_TOKENS)
    for name, text in WORKLOADS.items():
        (product.folder / f"{name}.toml").write_text(text)
    if not (product.folder / "profile").exists():
        run_interleaved(product)
    print("Each cell: the error, and the spread of the measurements. * is outside its interval.\n")
    print(f"| Engine | Case | {' | '.join(name for name, _ in FIGURES.values())} |")
    print("|---|---|" + "--:|" * len(FIGURES))
    cells = [cell for name in WORKLOADS for cell in print_errors(product, name)]
    print(f"\nWithin the goal or the spread: {sum(good for good, _ in cells)} of {len(cells)}")
    print(f"Inside the interval: {sum(inside for _, inside in cells)} of {len(cells)}")


def run_interleaved(product: Product) -> None:
    runs = [(name, f"{name}-{turn}") for turn in range(ROUNDS) for name in WORKLOADS]
    flags = ["--lineup", "same.lineup.toml", "--out", "profile"]
    with subprocess.Popen(
        [product.program, "run", "profile", *flags],
        cwd=product.folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as profile:
        for number, _ in enumerate(filter(END_OF_A_PASS.match, profile.stderr or [])):
            if number % 2 == 1 and runs:
                name, out = runs.pop(0)
                # A pass sends nothing in its first 50 ms, so no request is open.
                profile.send_signal(signal.SIGSTOP)
                try:
                    product.run(
                        "run", f"{name}.toml", "--lineup", f"{name}.lineup.toml", "--out", out
                    )
                    time.sleep(SETTLE_SECONDS)
                finally:
                    profile.send_signal(signal.SIGCONT)
    if profile.returncode or runs:
        sys.exit(f"error: the profile in {product.folder} did not run to its end")


def print_errors(product: Product, name: str) -> list[tuple[bool, bool]]:
    """For each figure, whether its error is small enough and whether its interval holds it."""
    out = f"predicted-{name}-{len(list(product.folder.iterdir()))}"
    product.run("predict", "profile", f"{name}.toml", *WITH[name], "--out", out)
    rounds: dict[tuple[str, str], dict[str, list[Json]]] = {}
    for turn in range(ROUNDS):
        compared = json.loads(product.run("compare", out, f"{name}-{turn}", "--json"))
        for found in compared["prediction_errors"]:
            by_figure = rounds.setdefault((found["engine"], found["label"]), {})
            by_figure.setdefault(found["figure"], []).append(found)
    verdicts = []
    for (engine, label), by_figure in sorted(rounds.items()):
        cells = []
        for figure, (_, goal) in FIGURES.items():
            values = [found["measured"] for found in by_figure[figure]]
            mean = statistics.mean(values)
            spread = (max(values) - min(values)) / mean
            error = by_figure[figure][0]["predicted"] / mean - 1
            low, high = by_figure[figure][0]["interval"]
            verdicts.append((abs(error) <= max(goal, spread), low <= mean <= high))
            cells.append(f"{error:+.1%} ({spread:.0%}){'' if verdicts[-1][1] else '*'}")
        print(f"| {engine} | {label} | {' | '.join(cells)} |")
    return verdicts
