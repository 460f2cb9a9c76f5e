//! The `host` backend: collectives over shared memory.

use std::sync::Arc;

use collscope_trace::{DType, OpKind, ReduceOp};

use crate::transport::{Completion, Identity, Memory, Request, Setup, Transport};
use crate::{Algo, Error, ErrorKind};

pub(crate) const MAX_RANKS: usize = 64;

pub(crate) enum Host {}

#[allow(dead_code)]
impl Host {
    /// Meets the other ranks on this machine. Other backends use it to set themselves up.
    pub fn connect(_setup: &Setup) -> Result<Self, Error> {
        Err(Error::new(ErrorKind::Unavailable, "the host backend is not written yet"))
    }

    /// An allgather that leaves no record.
    pub fn exchange(&self, _mine: &[u8]) -> Result<Vec<u8>, Error> {
        match *self {}
    }

    /// Whether a rank has died or dropped its end. Costs a system call.
    pub fn is_gone(&self, _rank: u32) -> bool {
        match *self {}
    }

    /// Offers a cause of failure to all ranks, and returns the first that any has offered.
    pub fn fail(&self, _error: Error) -> Error {
        match *self {}
    }
}

impl Transport for Host {
    fn identity(&self) -> Identity { match *self {} }
    fn algos(&self, _: OpKind) -> &'static [Algo] { match *self {} }
    fn supports(&self, _: OpKind, _: DType, _: ReduceOp) -> bool { match *self {} }
    fn run(&self, _: &Request<'_>) -> Result<(), Error> { match *self {} }
    fn start(&self, _: &Request<'_>, _: Completion) { match *self {} }
    fn alloc(&self, _: usize) -> Result<Arc<dyn Memory>, Error> { match *self {} }
    fn synchronize(&self) -> Result<(), Error> { match *self {} }
    fn abort(&self, _: Error) { match *self {} }
    fn failure(&self) -> Option<Error> { match *self {} }
}
