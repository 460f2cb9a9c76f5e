"""PyTorch's ops as collscope's. The codes are those of collscope.h."""

from __future__ import annotations

from typing import NamedTuple

OTHER, ALLREDUCE, ALLGATHER, REDUCE_SCATTER, BROADCAST, REDUCE, GATHER, SCATTER = range(8)
ALLTOALLV, BARRIER, SEND, RECV = range(9, 13)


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
