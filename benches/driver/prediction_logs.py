"""`abreast predict` on public logs: its errors on GPU runs, and its speed on a long recording."""

import csv
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import child
from product import Product

Row = dict[str, float]

GPU_RUNS = {
    "rtx4090-llama8b": ["slots=256", "kv_tokens=41392"],
    "pro6000-llama8b": ["slots=128"],
    "pro6000-qwen32b": ["slots=128"],
    # Its two ranks step together, so they are one scheduler with the slots and batch of both.
    "pro6000-qwen30b-moe": ["slots=256", "batch_tokens=4096"],
}
TIMES = ("first_token_s", "last_token_s")
HOUR_MS = 3_600_000


def errors(product: Product, folder: Path) -> None:
    print("| Run | Known | Mean TTFT | Mean TPOT |\n|---|---|--:|--:|")
    for name, settings in GPU_RUNS.items():
        with (folder / f"{name}.csv").open() as file:
            rows = [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(file)]
        for known, is_known in thirds(rows).items():
            print(f"| {name} | {known} | {errors_of(product, rows, is_known, settings)} |")


def thirds(rows: list[Row]) -> dict[str, Callable[[int, float], bool]]:
    """Whether a time is known, by its row and its value."""
    end = max(row["last_token_s"] for row in rows)
    return {
        "A third of its time": lambda _, seconds: seconds <= end / 3,
        "A third of its requests": lambda number, _: number < len(rows) / 3,
    }


def errors_of(
    product: Product, rows: list[Row], is_known: Callable[[int, float], bool], settings: list[str]
) -> str:
    with (product.folder / "third.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        for number, row in enumerate(rows):
            unknown = {key: "" for key in TIMES if not is_known(number, row[key])}
            writer.writerow({key: f"{value:.10g}" for key, value in row.items()} | unknown)
    out = f"run-{len(list(product.folder.iterdir()))}"
    was = [f"--was={setting}" for setting in settings]
    command = [product.program, "predict", "third.csv", "--kind=vllm", *was, "--ask=nothing"]
    if subprocess.run([*command, "--out", out], cwd=product.folder, capture_output=True).returncode:
        return "refused | refused"
    result = product.summary(out)["results"][0]
    ttft = statistics.mean(row["first_token_s"] - row["arrival_s"] for row in rows)
    tpot = statistics.mean(
        (row["last_token_s"] - row["first_token_s"]) / (row["output_tokens"] - 1) for row in rows
    )
    ratios = (result["ttft_ms"]["mean"] / ttft / 1e3, result["tpot_ms"]["mean"] / tpot / 1e3)
    return " | ".join(f"{ratio - 1:+.1%}" for ratio in ratios)


def write_source(path: Path) -> None:
    """An engine of about the speed of an 8B model on one large GPU, which serves one at a time."""
    with path.open("w") as file:
        file.write("arrival_s,input_tokens,output_tokens,first_token_s,last_token_s\n")
        for number in range(40):
            tokens = 500 + 400 * number
            first = 10 * number + 0.012 + 4e-5 * tokens
            file.write(f"{10 * number},{tokens},100,{first},{first + 99 * 0.012}\n")


def write_hours(hour: Path, path: Path, hours: int) -> None:
    """Each hour has prompts of its own, but for their first block."""
    with path.open("w") as file:
        for number in range(hours):
            with hour.open() as lines:
                for row in map(json.loads, lines):
                    row["timestamp"] += number * HOUR_MS
                    row["hash_ids"][1:] = [block + (number << 24) for block in row["hash_ids"][1:]]
                    file.write(json.dumps(row) + "\n")


def speed(product: Product, hour: Path) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    write_source(product.folder / "source.csv")
    print("| Traffic | Requests | One simulation | The whole command | Peak memory |")
    print("|---|--:|--:|--:|--:|")
    for name, hours in (("An hour", 1), ("A day", 24)):
        write_hours(hour, product.folder / "traffic.jsonl", hours)
        settings = ["--kind", "vllm", "--was", "kv_tokens=450000", "--with", "replicas=8"]
        command = [product.program, "predict", "source.csv", "traffic.jsonl", *settings]
        command += ["--out", f"run-{hours}", "--self-trace=trace.json"]
        start = time.monotonic()
        with subprocess.Popen(
            command, cwd=product.folder, stdout=subprocess.DEVNULL, text=True
        ) as process:
            megabytes = child.wait(process).peak_mb
        seconds = time.monotonic() - start
        requests = product.summary(f"run-{hours}")["results"][0]["requests"]["completed"]
        simulation = last_simulation_seconds(product.folder / "trace.json")
        print(
            f"| {name} | {requests:,} | {simulation:.2f} s | {seconds:.1f} s | {megabytes:.0f} MB |"
        )


def last_simulation_seconds(trace: Path) -> float:
    """The first one also writes the tables. The last is of the fastest engine, with most steps."""
    events = [event for event in json.loads(trace.read_text()) if event.get("name") == "simulate"]
    return float(events[-1]["ts"] - events[-2]["ts"]) / 1e6
