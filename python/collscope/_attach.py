"""Attaches to the process: to NCCL, to PyTorch once it is imported, and to the process's end."""

from __future__ import annotations

import atexit
import os
from types import ModuleType

from . import _command, _imports, _native, _session

_is_attached = False


def attach() -> None:
    global _is_attached
    if _is_attached:
        return
    _is_attached = True
    try:
        _load_nccl_plugin()
        # The first to be registered runs last, so the job's own handlers are still recorded.
        atexit.register(_at_exit)
        _imports.when_imported("torch.distributed.distributed_c10d", _attach_to_torch)
    except Exception as error:
        _session.step_aside(error)


def _load_nccl_plugin() -> None:
    """NCCL loads one profiler plugin, so ours loads the user's."""
    theirs = os.environ.get("NCCL_PROFILER_PLUGIN", "")
    name = os.path.basename(theirs)
    if "collscope" not in name:
        os.environ["NCCL_PROFILER_PLUGIN"] = _command.find(_native.LIBRARY)
        if name and name.lower() != "none":
            os.environ["COLLSCOPE_NCCL_SECOND_PLUGIN"] = theirs


def _attach_to_torch(c10d: ModuleType) -> None:
    try:
        from ._torch import groups

        groups.follow(c10d)
    except Exception as error:
        _session.step_aside(error)


def _at_exit() -> None:
    if _session.native is not None:
        from ._torch import ending

        ending.at_exit()
