"""Runs abreast in a folder, and reads what it wrote."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = Any


@dataclass
class Product:
    program: str
    folder: Path

    def run(self, *arguments: str) -> str:
        """Gives its output. A missed SLO is no failure here."""
        done = subprocess.run(
            [self.program, *arguments], cwd=self.folder, capture_output=True, text=True
        )
        if done.returncode > 1:
            sys.exit(f"error: abreast {' '.join(arguments)} failed:\n{done.stderr}")
        return done.stdout

    def summary(self, run: str) -> Json:
        return json.loads((self.folder / run / "summary.json").read_text())

    def write_lineup(self, name: str, engines: list[dict[str, Json]], **keys: Json) -> None:
        tables = ["[[engine]]\n" + assignments(engine) for engine in engines]
        (self.folder / name).write_text("\n".join([assignments(keys), *tables]))


def assignments(keys: dict[str, Json]) -> str:
    return "".join(f"{key} = {inline(value)}\n" for key, value in keys.items())


def inline(value: Json) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {inline(item)}" for key, item in value.items()) + " }"
    return json.dumps(value)
