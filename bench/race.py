"""Times several builds of a program against each other, on a machine whose speed drifts.

Whole runs taken in turn compare badly there. So all builds run at once on one core, each paused while another has its
slice, and all see the same drift. Equal files can differ by 3% through where they lie in the page cache, so each round
runs fresh copies. A file's name and its turn may matter too, so each round draws those anew.
"""

import os
import random
import select
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SLICE_SECONDS = 0.04  # long against refilling the caches, short against the drift
LONGEST_NAME = 100


def one_round(command: list[str], files: list[str]) -> list[float]:
    """The CPU seconds that the command takes with each file as its last argument."""
    running = {}
    for index, file in enumerate(files):
        process = subprocess.Popen([*command, file], stdout=subprocess.PIPE, start_new_session=True)
        os.killpg(process.pid, signal.SIGSTOP)
        os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
        running[index] = process, os.pidfd_open(process.pid)
    seconds, digests = [0.0] * len(files), set()
    try:
        while running:
            for index, (process, ended) in list(running.items()):
                os.killpg(process.pid, signal.SIGCONT)
                if not select.select([ended], [], [], SLICE_SECONDS)[0]:
                    os.killpg(process.pid, signal.SIGSTOP)
                    continue
                _, process.returncode, usage = os.wait4(process.pid, 0)
                os.close(ended)
                del running[index]
                if process.returncode:
                    sys.exit(f"{files[index]} failed")
                seconds[index] = usage.ru_utime + usage.ru_stime
                digests.add(process.communicate()[0])
    finally:
        for process, _ in running.values():
            os.killpg(process.pid, signal.SIGKILL)
    if len(digests) != 1:
        sys.exit(f"{', '.join(files)} give different results")
    return seconds


class Race:
    def __init__(self, command: list[str], files: dict[str, Path], rounds: int) -> None:
        self.rounds = []
        for _ in range(rounds):
            names, prefix = random.sample(list(files), len(files)), "x" * random.randrange(LONGEST_NAME)
            with tempfile.TemporaryDirectory() as scratch:
                copies = [str(shutil.copy(files[name], f"{scratch}/{prefix}{turn}")) for turn, name in enumerate(names)]
                self.rounds.append(dict(zip(names, one_round(command, copies), strict=True)))

    def ratio(self, name: str, over: str) -> float:
        """The median of the ratios of each round."""
        return statistics.median(seconds[over] / seconds[name] for seconds in self.rounds)

    def speed(self, name: str, over: str) -> str:
        """A dash if either did not run."""
        if not {name, over} <= self.rounds[0].keys():
            return "-"
        return f"{self.ratio(name, over):.3f}"
