//! Ranks, ops and call sites as the findings name them.

use collscope_model::job::{Frame, OpRecord, Rank, Source};
use collscope_model::text::{duration, rank_ranges};
use collscope_model::{Job, OpKind};

use super::index::{Index, Seat};
use super::verdict::{Finding, sorted};

const RANGES_SHOWN: usize = 8;
const FRAMES_SHOWN: usize = 3;
const SIDES_SHOWN: usize = 4;

/// `rank 3` or `ranks 0-2,5`, from sorted ranks.
pub(super) fn ranks(ranks: &[u32]) -> String {
    format!("rank{} {}", plural(ranks.len()), rank_ranges(ranks, RANGES_SHOWN))
}

/// `1 op` or `2 ops`.
pub(super) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", plural(count))
}

fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}

/// The form of a word that agrees with so many ranks.
pub(super) fn agree<'w>(count: usize, one: &'w str, many: &'w str) -> &'w str {
    if count == 1 { one } else { many }
}

pub(super) fn is(count: usize) -> &'static str {
    agree(count, "is", "are")
}

pub(super) fn time(ns: i64) -> String {
    duration(ns.max(0) as u64)
}

/// The first few items, and how many more there are.
pub(super) fn list(items: &[String], most: usize) -> String {
    let shown = items[..items.len().min(most)].join(", ");
    match items.len().saturating_sub(most) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Ranks, with the host, process and device of a single one or the host that several share.
pub(super) fn who(index: &Index, of: &[usize]) -> String {
    let hosts = sorted(of.iter().map(|&rank| index.rank(rank).host.as_deref()));
    let mut parts = Vec::new();
    if let [Some(host)] = hosts[..] {
        parts.push(host.to_owned());
    }
    if let [only] = of {
        parts.extend(index.rank(*only).pid.map(|pid| format!("pid {pid}")));
        parts.extend(index.rank(*only).device.map(|device| format!("device {device}")));
    }
    let ranks = ranks(&index.globals(of.iter().copied()));
    if parts.is_empty() { ranks } else { format!("{ranks} ({})", parts.join(", ")) }
}

pub(super) fn kind(op: &OpRecord) -> &str {
    match op.call.kind {
        OpKind::Other => op.call.name.as_deref().unwrap_or("op"),
        kind => kind.name(),
    }
}

/// `allreduce #12`, or `send #3 to rank 1`.
pub(super) fn op(index: &Index, rank: usize, op: &OpRecord) -> String {
    let record = index.rank(rank);
    let peer = match op.call.kind {
        OpKind::Send => format!(" to {}", place(index, record, op, op.call.peer)),
        OpKind::Recv => format!(" from {}", place(index, record, op, op.call.peer)),
        _ => String::new(),
    };
    format!("{} #{}{peer}", kind(op), record.number_of(op))
}

/// `allreduce #12 on "dp"`.
pub(super) fn op_on(index: &Index, rank: usize, of: &OpRecord) -> String {
    let comm = index.job.comm(index.rank(rank).member_of(of).comm);
    format!("{} on \"{}\"", op(index, rank, of), comm.label())
}

/// A rank of an op's communicator, by its global rank where that is known.
fn place(index: &Index, rank: &Rank, op: &OpRecord, place: Option<u32>) -> String {
    match place.map(|place| (place, index.global_rank(rank.member_of(op).comm, place))) {
        Some((_, Some(global))) => format!("rank {global}"),
        Some((place, None)) => format!("the communicator's rank {place}"),
        None => "any rank".to_owned(),
    }
}

/// `"dp" (4 ranks)`, with the library if the job has several.
pub(super) fn comm(index: &Index, lane: usize) -> String {
    let comm = index.comm_of(lane);
    let ends = [index.job.comms().first(), index.job.comms().last()];
    let several = ends.into_iter().flatten().any(|other| other.library != comm.library);
    let mut parts = Vec::from_iter(several.then(|| comm.library.to_string()));
    parts.extend(comm.size.map(|size| count(size as usize, "rank")));
    match &parts[..] {
        [] => format!("\"{}\"", comm.label()),
        _ => format!("\"{}\" ({})", comm.label(), parts.join(", ")),
    }
}

/// An op with its arguments: `allreduce of 256 f32, sum`.
pub(super) fn call(index: &Index, rank: usize, op: &OpRecord) -> String {
    let (call, record) = (&op.call, index.rank(rank));
    let mut text = kind(op).to_owned();
    match (call.count, call.dtype) {
        _ if call.kind == OpKind::Barrier => {}
        (Some(0), _) if call.kind == OpKind::Other => {}
        (Some(count), Some(dtype)) => text += &format!(" of {count} {dtype}"),
        (Some(count), None) => text += &format!(" of {count} elements"),
        (None, Some(dtype)) => text += &format!(" of {dtype}"),
        (None, None) => {}
    }
    if let Some(reduction) = call.reduction.filter(|_| call.kind.reduces()) {
        text += &format!(", {reduction}");
    }
    match call.kind {
        OpKind::Send => text + " to " + &place(index, record, op, call.peer),
        OpKind::Recv => text + " from " + &place(index, record, op, call.peer),
        kind if kind.has_root() && call.peer.is_some() => {
            text + ", root " + &place(index, record, op, call.peer)
        }
        _ => text,
    }
}

/// The stack from the first frame outside PyTorch's own wrappers, which are the same for any call.
fn frames(op: &OpRecord) -> &[Frame] {
    let stack = op.call.stack.as_deref().unwrap_or_default();
    let wrapper = |frame: &Frame| {
        ["torch/distributed/distributed_c10d", "torch/distributed/c10d_logger"]
            .iter()
            .any(|file| frame.file.contains(file))
    };
    &stack[stack.iter().position(|frame| !wrapper(frame)).unwrap_or(0)..]
}

fn frame(frame: &Frame) -> String {
    let function = frame.function.as_ref().map(|name| format!(" in {name}"));
    format!("{}:{}{}", frame.file, frame.line, function.unwrap_or_default())
}

/// ` [tag] at train.rs:88`, or nothing.
pub(super) fn site(op: &OpRecord) -> String {
    let tag = op.call.tag.as_ref().map(|tag| format!(" [{tag}]"));
    let at = frames(op).first().map(|first| format!(" at {}", frame(first)));
    tag.into_iter().chain(at).collect()
}

/// The callers of an op's call site, as continuation lines.
pub(super) fn callers(op: &OpRecord) -> impl Iterator<Item = String> {
    frames(op).iter().take(FRAMES_SHOWN).skip(1).map(|caller| format!("  from {}", frame(caller)))
}

/// One line for each distinct text, about the ranks that share it, the largest group first.
pub(super) fn by_text(
    texts: impl IntoIterator<Item = (String, usize)>,
    line: impl Fn(&[usize], &str) -> Vec<String>,
) -> Vec<String> {
    let texts = sorted(texts);
    let mut groups: Vec<_> = texts.chunk_by(|a, b| a.0 == b.0).collect();
    groups.sort_by_key(|group| (std::cmp::Reverse(group.len()), group[0].1));
    let ranks = |group: &[(String, usize)]| group.iter().map(|text| text.1).collect::<Vec<_>>();
    let shown = groups.iter().take(SIDES_SHOWN);
    let mut lines: Vec<String> = shown.flat_map(|group| line(&ranks(group), &group[0].0)).collect();
    let rest: usize = groups.iter().skip(SIDES_SHOWN).map(|group| group.len()).sum();
    if rest > 0 {
        lines.push(format!("and {}", count(rest, "other rank")));
    }
    lines
}

impl Finding {
    /// Says which op the finding is about.
    pub(super) fn about(mut self, index: &Index, seat: &Seat, op: Option<&OpRecord>) -> Self {
        let comm = index.comm_of(seat.lane);
        self.comm = Some(comm.id.to_string());
        self.comm_name = comm.name.as_deref().map(str::to_owned);
        self.seq = op.map(|op| index.rank(seat.rank).number_of(op));
        self
    }
}

/// What to record next time, so that the answer is certain.
pub(super) fn advice(job: &Job) -> Vec<String> {
    const PLUGIN: &str = "run with NCCL_PROFILER_PLUGIN=libnccl_profiler_collscope.so and \
                          COLLSCOPE_DIR set, which records when each op ends";
    const DUMPS: &str = "for PyTorch, set TORCH_FR_BUFFER_SIZE=2000 and keep every rank's dump";
    let lines = job.ranks().iter().flat_map(|rank| match rank.source {
        Source::NcclLog if !rank.identified => {
            &["set NCCL_DEBUG_SUBSYS=INIT,COLL, so that the log names its ranks", PLUGIN][..]
        }
        Source::NcclLog | Source::RcclLog | Source::TorchWatchdog => &[PLUGIN, DUMPS],
        Source::TorchDump => {
            &["dump all ranks once the job has stopped, and keep every file", PLUGIN]
        }
        _ => &["set COLLSCOPE_DIR on every rank, keep all its files, and let a hang reach its \
                timeout; with the NCCL plugin, leave kernel_events on"],
    });
    let mut advice: Vec<&str> = Vec::new();
    for line in lines {
        if !advice.contains(line) {
            advice.push(line);
        }
    }
    advice.into_iter().map(|line| format!("next time: {line}")).collect()
}
