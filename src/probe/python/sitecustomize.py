"""Starts abreast's probes in a Python process, then runs the `sitecustomize` that this file hides.

Every Python that the engine starts reads this file, so it keeps to what old versions understand.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_probes() -> None:
    folder = os.environ.get("ABREAST_PROBE_FOLDER")
    if not folder:
        return
    try:
        import abreast_probe

        abreast_probe.start(folder)
    except Exception as error:
        # The engine must start whatever went wrong here.
        sys.stderr.write(f"abreast: running without probes: {error!r}\n")


def _run_hidden_sitecustomize() -> None:
    # Only what comes after this folder, or two of these files would call each other for ever.
    folders = [os.path.abspath(entry) for entry in sys.path]
    later = (
        [entry for entry in folders[folders.index(_HERE) :] if entry != _HERE]
        if _HERE in folders
        else []
    )
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


_start_probes()
_run_hidden_sitecustomize()
