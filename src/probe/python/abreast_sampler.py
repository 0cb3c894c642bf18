"""Chooses the steps whose operators are timed.

sampler.c does the same, and docs/operators.md has the rules.
"""

from __future__ import annotations

import os
import struct

# What abreast asks for. Its layout is described in control.rs.
_CONTROL = struct.Struct("=qd")


class _Kind:
    """Steps of one phase and about one size."""

    def __init__(self) -> None:
        self.steps = 0
        self.next_sample = 0
        self.samples = 0
        # The requests and tokens of the latest plain one, and its time.
        self.plain_size = (0, 0)
        self.plain_time = 0


class Sampler:
    """Its counts are those of one pass."""

    def __init__(self, folder: str) -> None:
        self._control = os.open(os.path.join(folder, "sampling"), os.O_RDONLY)
        self._kind: _Kind | None = None
        self._size = (0, 0)
        self._begin_pass(0)

    def _begin_pass(self, began: int) -> None:
        self._began = began
        self._kinds: dict[tuple[str, int, int], _Kind] = {}
        self._sampled_phases: set[str] = set()
        self._costs: list[int] = []
        self._excesses: list[int] = []

    def asked(self) -> tuple[int, float]:
        """When the pass began, and its budget. That is 0 where nothing is to be sampled."""
        content = os.pread(self._control, _CONTROL.size, 0)
        return _CONTROL.unpack(content) if len(content) == _CONTROL.size else (0, 0.0)

    def chooses(self, tokens: list[int], now: int) -> bool:
        """`tokens` are those of each request in the step."""
        self._kind = None
        began, budget = self.asked()
        if not tokens or budget <= 0:
            return False
        if began != self._began:
            self._begin_pass(began)
        prefilling = sum(count > 1 for count in tokens)
        phase = "decode" if prefilling == 0 else "prefill" if prefilling == len(tokens) else "mixed"
        self._size = (len(tokens), sum(tokens))
        sizes = (len(tokens).bit_length(), (sum(tokens).bit_length() + 1) // 2)
        kind = self._kind = self._kinds.setdefault((phase, *sizes), _Kind())
        kind.steps += 1
        # The first decode step of a size also prepares what the later ones reuse.
        if kind.steps < kind.next_sample or (phase == "decode" and kind.steps == 1):
            return False
        if phase in self._sampled_phases and not self._can_afford(kind, budget, now):
            return False
        self._sampled_phases.add(phase)
        kind.samples += 1
        kind.next_sample = kind.steps + kind.steps // 2 + 3
        return True

    def _can_afford(self, kind: _Kind, budget: float, now: int) -> bool:
        spent = sum(self._costs)
        credit = budget * (now - self._began) - spent
        cost = spent / max(len(self._costs), 1)
        # A kind that has a sample leaves enough for one that has none.
        return credit >= (2 * cost if kind.samples else cost)

    def ran_plain(self, time: int) -> None:
        if self._kind is not None:
            self._kind.plain_size = self._size
            self._kind.plain_time = time

    def ran_sampled(self, time: int, overhead: int) -> None:
        """`overhead` is the profiler's start and stop, which `time` does not include."""
        excess = sum(self._excesses) // max(len(self._excesses), 1)
        if self._kind is not None and self._kind.plain_size == self._size:
            excess = max(time - self._kind.plain_time, 0)
            self._excesses.append(excess)
        self._costs.append(overhead + excess)
