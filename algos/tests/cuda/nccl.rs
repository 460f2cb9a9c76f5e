//! The `nccl` backend.

use std::time::Duration;

use collscope_algos::{Algo, Backend, Call, CallGroup, Comm, DType, ErrorKind, InPlace, OpKind};
use collscope_algos::{ReduceOp, WorkResult};
use collscope_model::Timer;

use crate::collectives::{Case, Checker, PLAIN};
use crate::device::{self, Graph};
use crate::standin;
use crate::support::{Job, Placement, each_rank, gpu, in_processes, results, samples};

/// NCCL wants a GPU for each rank, so a real machine may allow fewer than `wanted`.
fn job(wanted: u32) -> Job {
    let gpus = Backend::Nccl.gpus().unwrap();
    let size = if standin::get().is_some() { wanted } else { wanted.min(gpus) };
    Job::new(Backend::Nccl, size).placed(Placement::Spread)
}

#[test]
fn nccls_own_collectives_match_the_reference_and_are_timed_by_events() {
    let _gpu = gpu();
    let job = job(2);
    each_rank(job.connect(), |comm| {
        let mut checker = Checker::new(&comm, &comm, 1 << 16);
        for kind in [OpKind::AllReduce, OpKind::AllGather, OpKind::ReduceScatter, OpKind::Broadcast]
        {
            let case = Case { kind, algo: Algo::Native, ..PLAIN };
            checker.check(case);
            checker.check(Case {
                dtype: DType::I64,
                reduction: ReduceOp::Min,
                in_place: true,
                ..case
            });
            checker.check(Case { count: 0, ..case });
        }
    });
    let samples = samples(&job.profiler);
    assert_eq!(samples.len() as u32, 12 * job.size);
    assert!(samples.iter().all(|sample| sample.timer == Timer::GpuEvents));
}

#[test]
fn rooted_ops_all_to_alls_and_groups_deliver_each_part() {
    let _gpu = gpu();
    each_rank(job(2).connect(), |comm| {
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
        let group = CallGroup::new().with(&comm, Call::recv(&mut one, previous));
        let group = group.with(&comm, Call::all_reduce(InPlace, &mut total, ReduceOp::Sum));
        group.with(&comm, Call::send(&own, next)).run().unwrap();
        assert_eq!((one, total), ([previous], [size]));
        comm.all_gather(&own, &mut [0; 7]).unwrap_err();
        assert!(comm.recorder().failure().is_none(), "a refused call leaves it usable");
        comm.barrier().unwrap();
        comm.synchronize().unwrap();
    });
}

#[test]
fn a_split_orders_its_ranks_by_key_and_has_an_id_of_its_own() {
    let _gpu = gpu();
    let ids = each_rank(job(2).connect(), |comm| {
        let reversed = comm.split("reversed", Some(u32::MAX), -(i64::from(comm.rank()) << 40));
        let (reversed, mut ranks) = (reversed.unwrap().unwrap(), vec![0; comm.size() as usize]);
        reversed.all_gather(&[comm.rank()], &mut ranks).unwrap();
        assert_eq!(ranks, (0..comm.size()).rev().collect::<Vec<_>>());
        let alone = comm.split("alone", (comm.rank() == 0).then_some(0), 0).unwrap();
        assert_eq!(alone.map(|alone| alone.size()), (comm.rank() == 0).then_some(1));
        [comm.id(), reversed.id()]
    });
    assert!(ids[0][0] != ids[0][1] && ids.iter().all(|own| *own == ids[0]), "{ids:?}");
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
    if standin::get().is_none() {
        return;
    }
    let name = "nccl::processes_meet_in_a_folder_that_an_earlier_run_has_littered";
    let statuses = in_processes(name, 3, |job| {
        let folder = job.shared_folder();
        let job = job.on(Backend::Nccl).set("rendezvous_dir", folder.to_str().unwrap());
        for round in 0..3 {
            let (comm, mut total) = (job.connect_rank("world"), [round]);
            comm.all_reduce(InPlace, &mut total, ReduceOp::Sum).unwrap();
            assert_eq!(total, [3 * round]);
            if comm.rank() == 0 && round == 0 {
                // The others are waiting in the folder by now, as rank 0 would find stale ones.
                crate::support::eventually(|| litter(&folder));
            }
        }
    });
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
}

/// Plants the id of a run that is over.
fn litter(folder: &std::path::Path) -> bool {
    let meeting = std::fs::read_dir(folder).unwrap().flatten().find(|it| it.path().is_dir());
    let planted = meeting.is_some_and(|it| std::fs::write(it.path().join("id"), [1; 144]).is_ok());
    std::thread::sleep(Duration::from_millis(50));
    planted
}

#[test]
fn connecting_times_out_and_names_who_is_missing_where_it_can() {
    let _gpu = gpu();
    if standin::get().is_none() {
        return;
    }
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
    let _gpu = gpu();
    let job = job(2);
    if job.size < 2 {
        return;
    }
    let comms = job.connect();
    let mut total = [1];
    let call = Call::all_reduce(InPlace, &mut total, ReduceOp::Sum);
    let error = comms[0].run(call.timeout(Duration::from_millis(200))).unwrap_err();
    assert_eq!((error.result(), total), (WorkResult::Timeout, [1]));
    assert_eq!(comms[0].barrier(), Err(error));
    drop(comms);
    assert_eq!(results(&job)[0], [Some(WorkResult::Timeout); 2]);
}

#[test]
fn nccls_errors_are_comm_errors() {
    let _gpu = gpu();
    let Some(nccl) = standin::get() else { return };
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
