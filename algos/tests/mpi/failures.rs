//! Timeouts, and what becomes of their memory.

use std::time::Duration;

use collscope_algos::ReduceOp::Sum;
use collscope_algos::{Call, Comm, ErrorKind, InPlace, WorkResult};

use crate::{builder, on_ranks, world};

const SHORT: Duration = Duration::from_millis(200);

/// Keeps MPI going, and ends without the `MPI_Finalize` that a failed peer would never join.
fn end_together(control: &Comm) {
    (0..100).for_each(|_| control.barrier().unwrap());
    control.abort("the test is over");
}

#[test]
fn a_late_peer_writes_to_no_memory_that_was_given_back() {
    on_ranks(2, || {
        let control = world();
        let [borrowed, buffered, owned] = [(); 3].map(|()| world());
        let (mut input, mut output) = (vec![1u32; 1 << 16], vec![0u32; 1 << 16]);
        if control.rank() == 1 {
            control.barrier().unwrap();
            for comm in [borrowed, buffered, owned] {
                // Rank 0 is in MPI, on another communicator, so its calls go on.
                comm.all_reduce(&input, &mut output, Sum).unwrap();
                assert!(output.iter().all(|&sum| sum == 2), "the input as it was at the call");
            }
            return end_together(&control);
        }

        let error = borrowed.run(Call::all_reduce(&input, &mut output, Sum).timeout(SHORT));
        assert_eq!(error.as_ref().unwrap_err().result(), WorkResult::Timeout);
        assert_eq!(borrowed.barrier(), error, "later calls fail with the first cause");

        let mut buffer = buffered.alloc::<u32>(input.len()).unwrap();
        buffered.run(Call::all_reduce(&input, &mut buffer, Sum).timeout(SHORT)).unwrap_err();
        assert!(buffer.as_slice().is_none() && buffer.as_mut_slice().is_none());
        assert!(buffer.to_vec().is_err() && buffer.upload(0, &[1]).is_err());
        assert!(control.send(&buffer, 1).is_err());

        let work = owned.start((input.clone(), output.clone()), |(input, output)| {
            Call::all_reduce(input, output, Sum).timeout(SHORT)
        });
        assert_eq!(work.wait().unwrap_err().kind(), ErrorKind::Timeout);

        drop((buffer, borrowed, buffered, owned));
        input.fill(50);
        // The allocator would hand out again whatever had been freed.
        let fresh = vec![vec![7u32; 1 << 16]; 16];
        control.barrier().unwrap();
        end_together(&control);
        assert!(output.iter().all(|&value| value == 0));
        assert!(fresh.concat().iter().all(|&value| value == 7));
    });
}

#[test]
fn the_watchdog_reports_a_blocking_call_that_cannot_return() {
    on_ranks(2, || {
        let control = world();
        let error = builder().blocking_mpi(control.rank() == 1).connect().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        let comm = builder().blocking_mpi(true).timeout(SHORT).connect().unwrap();
        let dir = comm.profiler().config().dir.clone().unwrap();
        let is_dump = |file: std::fs::DirEntry| file.path().extension() == Some("dump".as_ref());
        while comm.rank() == 1 && !dir.read_dir().unwrap().flatten().any(is_dump) {
            std::thread::sleep(SHORT / 10);
        }
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            assert_eq!(comm.recorder().failure().unwrap().result(), WorkResult::Timeout);
        }
        end_together(&control);
    });
}

#[test]
fn a_message_of_the_wrong_length_is_a_mismatch() {
    on_ranks(2, || {
        let control = world();
        for sent in [3, 5] {
            let (comm, mut room) = (world(), [0u32; 4]);
            if comm.rank() == 0 {
                comm.send(&vec![1u32; sent], 1).unwrap();
            } else {
                assert_eq!(comm.recv(&mut room, 0).unwrap_err().kind(), ErrorKind::Mismatch);
                assert_eq!(room, [0; 4]);
            }
        }
        end_together(&control);
    });
}

#[test]
fn a_collective_that_mpi_finds_too_long_is_an_error_and_no_abort() {
    on_ranks(2, || {
        let (control, comm) = (world(), world());
        let mut data = vec![0u32; 8 >> comm.rank()];
        let outcome = comm.broadcast(InPlace, &mut data, 0);
        if comm.rank() == 1 {
            assert_eq!(outcome.unwrap_err().result(), WorkResult::CommError);
        }
        end_together(&control);
    });
}

#[test]
fn a_receive_names_its_absent_peer_and_connecting_times_out() {
    on_ranks(2, || {
        let (control, comm) = (world(), world());
        if comm.rank() == 0 {
            let error = comm.run(Call::recv(&mut [0u8], 1).timeout(SHORT)).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]));
            let error = builder().connect_timeout(SHORT).connect().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout);
        }
        end_together(&control);
    });
}
