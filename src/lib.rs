//! An always-on profiler, flight recorder and watchdog for collective communication.

#![forbid(unsafe_code)]

#[cfg(feature = "comm")]
pub use collscope_algos::{
    Algo, BF16, Backend, Buffer, Call, CallGroup, Comm, CommBuilder, Element, Error, ErrorKind, F16,
    InPlace, Input, Output, Work,
};
pub use collscope_config::{Config, ConfigError, Policy, RankSet, RecordMode};
pub use collscope_profiler::{
    ActiveOp, CommInfo, Communicator, CommunicatorBuilder, DType, Failure, Group, Hooks, Label, Op,
    OpInfo, OpKind, OpStats, Phase, PhaseScope, PhaseTime, Profiler, ProfilerBuilder, ReduceOp,
    Reporter, Sample, Snapshot, Timer, Timing, WorkResult,
};
pub use collscope_sampling::{Sampler, SamplingMode, SamplingRegistry};

/// Times ops on a GPU.
#[cfg(feature = "cuda")]
pub mod gpu {
    pub use collscope_profiler::gpu::{GpuError, GpuOp, GpuTimer};
}
