#!/usr/bin/env python3
"""Generates random C programs with Csmith, and checks that each prints the same once it is scrambled or optimized.

Needs Debian's csmith and libcsmith-dev. A seed fixes the program, its compiler, its flags and the scrambling.
"""

import argparse
import contextlib
import itertools
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

# Small functions compile quickly, and leave calls on the paths that run.
SHAPE = ["--max-funcs", "6", "--max-block-depth", "3", "--max-expr-complexity", "5", "--max-array-dim", "2"]
# One of each is chosen.
COMMAND = [
    ["gcc", "clang"],
    ["-O0", "-O1", "-O2", "-O2", "-O3", "-Os"],
    ["", "-fno-inline", "-fno-inline"],
    ["", "", "-fno-omit-frame-pointer"],
    ["", "", "", "-fstack-protector-all"],
    ["", "-fno-pie -no-pie"],
]
ORIGINAL_SECONDS = 1
OTHER_SECONDS = 60


class Failure(Exception):
    """A step went wrong, or an output did not behave as its original."""


def run(folder: Path, *command: str, seconds: int = OTHER_SECONDS) -> bytes:
    # A failed proof would otherwise fall back to a plain copy, and go unnoticed.
    environment = {**os.environ, "HOTFOLD_UNPROVED": "unproved"}
    ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=seconds, check=False)
    if ran.returncode != 0:
        raise Failure(f"{shlex.join(command)}: status {ran.returncode}: {ran.stderr.decode(errors='replace').strip()}")
    return ran.stdout


def compiler_command(seed: int, include: Path) -> list[str]:
    choose = random.Random(seed).choice
    return [word for choices in COMMAND for word in choose(choices).split()] + ["-w", f"-I{include}"]


def compare(folder: Path, seed: int, compiler: list[str], hotfold: str) -> str:
    """Returns "same", or why the program was skipped."""
    run(folder, "csmith", "--seed", str(seed), *SHAPE, "--output", "program.c")
    run(folder, *compiler, "program.c", "-o", "original")
    try:
        # The argument makes the program print its checksum after each variable.
        expected = run(folder, "./original", "1", seconds=ORIGINAL_SECONDS)
    except subprocess.TimeoutExpired:
        return "skipped: the original is slow"
    except Failure:
        return "skipped: the original fails"

    for output, command in {
        "scrambled": ["optimize", "--scramble", str(seed), "--trap-old"],
        "counting": ["instrument"],
        "optimized": ["optimize", "-p", "counting.counts"],
    }.items():
        run(folder, hotfold, *command, "-j1", "-o", output, "original")
        if run(folder, f"./{output}", "1") != expected:
            raise Failure(f"./{output} 1 prints other text than ./original 1")
    return "same"


def check(seed: int, arguments: argparse.Namespace) -> str:
    compiler = compiler_command(seed, arguments.include.resolve())
    with tempfile.TemporaryDirectory() as folder:
        try:
            return compare(Path(folder), seed, compiler, arguments.hotfold)
        except (Failure, subprocess.TimeoutExpired) as failure:
            kept = shutil.copytree(folder, tempfile.mkdtemp(prefix=f"csmith-{seed}-"), dirs_exist_ok=True)
            print(f"seed {seed}, {shlex.join(compiler)}, kept in {kept}: {failure}", flush=True)
            return "failed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hotfold", default="target/release/hotfold")
    parser.add_argument("--seed", default=1, type=int, help="the first seed")
    parser.add_argument("--programs", default=500, type=int, metavar="N", help="stop once N are compared or failed")
    parser.add_argument("--include", default="/usr/include/csmith", type=Path, help="the directory of csmith.h")
    arguments = parser.parse_args()
    for tool in ["csmith", *COMMAND[0], arguments.hotfold]:
        if not shutil.which(tool):
            parser.error(f"cannot find {tool}")
    if not (arguments.include / "csmith.h").is_file():
        parser.error(f"there is no csmith.h in {arguments.include}: install libcsmith-dev, or give --include")
    arguments.hotfold = os.path.abspath(shutil.which(arguments.hotfold) or arguments.hotfold)

    outcomes: Counter[str] = Counter()
    seeds = itertools.count(arguments.seed)
    # An interrupted run still reports on the programs that it got to.
    with contextlib.suppress(KeyboardInterrupt):
        while outcomes["same"] + outcomes["failed"] < arguments.programs:
            outcomes[check(next(seeds), arguments)] += 1
            print(f"{outcomes.total()} programs", end="\r", file=sys.stderr, flush=True)
    print(f"{outcomes.total()} programs from seed {arguments.seed} on")
    for outcome, count in outcomes.most_common():
        print(f"{count:8}  {outcome}")
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
