//! The op's path: a communicator's state, and its ops from their begin to their end.

mod active;
mod begin;
mod ending;
mod group;
mod info;
mod live;
mod mpi;
mod options;
mod state;
mod trace;
mod trouble;

pub use active::{ActiveOp, PhaseScope};
pub(crate) use begin::extra;
pub(crate) use group::GroupState;
pub use info::CommInfo;
pub use mpi::{Moment, Waiting};
pub(crate) use options::Options;
pub(crate) use state::{CommState, Home, STILL_AT_END, STILL_WHILE_RUNNING};
pub(crate) use trouble::Incident;
