"""Predicts loads and settings from one `profile` run, and sets them beside their measurements.

A machine's speed drifts, so the profile is paused after every second pass for a run of the cases.
The engines are measured one after the other, since on a small machine each is faster while the
other is idle. A folder that has the runs already is only predicted again.
"""

import json
import statistics
import sys
from pathlib import Path

import tomllib

from paused_run import PausedRun
from product import Json, Product

ROUNDS = 6
KV_TOKENS = 32768

# Each figure with its name and the error that it may have.
FIGURES = {
    "output_tokens_per_s": ("Throughput", 0.03),
    "tpot_mean_ms": ("TPOT", 0.05),
    "ttft_mean_ms": ("TTFT", 0.10),
    "ttft_p99_ms": ("TTFT p99", 0.15),
}

# A prediction is of a warm engine, so each run begins with a case that is not judged.
WARM_UP = "warm-up"
WORKLOADS = {
    "same": """
cache.slots = 16
[[case]]
name = "warm-up"
lengths.input = { dist = "lognormal", median = 80, p95 = 800, max = 1500 }
lengths.output = { dist = "uniform", min = 4, max = 16 }
arrival.users = 128
window.requests = 160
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
name = "warm-up"
lengths.input = { dist = "uniform", min = 8, max = 450 }
lengths.output = { dist = "uniform", min = 4, max = 16 }
arrival.users = 8
window.requests = 24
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
    products = []
    for engine in tomllib.loads(lineup.read_text())["engine"]:
        products.append(Product(product.program, product.folder / engine["kind"]))
        if not products[-1].folder.exists():
            run_interleaved(products[-1], engine)
    print("Each cell: the error, and the spread of the measurements. * is outside its interval.\n")
    print(f"| Engine | Case | {' | '.join(name for name, _ in FIGURES.values())} |")
    print("|---|---|" + "--:|" * len(FIGURES))
    cells = [cell for own in products for name in WORKLOADS for cell in print_errors(own, name)]
    print(f"\nWithin the goal or the spread: {sum(good for good, _ in cells)} of {len(cells)}")
    print(f"Inside the interval: {sum(inside for _, inside in cells)} of {len(cells)}")


def run_interleaved(product: Product, engine: Json) -> None:
    product.folder.mkdir()
    small = engine | {"args": engine["args"] + SMALL_FLAGS[engine["kind"]]}
    product.write_lineup("same.lineup.toml", [engine], kv_tokens=KV_TOKENS)
    product.write_lineup("small.lineup.toml", [small], kv_tokens=KV_TOKENS)
    for name, text in WORKLOADS.items():
        (product.folder / f"{name}.toml").write_text(text)
    with PausedRun(product, "profile", "--lineup", "same.lineup.toml", "--out", "profile") as run:
        for turn in range(ROUNDS):
            for name in WORKLOADS:
                with run.paused_after_two_passes():
                    flags = ["--lineup", f"{name}.lineup.toml", "--out", f"{name}-{turn}"]
                    product.run("run", f"{name}.toml", *flags)
    if json.loads((product.folder / "profile/manifest.json").read_text())["engines"][0].get("died"):
        sys.exit(f"error: the engine died during the profile in {product.folder}")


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
        if label.startswith(WARM_UP):
            continue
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
