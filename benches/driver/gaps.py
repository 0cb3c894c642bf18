"""Plants differences between two real llama.cpp servers, and shows what abreast blames them on.

Each true size comes from a separate run without probes. It needs two idle cores. Exits with 1 if a
difference is blamed on another part, or with a size that is more than 20% off.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from product import Json, Product

MAX_ERROR = 0.2
USERS = 4
F32_CACHE = ["-ctk", "f32", "-ctv", "f32"]
OPERATORS = ["--operators", "--operator-budget", "10%"]


@dataclass
class Case:
    name: str
    slow: list[str]
    fast: list[str]
    lengths: tuple[int, int]
    # None where nothing is planted.
    part: str | None


def load(case: Case, users: int, rounds: int) -> list[str]:
    flags = f"--input-len {case.lengths[0]} --output-len {case.lengths[1]} --concurrency {users}"
    return [*flags.split(), "--num-prompts", str(users * rounds), "--lineup", "lineup.toml"]


def mean_ms(summary: Json, engine: str) -> float:
    result = next(result for result in summary["results"] if result["engine"] == engine)
    return float(result["end_to_end_ms"]["mean"])


def true_ms(product: Product, case: Case, rounds: int) -> float:
    if case.part != "waiting":
        product.run("run", *load(case, USERS, rounds), "--out", "truth")
        summary = product.summary("truth")
        return mean_ms(summary, "slow") - mean_ms(summary, "fast")
    # With one slot, the first round waits for 0 to 3 whole requests, and each later request for 3.
    product.run("run", *load(case, 1, USERS * rounds), "--out", "truth")
    requests_ahead = (USERS - 1) * (rounds - 0.5) / rounds
    return requests_ahead * mean_ms(product.summary("truth"), "slow")


def measure(product: Product, case: Case, model: str, rounds: int) -> bool:
    engines = [
        {"name": name, "kind": "llama.cpp", "model": model, "command": command[:1]}
        | {"args": ["-t", "1", *command[1:]], "cpus": str(cpu)}
        for cpu, (name, command) in enumerate([("slow", case.slow), ("fast", case.fast)])
    ]
    product.write_lineup("lineup.toml", engines)
    repeats = ["--repeats", "1" if case.part else "3"]
    product.run("run", *load(case, USERS, rounds), *OPERATORS, *repeats, "--out", "run")
    gaps = product.summary("run")["gaps"]
    blamed: Json = gaps[0]["parts"][0] if gaps else {"name": "nothing", "ms": 0}
    if case.part is None:
        print(f"| {case.name} | {blamed['name']} | | | |", flush=True)
        return not gaps
    truth = true_ms(product, case, rounds)
    error = blamed["ms"] / truth - 1
    figures = f"{blamed['ms']:,.0f} | {truth:,.0f} | {error:+.1%}"
    print(f"| {case.name} | {blamed['name']} | {figures} |", flush=True)
    return bool(
        blamed["name"] == case.part and gaps[0]["slower"] == "slow" and abs(error) <= MAX_ERROR
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/gaps", description=__doc__)
    parser.add_argument("model", help="a GGUF file of about 100 million parameters, in F32")
    parser.add_argument("plain", help="a llama-server that is built without AVX")
    parser.add_argument("native", help="one that is built for this CPU")
    parser.add_argument("--rounds", type=int, default=3, help="the requests of each user")
    parser.add_argument("--abreast", metavar="PROGRAM", help="measure this, and build nothing")
    arguments = parser.parse_args()
    model, plain, native = (
        str(Path(path).resolve()) for path in (arguments.model, arguments.plain, arguments.native)
    )
    cases = [
        Case("Built without AVX", [plain, *F32_CACHE], [native, *F32_CACHE], (16, 16), "matmul"),
        Case("A 16-bit cache on that build", [plain], [plain, *F32_CACHE], (64, 16), "attention"),
        Case("One slot for four users", [native, "-np", "1"], [native], (16, 16), "waiting"),
        Case("Nothing", [native], [native], (16, 16), None),
    ]
    print("| Planted | Blamed on | ms | True ms | Error |\n|---|---|--:|--:|--:|")
    verdicts = []
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            product = Product(str(Path(arguments.abreast).resolve()), Path(folder))
            verdicts.append(measure(product, case, model, arguments.rounds))
    sys.exit(not all(verdicts))


main()
