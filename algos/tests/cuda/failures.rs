//! On `cuda`, a fault ends every rank's call with its cause, and the kernels leave the GPU.

use std::os::unix::process::ExitStatusExt;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use collscope_algos::{Algo, Backend, Buffer, Call, Comm, DType, Error, ErrorKind, InPlace};
use collscope_algos::{ReduceOp, WorkResult};

use crate::device::{self, Graph, Spinner};
use crate::standin;
use crate::support::{Job, each_rank, gpu, in_processes, results};

const SHORT: Duration = Duration::from_millis(300);

fn sum(values: &mut Buffer<i32>, count: usize) -> Call<'_> {
    Call::all_reduce(InPlace, values.output().slice(0..count), ReduceOp::Sum)
}

fn finish(comm: &Comm, call: Call<'_>) -> Result<(), Error> {
    comm.run(call).and_then(|()| comm.synchronize())
}

fn assert_released(comm: &Comm) {
    let (_inside, since) = (device::enter(), Instant::now());
    device::stream_of(comm.stream().unwrap()).synchronize().unwrap();
    assert!(since.elapsed() < Duration::from_secs(20));
}

#[test]
fn a_mismatch_names_both_sides_and_spares_the_op_before() {
    let _gpu = gpu();
    type Odd = for<'a> fn(&'a mut Buffer<i32>) -> Call<'a>;
    let differences: [(&str, Odd); 6] = [
        ("allreduce(100000 i32", |values| sum(values, 100_000)),
        ("allreduce(96 f32", |it| {
            Call::all_reduce(InPlace, it.output().slice(0..96).cast(DType::F32), ReduceOp::Sum)
        }),
        ("max", |it| Call::all_reduce(InPlace, it.output().slice(0..96), ReduceOp::Max)),
        ("ring", |values| sum(values, 96).algo(Algo::Ring)),
        ("allgather", |values| Call::all_gather(InPlace, values.output().slice(0..96))),
        ("root 1", |values| Call::broadcast(InPlace, values.output().slice(0..96), 1)),
    ];
    for (text, odd) in differences {
        let job = Job::new(Backend::Cuda, 3);
        let errors = each_rank(job.connect(), |comm| {
            let mut values = comm.alloc::<i32>(100_000).unwrap();
            let before =
                comm.start(vec![1; 30_000], |it| Call::all_reduce(InPlace, it, ReduceOp::Sum));
            let call = if comm.rank() == 1 { odd(&mut values) } else { sum(&mut values, 96) };
            let error = finish(&comm, call).unwrap_err();
            assert_eq!(before.wait().unwrap(), [3; 30_000]);
            assert_eq!(comm.barrier(), Err(error.clone()), "later calls fail at once");
            assert_released(&comm);
            error
        });
        let message = errors[0].to_string();
        assert!(errors.iter().all(|error| *error == errors[0]), "{errors:?}");
        assert_eq!((errors[0].kind(), errors[0].ranks().len()), (ErrorKind::Mismatch, 2));
        assert!(message.contains("#1 ") && message.contains("rank 1 called"), "{message}");
        assert!(
            message.contains(text) && message.contains("allreduce(96 i32, sum, direct)"),
            "{message}"
        );
        let each = [WorkResult::Success, WorkResult::CommError, WorkResult::CommError].map(Some);
        assert_eq!(results(&job), [each; 3]);
    }
}

#[test]
fn a_call_that_all_refuse_is_harmless_and_one_that_one_refuses_is_a_mismatch() {
    let _gpu = gpu();
    let checked = Barrier::new(2);
    each_rank(Job::new(Backend::Cuda, 2).connect(), |comm| {
        let (input, mut output) = ([1; 4], [0; 4]);
        let refused = comm.all_reduce(&input, &mut output[..3], ReduceOp::Sum).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidArgument);
        comm.all_reduce(&input, &mut output, ReduceOp::Sum).unwrap();
        assert_eq!(output, [2; 4]);
        assert!(comm.recorder().failure().is_none(), "the watchdog would abort the communicator");
        checked.wait();

        let length = 3 + comm.rank() as usize;
        comm.all_reduce(&input, &mut output[..length], ReduceOp::Sum).unwrap_err();
        let error = comm.synchronize().unwrap_err();
        assert!(error.to_string().contains("with bad arguments"), "{error}");
    });
}

#[test]
fn an_absent_rank_is_named_in_a_timeout_with_or_without_the_profiler() {
    let _gpu = gpu();
    for job in [Job::new(Backend::Cuda, 3), Job::new(Backend::Cuda, 3).unprofiled()] {
        let (ready, given_up) = (Barrier::new(3), Barrier::new(3));
        each_rank(job.connect(), |comm| {
            let mut values = comm.alloc::<i32>(100_000).unwrap();
            values.upload(0, &[7; 100_000]).unwrap();
            ready.wait();
            if comm.rank() != 1 {
                let error =
                    finish(&comm, sum(&mut values, 100_000).timeout(SHORT * 2)).unwrap_err();
                assert_eq!(
                    (error.result(), error.ranks()),
                    (WorkResult::Timeout, &[1][..]),
                    "{error}"
                );
                assert_released(&comm);
            }
            given_up.wait();
            assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Timeout);
            assert!(
                values.to_vec().is_err() || comm.rank() == 1,
                "a failed op's output was given out"
            );
        });
    }
}

#[test]
fn a_rank_whose_stream_is_held_up_times_out_and_touches_nothing_afterwards() {
    let _gpu = gpu();
    let (spinner, given_up) = (Spinner::get(), Barrier::new(2));
    each_rank(Job::new(Backend::Cuda, 2).connect(), |comm| {
        let mut values = comm.alloc::<i32>(100_000).unwrap();
        values.upload(0, &[7; 100_000]).unwrap();
        let stream = device::stream_of(comm.stream().unwrap());
        let gate = (comm.rank() == 1).then(|| spinner.block(stream));
        let error = finish(&comm, sum(&mut values, 100_000).timeout(SHORT)).unwrap_err();
        assert_eq!((error.result(), error.ranks()), (WorkResult::Timeout, &[1][..]), "{error}");
        if gate.is_none() {
            assert_released(&comm);
        }
        given_up.wait();
        drop(gate);
        assert_released(&comm);
        given_up.wait();
        assert!(device::read::<i32>(values.address(), 100_000).iter().all(|&value| value == 7));
    });
}

#[test]
fn abort_releases_a_stuck_kernel_and_ends_its_work() {
    let _gpu = gpu();
    let comms = Job::new(Backend::Cuda, 2).connect();
    let work = comms[0].start(vec![1], |values| Call::all_reduce(InPlace, values, ReduceOp::Sum));
    assert_eq!(work.wait_for(Duration::from_millis(50)), None);
    comms[1].abort("enough");
    let error = work.wait().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[1][..]), "{error}");
    assert_released(&comms[0]);
}

#[test]
fn a_dropped_work_may_own_the_communicator() {
    let _gpu = gpu();
    let mut comms = Job::new(Backend::Cuda, 2).connect();
    let (peer, comm) = (comms.pop().unwrap(), std::sync::Arc::new(comms.pop().unwrap()));
    drop(comm.start(comm.clone(), |_| Call::barrier()));
    let later = comm.start((), |()| Call::barrier());
    drop(comm);
    for _ in 0..2 {
        finish(&peer, Call::barrier()).unwrap();
    }
    assert_eq!(later.wait_for(Duration::from_secs(60)), Some(WorkResult::Success));
    assert_eq!(finish(&peer, Call::barrier()).unwrap_err().kind(), ErrorKind::PeerLost);
}

#[test]
fn a_rank_that_leaves_fails_the_next_op_but_not_the_last() {
    let _gpu = gpu();
    each_rank(Job::new(Backend::Cuda, 3).connect(), |comm| {
        let mut values = comm.alloc::<i32>(50_000).unwrap();
        finish(&comm, sum(&mut values, 50_000).algo(Algo::Ring)).unwrap_or_else(|error| {
            // The other rank may have found out already, about the op after this one.
            assert_eq!(error.kind(), ErrorKind::PeerLost);
        });
        if comm.rank() != 2 {
            let error = finish(&comm, sum(&mut values, 50_000)).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[2][..]), "{error}");
        }
    });
}

#[test]
fn a_killed_rank_fails_its_peers_long_before_the_timeout() {
    let name = "failures::a_killed_rank_fails_its_peers_long_before_the_timeout";
    let statuses = in_processes(name, 3, |job| {
        let comm = job.connect_rank("world");
        let mut values = comm.alloc::<i32>(50_000).unwrap();
        comm.run(sum(&mut values, 50_000)).unwrap();
        if comm.rank() == 1 {
            comm.synchronize().unwrap();
            // SAFETY: it has no preconditions.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        let error = finish(&comm, sum(&mut values, 50_000)).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[1][..]), "{error}");
    });
    let ends: Vec<_> = statuses.iter().map(|status| (status.code(), status.signal())).collect();
    assert_eq!(ends, [(Some(0), None), (None, Some(libc::SIGKILL)), (Some(0), None)]);
}

#[test]
fn a_replay_that_waits_for_an_absent_rank_times_out() {
    let _gpu = gpu();
    for job in [Job::new(Backend::Cuda, 2), Job::new(Backend::Cuda, 2).unprofiled()] {
        let job = job.timeout(SHORT * 3);
        let comms = job.connect();
        let (_inside, stream) = (device::enter(), device::stream_of(comms[0].stream().unwrap()));
        let graph = Graph::capture(stream, || comms[0].barrier().unwrap());
        graph.launch(stream);
        let error = comms[0].synchronize().unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]), "{error}");
        graph.launch(stream);
        assert_released(&comms[0]);
    }
}

#[test]
fn a_replay_that_overlaps_another_op_is_an_error() {
    let _gpu = gpu();
    let comms = Job::new(Backend::Cuda, 2).connect();
    let _inside = device::enter();
    let stream = device::stream_of(comms[0].stream().unwrap());
    let graph = Graph::capture(stream, || comms[0].barrier().unwrap());
    let other = collscope_profiler::gpu::driver::Stream::create().unwrap();
    comms[0].barrier().unwrap();
    graph.launch(other);
    let error = comms[0].synchronize().unwrap_err();
    assert!(error.to_string().contains("two collectives"), "{error}");
    other.synchronize().unwrap();
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn a_failed_launch_reaches_the_peers_and_spares_the_op_before() {
    let _gpu = gpu();
    let driver = standin::required();
    let comms = Job::new(Backend::Cuda, 2).unprofiled().connect();
    let start =
        |comm: &Comm| comm.start(vec![1], |it| Call::all_reduce(InPlace, it, ReduceOp::Sum));
    let first = start(&comms[0]);
    driver.fail_next(c"cuLaunchKernel", 2);
    let error = comms[0].barrier().unwrap_err();
    assert!(
        error.to_string().contains("cuLaunchKernel failed with CUDA_ERROR_OUT_OF_MEMORY"),
        "{error}"
    );
    assert_eq!([start(&comms[1]), first].map(|work| work.wait().unwrap()), [[2], [2]]);
    assert_eq!(start(&comms[1]).wait(), Err(error));
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn a_fault_on_the_gpu_is_an_error_not_a_timeout() {
    let _gpu = gpu();
    let driver = standin::required();
    let job = Job::new(Backend::Cuda, 2);
    let comms = job.connect();
    comms[0].barrier().unwrap();
    driver.break_device(0, 700);
    let error = comms[0].synchronize().unwrap_err();
    drop(comms);
    driver.break_device(0, 0);
    assert!(error.to_string().contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{error}");
    assert_eq!(results(&job)[0], [Some(WorkResult::CommError)]);
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn a_fault_on_the_gpu_ends_an_op_although_a_peer_failed_first() {
    let _gpu = gpu();
    let (driver, spinner) = (standin::required(), Spinner::get());
    let job = Job::new(Backend::Cuda, 2);
    let comms = job.connect();
    // The kernel never starts, so it cannot be seen to wait for the failed peer.
    let gate = spinner.block(device::stream_of(comms[0].stream().unwrap()));
    let work = comms[0].start((), |()| Call::barrier());
    comms[1].abort("enough");
    driver.break_device(0, 700);
    let error = work.wait().unwrap_err();
    drop(comms);
    driver.break_device(0, 0);
    drop(gate);
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[1][..]), "{error}");
    assert_eq!(results(&job)[0], [Some(WorkResult::CommError)]);
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn a_driver_error_while_connecting_fails_every_rank_and_running_out_of_memory_does_not() {
    let _gpu = gpu();
    let driver = standin::required();
    let job = Job::new(Backend::Cuda, 2);
    for function in [c"cuMemAlloc_v2", c"cuStreamCreate", c"cuEventCreate", c"cuMemsetD8Async"] {
        driver.fail_next(function, 2);
        let error = job.builder().connect_threads(2).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::System, "{function:?}: {error}");
    }
    each_rank(job.connect(), |comm| {
        let error = comm.alloc::<u8>(1 << (comm.rank() * 40)).unwrap_err();
        assert!(error.to_string().contains("allocate"), "{error}");
        finish(&comm, sum(&mut comm.alloc(10).unwrap(), 10)).unwrap();
    });
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn an_error_that_cuda_12_0_does_not_know_is_reported_by_its_number() {
    let _gpu = gpu();
    standin::required().fail_next(c"cuStreamCreate", 226);
    let error = Job::new(Backend::Cuda, 1).builder().connect_threads(1).unwrap_err();
    assert!(error.to_string().contains("cuStreamCreate failed with error 226"), "{error}");
}

#[test]
fn impossible_layouts_are_refused() {
    let _gpu = gpu();
    let builder = || Job::new(Backend::Cuda, 1).builder();
    assert_eq!(builder().connect_threads(9).unwrap_err().kind(), ErrorKind::Unsupported);
    let error = builder().device(99).connect_threads(1).unwrap_err();
    assert!(error.to_string().contains("no device 99"), "{error}");
    let error = builder().rank(0, 2).connect_timeout(SHORT).connect().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
}
