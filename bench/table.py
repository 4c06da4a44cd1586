#!/usr/bin/env python3
"""Builds real programs, optimizes each with hotfold and with LLVM BOLT, and prints the tables of docs/performance.md.

It needs Debian 12, root (to install packages), a release build of hotfold, and 16 GB of memory for BOLT on clang.
"""

import argparse
import json
import subprocess
from pathlib import Path

from race import Race

HERE = Path(__file__).resolve().parent
PROGRAMS = ["clang", "sqlite", "python", "cc1plus", "libllvm", "postgres"]
# The others are stripped, or lack the static relocations that BOLT needs.
BOLT_CAN_DO = {"clang", "sqlite", "python"}
HAS_UNLIKE_WORKLOAD = {"clang", "sqlite"}

SPEED = "| Program | Workload | Over the original | BOLT over the original | Over BOLT | Over BOLT's best flags |"
COST = "| Program | `instrument` | BOLT | `optimize` | BOLT | Coverage | Taken branches | Growth, stripped |"


def output(*command: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def cost(log: Path) -> str:
    """From the last line of a log, where `time` left it."""
    if not log.exists():
        return "-"
    seconds, _, kibibytes, _ = log.read_text().splitlines()[-1].split()
    return f"{float(seconds):.1f} s, {int(kibibytes) * 1024 / 1e6:,.0f} MB"


def timed(log: Path, *command: object) -> None:
    output("/usr/bin/time", "-o", log, "-f", "%e s %M KiB", *command)


def stripped_size(file: Path) -> int:
    stripped = file.with_name("stripped")
    output("strip", file, "-o", stripped)
    size = stripped.stat().st_size
    stripped.unlink()
    return size


def optimize(hotfold: Path, name: str, program: Path) -> Path:
    instrumented, counts, optimized = (program.with_name(f"hotfold.{part}") for part in ("inst", "counts", "out"))
    counts.unlink(missing_ok=True)
    logs = [program.with_name(f"hotfold-{step}.log") for step in ("instrument", "optimize")]
    timed(logs[0], hotfold, "instrument", "-q", program, "-o", instrumented, "--counts", counts)
    output(HERE / "run", name, "train", instrumented)
    timed(logs[1], hotfold, "optimize", "-q", program, "-p", counts, "-o", optimized)
    return optimized


def cost_row(hotfold: Path, name: str, files: dict[str, Path]) -> list[str]:
    original, optimized = files["original"], files["hotfold"]
    logs = [f"{tool}{step}.log" for step in ("instrument", "optimize") for tool in ("hotfold-", "")]
    facts = json.loads(output(hotfold, "inspect", "--json", optimized))
    taken = facts["taken_branches"]["after"] / facts["taken_branches"]["before"] - 1
    growth = stripped_size(optimized) / stripped_size(original) - 1
    costs = [cost(original.with_name(log)) for log in logs]
    return [name, *costs, f"{facts['coverage']:.3f}", f"{taken:+.0%}", f"{growth:+.1%}"]


def speed_row(name: str, workload: str, files: dict[str, Path], rounds: int) -> list[str]:
    race = Race([str(HERE / "run"), name, workload], files, rounds)
    pairs = [("hotfold", "original"), ("bolt", "original"), ("hotfold", "bolt"), ("hotfold", "best")]
    return [name, workload, *(race.speed(*pair) for pair in pairs)]


def print_table(header: str, rows: list[list[str]]) -> None:
    print(header, "|---" * (header.count("|") - 1) + "|", *(f"| {' | '.join(row)} |" for row in rows), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=PROGRAMS, help=f"by default {' '.join(PROGRAMS)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--hotfold", type=Path, default=HERE.parent / "target/release/hotfold")
    arguments = parser.parse_args()

    speeds, costs = [], []
    for name in arguments.programs:
        program = Path(output(HERE / "build", name))
        files = {"original": program, "hotfold": optimize(arguments.hotfold, name, program)}
        if name in BOLT_CAN_DO:
            files |= {"bolt": Path(output(HERE / "bolt", name)), "best": Path(output(HERE / "bolt", name, "best"))}
        costs.append(cost_row(arguments.hotfold, name, files))
        workloads = ["test", "unlike"] if name in HAS_UNLIKE_WORKLOAD else ["test"]
        speeds += [speed_row(name, workload, files, arguments.rounds) for workload in workloads]
    print_table(SPEED, speeds)
    print_table(COST, costs)


if __name__ == "__main__":
    main()
