"""Installs what abreast's scripts need into a cache folder, then hands over to the real command.

Runs on the machine's own Python with the standard library alone. `conda.py` and
`convert.py` are the exceptions: they run as programs of their own, with their libraries.
"""

import sys

# Before the imports below, which an older Python would fail on with a far less helpful message.
if sys.version_info[:2] < (3, 10):  # noqa: UP036
    sys.exit("error: this needs Python 3.10 or later.\n  fix: put a newer python3 first on PATH")

import benchmarks
import gpu_bundle
import linters
import packages
import peers
import quickstart
import slow
import targets
import testing
from messages import SetupError, from_os_error, say

COMMANDS = {
    "quickstart": quickstart.main,
    "test": testing.main,
    "test-slow": slow.main,
    "test-gpu": gpu_bundle.main,
    "bench": peers.main,
    "measure": benchmarks.main,
    "linters": linters.main,
    "targets": targets.main,
    "lock": packages.write_lock,
}


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in COMMANDS:
        say("usage: scripts/quickstart [ABREAST ARGS...], or scripts/test [CARGO TEST ARGS...]")
        return 2
    try:
        COMMANDS[arguments[0]](arguments[1:])
    except SetupError as error:
        say(str(error))
        return 1
    except OSError as error:
        say(str(from_os_error(error)))
        return 1
    except KeyboardInterrupt:
        say("\nInterrupted. Run the same command again to continue.")
        return 130
    return 0


sys.exit(main(sys.argv[1:]))
