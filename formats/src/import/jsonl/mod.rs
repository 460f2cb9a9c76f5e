//! JSON Lines, as `collscope export` writes them and as any other tool may.
//!
//! Only `rank` and `op` are needed. What else is missing is filled in as a reader would expect:
//! one communicator of all ranks, ops numbered in their order, and success for an op that has an end.

mod line;
mod op;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use collscope_model::Job;
use collscope_model::job::{
    Call, Damage, History, JobBuilder, Member, Numbering, OpRecord, Rank, Source, Time,
};
use collscope_model::runs::{self, Clues, Key};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::de::IgnoredAny;

use super::files::{File, unix_ns};
use super::importer::{Importer, Input, Reading};
use super::limits::{MAX_CALLS, MAX_RANKS};
use super::{lines, open};
use line::{Line, number, text};

/// The calls of an export that move no data.
const EVENTS: [&str; 8] = [
    "comm_create",
    "comm_split",
    "comm_destroy",
    "register",
    "deregister",
    "group_start",
    "group_end",
    "other_call",
];
/// The `seq` of an op whose line gives none.
const UNNUMBERED: u64 = u64::MAX;
/// Times before 2001 count from the start of a job or a machine, and do not tell runs apart.
const EARLIEST_DATE_NS: u64 = 1_000_000_000_000_000_000;

pub struct JsonLines;

/// What the lines of one rank say of a communicator.
#[derive(Default)]
struct Membership {
    library: String,
    id: String,
    name: Option<Arc<str>>,
    place: Option<u32>,
    size: Option<u32>,
    mpi_rules: bool,
    closed: bool,
}

#[derive(Default)]
pub struct Listed {
    host: Option<Arc<str>>,
    members: Vec<Membership>,
    /// By library and id, joined.
    indices: FxHashMap<String, u32>,
    ops: Vec<OpRecord>,
    /// Lines that may have been its own were lost.
    cut: bool,
}

impl Importer for JsonLines {
    type Held = BTreeMap<u32, Listed>;

    const LOOKS_FOR: &'static [&'static str] =
        &["JSON Lines with `rank` and `op` in each, as `collscope export --format jsonl` writes"];

    fn detect(&self, head: &[u8]) -> bool {
        let objects = head.split(|byte| matches!(byte, b'\n' | b'\r'));
        let objects = objects.map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
        objects.take(8).any(|line| {
            let keys = serde_json::from_slice::<FxHashMap<String, IgnoredAny>>(line);
            keys.is_ok_and(|keys| keys.contains_key("rank") && keys.contains_key("op"))
        })
    }

    fn read(&self, input: Input<'_>) -> Reading<Self::Held> {
        let mut reader = Reader::default();
        let (mut read, mut bad, mut first_bad) = (0, 0, None);
        let end = lines::read(input.content.into_reader(), |line| {
            read += usize::from(!line.trim_ascii().is_empty());
            if let Err(why) = reader.add(line.trim_ascii()) {
                // A line with no trace of an object, such as a comment, was no op.
                reader.has_lost_lines |= line.iter().any(|byte| b"\"{}".contains(byte));
                bad += 1;
                first_bad.get_or_insert(format!("object {read}: {why}"));
            }
            if read < MAX_CALLS { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        let more =
            if bad > 1 { format!(", and {} more lines like it", bad - 1) } else { String::new() };
        let mut faults = Vec::from_iter(first_bad.map(|first| format!("left out {first}{more}")));
        faults.extend(reader.has_unmatched.then(|| {
            "the ops after it that have no `seq` cannot be matched between ranks".to_owned()
        }));
        faults.extend(end.error.as_ref().map(open::describe));
        faults.extend(
            (read >= MAX_CALLS).then(|| format!("only its first {MAX_CALLS} lines are read")),
        );
        let cut = reader.has_lost_lines || end.error.is_some() || read >= MAX_CALLS;
        reader.ranks.values_mut().for_each(|rank| rank.cut = cut);
        Reading { held: Some(reader.ranks).filter(|ranks| !ranks.is_empty()), faults }
    }

    fn assemble(&self, files: Vec<(File, Self::Held)>) -> Vec<Job> {
        let indexes = runs::split(&Vec::from_iter(files.iter().map(clues)));
        let with_file = |(file, ranks): (File, Self::Held)| {
            ranks.into_iter().map(move |(rank, listed)| (rank, (listed, file.clone())))
        };
        let runs = runs::distribute(files, &indexes).into_iter();
        runs.map(|run| job(run.into_iter().flat_map(with_file).collect())).collect()
    }
}

fn clues((file, ranks): &(File, BTreeMap<u32, Listed>)) -> Clues<'static> {
    let times = ranks.values().flat_map(|rank| &rank.ops).filter_map(|op| op.begin);
    let times = times.map(Time::unix_ns).filter(|&ns| ns >= EARLIEST_DATE_NS);
    Clues {
        job: Some(Key::of(file.path.parent())),
        places: ranks.keys().map(|rank| (Key::of(rank), Key::of(&file.path))).collect(),
        span: times.clone().min().zip(times.max()),
        written: file.modified.map(unix_ns),
        ..Clues::default()
    }
}

#[derive(Default)]
struct Reader {
    ranks: BTreeMap<u32, Listed>,
    calls: FxHashSet<Arc<Call>>,
    key: String,
    /// So the order of the later lines no longer gives their numbers.
    has_lost_lines: bool,
    has_unmatched: bool,
}

impl Reader {
    fn add(&mut self, bytes: &[u8]) -> Result<(), String> {
        if bytes.is_empty() {
            return Ok(());
        }
        let line: Line<'_> = serde_json::from_slice(bytes)
            .map_err(|error| error.to_string().replace(" at line 1 column", " at column"))?;
        let ranks = [Some(line.rank), line.comm_rank, line.peer, line.root];
        let highest = ranks.into_iter().filter_map(number).max().unwrap_or(0);
        if highest >= MAX_RANKS || number(line.comm_size) > Some(MAX_RANKS) {
            return Err(format!("it is beyond the limit of {MAX_RANKS} ranks"));
        }
        let is_event = EVENTS.contains(&&*line.op.0);
        let intern = |mut call: Call| {
            if self.has_lost_lines && line.seq.is_none() {
                (call.numbering, self.has_unmatched) = (Numbering::Unmatched, true);
            }
            self.calls.get(&call).cloned().unwrap_or_else(|| {
                let call = Arc::new(call);
                self.calls.insert(call.clone());
                call
            })
        };
        let op = (!is_event).then(|| op::op(&line, intern)).transpose()?;
        let rank = self.ranks.entry(line.rank.0).or_default();
        rank.host = rank.host.take().or_else(|| text(&line.host).map(Arc::from));
        if is_event && line.comm.is_none() {
            return Ok(());
        }

        let library = text(&line.library).unwrap_or("unknown");
        let id = text(&line.comm).or(text(&line.comm_name)).unwrap_or("world");
        self.key.clear();
        self.key.extend([library, "\n", id]);
        let member = rank.indices.get(&self.key).copied().unwrap_or_else(|| {
            let (library, id) = (library.to_owned(), id.to_owned());
            rank.members.push(Membership { library, id, ..Membership::default() });
            *rank.indices.entry(self.key.clone()).or_insert(rank.members.len() as u32 - 1)
        });
        let known = &mut rank.members[member as usize];
        known.name = known.name.take().or_else(|| text(&line.comm_name).map(Arc::from));
        known.place = known.place.or(number(line.comm_rank));
        known.size = known.size.or(number(line.comm_size).filter(|&size| size > 0));
        known.mpi_rules |= line.mpi_rules == Some(true);
        known.closed |= line.op.0 == "comm_destroy";
        let seq = number(line.seq).unwrap_or(UNNUMBERED);
        rank.ops.extend(op.map(|op| OpRecord { member, seq, ..op }));
        Ok(())
    }
}

fn job(ranks: BTreeMap<u32, (Listed, File)>) -> Job {
    let mut job = JobBuilder::default();
    let mut members_seen = FxHashMap::default();
    for (number, (listed, file)) in ranks {
        let mut rank = Rank::new(number, Source::JsonLines);
        (rank.path, rank.host, rank.ops) = (Some(file.path), listed.host, listed.ops);
        for own in listed.members {
            let id = job.comm(&own.library, &own.id);
            let comm = job.comm_mut(id);
            (comm.size, comm.name) = (comm.size.max(own.size), comm.name.take().or(own.name));
            comm.mpi_rules |= own.mpi_rules;
            // Without a place, a communicator's ranks are in the order of their global ranks.
            let seen = members_seen.entry(id).or_insert(0);
            let member = Member::new(id, own.place.or(Some(*seen)), History::Whole);
            *seen += 1;
            rank.members.push(Member { closed: own.closed, ..member });
        }
        drop_repeats(&mut rank.ops);
        number_ops(&mut rank);
        if listed.cut {
            rank.mark_damaged(Damage::Cut);
        }
        job.add_rank(rank);
    }
    for (id, seen) in members_seen {
        job.comm_mut(id).size.get_or_insert(seen);
    }
    job.finish()
}

/// A log collector may give a line twice. Equal lines without a number may be two ops under a
/// coarse clock, unless every line has a time and is there twice.
fn drop_repeats(ops: &mut Vec<OpRecord>) {
    let mut seen = FxHashSet::default();
    let key = |op: &OpRecord| (op.member, op.seq, op.begin, op.end, Arc::as_ptr(&op.call));
    let is_new: Vec<bool> = ops.iter().map(|op| seen.insert(key(op))).collect();
    let is_doubled = 2 * seen.len() == ops.len() && ops.iter().all(|op| op.begin.is_some());
    let mut is_new = is_new.into_iter();
    ops.retain(|op| {
        let is_numbered = op.seq != UNNUMBERED && op.call.numbering == Numbering::InOrder;
        is_new.next() == Some(true) || !(is_doubled || is_numbered)
    });
}

/// Puts a rank's ops in order, numbers those that have no number, and notes which of its
/// communicators have lost their first ops.
fn number_ops(rank: &mut Rank) {
    // A tool may write each op as it ends.
    if rank.ops.iter().all(|op| op.begin.is_some()) {
        rank.ops.sort_by_key(|op| op.begin);
    }
    let mut next = FxHashMap::default();
    let mut transfers_counted = vec![false; rank.members.len()];
    for op in &mut rank.ops {
        if op.call.numbering != Numbering::InOrder {
            op.seq = if op.seq == UNNUMBERED { 0 } else { op.seq };
            continue;
        }
        let pair = op.call.kind.is_p2p().then_some((op.call.kind, op.call.peer));
        let next = next.entry((op.member, pair)).or_insert(0u64);
        op.seq = if op.seq == UNNUMBERED { *next } else { op.seq };
        if *next == 0 && op.seq > 0 {
            let member = &mut rank.members[op.member as usize];
            (member.history, member.all_unfinished_listed) =
                (History::Window, op.state.is_complete());
            transfers_counted[op.member as usize] |= pair.is_some();
        }
        *next = op.seq.saturating_add(1);
    }
    for (member, counted) in rank.members.iter_mut().zip(transfers_counted) {
        member.p2p_seq_exact = counted || member.history == History::Whole;
    }
}
