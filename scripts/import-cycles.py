#!/usr/bin/env python3
"""Fails if the files of a crate import each other in a ring. Run it from the repository's root.

A file imports another if it names an item that is defined there, whichever module passes that on. Unit tests do not count.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]

ITEM = re.compile(
    r"^(?:pub(?:\(\w+\))? )?(?:const |unsafe )?(?:struct|enum|trait|type|fn|const|static) (\w+)", re.MULTILINE
)
USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]*);", re.MULTILINE)
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def expand(tree: str) -> Iterator[str]:
    """The paths of a `use` declaration."""
    prefix, brace, rest = tree.strip().partition("{")
    if not brace:
        yield prefix.split(" as ")[0]
        return
    depth, branch = 0, ""
    for letter in rest[:-1] + ",":
        if letter == "," and depth == 0:
            yield from (prefix + path for path in expand(branch) if path)
            branch = ""
        else:
            depth += (letter == "{") - (letter == "}")
            branch += letter


class Crate:
    def __init__(self, root: Path) -> None:
        self.sources: dict[Module, str] = {}
        self.definers: dict[str, list[Module]] = defaultdict(list)
        for file in sorted(root.rglob("*.rs")):
            parts = file.relative_to(root).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
            source = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])
            self.sources[module] = source
            for item in ITEM.findall(source):
                self.definers[item].append(module)

    def resolve(self, user: Module, path: str) -> Module | None:
        """The module that defines what `path` names in `user`, if that is one of this crate."""
        names = [name for name in path.split("::") if name != "self"]
        if names[0] not in ("crate", "super") and (*user, names[0]) not in self.sources:
            return None
        module = user
        for name in names:
            if name in ("crate", "super"):
                module = module[:-1] if name == "super" else ()
            elif (*module, name) in self.sources:
                module = (*module, name)
            else:
                below = [definer for definer in self.definers[name] if definer[: len(module)] == module]
                return module if name == "*" else min(below, key=len, default=None)
        return module

    def imports(self, user: Module) -> set[Module]:
        source = self.sources[user]
        paths = [path for public, tree in USE.findall(source) if not public for path in expand(tree)]
        found = (self.resolve(user, path) for path in paths + PATH.findall(USE.sub("", source)))
        return {module for module in found if module is not None and module != user}


def main() -> int:
    status = 0
    for root in [Path("src"), *sorted(Path("crates").glob("*/src"))]:
        crate = Crate(root)
        try:
            graphlib.TopologicalSorter({module: crate.imports(module) for module in crate.sources}).prepare()
        except graphlib.CycleError as error:
            ring = " -> ".join("::".join(module) or "crate" for module in reversed(error.args[1]))
            print(f"{root}: {ring}; move what they share into a file of its own", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
