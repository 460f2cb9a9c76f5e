//! A program written against release 0.1.0, which uses every type that it exports. Never change it.
//!
//! It writes its files into the folder that it is given. `files.tar.gz` has those of that release.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use collscope::{
    ActiveOp, Algo, BF16, Backend, Buffer, Call, CallGroup, Comm, CommBuilder, CommInfo,
    Communicator, CommunicatorBuilder, Config, ConfigError, DType, Element, ErrorKind, F16,
    Failure, Group, Hooks, InPlace, Input, Label, Op, OpInfo, OpKind, OpStats, Output, ParseError,
    Phase, PhaseScope, PhaseTime, Policy, Profiler, ProfilerBuilder, RankSet, RecordMode, ReduceOp,
    Reporter, Sample, Sampler, SamplingMode, SamplingRegistry, Snapshot, Timer, Timing, Work,
    WorkResult,
};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

pub fn main(dir: &Path) -> Outcome {
    settings()?;
    sampling();
    embedding(&dir.join("embedding"))?;
    collectives(&dir.join("healthy"))?;
    hang(&dir.join("hung"))
}

fn small(dir: &Path) -> Result<Config, ConfigError> {
    let mut config = Config::from_vars(&[("COLLSCOPE_RUN_ID", "v0.1.0")])?;
    (config.dir, config.call_log) = (Some(dir.into()), true);
    (config.buffer_size, config.sample_capacity) = (64, 64);
    Ok(config)
}

fn settings() -> Outcome {
    let mut config = Config::default();
    let pairs = "enable=true dir=d sampling_weight=3 sampling_mode=stratified step_interval=5 \
        report_ranks=0,8-15 buffer_size=16 sample_capacity=32 timeout=5m on_timeout=report \
        dump_file={rank}.dump dump_pipe=p max_dumps=2 record_mode=snapshot snapshot_interval=3s \
        max_record_size=8M run_id=r call_log=true connect_timeout=7s rendezvous_dir=v \
        allreduce_algo=ring allgather_algo=bruck gpu_event_pool=4 kernel_events=false";
    for (key, value) in pairs.split(' ').filter_map(|pair| pair.split_once('=')) {
        config.set(key, value)?;
    }
    let _: &RankSet = &config.report_ranks;
    assert!(matches!(config.on_timeout, Policy::Report));
    assert!(matches!(config.record_mode, RecordMode::Snapshot));
    assert_eq!((config.timeout, config.max_record_size), (Duration::from_secs(300), 8 << 20));
    assert!(config.reports_rank("nccl", 9) && !config.reports_rank("nccl", 7));
    assert!(config.set("timeout", "soon").is_err());
    let ctran = Config::from_vars(&[("MCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT", "20")])?;
    assert_eq!((ctran.weight_for("mccl"), ctran.weight_for("nccl")), (20, 1));
    let unknown: Result<OpKind, ParseError> = "no such op".parse();
    assert!(unknown.is_err() && "allreduce".parse::<OpKind>()? == OpKind::AllReduce);
    Ok(())
}

fn sampling() {
    let registry = SamplingRegistry::new(SamplingMode::Modulo, 1);
    registry.set_weight("mccl", 10);
    let sampler: Sampler = registry.sampler("mccl");
    sampler.set_weight_from(3, 100);
    assert_eq!([20, 21, 102].map(|count| sampler.should_trace(count)), [true, false, true]);
    assert!(registry.should_trace("nccl", 7));
}

struct Count(Arc<AtomicU64>);

impl Hooks for Count {
    fn op_end(&self, op: &OpInfo<'_>, result: WorkResult) {
        let is_ours = op.library == "mccl" && op.comm_id == 0xabc && op.rank == 0;
        self.0.fetch_add((is_ours && result == WorkResult::Success).into(), Relaxed);
    }
}

impl Reporter for Count {
    fn report(&mut self, sample: &Sample) {
        self.0.fetch_add(sample.count, Relaxed);
    }
}

fn embedding(dir: &Path) -> Outcome {
    let ended = Arc::new(AtomicU64::new(0));
    let builder: ProfilerBuilder = Profiler::builder(small(dir)?);
    let profiler = builder.hooks(Count(ended.clone())).reporter(Count(Arc::default())).build();
    let info = CommInfo::new("mccl", 0xabc, 0, 1).name("dp").device(3).global_rank(0).members(&[0]);
    let builder: CommunicatorBuilder = profiler.communicator(info).sampling_weight(1);
    let builder = builder.timeout(Duration::from_secs(600)).poll_errors(|| None);
    let mut comm: Communicator = builder.on_abort(|why: &Failure| panic!("{why}")).register();

    profiler.set_step(9);
    let op = Op::all_reduce(100, DType::BF16).reduction(ReduceOp::Avg).algo(Label::new("ring"));
    let mut op: ActiveOp = comm.begin(op.tag(Label::new("grads")).stream(7).op_count(31));
    assert!(op.is_traced() && op.seq() == 0 && op.result().is_none());
    op.started();
    let phase: PhaseScope<'_> = op.phase(Phase::Data);
    drop(phase);
    assert_eq!(op.finish(), WorkResult::Success);
    let timing = Timing::new(Timer::GpuEvents, profiler.now_ns(), 250_000);
    comm.begin_exclusive(Op::barrier()).finish_timed(timing.phase(Phase::Ctrl, 0, 1000));
    let group: Group = profiler.group();
    let pair = [Op::send(5, DType::U8, 0), Op::recv(5, DType::U8, 0)];
    assert_eq!(
        pair.map(|op| group.begin(&comm, op)).map(ActiveOp::finish),
        [WorkResult::Success; 2]
    );
    drop(group);

    profiler.flush();
    let snapshot: Snapshot = profiler.snapshot();
    let row: &OpStats = &snapshot.stats()[0];
    assert_eq!(
        (row.kind(), row.algo(), row.ops(), row.bytes()),
        (OpKind::AllReduce, Some("ring"), 1, 200)
    );
    let sample = &snapshot.samples()[0];
    let time: Option<PhaseTime> = sample.phase(Phase::Data);
    assert!(time.is_some_and(|time| time.start_ns <= time.end_ns) && sample.timer == Timer::Host);
    assert_eq!((sample.step, sample.op_count, sample.tag.as_deref()), (Some(9), 31, Some("grads")));
    assert_eq!((ended.load(Relaxed), comm.next_seq()), (4, 2));
    assert!(comm.failure().is_none() && profiler.dump()?.is_file());
    Ok(())
}

fn each_rank(builder: CommBuilder, work: fn(&Comm) -> Outcome) -> Outcome {
    let comms = builder.backend(Backend::Host).name("world").connect_threads(3)?;
    std::thread::scope(|scope| {
        let ranks = Vec::from_iter(comms.iter().map(|comm| scope.spawn(move || work(comm))));
        ranks.into_iter().try_for_each(|rank| rank.join().expect("a rank panicked"))
    })
}

fn zeros<T: Element>(comm: &Comm) -> Result<Buffer<T>, collscope::Error> {
    comm.alloc(4)
}

fn collectives(dir: &Path) -> Outcome {
    each_rank(Comm::builder().profiler(&Profiler::new(small(dir)?)), |comm| {
        let (rank, mut one, mut all) = (comm.rank(), [0u32], [0u32; 3]);
        comm.all_reduce(&[rank], &mut one, ReduceOp::Sum)?;
        comm.run(Call::all_gather(&[rank], &mut all).algo(Algo::Ring))?;
        assert_eq!((one, all), ([3], [0, 1, 2]));
        let (halves, mut gathered) = (zeros::<F16>(comm)?, zeros::<BF16>(comm)?);
        let (input, output): (Input<'_>, Output<'_>) = (halves.input(), gathered.output());
        comm.broadcast(input.cast(DType::U8), output.cast(DType::U8), 1)?;
        let (own, next, previous) = ([rank], (rank + 1) % 3, (rank + 2) % 3);
        let ring = CallGroup::new().with(comm, Call::send(&own, next));
        ring.with(comm, Call::recv(&mut one, previous)).run()?;
        let work: Work<Vec<u32>> =
            comm.start(vec![one[0]], |it| Call::all_reduce(InPlace, it, ReduceOp::Max));
        assert_eq!(work.wait()?, [2]);
        let part = comm.split("part", Some(rank % 2), 0)?.expect("it has a color");
        Ok(part.barrier()?)
    })
}

/// Rank 1 skips the second allreduce.
fn hang(dir: &Path) -> Outcome {
    let mut config = small(dir)?;
    config.record_mode = RecordMode::Snapshot;
    each_rank(Comm::builder().profiler(&Profiler::new(config)), |comm| {
        let mut total = [1.0f32];
        comm.all_reduce(InPlace, &mut total, ReduceOp::Sum)?;
        if comm.rank() != 1 {
            let call = Call::all_reduce(InPlace, &mut total, ReduceOp::Sum);
            let error = comm.run(call.timeout(Duration::from_millis(200))).unwrap_err();
            assert_eq!((error.kind(), error.result()), (ErrorKind::Timeout, WorkResult::Timeout));
        }
        Ok(())
    })
}
