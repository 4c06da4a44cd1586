"""history.py SEED : a repository's history, for `git fast-import`."""

import random
import sys

chance = random.Random(sys.argv[1])


def line() -> str:
    return "  " * chance.randrange(4) + " ".join(f"w{chance.randrange(300)}" for _ in range(chance.randrange(9))) + "\n"


files = [[line() for _ in range(chance.randrange(100, 900))] for _ in range(40)]
for commit in range(700):
    print(f"commit refs/heads/main\ncommitter A <a@example.com> {1_000_000_000 + commit} +0000\ndata 5\nEdit.")
    for number in range(len(files)) if commit == 0 else chance.sample(range(len(files)), 3):
        for _ in range(4):
            at = chance.randrange(len(files[number]))
            files[number][at : at + chance.randrange(5)] = [line() for _ in range(chance.randrange(6))]
        text = "".join(files[number])
        print(f"M 644 inline file{number}\ndata {len(text)}\n{text}")
