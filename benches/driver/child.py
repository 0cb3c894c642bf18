"""What a child process used."""

import os
import subprocess
import sys
from dataclasses import dataclass


@dataclass
class Usage:
    cpu_seconds: float
    # At least this process's own peak, which a child inherits.
    peak_mb: float


def wait(process: "subprocess.Popen[str]") -> Usage:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)
