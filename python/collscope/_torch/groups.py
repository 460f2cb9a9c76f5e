"""Follows the process groups as they come and go, through the functions that list them."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any, NamedTuple

from .. import _imports, _session
from .._native import Native

OLDEST = (2, 4)
UNKNOWN_FROM = (3, 0)
# The list of groups has changed when one of these returns. Every release has the first four.
LIST_CHANGERS = (
    "_update_default_pg",
    "_new_group_with_tag",
    "_unregister_process_group",
    "_unregister_all_process_groups",
    "_register_pg_in_world",
    "split_group",
)


class Group(NamedTuple):
    number: int
    is_gloo: dict[str, bool]
    """By the type of device. An op on any other is neither gloo's nor NCCL's."""
    process_group: weakref.ref[Any]


by_id: dict[int, Group] = {}
"""By the `id` of the ProcessGroup, which must not be kept alive."""
_worlds = 0
"""How many default groups there have been. The names of groups begin again with each."""
_changing = threading.RLock()
_is_installed = False


def follow(c10d: ModuleType) -> None:
    torch = sys.modules["torch"]
    version = tuple(int(part) for part in torch.version.__version__.split(".")[:2])
    if not OLDEST <= version < UNKNOWN_FROM:
        raise NotImplementedError("collscope knows PyTorch 2 from 2.4 on")
    changers = {name: getattr(c10d, name) for name in LIST_CHANGERS[:4]}
    changers.update(
        {name: getattr(c10d, name) for name in LIST_CHANGERS[4:] if hasattr(c10d, name)}
    )
    for name, change in changers.items():
        wrapper = _then_update(change, c10d)
        for module in (c10d, sys.modules["torch.distributed"]):
            if getattr(module, name, None) is change:
                setattr(module, name, wrapper)
    os.register_at_fork(after_in_child=_forget)
    _imports.when_imported("torch._dynamo.trace_rules", _keep_from_the_compiler)
    _update(c10d)


def _keep_from_the_compiler(trace_rules: ModuleType) -> None:
    """A hook that is called from compiled code would otherwise be compiled too."""
    try:
        for module in ("groups", "hooks", "dispatcher", "ops"):
            trace_rules.add(f"{__package__}.{module}")
        _session.is_compiling = sys.modules["torch.compiler"].is_compiling
    except Exception as error:
        step_aside(error)


def _then_update(change: Callable[..., object], c10d: ModuleType) -> Callable[..., object]:
    @functools.wraps(change)
    def wrapper(*args: object, **keywords: object) -> object:
        result = change(*args, **keywords)
        _update(c10d)
        return result

    return wrapper


def _update(c10d: ModuleType) -> None:
    global _worlds
    if _session.has_stepped_aside:
        return
    try:
        with _changing:
            default = c10d._world.default_pg
            listed = {} if default is None else {default: range(default.size())}
            listed.update(c10d._world.pg_group_ranks if listed else {})
            listed = {pg: ranks for pg, ranks in listed.items() if type(pg) is c10d.ProcessGroup}
            alive = set(map(id, listed))
            for key in [key for key in by_id if key not in alive]:
                _remove(key)
            for process_group, ranks in listed.items():
                if id(process_group) not in by_id:
                    _worlds += process_group is default
                    _add(c10d, process_group, tuple(ranks))
    except Exception as error:
        step_aside(error)


def _add(c10d: ModuleType, process_group: Any, members: tuple[int, ...]) -> None:
    from . import dispatcher, hooks

    is_gloo: dict[str, bool] = {}
    timeouts: dict[bool, int | None] = {True: None, False: None}
    for device in process_group._device_types:
        backend = process_group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
        backend = getattr(backend, "wrapped_pg", backend)
        name = backend.name()
        if name == "gloo" or name.startswith("nccl"):
            is_gloo[device.type] = name == "gloo"
            timeout = getattr(getattr(backend, "options", None), "_timeout", None)
            timeouts[name == "gloo"] = _milliseconds(timeout) or 0
    native = _session.start(sys.modules["torch"].__path__[0]) if is_gloo else None
    if native is None:
        return
    has_hooks = hasattr(c10d.ProcessGroup, "register_pre_hook")
    _install(native, c10d, has_hooks)
    key, description = process_group.group_name, process_group.group_desc
    name = key if description in ("", "undefined") else description
    place = process_group.rank()
    number = native.add_group(
        f"{_worlds}:{key}", name, place, members, timeouts[True], timeouts[False]
    )
    group = by_id[id(process_group)] = Group(number, is_gloo, weakref.ref(process_group))
    if has_hooks:
        hooks.add(native, c10d, process_group, group)
    else:
        dispatcher.install(native, c10d)


def _milliseconds(timeout: object) -> int | None:
    return timeout // timedelta(milliseconds=1) if isinstance(timeout, timedelta) else None


def _install(native: Native, c10d: ModuleType, has_hooks: bool) -> None:
    """What all groups share."""
    from . import ending, steps

    global _is_installed
    ending.watch()
    if _is_installed:
        return
    _is_installed = True
    work, group = c10d.Work, c10d.ProcessGroup
    work.wait = native.watch_waits(work, work.wait, has_hooks, _session.has_gil())
    group.monitored_barrier = _recording_barrier(native, group.monitored_barrier)
    group._end_coalescing = _naming_batch(native, group._end_coalescing)
    steps.count()


def _recording_barrier(native: Native, barrier: Callable[..., object]) -> Callable[..., object]:
    """`monitored_barrier` has no hook, and returns only when it is over."""

    def monitored_barrier(process_group: object, *args: object, **keywords: object) -> object:
        group, token = by_id.get(id(process_group)), object()
        if group is not None:
            timeout = args[0] if args else keywords.get("timeout")
            native.begin_barrier(group.number, token, _milliseconds(timeout))
        try:
            result = barrier(process_group, *args, **keywords)
        except BaseException as error:
            native.end_barrier(token, error)
            raise
        native.end_barrier(token, None)
        return result

    return monitored_barrier


def _naming_batch(native: Native, end: Callable[..., object]) -> Callable[..., object]:
    """NCCL hears of a batch's ops only when the batch ends."""

    def _end_coalescing(process_group: object, *args: object, **keywords: object) -> object:
        group = by_id.get(id(process_group))
        if group is not None:
            native.enter(group.number)
        try:
            return end(process_group, *args, **keywords)
        finally:
            native.leave()

    return _end_coalescing


def _remove(key: int) -> None:
    group = by_id.pop(key)
    if _session.native is not None:
        _session.native.remove_group(group.number)


def step_aside(error: Exception) -> None:
    """Warns once, and records no more."""
    _session.step_aside(error)
    for key in list(by_id):
        _remove(key)


def _forget() -> None:
    global _changing
    _changing = threading.RLock()
    by_id.clear()
    _session.forget()
