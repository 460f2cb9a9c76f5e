//! Reporters get every sample or a count of those they missed, and cannot hurt the job.

use std::sync::mpsc::channel;

use collscope_profiler::{CallSite, CommInfo, Hooks, OpInfo, Profiler, Sample};

use crate::child::Child;
use crate::support::*;

#[test]
fn a_burst_of_8192_reaches_a_reporter_off_the_ops_thread() {
    let (send, receive) = channel();
    let reporter =
        move |sample: &Sample| send.send((sample.seq, std::thread::current().id())).unwrap();
    let profiler = Profiler::builder(config(&[])).reporter(reporter).build();
    run_ops(&comm(&profiler), 8192);
    let seen: Vec<_> = receive.iter().take(8192).collect();
    assert!(seen.iter().map(|seen| seen.0).eq(0..8192));
    assert_ne!(seen[0].1, std::thread::current().id());
    assert_eq!(profiler.snapshot().unreported(), 0);
}

#[test]
fn a_stalled_reporter_stalls_no_op_and_what_it_misses_is_counted() {
    let ((release, gate), (send, receive)) = (channel::<()>(), channel());
    let reporter = move |sample: &Sample| {
        let _ = gate.recv();
        send.send(sample.seq).unwrap();
    };
    let profiler =
        Profiler::builder(config(&[("sample_capacity", "16")])).reporter(reporter).build();
    run_ops(&comm(&profiler), 1000);
    drop(release);
    let seen = receive.iter().take_while(|&seq| seq != 999).count() as u64 + 1;
    let snapshot = profiler.snapshot();
    assert_eq!(seen + snapshot.unreported(), 1000);
    assert_eq!((snapshot.stats()[0].samples(), snapshot.stats()[0].dropped()), (1000, 0));
    assert!(snapshot.samples().iter().map(|sample| sample.seq).eq(984..1000));
}

#[test]
fn a_reporter_that_never_returns_does_not_keep_the_process() {
    let (_keep, gate) = channel::<()>();
    let profiler =
        Profiler::builder(config(&[])).reporter(move |_: &Sample| _ = gate.recv()).build();
    run_ops(&comm(&profiler), 4321);
    drop(profiler);
    assert_eq!(logged("reporters missed 4320 samples").len(), 1);
}

#[test]
fn a_panicking_reporter_is_logged_once_and_spares_the_others() {
    let (send, receive) = channel();
    let builder = Profiler::builder(config(&[])).reporter(|_: &Sample| panic!("a broken reporter"));
    let profiler = builder.reporter(move |sample: &Sample| send.send(sample.seq).unwrap()).build();
    run_ops(&comm(&profiler), 50);
    assert_eq!(receive.iter().take(50).count(), 50);
    wait_until("all are counted as missed", || profiler.snapshot().unreported() == 50);
    assert_eq!(logged("a broken reporter").len(), 1);
}

#[test]
fn exit_flushes_a_profiler_that_was_never_dropped() {
    let dir = folder();
    let (status, log) = Child::start("exit", dir.path(), &[]).finish();
    assert!(status.success());
    assert_eq!(log, "sample 0\nsample 1\nsample 2\n");
    assert_eq!(load(dir.path()).ranks()[0].liveness, collscope_model::job::Liveness::Exited);
}

#[test]
fn a_running_profiler_takes_reporters_and_hooks_for_the_ops_that_follow() {
    struct Begins(std::sync::mpsc::Sender<u64>);
    impl Hooks for Begins {
        fn op_begin(&self, op: &OpInfo<'_>) {
            self.0.send(op.seq).unwrap();
        }
    }
    let profiler = in_memory(&[]);
    let comm = comm(&profiler);
    run_ops(&comm, 3);
    let ((report, reported), (hook, hooked)) = (channel(), channel());
    profiler.add_reporter(move |sample: &Sample| report.send(sample.seq).unwrap());
    profiler.add_hooks(Begins(hook.clone()));
    profiler.add_hooks(Begins(hook));
    run_ops(&comm, 2);
    assert!(reported.iter().take(2).eq([3, 4]));
    assert!(hooked.try_iter().eq([3, 3, 4, 4]));
    assert_eq!(profiler.snapshot().unreported(), 0);
}

#[test]
fn a_sample_says_where_on_which_communicator_and_on_which_rank() {
    let profiler = in_memory(&[]);
    let info = CommInfo::new("mccl", 1, 1, 2).name("dp").members(&[4, 9]);
    let comm = profiler.communicator(info).register();
    comm.begin(allreduce().call_site(CallSite::with_function("ring.cc", 88, "run"))).finish();
    let snapshot = profiler.snapshot();
    let sample = &snapshot.samples()[0];
    assert_eq!(sample.call_site.as_deref(), Some("ring.cc:88"));
    assert_eq!((sample.comm_name.as_deref(), sample.global_rank), (Some("dp"), Some(9)));
}
