"""Keeps the exception that ends the process, and lets go of PyTorch before Python shuts down."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.util
import os
import sys
import time
import traceback
from types import TracebackType

from .. import _session
from . import groups, hooks

# A callback that gloo runs while Python shuts down would abort the process.
CALLBACK_PATIENCE_S = 2.0

_watched_pid = 0


def watch() -> None:
    global _watched_pid
    if _watched_pid == os.getpid():
        return
    _watched_pid = os.getpid()
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        _note(error)
        earlier(kind, error, frames)

    sys.excepthook = hook
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _at_end_of_child, exitpriority=-1000)


def _note(error: BaseException | None) -> None:
    if _session.native is None or not isinstance(error, Exception):
        return
    with contextlib.suppress(Exception):
        frames = [(f.f_code, line) for f, line in traceback.walk_tb(error.__traceback__)]
        users = [frame for frame in frames if "-packages/" not in frame[0].co_filename]
        code, line = (users or frames)[-1]
        text = "".join(traceback.format_exception_only(type(error), error)[-1:]).strip()
        _session.native.note_exception(text, code.co_filename, line, code.co_name)


def _at_end_of_child() -> None:
    """`multiprocessing` calls no `excepthook`, and ends a forked child without `atexit`."""
    error = sys.exc_info()[1]
    # torch.multiprocessing.spawn turns an exception into an exit code.
    _note(error.__context__ if isinstance(error, SystemExit) and error.code else error)
    if multiprocessing.get_start_method(allow_none=True) != "spawn" and _session.native is not None:
        _session.native.close()


def at_exit() -> None:
    native = _session.native
    if native is None:
        return
    # The job may have replaced `excepthook`.
    if not hasattr(sys, "ps1"):
        _note(getattr(sys, "last_value", None))
    with contextlib.suppress(Exception):
        for group in groups.by_id.values():
            hooks.remove(group.process_group())
    deadline = time.monotonic() + CALLBACK_PATIENCE_S
    while native.settle(False) and time.monotonic() < deadline:
        time.sleep(0.001)
    native.settle(True)
