//! An always-on profiler, flight recorder and watchdog for collective communication.
//!
//! A communication library makes a [`Profiler`], registers a [`Communicator`] for each of its own,
//! and wraps each [`Op`] in [`begin`](Communicator::begin) and [`finish`](ActiveOp::finish):
//!
//! ```
//! use collscope::{CommInfo, DType, Op, Phase, Profiler};
//!
//! let profiler = Profiler::from_env()?;
//! let comm = profiler.communicator(CommInfo::new("mylib", 0x5eed, 0, 1)).register();
//!
//! let mut op = comm.begin(Op::all_reduce(1024, DType::F32));
//! op.start_phase(Phase::Data);
//! op.finish();
//! # Ok::<(), collscope::ConfigError>(())
//! ```
//!
//! Every op is recorded and watched, and a sample of them is timed. With `COLLSCOPE_DIR` set, the
//! `collscope` command reads the profile and names the rank that hung or slowed the job.
//!
//! | Feature | Adds |
//! |---|---|
//! | `comm` (default) | `Comm`: real collectives over shared memory, with the profiler inside |
//! | `cuda` | The `gpu` module, and with `comm` the `cuda` backend |
//! | `nccl`, `mpi` | Those backends of `Comm` |

#![forbid(unsafe_code)]

#[cfg(feature = "comm")]
pub use collscope_algos::{
    Algo, BF16, Backend, Buffer, Call, CallGroup, Comm, CommBuilder, Element, Error, ErrorKind,
    F16, InPlace, Input, Output, Work,
};
pub use collscope_config::{Config, ConfigError, Policy, RankSet, RecordMode};
pub use collscope_profiler::{
    ActiveOp, CallSite, CommInfo, Communicator, CommunicatorBuilder, DType, Failure, Group, Hooks,
    Label, Op, OpInfo, OpKind, OpStats, ParseError, Phase, PhaseScope, PhaseTime, Profiler,
    ProfilerBuilder, ReduceOp, Reporter, Sample, Snapshot, Timer, Timing, WorkResult,
};
pub use collscope_sampling::{Sampler, SamplingMode, SamplingRegistry};

/// Times ops on a GPU.
#[cfg(feature = "cuda")]
pub mod gpu {
    pub use collscope_profiler::gpu::{GpuError, GpuOp, GpuTimer};
}

/// The manual's Rust, so that the tests compile and run it.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/embedding.md")]
    struct Embedding;
    #[doc = include_str!("../docs/watchdog.md")]
    struct Watchdog;
    #[doc = include_str!("../docs/sampling.md")]
    struct Sampling;
    #[cfg(feature = "comm")]
    #[doc = include_str!("../docs/collectives.md")]
    struct Collectives;
    #[cfg(feature = "comm")]
    #[doc = include_str!("../docs/mpi.md")]
    struct Mpi;
    #[cfg(all(feature = "comm", feature = "cuda"))]
    #[doc = include_str!("../docs/cuda.md")]
    struct Cuda;
}
