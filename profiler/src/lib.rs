//! What a communication library embeds.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

mod call_site;
mod clock;
mod comm;
mod communicator;
mod failure;
mod files;
#[cfg(feature = "cuda")]
pub mod gpu;
mod history;
mod hooks;
mod label;
mod lifecycle;
mod observed;
mod op;
mod process;
mod profiler;
mod recorder;
mod reporter;
#[doc(hidden)]
pub mod resident;
mod say;
mod settle;
mod shared;
mod snapshot;
mod spin;
mod stacks;
mod store;
mod threads;
mod watch;
mod watchdog;

pub use call_site::CallSite;
pub use collscope_config::{Config, ConfigError};
pub use collscope_model::{
    DType, OpKind, ParseError, Phase, PhaseTime, ReduceOp, Sample, Timer, WorkResult,
};
pub use collscope_sampling::library_key;
pub use comm::{ActiveOp, CommInfo, Moment, PhaseScope, Waiting};
pub use communicator::{Communicator, CommunicatorBuilder, Group};
pub use failure::Failure;
pub use hooks::{Hooks, OpInfo};
pub use label::Label;
pub use op::{Op, Timing};
pub use profiler::{Profiler, ProfilerBuilder};
pub use reporter::Reporter;
pub use snapshot::{OpStats, Snapshot};
#[doc(hidden)]
pub use spin::SpinLock;
