"""Checks abreast on an NVIDIA GPU, from the bundle that `scripts/test-gpu` prepares.

It needs nvcc, CMake, a C++ compiler and a Python with PyTorch, and no network. It exits with 0 if
no check failed, 1 if one did, and 75 if a stage that was named needs another run to finish.
"""

import argparse
import json
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import gpu_setup
import gpu_stages
from gpu_session import BUNDLE, OutOfTimeError, Session, StageError, find_gpu, find_vllm
from random_model import SHAPES

STAGES: dict[str, Callable[[Session], None]] = {
    "build": gpu_setup.build,
    "model": gpu_setup.model,
    "study": gpu_stages.study,
    "trace": gpu_stages.trace,
    "operators": gpu_stages.operators,
    "nvml": gpu_stages.nvml,
    "layers": gpu_stages.layers,
}
# These keep their work when their time is up, and go on from it.
RESUMABLE = ("build", "model", "study")
MAX_TURNS = 10
RUN_AGAIN = 75

# The 8b model's weights and KV cache take 19 GB.
MIN_BYTES_FOR_8B = 22 << 30


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)} [default: all]")
    parser.add_argument("--cpu", action="store_true", help="use no GPU, and skip what needs one")
    parser.add_argument("--size", choices=SHAPES, help="the model [default: the largest that fits]")
    parser.add_argument("--work", type=Path, default=BUNDLE / "work", help="where files are made")
    options = parser.parse_args()
    for stage in set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {stage}; choose from {', '.join(STAGES)}")
    return options


def open_session(options: argparse.Namespace) -> Session:
    gpu = None if options.cpu else find_gpu()
    fitting = "tiny" if gpu is None else "8b" if gpu.memory_bytes >= MIN_BYTES_FOR_8B else "1b"
    options.work.mkdir(parents=True, exist_ok=True)
    session = Session(gpu, find_vllm(), options.size or fitting, options.work.resolve())
    vllm = session.vllm or "not installed"
    print(f"Device: {gpu.name if gpu else 'CPU'}. Model: {session.size}. vLLM: {vllm}.")
    # It fails here if this machine's C library is older than the one that it was built with.
    session.begin("start")
    session.run([BUNDLE / "abreast", "--version"])
    return session


def run_stage(session: Session, stage: str) -> bool:
    """False if it ran out of time, and can go on."""
    print(f"{stage}:", flush=True)
    started = time.monotonic()
    session.begin(stage)
    try:
        STAGES[stage](session)
    except OutOfTimeError:
        if stage in RESUMABLE:
            print("  Its time is up, and its work so far is kept.", flush=True)
            return False
        session.check("it ends in time", False, f"see {session.work / stage}.log")
    print(f"  {time.monotonic() - started:.0f} s", flush=True)
    return True


def main() -> int:
    options = parse()
    session = open_session(options)
    for stage in options.stages or STAGES:
        turns = 1 if options.stages else MAX_TURNS
        if not any(run_stage(session, stage) for _ in range(turns)):
            print(f"Run the stage {stage} again to go on.")
            return RUN_AGAIN
        results = [result for result in session.results if result["stage"] == stage]
        (session.work / f"{stage}.json").write_text(json.dumps(results, indent=1))
    statuses = [result["status"] for result in session.results]
    counts = [
        f"{statuses.count(status)} {status.lower()}" for status in ("passed", "FAILED", "skipped")
    ]
    print(f"{', '.join(counts)}. The runs and logs are in {session.work}.")
    return int("FAILED" in statuses)


if __name__ == "__main__":
    # The running program has a session of its own, and is stopped as the exception passes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except (StageError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
