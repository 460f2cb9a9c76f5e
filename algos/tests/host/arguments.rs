//! Calls and builders that make no sense.

use std::thread;

use collscope_algos::ReduceOp::Sum;
use collscope_algos::{Algo, Call, CallGroup, DType, Error, ErrorKind, InPlace, OpKind, Output};

use crate::support::{BRIEF, assert_says, builder, on_each, world};

#[test]
fn a_call_that_every_rank_gets_wrong_is_refused_and_the_job_goes_on() {
    on_each(&world(2), |comm| {
        let (three, mut four, mut five) = ([1f32; 3], [0f32; 4], [0f32; 5]);
        let refused = |result: Result<(), Error>, text| {
            let error = result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_says(error, &[text]);
        };
        refused(comm.all_reduce(&three, &mut four, Sum), "output has 4 elements, expected 3");
        refused(comm.all_gather(&three, &mut five), "expected 6 (3 for each of 2 ranks)");
        refused(comm.all_gather(InPlace, &mut five), "5 elements do not divide among 2 ranks");
        refused(comm.reduce_scatter(&three, &mut four, Sum), "input has 3 elements, expected 8");
        refused(comm.all_to_all(&three, &mut [0f32; 3]), "3 elements do not divide");
        refused(
            comm.all_reduce(&three, &mut [0i32; 3], Sum),
            "input is f32, but the output is i32",
        );
        refused(comm.broadcast(InPlace, &mut four, 2), "the root is 2, but the ranks are 0 to 1");
        refused(comm.gather(InPlace, &mut four, u32::MAX), "the root is 4294967295");
        refused(comm.send(&three, 7), "the peer is 7");
        refused(comm.send(InPlace, 0), "cannot be in place");
        refused(comm.all_to_all_v(&three, &[3], &mut four, &[2, 2]), "1 send counts for 2 ranks");
        refused(
            comm.all_to_all_v(&three, &[1, 2], &mut four, &[usize::MAX, 5]),
            "add up to 184467",
        );
        let group = CallGroup::new().with(comm, Call::barrier()).with(comm, Call::send(&three, 9));
        refused(group.run(), "the peer is 9");
        refused(comm.start(three, |data| Call::recv(data, 2)).wait().map(drop), "the peer is 2");

        let mut ranks = [comm.rank() + 1];
        comm.all_reduce(InPlace, &mut ranks, Sum).unwrap();
        assert_eq!((ranks, comm.failure()), ([3], None));
    });
}

#[test]
fn what_the_backend_lacks_is_named() {
    let comm = &world(1)[0];
    let error = comm.run(Call::all_reduce(InPlace, &mut [1u8], Sum).algo(Algo::Bruck)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_says(error, &["no bruck allreduce: it has direct, ring"]);
    let error = comm.all_reduce(InPlace, Output::from(&mut [1u8]).cast(DType::F8E4M3), Sum);
    assert_says(error.unwrap_err(), &["no allreduce of f8e4m3 with sum"]);
    assert!(comm.supports(OpKind::AllGather, DType::F8E4M3, Sum));
    assert!(!comm.supports(OpKind::Other, DType::F32, Sum));
}

#[test]
fn buffers_check_their_bounds() {
    let comm = &world(1)[0];
    assert_says(comm.alloc::<f32>(usize::MAX).unwrap_err(), &["too many"]);
    assert_says(comm.alloc::<u8>(1 << 55).unwrap_err(), &["cannot allocate", "the machine has"]);
    let mut buffer = comm.alloc::<i32>(4).unwrap();
    assert_says(
        buffer.upload(3, &[1, 2]).unwrap_err(),
        &["2 elements at 3 do not fit a buffer of 4"],
    );
    assert!(buffer.download(usize::MAX, &mut [0]).is_err());
    buffer.upload(2, &[1, 2]).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [0, 0, 1, 2]);
}

#[test]
fn impossible_ranks_are_refused_before_connecting() {
    assert_says(builder().rank(2, 2).connect().unwrap_err(), &["no rank 2 among 2"]);
    assert_says(builder().rank(0, 65).connect().unwrap_err(), &["65 ranks", "1 to 64"]);
    assert_says(builder().connect_threads(0).unwrap_err(), &["1 to 64"]);
}

/// Connects each rank and size on a thread, to a rendezvous that only this test uses.
fn connect_all(test: &str, places: &[(u32, u32)], patient: bool) -> Vec<Result<u64, Error>> {
    let mut all = builder().rendezvous(format!("{test}-{}", std::process::id()));
    if !patient {
        all = all.connect_timeout(3 * BRIEF);
    }
    thread::scope(|scope| {
        let spawn = |&(rank, size)| {
            let one = all.clone().rank(rank, size);
            scope.spawn(|| one.connect().map(|comm| comm.id()))
        };
        let threads: Vec<_> = places.iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn connecting_times_out_and_names_who_never_came() {
    let without_0 = thread::spawn(|| connect_all("without-0", &[(1, 2)], false));
    for result in connect_all("without-2", &[(0, 3), (1, 3)], false) {
        let error = result.unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[2][..]));
        assert_says(error, &["connecting \"world\" timed out", "rank 2 never came"]);
    }
    assert_says(without_0.join().unwrap().remove(0).unwrap_err(), &["rank 0 never came"]);
}

#[test]
fn ranks_that_disagree_on_the_size_are_both_told() {
    for result in connect_all("sizes", &[(0, 2), (1, 3)], true) {
        assert_says(result.unwrap_err(), &["rank 0 expects 2 ranks, but rank 1 expects 3"]);
    }
}

#[test]
fn two_of_one_rank_fail_everyone() {
    for result in connect_all("twins", &[(0, 3), (1, 3), (1, 3)], true) {
        assert_says(result.unwrap_err(), &["two of rank 1"]);
    }
}

#[test]
fn a_rendezvous_can_be_used_again_at_once() {
    let ids = on_each(&world(3), |guide| {
        let one = builder().rendezvous(format!("again-{}", guide.id())).rank(guide.rank(), 3);
        (0..10).map(|_| one.clone().connect().unwrap().id()).collect::<Vec<_>>()
    });
    assert!(ids.iter().all(|own| *own == ids[0]));
    assert!(ids[0].windows(2).all(|pair| pair[0] != pair[1]));
}
