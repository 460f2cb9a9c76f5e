"""The functions that libcollscope.so has for this package. They never raise."""

from __future__ import annotations

import ctypes
import types
from collections.abc import Callable
from typing import Any, Protocol, cast

from . import _command

LIBRARY = "libcollscope.so"


class Native(Protocol):
    def start(self, job: int, folders: tuple[str, ...], on_main_thread: bool, /) -> str | None:
        """Starts the profiler, and gives its folder, or None if it is off.

        `job` names the default folder. No call site is in `folders`, of which ours is the first.
        """

    def forget(self) -> None:
        """Undoes `start` in a forked child."""

    def close(self) -> None:
        """Marks the record as ended in good order."""

    def set_step(self, step: int, /) -> None: ...

    def set_tag(self, name: str, /) -> None: ...

    def note_exception(self, text: str, file: str, line: int, function: str, /) -> None: ...

    def add_group(
        self,
        key: str,
        name: str,
        rank: int,
        members: tuple[int, ...],
        gloo_timeout_ms: int | None,
        other_timeout_ms: int | None,
        /,
    ) -> int:
        """Gives the group's number. It is recorded only if it has a timeout for gloo."""

    def remove_group(self, group: int, /) -> None: ...

    def enter(self, group: int, /) -> None:
        """What the NCCL plugin records on this thread, until `leave`, is this call's."""

    def leave(self, ignored: object = None, /) -> None: ...

    def before_gloo(self, call: object | None, /) -> None:
        """A pre-hook: keeps its argument for the post-hook. None says that the op is not gloo's."""

    def post_hook(
        self, own: tuple[int, tuple[int | None, ...], Callable[[], None]], /
    ) -> Callable[[object], None]:
        """Gives a hook that records an op of gloo's as `issued` does, and for any other is `leave`.

        `own` is the group, the kind of each `HookOpName`, and what to call if an op is unreadable.
        """

    def issued(self, group: int, kind: int, tensors: list[Any], peer: int, work: object, /) -> None:
        """Records an op of gloo's, and watches for its end."""

    def begin_barrier(self, group: int, token: object, timeout_ms: int | None, /) -> None: ...

    def end_barrier(self, token: object, error: BaseException | None, /) -> None: ...

    def watch_waits(
        self, work_class: type, wait: object, has_result_futures: bool, has_gil: bool, /
    ) -> object:
        """Gives a method to put in place of `Work.wait`."""

    def settle(self, let_go: bool, /) -> int | None:
        """Gives the number of callbacks that have yet to run, and may let go of every `Work`."""


def load() -> Native:
    library = ctypes.PyDLL(_command.find(LIBRARY))
    library.collscope_python_functions.restype = ctypes.py_object
    return cast(Native, types.SimpleNamespace(**library.collscope_python_functions()))
