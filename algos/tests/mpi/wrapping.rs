//! An application that has its own MPI.

use std::thread;

use collscope_algos::{Call, Comm, ErrorKind, ReduceOp};
use mpi::topology::Color;
use mpi::traits::*;

use crate::{builder, on_ranks};

#[test]
fn the_applications_communicator_is_wrapped_and_left_as_it_was() {
    on_ranks(3, || {
        let universe = mpi::initialize().unwrap();
        let rank = universe.world().rank();
        let theirs = universe.world().split_by_color(Color::with_value(rank % 2)).unwrap();
        #[allow(clippy::unnecessary_cast, reason = "a pointer or an int, by MPI")]
        let handle = theirs.as_raw().0 as usize;
        // SAFETY: `theirs` and the universe outlive the communicator.
        let comm = unsafe { Comm::builder().mpi_comm(handle) }.connect().unwrap();
        assert_eq!((comm.rank(), comm.size()), (theirs.rank() as u32, theirs.size() as u32));

        let mut sum = [0];
        comm.all_reduce(&[rank], &mut sum, ReduceOp::Sum).unwrap();
        assert_eq!(sum, [[2, 1][rank as usize % 2]]);

        // The application asked for one thread, so no other may call MPI.
        let refused = comm.start((), |()| Call::barrier()).wait().unwrap_err();
        assert!(refused.to_string().contains("MPI_THREAD_MULTIPLE"), "{refused}");
        let elsewhere = thread::spawn(|| builder().connect()).join().unwrap();
        assert_eq!(elsewhere.unwrap_err().kind(), ErrorKind::Unsupported);

        drop(comm);
        theirs.barrier();
        drop((theirs, universe));
        assert_eq!(builder().connect().unwrap_err().kind(), ErrorKind::Unavailable);
    });
}
