"""One process's notes and event ring.

The ring is a shared file mapping, so what was written outlives the process.
The layout is described in ring.rs.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import mmap
import os
import struct
import threading

UNKNOWN = -(2**63)
REQUEST, TASK = 1, 2

_MOST_PROCESSES = 32
_HEADER_BYTES = 64
_LONGEST_RECORD = 1 << 18
_LONGEST_ID = 1024
_STAMP = 0xAB5EA57AB5EA57AB
_WORD = struct.Struct("=Q")
_RECORD = struct.Struct("=QqqqIIHHI")
_KEY = struct.Struct("=BBHiii")


def key(
    kind: int, name: str, tokens: int = -1, position: int = -1, *, prefill: bool | None = None
) -> bytes:
    """One id as a record holds it."""
    text = name.encode(errors="replace")[:_LONGEST_ID]
    phase = 0 if prefill is None else 1 if prefill else 2
    return _KEY.pack(kind, phase, len(text), 0, tokens, position) + text


class Recorder:
    """Creates its files only on demand, since many processes that load it are not the engine."""

    def __init__(self, folder: str, capacity: int) -> None:
        self._folder = folder
        self._capacity = capacity
        self._notes: list[str] = []
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._claim: tuple[int, int] | None = None
        self._ring: mmap.mmap | None = None
        self._tried_ring = False
        self._head = 0
        self._serial = 0

    def note(self, kind: str, content: object) -> None:
        """Adds a line to the notes, once."""
        line = json.dumps({kind: content}) + "\n"
        with self._lock, contextlib.suppress(OSError):
            if line not in self._notes:
                self._notes.append(line)
                if self._claim is not None:
                    os.write(self._claim[1], line.encode())

    def claim(self) -> None:
        """Takes an unused number, or else that of a dead process, and writes the notes so far."""
        with self._lock:
            for attempt in range(2 * _MOST_PROCESSES):
                if self._claim is not None:
                    return
                with contextlib.suppress(OSError):
                    self._claim_number(attempt % _MOST_PROCESSES, fresh=attempt < _MOST_PROCESSES)

    def _claim_number(self, number: int, *, fresh: bool) -> None:
        flags = os.O_WRONLY | os.O_APPEND | (os.O_CREAT | os.O_EXCL if fresh else 0)
        file = os.open(f"{self._folder}/{number}.notes", flags, 0o644)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/{number}.ring")
            os.ftruncate(file, 0)
            os.write(file, "".join(self._notes).encode())
        except OSError:
            os.close(file)
            raise
        self._claim = (number, file)

    def _open_ring(self) -> None:
        self._tried_ring = True
        self.claim()
        if self._claim is None:
            return
        path = f"{self._folder}/{self._claim[0]}.ring"
        size = _HEADER_BYTES + self._capacity + _LONGEST_RECORD
        try:
            with open(path, "x+b") as file:
                # Writing to a hole on a full disk would kill the engine with SIGBUS.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                else:
                    file.write(bytes(size))
                    file.flush()
                self._ring = mmap.mmap(file.fileno(), size)
            struct.pack_into(
                "=8sQQQQ", self._ring, 0, b"abreast1", self._capacity, 0, 0, os.getpid()
            )
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(path)
            self.note("remark", f"cannot make the event buffer: {error.strerror}")

    def write(
        self, site: int, start: int, end: int, value: int, keys: list[bytes], *, resumed: bool
    ) -> None:
        """Records one call, or one part of a coroutine between suspensions."""
        try:
            tid = self._thread.id
        except AttributeError:
            tid = self._thread.id = threading.get_native_id() & 0xFFFFFFFF
        ids = b"".join(keys)
        length = (_WORD.size + _RECORD.size + len(ids) + 7) & ~7
        with self._lock:
            if not self._tried_ring:
                self._open_ring()
            ring, serial, position = self._ring, self._serial, self._head
            self._serial += 1
            if ring is None or length > _LONGEST_RECORD:
                return
            self._head += length
            # Slices, since `pack_into` clears its target first and a reader could see that.
            ring[16:24] = _WORD.pack(self._head)
            at = _HEADER_BYTES + position % self._capacity
            body = (
                _RECORD.pack(serial, start, end, value, length, tid, site, resumed, len(keys)) + ids
            )
            ring[at + 8 : at + 8 + len(body)] = body
            ring[at : at + 8] = _WORD.pack(position ^ _STAMP)
