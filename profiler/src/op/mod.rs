//! Ops: how one is described, and its handle while it is in flight.

mod active;
mod describe;
mod ending;
mod group;
mod live;
mod mpi;
mod observed;
mod timing;
mod trace;

pub use active::{ActiveOp, PhaseScope};
pub use describe::Op;
#[cfg(feature = "cuda")]
pub(crate) use describe::OwnedOp;
pub(crate) use describe::{Site, timeout_ms};
pub use group::Group;
pub(crate) use live::{Flags, Live};
pub use mpi::{Moment, Waiting};
pub use timing::Timing;
pub(crate) use trace::Traces;
