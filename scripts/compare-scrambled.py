#!/usr/bin/env python3
"""Scrambles the installed programs of invocations.txt, and checks that each behaves as its original does."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

SAMPLES = r"""
cp /usr/share/common-licenses/GPL-3 text
cp /usr/bin/ls program
sort text >sorted
printf '%s\n' 'a:1:x b' 'b:2:y c' 'c:3:z d' >table
printf '%s\n' 'g/the/s//THE/g' '10,20m0' ',p' Q >edit.ed
printf 'all: a.x b.x\n%%.x:\n\t@echo $@ $(sort $(subst e,E,$(wildcard *e*)))\n' >build.mk
printf '.TH PAGE 1\n.SH NAME\npage \\- a sample\n.SH TEXT\n' | cat - text >page.1
printf 'msgid ""\nmsgstr "Content-Type: text/plain; charset=UTF-8\\n"\n\nmsgid "fold"\nmsgstr "plier"\n' >messages.po
echo '{"a": [1, 2.5, {"b": 3e3}], "c": null}' >data.json
echo 'let rec f n = if n < 2 then n else f (n - 1) + f (n - 2) let () = print_int (f 20)' >small.ml
printf '#include <stdio.h>\nint main(int n) {\n\twhile (n--) printf("$HOME %%d", n / 7);\n}\n' >small.c
gcc -w -O2 -fPIC -S small.c
gcc -w -O2 -fPIC -g -c small.c
sed s/free/FREE/ text | diff text - >change.diff || true
bzip2 -k text || true
zip -q text.zip text || true
"""


class Behaviour(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    files: dict[Path, str]


def observe(command: str, root: Path) -> Behaviour:
    """Runs a command on fresh samples, always at the same paths."""
    work = root / "work"
    shutil.rmtree(work, ignore_errors=True)
    shutil.copytree(root / "samples", work)
    environment = {"PATH": f"{root}/bin:/usr/bin", "LC_ALL": "C", "HOME": str(work)}
    # `env` gets past the shell's builtins of the same names.
    shell = ["timeout", "120", "/bin/bash", "-c", f"/usr/bin/env {command}"]
    ran = subprocess.run(shell, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    files = {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in work.rglob("*") if path.is_file()}
    return Behaviour(ran.returncode, ran.stdout, ran.stderr, files)


def compare(command: str, root: Path, hotfold: str, seed: int) -> tuple[str, str]:
    """The verdict on one invocation, and what explains it."""
    name = command.split()[0]
    original = Path("/usr/bin", name).resolve()
    if not original.is_file() or original.read_bytes()[:4] != b"\x7fELF":
        return "not installed", ""
    # Both versions run from the same place, with the libraries that the original finds through $ORIGIN.
    program = root / "bin" / name
    (root / "lib").unlink(missing_ok=True)
    (root / "lib").symlink_to(original.parent.parent / "lib")
    shutil.copy(original, program)
    try:
        expected = observe(command, root)
        if expected.status > 1 or observe(command, root) != expected:
            return "original is unusable", f"status {expected.status}, {expected.stderr[:200]!r}"
        scramble = [hotfold, "optimize", str(original), "--scramble", str(seed), "-o", str(program)]
        for options in [], ["--trap-old"]:
            rewritten = subprocess.run(scramble + options, capture_output=True, text=True, check=False)
            if rewritten.returncode != 0:
                return "refused", rewritten.stderr.strip()
            seen = observe(command, root)
            if seen != expected:
                return "DIFFERENT", f"{options} status {seen.status}, {seen.stderr[:200]!r}"
        return "same", ""
    finally:
        program.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help="only these programs")
    parser.add_argument("--hotfold", default="target/release/hotfold", type=os.path.abspath)
    parser.add_argument("--seed", default=1, type=int)
    arguments = parser.parse_args()

    lines = Path(__file__).with_name("invocations.txt").read_text().splitlines()
    commands = [line for line in lines if line and not line.startswith("#")]
    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "bin").mkdir()
        (root / "samples").mkdir()
        subprocess.run(["/bin/bash", "-ec", SAMPLES], cwd=root / "samples", check=True)
        for command in commands:
            name = command.split()[0]
            if name in arguments.programs or not arguments.programs:
                verdict, detail = compare(command, root, arguments.hotfold, arguments.seed)
                tally[verdict] += 1
                if verdict != "same":
                    print(f"{name}: {verdict} {detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in tally.most_common()))
    return 1 if tally["DIFFERENT"] or not tally["same"] else 0


if __name__ == "__main__":
    sys.exit(main())
