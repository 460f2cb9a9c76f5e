//! A job as collscope's own files, made by the real writer.

use std::fs;
use std::mem::offset_of;

use collscope::{CommInfo, Config, DType, Op, Profiler};
use collscope_record::layout::Header;
use collscope_record::position::{self, Occasion};

use crate::job::Job;

const MINUTE_NS: u64 = 60_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Record,
    Snapshot,
    CallLog,
}

/// The file that a rank leaves: it is killed after ten minutes if the job hangs.
/// `crowded`: the record has no room for all its communicators.
pub fn file(job: &Job, rank: usize, kind: Kind, ring: usize, crowded: bool) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let mut config = Config::default();
    config.dir = Some(folder.path().to_owned());
    let ring = if crowded { 12_288 } else { ring }.to_string();
    let settings = [
        ("buffer_size", &*ring),
        ("sample_capacity", "4"),
        ("max_record_size", if crowded { "4M" } else { "16M" }),
        ("record_mode", "mapped"),
        ("call_log", if kind == Kind::CallLog { "true" } else { "false" }),
    ];
    settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
    let profiler = Profiler::new(config);
    let register = |(comm, place): (usize, usize)| {
        let members: Vec<u32> = job.comms[comm].iter().map(|&rank| rank as u32).collect();
        let info = CommInfo::new("sim", job.id + comm as u64, place as u32, members.len() as u32);
        (comm, profiler.communicator(info.members(&members)).register())
    };
    let comms: Vec<_> = job.memberships(rank).map(register).collect();
    let mut unfinished = Vec::new();
    for (at, call) in job.calls[rank].iter().enumerate() {
        let op = Op::new(call.kind, call.count as usize, DType::F32).stream(1);
        let op = call.peer.map_or(op, |peer| op.peer(peer as u32));
        let active = comms.iter().find(|own| own.0 == call.comm).unwrap().1.begin(op);
        if at < job.finished[rank] { _ = active.finish() } else { unfinished.push(active) }
    }
    let ending = if kind == Kind::CallLog { "calls" } else { "record" };
    let mut paths = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let path = paths.find(|path| path.extension().is_some_and(|end| end == ending)).unwrap();
    let mut bytes = fs::read(path).unwrap();
    unfinished.into_iter().for_each(|op| _ = op.finish());
    bytes.truncate(match kind {
        Kind::CallLog => {
            bytes.iter().rposition(|&byte| byte != 0).unwrap().next_multiple_of(8) + 128
        }
        _ => 8 * word(&bytes, offset_of!(Header, used)) as usize,
    });
    as_if_apart(&mut bytes, job, rank, kind);
    bytes
}

/// The line that a rank prints where there is no shared folder. In a healthy job none does.
pub fn position_lines(job: &Job, rank: usize) -> Vec<String> {
    if !job.hangs() {
        return Vec::new();
    }
    let record = tempfile::NamedTempFile::new().unwrap();
    fs::write(&record, file(job, rank, Kind::Record, 64, false)).unwrap();
    let is_waiting = job.finished[rank] < job.calls[rank].len();
    position::lines_of(record.path(), if is_waiting { Occasion::Trouble } else { Occasion::Idle })
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().unwrap())
}

/// Edits the header so that the rank was a process of its own, which has since ended. A snapshot
/// differs from the record only in its header too.
fn as_if_apart(bytes: &mut [u8], job: &Job, rank: usize, kind: Kind) {
    let start = job.start * 1_000_000_000;
    let is_earlier = start + 60 * MINUTE_NS < word(bytes, offset_of!(Header, start));
    let end =
        if is_earlier { start } else { word(bytes, offset_of!(Header, start)) } + 10 * MINUTE_NS;
    let mut set = |at: usize, value: u64| bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
    set(offset_of!(Header, pid_start), 1 + job.id % 1000 * 16 + rank as u64);
    set(offset_of!(Header, start), start);
    set(offset_of!(Header, heartbeat), end);
    set(offset_of!(Header, exited), u64::from(!job.hangs()));
    if kind == Kind::Snapshot {
        set(offset_of!(Header, kind), collscope_record::layout::FileKind::Snapshot as u64);
        set(offset_of!(Header, taken), end);
    }
}
