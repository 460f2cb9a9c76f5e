//! RCCL's structured logs (`RCCL_REPLAY_FILE`), one file for each process.
//!
//! The binary form, the text form and the JSON that AMD's converter writes all hold the same
//! record, [`Raw`], whose fields mean different things in different calls.

mod binary;
mod text;

use std::path::Path;
use std::sync::Arc;

use collscope_model::job::{PeerCounts, Source, Time};
use collscope_model::{Job, OpKind};

use super::calls::{self, Calls, Ending, Init, Op, Process, Record, What};
use super::files::File;
use super::importer::{Importer, Input, Reading};
use super::limits::MAX_CALLS;

pub struct RcclLogs;

impl Importer for RcclLogs {
    type Held = Process;

    const LOOKS_FOR: &'static [&'static str] =
        &["RCCL's structured logs, text or binary (set RCCL_REPLAY_FILE)"];

    fn detect(&self, head: &[u8]) -> bool {
        binary::is_record(head) || text::is_text(head) || text::is_json(head)
    }

    fn read(&self, input: Input<'_>) -> Reading<Process> {
        let file = input.file;
        let Log { process, fault, .. } = if binary::is_record(&input.content.head) {
            binary::read(input.content.into_reader(), file)
        } else if text::is_text(&input.content.head) {
            text::read(input.content.into_reader(), file)
        } else {
            match input.whole() {
                Ok((bytes, None)) => text::read_json(bytes, file),
                Ok((_, Some(why))) | Err(why) => return Reading::unusable(why),
            }
        };
        let calls = process.records.len();
        let fault =
            fault.map(|why| format!("damaged RCCL log: {why}; {calls} of its calls were read"));
        Reading::of(process, fault)
    }

    fn unreadable(&self, file: &File, has_namesake: bool) -> Option<Process> {
        has_namesake.then(|| Process { ending: Ending::Cut, ..Process::new(file) })
    }

    fn assemble(&self, files: Vec<(File, Process)>) -> Vec<Job> {
        let processes = files.into_iter().map(|(_, process)| process).collect();
        calls::jobs(processes, Source::RcclLog)
    }
}

/// The calls, in the order of their codes.
const NAMES: [&str; 32] = [
    "Broadcast",
    "Reduce",
    "AllGather",
    "ReduceScatter",
    "AllReduce",
    "AllReduceWithBias",
    "Send",
    "Recv",
    "AllToAll",
    "AllToAllv",
    "Gather",
    "Scatter",
    "Bcast",
    "GroupStart",
    "GroupEnd",
    "GroupSimulatedEnd",
    "GetUniqueId",
    "CommInitDev",
    "CommInitRank",
    "CommInitAll",
    "CommInitRankConfig",
    "CommSplit",
    "CommFinalize",
    "CommDestroy",
    "CommAbort",
    "CommRegister",
    "CommDeregister",
    "MemAlloc",
    "MemFree",
    "RedOpCreatePreMulSum",
    "RedOpDestroy",
    "OtherCall",
];

/// Times before this (2001, in milliseconds) have been made relative by the converter.
const EARLIEST_MS: f64 = 1e12;

/// One record, with RCCL's own use of its fields.
#[derive(Clone, Debug, Default, PartialEq)]
struct Raw<'a> {
    name: &'a str,
    pid: Option<u32>,
    /// It has been through the recorder's text form.
    from_text: bool,
    thread: Option<u64>,
    device: Option<u32>,
    time_ms: f64,
    captured: bool,
    op_count: Option<u64>,
    send_buffer: u64,
    recv_buffer: u64,
    count: Option<u64>,
    datatype: Option<i64>,
    op: Option<i64>,
    root: Option<i64>,
    size: Option<i64>,
    comm: u64,
    stream: Option<u64>,
    rank: Option<i64>,
    id: Option<u64>,
}

/// What one file holds, and what is wrong with it.
pub struct Log {
    pub process: Process,
    pub fault: Option<String>,
    shared: Calls,
    /// The last record, if it was a `Bcast`, which logs the `Broadcast` inside it as well.
    bcast: Option<(u64, u64, Option<u64>, Option<u64>)>,
}

impl Log {
    fn new(file: &File) -> Self {
        let process = Process { shows_groups: true, ..Process::new(file) };
        Self { process, fault: None, shared: Calls::default(), bcast: None }
    }

    fn cut(&mut self, fault: String) {
        self.process.ending = Ending::Cut;
        self.fault.get_or_insert(fault);
    }

    /// Takes the host, and the pid if no record had it, from `<stem>.<pid>.<host><extension>`.
    fn finish(mut self) -> Self {
        let (pid, host) = named_process(&self.process.path, self.process.pid).unzip();
        self.process.pid = self.process.pid.or(pid);
        self.process.host = self.process.host.take().or(host);
        self
    }

    fn add(&mut self, raw: &Raw<'_>) -> Result<(), String> {
        if self.process.records.len() >= MAX_CALLS {
            return Err(format!("it has more than the limit of {MAX_CALLS} calls"));
        }
        self.process.pid = self.process.pid.or(raw.pid);
        let arguments = (raw.comm, raw.recv_buffer, raw.count, raw.thread);
        let previous =
            std::mem::replace(&mut self.bcast, (raw.name == "Bcast").then_some(arguments));
        if raw.name == "Broadcast" && previous == Some(arguments) {
            return Ok(());
        }
        if let Some(what) = self.what(raw).map_err(|why| format!("its {} {why}", raw.name))? {
            // Whole milliseconds first: nanoseconds since 1970 do not fit a float.
            let ns =
                (raw.time_ms as u64).checked_mul(1_000_000).filter(|_| raw.time_ms >= EARLIEST_MS);
            let ns =
                ns.and_then(|ns| ns.checked_add((raw.time_ms.fract() * 1e3).round() as u64 * 1000));
            let time = ns.and_then(Time::from_unix_ns);
            self.process.records.push(Record { time, thread: raw.thread, what });
        }
        Ok(())
    }

    fn what(&mut self, raw: &Raw<'_>) -> Result<Option<What>, &'static str> {
        let comm = raw.comm;
        let size = || raw.size.and_then(calls::size).ok_or("has no possible number of ranks");
        let rank = || {
            let size = size()?;
            raw.rank
                .and_then(calls::index)
                .filter(|&rank| rank < size)
                .ok_or("has no possible rank")
        };
        let kind = match raw.name {
            "Bcast" => OpKind::Broadcast,
            "AllReduceWithBias" => OpKind::AllReduce,
            "GroupStart" => return Ok(Some(What::GroupStart)),
            "GroupEnd" | "GroupSimulatedEnd" => return Ok(Some(What::GroupEnd)),
            // The init records say all that these do.
            "GetUniqueId" | "CommInitAll" => return Ok(None),
            "CommInitDev" | "CommInitRank" | "CommInitRankConfig" => {
                let has_pointer = raw.name == "CommInitDev";
                let device = raw.root.and_then(calls::index).filter(|_| has_pointer).or(raw.device);
                let comm = Some(comm).filter(|&comm| has_pointer && comm != 0);
                let rank = raw.rank.and_then(calls::index).ok_or("has no possible rank")?;
                let init =
                    Init { comm, id: raw.id, size: size()?, rank, device, ..Init::default() };
                return Ok(Some(What::Init(Box::new(init))));
            }
            "CommSplit" => return Ok(Some(split(raw))),
            "CommDestroy" => return Ok(Some(What::Destroy { comm, returned: false })),
            "CommAbort" => return Ok(Some(What::Abort { comm })),
            "CommRegister" => {
                let (address, bytes) = (raw.send_buffer, raw.count.unwrap_or(0));
                return Ok(Some(What::Register { comm, address, bytes, handle: raw.recv_buffer }));
            }
            "CommDeregister" => {
                return Ok(Some(What::Deregister { comm, handle: raw.recv_buffer }));
            }
            name if NAMES[..13].contains(&name) => name.parse().unwrap_or(OpKind::Other),
            // A later release's new collective.
            name if !NAMES.contains(&name) && raw.op_count.is_some() && comm != 0 => OpKind::Other,
            name => return Ok(Some(What::Other(name.into()))),
        };
        // A captured call runs only when its graph is launched, and is logged again then.
        if raw.captured {
            return Ok(Some(What::Other(format!("captured {}", raw.name).into())));
        }
        let count = raw.count.filter(|_| kind != OpKind::AllToAllV);
        let mut call = calls::call(kind, count, [raw.datatype, raw.op, raw.root]);
        if kind == OpKind::Other || raw.name == "AllReduceWithBias" {
            call.name = Some(raw.name.into());
        }
        (call.stream, call.thread) = (raw.stream, raw.thread);
        Ok(Some(What::Op(Op {
            call: self.shared.share(call),
            comm,
            size: Some(size()?),
            rank: Some(rank()?),
            device: raw.device,
            op_count: raw.op_count,
            task: None,
        })))
    }

    /// Gives an all-to-all-v its sizes, which follow its record.
    fn set_peer_counts(&mut self, record: usize, send: Vec<u64>, recv: Vec<u64>) {
        let Some(Record { what: What::Op(op), .. }) = self.process.records.get_mut(record) else {
            return;
        };
        let size = op.size.map(|size| size as usize);
        if op.call.kind == OpKind::AllToAllV && size == Some(send.len()) && size == Some(recv.len())
        {
            let total = |counts: &[u64]| counts.iter().copied().reduce(u64::saturating_add);
            let mut call = (*op.call).clone();
            (call.count, call.recv_count) = (total(&send), total(&recv));
            call.peer_counts = Some(Box::new(PeerCounts { send, recv }));
            op.call = self.shared.share(call);
        }
    }
}

/// The recorder's text form prints a split's values one place late: `color` holds the low half of
/// the child's pointer, `key` the color, and `newcomm` the key.
fn split(raw: &Raw<'_>) -> What {
    let (first, second) = (raw.size.unwrap_or(-1), raw.rank.unwrap_or(-1));
    let looks_unshifted =
        raw.comm > u32::MAX.into() && raw.comm < 1 << 56 || (1..4096).contains(&first);
    let (color, key, child) = if raw.from_text && !looks_unshifted {
        (second, i64::from(raw.comm as i32), None)
    } else {
        (first, second, Some(raw.comm).filter(|&child| child != 0))
    };
    What::Split { parent: raw.id.unwrap_or(0), color: (color != -1).then_some(color), key, child }
}

fn named_process(path: &Path, pid: Option<u32>) -> Option<(u32, Arc<str>)> {
    let mut name = path.file_name()?.to_str()?;
    for extension in [".gz", ".json", ".standard", ".sanitized", ".bin", ".log", ".txt", ".dat"] {
        name = name.strip_suffix(extension).unwrap_or(name);
    }
    name.match_indices('.').find_map(|(dot, _)| {
        let (number, host) = name[dot + 1..].split_once('.')?;
        let number = number.parse().ok().filter(|&number| pid.is_none_or(|pid| pid == number))?;
        Some((number, host.into()))
    })
}
