"""Times the calls of chosen functions with `sys.monitoring`, and reads their ids.

Only events local to those functions are used, so all other code runs as it would without probes.
The price is that a call which ends in an exception leaves no record.
"""

from __future__ import annotations

import builtins
import sys
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from abreast_operators import StepProfiler
from abreast_ring import REQUEST, TASK, UNKNOWN, Recorder, key

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import CodeType, FrameType

_MOST_OPEN_CALLS = 1 << 16
_MOST_REMEMBERED_IDS = 1 << 13
_FIELDS = ("request", "task", "batch", "value")

# `time.monotonic` is another clock on macOS.
_CLOCK = time.CLOCK_MONOTONIC
_now = time.clock_gettime_ns

_request: ContextVar[str | None] = ContextVar("abreast_request", default=None)
_carried: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()


def _header(headers: Iterable[tuple[bytes, bytes]]) -> str | None:
    return next(
        (
            value.decode(errors="replace")
            for name, value in headers
            if name.lower() == b"x-request-id"
        ),
        None,
    )


def _give(carrier: object) -> str | None:
    request = _request.get()
    if request is not None:
        _carried[carrier] = request
    return request


def _take(carrier: object) -> str | None:
    return _carried.pop(carrier, None)


_HELPERS = {"header": _header, "give": _give, "take": _take}


class _Reader:
    """One expression of the engine file, as a function of the probed function's variables."""

    def __init__(self, field: str, expression: str, code: CodeType) -> None:
        self.field = field
        used = compile(expression, "<engine file>", "eval").co_names
        self.at_return = "result" in used
        variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} - {"result"}
        # These include any that only share an attribute's name, and so may be unbound when read.
        self.variables = [name for name in used if name in variables]
        source = f"lambda {', '.join(['result', *self.variables])}: ({expression})"
        self.read: Callable[..., Any] = eval(source, {"__builtins__": builtins, **_HELPERS})


class _Site:
    """One probed function."""

    def __init__(self, code: CodeType, plan: dict[str, Any]) -> None:
        self.code = code
        self.number: int = plan["site"]
        self.name: str = plan["name"]
        self.in_context: bool = plan["in_context"]
        readers = [
            _Reader(field, plan[field], code) for field in _FIELDS if plan[field] is not None
        ]
        self.at_start = [reader for reader in readers if not reader.at_return]
        self.at_return = [reader for reader in readers if reader.at_return]
        tokens = plan["operators"]
        self.step_tokens = None if tokens is None else _Reader("operators", tokens, code)


class _Call:
    """One call in progress. `start` is None while a coroutine is suspended."""

    __slots__ = ("keys", "profiler", "resumed", "start", "value")

    def __init__(self) -> None:
        self.start: int | None = None
        self.keys: list[bytes] = []
        self.value = UNKNOWN
        self.resumed = False
        self.profiler: StepProfiler | None = None


class Watcher:
    """Holds the callbacks. None of them lets an error reach the engine."""

    def __init__(self, folder: str, recorder: Recorder) -> None:
        self._folder = folder
        self._recorder = recorder
        self._sites: dict[int, _Site] = {}
        self._open: dict[int, _Call] = {}
        self._task_keys: dict[str, bytes] = {}
        self._failed: set[tuple[int, str]] = set()
        self._tool: int | None = None
        self._profiler: StepProfiler | None = None

    def watch(self, code: CodeType, plan: dict[str, Any]) -> str | None:
        """Starts to time a function, or returns why it cannot."""
        if self._tool is None:
            self._tool = self._register()
        if self._tool is None:
            return "other tools hold every free sys.monitoring id"
        try:
            self._sites[id(code)] = _Site(code, plan)
        except SyntaxError:
            return "one of its expressions is not Python"
        events = sys.monitoring.events
        wanted = events.PY_START | events.PY_RESUME | events.PY_YIELD | events.PY_RETURN
        sys.monitoring.set_local_events(self._tool, code, wanted)
        return None

    def _register(self) -> int | None:
        monitoring = sys.monitoring
        # The other ids are set aside for debuggers, coverage, profilers and optimizers.
        tool = next((tool for tool in (4, 3) if monitoring.get_tool(tool) is None), None)
        if tool is not None:
            monitoring.use_tool_id(tool, "abreast")
            monitoring.register_callback(tool, monitoring.events.PY_START, self._on_start)
            monitoring.register_callback(tool, monitoring.events.PY_RESUME, self._on_resume)
            monitoring.register_callback(tool, monitoring.events.PY_YIELD, self._on_yield)
            monitoring.register_callback(tool, monitoring.events.PY_RETURN, self._on_return)
        return tool

    def _on_start(self, code: CodeType, _offset: int) -> None:
        try:
            site, frame, call = self._sites[id(code)], sys._getframe(1), _Call()
            if site.step_tokens is not None:
                call.profiler = self._begin_step(site.step_tokens, frame)
            call.start = _now(_CLOCK)
            if site.at_start:
                self._read(site, site.at_start, frame, None, call)
            if site.in_context:
                request = _request.get()
                if request is None:
                    self._open.pop(id(frame), None)
                    return
                call.keys.append(key(REQUEST, request))
            # Calls that ended in an exception are never taken out.
            if len(self._open) >= _MOST_OPEN_CALLS:
                self._open.clear()
            self._open[id(frame)] = call
        except Exception as error:
            self._fail(code, "call", error)

    def _begin_step(self, reader: _Reader, frame: FrameType) -> StepProfiler | None:
        try:
            tokens = reader.read(None, *map(frame.f_locals.get, reader.variables))
            if tokens is None:
                return None
            self._profiler = self._profiler or StepProfiler(self._folder, self._recorder)
            self._profiler.begin(tokens)
        except Exception as error:
            self._fail(frame.f_code, reader.field, error)
            return None
        return self._profiler

    def _on_resume(self, _code: CodeType, _offset: int) -> None:
        call = self._open.get(id(sys._getframe(1)))
        if call is not None:
            call.start = _now(_CLOCK)
            call.resumed = True

    def _on_yield(self, code: CodeType, _offset: int, _value: object) -> None:
        try:
            call = self._open.get(id(sys._getframe(1)))
            if call is not None:
                self._write(self._sites[id(code)], call)
        except Exception as error:
            self._fail(code, "call", error)

    def _on_return(self, code: CodeType, _offset: int, result: object) -> None:
        try:
            site, frame = self._sites[id(code)], sys._getframe(1)
            call = self._open.pop(id(frame), None)
            if call is not None:
                if site.at_return:
                    self._read(site, site.at_return, frame, result, call)
                if call.profiler is not None:
                    call.profiler.finish()
                self._write(site, call)
                if call.profiler is not None:
                    call.profiler.end()
        except Exception as error:
            self._fail(code, "call", error)

    def _write(self, site: _Site, call: _Call) -> None:
        if call.start is not None:
            self._recorder.write(
                site.number, call.start, _now(_CLOCK), call.value, call.keys, resumed=call.resumed
            )
            call.start = None

    def _read(
        self, site: _Site, readers: list[_Reader], frame: FrameType, result: object, call: _Call
    ) -> None:
        for reader in readers:
            try:
                variables = frame.f_locals if reader.variables else {}
                self._keep(
                    reader.field, reader.read(result, *map(variables.get, reader.variables)), call
                )
            except Exception as error:
                self._fail(site.code, reader.field, error)

    def _keep(self, field: str, read: Any, call: _Call) -> None:
        if field == "request":
            _request.set(read)
        elif read is None:
            return
        elif field == "task":
            call.keys += [
                self._task_key(task) for task in ((read,) if isinstance(read, str) else read)
            ]
        elif field == "batch":
            call.keys += [
                key(TASK, task, tokens, position, prefill=prefill)
                for task, tokens, position, prefill in read
            ]
        else:
            call.value = int(read)

    def _task_key(self, task: str) -> bytes:
        packed = self._task_keys.get(task)
        if packed is None:
            if len(self._task_keys) >= _MOST_REMEMBERED_IDS:
                self._task_keys.clear()
            packed = self._task_keys[task] = key(TASK, task)
        return packed

    def _fail(self, code: CodeType, field: str, error: Exception) -> None:
        if (id(code), field) not in self._failed:
            self._failed.add((id(code), field))
            # The error's text could quote a prompt, so only its type is kept.
            self._recorder.note(
                "remark", f"cannot read the {field} of {code.co_qualname}: {type(error).__name__}"
            )
