"""Sees the ops of a PyTorch that has no hooks.

Each `c10d` operator gets a kernel at the dispatcher's last key before the backend's, which passes
the call on. Every op goes that way, whether Python or C++ issues it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._native import Native
from . import groups, ops

_library: Any = None
"""The kernels last as long as this does."""


def install(native: Native, c10d: ModuleType) -> None:
    global _library
    if _library is not None:
        return
    torch = sys.modules["torch"]
    _library = torch.library.Library("c10d", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    for name, operator in ops.OPERATORS.items():
        if hasattr(torch.ops.c10d, name):
            kernel = _kernel(native, c10d, getattr(torch.ops.c10d, name).default, operator, below)
            _library.impl(name, kernel, "BackendSelect", with_keyset=True)


def _kernel(
    native: Native, c10d: ModuleType, overload: Any, operator: ops.Operator, below: Any
) -> Callable[..., object]:
    names = [argument.name for argument in overload._schema.arguments]
    group_at = names.index("process_group")
    peer_at = next(
        (at for at, name in enumerate(names) if name in ("root_rank", "dst", "src")), None
    )
    kind, counted, redispatch = operator.kind, operator.counted, overload.redispatch
    unbox_group, unbox_work = c10d.ProcessGroup.unbox, c10d.Work.unbox

    def kernel(keys: Any, *args: Any, **keywords: Any) -> object:
        is_gloo = None
        try:
            group = groups.by_id.get(id(unbox_group(args[group_at])))
            tensors = args[counted] if isinstance(args[counted], list) else [args[counted]]
            if group is not None and tensors:
                is_gloo = group.is_gloo.get(tensors[0].device.type)
                if is_gloo is False:
                    native.enter(group.number)
        except Exception as error:
            groups.step_aside(error)
        try:
            result = redispatch(keys & below, *args, **keywords)
        finally:
            if is_gloo is False:
                native.leave()
        if is_gloo and group is not None:
            try:
                data = [] if kind == ops.BARRIER else tensors
                work = unbox_work(result[-1] if isinstance(result, tuple) else result)
                peer = -1 if peer_at is None else args[peer_at]
                native.issued(group.number, kind, data, peer, work)
            except Exception as error:
                groups.step_aside(error)
        return result

    return kernel
