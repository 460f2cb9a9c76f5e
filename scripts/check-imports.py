#!/usr/bin/env python3
"""Fails if the top-level modules of a crate import each other in a circle.

Files in one folder make one module. Tests and comments do not count.
"""

import re
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path


def code(path: Path) -> str:
    return re.sub(r"//.*", "", path.read_text().split("#[cfg(test)]\nmod tests")[0])


def imports(root: Path) -> dict[str, set[str]]:
    """For each module of the crate with this root file, the others that it names."""
    modules = set(re.findall(r"\bmod (\w+);", code(root)))
    homes = {module: module for module in modules}
    for module, names in re.findall(r"\buse (?:crate::|self::)?(\w+)::([^;]+);", code(root)):
        if module in modules:
            homes = dict.fromkeys(re.findall(r"\w+", names), module) | homes

    graph: dict[str, set[str]] = defaultdict(set)
    for path in root.parent.rglob("*.rs"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        if parts[0] not in modules or "tests" in parts:
            continue
        is_top = len(parts) == 1 or parts[1:] == ("mod",)
        prefix = "(?:crate|super)" if is_top else "crate"
        for used in re.findall(prefix + r"::(\{[^;]*\}|\w+)", code(path)):
            names = re.findall(r"\w+", re.sub(r"::(\{[^}]*\}|\w+)", "", used))
            graph[parts[0]] |= {homes[name] for name in names if name in homes} - {parts[0]}
    return graph


def main() -> int:
    repository = Path(__file__).parent.parent
    status = 0
    for root in sorted([*repository.glob("*/src/lib.rs"), *repository.glob("*/src/main.rs")]):
        try:
            TopologicalSorter(imports(root)).prepare()
        except CycleError as error:
            print(f"{root.parent.relative_to(repository)}: {' -> '.join(reversed(error.args[1]))}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
