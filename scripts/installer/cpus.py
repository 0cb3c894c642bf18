"""Splits the CPUs that this process may use into two equal halves, one for each engine."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Share:
    cpus: list[int] | None
    threads: int


def halves() -> tuple[Share, Share]:
    if sys.platform != "linux":
        unpinned = Share(None, max(1, (os.cpu_count() or 1) // 2))
        return unpinned, unpinned
    cores = physical_cores(sorted(os.sched_getaffinity(0)))
    half = len(cores) // 2
    if half == 0:
        return Share(None, 1), Share(None, 1)
    # A container may see every core of its host, and be throttled to the time of a few.
    threads = max(1, min(half, (quota() or len(cores)) // 2))
    first, second = (
        sorted(cpu for core in cores[start : start + half] for cpu in core) for start in (0, half)
    )
    return Share(first, threads), Share(second, threads)


def physical_cores(cpus: list[int]) -> list[list[int]]:
    """Keeps hyperthreads together, since engines on two threads of one core slow each other."""
    cores: dict[str, list[int]] = {}
    for cpu in cpus:
        siblings = read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    # With one core only, a thread each is still better than sharing both.
    return list(cores.values()) if len(cores) > 1 else [[cpu] for cpu in cpus]


def quota() -> int | None:
    """How many CPUs' worth of time the container allows, if it sets a limit."""
    allowed, _, period = read("/sys/fs/cgroup/cpu.max").partition(" ")
    return max(1, int(allowed) // int(period)) if allowed.isdigit() else None


def read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
