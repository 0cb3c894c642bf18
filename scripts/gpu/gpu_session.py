"""What the stages share: the bundle's files, the device, the time limit and the checks' results."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent

# A stage ends within eight minutes, of which a program that is told to stop may take half a minute.
STAGE_SECONDS = 440
STOP_SECONDS = 30
SHOWN_LINES = 30

# It runs in a process of its own, so that no CUDA context stays on the GPU.
DESCRIBE_GPU = """
import json, torch
gpu = torch.cuda.get_device_properties(0)
print(json.dumps([gpu.name, gpu.total_memory, f"{gpu.major}{gpu.minor}"]))
"""


class StageError(Exception):
    """The stage cannot go on. The message has the cause and the fix."""


class OutOfTimeError(Exception):
    """The stage was stopped at its time limit."""


@dataclass(frozen=True)
class Gpu:
    """As CUDA describes it, which is independent of what abreast reads through NVML."""

    name: str
    memory_bytes: int
    architecture: str


def find_gpu() -> Gpu:
    asked = subprocess.run([sys.executable, "-c", DESCRIBE_GPU], capture_output=True, text=True)
    if asked.returncode != 0:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise StageError(
            f"PyTorch found no GPU: {cause}\n"
            "  fix: run this with a Python that has PyTorch for CUDA, or add --cpu"
        )
    return Gpu(*json.loads(asked.stdout.splitlines()[-1]))


def find_vllm() -> str | None:
    named = os.environ.get("ABREAST_VLLM")
    found = shutil.which(named or "vllm")
    if named and not found:
        raise StageError(f"ABREAST_VLLM is {named}, which is not a program\n  fix: correct it")
    return os.path.abspath(found) if found else None


@dataclass
class Session:
    gpu: Gpu | None
    """None in CPU mode."""
    vllm: str | None
    size: str
    work: Path
    stage: str = ""
    deadline: float = 0
    results: list[dict[str, str]] = field(default_factory=list)

    @property
    def build_folder(self) -> Path:
        return self.work / ("build-cuda" if self.gpu else "build-cpu")

    @property
    def server(self) -> Path:
        return self.build_folder / "bin/llama-server"

    @property
    def gguf(self) -> Path:
        return self.work / f"random-{self.size}.gguf"

    @property
    def safetensors(self) -> Path:
        return self.work / f"random-{self.size}"

    def begin(self, stage: str) -> None:
        self.stage = stage
        self.deadline = time.monotonic() + STAGE_SECONDS

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError

    def record(self, status: str, check: str, seen: object) -> None:
        print(f"  {status:<8}{check}: {seen}", flush=True)
        result = {"stage": self.stage, "check": check, "status": status, "seen": str(seen)}
        self.results.append(result)

    def check(self, check: str, holds: bool, seen: object) -> None:
        self.record("passed" if holds else "FAILED", check, seen)

    def skip(self, check: str, why: str) -> None:
        self.record("skipped", check, why)

    def run(self, command: Sequence[str | Path]) -> None:
        """Runs a program within the stage's time, with its output in the stage's log."""
        log = self.work / f"{self.stage}.log"
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = child.wait(max(0, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise OutOfTimeError from None
        finally:
            stop(child)
        if status != 0:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-SHOWN_LINES:])
            raise StageError(f"{tail}\n{command[0]} ended with status {status}; its log is {log}")


def stop(child: subprocess.Popen[bytes]) -> None:
    """After SIGINT, Ninja and abreast end their own children, and keep what is finished."""
    if child.poll() is not None:
        return
    os.killpg(child.pid, signal.SIGINT)
    try:
        child.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()
