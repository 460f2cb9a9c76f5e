//! Real collectives with the profiler embedded.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

mod algo;
mod buffer;
mod builder;
mod call;
mod capabilities;
mod comm;
#[cfg(feature = "cuda")]
mod cuda;
mod element;
mod error;
#[cfg(feature = "cuda")]
mod gpus;
mod group;
mod host;
mod id;
mod memory;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
mod nccl;
mod request;
mod set_up;
mod transport;
mod view;
mod work;

pub use algo::{Algo, Backend};
pub use buffer::Buffer;
pub use builder::CommBuilder;
pub use call::Call;
pub use collscope_model::{DType, OpKind, ReduceOp, WorkResult};
pub use collscope_profiler::Label;
pub use comm::Comm;
pub use element::{BF16, Element, F16};
pub use error::{Error, ErrorKind};
pub use group::CallGroup;
pub use view::{InPlace, Input, Output};
pub use work::Work;
