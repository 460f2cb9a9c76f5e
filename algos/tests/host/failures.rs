//! Mismatches, absent ranks and aborts, among threads.

use std::thread;

use collscope_algos::ReduceOp::{Max, Sum};
use collscope_algos::{Algo, Call, CallGroup, Comm, Error, ErrorKind, InPlace, WorkResult};

use crate::support::{BRIEF, assert_says, builder, on_each, world};

/// Every rank must fail with one error, and then go on failing with it.
fn common_error(comms: &[Comm], rank: impl Fn(&Comm) -> Result<(), Error> + Sync) -> Error {
    let errors = on_each(comms, |comm| {
        let error = rank(comm).unwrap_err();
        assert_eq!(comm.barrier().as_ref(), Err(&error));
        assert_eq!(comm.send(&[1u8], 0).as_ref(), Err(&error));
        assert_eq!(comm.split("", Some(0), 0).unwrap_err(), error);
        error
    });
    assert!(errors.iter().all(|error| *error == errors[0]), "{errors:?}");
    errors[0].clone()
}

#[test]
fn every_kind_of_disagreement_names_both_sides() {
    type Odd = fn(&Comm) -> Result<(), Error>;
    let odd_calls: [(Odd, &str); 8] = [
        (|c| c.all_reduce(InPlace, &mut [1f32; 9], Sum), "allreduce(9 f32, sum, direct)"),
        (|c| c.all_reduce(InPlace, &mut [0f32; 0], Sum), "allreduce(0 f32, sum, direct)"),
        (|c| c.all_reduce(InPlace, &mut [1i32; 8], Sum), "allreduce(8 i32, sum, direct)"),
        (|c| c.all_reduce(InPlace, &mut [1f32; 8], Max), "allreduce(8 f32, max, direct)"),
        (|c| c.run(Call::all_reduce(InPlace, &mut [1f32; 8], Sum).algo(Algo::Ring)), "sum, ring)"),
        (|c| c.broadcast(InPlace, &mut [1f32; 8], 2), "broadcast(8 f32, root 2, direct)"),
        (|c| c.barrier(), "rank 2 called barrier"),
        (|c| c.split("", None, 0).map(drop), "rank 2 called split"),
    ];
    for (index, (odd_call, text)) in odd_calls.into_iter().enumerate() {
        let comms = builder().assume_a_cpu_each(index % 2 == 0).connect_threads(3).unwrap();
        let error = common_error(&comms, |comm| {
            comm.barrier().unwrap();
            let mut output = [0f32; 8];
            let result = if comm.rank() == 2 {
                odd_call(comm)
            } else {
                comm.all_reduce(&[1f32; 8], &mut output, Sum)
            };
            assert_eq!(output, [0.0; 8]);
            result
        });
        assert_eq!((error.kind(), error.result()), (ErrorKind::Mismatch, WorkResult::CommError));
        assert!(error.ranks().len() >= 2 && error.ranks().contains(&2));
        assert_says(error, &["collective #1 on \"world\"", "allreduce(8 f32, sum, direct)", text]);
    }
}

#[test]
fn two_roots_of_a_broadcast_both_fail() {
    let error = common_error(&world(2), |comm| comm.broadcast(InPlace, &mut [1u8], comm.rank()));
    assert_says(
        error,
        &["rank 0 called broadcast(1 u8, root 0", "rank 1 called broadcast(1 u8, root 1"],
    );
}

#[test]
fn a_mismatch_does_not_wait_for_absent_ranks() {
    let comms = world(4);
    let works = [1, 3].map(|rank| {
        comms[rank].start(vec![0u8; rank], |data| Call::all_reduce(InPlace, data, Sum))
    });
    let [first, second] = works.map(|work| work.wait().unwrap_err());
    assert_eq!((first.kind(), first.ranks()), (ErrorKind::Mismatch, &[1, 3][..]));
    assert_eq!((second, comms[0].barrier().unwrap_err()), (first.clone(), first));
}

#[test]
fn an_uneven_exchange_names_the_pair_although_the_totals_balance() {
    let error = common_error(&world(2), |comm| {
        let (sends, receives) = ([1, 3], [1, 3]);
        comm.all_to_all_v(&[0i32; 4], &sends, &mut [0i32; 4], &receives)
    });
    assert_says(error, &["rank 0 sends 3 i32 to rank 1, which expects 1"]);
}

#[test]
fn a_message_of_the_wrong_size_fails_sender_and_receiver() {
    let error = common_error(&world(2), |comm| match comm.rank() {
        0 => comm.send(&[1u32; 3], 1),
        _ => comm.recv(&mut [0u32; 2], 0),
    });
    assert_says(error, &["rank 0 sends 3 u32; rank 1 expects 2 u32"]);
}

#[test]
fn a_call_refused_on_one_rank_is_never_paired_with_its_next() {
    let error = common_error(&world(2), |comm| {
        if comm.rank() == 1 {
            let refused = comm.all_reduce(&[1u8; 2], &mut [0u8; 3], Sum).unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::InvalidArgument);
        }
        comm.all_reduce(&[1u8; 2], &mut [0u8; 2], Sum)
    });
    assert_says(error, &["with bad arguments", "on rank 1", "output has 3 elements, expected 2"]);
}

#[test]
fn an_error_spares_earlier_ops_that_can_finish() {
    // Ranks 0 and 1 are through with the broadcast, and disagree, while rank 2 still copies.
    for _ in 0..10 {
        let error = common_error(&world(3), |comm| {
            let mut data = vec![comm.rank() + 7; 100_000];
            comm.run(Call::broadcast(InPlace, &mut data, 0)).unwrap();
            assert!(data == vec![7; 100_000]);
            comm.all_reduce(InPlace, &mut data[..comm.rank() as usize], Sum)
        });
        assert_eq!(error.kind(), ErrorKind::Mismatch);
    }
}

#[test]
fn an_earlier_send_survives_a_later_mismatch() {
    let comms = world(3);
    let send = comms[0].start([9u8], |data| Call::send(data, 2));
    let works = [0, 1].map(|rank| {
        comms[rank].start(vec![0u8; rank], |data| Call::all_reduce(InPlace, data, Sum))
    });
    assert!(works.into_iter().all(|work| work.wait().is_err()));
    assert_eq!(send.wait_for(BRIEF), None);
    let mut got = [0u8];
    comms[2].recv(&mut got, 0).unwrap();
    assert_eq!((got, send.wait()), ([9], Ok([9])));
}

#[test]
fn a_later_ops_timeout_spares_an_earlier_op() {
    let comms = world(2);
    let first = comms[0].start((), |()| Call::barrier());
    let error = comms[0].run(Call::barrier().timeout(BRIEF)).unwrap_err();
    assert_eq!((comms[1].barrier(), first.wait()), (Ok(()), Ok(())));
    assert_eq!(comms[1].barrier(), Err(error));
}

#[test]
fn absent_ranks_are_named_in_a_timeout_and_told_when_they_come() {
    let comms = world(4);
    let error = common_error(&comms[..2], |comm| comm.run(Call::barrier().timeout(BRIEF)));
    assert_eq!((error.result(), error.ranks()), (WorkResult::Timeout, &[2, 3][..]));
    assert_says(
        &error,
        &["barrier #0 on \"world\" timed out after 300 ms: ranks 2-3 never called it"],
    );
    assert_eq!(comms[3].barrier(), Err(error));
}

#[test]
fn sending_before_receiving_on_both_sides_is_a_timeout() {
    let error = common_error(&world(2), |comm| {
        comm.run(Call::send(&[1u8], 1 - comm.rank()).timeout(BRIEF))
    });
    assert_says(error, &["send #0", "never called recv"]);
}

#[test]
fn a_dropped_communicator_releases_a_chain_of_waiters() {
    let mut comms = world(4);
    comms.pop();
    let error = common_error(&comms, |comm| comm.recv(&mut [0u8], comm.rank() + 1));
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[3][..]));
    assert_says(error, &["rank 3 closed the communicator"]);
}

#[test]
fn a_failure_on_one_communicator_spares_the_rest_of_a_group() {
    let mut broken = world(3);
    broken.pop();
    on_each(&world(2), |comm| {
        let mut sum = [1u8];
        let group = CallGroup::new().with(&broken[comm.rank() as usize], Call::barrier());
        let result = group.with(comm, Call::all_reduce(InPlace, &mut sum, Sum)).run();
        assert_eq!(
            (result.unwrap_err().kind(), sum, comm.barrier()),
            (ErrorKind::PeerLost, [2], Ok(()))
        );
    });
}

#[test]
fn abort_releases_every_rank_from_another_thread() {
    let comms = world(3);
    thread::scope(|scope| {
        let waiters = scope.spawn(|| common_error(&comms[..2], Comm::barrier));
        comms[0].abort("out of patience");
        let error = waiters.join().unwrap();
        assert_eq!(error.kind(), ErrorKind::Aborted);
        assert_says(error, &["rank 0 aborted the communicator: out of patience"]);
    });
}

#[test]
fn a_shared_buffer_keeps_its_contents_and_its_use_after_a_failed_op() {
    on_each(&world(2), |comm| {
        let doomed = comm.split("doomed", Some(0), 0).unwrap().unwrap();
        let mut buffer = comm.alloc::<u32>(5000).unwrap();
        buffer.as_mut_slice().unwrap().fill(4);
        doomed.all_reduce(InPlace, &mut buffer, [Sum, Max][comm.rank() as usize]).unwrap_err();
        comm.all_reduce(InPlace, &mut buffer, Sum).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), vec![8; 5000]);
    });
}

#[test]
fn an_error_gives_the_global_rank_where_that_differs() {
    on_each(&world(3), |world| {
        let reversed = world.split("dp", Some(0), -i64::from(world.rank())).unwrap().unwrap();
        if world.rank() != 0 {
            let error = reversed.run(Call::barrier().timeout(BRIEF)).unwrap_err();
            assert_says(&error, &["never called it", "its rank 2 is global 0"]);
        }
        world.barrier().unwrap();
    });
}
