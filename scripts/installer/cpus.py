"""The CPUs and the memory that this process may use, and each engine's half of the CPUs."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import steps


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


def usable() -> int:
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(visible, quota() or visible)


def memory_bytes() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = read("/sys/fs/cgroup/memory.max")
    return min(installed, int(limit)) if limit.isdigit() else installed


def features() -> str:
    """Differs between two CPUs if code compiled for one may not suit the other."""
    if platform.system() == "Darwin":
        return steps.output_of(["sysctl", "-n", "machdep.cpu.brand_string"]) or platform.machine()
    listed = re.search(r"^(?:flags|features|isa)\s*:(.*)", read("/proc/cpuinfo"), re.I | re.M)
    flags = sorted(listed[1].split()) if listed else []
    return " ".join([platform.machine(), *flags])


def read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
