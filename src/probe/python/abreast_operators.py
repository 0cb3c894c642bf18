"""Runs PyTorch's profiler over the sampled steps of a model.

Reading a profile takes several times as long as its step, and holds the GIL. So profiles are kept
as they are until the pass has ended. torch.rs describes the file that they are then written to.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from abreast_sampler import Sampler

if TYPE_CHECKING:
    from types import CodeType

    from abreast_ring import Recorder

# Each takes a few MB.
_MOST_KEPT_PROFILES = 128
_POLL_SECONDS = 0.1


def _now() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


class _ModuleRanges:
    """Puts each call of a `torch.nn.Module` into the profile, with its class and its path.

    A hook would change what `torch.compile` has checked, and so make it compile again.
    """

    def __init__(self, torch: Any) -> None:
        self._range = getattr(torch._C._profiler, "_RecordFunctionFast", None)
        self._code: CodeType = torch.nn.Module._call_impl.__code__
        self._names: dict[int, str] = {}
        self._open: list[Any] = []
        self._thread = 0
        self._tool = self._register() if self._range is not None else None

    def _register(self) -> int | None:
        monitoring = sys.monitoring
        tool = next((tool for tool in (3, 2) if monitoring.get_tool(tool) is None), None)
        if tool is None:
            return None
        monitoring.use_tool_id(tool, "abreast operators")
        monitoring.register_callback(tool, monitoring.events.PY_START, self._on_start)
        monitoring.register_callback(tool, monitoring.events.PY_RETURN, self._on_return)
        # Dynamo would otherwise try to compile the callbacks when they run inside a compiled model.
        skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
        if skip_code is not None:
            skip_code(self._on_start.__code__)
            skip_code(self._on_return.__code__)
        return tool

    def start(self) -> None:
        self._thread = threading.get_ident()
        self._watch(sys.monitoring.events.PY_START | sys.monitoring.events.PY_RETURN)

    def stop(self) -> None:
        self._watch(0)
        # A call that raised an exception has not returned.
        while self._open:
            self._open.pop().__exit__(None, None, None)

    def _watch(self, events: int) -> None:
        if self._tool is not None:
            sys.monitoring.set_local_events(self._tool, self._code, events)

    def _on_start(self, _code: CodeType, _offset: int) -> None:
        if threading.get_ident() != self._thread or self._range is None:
            return
        try:
            module = sys._getframe(1).f_locals["self"]
            if id(module) not in self._names:
                for path, inner in module.named_modules():
                    self._names.setdefault(id(inner), f"nn.Module {type(inner).__name__} {path}")
            opened = self._range(self._names[id(module)])
            opened.__enter__()
            self._open.append(opened)
        except Exception:
            # No error may reach the engine. The step still has PyTorch's own operators.
            self._thread = 0

    def _on_return(self, _code: CodeType, _offset: int, _result: object) -> None:
        if threading.get_ident() == self._thread and self._open:
            self._open.pop().__exit__(None, None, None)


def _describe(event: Any, to_monotonic: int) -> list[Any]:
    name = event.name()
    # Only whole numbers, such as a window's length. No argument's text or tensor is kept.
    numbers = [value if type(value) is int else None for value in event.concrete_inputs()]
    return [
        name,
        event.start_ns() + to_monotonic,
        event.start_ns() + event.duration_ns() + to_monotonic,
        event.device_type().name != "CPU",
        event.start_thread_id(),
        event.correlation_id(),
        event.linked_correlation_id(),
        event.shapes(),
        event.dtypes(),
        [number if number is None or abs(number) < 1 << 62 else None for number in numbers],
    ]


class StepProfiler:
    """`begin` comes before a step starts, and `finish` and `end` on either side of its end."""

    def __init__(self, folder: str, recorder: Recorder) -> None:
        self._path = os.path.join(folder, f"{os.getpid()}.torch")
        self._recorder = recorder
        self._sampler = Sampler(folder)
        self._modules: _ModuleRanges | None = None
        self._profile: Any = None
        self._began = 0
        self._started = 0
        self._lock = threading.Lock()
        # Each profile, with when its step began and what its times lack to be monotonic.
        self._kept: list[tuple[Any, int, int]] = []
        self._has_writer = False

    def begin(self, tokens: list[int]) -> None:
        # The last step raised an exception.
        if self._profile is not None:
            self._stop()
        is_chosen = self._sampler.chooses(tokens, _now())
        if is_chosen and len(self._kept) < _MOST_KEPT_PROFILES:
            self._start()
        self._started = _now()

    def _start(self) -> None:
        torch = sys.modules["torch"]
        if torch.autograd._profiler_enabled():
            self._recorder.note("remark", "another profiler was running, so steps were not sampled")
            return
        self._wait_for_gpu()
        self._began = _now()
        self._modules = self._modules or _ModuleRanges(torch)
        device = "cuda" if torch.cuda.is_initialized() else None
        profile = torch.autograd.profiler.profile(
            record_shapes=True, use_kineto=True, use_device=device
        )
        profile.__enter__()
        self._profile = profile
        self._modules.start()

    def _wait_for_gpu(self) -> None:
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            cuda.synchronize()

    def _stop(self) -> Any:
        profile, self._profile = self._profile, None
        if self._modules is not None:
            self._modules.stop()
        profile.__exit__(None, None, None)
        return profile.kineto_results

    def finish(self) -> None:
        """A GPU is still at work when a step's call returns, and that time is the step's."""
        if self._profile is not None:
            self._wait_for_gpu()

    def end(self) -> None:
        finished = _now()
        if self._profile is None:
            self._sampler.ran_plain(finished - self._started)
            return
        to_monotonic = _now() - time.time_ns()
        results = self._stop()
        with self._lock:
            self._kept.append((results, self._began, to_monotonic))
            if not self._has_writer:
                self._start_writer()
        ended = _now()
        running = (self._started + finished) // 2
        self._append({"step": {"start": self._began, "end": ended, "running": running}})
        model_time = finished - self._started
        self._sampler.ran_sampled(model_time, ended - self._began - model_time)

    def _append(self, record: dict[str, Any]) -> None:
        with open(self._path, "ab", buffering=0) as file:
            file.write(json.dumps(record).encode() + b"\n")

    def _start_writer(self) -> None:
        """The marker tells abreast that there are profiles to wait for."""
        with open(f"{self._path}-pending", "wb"):
            self._has_writer = True
        this_pass = self._sampler.asked()
        threading.Thread(target=self._write_after, args=(this_pass,), daemon=True).start()

    def _write_after(self, this_pass: tuple[int, float]) -> None:
        while this_pass[1] > 0 and self._sampler.asked() == this_pass:
            time.sleep(_POLL_SECONDS)
        while kept := self._take():
            results, began, to_monotonic = kept
            try:
                events = [_describe(event, to_monotonic) for event in results.events()]
                self._append({"events": {"start": began, "events": events}})
            except Exception as error:
                self._recorder.note("remark", f"cannot write a profile: {type(error).__name__}")

    def _take(self) -> tuple[Any, int, int] | None:
        with self._lock:
            if self._kept:
                return self._kept.pop()
            self._has_writer = False
            with contextlib.suppress(OSError):
                os.unlink(f"{self._path}-pending")
            return None
