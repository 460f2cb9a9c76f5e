"""Sees a group's ops through its hooks, which also fire for those that C++ issues.

An op of gloo's is recorded in the second hook, so a call that PyTorch refuses leaves no trace.
"""

from __future__ import annotations

import threading
from functools import partial
from types import ModuleType
from typing import Any

from .._native import Native
from . import groups, ops

# Hooks run in the order of their ids. No one else is likely to choose this one.
HOOK_ID = int.from_bytes(b"collsco", "big")
NO_OPS = ("SPLIT", "NEW_WINDOW", "RECONFIGURE")
COUNTED_BY_OUTPUT = (ops.REDUCE_SCATTER, ops.SCATTER, ops.RECV)


def add(native: Native, c10d: ModuleType, process_group: Any, group: groups.Group) -> None:
    known = {operator.hook_name: operator.kind for operator in ops.OPERATORS.values()}
    names = c10d.HookOpName.__members__.items()
    kinds = {int(code): known.get(name, ops.OTHER) for name, code in names if name not in NO_OPS}
    number, is_gloo = group.number, group.is_gloo
    issued, enter, leave, measure = native.issued, native.enter, native.leave, ops.measure
    thread = threading.local()

    def after_gloo(after: Any) -> None:
        try:
            call, thread.call = thread.call, None
            kind = kinds.get(call.name.__index__())
            if kind is not None:
                tensors = call.output_tensors if kind in COUNTED_BY_OUTPUT else call.input_tensors
                count, dtype = measure(tensors)
                peer = call.root if kind != ops.ALLREDUCE else -1
                issued(number, kind, count, dtype, peer, after.work, call.async_op)
        except Exception as error:
            groups.step_aside(error)

    def before_either(call: Any) -> None:
        try:
            tensors = call.input_tensors or call.output_tensors
            device = tensors[0].device if tensors else call.device
            thread.call = call if device is not None and is_gloo.get(device.type) else None
            if thread.call is None:
                enter(number)
        except Exception as error:
            thread.call = None
            groups.step_aside(error)

    def after_either(after: Any) -> None:
        if getattr(thread, "call", None) is None:
            leave()
        else:
            after_gloo(after)

    if not any(is_gloo.values()):
        process_group.register_pre_hook(HOOK_ID, partial(enter, number))
        process_group.register_post_hook(HOOK_ID, leave)
    elif all(is_gloo.get(device.type) for device in process_group._device_types):
        process_group.register_pre_hook(HOOK_ID, partial(setattr, thread, "call"))
        process_group.register_post_hook(HOOK_ID, after_gloo)
    else:
        process_group.register_pre_hook(HOOK_ID, before_either)
        process_group.register_post_hook(HOOK_ID, after_either)


def remove(process_group: Any) -> None:
    if hasattr(process_group, "unregister_pre_hook"):
        process_group.unregister_pre_hook(HOOK_ID)
        process_group.unregister_post_hook(HOOK_ID)
