#!/usr/bin/env python3
"""Checks the manual against a build: tests/manual.py target/release

Every link must lead somewhere, and every command that is shown must have the flags that it is given.
Shell blocks that need no job of the reader's, because they start with the demo or LAMMPS, are run.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMMAND = re.compile(r"(?:^ *(?:\$ |\w+=\S+ )*|`|\| |srun )collscope ([a-z]+)([^`\n|#]*)", re.MULTILINE)
SELF_CONTAINED = re.compile(r"(\w+=\S+ )*collscope (demo(?! --backend)|run --out \S+ -- mpirun .* lmp )")
# The exit code of a command that has found the fault that the demo was told to have.
FOUND_A_FAULT = 1


@functools.cache
def help_of(command: str) -> str:
    return subprocess.run(["collscope", command, "--help"], capture_output=True, text=True, check=False).stdout


def anchors(page: Path) -> set[str]:
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def problems(page: Path) -> Iterator[str]:
    text = page.read_text()
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"the link {link} leads nowhere"
    for command, arguments in COMMAND.findall(text):
        for flag in re.findall(r" (--[a-z][a-z-]*)", arguments.split(" -- ")[0]):
            if not re.search(rf"{flag}\b", help_of(command)):
                yield f"collscope {command} has no {flag}"
    blocks = re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    for block in filter(SELF_CONTAINED.match, blocks):
        with tempfile.TemporaryDirectory() as folder:
            for line in block.splitlines():
                done = subprocess.run(line, shell=True, cwd=folder, capture_output=True, text=True, check=False)
                print("ran", line, flush=True)
                if done.returncode not in (0, FOUND_A_FAULT if "--fault" in block else 0):
                    yield f"{line} exited with {done.returncode}:\n{done.stderr}"


def main() -> None:
    os.environ["PATH"] = f"{Path(sys.argv[1]).resolve()}:{os.environ['PATH']}"
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    os.environ.update(OMPI_MCA_rmaps_base_oversubscribe="1", OMPI_MCA_btl="self,vader")
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
    found = [f"{page.relative_to(ROOT)}: {problem}" for page in pages for problem in problems(page)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
