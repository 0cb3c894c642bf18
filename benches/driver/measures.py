"""The rows of the table. A figure is the median over a client's repeats."""

import json
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import rig
from clients import ABREAST, FLOOR, Client
from rig import Cost, Load

Figures = dict[str, float]
Truth = list[dict[str, Any]]


@dataclass
class Row:
    measure: str
    cells: dict[str, str]


@dataclass
class Trial:
    client: Client
    load: Load
    folder: Path
    cost: Cost
    # What the server logged of the load, without any warm-up or preflight.
    truth: Truth


class Results:
    """Each client's figures under one load."""

    def __init__(
        self, clients: Sequence[Client], load: Load, read: Callable[[Trial], Figures]
    ) -> None:
        self.figures = {
            client.name: [once(client, load, read) for _ in range(client.repeats)]
            for client in clients
        }

    def median(self, client: str, key: str) -> float | None:
        values = [figures[key] for figures in self.figures[client] if key in figures]
        return statistics.median(values) if values else None

    def row(self, measure: str, key: str, unit: str) -> Row:
        def cell(client: str) -> str:
            if (value := self.median(client, key)) is not None:
                return f"{value:,.0f} {unit}" if abs(value) >= 10 else f"{value:.2g} {unit}"
            return "" if any(self.figures[client]) else "failed"

        return Row(measure, {client: cell(client).strip() for client in self.figures})


def once(client: Client, load: Load, read: Callable[[Trial], Figures]) -> Figures:
    with rig.serving(load) as bench:
        cost = rig.run(client.command(load, bench), bench.folder)
        identified = [row for row in bench.truth() if row["request_id"] or client is FLOOR]
        truth = identified[-load.requests :]
        return {} if cost.failure else read(Trial(client, load, bench.folder, cost, truth))


def p99_ms(errors_ns: Iterable[float]) -> float:
    ranked = sorted(map(abs, errors_ns))
    return ranked[(len(ranked) * 99 - 1) // 100] / 1e6


def errors(trial: Trial) -> Figures:
    reports = trial.client.reports(trial.folder)
    pairs = [
        (reports[row["request_id"]], row) for row in trial.truth if row["request_id"] in reports
    ]
    found: dict[str, list[float]] = {"ttft": [], "itl": [], "ttft_from_write": [], "time": []}
    for report, row in pairs:
        ttft, times = row["first_token_ns"] - row["arrival_ns"], row["token_ns"]
        found["ttft"].append(report.ttft - ttft)
        found["itl"] += [
            gap - (b - a) for gap, (a, b) in zip(report.itls, pairwise(times), strict=False)
        ]
        if report.times and report.ttft_from_write:
            found["ttft_from_write"].append(report.ttft_from_write - ttft)
            found["time"] += [ours - true for ours, true in zip(report.times, times, strict=True)]
    return {key: p99_ms(values) for key, values in found.items() if values} | {
        "peak_mb": trial.cost.peak_mb
    }


def error_rows(results: Results, setting: str) -> Iterator[Row]:
    yield results.row(f"Error of each token's time, p99, {setting}", "time", "ms")
    yield results.row("… of ITL", "itl", "ms")
    yield results.row("… of TTFT, from the write", "ttft_from_write", "ms")
    yield results.row("… of TTFT, with connecting", "ttft", "ms")


def accuracy(clients: Sequence[Client]) -> Iterator[Row]:
    results = Results(clients, Load(requests=2000, streams=1000, log_tokens=True), errors)
    yield from error_rows(results, "1,000 streams")
    yield results.row("Peak memory in that run", "peak_mb", "MB")


def crowded(clients: Sequence[Client]) -> Iterator[Row]:
    with rig.busy_loops(4):
        results = Results(clients, Load(requests=192, streams=64, log_tokens=True), errors)
    yield from error_rows(results, "64 streams, four busy loops on the core")


def lateness(trial: Trial) -> Figures:
    """On the server's clock, with the schedule shifted so that the earliest request is on time."""
    offsets = [
        row["arrival_ns"] - index * 1e9 / trial.load.rate for index, row in enumerate(trial.truth)
    ]
    earliest, tenth = min(offsets), len(offsets) // 10
    span = (trial.truth[-1]["arrival_ns"] - trial.truth[0]["arrival_ns"]) / 1e9
    return {
        "late": p99_ms(offset - earliest for offset in offsets),
        "drift": (statistics.median(offsets[-tenth:]) - statistics.median(offsets[:tenth])) / 1e6,
        "rate": (len(offsets) - 1) / span,
    }


def schedule(clients: Sequence[Client]) -> Iterator[Row]:
    results = Results(clients, Load(requests=10_000, rate=2000, tokens=4), lateness)
    yield results.row("Send lateness at 2,000 requests a second, p99", "late", "ms")
    yield results.row("… drift over 10,000 requests", "drift", "ms")
    yield results.row("… rate reached", "rate", "")


def costs(trial: Trial) -> Figures:
    tokens, cost = sum(row["tokens_sent"] for row in trial.truth), trial.cost
    figures = {"cpu": cost.cpu_seconds * 1e6 / tokens, "peak_mb": cost.peak_mb}
    return figures | (
        {"replay": cost.replay_cpu_seconds * 1e6 / tokens} if cost.replay_cpu_seconds else {}
    )


def cost(clients: Sequence[Client]) -> Iterator[Row]:
    load = Load(requests=2000, streams=500, tokens=200)
    results = Results(clients, load, costs)
    floor = Results([FLOOR], load, costs).median(FLOOR.name, "cpu")
    yield results.row("CPU time per token, whole process, 500 streams", "cpu", "µs")
    yield results.row("… the replay alone", "replay", "µs")
    floor_cell = "failed" if floor is None else f"{floor:.2g} µs"
    yield Row("… a bare epoll loop that only reads the streams", {ABREAST.name: floor_cell})
    yield results.row("Peak memory in that run", "peak_mb", "MB")


def launch(clients: Sequence[Client]) -> Iterator[Row]:
    def waits(trial: Trial) -> Figures:
        return {"first": (trial.truth[0]["arrival_ns"] - trial.cost.began_ns) / 1e6}

    results = Results(clients, Load(requests=8, streams=1, tokens=4, ttft_ms=0, itl_ms=0), waits)
    yield results.row("Launch to the first request of the load", "first", "ms")


def streams(_: Sequence[Client]) -> Iterator[Row]:
    def held(trial: Trial) -> Figures:
        result = json.loads((trial.folder / "run/summary.json").read_text())["results"][0]
        missing = trial.load.requests - result["requests"]["completed"]
        return {"open": result["peak_in_flight"], "failed": missing, "peak_mb": trial.cost.peak_mb}

    results = Results(
        [replace(ABREAST, repeats=1)], Load(requests=10_000, streams=10_000, itl_ms=200), held
    )
    yield results.row("Streams open at once on one core, at 5 tokens a second", "open", "")
    yield results.row("… failed", "failed", "")
    yield results.row("… peak memory", "peak_mb", "MB")


def rebuilt(trial: Trial) -> Figures:
    tokens, memory = trial.load.requests * trial.load.tokens, trial.cost.memory_mb
    report = rig.run([os.environ["ABREAST"], "report", "run"], trial.folder)
    files = list((trial.folder / "run").iterdir())
    return {
        "growth": max(memory) - max(memory[: len(memory) // 4 + 1]),
        "peak_mb": trial.cost.peak_mb,
        "seconds": report.seconds,
        "report_mb": report.peak_mb,
        "bytes": sum(file.stat().st_size for file in files if file.suffix in (".parquet", ".bin"))
        / tokens,
    }


def size(_: Sequence[Client]) -> Iterator[Row]:
    load = Load(requests=50_000, streams=200, tokens=1000, ttft_ms=0, itl_ms=0)
    alone = [replace(ABREAST, repeats=1)]
    tenth = Results(alone, replace(load, requests=5000), rebuilt)
    whole = Results(alone, load, rebuilt)
    yield whole.row(
        "50 million tokens: memory gained after the run's first quarter", "growth", "MB"
    )
    yield whole.row("… peak memory, with its report", "peak_mb", "MB")
    yield whole.row("… `abreast report`", "seconds", "s")
    yield tenth.row("… the same for a tenth of the tokens", "seconds", "s")
    yield whole.row("… peak memory of `abreast report`", "report_mb", "MB")
    yield whole.row("… on disk, for each token", "bytes", "bytes")


def prompts(_: Sequence[Client]) -> Iterator[Row]:
    def lag(trial: Trial) -> Figures:
        result = json.loads((trial.folder / "run/summary.json").read_text())["results"][0]
        return {"lag": result["send_lag_ms"]["p99"]["value"]} | lateness(trial)

    results = Results([ABREAST], Load(requests=500, rate=50, prompt=100_000, tokens=4), lag)
    yield results.row("Prompts of 100,000 tokens at 50 a second: send lag, p99", "lag", "ms")
    yield results.row("… lateness of their last byte at the server, p99", "late", "ms")


PARTS: dict[str, Callable[[Sequence[Client]], Iterator[Row]]] = {
    part.__name__: part
    for part in (accuracy, crowded, schedule, cost, launch, streams, size, prompts)
}
