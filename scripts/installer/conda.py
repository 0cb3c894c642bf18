"""Creates a conda environment from conda.lock, or writes that file. Runs with py-rattler.

usage: conda.py DOWNLOADS create NAME PREFIX
       conda.py DOWNLOADS lock
"""

import asyncio
import os
import sys
from datetime import datetime, timezone
from pathlib import Path

import rattler

from conda_specs import SPECS

LOCK_FILE = Path(__file__).with_name("conda.lock")
# The platform that is tested. Any other, or an older glibc, solves the specs when it installs them.
LOCKED_PLATFORM = "linux-64"
LOCKED_GLIBC = "2.28"
LOCKED_SYSTEM = {"__unix": "0", "__linux": "4.18", "__glibc": LOCKED_GLIBC}
# Keeps the packages that the specs pull in at the versions that were tested.
NEWEST = datetime(2026, 12, 25, tzinfo=timezone.utc)


async def solve(
    name: str, platform: str, system: list[rattler.GenericVirtualPackage], downloads: Path
) -> list[rattler.RepoDataRecord]:
    client = rattler.Client.default_client()
    return await rattler.solve(
        ["conda-forge"],
        SPECS[name],
        platforms=[rattler.Subdir(platform), "noarch"],
        gateway=rattler.Gateway(cache_dir=downloads / "repodata", client=client),
        virtual_packages=system,
        exclude_newer=NEWEST,
        timestamp_policy="allow-missing",
    )


async def lock(downloads: Path) -> None:
    build = rattler.BuildString("0")
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
        for name, version in LOCKED_SYSTEM.items()
    ]
    platform = rattler.LockPlatform(LOCKED_PLATFORM)
    file = rattler.LockFile([platform])
    for name in SPECS:
        file.set_channels(name, [rattler.LockChannel("https://conda.anaconda.org/conda-forge/")])
        for record in await solve(name, LOCKED_PLATFORM, system, downloads):
            file.add_conda_package(name, platform, record)
    file.to_path(LOCK_FILE)


def locked(name: str) -> list[rattler.RepoDataRecord]:
    environment = rattler.LockFile.from_path(LOCK_FILE).environment(name)
    records = environment.conda_repodata_records()[LOCKED_PLATFORM] if environment else []
    for spec in SPECS[name]:
        if not any(map(rattler.MatchSpec(spec).matches, records)):
            sys.exit(f"conda.lock is out of date: it has no `{spec}` for {name}")
    return records


async def create(name: str, prefix: Path, downloads: Path) -> None:
    platform = str(rattler.Subdir.current())
    system = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    versions = {package.name.normalized: package.version for package in system}
    if platform == LOCKED_PLATFORM and versions["__glibc"] >= rattler.Version(LOCKED_GLIBC):
        records = locked(name)
    else:
        records = await solve(name, platform, system, downloads)
    await rattler.install(
        records,
        prefix,
        cache_dir=downloads / "packages",
        client=rattler.Client.default_client(),
        execute_link_scripts=False,
        show_progress=False,
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case [downloads, "create", name, prefix]:
            asyncio.run(create(name, Path(prefix), Path(downloads)))
        case [downloads, "lock"]:
            asyncio.run(lock(Path(downloads)))
        case _:
            sys.exit(__doc__)
    # rattler's threads can still be running, and on a busy machine crash Python's shutdown.
    os._exit(0)
