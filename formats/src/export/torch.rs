//! PyTorch Flight Recorder dumps, shaped so that `torchfrtrace` reads them rightly.
//!
//! That analyzer lines ranks up by `record_id` and takes an op that a wrapped ring has lost for
//! one that was never issued. So each group is cut to the ops that all its ranks still hold, and
//! all ranks number their entries from the same start. It also matches a send as if it were a
//! collective of the whole group, so each sender and receiver get a group of their own.

use std::collections::{BTreeMap, BTreeSet};

use collscope_analysis::stats::is_unfinished;
use collscope_model::job::{Call, Comm, CommId, History, OpRecord, OpState, Rank, Time};
use collscope_model::{DType, Job, OpKind};
use rustc_hash::FxHashMap;

use super::pickle::Pickle;

/// What a dump's name begins with. The rank follows.
pub const FILE_PREFIX: &str = "comm_lib_trace_rank_";

/// The first key and value of our dumps, which tell them from torch's own.
const MARKER: (&str, &str) = ("exporter", "collscope");
/// The libraries that the analyzer takes without a warning at every comparison.
const TORCH_LIBRARIES: [&str; 7] = ["nccl", "ncclx", "gloo", "rccl", "rcclx", "mccl", "xccl"];

/// Whether a file that begins with these bytes (64 will do) was written by [`Dumps`].
pub fn is_exported(first_bytes: &[u8]) -> bool {
    let ours = Pickle::of(|pickle| {
        pickle.dict(|top| {
            top.text(MARKER.0).text(MARKER.1);
        });
    });
    // Without the opcodes that close the dict and the pickle.
    first_bytes.starts_with(&ours[..ours.len() - 2])
}

/// Ops that ranks match by their sequence number: a process group in the dump.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Channel {
    comm: CommId,
    /// The global ranks of the sender and the receiver; `None` for the collectives.
    pair: Option<(u32, u32)>,
}

/// The dumps of one job.
pub struct Dumps<'a> {
    job: &'a Job,
    /// Each communicator's name in the dumps, and its global ranks as torch writes them.
    groups: Vec<(String, String)>,
    /// The first sequence number that every rank of a channel still holds.
    first_shared: FxHashMap<Channel, u64>,
    first_record_id: u64,
}

impl<'a> Dumps<'a> {
    /// Works out what the ranks' dumps must agree on.
    pub fn new(job: &'a Job) -> Self {
        let mut first_shared: FxHashMap<Channel, u64> = FxHashMap::default();
        let mut members = vec![BTreeSet::new(); job.comms().len()];
        for rank in job.ranks() {
            for member in &rank.members {
                members[member.comm.0 as usize].insert(rank.rank);
            }
            for (channel, first) in window_starts(job, rank) {
                let shared = first_shared.entry(channel).or_default();
                *shared = first.max(*shared);
            }
        }
        let mut uses: FxHashMap<&str, usize> = FxHashMap::default();
        job.comms().iter().for_each(|comm| *uses.entry(&comm.id).or_default() += 1);
        let group = |(comm, mut ranks): (&Comm, BTreeSet<u32>)| {
            ranks.extend(comm.ranks.iter().flatten());
            if let Some(size) = comm.size.filter(|&size| Some(size) == job.world_size()) {
                ranks.extend(0..size);
            }
            let name = match uses[&*comm.id] {
                1 => comm.id.to_string(),
                _ => format!("{}:{}", comm.library, comm.id),
            };
            (name, format!("{:?}", Vec::from_iter(ranks)))
        };
        let groups = job.comms().iter().zip(members).map(group).collect();
        let first_record_id = first_shared.values().copied().max().unwrap_or(0);
        Self { job, groups, first_shared, first_record_id }
    }

    /// How many ops torch has no way to state: unknown kinds, and transfers with no other rank.
    pub fn left_out(&self) -> usize {
        let unstated = |rank: &Rank| {
            rank.ops.iter().filter(|op| channel(self.job, rank, op).is_none()).count()
        };
        self.job.ranks().iter().map(unstated).sum()
    }

    /// One rank's dump.
    pub fn pickle(&self, rank: &Rank) -> Vec<u8> {
        let kept = |op: &'_ OpRecord| {
            let channel = channel(self.job, rank, op)?;
            let shared = op.seq >= self.first_shared.get(&channel).copied().unwrap_or(0);
            (shared || is_unfinished(op)).then_some(channel)
        };
        let entries: Vec<_> = rank.ops.iter().filter_map(|op| Some((kept(op)?, op))).collect();
        let groups = self.groups_of(rank, &entries);
        Pickle::of(|pickle| {
            pickle.dict(|top| {
                top.text(MARKER.0).text(MARKER.1);
                top.text("version").text("2.10");
                top.text("comm_lib_version").text("");
                top.text("pg_config").dict(|all| groups.values().for_each(|one| one.config(all)));
                top.text("pg_status").dict(|all| groups.values().for_each(|one| one.status(all)));
                let numbered = entries.iter().enumerate();
                top.text("entries").list(numbered, |list, (at, &(channel, op))| {
                    list.dict(|entry| {
                        entry.text("record_id").int(self.first_record_id.saturating_add(at as u64));
                        self.entry(entry, channel, &groups[&channel], op);
                    })
                });
            });
        })
    }

    fn groups_of(&self, rank: &Rank, entries: &[(Channel, &OpRecord)]) -> BTreeMap<Channel, Group> {
        let new = |channel: Channel, id: usize| {
            let (name, ranks) = &self.groups[channel.comm.0 as usize];
            let desc = self.job.comm(channel.comm).name.as_deref().unwrap_or("undefined").into();
            let (name, ranks) = match channel.pair {
                None => (name.clone(), ranks.clone()),
                Some((from, to)) => (
                    format!("{name}:{from}->{to}"),
                    format!("[{}, {}]", from.min(to), from.max(to)),
                ),
            };
            Group { id: id as u64, name, desc, ranks, enqueued: 0, completed: 0 }
        };
        let mut groups = BTreeMap::new();
        for member in &rank.members {
            let channel = Channel { comm: member.comm, pair: None };
            let enqueued = member.progress.enqueued.unwrap_or(0);
            let completed = member.progress.completed.unwrap_or(0);
            let id = groups.len();
            groups.entry(channel).or_insert(Group { enqueued, completed, ..new(channel, id) });
        }
        for &(channel, op) in entries {
            let id = groups.len();
            let group = groups.entry(channel).or_insert_with(|| new(channel, id));
            group.enqueued = group.enqueued.max(op.seq.saturating_add(1));
            if op.state.is_complete() {
                group.completed = group.completed.max(op.seq.saturating_add(1));
            }
        }
        groups
    }

    fn entry(&self, entry: &mut Pickle, channel: Channel, group: &Group, op: &OpRecord) {
        let (call, comm) = (&*op.call, self.job.comm(channel.comm));
        let number = op.seq.saturating_add(1);
        entry.text("pg_id").int(group.id);
        entry.text("process_group").pair(&group.name, &group.desc);
        entry.text("collective_seq_id").int(number);
        entry.text("p2p_seq_id").int(if channel.pair.is_some() { number } else { 0 });
        entry.text("op_id").int(number);
        entry.text("is_p2p").bool(channel.pair.is_some());
        entry.text("profiling_name").text(&profiling_name(comm, channel, call));

        let (input, output) = elements(call, comm.size.unwrap_or(1));
        for (key, elements) in [("input_sizes", input), ("output_sizes", output)] {
            entry.text(key).list([elements], |sizes, n| sizes.list([n], Pickle::int));
        }
        for key in ["input_dtypes", "output_dtypes"] {
            entry.text(key).list(call.dtype.and_then(dtype_name), Pickle::text);
        }

        let (state, retired) = match op.state {
            state if state.is_complete() => ("completed", true),
            OpState::Pending => ("scheduled", false),
            OpState::Started => ("started", false),
            _ if is_unfinished(op) => ("started", false),
            _ => ("scheduled", true),
        };
        let completed = op.end.filter(|_| op.state.is_complete());
        entry.text("state").text(state).text("retired").bool(retired);
        entry.text("time_created_ns").int(op.begin.map_or(0, Time::unix_ns));
        entry.text("time_discovered_started_ns").int_or_none(op.started.map(Time::unix_ns));
        entry.text("time_discovered_completed_ns").int_or_none(completed.map(Time::unix_ns));
        if let Some(ns) = op.running_ns() {
            entry.text("duration_ms").float(ns as f64 / 1e6);
        }
        entry.text("timeout_ms").int(call.timeout_ms.unwrap_or(0));
        if let Some(thread) = call.thread {
            entry.text("thread_id").text(&thread.to_string());
        }
        entry.text("frames").list(call.stack.as_deref().unwrap_or_default(), |frames, frame| {
            frames.dict(|one| {
                one.text("name").text(frame.function.as_deref().unwrap_or(""));
                one.text("filename").text(&frame.file).text("line").int(frame.line);
            })
        });
    }
}

/// A process group as one rank's dump states it.
struct Group {
    id: u64,
    name: String,
    desc: String,
    ranks: String,
    enqueued: u64,
    completed: u64,
}

impl Group {
    fn config(&self, all: &mut Pickle) {
        all.text(&self.name).dict(|config| {
            config.text("name").text(&self.name).text("desc").text(&self.desc);
            config.text("ranks").text(&self.ranks);
        });
    }

    fn status(&self, all: &mut Pickle) {
        let last = |ops: u64| if ops == 0 { -1 } else { i128::from(ops) };
        all.text(&self.id.to_string()).dict(|status| {
            status.text("last_enqueued_collective").int(last(self.enqueued));
            status.text("last_started_collective").int(-1);
            status.text("last_completed_collective").int(last(self.completed));
        });
    }
}

/// The channel of an op, or `None` if torch cannot state it.
fn channel(job: &Job, rank: &Rank, op: &OpRecord) -> Option<Channel> {
    let comm = rank.member_of(op).comm;
    op_name(&op.call)?;
    if !op.call.kind.is_p2p() {
        return Some(Channel { comm, pair: None });
    }
    let peer = job.comm(comm).global_rank(op.call.peer?).filter(|&peer| peer != rank.rank)?;
    let pair = if op.call.kind == OpKind::Send { (rank.rank, peer) } else { (peer, rank.rank) };
    Some(Channel { comm, pair: Some(pair) })
}

/// Where the unbroken run of ops that ends each of a rank's wrapped rings begins.
fn window_starts(job: &Job, rank: &Rank) -> impl Iterator<Item = (Channel, u64)> + use<> {
    let mut runs: FxHashMap<Channel, (u64, u64)> = FxHashMap::default();
    for op in rank.ops.iter().filter(|op| rank.member_of(op).history == History::Window) {
        // An op that torch cannot name still takes its place in the sequence.
        let collective = Channel { comm: rank.member_of(op).comm, pair: None };
        let own = if op.call.kind.is_p2p() { channel(job, rank, op) } else { Some(collective) };
        let Some(own) = own else { continue };
        let (first, last) = runs.entry(own).or_insert((op.seq, op.seq));
        if op.seq > last.saturating_add(1) {
            *first = op.seq;
        }
        *last = op.seq;
    }
    runs.into_iter().map(|(channel, (first, _))| (channel, first))
}

fn profiling_name(comm: &Comm, channel: Channel, call: &Call) -> String {
    let library = comm.library.to_ascii_lowercase();
    let library = if TORCH_LIBRARIES.contains(&&*library) { &library } else { "c10d" };
    let name = op_name(call).unwrap_or_default();
    // Peers are ranks of the pair's own group, which torch orders by global rank.
    match channel.pair.map(|(from, to)| (u8::from(from > to), u8::from(to > from))) {
        None => format!("{library}:{name}"),
        Some((from, to)) if call.kind == OpKind::Send => format!("{library}:{name} {from}->{to}"),
        Some((from, to)) => format!("{library}:{name} {to}<-{from}"),
    }
}

/// torch's name for a call. The analyzer stops at a name that it does not know.
fn op_name(call: &Call) -> Option<&'static str> {
    Some(match call.kind {
        OpKind::AllReduce => "all_reduce",
        OpKind::AllGather => "_all_gather_base",
        OpKind::ReduceScatter => "_reduce_scatter_base",
        OpKind::AllToAll | OpKind::AllToAllV => "all_to_all",
        OpKind::Broadcast
        | OpKind::Reduce
        | OpKind::Gather
        | OpKind::Scatter
        | OpKind::Barrier
        | OpKind::Send
        | OpKind::Recv => call.kind.name(),
        _ => return None,
    })
}

/// The elements of a call's input and output. The analyzer needs a shape, so unknown is 0.
fn elements(call: &Call, ranks: u32) -> (u64, u64) {
    let count = call.count.unwrap_or(0);
    let whole = count.saturating_mul(ranks.into());
    match call.kind {
        OpKind::AllGather | OpKind::Gather => (count, whole),
        OpKind::ReduceScatter | OpKind::Scatter => (whole, count),
        OpKind::AllToAll => (whole, whole),
        OpKind::AllToAllV => {
            let per_peer = call.peer_counts.as_ref();
            let received = per_peer.map(|n| n.recv.iter().copied().fold(0, u64::saturating_add));
            (count, call.recv_count.or(received).unwrap_or(count))
        }
        _ => (count, count),
    }
}

fn dtype_name(dtype: DType) -> Option<&'static str> {
    Some(match dtype {
        DType::I8 => "Char",
        DType::U8 => "Byte",
        DType::I16 => "Short",
        DType::I32 => "Int",
        DType::U32 => "UInt32",
        DType::I64 => "Long",
        DType::U64 => "UInt64",
        DType::F16 => "Half",
        DType::F32 => "Float",
        DType::F64 => "Double",
        DType::BF16 => "BFloat16",
        DType::F8E4M3 => "Float8_e4m3fn",
        DType::F8E5M2 => "Float8_e5m2",
        DType::Bool => "Bool",
        DType::C64 => "ComplexFloat",
        DType::C128 => "ComplexDouble",
        _ => return None,
    })
}
