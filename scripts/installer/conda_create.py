"""Creates a conda environment from conda-forge alone. Runs with py-rattler on its path.

usage: conda_create.py PREFIX DOWNLOADS SPEC...
"""

import asyncio
import os
import sys
from datetime import datetime, timezone
from pathlib import Path

import rattler

# Holds the packages that the specs pull in at the versions that were tested.
NEWEST = datetime(2026, 12, 25, tzinfo=timezone.utc)


async def create(prefix: Path, downloads: Path, specs: list[str]) -> None:
    client = rattler.Client.default_client()
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "repodata", client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
        exclude_newer=NEWEST,
        timestamp_policy="allow-missing",
    )
    await rattler.install(
        records,
        prefix,
        cache_dir=downloads / "packages",
        client=client,
        execute_link_scripts=False,
        show_progress=False,
    )


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
    # rattler's own threads can still be running, and on a busy machine crash Python's shutdown.
    os._exit(0)
