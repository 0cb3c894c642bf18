"""Plants differences between two real llama.cpp servers, and shows what abreast blames them on.

Each true size comes from runs without probes, which alternate with those that time operators. It
needs two idle cores. Exits with 1 if a difference is blamed on another part, or with a size that is
more than 20% off.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from product import Json, Product

MAX_ERROR = 0.2
REQUESTS_PER_USER = 2
REPEATS = 3
# Flash attention converts a 32-bit cache to 16 bits, which would undo what is planted.
F16_CACHE = ["-fa", "off"]
F32_CACHE = [*F16_CACHE, "-ctk", "f32", "-ctv", "f32"]
OPERATORS = ["--operators", "--operator-budget", "10%"]


@dataclass
class Case:
    name: str
    slow: list[str]
    fast: list[str]
    users: int
    lengths: tuple[int, int]
    # None where nothing is planted.
    part: str | None


def run(product: Product, case: Case, users: int, flags: list[str]) -> Json:
    out = f"run-{len(list(product.folder.iterdir()))}"
    load = f"--input-len {case.lengths[0]} --output-len {case.lengths[1]} --concurrency {users}"
    load += f" --num-prompts {case.users * REQUESTS_PER_USER} --repeats {REPEATS}"
    product.run("run", *load.split(), *flags, "--lineup", "lineup.toml", "--out", out)
    return product.summary(out)


def mean_ms(summary: Json, engine: str) -> float:
    result = next(result for result in summary["results"] if result["engine"] == engine)
    return float(result["end_to_end_ms"]["mean"])


def true_ms(product: Product, case: Case) -> float:
    if case.part != "waiting":
        summary = run(product, case, case.users, [])
        return mean_ms(summary, "slow") - mean_ms(summary, "fast")
    # With one slot, a request waits for all other users, but in the first round for half of them.
    requests_ahead = (case.users - 1) * (REQUESTS_PER_USER - 0.5) / REQUESTS_PER_USER
    return requests_ahead * mean_ms(run(product, case, 1, []), "slow")


def largest_part(product: Product, case: Case) -> tuple[str, float]:
    gaps = run(product, case, case.users, OPERATORS)["gaps"]
    if not gaps:
        return "nothing", 0
    part = gaps[0]["parts"][0]
    return part["name"], part["ms"] if gaps[0]["slower"] == "slow" else -part["ms"]


def measure(product: Product, case: Case, model: str, rounds: int) -> bool:
    engines = [
        {"name": name, "kind": "llama.cpp", "model": model, "command": command[:1]}
        | {"args": ["-t", "1", *command[1:]], "cpus": str(cpu)}
        for cpu, (name, command) in enumerate([("slow", case.slow), ("fast", case.fast)])
    ]
    product.write_lineup("lineup.toml", engines)
    if case.part is None:
        name, _ = largest_part(product, case)
        print(f"| {case.name} | {name} | | | |", flush=True)
        return name == "nothing"
    found = [(*largest_part(product, case), true_ms(product, case)) for _ in range(rounds)]
    names, blamed, truths = zip(*found, strict=True)
    error = statistics.mean(blamed) / statistics.mean(truths) - 1
    sizes = [", ".join(f"{ms:.0f}" for ms in each) for each in (blamed, truths)]
    cells = [case.name, ", ".join(dict.fromkeys(names)), *sizes, f"{error:+.0%}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return set(names) == {case.part} and bool(abs(error) <= MAX_ERROR)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/gaps", description=__doc__)
    parser.add_argument("model", help="a GGUF file of about 100 million parameters, in F32")
    parser.add_argument("plain", help="a llama-server that is built without AVX")
    parser.add_argument("native", help="one that is built for this CPU")
    parser.add_argument("--rounds", type=int, default=3, help="the runs of each kind")
    parser.add_argument("--only", metavar="WORD", default="", help="only cases with it in the name")
    parser.add_argument("--abreast", metavar="PROGRAM", help="measure this, and build nothing")
    arguments = parser.parse_args()
    model, plain, native = (
        str(Path(path).resolve()) for path in (arguments.model, arguments.plain, arguments.native)
    )
    cases = [
        # The build slows attention too. With so little context, that is a small part of the truth.
        Case("No AVX", [plain], [native], 16, (4, 8), "matmul"),
        # It slows decode in proportion to the context. With less, the difference is lost in noise.
        Case("A 16-bit cache", [plain, *F16_CACHE], [plain, *F32_CACHE], 4, (96, 40), "attention"),
        Case("One slot", [native, "-np", "1"], [native], 16, (8, 8), "waiting"),
        Case("Nothing", [native], [native], 4, (16, 16), None),
    ]
    print("| Planted | Blamed on | ms | True ms | Error of the mean |\n|---|---|--:|--:|--:|")
    verdicts = []
    for case in (case for case in cases if arguments.only in case.name):
        with tempfile.TemporaryDirectory() as folder:
            product = Product(str(Path(arguments.abreast).resolve()), Path(folder))
            verdicts.append(measure(product, case, model, arguments.rounds))
    sys.exit(not all(verdicts))


main()
