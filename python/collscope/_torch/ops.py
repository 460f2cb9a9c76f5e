"""PyTorch's ops and types as collscope's. The codes are those of collscope.h."""

from __future__ import annotations

from typing import Any, NamedTuple

OTHER, ALLREDUCE, ALLGATHER, REDUCE_SCATTER, BROADCAST, REDUCE, GATHER, SCATTER = range(8)
ALLTOALLV, BARRIER, SEND, RECV = range(9, 13)
U8 = 1
DTYPES = {
    "int8": 0,
    "uint8": U8,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
    "float8_e4m3fn": 10,
    "float8_e5m2": 11,
    "int16": 32,
    "bool": 33,
    "complex64": 34,
    "complex128": 35,
}


class Operator(NamedTuple):
    kind: int
    hook_name: str
    """Its `HookOpName`."""
    counted: int = 0
    """The argument whose elements are the op's count."""


OPERATORS = {
    "allreduce_": Operator(ALLREDUCE, "ALLREDUCE"),
    "allreduce_coalesced_": Operator(ALLREDUCE, "ALLREDUCE_COALESCED"),
    "allgather_": Operator(ALLGATHER, "ALLGATHER", 1),
    "_allgather_base_": Operator(ALLGATHER, "ALLGATHER_BASE", 1),
    "allgather_coalesced_": Operator(ALLGATHER, "ALLGATHER_COALESCED", 1),
    "allgather_into_tensor_coalesced_": Operator(ALLGATHER, "ALLGATHER_INTO_TENSOR_COALESCED", 1),
    "reduce_scatter_": Operator(REDUCE_SCATTER, "REDUCE_SCATTER"),
    "_reduce_scatter_base_": Operator(REDUCE_SCATTER, "REDUCE_SCATTER_BASE"),
    "reduce_scatter_tensor_coalesced_": Operator(REDUCE_SCATTER, "REDUCE_SCATTER_TENSOR_COALESCED"),
    "broadcast_": Operator(BROADCAST, "BROADCAST"),
    "reduce_": Operator(REDUCE, "REDUCE"),
    "gather_": Operator(GATHER, "GATHER", 1),
    "gather_into_tensor_": Operator(GATHER, "GATHER", 1),
    "scatter_": Operator(SCATTER, "SCATTER"),
    # The hooks do not tell an even all-to-all from one with split sizes.
    "alltoall_": Operator(ALLTOALLV, "ALLTOALL", 1),
    "alltoall_base_": Operator(ALLTOALLV, "ALLTOALL_BASE", 1),
    "barrier": Operator(BARRIER, "BARRIER"),
    "send": Operator(SEND, "SEND"),
    "recv_": Operator(RECV, "RECV"),
    "recv_any_source_": Operator(RECV, "RECV"),
}

_codes: dict[object, int | None] = {}


def measure(tensors: list[Any]) -> tuple[int, int]:
    """The elements of an op's tensors, and their type. Those of an unknown type count as bytes."""
    if not tensors:
        return 0, U8
    first = tensors[0]
    count = first.numel() if len(tensors) == 1 else sum(tensor.numel() for tensor in tensors)
    dtype = first.dtype
    try:
        code = _codes[dtype]
    except KeyError:
        code = _codes[dtype] = DTYPES.get(str(dtype).rpartition(".")[2])
    return (count * first.element_size(), U8) if code is None else (count, code)
