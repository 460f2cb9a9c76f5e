//! Traces of PyTorch's profiler (Kineto): one file for each rank and profiling cycle.

mod ops;
mod parse;

use std::collections::BTreeMap;
use std::sync::Arc;

use collscope_model::job::{
    Damage, History, JobBuilder, Member, Numbering, OpRecord, OpState, Rank, Source, Time,
};
use collscope_model::runs::{self, Clues, Key};
use collscope_model::{Job, OpKind, WorkResult};
use memchr::memmem;
use rustc_hash::{FxHashMap, FxHashSet};

use super::files::{File, unix_ns};
use super::importer::{Importer, Input, Reading};
use super::limits::MAX_RANKS;
use parse::{Distributed, Event, Group, Role, Trace};

pub struct Traces;

/// Whether a file that begins with these bytes is a trace.
pub fn is_trace(head: &[u8]) -> bool {
    let has = |key: &str| memmem::find(head, key.as_bytes()).is_some();
    let marked = has("\"distributedInfo\"") || (has("\"schemaVersion\"") && has("\"traceEvents\""));
    marked && head.trim_ascii_start().starts_with(b"{")
}

pub struct Held {
    trace: Trace,
    distributed: Distributed,
    cut: bool,
}

impl Held {
    /// When its first and its last event began.
    fn span(&self) -> Option<(u64, u64)> {
        let start = |event: &Event| self.trace.base_ns.saturating_add(event.start);
        self.trace.events.first().map(start).zip(self.trace.events.last().map(start))
    }

    /// When each step began, and its number.
    fn steps(&self) -> Vec<(u64, u32)> {
        let steps = self.trace.events.iter().filter(|event| event.role == Role::Step);
        steps
            .filter_map(|one| Some((one.start, one.name.rsplit('#').next()?.parse().ok()?)))
            .collect()
    }
}

impl Importer for Traces {
    type Held = Held;

    const LOOKS_FOR: &'static [&'static str] =
        &["traces of PyTorch's profiler (*.pt.trace.json), one from each rank"];

    fn detect(&self, head: &[u8]) -> bool {
        is_trace(head)
    }

    fn read(&self, input: Input<'_>) -> Reading<Held> {
        let (mut trace, error) = parse::parse(input.content.into_reader());
        let fault = error.map(|error| match error.is_eof() {
            true => "the trace is cut short".to_owned(),
            false => format!("the trace is damaged: {error}"),
        });
        match trace.distributed.take() {
            Some(one) if one.rank < one.world_size && one.world_size <= MAX_RANKS => {
                Reading::of(Held { trace, distributed: one, cut: fault.is_some() }, fault)
            }
            Some(one) => {
                Reading::unusable(format!("it claims rank {} of {}", one.rank, one.world_size))
            }
            None => Reading::unusable(fault.unwrap_or_else(|| {
                "this trace names no rank: start the profiler after init_process_group".to_owned()
            })),
        }
    }

    /// Each profiling cycle counts as a run.
    fn assemble(&self, files: Vec<(File, Held)>) -> Vec<Job> {
        let indexes = runs::split(&Vec::from_iter(files.iter().map(clues)));
        runs::distribute(files, &indexes).into_iter().map(job).collect()
    }
}

fn clues((file, held): &(File, Held)) -> Clues<'static> {
    let (Distributed { rank, world_size, .. }, span) = (&held.distributed, held.span());
    Clues {
        job: Some(Key::of((file.path.parent(), world_size))),
        places: vec![(Key::of(rank), Key::of(span))],
        world_size: Some(*world_size),
        span,
        written: file.modified.map(unix_ns),
        ..Clues::default()
    }
}

fn job(traces: Vec<(File, Held)>) -> Job {
    // One rank's traces are copies of each other here.
    let by_rank = BTreeMap::from_iter(traces.into_iter().map(|one| (one.1.distributed.rank, one)));
    let mut job = JobBuilder::default();
    // Ops are numbered from the start of a trace, so all must start at one step.
    let first_step = |held: &Held| held.steps().first().map(|step| step.1);
    let first = by_rank.values().filter_map(|(_, held)| first_step(held)).max();
    let mut doubts = FxHashSet::default();
    for (file, held) in by_rank.into_values() {
        job.set_world_size(held.distributed.world_size);
        let rank = Rank { path: Some(file.path), ..rank(&mut job, &held, first, &mut doubts) };
        job.add_rank(rank);
    }
    let mut doubts = Vec::from_iter(doubts);
    doubts.sort_unstable();
    doubts.into_iter().for_each(|doubt| job.warn(doubt));
    job.finish()
}

const NO_GROUP: &str = "the traces do not say which process group each op used, so the ranks' ops \
                        cannot be matched; record with `collscope run`, or give Flight Recorder dumps";
const NO_PEER: &str = "the traces do not name the peers of sends and receives; profile with \
                       record_shapes=True and CPU activity";

fn rank(
    job: &mut JobBuilder,
    held: &Held,
    first: Option<u32>,
    doubts: &mut FxHashSet<&str>,
) -> Rank {
    let Held { trace, distributed, .. } = held;
    let mut rank = Rank::new(distributed.rank, Source::Kineto);
    let time = |ns: u64| Time::from_unix_ns(trace.base_ns.saturating_add(ns).max(1));
    (rank.host, rank.may_be_stale) = (trace.host.as_deref().map(Arc::from), true);
    let steps = held.steps();
    let (mut members, mut issued) = (FxHashMap::default(), FxHashMap::default());
    let mut calls = FxHashSet::default();
    for op in ops::ops(trace) {
        let step = steps[..steps.partition_point(|step| step.0 <= op.issued)].last().map(|s| s.1);
        if step < first && !steps.is_empty() {
            continue;
        }
        let member = *members.entry((op.library, op.group.clone())).or_insert_with(|| {
            rank.members.push(join(job, distributed, op.library, op.group.as_deref()));
            rank.members.len() as u32 - 1
        });
        let comm = job.comm_mut(rank.members[member as usize].comm);
        doubts.extend(comm.unidentified.then_some(NO_GROUP));
        let mut call = op.call;
        let place = |peer| comm.ranks.iter().position(|&rank| rank == Some(peer));
        call.peer = call.peer.or(op.global_peer.and_then(place).map(|place| place as u32));
        let unpaired = call.kind == OpKind::Other && call.name.as_deref() == Some("transfers");
        if unpaired || (call.kind.is_p2p() && call.peer.is_none()) {
            call.numbering = Numbering::Unmatched;
            doubts.insert(NO_PEER);
        }
        let pair = call.kind.is_p2p().then_some((call.kind, call.peer));
        let next = issued.entry((member, pair, call.numbering)).or_insert(0);
        let call = calls.get(&call).cloned().unwrap_or_else(|| Arc::new(call));
        calls.insert(call.clone());
        rank.ops.push(OpRecord {
            group: op.batch,
            step,
            begin: time(op.issued),
            started: time(op.started),
            end: time(op.ended),
            ..OpRecord::new(call, member, *next, OpState::Ended(WorkResult::Success))
        });
        *next += 1;
    }
    rank.as_of = rank.ops.iter().filter_map(|op| op.end).max();
    if held.cut {
        // Events are not written in the order of time, so what is left cannot be numbered.
        rank.mark_damaged(Damage::Unreadable);
    }
    rank
}

/// The rank's part in the group with this name. Without a name, the group is known only if all
/// that use the library have the same ranks.
fn join(job: &mut JobBuilder, own: &Distributed, library: &str, name: Option<&str>) -> Member {
    let is_world =
        |group: &Group| group.ranks.is_empty() || group.ranks.len() == own.world_size as usize;
    let uses = |group: &&Group| group.backend_config.contains(library);
    let listed = own.pg_config.iter().find(|group| Some(&*group.pg_name) == name);
    let id = job.comm(library, name.unwrap_or("0"));
    let comm = job.comm_mut(id);
    comm.unidentified |= match name {
        Some(name) => listed.is_none() && name != "0",
        None => !own.pg_config.iter().filter(uses).all(is_world),
    };
    let group = listed.or(own.pg_config.first().filter(|_| name.is_none() && !comm.unidentified));
    if comm.ranks.is_empty() && !comm.unidentified {
        comm.ranks = match listed.filter(|group| !is_world(group)) {
            Some(group) => {
                group.ranks.iter().map(|&rank| Some(rank).filter(|&r| r < own.world_size)).collect()
            }
            None => (0..own.world_size).map(Some).collect(),
        };
        comm.size = Some(comm.ranks.len() as u32);
        let described = group.and_then(|group| group.pg_desc.as_deref());
        comm.name = described.filter(|&name| name != "undefined").map(Arc::from);
    }
    let place = comm.ranks.iter().position(|&rank| rank == Some(own.rank));
    Member::new(id, place.map(|place| place as u32), History::Whole)
}
