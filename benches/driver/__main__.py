"""Runs load generators in turn, each on one core, against a server that logs its write times."""

import argparse
import os
import platform
import sys

import clients
import measures


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/clients", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(measures.PARTS)}; by default all"
    )
    parser.add_argument("--alone", action="store_true", help="measure abreast without its peers")
    parser.add_argument("--rust", action="store_true", help="leave out the slow peers, in Python")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(measures.PARTS):
        parser.error(f"there is no part called {', '.join(unknown)}")
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("error: the server and the client each need a core")
    taking_part = clients.ALL[: 1 if arguments.alone else 2 if arguments.rust else None]
    print(f"| Measure | {' | '.join(client.name for client in taking_part)} |")
    print(f"|---|{'--:|' * len(taking_part)}")
    for name in arguments.parts or measures.PARTS:
        for row in measures.PARTS[name](taking_part):
            cells = [row.cells.get(client.name, "") for client in taking_part]
            print(f"| {row.measure} | {' | '.join(cells)} |", flush=True)
    print(f"\nLinux {platform.release()}, {os.cpu_count()} cores. {os.environ.get('PEERS', '')}")


main()
