"""The cache folder. Each part in it is stamped once it is complete, and is otherwise built again.

Parts are built in place, not renamed into place, because conda packages record their own path.
"""

import fcntl
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from messages import MOVE_THE_CACHE, SetupError, job_name, say

LOCK = "abreast.lock"
STAMP = ".installed"
STARTED = ".started"


@dataclass(frozen=True)
class Part:
    """One folder of the cache. It is rebuilt whenever its recipe, or a file in it, changes."""

    name: str
    title: str
    megabytes: int
    recipe: Sequence[str | Path]
    build: Callable[["Cache", Path], None]
    can_resume: bool = False
    """Whether `build` can continue in the folder that an interrupted one left."""


class Cache:
    def __init__(self) -> None:
        base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.root = Path(os.environ.get("ABREAST_CACHE") or base / "abreast").expanduser().resolve()
        self.downloads = self.root / "downloads"
        self._part_locks: dict[str, threading.Lock] = {}
        self._holds_lock = False
        self._claim()

    @property
    def log(self) -> Path:
        """Each job has its own, so that a failed step's output holds no other's."""
        job = job_name()
        return self.root / (f"install-{job}.log" if job else "install.log")

    def has(self, part: Part) -> bool:
        return is_stamped(STAMP, part, self.root / part.name)

    def get(self, part: Part) -> Path:
        """The part's folder, after installing it if need be."""
        folder = self.root / part.name
        if not self.has(part):
            with self.locked(), self._part_locks.setdefault(part.name, threading.Lock()):
                if not self.has(part):
                    self._install(part, folder)
        return folder

    def write(self, name: str, text: str) -> Path:
        """Replaces a file in one step, so that another run never reads half of it."""
        path = self.root / name
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(text, encoding="utf-8")
        return draft.replace(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. Jobs share it, so it must be taken before they start."""
        if self._holds_lock:
            yield
            return
        with (self.root / LOCK).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"Waiting for another install into {self.root}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            # If this process is killed, a child that is still writing keeps the next run out.
            os.set_inheritable(lock.fileno(), True)
            self._holds_lock = True
            try:
                yield
            finally:
                self._holds_lock = False
                fcntl.flock(lock, fcntl.LOCK_UN)

    def _claim(self) -> None:
        """Refuses a folder with other files, since rebuilding a part deletes its subfolder."""
        self.root.mkdir(parents=True, exist_ok=True)
        if any(self.root.iterdir()) and not (self.root / LOCK).exists():
            raise SetupError(
                f"{self.root} holds files that abreast did not put there",
                "set ABREAST_CACHE to a new or empty folder",
            )
        (self.root / LOCK).touch()

    def _install(self, part: Part, folder: Path) -> None:
        # The stamp goes first, so that a half-deleted part is never taken for a complete one.
        (folder / STAMP).unlink(missing_ok=True)
        resumes = part.can_resume and is_stamped(STARTED, part, folder)
        if folder.exists() and not resumes:
            shutil.rmtree(folder)
        free = shutil.disk_usage(self.root).free // 1_000_000
        if free < part.megabytes:
            raise SetupError(
                f"{part.title} needs about {part.megabytes} MB, and {self.root} has {free} MB free",
                f"free some space, or {MOVE_THE_CACHE}",
            )
        verb = "Continuing to install" if resumes else "Installing"
        say(f"{verb} {part.title} into {folder} (about {part.megabytes} MB)")
        started = time.monotonic()
        folder.mkdir(exist_ok=True)
        (folder / STARTED).write_text(digest(part, folder))
        part.build(self, folder)
        (folder / STARTED).replace(folder / STAMP)
        say(f"  {part.name} is ready ({time.monotonic() - started:.0f} s)")


def digest(part: Part, folder: Path) -> str:
    recipe = [item.read_bytes() if isinstance(item, Path) else item for item in part.recipe]
    return hashlib.sha256(repr([str(folder), *recipe]).encode()).hexdigest()


def is_stamped(stamp: str, part: Part, folder: Path) -> bool:
    try:
        return (folder / stamp).read_text() == digest(part, folder)
    except FileNotFoundError:
        return False
