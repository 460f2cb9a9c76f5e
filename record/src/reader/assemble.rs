//! Builds the ranks and communicators of a `Job` from the processes of one run.

use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use super::call_log::{self, CallLog};
use super::consensus::{self, Splits};
use super::decode::{RingReader, SampleReader, comm_views};
use super::file::RecordFile;
use super::seats::{Seat, seats};
use super::{CommFacts, LoadOptions, Process, RecordError};
use crate::layout::{FileKind, Header, Wire, optional};
use collscope_model::job::{
    CommId, Event, EventKind, History, JobBuilder, Liveness, MAX_RANKS, Member, OpRecord, Rank,
    Source, Time,
};

/// A rank whose ops and events still have the ticks that order them.
struct Draft {
    rank: Rank,
    ops: Vec<(u64, OpRecord)>,
    events: Vec<(u64, Event)>,
}

/// For each communicator of one profiler, by serial: its draft, and its member there.
type Places = FxHashMap<u64, (usize, usize)>;

struct Assembly<'a> {
    job: &'a mut JobBuilder,
    options: &'a LoadOptions,
    last_ops: usize,
    /// The counts per peer that each process may add.
    peer_budget: usize,
    drafts: Vec<Draft>,
    splits: Vec<Splits>,
}

pub(super) fn assemble(
    run: &[Process],
    options: &LoadOptions,
    job: &mut JobBuilder,
    progress: &dyn Fn(&Path),
) {
    if let Some(id) = run.iter().find_map(|process| process.run_id.as_deref()) {
        job.set_run_id(id);
    }
    let mut seats = seats(run);
    let last_ops = fit_budget(&mut seats, options);
    let peer_budget =
        options.op_budget.map_or(usize::MAX, |ops| ops.saturating_mul(8) / run.len().max(1));
    let (drafts, splits) = Default::default();
    let mut assembly = Assembly { job, options, last_ops, peer_budget, drafts, splits };
    let mut places = vec![Places::default(); run.len()];
    let comms = run.iter().flat_map(|process| &process.comms);
    let known =
        comms.map(|comm| comm.size).chain(seats.iter().filter_map(|seat| Some(seat.rank? + 1)));
    let mut spare_ranks = known.max().unwrap_or(0)..;
    for seat in &seats {
        let number = seat.rank.or_else(|| spare_ranks.next()).unwrap_or(MAX_RANKS);
        assembly.add_seat(run, seat, number, &mut places);
    }
    for (process, places) in run.iter().zip(&places) {
        assembly.add_process(process, places);
        progress(&process.path);
    }
    let mut ranks = Vec::new();
    for Draft { mut rank, mut ops, mut events } in assembly.drafts {
        ops.sort_by_key(|&(ticks, _)| ticks);
        events.sort_by_key(|&(ticks, _)| ticks);
        let placed =
            |(ticks, event)| Event { ops_before: ops.partition_point(|op| op.0 < ticks), ..event };
        rank.events = events.into_iter().map(placed).collect();
        rank.ops = ops.into_iter().map(|(_, op)| op).collect();
        ranks.push(rank);
    }
    consensus::mark_refusals(&mut ranks);
    consensus::add_stuck_splits(&mut ranks, &assembly.splits);
    ranks.into_iter().for_each(|rank| assembly.job.add_rank(rank));
}

/// Leaves out quiet communicators if the budget demands it, and gives the ops to read of each.
fn fit_budget(seats: &mut [Seat<'_>], options: &LoadOptions) -> usize {
    let wanted = options.last_ops.unwrap_or(usize::MAX);
    let Some(budget) = options.op_budget else { return wanted };
    let members = |seats: &[Seat<'_>]| seats.iter().map(|seat| seat.comms.len()).sum::<usize>();
    if members(seats).saturating_mul(wanted) > budget {
        let comms = seats.iter().flat_map(|seat| &seat.comms).map(|&(_, comm)| comm);
        let busy: FxHashSet<u64> =
            comms.filter(|comm| comm.unfinished).map(|comm| comm.id).collect();
        seats.iter_mut().for_each(|seat| seat.comms.retain(|(_, comm)| busy.contains(&comm.id)));
    }
    (budget / members(seats).max(1)).clamp(1, wanted.max(1))
}

impl Assembly<'_> {
    fn add_seat(&mut self, run: &[Process], seat: &Seat<'_>, number: u32, places: &mut [Places]) {
        let own = || seat.processes.iter().map(|&index| &run[index]);
        // Of several profilers in one process, the last to be heard from speaks for it.
        let Some(latest) = own().max_by_key(|process| process.as_of_ns) else { return };
        let mut rank = Rank::new(number, Source::Collscope);
        rank.identified = seat.rank.is_some();
        rank.path = Some(latest.path.clone());
        (rank.host, rank.pid) = (latest.host.clone(), Some(latest.pid));
        rank.device = seat.comms.iter().find_map(|(_, comm)| comm.device);
        rank.liveness = latest.liveness;
        rank.as_of = Time::from_unix_ns(latest.as_of_ns);
        rank.may_be_stale = own().any(|process| {
            matches!(process.kind, FileKind::Snapshot | FileKind::Dump)
                && process.liveness != Liveness::Exited
        });
        if let Some(size) = latest.launcher_size.filter(|_| latest.launcher_rank == seat.rank) {
            self.job.set_world_size(size);
        }
        let mut earlier = FxHashMap::<_, u32>::default();
        for &(process, facts) in &seat.comms {
            // A library may use an id again once its communicator is destroyed.
            let uses = earlier.entry((&facts.library, facts.id)).or_default();
            *uses += 1;
            let id = self.comm(facts, *uses);
            if let Some(&(draft, parent)) = places[process].get(&facts.parent) {
                let members =
                    self.drafts.get(draft).map_or(&rank.members, |other| &other.rank.members);
                self.job.comm_mut(id).parent =
                    Some(members[parent].comm).filter(|&parent| parent != id);
            }
            places[process].insert(facts.serial, (self.drafts.len(), rank.members.len()));
            rank.members.push(Member::new(id, Some(facts.rank), History::Window));
        }
        self.drafts.push(Draft { rank, ops: Vec::new(), events: Vec::new() });
    }

    fn comm(&mut self, facts: &CommFacts, uses: u32) -> CommId {
        let again = if uses > 1 { format!("#{uses}") } else { String::new() };
        let id = self.job.comm(&facts.library, &format!("{:#x}{again}", facts.id));
        let comm = self.job.comm_mut(id);
        comm.size = comm.size.max(Some(facts.size));
        comm.mpi_rules |= facts.mpi_rules;
        id
    }

    fn describe(
        &mut self,
        place: (usize, usize),
        name: Option<String>,
        members: impl Iterator<Item = u64>,
    ) {
        let comm = self.job.comm_mut(self.drafts[place.0].rank.members[place.1].comm);
        comm.name = comm.name.take().or(name.map(Into::into));
        if comm.ranks.is_empty() {
            let members = members.take(comm.size.unwrap_or(0) as usize);
            comm.ranks = members
                .map(|word| optional::unpack(word).filter(|&rank| rank < MAX_RANKS))
                .collect();
        }
    }

    fn add_process(&mut self, process: &Process, places: &Places) {
        let only_logged = process.kind == FileKind::Calls;
        let log_path = process.call_log.as_ref().filter(|_| only_logged || self.options.call_log);
        let log = log_path.and_then(|path| {
            let log = call_log::read(path).map_err(|error| self.cannot_read(path, &error)).ok()?;
            log.flaw
                .iter()
                .for_each(|flaw| self.job.warn(format!("the call log {} {flaw}", path.display())));
            Some(log)
        });
        if !only_logged && let Err(error) = self.add_record(process, places, log.is_none()) {
            self.cannot_read(&process.path, &error);
        }
        if let Some(log) = log {
            self.add_log(log, places);
        }
    }

    fn cannot_read(&mut self, path: &Path, error: &RecordError) {
        self.job.warn(format!("cannot read {}: {error}", path.display()));
    }

    fn add_record(
        &mut self,
        process: &Process,
        places: &Places,
        with_ops: bool,
    ) -> Result<(), RecordError> {
        let file = RecordFile::open(&process.path)?;
        let image = file.image();
        let mut reader = RingReader::new(image, self.peer_budget);
        let mut unrecorded = 0u64;
        for (facts, view) in comm_views(image) {
            let Some(&(draft, index)) = places.get(&facts.serial) else { continue };
            let members = view.members.iter().filter(|_| CommFacts::has_members(view.header));
            self.describe((draft, index), view.header.name.get(), members.map(Wire::get));
            if with_ops {
                let (finished, since) = reader.splits(&view);
                self.splits.push(Splits { rank: draft, member: index, finished, since });
            }
            let draft = &mut self.drafts[draft];
            let mut member = draft.rank.members[index].clone();
            let mut ops = reader.read(&view, self.last_ops, &mut member);
            if self.options.op_budget.is_none() {
                (member.rows, member.sites) = (reader.rows(&view), reader.sites(&view));
            } else if ops.len() > 2 * self.last_ops {
                // The oldest unfinished ops are the ones waited in.
                ops.drain(self.last_ops..ops.len() - self.last_ops);
                member.history = History::Window;
            }
            // A newer communicator may have taken the section meanwhile.
            if view.header.serial.observe() == facts.serial {
                unrecorded = unrecorded.saturating_add(view.header.position.unrecorded.get());
                draft.rank.members[index] = member;
                let ops = ops.into_iter().filter(|_| with_ops);
                draft.ops.extend(
                    ops.map(|(ticks, op)| (ticks, OpRecord { member: index as u32, ..op })),
                );
            }
        }
        // A live record is current up to now, however long ago its header was first read.
        let header = image.header();
        let now = if process.kind == FileKind::Mapped { &header.heartbeat } else { &header.taken };
        for &(draft, _) in places.values() {
            let as_of = &mut self.drafts[draft].rank.as_of;
            *as_of = Time::from_unix_ns(now.get()).max(*as_of);
        }
        if self.options.samples {
            for (serial, sample) in SampleReader::recent(image) {
                if let Some(&(draft, index)) = places.get(&serial) {
                    self.drafts[draft].rank.members[index].samples.push(sample);
                }
            }
        }
        self.warn_of_losses(&process.path, header, if with_ops { unrecorded } else { 0 });
        Ok(())
    }

    fn warn_of_losses(&mut self, path: &Path, header: &Header, unrecorded: u64) {
        for (count, what) in [
            (unrecorded, "ops that found their ring full of unfinished ones; raise buffer_size"),
            (
                header.comms_left_out.get(),
                "communicators that did not fit; raise max_record_size or free disk space",
            ),
            (
                header.comms_replaced.get(),
                "destroyed communicators that made room for newer ones; raise max_record_size",
            ),
        ] {
            if count > 0 {
                self.job.warn(format!("{} lacks {count} {what}", path.display()));
            }
        }
    }

    fn add_log(&mut self, log: CallLog, places: &Places) {
        for comm in log.comms {
            let Some(&(draft, index)) = places.get(&comm.facts.serial) else { continue };
            self.describe((draft, index), comm.name, comm.members.into_iter());
            let rank = &mut self.drafts[draft].rank;
            rank.source = Source::CallLog;
            rank.may_be_stale = log.flaw.is_some();
            let member = &mut rank.members[index];
            (member.history, member.p2p_seq_exact) = (History::Whole, true);
            // The ring's counts are of another moment than the log's.
            (member.progress, member.p2p_enqueued) = (Default::default(), None);
        }
        let mut groups = FxHashMap::<u32, usize>::default();
        for (ticks, mut op) in log.ops {
            let Some(&(draft, index)) = places.get(&op.member.into()) else { continue };
            op.member = index as u32;
            if op.group != 0 {
                groups.insert(op.group, draft);
            }
            self.drafts[draft].ops.push((ticks, op));
        }
        let mut threads = FxHashMap::<Option<u64>, usize>::default();
        for (ticks, mut event) in log.events {
            let place = |serial: &mut u32| {
                let &(draft, index) = places.get(&(*serial).into())?;
                *serial = index as u32;
                Some(draft)
            };
            let draft = match &mut event.kind {
                EventKind::CommCreate { member }
                | EventKind::CommDestroy { member }
                | EventKind::Register { member, .. }
                | EventKind::Deregister { member, .. } => place(member),
                EventKind::CommSplit { parent, member, .. } => place(parent)
                    .filter(|&draft| member.as_mut().is_none_or(|part| place(part) == Some(draft))),
                // An empty group belongs to the rank that its thread last acted for.
                EventKind::GroupStart { group } | EventKind::GroupEnd { group } => {
                    let only = places.values().map(|place| place.0).min();
                    groups.get(group).or(threads.get(&event.thread)).copied().or(only)
                }
                EventKind::Other { .. } => None,
            };
            let Some(draft) = draft else { continue };
            threads.insert(event.thread, draft);
            if let EventKind::CommDestroy { member } = event.kind {
                self.drafts[draft].rank.members[member as usize].closed = true;
            }
            self.drafts[draft].events.push((ticks, event));
        }
    }
}
