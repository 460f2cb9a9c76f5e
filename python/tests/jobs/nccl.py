"""Plays NCCL: calls the plugin's version 4 interface inside a call of PyTorch's, and then outside."""

import os
from ctypes import (
    CDLL,
    CFUNCTYPE,
    Structure,
    byref,
    c_char_p,
    c_int,
    c_uint8,
    c_uint64,
    c_void_p,
)

import collscope
from collscope import _session


class Plugin(Structure):
    _fields_ = (
        ("name", c_char_p),
        (
            "init",
            CFUNCTYPE(c_int, c_void_p, c_void_p, c_char_p, c_uint64, c_int, c_int, c_int, c_void_p),
        ),
        ("start", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("stop", CFUNCTYPE(c_int, c_void_p)),
    )


class Collective(Structure):
    _fields_ = (
        ("type", c_uint8),
        ("parent", c_void_p),
        ("rank", c_int),
        ("seq", c_uint64),
        ("function", c_char_p),
        ("buffers", c_void_p * 2),
        ("count", c_uint64),
        ("root", c_int),
        ("datatype", c_char_p),
        ("channels", c_uint8),
        ("rest", c_void_p * 8),
    )


def all_reduce(seq):
    event, handle = Collective(2, seq=seq, function=b"AllReduce", count=8, channels=1), c_void_p()
    event.datatype = b"ncclFloat32"
    plugin.start(comm, byref(handle), byref(event))
    plugin.stop(handle)


collscope.attach()
native = _session.start("/no/torch")
group = native.add_group("1:0", "dp", 0, (5, 6), None, 600_000)
plugin, comm = (
    Plugin.in_dll(CDLL(os.environ["NCCL_PROFILER_PLUGIN"]), "ncclProfiler_v4"),
    c_void_p(),
)
plugin.init(byref(comm), byref(c_int()), b"", 0x5EED, 1, 2, 0, None)
collscope.step(7)
with collscope.tag("eval"):
    native.enter(group)  # line: call
    all_reduce(0)
    native.leave()
all_reduce(1)
