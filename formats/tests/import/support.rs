//! Writes inputs, loads them, and renders jobs as short text.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use collscope_analysis::diagnosis::diagnose;
use collscope_formats::import::{self, Error, Options};
use collscope_model::job::{OpState, Rank};
use collscope_model::{Job, WorkResult};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata").join(path)
}

pub fn read(path: &str) -> Vec<u8> {
    fs::read(data(path)).unwrap()
}

pub fn text(path: &str) -> String {
    String::from_utf8(read(path)).unwrap()
}

/// The entries of a folder, in order.
pub fn list(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

pub fn try_load(path: &Path) -> Result<Job, Error> {
    import::load(&[path.to_owned()], &Options::default(), &|_, _| {})
}

pub fn load(path: &Path) -> Job {
    try_load(path).unwrap()
}

/// Loads one file with this content.
pub fn load_one(content: impl AsRef<[u8]>) -> Job {
    Folder::new().file("rank_0", content).load()
}

pub fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    /// Copies a case's files, which are one for each rank, under new names.
    pub fn copy(&self, case: &str, name: impl Fn(usize) -> String) -> &Self {
        for (rank, path) in list(&data(case)).iter().enumerate() {
            self.file(&name(rank), fs::read(path).unwrap());
        }
        self
    }

    pub fn make_a_day_old(&self, name: &str) -> &Self {
        let file = fs::File::options().write(true).open(self.path().join(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(86_400)).unwrap();
        self
    }

    pub fn load(&self) -> Job {
        load(self.path())
    }
}

/// Each op as `<communicator> <kind>#<seq> [count] [dtype] [reduction] [@peer] [g<group>] <state>`.
pub fn ops(job: &Job, rank: u32) -> Vec<String> {
    let rank = job.rank(rank).unwrap();
    let lines = rank.ops.iter().map(|op| {
        let call = &op.call;
        let state = match op.state {
            OpState::Ended(WorkResult::Success) => "done".to_owned(),
            OpState::Ended(result) => result.to_string(),
            state => format!("{state:?}").to_lowercase(),
        };
        let words = [
            Some(format!("{} {}#{}", job.comm(rank.member_of(op).comm).id, call.kind, op.seq)),
            call.count.map(|count| count.to_string()),
            call.dtype.map(|dtype| dtype.to_string()),
            call.reduction.map(|reduction| reduction.to_string()),
            call.peer.map(|peer| format!("@{peer}")),
            (op.group > 0).then(|| format!("g{}", op.group)),
            Some(state),
        ];
        words.into_iter().flatten().collect::<Vec<_>>().join(" ")
    });
    lines.collect()
}

pub fn all_ops(job: &Job) -> Vec<Vec<String>> {
    job.ranks().iter().map(|rank| ops(job, rank.rank)).collect()
}

pub fn events(rank: &Rank) -> Vec<String> {
    rank.events.iter().map(|event| format!("{} {:?}", event.ops_before, event.kind)).collect()
}

/// The global ranks of a communicator; -1 where unknown.
pub fn members(job: &Job, id: &str) -> Vec<i64> {
    let comm = job.comms().iter().find(|comm| &*comm.id == id).unwrap();
    comm.ranks.iter().map(|rank| rank.map_or(-1, i64::from)).collect()
}

/// A rank's (enqueued, completed) on a communicator.
pub fn progress(job: &Job, rank: u32, id: &str) -> (Option<u64>, Option<u64>) {
    let mut members = job.rank(rank).unwrap().members.iter();
    let progress = members.find(|member| &*job.comm(member.comm).id == id).unwrap().progress;
    (progress.enqueued, progress.completed)
}

/// Such as `missing_rank [2]`.
pub fn verdict(job: &Job) -> String {
    let diagnosis = diagnose(job);
    format!("{} {:?}", diagnosis.verdict.name(), diagnosis.culprits)
}

#[track_caller]
pub fn assert_warns(job: &Job, words: &[&str]) {
    let says_all = |warning: &String| words.iter().all(|word| warning.contains(word));
    assert!(job.warnings().iter().any(says_all), "no {words:?} in {:?}", job.warnings());
}

/// An entry of an NCCL dump in the default group, of eight floats.
pub fn entry(record: u64, name: &str, (collective, p2p): (u64, u64), state: &str) -> Value {
    json!({
        "record_id": record, "pg_id": 0, "process_group": ["0", "default_pg"],
        "collective_seq_id": collective, "p2p_seq_id": p2p, "profiling_name": format!("nccl:{name}"),
        "time_created_ns": 1_700_000_000_000_000_000 + record,
        "input_sizes": [[8]], "output_sizes": [[8]], "input_dtypes": ["Float"],
        "state": state, "retired": state == "completed",
    })
}

/// A dump of a job with two ranks.
pub fn dump(entries: &[Value]) -> Value {
    let config = json!({"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1]"}});
    json!({"version": "2.4", "pg_config": config, "entries": entries})
}

/// The line on which a rank, whose pid is `pid + rank`, finishes creating the communicator 0xa0.
pub fn init_line(pid: u32, rank: u32, size: u32, id: u64) -> String {
    let pid = pid + rank;
    format!(
        "h:{pid}:{pid} [{rank}] NCCL INFO comm 0xa0 rank {rank} nranks {size} cudaDev {rank} \
         busId {rank}000 commId {id:#x} - Init COMPLETE\n"
    )
}

/// The line of a call on the communicator 0xa0.
pub fn op_line(pid: u32, name: &str, count: u64, size: u32) -> String {
    format!(
        "h:{pid}:{pid} [0] NCCL INFO {name}: opCount 0 sendbuff 0x10 recvbuff 0x20 count {count} \
         datatype 7 op 0 root 0 comm 0xa0 [nranks={size}] stream 0x5\n"
    )
}

/// The log of a job in which rank `r` makes `calls[r]` allreduces.
pub fn nccl_log(pid: u32, id: u64, calls: &[u64]) -> String {
    let size = calls.len() as u32;
    let mut log: String = (0..size).map(|rank| init_line(pid, rank, size, id)).collect();
    for call in 0..*calls.iter().max().unwrap() {
        let callers = (0..size).filter(|&rank| call < calls[rank as usize]);
        log.extend(callers.map(|rank| op_line(pid + rank, "AllReduce", 100 + call, size)));
    }
    log
}

/// The two lines with which a rank of the default group times out, at `time` such as `1206 18:44`.
pub fn timeout_lines(rank: u32, time: &str, number: u64, op: &str, count: u64) -> String {
    let header = format!("[rank{rank}]:[E{time}:12.1 ProcessGroupNCCL.cpp:632]");
    format!(
        "{header} [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, \
         OpType={op}, NumelIn={count}, NumelOut={count}, Timeout(ms)=600000) ran for 60001{rank} \
         milliseconds before timing out.\n\
         {header} [PG ID 0 PG GUID 0(default_pg) Rank {rank}]  failure detected by watchdog at work \
         sequence id: {number} PG status: last enqueued work: {number}, last completed work: {}\n",
        number - 1
    )
}
