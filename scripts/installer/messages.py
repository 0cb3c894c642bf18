"""What the user is told: progress lines, and failures with their cause and their fix."""

import errno
import re
import sys
import threading

MOVE_THE_CACHE = "set ABREAST_CACHE to a folder on another disk"
NO_SPACE = ("the disk is full", f"free some space, or {MOVE_THE_CACHE}")
NO_NETWORK = (
    "a download server could not be reached",
    "check the network and HTTPS_PROXY, then run this again; finished parts are kept",
)
WRONG_HASH = (
    "a download is not the file that was pinned",
    "check which mirror or proxy serves it; do not use that file",
)
UNKNOWN = ("see its output above", "fix that, then run this again; finished parts are kept")

# The first match wins: a download that fails on a certificate also reports a failed connection.
SYMPTOMS = {
    r"no space left|disk quota exceeded": NO_SPACE,
    r"certificate.verify.failed|invalid peer certificate|unable to get local issuer|self.signed": (
        "a download server's certificate is not trusted",
        "set SSL_CERT_FILE to a bundle that holds your network's certificate authority",
    ),
    r"do not match the hashes|checksum mismatch|hash mismatch": WRONG_HASH,
    r"conda.lock is out of date": (
        "conda_specs.py was changed, and conda.lock was not",
        "run `python3 scripts/installer lock`",
    ),
    r"name resolution|name or service not known|dns error|connection (refused|reset)|timed out"
    r"|network is unreachable|error sending request|connect(ion)?error|proxyerror"
    r"|enotfound|eai_again|econnrefused|etimedout": NO_NETWORK,
    r"killed signal terminated program|virtual memory exhausted|out of memory": (
        "the machine ran out of memory",
        "close other programs, then run this again; finished work is kept",
    ),
    r"no matching distribution|cannot solve the request": (
        "a pinned package is not offered for this machine",
        "check pip's index settings, and the platforms in docs/install.md",
    ),
}


class SetupError(Exception):
    """A failure that the user can do something about."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"error: {cause}\n  fix: {fix}")


def job_name() -> str | None:
    """The job that the caller is part of, when several run side by side."""
    thread = threading.current_thread()
    return None if thread is threading.main_thread() else thread.name


def say(line: str) -> None:
    """Standard output is left to abreast's results and to `export` lines."""
    prefix = f"[{job}] " if (job := job_name()) else ""
    # One write, so that the lines of two jobs cannot mix.
    sys.stderr.write("".join(f"{prefix}{part}\n" for part in line.split("\n")))
    sys.stderr.flush()


def diagnose(output: str, otherwise: tuple[str, str] = UNKNOWN) -> tuple[str, str]:
    """The cause and the fix that a failed command's output points to."""
    for symptom, diagnosis in SYMPTOMS.items():
        if re.search(symptom, output, re.IGNORECASE):
            return diagnosis
    return otherwise


def from_os_error(error: OSError) -> SetupError:
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return SetupError(str(error), "set ABREAST_CACHE to a folder that you may write to")
    return SetupError(str(error), diagnose(str(error))[1])
