"""Finds the probed functions as their modules are imported.

No function or module is replaced: the loader only shows us the code that it is about to run.
"""

from __future__ import annotations

import json
import os
import re
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType
from typing import TYPE_CHECKING, Any

from abreast_ring import Recorder

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from importlib.machinery import ModuleSpec

    from abreast_calls import Watcher


def _functions(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _functions(constant)


def _line_of_def(code: CodeType, path: str) -> int | None:
    """The code object's own first line is that of its first decorator."""
    definition = re.compile(rf"\s*(async\s+)?def\s+{re.escape(code.co_name)}\b")
    try:
        with open(path, encoding="utf-8", errors="replace") as source:
            lines = enumerate(source, start=1)
            return next(
                (
                    number
                    for number, line in lines
                    if number >= code.co_firstlineno and definition.match(line)
                ),
                None,
            )
    except OSError:
        return None


def _installed_version(package: str, spec: ModuleSpec) -> str | None:
    """From the metadata beside the package, which a checkout does not have."""
    try:
        names = os.listdir(os.path.dirname(os.path.dirname(spec.origin or "")))
    except OSError:
        return None
    metadata = re.compile(rf"{re.escape(package)}-([^+]+)(\+.*)?\.dist-info")
    versions = {match[1] for match in map(metadata.fullmatch, names) if match}
    return versions.pop() if len(versions) == 1 else None


class _Finder:
    """The first of the import system's finders. It wraps the loaders that the others find."""

    def __init__(self, plan: dict[str, Any], recorder: Recorder, watcher: Watcher | None) -> None:
        self._package: str | None = plan["package"]
        self._modules: dict[str, list[dict[str, Any]]] = plan["modules"] if watcher else {}
        self._recorder = recorder
        self._watcher = watcher

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name != self._package and name not in self._modules:
            return None
        later = (
            sys.meta_path[sys.meta_path.index(self) + 1 :]
            if self in sys.meta_path
            else [PathFinder]
        )
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        spec = next((spec for spec in specs if spec is not None), None)
        if spec is None:
            return None
        if name == self._package:
            self._recorder.claim()
            version = _installed_version(name, spec)
            if version is not None:
                self._recorder.note("version", version)
        if name in self._modules and isinstance(spec.loader, SourceFileLoader):
            self._look_on(spec.loader, self._modules[name])
        return spec

    def _look_on(self, loader: SourceFileLoader, sites: list[dict[str, Any]]) -> None:
        get_code = loader.get_code

        def get_and_probe(fullname: str) -> CodeType | None:
            code = get_code(fullname)
            try:
                if code is not None:
                    self._probe(code, loader.path, sites)
            except Exception as error:
                # A failure to probe must not fail the import.
                self._recorder.note("remark", f"cannot probe {fullname}: {type(error).__name__}")
            return code

        loader.get_code = get_and_probe  # type: ignore[method-assign]

    def _probe(self, module: CodeType, path: str, sites: list[dict[str, Any]]) -> None:
        # The last definition of a name is the one that stays, as after a series of overloads.
        functions = {code.co_qualname: code for code in _functions(module)}
        for site in sites:
            code = functions.get(site["name"])
            problem = "its module has no such function"
            if code is not None and self._watcher is not None:
                problem = self._watcher.watch(code, site) or ""
            if code is None or problem:
                self._recorder.note("missed", {"point": site["point"], "reason": problem})
                continue
            found = {field: site[field] for field in ("site", "point", "name", "file")}
            self._recorder.note("found", {**found, "line": _line_of_def(code, path)})
            self._recorder.note("placed", {"site": site["site"], "by": "monitoring"})


def start(folder: str) -> None:
    """Reads the plan that abreast left in `folder`, and waits for the modules in it."""
    with open(os.path.join(folder, "python", "plan.json"), encoding="utf-8") as file:
        plan = json.load(file)
    recorder = Recorder(folder, plan["capacity"])
    watcher = None
    if hasattr(sys, "monitoring"):
        from abreast_calls import Watcher

        watcher = Watcher(folder, recorder)
    else:
        version = ".".join(map(str, sys.version_info[:2]))
        remark = f"probes need Python 3.12 or later, and the engine runs on {version}"
        recorder.note("remark", remark)
        if plan["package"] is None or PathFinder.find_spec(plan["package"]) is not None:
            recorder.claim()
            sys.stderr.write(f"abreast: {remark}\n")
    sys.meta_path.insert(0, _Finder(plan, recorder, watcher))
