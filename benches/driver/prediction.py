"""Measures `abreast predict`: its errors on real engines and on public GPU runs, and its speed."""

import argparse
import tempfile
from pathlib import Path

import prediction_engines
import prediction_logs
from product import Product


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/prediction", description=__doc__)
    parts = parser.add_mutually_exclusive_group(required=True)
    parts.add_argument("--engines", type=Path, metavar="LINEUP", help="takes 25 minutes")
    parts.add_argument("--gpu-runs", type=Path, metavar="FOLDER", help="LLMServingSim's, as CSV")
    parts.add_argument("--speed", type=Path, metavar="FILE", help="mooncake_conversation.jsonl")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the runs there")
    parser.add_argument("--abreast", metavar="PROGRAM", help="measure this, and build nothing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        product = Product(str(Path(arguments.abreast).resolve()), folder.resolve())
        if arguments.engines:
            prediction_engines.measure(product, arguments.engines)
        elif arguments.gpu_runs:
            prediction_logs.errors(product, arguments.gpu_runs)
        else:
            prediction_logs.speed(product, arguments.speed.resolve())


main()
