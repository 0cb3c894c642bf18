"""Each load generator: its command for a load, and the times that it reported."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import duckdb

from rig import Bench, Command, Load

ENGINE_FILE = Path(__file__).resolve().parents[1] / "metronome.toml"


@dataclass
class Report:
    """One request, in nanoseconds."""

    ttft: float
    itls: list[float]
    # Only abreast gives these: the TTFT without connecting, and each token's monotonic time.
    ttft_from_write: float | None = None
    times: list[int] | None = None


@dataclass(frozen=True)
class Client:
    name: str
    command: Callable[[Load, Bench], Command]
    # By the X-Request-Id that it sent.
    reports: Callable[[Path], dict[str, Report]]
    repeats: int


def abreast(load: Load, bench: Bench) -> Command:
    arrival = (
        f"users = {load.streams}" if load.streams else f'process = "constant", rate = {load.rate}'
    )
    lengths = f"input = {load.prompt}, output = {load.tokens}"
    workload = (
        f"lengths = {{ {lengths} }}\narrival = {{ {arrival} }}\nwindow.requests = {load.requests}\n"
    )
    (bench.folder / "load.toml").write_text(workload)
    (bench.folder / "lineup.toml").write_text(
        f'[[engine]]\nurl = "{bench.url}"\nkind = {json.dumps(str(ENGINE_FILE))}'
    )
    return [os.environ["ABREAST"], "run", "load.toml", "--lineup", "lineup.toml", "--out", "run"]


def abreast_reports(folder: Path) -> dict[str, Report]:
    epoch = json.loads((folder / "run/manifest.json").read_text())["epoch"]["monotonic_ns"]
    rows = duckdb.execute(
        """SELECT request_id, sent_ns, connect_ns, list(time_ns ORDER BY time_ns)
           FROM read_parquet(?) requests JOIN read_parquet(?) tokens USING (request_id)
           WHERE outcome = 'ok' GROUP BY ALL""",
        [str(folder / f"run/{table}.parquet") for table in ("requests", "tokens")],
    )
    return {
        request: Report(
            ttft=times[0] - sent + connecting,
            itls=[later - earlier for earlier, later in pairwise(times)],
            ttft_from_write=times[0] - sent,
            times=[epoch + time for time in times],
        )
        for request, sent, connecting, times in rows.fetchall()
    }


def vllm_flags(load: Load, bench: Bench) -> list[str]:
    arrival = (
        f"--max-concurrency {load.streams}"
        if load.streams
        else f"--request-rate {load.rate} --burstiness inf"
    )
    # Saving each token's time is what the others do too.
    flags = f"""--backend openai --base-url {bench.url} --model tiny --dataset-name random
        --random-input-len {load.prompt} --random-output-len {load.tokens} --ignore-eos
        --num-prompts {load.requests} {arrival} --request-id-prefix r --disable-tqdm
        --save-result --save-detailed --result-filename out.json"""
    return [*flags.split(), "--tokenizer", os.environ["TOKENIZER"]]


def vllm_reports(folder: Path) -> dict[str, Report]:
    saved = json.loads((folder / "out.json").read_text())
    timed = enumerate(zip(saved["ttfts"], saved["itls"], strict=True))
    return {
        f"r{index}": Report(ttft * 1e9, [gap * 1e9 for gap in gaps])
        for index, (ttft, gaps) in timed
        if ttft
    }


def aiperf(load: Load, bench: Bench) -> Command:
    arrival = (
        f"--concurrency {load.streams}"
        if load.streams
        else f"--request-rate {load.rate} --arrival-pattern constant"
    )
    # With GPU telemetry on, it would try other ports of this machine.
    flags = f"""profile -m tiny --url {bench.url} --endpoint-type completions --streaming {arrival}
        --isl {load.prompt} --osl {load.tokens} --request-count {load.requests}
        --use-server-token-count --no-gpu-telemetry --no-server-metrics --ui none
        --workers-max 1 --artifact-dir out"""
    return [os.environ["AIPERF"], *flags.split(), "--tokenizer", os.environ["TOKENIZER"]]


def aiperf_reports(folder: Path) -> dict[str, Report]:
    records = map(json.loads, (folder / "out/profile_export.jsonl").read_text().splitlines())
    return {
        record["metadata"]["x_request_id"]: Report(
            record["metrics"]["time_to_first_token"]["value"] * 1e6,
            [
                gap * 1e6
                for gap in record["metrics"].get("inter_chunk_latency", {}).get("value", [])
            ],
        )
        for record in records
        if "time_to_first_token" in record["metrics"]
    }


ABREAST = Client("abreast", abreast, abreast_reports, repeats=3)
ALL = [
    ABREAST,
    Client(
        "vllm-bench",
        lambda load, bench: [
            os.environ["VLLM_BENCH"],
            "--prompt-token-ids",
            *vllm_flags(load, bench),
        ],
        vllm_reports,
        repeats=3,
    ),
    Client(
        "vllm bench serve",
        lambda load, bench: [os.environ["VLLM"], "bench", "serve", *vllm_flags(load, bench)],
        vllm_reports,
        repeats=1,
    ),
    Client("aiperf", aiperf, aiperf_reports, repeats=1),
]


def floor(load: Load, bench: Bench) -> Command:
    counts = [str(count) for count in (load.streams, load.requests, load.tokens)]
    return [f"{os.environ['RIG']}/floor", bench.url.removeprefix("http://"), *counts]


FLOOR = Client("floor", floor, lambda _: {}, repeats=3)
