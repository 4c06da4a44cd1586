#!/usr/bin/env python3
"""Prints the tables of docs/counting.md: what a counting build costs, and what its counts are worth.

It needs what table.py needs, but for BOLT. The table of threads needs two idle cores.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from race import Race
from table import HERE, output, print_table

PROGRAMS = ["clang", "cc1plus", "sqlite", "postgres", "python"]
# Debian keeps two builds of PostgreSQL 15, so the third release goes back to the first.
RELEASES = ["postgres", "postgres-old", "postgres"]

SPEED = (
    "| Program | With `-p` | The same, sharded | `optimize` | Slowdown without `-p` | Output, over the reference's |"
)
THREADS = "| Two busy at once | Sharded | With `-p` | Shared counters |"
LOOP = "| Third output from | Over one from a fresh profile |"


class Tool:
    def __init__(self, hotfold: Path, scratch: Path) -> None:
        self.hotfold, self.scratch = hotfold, scratch

    def write(self, command: str, program: Path, *options: object) -> Path:
        file = Path(tempfile.mkdtemp(dir=self.scratch)) / program.name
        output(self.hotfold, command, "-q", program, *options, "-o", file)
        return file

    def train(self, name: str, instrumented: Path) -> Path:
        output(HERE / "run", name, "train", instrumented)
        return self.write("snapshot", instrumented.with_name(f"{instrumented.name}.counts"))


def speed_row(tool: Tool, reference: Tool | None, name: str, rounds: int) -> list[str]:
    program = Path(output(HERE / "build", name))
    files = {"original": program, "plain": tool.write("instrument", program)}
    first = tool.train(name, files["plain"])
    files["counting"] = tool.write("instrument", program, "-p", first)
    files["sharded"] = tool.write("instrument", program, "-p", first, "--concurrent", "yes")
    files["optimized"] = tool.write("optimize", program, "-p", tool.train(name, files["counting"]))
    if reference:
        counts = reference.train(name, reference.write("instrument", program))
        files["reference"] = tool.write("optimize", program, "-p", counts)
    race = Race([str(HERE / "run"), name, "test"], files, rounds)
    pairs = [(file, "original") for file in ("counting", "sharded", "optimized")]
    return [name, *(race.speed(*pair) for pair in [*pairs, ("original", "plain"), ("optimized", "reference")])]


def seconds_each(program: Path, kind: str, count: int) -> float:
    """Processor time, which counts the waits for a cache line and not those for a core."""
    _, status, usage = os.wait4(subprocess.Popen([program, kind, str(count)]).pid, 0)
    assert status == 0
    return (usage.ru_utime + usage.ru_stime) / count


def thread_rows(tool: Tool, rounds: int) -> list[list[str]]:
    program = tool.scratch / "busy"
    output("gcc", "-O2", "-pthread", HERE / "workloads/busy.c", "-o", program)
    plain = tool.write("instrument", program)
    output(plain, "threads", 1)
    files = [plain, tool.write("instrument", program, "-p", f"{plain}.counts")]
    files.append(tool.write("instrument", program, "--concurrent", "no"))

    def slowdown(file: Path, kind: str) -> str:
        ratios = (seconds_each(file, kind, 2) / seconds_each(file, kind, 1) for _ in range(rounds))
        return f"{statistics.median(ratios):.2f}"

    return [[kind, *(slowdown(file, kind) for file in files)] for kind in ("threads", "forks")]


def loop_rows(tool: Tool, rounds: int) -> list[list[str]]:
    snapshots: list[Path] = []
    for name in RELEASES:
        program = Path(output(HERE / "build", name))
        options = ["-p", snapshots[-1]] if snapshots else []
        snapshots.append(tool.train(name, tool.write("instrument", program, *options)))
    fresh = tool.train(name, tool.write("instrument", program))
    profiles = {"fresh": fresh, "The second release's snapshot": snapshots[1], "Its own snapshot": snapshots[2]}
    files = {source: tool.write("optimize", program, "-p", profile) for source, profile in profiles.items()}
    race = Race([str(HERE / "run"), name, "test"], files, rounds)
    return [[source, race.speed(source, "fresh")] for source in list(profiles)[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*PROGRAMS, "threads", "loop"], help="programs, threads or loop")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--hotfold", type=Path, default=HERE.parent / "target/release/hotfold")
    parser.add_argument("--reference", type=Path, help="another hotfold, whose counts are compared")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        tool = Tool(arguments.hotfold, Path(scratch))
        reference = Tool(arguments.reference, Path(scratch)) if arguments.reference else None
        if programs := [name for name in arguments.parts if name not in ("threads", "loop")]:
            print_table(SPEED, [speed_row(tool, reference, name, arguments.rounds) for name in programs])
        if "threads" in arguments.parts:
            print_table(THREADS, thread_rows(tool, arguments.rounds))
        if "loop" in arguments.parts:
            print_table(LOOP, loop_rows(tool, arguments.rounds))


if __name__ == "__main__":
    main()
