//! What is recorded of healthy jobs.

use collscope_analysis::diagnosis::Verdict;
use collscope_model::job::{OpRecord, Rank};
use collscope_model::{DType, OpKind, Timer};

use crate::host::{Run, SUCCESS, VERSIONS, assert_about, assert_verdict, total};

fn sampled(rank: &Rank) -> Vec<(OpKind, u64)> {
    let samples = rank.members.iter().flat_map(|member| &member.samples);
    samples.map(|sample| (sample.kind, sample.seq)).collect()
}

#[test]
fn every_version_gives_back_the_scripted_calls_and_durations() {
    for version in VERSIONS {
        let run = Run::new();
        let printed = run.host(&format!("-v {version} -r 3 -k 200 -b 4096 -d 250000 -x 2"));
        let mask = if version == 7 { "0x8046" } else { "0x46" };
        assert_eq!((printed.value("plugin"), printed.value("mask")), ("collscope", mask));
        let (job, rank) = (run.job(), run.only_rank());
        let comm = &job.comms()[0];
        assert_eq!((&*comm.id, comm.label(), comm.size), ("0xc0ffee", "world", Some(8)));
        assert_eq!((rank.rank, rank.ops.len(), rank.members[0].closed), (3, 200, true));
        for (op, seq) in rank.ops.iter().zip(0..) {
            assert_eq!((op.seq, op.state, op.call.kind), (seq, SUCCESS, OpKind::AllReduce));
            assert_eq!((op.call.count, op.call.dtype), (Some(1024), Some(DType::F32)));
            assert_eq!(op.call.algo.as_deref(), Some("ring/simple"));
            assert_eq!(op.call.stream.is_some(), version > 4);
            assert_about(op.running_ns(), 250_000);
        }
        assert_eq!(rank.members[0].samples.len(), 200);
        for sample in &rank.members[0].samples {
            assert_eq!(sample.timer, Timer::GpuClock);
            assert_about(Some(sample.running_ns), 250_000);
        }
    }
}

#[test]
fn untraced_ops_lie_on_the_gpus_timeline_however_fast_the_host_is() {
    for pace in ["", "-p 500"] {
        let run = Run::new().with("COLLSCOPE_SAMPLING_WEIGHT", "0");
        run.host(&format!("-k 101 {pace}"));
        let ops = run.only_rank().ops;
        assert_about(ops[50].running_ns(), 100_000);
        assert_about(Some(ops[100].end.unwrap().since(ops[0].end.unwrap())), 100 * 110_000);
    }
}

#[test]
fn an_allgather_has_the_callers_type_where_nccl_tells_it() {
    for (version, count, dtype) in [(4, 4096, DType::I8), (6, 1024, DType::F32)] {
        let run = Run::new();
        run.host(&format!("-v {version} -k 1 -f AllGather -b 4096"));
        let call = run.only_rank().ops[0].call.clone();
        assert_eq!((call.count, call.dtype), (Some(count), Some(dtype)));
        assert_eq!(call.bytes(8), Some(8 * 4096));
    }
}

#[test]
fn graph_replays_are_ops_of_their_own_and_all_ranks_sample_the_same() {
    for (version, mode) in [(4, "modulo"), (7, "stratified"), (7, "modulo")] {
        let run = Run::new().with("COLLSCOPE_SAMPLING_WEIGHT", "7");
        let line = format!("COLLSCOPE_SAMPLING_MODE={mode} -v {version} -S graph -k 35");
        let job = run.ranks(&line, (0, ""));
        assert_verdict(&job, Verdict::Healthy, &[]);
        for rank in job.ranks() {
            assert_eq!((rank.ops.len(), sampled(rank).len()), (140, 20));
            assert_eq!(sampled(rank), sampled(&job.ranks()[0]));
            rank.ops.iter().for_each(|op| assert_about(op.running_ns(), 100_000));
            let [reduce, gather, broadcast, eager] = &rank.ops[136..] else { unreachable!() };
            assert_eq!([reduce.op_count, eager.op_count], [Some(68), Some(69)], "NCCL's numbers");
            assert_eq!((gather.call.kind, gather.call.bytes(4)), (OpKind::AllGather, Some(4000)));
            assert_eq!((broadcast.call.kind, broadcast.call.peer), (OpKind::Broadcast, Some(1)));
        }
    }
}

#[test]
fn transfers_end_although_fewer_channels_run_than_were_announced() {
    // Half of the jobs exit without destroying their communicator.
    for ending in ["-v 4", "-v 4 -e", "-v 5", "-v 6 -e", "-v 7"] {
        let job = Run::new().ranks(&format!("-S ring -k 20 {ending}"), (0, ""));
        assert_verdict(&job, Verdict::Healthy, &[]);
        let ops = &job.ranks()[1].ops;
        assert_eq!(ops.len(), 80);
        assert!(ops.iter().all(|op| op.state == SUCCESS), "{ending}");
        for step in ops.chunks(4) {
            assert!(step.iter().all(|op| op.group == step[0].group && op.group != 0));
            let ends = |op: &OpRecord| (op.call.kind, op.call.peer, op.call.count);
            assert_eq!(ends(&step[0]), (OpKind::Recv, Some(0), Some(512)));
            assert_eq!(ends(&step[1]), (OpKind::Send, Some(2), Some(512)));
            step[..2].iter().for_each(|op| assert_about(op.running_ns(), 100_000));
            assert!(step[2..].iter().all(|op| op.running_ns().is_none()));
        }
        assert_ne!(ops[0].group, ops[4].group);
    }
}

#[test]
fn a_burst_of_transfers_does_not_fill_the_ring_while_they_wait_for_a_tick() {
    let run = Run::new().with("COLLSCOPE_BUFFER_SIZE", "64");
    run.host("-v 4 -S ring -k 500");
    assert_eq!(run.job().warnings(), [""; 0]);
    assert_eq!(total(&run.only_rank(), |row| row.latency.count), 1000);
}

#[test]
fn both_ends_of_a_transfer_sample_it() {
    let job = Run::new().with("COLLSCOPE_SAMPLING_WEIGHT", "10").ranks("-S ring -k 50", (0, ""));
    let of = |rank: usize, kind| {
        let mut seqs = sampled(&job.ranks()[rank]);
        seqs.retain(|sample| sample.0 == kind);
        seqs.into_iter().map(|sample| sample.1).collect::<Vec<_>>()
    };
    assert_eq!(of(0, OpKind::Send).len(), 10);
    assert_eq!(of(0, OpKind::Send), of(1, OpKind::Recv));
}

#[test]
fn global_ranks_come_from_the_largest_communicator() {
    let job = Run::new().ranks("-S comms -k 10", (0, ""));
    assert_verdict(&job, Verdict::Healthy, &[]);
    let members = |id: &str| &job.comms().iter().find(|comm| &*comm.id == id).unwrap().ranks;
    assert_eq!(members("0x101"), &[Some(2), Some(3)]);
    assert_eq!(members("0xc0ffee"), &[0, 1, 2, 3].map(Some));
    let ops = &job.ranks()[3].ops;
    assert_eq!(ops.len(), 22);
    assert!(ops[0].member != ops[1].member && ops[0].group == ops[1].group && ops[0].group != 0);
    assert_eq!(ops[2].group, 0);
}

#[test]
fn the_launchers_ranks_come_first() {
    for variables in [
        "RANK=13 WORLD_SIZE=16 LOCAL_RANK=5",
        "OMPI_COMM_WORLD_RANK=13 OMPI_COMM_WORLD_SIZE=16",
        "SLURM_PROCID=13 SLURM_NTASKS=16 SLURM_JOB_ID=7 SLURM_STEP_ID=0",
    ] {
        let run = Run::new();
        run.host(&format!("{variables} -n 2 -r 1 -k 1"));
        assert_eq!((run.only_rank().rank, run.job().world_size()), (13, Some(16)));
    }
}

#[test]
fn report_ranks_are_the_launchers_on_every_communicator() {
    let run = Run::new().with("COLLSCOPE_REPORT_RANKS", "3").with("WORLD_SIZE", "4");
    for rank in 0..4 {
        run.host(&format!("RANK={rank} -n 4 -r {rank} -S comms -k 10"));
    }
    let samples: Vec<usize> = run.job().ranks().iter().map(|rank| sampled(rank).len()).collect();
    assert_eq!(samples, [0, 0, 0, 22]);
}

#[test]
fn one_process_may_be_several_ranks() {
    let run = Run::new();
    run.host("-S threads -k 1500");
    let job = run.job();
    assert_verdict(&job, Verdict::Healthy, &[]);
    assert_eq!(job.ranks().len(), 4);
    for rank in job.ranks() {
        assert_eq!(rank.ops.len(), 1500);
        rank.ops.iter().for_each(|op| assert_about(op.running_ns(), 100_000));
    }
}

#[test]
fn the_device_is_that_of_the_cuda_driver_if_one_is_loaded() {
    let driver = crate::host::compile(
        "one_device_driver.so",
        &["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "one_device_driver.c"],
    );
    let run = Run::new().with("LD_PRELOAD", driver.to_str().unwrap());
    run.host("-k 1");
    assert_eq!(run.only_rank().device, Some(5));
}

#[test]
fn in_a_burst_every_sample_is_stored_or_counted_as_dropped() {
    let run = Run::new().with("COLLSCOPE_SAMPLE_CAPACITY", "64");
    run.host("-k 20000 -t -q 1024");
    let rank = run.only_rank();
    assert_eq!([total(&rank, |row| row.ops), total(&rank, |row| row.samples)], [20_000; 2]);
    assert_eq!(total(&rank, |row| row.latency.count + row.dropped), 20_000);
}
