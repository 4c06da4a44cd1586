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
PROGRAMS = ["clang", "sqlite", "python", "cc1plus", "libllvm", "postgres", "sqlite-arm64", "rebuild"]
# The others are stripped, or lack the static relocations that BOLT needs.
BOLT_CAN_DO = {"clang", "sqlite", "python"}
HAS_UNLIKE_WORKLOAD = {"clang", "sqlite"}

# It runs under an emulator, whose times mean nothing.
ONLY_COUNTED = {"sqlite-arm64"}
# Stands for SQLite from clang, with and without PGO.
REBUILD = "rebuild"

SPEED = "| Program | Workload | Over the original | Over BOLT's best flags | Over the baseline |"
COST = "| Program | `instrument` | BOLT | `optimize` | BOLT | Instructions | Taken branches | Growth, stripped |"
GAP = "| SQLite from clang, over the plain build | hotfold | PGO | Both | Share of the baseline's gap closed |"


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
    output("aarch64-linux-gnu-strip" if file.parent.name.endswith("arm64") else "strip", file, "-o", stripped)
    size = stripped.stat().st_size
    stripped.unlink()
    return size


def optimize(hotfold: Path, name: str, program: Path, label: str = "hotfold") -> Path:
    instrumented, counts, optimized = (program.with_name(f"{label}.{part}") for part in ("inst", "counts", "out"))
    counts.unlink(missing_ok=True)
    logs = [program.with_name(f"{label}-{step}.log") for step in ("instrument", "optimize")]
    timed(logs[0], hotfold, "instrument", "-q", program, "-o", instrumented, "--counts", counts)
    output(HERE / "run", name, "train", instrumented)
    timed(logs[1], hotfold, "optimize", "-q", program, "-p", counts, "-o", optimized)
    return optimized


def cost_row(hotfold: Path, name: str, files: dict[str, Path]) -> list[str]:
    original, optimized = files["original"], files["hotfold"]
    logs = [f"{tool}{step}.log" for step in ("instrument", "optimize") for tool in ("hotfold-", "")]
    facts = json.loads(output(hotfold, "inspect", "--json", optimized))
    fewer, taken = (facts[key]["after"] / facts[key]["before"] - 1 for key in ("instructions", "taken_branches"))
    growth = stripped_size(optimized) / stripped_size(original) - 1
    costs = [cost(original.with_name(log)) for log in logs]
    return [name, *costs, f"{fewer:+.1%}", f"{taken:+.0%}", f"{growth:+.1%}"]


def speed_row(name: str, workload: str, files: dict[str, Path], rounds: int) -> list[str]:
    race = Race([str(HERE / "run"), name, workload], files, rounds)
    return [name, workload, *(race.speed("hotfold", other) for other in ("original", "best", "baseline"))]


def gap_row(hotfold: Path, baseline: Path | None, rounds: int) -> list[str]:
    """The gap is that between the plain build and the rebuild, when the baseline has tuned both."""
    plain, rebuilt = (Path(output(HERE / "build", name)) for name in ("sqlite-clang", "sqlite-pgo"))
    files = {"original": plain, "pgo": rebuilt, "hotfold": optimize(hotfold, "sqlite-clang", plain)}
    files["both"] = optimize(hotfold, "sqlite-pgo", rebuilt)
    if baseline:
        files["from"] = optimize(baseline, "sqlite-clang", plain, "baseline")
        files["to"] = optimize(baseline, "sqlite-pgo", rebuilt, "baseline")
    race = Race([str(HERE / "run"), "sqlite-clang", "test"], files, rounds)
    closed = f"{(race.ratio('hotfold', 'from') - 1) / (race.ratio('to', 'from') - 1):.0%}" if baseline else "-"
    return ["Speed", *(race.speed(name, "original") for name in ("hotfold", "pgo", "both")), closed]


def print_table(header: str, rows: list[list[str]]) -> None:
    print(header, "|---" * (header.count("|") - 1) + "|", *(f"| {' | '.join(row)} |" for row in rows), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=PROGRAMS, help=f"by default {' '.join(PROGRAMS)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--hotfold", type=Path, default=HERE.parent / "target/release/hotfold")
    parser.add_argument("--baseline", type=Path, help="another hotfold, whose outputs join the races")
    parser.add_argument("--no-bolt", action="store_true")
    arguments = parser.parse_args()

    speeds, costs = [], []
    for name in (name for name in arguments.programs if name != REBUILD):
        program = Path(output(HERE / "build", name))
        files = {"original": program, "hotfold": optimize(arguments.hotfold, name, program)}
        if name in BOLT_CAN_DO and not arguments.no_bolt:
            files["best"] = Path(output(HERE / "bolt", name, "best"))
        costs.append(cost_row(arguments.hotfold, name, files))
        if name in ONLY_COUNTED:
            continue
        if arguments.baseline:
            files["baseline"] = optimize(arguments.baseline, name, program, "baseline")
        workloads = ["test", "unlike"] if name in HAS_UNLIKE_WORKLOAD else ["test"]
        speeds += [speed_row(name, workload, files, arguments.rounds) for workload in workloads]
    print_table(SPEED, speeds)
    print_table(COST, costs)
    if REBUILD in arguments.programs:
        print_table(GAP, [gap_row(arguments.hotfold, arguments.baseline, arguments.rounds)])


if __name__ == "__main__":
    main()
