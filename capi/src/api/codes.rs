//! The model's enums as plain numbers, since a C enum may hold any value.

#![allow(dead_code, reason = "the constants are for the header")]

/// What an op does. Its element count means what it does in NCCL.
pub type collscope_kind = u8;
/// Values of `collscope_kind`. A collective that has no kind of its own here. Its tag is its name.
pub const COLLSCOPE_OTHER: collscope_kind = 0;
pub const COLLSCOPE_ALLREDUCE: collscope_kind = 1;
/// The count is what one rank contributes.
pub const COLLSCOPE_ALLGATHER: collscope_kind = 2;
/// The count is what one rank receives.
pub const COLLSCOPE_REDUCE_SCATTER: collscope_kind = 3;
pub const COLLSCOPE_BROADCAST: collscope_kind = 4;
pub const COLLSCOPE_REDUCE: collscope_kind = 5;
/// The count is what one rank contributes.
pub const COLLSCOPE_GATHER: collscope_kind = 6;
/// The count is what one rank receives.
pub const COLLSCOPE_SCATTER: collscope_kind = 7;
/// The count is what goes to each peer.
pub const COLLSCOPE_ALLTOALL: collscope_kind = 8;
/// The count is all that this rank sends; with `send_counts` it is their sum.
pub const COLLSCOPE_ALLTOALLV: collscope_kind = 9;
pub const COLLSCOPE_BARRIER: collscope_kind = 10;
pub const COLLSCOPE_SEND: collscope_kind = 11;
pub const COLLSCOPE_RECV: collscope_kind = 12;

/// The type of an op's elements. 0 to 11 are the values of `ncclDataType_t`.
pub type collscope_dtype = u8;
/// Values of `collscope_dtype`.
pub const COLLSCOPE_I8: collscope_dtype = 0;
pub const COLLSCOPE_U8: collscope_dtype = 1;
pub const COLLSCOPE_I32: collscope_dtype = 2;
pub const COLLSCOPE_U32: collscope_dtype = 3;
pub const COLLSCOPE_I64: collscope_dtype = 4;
pub const COLLSCOPE_U64: collscope_dtype = 5;
pub const COLLSCOPE_F16: collscope_dtype = 6;
pub const COLLSCOPE_F32: collscope_dtype = 7;
pub const COLLSCOPE_F64: collscope_dtype = 8;
pub const COLLSCOPE_BF16: collscope_dtype = 9;
pub const COLLSCOPE_F8E4M3: collscope_dtype = 10;
pub const COLLSCOPE_F8E5M2: collscope_dtype = 11;
pub const COLLSCOPE_I16: collscope_dtype = 32;
pub const COLLSCOPE_BOOL: collscope_dtype = 33;
pub const COLLSCOPE_C64: collscope_dtype = 34;
pub const COLLSCOPE_C128: collscope_dtype = 35;

/// How an op reduces. These are the values of `ncclRedOp_t`; any other stands for one of your own.
pub type collscope_reduction = u8;
/// Values of `collscope_reduction`.
pub const COLLSCOPE_SUM: collscope_reduction = 0;
pub const COLLSCOPE_PROD: collscope_reduction = 1;
pub const COLLSCOPE_MAX: collscope_reduction = 2;
pub const COLLSCOPE_MIN: collscope_reduction = 3;
pub const COLLSCOPE_AVG: collscope_reduction = 4;

/// A part of an op. Phases may overlap and repeat.
pub type collscope_phase = u8;
/// Values of `collscope_phase`. Buffer registration.
pub const COLLSCOPE_PHASE_BUF_REG: collscope_phase = 0;
/// Control synchronisation with peers.
pub const COLLSCOPE_PHASE_CTRL: collscope_phase = 1;
/// Data transfer.
pub const COLLSCOPE_PHASE_DATA: collscope_phase = 2;

/// What measured an op's running time.
pub type collscope_timer = u8;
/// Values of `collscope_timer`.
pub const COLLSCOPE_TIMER_HOST: collscope_timer = 0;
pub const COLLSCOPE_TIMER_GPU_EVENTS: collscope_timer = 1;
pub const COLLSCOPE_TIMER_GPU_CLOCK: collscope_timer = 2;

/// How an op ended. The values are those of PyTorch's `WorkResult`.
pub type collscope_result = i32;
/// Values of `collscope_result`.
pub const COLLSCOPE_SUCCESS: collscope_result = 0;
pub const COLLSCOPE_TIMEOUT: collscope_result = 1;
pub const COLLSCOPE_COMM_ERROR: collscope_result = 2;
/// Nobody said how it ended.
pub const COLLSCOPE_UNKNOWN: collscope_result = 100;

/// An op that has no result yet.
pub const COLLSCOPE_PENDING: collscope_result = -1;

#[inline]
pub fn result_code(result: collscope_profiler::WorkResult) -> collscope_result {
    result.code().into()
}
