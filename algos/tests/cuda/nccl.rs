//! The `nccl` backend.

use std::time::Duration;

use collscope_algos::{Algo, Backend, Call, CallGroup, Comm, DType, ErrorKind, InPlace, OpKind};
use collscope_algos::{ReduceOp, WorkResult};
use collscope_model::Timer;
use collscope_profiler::gpu::driver::Context;

use crate::collectives::{Case, Checker, PLAIN};
use crate::device::{self, Graph};
use crate::standin;
use crate::support::{Job, Placement, each_rank, eventually, gpu, in_processes, results, samples};

/// NCCL wants a GPU for each rank, so a real machine may allow fewer than `wanted`.
fn job(wanted: u32) -> Job {
    let gpus = Backend::Nccl.gpus().unwrap();
    let size = if standin::get().is_some() { wanted } else { wanted.min(gpus) };
    Job::new(Backend::Nccl, size).placed(Placement::Spread)
}

/// Ranks as processes, of which the real NCCL takes any number on one GPU.
fn in_nccl_processes(test: &str, size: u32, body: impl FnOnce(Job)) {
    let statuses = in_processes(&format!("nccl::{test}"), size, |job| {
        let folder = job.shared_folder();
        body(job.on(Backend::Nccl).set("rendezvous_dir", folder.to_str().unwrap()));
    });
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
}

fn check_collectives(comm: &Comm) {
    let mut checker = Checker::new(comm, comm, 1 << 16);
    for kind in [OpKind::AllReduce, OpKind::AllGather, OpKind::ReduceScatter, OpKind::Broadcast] {
        let case = Case { kind, algo: Algo::Native, ..PLAIN };
        checker.check(case);
        checker.check(Case { dtype: DType::I64, reduction: ReduceOp::Min, in_place: true, ..case });
        checker.check(Case { count: 0, ..case });
    }
}

fn check_parts(comm: &Comm) {
    let (rank, size, root) = (comm.rank(), comm.size(), comm.size() - 1);
    let per_rank = |value: &dyn Fn(u32) -> u32| (0..size).map(value).collect::<Vec<_>>();
    let (mut one, mut all) = ([0], per_rank(&|_| 99));
    comm.reduce(&[rank + 1], &mut one, ReduceOp::Sum, root).unwrap();
    comm.gather(&[rank], &mut all, root).unwrap();
    if rank == root {
        assert_eq!((one, &all), ([size * (size + 1) / 2], &per_rank(&|peer| peer)));
    }
    comm.scatter(&per_rank(&|peer| 5 + peer), &mut one, root).unwrap();
    assert_eq!(one, [5 + rank]);
    comm.all_to_all(&per_rank(&|peer| 10 * rank + peer), &mut all).unwrap();
    assert_eq!(all, per_rank(&|peer| 10 * peer + rank));

    let sent = vec![rank as usize + 1; size as usize];
    let received: Vec<_> = (1..=size as usize).collect();
    let wanted: Vec<_> = (0..size).flat_map(|peer| vec![peer; peer as usize + 1]).collect();
    let mut parts = vec![99; wanted.len()];
    comm.all_to_all_v(&vec![rank; sent.iter().sum()], &sent, &mut parts, &received).unwrap();
    assert_eq!(parts, wanted);

    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (own, mut total) = ([rank], [1]);
    let group = CallGroup::new().with(comm, Call::recv(&mut one, previous));
    let group = group.with(comm, Call::all_reduce(InPlace, &mut total, ReduceOp::Sum));
    group.with(comm, Call::send(&own, next)).run().unwrap();
    assert_eq!((one, total), ([previous], [size]));
    comm.all_gather(&own, &mut [0; 7]).unwrap_err();
    assert!(comm.recorder().failure().is_none(), "a refused call leaves it usable");
    comm.barrier().unwrap();
    comm.synchronize().unwrap();
}

/// Returns the ids of the communicator and of one part.
fn check_splits(comm: &Comm) -> [u64; 2] {
    let reversed = comm.split("reversed", Some(u32::MAX), -(i64::from(comm.rank()) << 40));
    let (reversed, mut ranks) = (reversed.unwrap().unwrap(), vec![0; comm.size() as usize]);
    reversed.all_gather(&[comm.rank()], &mut ranks).unwrap();
    assert_eq!(ranks, (0..comm.size()).rev().collect::<Vec<_>>());
    let alone = comm.split("alone", (comm.rank() == 0).then_some(0), 0).unwrap();
    assert_eq!(alone.map(|alone| alone.size()), (comm.rank() == 0).then_some(1));
    [comm.id(), reversed.id()]
}

#[test]
fn nccls_own_collectives_match_the_reference_and_are_timed_by_events() {
    let _gpu = gpu();
    let job = job(2);
    each_rank(job.connect(), |comm| check_collectives(&comm));
    let samples = samples(&job.profiler);
    assert_eq!(samples.len() as u32, 12 * job.size);
    assert!(samples.iter().all(|sample| sample.timer == Timer::GpuEvents));
}

#[test]
fn rooted_ops_all_to_alls_and_groups_deliver_each_part() {
    let _gpu = gpu();
    each_rank(job(2).connect(), |comm| check_parts(&comm));
}

#[test]
fn a_split_orders_its_ranks_by_key_and_has_an_id_of_its_own() {
    let _gpu = gpu();
    let ids = each_rank(job(2).connect(), |comm| check_splits(&comm));
    assert!(ids[0][0] != ids[0][1] && ids.iter().all(|own| *own == ids[0]), "{ids:?}");
}

#[test]
fn processes_run_every_op() {
    in_nccl_processes("processes_run_every_op", 2, |job| {
        let comm = job.connect_rank("world");
        check_collectives(&comm);
        check_parts(&comm);
        check_splits(&comm);
        let _inside = Context::primary(comm.device().unwrap() as _).unwrap().enter().unwrap();
        let stream = device::stream_of(comm.stream().unwrap());
        let mut doubled = comm.alloc::<i32>(64).unwrap();
        doubled.upload(0, &[1; 64]).unwrap();
        let double = || comm.all_reduce(InPlace, &mut doubled, ReduceOp::Sum).unwrap();
        let graph = Graph::capture(stream, double);
        (0..5).for_each(|_| graph.launch(stream));
        assert_eq!(doubled.to_vec().unwrap(), [32; 64]);
    });
}

#[test]
fn replays_of_nccl_calls_are_recorded() {
    let _gpu = gpu();
    let job = job(1).weight(5);
    each_rank(job.connect(), |comm| {
        let (_inside, stream) = (device::enter(), device::stream_of(comm.stream().unwrap()));
        let [mut input, mut output] = [(); 2].map(|()| comm.alloc::<i32>(64).unwrap());
        let reduce = || comm.all_reduce(&input, &mut output, ReduceOp::Sum).unwrap();
        let graph = Graph::capture(stream, reduce);
        input.upload(0, &[3; 64]).unwrap();
        (0..20).for_each(|_| graph.launch(stream));
        assert_eq!(output.to_vec().unwrap(), [3; 64]);
    });
    let seqs: Vec<_> = samples(&job.profiler).iter().map(|sample| sample.seq).collect();
    assert_eq!(seqs, [0, 5, 10, 15]);
}

#[test]
fn the_unique_id_comes_from_the_caller() {
    let _gpu = gpu();
    let (job, id) = (job(2), Comm::new_nccl_unique_id().unwrap());
    each_rank(job.builder().nccl_unique_id(id).connect_threads(job.size).unwrap(), |comm| {
        let mut total = [1];
        comm.all_reduce(InPlace, &mut total, ReduceOp::Sum).unwrap();
        assert_eq!(total, [comm.size()]);
    });
}

#[test]
fn processes_meet_in_a_folder_that_an_earlier_run_has_littered() {
    in_nccl_processes("processes_meet_in_a_folder_that_an_earlier_run_has_littered", 3, |job| {
        let folder = job.shared_folder();
        for round in 0..3 {
            let (comm, mut total) = (job.connect_rank("world"), [round]);
            comm.all_reduce(InPlace, &mut total, ReduceOp::Sum).unwrap();
            assert_eq!(total, [3 * round]);
            if comm.rank() == 0 && round == 0 {
                // The others are waiting in the folder by now, as rank 0 would find stale ones.
                eventually(|| litter(&folder));
            }
        }
    });
}

/// Plants the id of a run that is over.
fn litter(folder: &std::path::Path) -> bool {
    let store = std::fs::read_dir(folder).unwrap().flatten().find(|it| it.path().is_dir());
    let planted = store.is_some_and(|it| std::fs::write(it.path().join("id"), [1; 144]).is_ok());
    std::thread::sleep(Duration::from_millis(50));
    planted
}

#[test]
fn connecting_times_out_and_names_who_is_missing_where_it_can() {
    let _gpu = gpu();
    let folder = tempfile::tempdir().unwrap();
    let job = job(3).set("rendezvous_dir", folder.path().to_str().unwrap());
    let builder = job.builder().rank(0, 3).connect_timeout(Duration::from_millis(100));
    let error = builder.clone().connect().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1, 2][..]), "{error}");
    let error = builder.nccl_unique_id(Comm::new_nccl_unique_id().unwrap()).connect().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
}

#[test]
fn an_absent_rank_is_a_timeout_and_the_aborted_op_no_success() {
    in_nccl_processes("an_absent_rank_is_a_timeout_and_the_aborted_op_no_success", 2, |job| {
        let comm = job.connect_rank("world");
        comm.all_reduce(InPlace, &mut [1], ReduceOp::Sum).unwrap();
        if comm.rank() == 0 {
            let mut total = [1];
            let call = Call::all_reduce(InPlace, &mut total, ReduceOp::Sum);
            let error = comm.run(call.timeout(Duration::from_millis(200))).unwrap_err();
            assert_eq!((error.result(), total), (WorkResult::Timeout, [1]), "{error}");
            assert_eq!(comm.barrier(), Err(error));
            let (_inside, stream) = (device::enter(), device::stream_of(comm.stream().unwrap()));
            eventually(|| stream.is_idle().unwrap());
            assert!(results(&job)[0].ends_with(&[Some(WorkResult::Timeout); 2]));
        }
        job.barrier("timed-out");
    });
}

#[test]
fn a_call_times_out_while_nccl_connects_to_an_absent_rank() {
    in_nccl_processes("a_call_times_out_while_nccl_connects_to_an_absent_rank", 2, |job| {
        let comm = job.connect_rank("world");
        if comm.rank() == 0 {
            // A peer's first transfer always connects; a collective may reuse a ring.
            let call = Call::send(&[1], 1).timeout(Duration::from_millis(200));
            assert_eq!(comm.run(call).unwrap_err().kind(), ErrorKind::Timeout);
            drop(comm);
        }
        job.barrier("timed-out");
    });
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn a_set_up_that_one_rank_fails_leaves_nothing_running() {
    let _gpu = gpu();
    let nccl = standin::required();
    let before = nccl.live_nccl_comms();
    // This fails one rank's first allgather, which the other has launched or is about to.
    nccl.fail_next_nccl_call(2);
    job(2).builder().connect_timeout(Duration::from_secs(1)).connect_threads(2).unwrap_err();
    assert_eq!(nccl.live_nccl_comms(), before);
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn nccls_errors_are_comm_errors() {
    let _gpu = gpu();
    let nccl = standin::required();
    let job = job(2);
    let comms = job.connect();
    nccl.fail_next_nccl_call(4);
    let error = comms[1].barrier().unwrap_err();
    assert!(error.to_string().contains("barrier: NCCL error 4"), "{error}");

    let work = comms[0].start(vec![1], |it| Call::all_reduce(InPlace, it, ReduceOp::Sum));
    nccl.set_nccl_async_error(6);
    let error = work.wait().unwrap_err();
    nccl.set_nccl_async_error(0);
    assert!(error.to_string().contains("remote process exited"), "{error}");
    drop(comms);
    assert_eq!(results(&job), [[Some(WorkResult::CommError)]; 2]);
}
