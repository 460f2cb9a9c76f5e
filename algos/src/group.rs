//! Calls that run together.

use std::fmt;
use std::panic::Location;

use crate::{Call, Comm, Error, ErrorKind};

/// Calls that make progress together, as between `ncclGroupStart` and `ncclGroupEnd`.
///
/// A group may hold sends, receives and collectives, on several communicators of one backend.
/// Only their order on one communicator matters: among its collectives, and among the sends to
/// or receives from one peer.
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct CallGroup<'a> {
    calls: Vec<(&'a Comm, Call<'a>, &'static Location<'static>)>,
}

impl<'a> CallGroup<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a call on `comm`.
    #[track_caller]
    pub fn push(&mut self, comm: &'a Comm, call: Call<'a>) {
        self.calls.push((comm, call, Location::caller()));
    }

    /// Adds a call on `comm`, for chaining.
    #[track_caller]
    pub fn with(mut self, comm: &'a Comm, call: Call<'a>) -> Self {
        self.push(comm, call);
        self
    }

    /// Runs the calls as [`Comm::run`] runs one, and returns the first error.
    /// If the arguments of any are wrong, all are refused.
    pub fn run(self) -> Result<(), Error> {
        let Some(&(first, ..)) = self.calls.first() else { return Ok(()) };
        let group = first.profiler().group();
        let mut refusal = None;
        let mut requests = Vec::with_capacity(self.calls.len());
        for (comm, call, caller) in &self.calls {
            let (mut request, fault) = comm.prepare(call, caller);
            request.group = Some(&group);
            requests.push((comm.transport(), request));
            refusal = refusal.or(fault).or_else(|| mixed_backends(first, comm));
        }
        let Some(error) = refusal else { return first.transport().run_group(&requests) };
        for ((comm, ..), (_, request)) in self.calls.iter().zip(&requests) {
            comm.refuse(request, &error);
        }
        Err(error)
    }
}

fn mixed_backends(first: &Comm, other: &Comm) -> Option<Error> {
    let (first, other) = (first.backend(), other.backend());
    (first != other).then(|| {
        let message = format!("a group cannot mix the {first} and {other} backends");
        Error::new(ErrorKind::Unsupported, message)
    })
}

impl fmt::Debug for CallGroup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.calls.iter().map(|(_, call, _)| call)).finish()
    }
}
