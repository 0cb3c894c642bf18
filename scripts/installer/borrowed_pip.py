"""A pip for a Python that has none, as on a bare Debian or Ubuntu: conda-forge's, merely unpacked.

A real pip, rather than a download of our own, keeps every index and proxy setting working.
"""

import ctypes
import ctypes.util
import hashlib
import http.client
import io
import tarfile
import urllib.request
import zipfile
from pathlib import Path

from cache import Cache, Part
from messages import NO_NETWORK, SetupError

PACKAGE = "pip-26.2.1-pyh8b19718_0"
URL = f"https://conda.anaconda.org/conda-forge/noarch/{PACKAGE}.conda"
SHA256 = "c205bae42eb11b364fe3663a817cbcbc20a8ef544c6b2ff6f391013487117259"
UNPACKED_LIMIT = 16 << 20
INSTALL_PIP = "install pip for python3 (the package python3-pip)"


def download() -> bytes:
    try:
        with urllib.request.urlopen(URL, timeout=60) as response:
            package: bytes = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise SetupError(f"could not download {URL}: {error}", NO_NETWORK[1]) from error
    if hashlib.sha256(package).hexdigest() != SHA256:
        raise SetupError(f"{URL} is not the file that was pinned", INSTALL_PIP)
    return package


def unzstd(packed: bytes) -> bytes:
    """Python reads Zstandard only from 3.14, but apt, dnf and pacman all bring the C library."""
    try:
        decompress = ctypes.CDLL(ctypes.util.find_library("zstd") or "libzstd.so.1").ZSTD_decompress
    except OSError as error:
        raise SetupError("this machine has neither pip nor libzstd", INSTALL_PIP) from error
    decompress.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t]
    decompress.restype = ctypes.c_size_t
    buffer = ctypes.create_string_buffer(UNPACKED_LIMIT)
    size = decompress(buffer, UNPACKED_LIMIT, packed, len(packed))
    if size > UNPACKED_LIMIT:  # Error codes are the largest values.
        raise SetupError(f"libzstd could not unpack {PACKAGE}", INSTALL_PIP)
    return buffer.raw[:size]


def build(_: Cache, folder: Path) -> None:
    packed = zipfile.ZipFile(io.BytesIO(download())).read(f"pkg-{PACKAGE}.tar.zst")
    with tarfile.open(fileobj=io.BytesIO(unzstd(packed))) as archive:
        # Trusted, since its hash matched. Unlike `filter=`, this is valid on every Python.
        archive.extraction_filter = lambda member, _: member
        archive.extractall(folder)


PIP = Part("pip", "pip, which this Python lacks,", 10, [SHA256], build)
