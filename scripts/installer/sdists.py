"""Downloads a pinned source archive from pip's index, and unpacks it without building it."""

import hashlib
import http.client
import re
import shutil
import tarfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

import models
import steps
from cache import Cache
from messages import NO_NETWORK, SetupError, diagnose, say


class Sdist(NamedTuple):
    name: str
    version: str
    sha256: str

    @property
    def stem(self) -> str:
        return f"{self.name.replace('-', '_')}-{self.version}"


def unpack(cache: Cache, sdist: Sdist, folder: Path) -> Path:
    """Returns the archive's top folder, which is inside `folder`."""
    archive = folder / "sdist.tar.gz"
    download(find(cache, sdist), archive)
    if hashlib.sha256(archive.read_bytes()).hexdigest() != sdist.sha256:
        raise SetupError(
            f"{sdist.stem}.tar.gz is not the file that was pinned",
            "check which mirror or proxy serves it; do not use that file",
        )
    # An interrupted run may have left read-only files, which could not be written again.
    shutil.rmtree(folder / sdist.stem, ignore_errors=True)
    with tarfile.open(archive) as files:
        # Trusted, since its hash matched.
        files.extraction_filter = lambda member, _: member
        files.extractall(folder)
    archive.unlink()
    return folder / sdist.stem


def find(cache: Cache, sdist: Sdist) -> str:
    """pip finds the file, so that its settings hold, but would build a package to download it."""
    # Any pinned pip would do, and the models need this one anyway.
    python = cache.get(models.CONVERTER) / "bin/python"
    query: steps.Command = [python, "-m", "pip", "index", "versions", "-vv", sdist.name]
    links = steps.run(cache, f"looking up {sdist.stem}.tar.gz", query)
    url = re.search(rf"https?://\S+/{re.escape(sdist.stem)}\.tar\.gz", links)
    if url is None:
        raise SetupError(f"pip's index lists no {sdist.stem}.tar.gz", "check pip's index settings")
    return url[0]


def download(url: str, archive: Path) -> None:
    say("  fetching it")
    try:
        with urllib.request.urlopen(url, timeout=60) as response, archive.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, http.client.HTTPException) as error:
        name = url.rpartition("/")[2]
        _, fix = diagnose(str(error), otherwise=NO_NETWORK)
        raise SetupError(f"could not download {name}: {error}", fix) from error
