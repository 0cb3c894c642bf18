"""Installs Debian packages for the whole machine, as root or with passwordless sudo."""

import os
import shutil

import steps
from cache import Cache
from messages import SetupError, say


def install(cache: Cache, title: str, packages: list[str]) -> bool:
    """False where there is no apt, or no right to use it."""
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
    if steps.output_of([*apt, "--version"]) is None:
        return False
    say(f"Installing {title} for the whole machine, with apt")
    with cache.locked():
        steps.run(cache, "updating apt's lists", [*apt, "update"])
        steps.run(
            cache, "installing it", [*apt, "install", "-y", "--no-install-recommends", *packages]
        )
    return True


def program(cache: Cache, name: str, title: str, packages: list[str]) -> str:
    """The path of a system program, which is installed if it is missing."""

    def find() -> str | None:
        return shutil.which(name, path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")

    if found := find() or (install(cache, title, packages) and find()):
        return found
    raise SetupError(f"{title} is not installed", f"install your system's {', '.join(packages)}")
