#!/usr/bin/env python3
"""Tunes installed applications on one input, races them on another, and prints the table of docs/performance.md.

It needs Debian 12 with clang-22, g++, git, postgresql-15, python3-venv, a JDK, Node.js and Cargo, and a release build.
"""

import argparse
import json
import tempfile
from pathlib import Path

from table import HERE, output, print_table

APPLICATIONS = ["clang", "gcc", "python", "postgres", "git", "java", "node", "cargo"]
HEADER = "| Application | Tuned files | Their share of the time | Speed-up | 99% interval |"


def row(hotfold: Path, name: str, bundle: Path, rounds: int) -> list[str]:
    application = [HERE / "application", name]
    output(*application, "prepare")
    output(hotfold, "tune", "-o", bundle, "--", *application, "train")
    files = json.loads(output(hotfold, "status", "--json", bundle))["files"]
    # It warns if the tuned files give another result.
    race = output(hotfold, "compare", bundle, "--interleave", "--json", "--rounds", rounds, "--", *application, "test")
    cpu = json.loads(race)["cpu"]
    names = ", ".join(f"`{Path(file['path']).name.split('.')[0]}`" for file in files) or "none"
    share = sum(file["share"] for file in files)
    speed = [f"{cpu['speed_up']:.3f}", f"{cpu['low']:.3f} to {cpu['high']:.3f}"]
    return [name, names, f"{share:.0%}", *speed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("applications", nargs="*", default=APPLICATIONS, help=f"by default {' '.join(APPLICATIONS)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--hotfold", type=Path, default=HERE.parent / "target/release/hotfold")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.applications:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(row(arguments.hotfold, name, Path(scratch, "bundle"), arguments.rounds))
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
