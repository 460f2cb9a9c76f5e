//! How a library describes an op, and the times that it may give for one.

mod describe;
mod timing;

pub use describe::Op;
#[cfg(feature = "cuda")]
pub(crate) use describe::OwnedOp;
pub(crate) use describe::{Site, timeout_ms};
pub use timing::Timing;
