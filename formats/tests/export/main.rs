//! The exports, on jobs built by hand and on imported ones. `.ci/steps/reports.sh` gives them to
//! their real consumers.

mod jsonl;
mod perfetto;
mod prometheus;
mod torch;

use std::path::Path;
use std::sync::Arc;

use collscope_formats::import;
use collscope_model::job::{
    Call, History, JobBuilder, Member, OpRecord, OpState, Rank, Source, Time,
};
use collscope_model::{DType, Job, OpKind, WorkResult};

const HOSTILE: &str = "a\"b\\c\n\x1b[2J</script>勾配";
const EPOCH_NS: u64 = 1_750_000_000_000_000_000;
const DONE: OpState = OpState::Ended(WorkResult::Success);

/// A job of one communicator with this name, whose ranks `fill` completes.
fn job(name: &str, size: u32, mut fill: impl FnMut(&mut Rank)) -> Job {
    let mut job = JobBuilder::default();
    job.set_world_size(size);
    let comm = job.comm("nccl", "1f");
    (job.comm_mut(comm).name, job.comm_mut(comm).size) = (Some(name.into()), Some(size));
    for number in 0..size {
        let mut rank = Rank::new(number, Source::Collscope);
        rank.members.push(Member::new(comm, Some(number), History::Whole));
        fill(&mut rank);
        job.add_rank(rank);
    }
    job.finish()
}

fn at(ns: u64) -> Option<Time> {
    Time::from_unix_ns(EPOCH_NS + ns)
}

fn call(kind: OpKind) -> Call {
    Call { count: Some(256), dtype: Some(DType::F32), ..Call::new(kind) }
}

/// An allreduce of 1 KiB, which is pending if it has no end.
fn op(seq: u64, begin_ns: u64, end_ns: Option<u64>) -> OpRecord {
    let state = end_ns.map_or(OpState::Pending, |_| DONE);
    OpRecord {
        begin: at(begin_ns),
        end: end_ns.and_then(at),
        ..OpRecord::new(Arc::new(call(OpKind::AllReduce)), 0, seq, state)
    }
}

fn load(path: &Path) -> Job {
    import::load(&[path.to_owned()], &import::Options::default(), &|_, _| {}).unwrap()
}

fn case(name: &str) -> Job {
    load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata").join(name))
}

fn written(write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> String {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}
