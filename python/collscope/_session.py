"""The process's recording, which begins with its first process group."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import zlib
from collections.abc import Callable

from . import _command, _native

native: _native.Native | None = None
"""None until the recording has begun."""
folder: str | None = None
step = 0
counts_optimizer_steps = True
has_stepped_aside = False
_tag = ""


def _never() -> bool:
    return False


is_compiling: Callable[[], bool] = _never
"""Whether torch.compile is tracing the caller, which must then do nothing."""


def has_gil() -> bool:
    return not sysconfig.get_config_var("Py_GIL_DISABLED")


def start(torch_folder: str) -> _native.Native | None:
    """None if profiling is off."""
    global native, folder
    if native is None:
        loaded = _native.load()
        meeting_place = os.environ.get("MASTER_ADDR", "") + ":" + os.environ.get("MASTER_PORT", "")
        folders = (_command.PACKAGE, torch_folder, os.path.dirname(threading.__file__))
        folder = loaded.start(
            zlib.crc32(os.fsencode(meeting_place)),
            tuple(os.path.join(path, "") for path in folders),
            has_gil() and threading.current_thread() is threading.main_thread(),
        )
        if folder is not None:
            native = loaded
            native.set_step(step)
            native.set_tag(_tag)
    return native


def forget() -> None:
    """A forked child is no rank, until it makes a process group of its own."""
    global native
    if native is not None:
        native.forget()
        native = None


def set_step(number: int) -> None:
    global step
    step = number
    if native is not None:
        native.set_step(number)


def set_tag(name: str) -> str:
    """Gives the tag that it replaces."""
    global _tag
    outer, _tag = _tag, name
    if native is not None:
        native.set_tag(name)
    return outer


def step_aside(error: Exception) -> None:
    """Something is not as we know it. The job goes on as if we were not there."""
    global has_stepped_aside
    if not has_stepped_aside:
        has_stepped_aside = True
        version = getattr(sys.modules.get("torch.version"), "__version__", "")
        reason = f"{type(error).__name__}: {error}"
        line = f"collscope: the ops of PyTorch {version} are not recorded, and the job goes on ({reason})"
        print(line, file=sys.stderr, flush=True)
