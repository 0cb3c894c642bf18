"""Sets `abreast tune` against an exhaustive measurement and against random search.

It measures every setting of a space once, and gives `tune` a fifth of that time. Random search gets
the same time: it is drawn from those measurements, and five draws stand for it, from the middle of
each fifth of its results. The choices of all three are then measured again in interleaved repeats,
since the best of many noisy measurements is too good. Exits with 1 if `tune` is behind the best by
more than 3% and than noise, if it takes longer than it may, or if it is not ahead of the mean of
those draws.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tomllib

from product import Json, Product

SHARE_OF_TIME = 1 / 5
MAX_SHORTFALL = 0.03
BEST_MEASURED_AGAIN = 3
RANDOM_DRAWS = 1001
DRAWS_MEASURED_AGAIN = (0.1, 0.3, 0.5, 0.7, 0.9)
REPEATS = 5
T_95 = 2.776

# In each repeat. vLLM's passes differ more, and cost little beside its launch.
PASSES = {"llama.cpp": 1, "vllm": 4}

WINDOW = 'window = { warmup = "1s", duration = "4s" }\n'
WORKLOADS = {
    "chat": """\
lengths.input = { dist = "uniform", min = 64, max = 512 }
lengths.output = { dist = "uniform", min = 16, max = 96 }
prefix = { ratio = 0.5, groups = 4 }
arrival.users = 16
""",
    "documents": """\
lengths.input = { dist = "uniform", min = 256, max = 768 }
lengths.output = { dist = "uniform", min = 8, max = 32 }
prefix = { ratio = 0.75, groups = 2 }
arrival.users = 8
""",
}

# For each kind: the user's own flags, and the space.
SPACES: dict[str, tuple[list[str], dict[str, list[Json]]]] = {
    "llama.cpp": (
        ["--parallel", "4"],
        {
            "--parallel": [1, 2, 4, 8, 16],
            "--batch-size": [64, 2048],
            "--kv-unified": [False, True],
            "--ubatch-size": [16, 64, 512],
            "--flash-attn": ["on", "off"],
        },
    ),
    "vllm": (
        ["--max-num-seqs", "4"],
        {
            "--max-num-seqs": [1, 2, 4, 8, 16],
            "--max-num-batched-tokens": [16, 32, 64, 256, 2048],
            "--block-size": [32, 128],
            "--no-enable-prefix-caching": [False, True],
        },
    ),
}
SPELLINGS = {"-fa": "--flash-attn"}


@dataclass
class Measured:
    flags: list[str]
    tokens_per_s: float
    seconds: float


def flags_of(setting: dict[str, Json]) -> list[str]:
    words = [[flag] if value is True else [flag, str(value)] for flag, value in setting.items()]
    return [word for pair in words if pair[-1] != "False" for word in pair]


def with_flags(engine: Json, flags: list[str]) -> Json:
    """Takes the space's flags out of the lineup's own, all of which have a value."""
    space, kept = SPACES[engine["kind"]][1], list(engine["args"])
    for position in reversed(range(len(kept))):
        if SPELLINGS.get(kept[position], kept[position]) in space:
            del kept[position : position + 2]
    return engine | {"args": kept + flags}


def timed(product: Product, out: str, *arguments: str) -> float:
    """The seconds that the command took. One that has been run into `out` is not run again."""
    record = product.folder / f"{out}.seconds"
    if not record.exists():
        start = time.monotonic()
        product.run(*arguments, "--out", out)
        record.write_text(str(time.monotonic() - start))
    return float(record.read_text())


def exhaustive(product: Product, engine: Json, keys: Json) -> list[Measured]:
    """In a random order, so that a change in the machine's speed favours no flag."""
    space = SPACES[engine["kind"]][1]
    settings = [dict(zip(space, row, strict=True)) for row in itertools.product(*space.values())]
    random.Random(0).shuffle(settings)
    measured = []
    for number, flags in enumerate(map(flags_of, settings)):
        out = f"all-{number}"
        product.write_lineup("one.toml", [with_flags(engine, flags)], **keys)
        seconds = timed(product, out, "run", "workload.toml", "--lineup", "one.toml")
        result = product.summary(out)["results"][0]
        measured.append(Measured(flags, result["spread_output_tokens_per_s"], seconds))
        print(f"{number + 1} of {len(settings)}: {json.dumps(vars(measured[-1]))}", file=sys.stderr)
    return measured


def random_search(measured: list[Measured], budget: float) -> list[Measured]:
    generator = random.Random(1)
    choices = []
    for _ in range(RANDOM_DRAWS):
        order = generator.sample(measured, len(measured))
        spent = itertools.accumulate(setting.seconds for setting in order)
        tried = order[: sum(seconds <= budget for seconds in spent)]
        choices.append(max(tried, key=lambda setting: setting.tokens_per_s))
    choices.sort(key=lambda setting: setting.tokens_per_s)
    return [choices[int(quantile * RANDOM_DRAWS)] for quantile in DRAWS_MEASURED_AGAIN]


def tune(product: Product, engine: Json, keys: Json, budget: float) -> tuple[Json, float]:
    own, space = SPACES[engine["kind"]]
    product.write_lineup("space.toml", [with_flags(engine, own) | {"vary": space}], **keys)
    flags = ["--lineup", "space.toml", "--budget", f"{budget:.0f}s"]
    seconds = timed(product, "tuned", "tune", "workload.toml", *flags)
    return tomllib.loads((product.folder / "tuned/tuned.toml").read_text())["engine"][0], seconds


def measure_again(product: Product, entries: dict[str, Json], keys: Json) -> dict[str, list[float]]:
    """Each repeat is a run of its own, so that each entry is sized as it was before."""
    speeds: dict[str, list[float]] = {name: [] for name in entries}
    for repeat in range(REPEATS):
        for name in list(entries)[:: -1 if repeat % 2 else 1]:
            out = f"again-{repeat}-{name.replace(' ', '-')}"
            product.write_lineup("one.toml", [entries[name]], **keys)
            seed = ["--set", f"seed={repeat + 1}"]
            passes = ["--set", f"window.repeats={PASSES[entries[name]['kind']]}"]
            timed(product, out, "run", "workload.toml", "--lineup", "one.toml", *seed, *passes)
            speeds[name].append(product.summary(out)["results"][0]["spread_output_tokens_per_s"])
    return speeds


def ratio(ours: list[float], theirs: list[float]) -> tuple[float, float]:
    """The mean of the repeats' ratios, and half the width of its 95% interval."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return statistics.mean(ratios), T_95 * statistics.stdev(ratios) / len(ratios) ** 0.5


def compare(product: Product, engine: Json, keys: Json, only_exhaustive: bool) -> bool:
    measured = exhaustive(product, engine, keys)
    if only_exhaustive:
        return True
    total = sum(setting.seconds for setting in measured)
    budget = SHARE_OF_TIME * total
    tuned, seconds = tune(product, engine, keys, budget)
    ranking = sorted(measured, key=lambda setting: -setting.tokens_per_s)
    by_rank = {f"rank {at + 1}": with_flags(engine, it.flags) for at, it in enumerate(ranking)}
    best = list(by_rank)[:BEST_MEASURED_AGAIN]
    drawn = [f"rank {ranking.index(setting) + 1}" for setting in random_search(measured, budget)]
    entries = {name: entry for name, entry in by_rank.items() if name in best + drawn}
    entries["tune"] = tuned
    speeds = measure_again(product, entries, keys)
    print(f"{engine['kind']}: {len(measured)} settings in {total:.0f} s; tune took {seconds:.0f} s")
    print("| Choice | Tokens/s | `tune` over it | Flags |\n|---|--:|--:|---|")
    for name, own in speeds.items():
        mean, margin = ratio(speeds["tune"], own)
        flags = " ".join(entries[name]["args"])
        print(f"| {name} | {statistics.mean(own):.0f} | {mean:.3f} ± {margin:.3f} | {flags} |")
    of_draws = [statistics.mean(speeds[name][at] for name in drawn) for at in range(REPEATS)]
    lead, margin = ratio(speeds["tune"], of_draws)
    print(f"Random search chose {', '.join(drawn)}.")
    print(f"`tune` over their mean: {lead:.3f} ± {margin:.3f}", flush=True)
    mean, margin = ratio(speeds["tune"], max((speeds[name] for name in best), key=statistics.mean))
    is_close = mean >= 1 - MAX_SHORTFALL or mean + margin >= 1
    return is_close and seconds <= budget and lead > 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/tuning", description=__doc__)
    parser.add_argument("lineup", help="of a llama.cpp and a vLLM, such as $ABREAST_TEST_LINEUP")
    parser.add_argument("--kind", choices=SPACES, help="only this engine")
    parser.add_argument("--workload", choices=WORKLOADS, default="chat")
    parser.add_argument("--keep", metavar="DIR", help="keep the runs here, and reuse those in it")
    parser.add_argument("--only-exhaustive", action="store_true", help="stop after that part")
    parser.add_argument("--abreast", metavar="PROGRAM", help="measure this, and build nothing")
    arguments = parser.parse_args()
    keys = tomllib.loads(Path(arguments.lineup).read_text())
    engines = [it for it in keys.pop("engine") if arguments.kind in (None, it["kind"])]
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        for engine in engines:
            folder = Path(arguments.keep or scratch).resolve() / arguments.workload / engine["kind"]
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "workload.toml").write_text(WORKLOADS[arguments.workload] + WINDOW)
            product = Product(str(Path(arguments.abreast).resolve()), folder)
            verdicts.append(compare(product, engine, keys, arguments.only_exhaustive))
    sys.exit(not all(verdicts))


main()
