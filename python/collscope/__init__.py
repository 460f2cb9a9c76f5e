"""Names the rank that hangs a PyTorch job, and the line that it is stuck on.

`collscope run -- torchrun train.py` needs none of this. A script that is started in another way
calls `attach()`. `step` and `tag` do nothing in a process that is not attached.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from . import _attach, _command, _session
from ._command import Error

__all__ = ["Error", "analyze", "attach", "report", "status", "step", "tag"]


def attach() -> None:
    """Records the ops of every process group, whether it exists yet or not.

    Call it on every rank at the same point, and before `init_process_group` if the job uses NCCL.
    It does not import PyTorch, never raises, and does nothing the second time.
    """
    _attach.attach()


def step(number: int | None = None) -> None:
    """Ends a training step, or begins the one with this number.

    Steps are counted from the optimizer's until this is first called.
    """
    if not _session.is_compiling():
        _session.counts_optimizer_steps = False
        _session.set_step(_session.step + 1 if number is None else number)


def tag(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Names the ops that follow, on every thread: until the next tag, or to the end of its `with`.

    `tag(None)` ends a tag.
    """
    if _session.is_compiling():
        return contextlib.nullcontext()
    return _Region(_session.set_tag(name or ""))


class _Region:
    def __init__(self, outer: str) -> None:
        self.outer = outer

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _session.set_tag(self.outer)


def status() -> dict[str, Any]:
    """What `analyze` says of this job now. It reads every rank's record, so ask from one rank.

    Raises `Error` if nothing is recorded, as before the first process group.
    """
    folder = _session.folder or os.environ.get("COLLSCOPE_DIR")
    if not folder:
        raise Error("nothing is recorded yet: call collscope.attach() and make a process group")
    return analyze(folder)


def analyze(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> dict[str, Any]:
    """What `collscope analyze --json` prints. Raises `Error` if the input is unusable."""
    return _command.json_of("analyze", [path, *more])


def report(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> dict[str, Any]:
    """What `collscope report --json` prints. Raises `Error` if the input is unusable."""
    return _command.json_of("report", [path, *more])
