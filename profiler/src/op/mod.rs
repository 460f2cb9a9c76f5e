//! Ops: how one is described, and its handle while it is in flight.

mod active;
mod describe;
mod ending;
mod group;
mod timing;

pub use active::{ActiveOp, PhaseScope};
pub(crate) use active::{Live, Trace};
pub use describe::Op;
#[cfg(feature = "cuda")]
#[allow(unused_imports)]
pub(crate) use describe::OwnedOp;
pub(crate) use describe::{Site, timeout_ms};
pub use group::Group;
pub use timing::Timing;
