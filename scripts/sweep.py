#!/usr/bin/env python3
"""Scrambles and verifies every ELF program and library under some directories, and tallies what became of them."""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# The pins for code that another language's runtime owns. No analysis can move it, so it is left out of the shares.
RUNTIMES = {"go", "ghc", "ocaml", "v8"}
FAILURES = ("panic", "hang", "failed verification")
LINKED_TYPES = (2, 3)


@dataclass
class Result:
    path: Path
    outcome: str
    message: str = ""
    code: int = 0
    movable: int = 0
    # The bytes that cannot be copied, by reason.
    fixed: dict[str, int] = field(default_factory=dict)


def linked_files(directories: list[Path]) -> Iterator[Path]:
    """Each file once, however many names it has."""
    seen = set()
    for path in sorted(Path(at, name) for top in directories for at, _, names in os.walk(top) for name in names):
        if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
            continue
        with path.open("rb") as file:
            header, status = file.read(18), os.fstat(file.fileno())
        is_linked = header[:4] == b"\x7fELF" and any(byte in LINKED_TYPES for byte in header[16:])
        if is_linked and (status.st_dev, status.st_ino) not in seen:
            seen.add((status.st_dev, status.st_ino))
            yield path


def scramble(path: Path, output: Path, arguments: argparse.Namespace) -> Result:
    command = [arguments.hotfold, "optimize", path, "--scramble", str(arguments.seed), "-o", output]
    command += arguments.options
    # A failed proof would otherwise give a plain copy, and pass unseen.
    environment = {**os.environ, "HOTFOLD_UNPROVED": str(output)}
    try:
        ran = subprocess.run(command, capture_output=True, timeout=arguments.timeout, env=environment, check=False)
    except subprocess.TimeoutExpired:
        return Result(path, "hang")
    message = ran.stderr.decode(errors="replace").replace(f"hotfold: error: {path}: ", "").strip()
    if ran.returncode == 1:
        return Result(path, "failed verification" if "fails its proof" in message else "refused", message)
    if ran.returncode != 0:
        return Result(path, "panic", f"status {ran.returncode}: {message}")

    sizes = json.loads(subprocess.check_output([arguments.hotfold, "inspect", output, "--json"]))["bytes"]
    fixed, code = sizes.get("pinned", {}), sizes["code"] - sizes["padding"]
    fixed["no known flow"] = max(code - sizes["movable"] - sum(fixed.values()), 0)
    return Result(path, "rewritten" if sizes["movable"] else "nothing to move", "", code, sizes["movable"], fixed)


def report(results: list[Result]) -> None:
    print(f"\n{len(results)} files")
    for outcome, count in Counter(result.outcome for result in results).most_common():
        print(f"{count:8} {count / len(results):7.2%}  {outcome}")
    refusals = (re.sub("0x[0-9a-f]+", "ADDRESS", result.message) for result in results if result.outcome == "refused")
    for reason, count in Counter(refusals).most_common():
        print(f"{count:8}          refused: {reason}")

    fixed: Counter[str] = sum((Counter(result.fixed) for result in results), Counter())
    code = max(sum(result.code for result in results) - sum(fixed[reason] for reason in RUNTIMES), 1)
    movable = sum(result.movable for result in results)
    print(f"\n{code / 1e6:.1f} MB of code outside other runtimes, of which {movable / code:.3%} can be copied")
    for reason, size in fixed.most_common():
        worst = sorted(((result.fixed.get(reason, 0), result.path.name) for result in results), reverse=True)[:4]
        examples = ", ".join(f"{name} {part // 1000}k" for part, name in worst if part)
        share = "" if reason in RUNTIMES else f"{size / code:.3%}"
        print(f"{size / 1e6:8.2f} MB {share:>7}  {reason}: {examples}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--hotfold", default="target/release/hotfold")
    parser.add_argument("--seed", default=1, type=int)
    parser.add_argument("--trap-old", dest="options", action="append_const", const="--trap-old", default=[])
    parser.add_argument("--every", default=1, type=int, metavar="N", help="take only every Nth file, as a sample")
    parser.add_argument("--timeout", default=600, type=int, metavar="SECONDS", help="after which a run is a hang")
    arguments = parser.parse_args()

    results = []
    # An interrupted sweep still reports on the files that it got to.
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(KeyboardInterrupt):
        for path in list(linked_files(arguments.directories))[:: arguments.every]:
            results.append(result := scramble(path, Path(folder, "output"), arguments))
            if result.outcome != "rewritten":
                print(f"{path}: {result.outcome} {result.message}", flush=True)
    if not results:
        parser.error("there is no ELF program or library under these directories")
    report(results)
    return 1 if any(result.outcome in FAILURES for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
