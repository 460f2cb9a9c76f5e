"""Counts the steps of one optimizer: the first to take a step, for as long as it lives."""

from __future__ import annotations

import importlib
import weakref

from .. import _session

_counted: weakref.ref[object] | None = None


def count() -> None:
    importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: object, args: object, keywords: object) -> None:
    global _counted
    if _session.is_compiling() or not _session.counts_optimizer_steps:
        return
    if _counted is None or _counted() is None:
        _counted = weakref.ref(optimizer)
    if _counted() is optimizer:
        _session.set_step(_session.step + 1)
