//! What a traced op reports, in the shapes that real algorithms have.

use std::sync::{Arc, Mutex};
use std::thread::{sleep, spawn};
use std::time::Duration;

use collscope_profiler::Phase::{BufReg, Ctrl, Data};
use collscope_profiler::*;

use crate::support::*;

const MS: u64 = 1_000_000;

fn pause() {
    sleep(Duration::from_millis(2));
}

fn sample_of(op: Op<'_>, run: impl FnOnce(ActiveOp)) -> Sample {
    let profiler = in_memory(&[]);
    run(profiler.communicator(CommInfo::new("mccl", 9, 1, 4).device(3)).register().begin(op));
    profiler.snapshot().samples()[0].clone()
}

#[test]
fn a_sample_names_its_op_and_an_unentered_phase_is_absent() {
    let op = Op::all_gather(100, DType::BF16)
        .algo(Label::new("bruck"))
        .tag(Label::new("weights"))
        .op_count(77);
    let sample = sample_of(op, |op| _ = op.finish());
    assert_eq!(
        (&*sample.library, sample.comm_id, sample.rank, sample.device),
        ("mccl", 9, 1, Some(3))
    );
    assert_eq!((sample.algo.as_deref(), sample.tag.as_deref()), (Some("bruck"), Some("weights")));
    assert_eq!((sample.bytes, sample.bytes_sent, sample.bytes_received), (800, 200, 800));
    assert_eq!(
        (sample.seq, sample.op_count, sample.timer, sample.queued_ns),
        (0, 77, Timer::Host, 0)
    );
    assert_eq!([BufReg, Ctrl, Data].map(|phase| sample.phase(phase)), [None; 3]);
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    assert!(now.abs_diff(sample.begin_unix_ns) < 30_000 * MS);
}

#[test]
fn sent_and_received_bytes_are_separate() {
    let traffic = |op| {
        let sample = sample_of(op, |op| _ = op.finish());
        (sample.bytes_sent, sample.bytes_received, sample.peer)
    };
    assert_eq!(traffic(Op::all_to_all_v(&[1, 2, 3, 4], &[0, 0, 5, 0], DType::I32)), (40, 20, None));
    assert_eq!(traffic(Op::recv(8, DType::U8, 2)), (0, 8, Some(2)));
}

#[test]
fn an_op_begun_on_one_thread_and_run_on_another_keeps_queue_time_apart() {
    let sample = sample_of(allreduce(), |mut op| {
        let worker = spawn(move || {
            pause();
            op.started();
            op.start_phase(Data);
            pause();
            op.end_phase(Data);
            pause();
            op.finish()
        });
        assert_eq!(worker.join().unwrap(), WorkResult::Success);
    });
    let data = sample.phase(Data).unwrap();
    assert!(sample.queued_ns > MS && data.start_ns >= sample.queued_ns);
    assert!(data.total_ns > MS && sample.after_data_ns().unwrap() > MS);
    assert!(sample.running_ns > data.total_ns + MS);
}

#[test]
fn registration_nests_in_control_and_data_starts_before_control_ends() {
    let sample = sample_of(allreduce(), |mut op| {
        op.start_phase(Ctrl);
        pause();
        {
            let _registration = op.phase(BufReg);
            pause();
        }
        op.start_phase(Data);
        pause();
        op.end_phase(Ctrl);
        pause();
        op.end_phase(Data);
        op.finish();
    });
    let [reg, ctrl, data] = [BufReg, Ctrl, Data].map(|phase| sample.phase(phase).unwrap());
    let moments =
        [ctrl.start_ns, reg.start_ns, reg.end_ns, data.start_ns, ctrl.end_ns, data.end_ns];
    assert!(moments.is_sorted(), "{moments:?}");
    assert!(ctrl.total_ns + data.total_ns > data.end_ns - ctrl.start_ns + MS);
}

#[test]
fn a_repeated_phase_adds_up_and_one_never_closed_ends_with_the_op() {
    let sample = sample_of(allreduce(), |mut op| {
        op.end_phase(BufReg);
        for _ in 0..3 {
            op.start_phase(Ctrl);
            pause();
            op.end_phase(Ctrl);
            pause();
        }
        op.start_phase(Data);
        pause();
        op.start_phase(Data);
        op.finish();
    });
    let (ctrl, data) = (sample.phase(Ctrl).unwrap(), sample.phase(Data).unwrap());
    assert!(ctrl.total_ns > 5 * MS && ctrl.end_ns - ctrl.start_ns > ctrl.total_ns + 3 * MS);
    assert!(data.total_ns > MS);
    assert_eq!((sample.after_data_ns(), sample.phase(BufReg)), (Some(0), None));
}

#[test]
fn measured_times_come_back_within_one_percent() {
    let profiler = in_memory(&[]);
    let comm = comm(&profiler);
    for us in 1..=1000 {
        let now = profiler.now_ns();
        let timing = Timing::new(Timer::GpuClock, now + 500, us * 1000).phase(Data, 10, us * 400);
        comm.begin(allreduce().issued_at(now)).finish_timed(timing);
    }
    comm.begin(allreduce()).finish_observed();
    let snapshot = profiler.snapshot();
    let row = &snapshot.stats()[0];
    // Times are kept in ticks, and the counter of an Arm processor may tick only every 40 ns.
    let near = |found: Option<u64>, wanted: u64| {
        assert!(found.unwrap().abs_diff(wanted) <= (wanted / 100).max(40), "{found:?}")
    };
    near(row.quantile_ns(0.5), 500_000);
    near(row.quantile_ns(0.99), 990_000);
    near(row.quantile_ns(1.0), 1_000_000);
    near(row.mean_phase_ns(Data), 200_200);
    near(row.mean_queued_ns(), 500);
    assert_eq!((row.samples(), row.dropped(), row.mean_phase_ns(Ctrl)), (1001, 1, None));
    assert_eq!(snapshot.samples()[0].timer, Timer::GpuClock);
}

#[test]
fn rows_are_per_kind_algorithm_and_size_class() {
    let profiler = in_memory(&[]);
    let comm = comm(&profiler);
    for (count, algo) in [(129, "a"), (256, "a"), (257, "a"), (256, "b"), (256, "c"), (200, "c")] {
        comm.begin(Op::all_reduce(count, DType::F32).algo(Label::new(algo))).finish();
    }
    let snapshot = profiler.snapshot();
    let rows = snapshot
        .stats()
        .iter()
        .map(|row| (row.algo().unwrap(), row.max_bytes(), row.ops(), row.bytes()));
    let expected =
        [("a", 1024, 2, 1540), ("b", 1024, 1, 1024), ("c", 1024, 2, 1824), ("a", 2048, 1, 1028)];
    assert_eq!(rows.collect::<Vec<_>>(), expected);
}

struct Diary(Arc<Mutex<Vec<String>>>);

impl Hooks for Diary {
    fn op_begin(&self, op: &OpInfo<'_>) {
        self.0.lock().unwrap().push(format!("begin {} {} #{}", op.library, op.kind, op.seq));
    }
    fn phase_start(&self, _: &OpInfo<'_>, phase: Phase) {
        self.0.lock().unwrap().push(format!("+{phase}"));
    }
    fn phase_end(&self, _: &OpInfo<'_>, phase: Phase) {
        self.0.lock().unwrap().push(format!("-{phase}"));
    }
    fn op_end(&self, _: &OpInfo<'_>, result: WorkResult) {
        self.0.lock().unwrap().push(format!("end {result}"));
    }
}

#[test]
fn hooks_see_traced_ops_and_survive_a_neighbour_that_panics() {
    struct Broken;
    impl Hooks for Broken {
        fn phase_start(&self, _: &OpInfo<'_>, _: Phase) {
            panic!("a broken hook");
        }
    }
    let diary = Arc::<Mutex<Vec<String>>>::default();
    let builder = Profiler::builder(config(&[("sampling_weight", "2")]));
    let comm = comm(&builder.hooks(Broken).hooks(Diary(diary.clone())).build());
    for _ in 0..2 {
        let mut op = comm.begin(allreduce());
        op.start_phase(Ctrl);
        op.start_phase(Data);
        op.end_phase(Ctrl);
        op.finish();
    }
    drop(comm.begin(Op::barrier()));
    assert_eq!(
        diary.lock().unwrap().join(", "),
        "begin nccl allreduce #0, +ctrl, +data, -ctrl, -data, end success, begin nccl barrier #2, end unknown"
    );
}
