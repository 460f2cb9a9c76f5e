//! Asynchronous calls.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use collscope_algos::{Call, Comm, ErrorKind, InPlace, ReduceOp::Sum, Work, WorkResult};

use crate::support::{BRIEF, PATIENT, on_each, world};

fn start_sum(comm: &Comm, data: Vec<u32>) -> Work<Vec<u32>> {
    comm.start(data, |data| Call::all_reduce(InPlace, data, Sum))
}

#[test]
fn work_is_pending_until_the_peer_comes() {
    let comms = world(2);
    let first = start_sum(&comms[0], vec![1; 10]);
    assert_eq!((first.wait_for(Duration::from_millis(20)), first.result()), (None, None));
    let second = start_sum(&comms[1], vec![2; 10]);
    assert_eq!(first.wait_for(Duration::MAX), Some(WorkResult::Success));
    assert_eq!((first.wait().unwrap(), second.wait().unwrap()), (vec![3; 10], vec![3; 10]));
}

#[test]
fn work_wakes_the_task_that_awaits_it() {
    struct Signal(mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let (comms, (sender, woken)) = (world(2), mpsc::channel());
    let waker = Waker::from(Arc::new(Signal(sender)));
    let work = comms[0].start((vec![1u8], [0u8; 2]), |(own, all)| Call::all_gather(own, all));
    let mut task = pin!(async { work.await.unwrap().1 });
    assert!(task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    comms[1].all_gather(&[2u8], &mut [0u8; 2]).unwrap();
    woken.recv_timeout(PATIENT).unwrap();
    assert_eq!(task.poll(&mut Context::from_waker(&waker)), Poll::Ready([1, 2]));
}

#[test]
fn started_and_blocking_calls_keep_their_order() {
    on_each(&world(3), |comm| {
        let mut works = Vec::new();
        for round in 0..60 {
            let mut data = vec![round; round as usize * 500];
            if (round + comm.rank()) % 4 == 0 {
                comm.all_reduce(InPlace, &mut data, Sum).unwrap();
                assert!(data.iter().all(|&sum| sum == 3 * round));
            } else {
                works.push((round, start_sum(comm, data)));
            }
        }
        comm.synchronize().unwrap();
        for (round, work) in works.into_iter().rev() {
            assert_eq!(work.result(), Some(WorkResult::Success));
            assert!(work.wait().unwrap() == vec![3 * round; round as usize * 500]);
        }
    });
}

#[test]
fn started_sends_and_receives_do_not_block_each_other() {
    on_each(&world(2), |comm| {
        let peer = 1 - comm.rank();
        let send = comm.start(vec![comm.rank(); 100_000], |data| Call::send(data, peer));
        let recv = comm.start(comm.alloc::<u32>(100_000).unwrap(), |data| Call::recv(data, peer));
        assert!(recv.wait().unwrap().to_vec().unwrap() == vec![peer; 100_000]);
        send.wait().unwrap();
    });
}

#[test]
fn a_dropped_work_keeps_its_buffers_until_the_op_ends() {
    let (comms, token) = (world(2), Arc::new(()));
    drop(comms[0].start((vec![5u32; 1000], token.clone()), |(data, _)| Call::send(data, 1)));
    assert_eq!(Arc::strong_count(&token), 2);
    let mut got = vec![0u32; 1000];
    comms[1].recv(&mut got, 0).unwrap();
    comms[0].synchronize().unwrap();
    assert_eq!((got, Arc::strong_count(&token)), (vec![5; 1000], 1));
}

#[test]
fn dropping_a_communicator_lets_its_work_finish() {
    let mut comms = world(2);
    let works = [0, 1].map(|rank| start_sum(&comms[rank], vec![1; 200_000]));
    comms.clear();
    assert!(works.into_iter().all(|work| work.wait().unwrap() == vec![2; 200_000]));
}

#[test]
fn work_that_times_out_fails_the_work_behind_it() {
    let comms = world(2);
    let first = comms[0].start((), |()| Call::barrier().timeout(BRIEF));
    let second = comms[0].start((), |()| Call::barrier());
    assert_eq!(first.wait_for(PATIENT), Some(WorkResult::Timeout));
    let error = first.wait().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]));
    assert_eq!(second.wait(), Err(error.clone()));
    assert_eq!(comms[0].synchronize(), Err(error));
}
