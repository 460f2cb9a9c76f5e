"""Sees a group's ops through its hooks, which also fire for those that C++ issues.

An op of gloo's is recorded in the second hook, so a call that PyTorch refuses leaves no trace.
"""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

from .._native import Native
from . import groups, ops

# Hooks run in the order of their ids. No one else is likely to choose this one.
HOOK_ID = int.from_bytes(b"collsco", "big")
NO_OPS = ("SPLIT", "NEW_WINDOW", "RECONFIGURE")


def add(native: Native, c10d: ModuleType, process_group: Any, group: groups.Group) -> None:
    number, is_gloo = group.number, group.is_gloo

    def before_either(call: Any) -> None:
        try:
            tensors = call.input_tensors or call.output_tensors
            device = tensors[0].device if tensors else call.device
            if device is not None and is_gloo.get(device.type):
                native.before_gloo(call)
            else:
                native.before_gloo(None)
                native.enter(number)
        except Exception as error:
            groups.step_aside(error)

    if not any(is_gloo.values()):
        process_group.register_pre_hook(HOOK_ID, partial(native.enter, number))
        process_group.register_post_hook(HOOK_ID, native.leave)
        return
    only_gloo = all(is_gloo.get(device.type) for device in process_group._device_types)
    process_group.register_pre_hook(HOOK_ID, native.before_gloo if only_gloo else before_either)
    process_group.register_post_hook(HOOK_ID, native.post_hook((number, _kinds(c10d), _give_up)))


def _kinds(c10d: ModuleType) -> tuple[int | None, ...]:
    """By the code of a `HookOpName`."""
    known = {operator.hook_name: operator.kind for operator in ops.OPERATORS.values()}
    names = {int(code): name for name, code in c10d.HookOpName.__members__.items()}
    in_order = (names.get(code, "") for code in range(max(names) + 1))
    return tuple(None if name in NO_OPS else known.get(name, ops.OTHER) for name in in_order)


def _give_up() -> None:
    groups.step_aside(NotImplementedError("its hooks have arguments that collscope does not know"))


def remove(process_group: Any) -> None:
    if hasattr(process_group, "unregister_pre_hook"):
        process_group.unregister_pre_hook(HOOK_ID)
        process_group.unregister_post_hook(HOOK_ID)
