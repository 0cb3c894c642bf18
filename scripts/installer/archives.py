"""Downloads a pinned wheel or source archive from PyPI, and unpacks it without building it."""

import hashlib
import http.client
import shutil
import tarfile
import urllib.request
import zipfile
from pathlib import Path
from typing import NamedTuple

from messages import NO_NETWORK, WRONG_HASH, SetupError, diagnose, say

PYPI_FILES = "https://files.pythonhosted.org/packages"


class Archive(NamedTuple):
    path: str
    """Its address below PYPI_FILES."""
    sha256: str


class Sdist(NamedTuple):
    name: str
    version: str
    sha256: str
    folder_on_pypi: str

    @property
    def recipe(self) -> list[str]:
        return [self.name, self.version, self.sha256]


def unpack(archive: Archive, folder: Path) -> None:
    name = archive.path.rpartition("/")[2]
    file = folder / name
    say(f"  fetching {name}")
    try:
        with (
            urllib.request.urlopen(f"{PYPI_FILES}/{archive.path}", timeout=60) as response,
            file.open("wb") as copy,
        ):
            shutil.copyfileobj(response, copy)
    except (OSError, http.client.HTTPException) as error:
        _, fix = diagnose(str(error), otherwise=NO_NETWORK)
        raise SetupError(f"could not download {name}: {error}", fix) from error
    if hashlib.sha256(file.read_bytes()).hexdigest() != archive.sha256:
        raise SetupError(f"{name} is not the file that was pinned", WRONG_HASH[1])
    if name.endswith(".whl"):
        with zipfile.ZipFile(file) as wheel:
            wheel.extractall(folder)
    else:
        with tarfile.open(file) as files:
            # Trusted, since its hash matched. Unlike `filter=`, this is valid on every Python.
            files.extraction_filter = lambda member, _: member
            files.extractall(folder)
    file.unlink()


def unpack_sdist(sdist: Sdist, folder: Path) -> Path:
    """Returns the archive's top folder, which is inside `folder`."""
    stem = f"{sdist.name.replace('-', '_')}-{sdist.version}"
    # An interrupted run may have left read-only files, which could not be written again.
    shutil.rmtree(folder / stem, ignore_errors=True)
    unpack(Archive(f"{sdist.folder_on_pypi}/{stem}.tar.gz", sdist.sha256), folder)
    return folder / stem
