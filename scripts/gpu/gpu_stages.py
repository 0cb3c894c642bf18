"""The stages that run abreast, each with its checks of the run's summary."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpu_lineups
from gpu_session import BUNDLE, Session
from random_model import SHAPES

Json = dict[str, Any]

NO_GPU = "needs a GPU"
SHORT_STUDY = (
    "study --quick --only scaling --set scaling.arrival.users=[1,8] --set scaling.window.repeats=1"
)
STEADY_LOAD = "run --input-len 256 --output-len 64 --concurrency 8 --duration 10s"
SAMPLED_LOAD = f"{STEADY_LOAD} --operators --operator-budget 25"
MAX_TRUSTED_INFLATION = 0.25
ONE_REQUEST = "run --input-len 64 --output-len 8 --concurrency 1 --num-prompts 1"


@dataclass(frozen=True)
class Run:
    folder: Path
    summary: Json
    manifest: Json

    def of(self, key: str, engine: str) -> list[Json]:
        return [found for found in self.summary[key] if found["engine"] == engine]

    def fairness(self, name: str) -> Json:
        checks: list[Json] = self.summary["fairness"]
        return next(check for check in checks if check["check"] == name)

    @property
    def engines(self) -> list[str]:
        return [engine["name"] for engine in self.manifest["engines"]]


def abreast(session: Session, line: str, entries: list[str], can_resume: bool = False) -> Run:
    folder = session.work / session.stage
    lineup = gpu_lineups.write(session, entries)
    manifest = folder / "manifest.json"
    is_partial = manifest.exists() and json.loads(manifest.read_text())["status"] == "partial"
    resume = ["--resume"] if can_resume and is_partial else []
    if not resume:
        shutil.rmtree(folder, ignore_errors=True)
    session.run([BUNDLE / "abreast", *line.split(), "--lineup", lineup, "--out", folder, *resume])
    summary = json.loads((folder / "summary.json").read_text())
    return Run(folder, summary, json.loads(manifest.read_text()))


def study(session: Session) -> None:
    run = abreast(session, SHORT_STUDY, gpu_lineups.engines(session), can_resume=True)
    for engine in run.engines:
        results = run.of("results", engine)
        counts = [result["requests"] for result in results]
        is_whole = all(count["completed"] == count["started"] > 0 for count in counts)
        done = sum(count["completed"] for count in counts)
        session.check(f"{engine} completed every request", is_whole, done)
        speeds = {
            result["users"]: round(result["output_tokens_per_s"]["value"]) for result in results
        }
        is_timed = len(speeds) > 1 and min(speeds.values()) > 0
        session.check(f"{engine} has a throughput for each number of users", is_timed, speeds)
    for name in ("prompt_tokens", "output_tokens", "kv_size", "precision", "device"):
        if session.vllm:
            found = run.fairness(name)
            session.check(
                f"the contest is fair in {name}", found["status"] == "fair", found["detail"]
            )
        else:
            session.skip(f"the contest is fair in {name}", "needs vLLM")
    if session.gpu:
        found = run.fairness("build")
        session.check("nobody is handicapped", found["status"] == "fair", found["detail"])
    else:
        session.skip("nobody is handicapped", NO_GPU)


def trace(session: Session) -> None:
    run = abreast(session, "trace", gpu_lineups.engines(session))
    for engine in run.engines:
        path = run.of("slowest", engine)[0]
        session.check(f"probes followed {engine}", path["evidence"] == "probes", path["evidence"])
        times = {time["stage"]: time["time_ns"] / 1e6 for time in path["stages"]["stages"]}
        prefill, decode = times.get("prefill", 0), times.get("decode", 0)
        # A prefill whose wait for the GPU is booked as decode is shorter than one decode step.
        step = decode / max(1, run.of("results", engine)[0]["totals"]["output_tokens"] - 1)
        seen = f"{prefill:.1f} ms, and {step:.1f} ms for a decode step"
        session.check(f"{engine}'s prefill keeps its time", prefill > 0.8 * step > 0, seen)


def operators(session: Session) -> None:
    run = abreast(session, SAMPLED_LOAD, gpu_lineups.engines(session))
    for engine in run.engines:
        sampling = next(iter(run.of("operator_sampling", engine)), None)
        kinds = sampling["steps"] if sampling else {}
        sampled = {kind: steps["sampled"] for kind, steps in kinds.items()}
        has_both = sampled.get("decode", 0) > 0 and sum(sampled.values()) > sampled["decode"]
        session.check(f"{engine}'s prefill and decode steps are sampled", has_both, sampled)
        if sampling and has_both:
            check_classes(session, run, engine)
            check_sampling(session, run, engine, sampling)


def check_classes(session: Session, run: Run, engine: str) -> None:
    times = run.of("probed", engine)[0]["stages"]["forward_ns"]["decode"]
    in_operators = sum(times.values()) - times["between_operators"]
    shares = {
        name: round(times[name] / in_operators, 3) for name in ("matmul", "attention", "other")
    }
    is_classified = shares["matmul"] > 0 and shares["attention"] > 0 and shares["other"] < 0.1
    session.check(f"{engine}'s operators have their classes", is_classified, shares)


def check_sampling(session: Session, run: Run, engine: str, sampling: Json) -> None:
    inflation = sampling["inflation"]
    session.check(f"{engine}'s inflation is measured", inflation is not None, inflation)
    if not session.gpu:
        # The tiny model's operators take microseconds, and a busy machine moves these figures.
        session.skip(f"{engine}'s coverage, budget and inflation", NO_GPU)
        return
    coverage, added = sampling["coverage"], sampling["added_share"]
    session.check(f"operators cover most of {engine}'s step", coverage > 0.7, f"{coverage:.0%}")
    is_within = added < 1.5 * sampling["budget"]
    session.check(f"sampling {engine} keeps to its budget", is_within, f"{added:.1%}")
    is_warned = any(found["code"] == "operators" for found in run.of("warnings", engine))
    is_honest = is_warned or (inflation or 0) < 2 * MAX_TRUSTED_INFLATION
    session.check(f"{engine}'s inflation is small, or is warned of", is_honest, inflation)


def nvml(session: Session) -> None:
    entries = gpu_lineups.engines(session)
    if len(entries) == 1:
        entries.append(gpu_lineups.llama(session, "second"))
    run = abreast(session, STEADY_LOAD, entries)
    turns = run.manifest["mode"], run.manifest["exclusive"]
    session.check("one engine was up at a time", turns == ("alternate", True), turns)
    session.check(
        "each launch had all memory", not run.manifest["caveats"], run.manifest["caveats"]
    )
    for engine in run.engines:
        result, cost = run.of("results", engine)[0], run.of("cost", engine)[0]
        found = cost["cost_per_million_output_tokens"]
        expected = gpu_lineups.PRICE_PER_HOUR / 3600 * 1e6 / result["output_tokens_per_s"]["value"]
        session.check(f"{engine} has a cost", abs(found / expected - 1) < 1e-6, f"{found:.3g}")
        check_gpu_figures(session, run, engine)


def check_gpu_figures(session: Session, run: Run, engine: str) -> None:
    gauges = run.of("results", engine)[0]["gauges"]
    if not session.gpu:
        has_none = not any(name.startswith("gpu") for name in gauges)
        session.check(f"{engine} has no GPU figures", has_none, sorted(gauges))
        session.skip(f"{engine}'s GPU, memory, power and energy", NO_GPU)
        return
    disclosed = run.of("disclosure", engine)[0]
    gpu = disclosed["gpu"], disclosed["gpu_count"]
    session.check(f"{engine} is on CUDA's first GPU", gpu == (session.gpu.name, "1"), gpu)
    memory = gauges.get("gpu_memory_bytes", {}).get("max", 0)
    holds_weights = session.gguf.stat().st_size * 0.7 < memory < session.gpu.memory_bytes * 1.05
    session.check(f"{engine}'s GPU holds the weights", holds_weights, f"{memory / 1e9:.1f} GB")
    usage = gauges.get("gpu_usage", {}).get("mean", 0)
    session.check(f"{engine}'s GPU is busy", 0.1 < usage <= 1, f"{usage:.0%}")
    cost = run.of("cost", engine)[0]
    counted = (cost["power"] or {}).get("watts", 0)
    sampled = gauges.get("gpu_watts", {}).get("mean", 0)
    seen = f"{counted:.0f} W and {sampled:.0f} W, {cost['joules_per_output_token']} J a token"
    agrees = 0.7 * sampled < counted < 1.3 * sampled
    session.check(f"{engine}'s energy agrees with its power", agrees, seen)


def layers(session: Session) -> None:
    """llama.cpp's own log says where its layers are. A second entry leaves half on the CPU."""
    half = str(SHAPES[session.size].layers // 2)
    entries = [gpu_lineups.llama(session, "whole", ("-lv", "4"))]
    if session.gpu:
        entries.append(gpu_lineups.llama(session, "half", ("-lv", "4", "--n-gpu-layers", half)))
    run = abreast(session, ONE_REQUEST, entries)
    is_used = run.manifest["engines"][0]["launches"][0]["build"]["gpu"]["is_used"]
    session.check("abreast sees whether a GPU is used", is_used is bool(session.gpu), is_used)
    if not session.gpu:
        session.skip("all layers are on the GPU", NO_GPU)
        session.skip("layers on the CPU are a handicap", NO_GPU)
        return
    log = next((run.folder / "logs").glob("*whole*")).read_text(errors="replace")
    counts = re.findall(r"offloaded (\d+)/(\d+) layers to GPU", log)[-1:]
    session.check("all layers are on the GPU", any(on == of for on, of in counts), counts)
    found = run.fairness("build").get("handicaps", [])
    handicaps = [(each["engine"], each["name"]) for each in found]
    is_named = handicaps == [("half", "layers left on the CPU")]
    session.check("layers on the CPU are a handicap", is_named, handicaps)
