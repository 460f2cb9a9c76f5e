"""Finds and runs the `collscope` command."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

PACKAGE = os.path.dirname(os.path.abspath(__file__))


class Error(Exception):
    """The command could not answer. The message says why."""

    __module__ = "collscope"


def find(name: str) -> str:
    """A part: inside a wheel's package, or else two folders up, as in `target/release/python`."""
    inside = os.path.join(PACKAGE, "lib", name)
    beside = os.path.join(os.path.dirname(os.path.dirname(PACKAGE)), name)
    for path in (inside, beside):
        if os.path.isfile(path):
            return path
    raise Error(f"{inside} is missing; install collscope with pip")


def json_of(command: str, paths: Sequence[str | os.PathLike[str]]) -> dict[str, Any]:
    arguments = [find("collscope"), command, "--json", "--", *paths]
    done = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    # A fault that was found is an answer too, whatever the exit code.
    if not done.stdout:
        raise Error(done.stderr.decode(errors="replace").strip() or f"exit code {done.returncode}")
    answer: dict[str, Any] = json.loads(done.stdout)
    return answer


def main() -> NoReturn:
    """Becomes the command."""
    # Python ignores these, and a job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # It may also have set LC_CTYPE.
    with open("/proc/self/environ", "rb") as file:
        given = dict(
            entry.split(b"=", 1) for entry in file.read().split(b"\0") if b"=" in entry[1:]
        )
    os.execve(find("collscope"), ["collscope", *sys.argv[1:]], given)
