#!/usr/bin/env python3
"""Checks that ten times the functions, or the blocks or switches in one, cost at most 15 times the time and memory."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

LIMIT = 15


def function(name: str, body: str) -> str:
    return f".globl {name}\n.type {name}, @function\n{name}:\n.cfi_startproc\n{body}\nret\n.cfi_endproc\n.size {name}, . - {name}\n"


def diamond(number: int) -> str:
    return f"test ${1 << number % 5}, %dil\njz 1f\nadd $1000, %eax\n1: inc %edi\n"


def many_functions(count: int) -> str:
    """Each calls the two below it in a tree."""
    calls = ["".join(f"call f{child}\n" for child in (2 * n + 1, 2 * n + 2) if child < count) for n in range(count)]
    return "".join(function(f"f{n}", diamond(n) + calls[n] + diamond(n + 1)) for n in range(count))


def many_blocks(count: int) -> str:
    """A chain of branches, with far jumps back that are never taken."""
    far = [f".Lat{n}: cmp $-1, %edi\nje .Lat{n * 7919 % (n + 1)}\n" for n in range(count)]
    return function("f0", "".join(far[n] + diamond(n) for n in range(count)))


def many_cases(count: int) -> str:
    """A loop around one switch, with its base hoisted."""
    head = f"lea .Ltable(%rip), %r8\nxor %ecx, %ecx\n.Lnext: cmp ${count - 1}, %rcx\nja .Ldone\n"
    dispatch = "movslq (%r8, %rcx, 4), %rdx\nadd %r8, %rdx\njmp *%rdx\n"
    cases = "".join(f".Lcase{n}: {diamond(n)}inc %ecx\njmp .Lnext\n" for n in range(count))
    table = "".join(f".long .Lcase{n} - .Ltable\n" for n in range(count))
    return function("f0", f"{head}{dispatch}{cases}.Ldone:") + f".section .rodata\n.Ltable:\n{table}.text\n"


def many_switches(count: int) -> str:
    """A chain of switches, each of which can be skipped, so that no register is sure to be overwritten."""

    def switch(n: int) -> str:
        check = f"mov %edi, %edx\nand $7, %edx\ncmp $3, %edx\nja .Lend{n}\n"
        dispatch = f"lea .Ltable{n}(%rip), %rcx\nmovslq (%rcx, %rdx, 4), %rax\nadd %rcx, %rax\njmp *%rax\n"
        cases = "".join(f".Lcase{n}_{case}: add ${case}, %r8\njmp .Lend{n}\n" for case in range(4))
        table = "".join(f".long .Lcase{n}_{case} - .Ltable{n}\n" for case in range(4))
        return f"{check}{dispatch}{cases}.section .rodata\n.Ltable{n}:\n{table}.text\n.Lend{n}:\n"

    return function("f0", "".join(switch(n) for n in range(count // 4)))


def measure(command: list[str]) -> tuple[float, float]:
    """The least CPU seconds and megabytes of three runs."""
    runs = []
    for _ in range(3):
        # The kernel would charge a child of this process with the memory that it inherits.
        timed = subprocess.run(["time", "-f", "%U %S %M", *command], capture_output=True, text=True, check=True)
        user, system, kilobytes = map(float, timed.stderr.splitlines()[-1].split())
        runs.append((max(user + system, 0.01), kilobytes / 1024))
    return min(seconds for seconds, _ in runs), min(megabytes for _, megabytes in runs)


def costs(hotfold: str, generate: Callable[[int], str], count: int) -> dict[str, tuple[float, float]]:
    main = function("main", ".rept 8\ncall f0\ninc %edi\n.endr\nxor %eax, %eax")
    Path("program.s").write_text(f'{generate(count)}{main}.section .note.GNU-stack, ""\n')
    subprocess.run(["gcc", "program.s", "-o", "program"], check=True)
    Path("counting.counts").unlink(missing_ok=True)
    instrument = measure([hotfold, "instrument", "program", "-o", "counting"])
    subprocess.run(["./counting"], check=True)
    optimize = measure([hotfold, "optimize", "program", "-p", "counting.counts", "-o", "out"])
    scramble = measure([hotfold, "optimize", "program", "--scramble", "1", "-o", "out"])
    return {"instrument": instrument, "optimize": optimize, "scramble": scramble}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hotfold", default="target/release/hotfold", type=os.path.abspath)
    parser.add_argument("--count", default=20_000, type=int, help="the size of the smaller programs")
    arguments = parser.parse_args()

    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for generate in many_functions, many_blocks, many_cases, many_switches:
            small, large = (costs(arguments.hotfold, generate, arguments.count * factor) for factor in (1, 10))
            for command, (seconds, megabytes) in large.items():
                time, memory = seconds / small[command][0], megabytes / small[command][1]
                worst = max(worst, time, memory)
                cost = f"{seconds:6.2f} s ({time:4.1f}x) {megabytes:5.0f} MB ({memory:4.1f}x)"
                print(f"{generate.__name__:15} {command:11} {cost}", flush=True)
    return 0 if worst <= LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
