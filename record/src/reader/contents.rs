//! Fills in the ranks of one process from its record and its call log.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use super::call_log::{self, CallLog};
use super::consensus::Splits;
use super::decode::{Ring, RingReader, SampleReader, comm_views};
use super::file::RecordFile;
use super::{CommFacts, LoadOptions, Process, RecordError, links, sanity, stacks};
use crate::layout::{CommView, FileKind, Header, Section, Wire, comm_flags, optional};
use collscope_model::job::{
    CommId, Damage, Event, EventKind, History, JobBuilder, MAX_RANKS, Member, OpRecord, Rank,
    Source, Time,
};

/// How much to read of each file.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The latest ops of each ring.
    pub last_ops: usize,
    /// The counts per peer. They grow with the square of a job's size.
    pub peer_counts: usize,
    /// The latest marks of the history of steps.
    pub marks: usize,
    pub rows: bool,
    /// Even unfinished ops may be left out.
    pub tight: bool,
}

/// A rank whose ops and events still have the ticks that order them.
pub(super) struct Draft {
    pub rank: Rank,
    /// The nonces of the profilers that recorded it.
    profilers: Vec<u64>,
    damage: Option<Damage>,
    ops: Vec<(u64, OpRecord)>,
    events: Vec<(u64, Event)>,
}

impl Draft {
    pub fn new(rank: Rank, profilers: impl Iterator<Item = u64>, damage: Option<Damage>) -> Self {
        let (rank, profilers) = (Rank { all_comms_listed: true, ..rank }, profilers.collect());
        Self { rank, profilers, damage, ops: Vec::new(), events: Vec::new() }
    }

    fn finish(self) -> Rank {
        let Self { mut rank, mut ops, mut events, damage, .. } = self;
        ops.sort_by_key(|&(ticks, _)| ticks);
        events.sort_by_key(|&(ticks, _)| ticks);
        let placed =
            |(ticks, event)| Event { ops_before: ops.partition_point(|op| op.0 < ticks), ..event };
        rank.events = events.into_iter().map(placed).collect();
        rank.ops = ops.into_iter().map(|(_, op)| op).collect();
        rank.ops.shrink_to_fit();
        damage.into_iter().for_each(|damage| rank.mark_damaged(damage));
        rank
    }
}

/// For each communicator of one profiler, by serial: its draft, and its member there.
pub(super) type Places = FxHashMap<u64, (usize, usize)>;

/// The work on one process. Others go on beside it, and share the job.
pub(super) struct Filling<'a, 'j> {
    job: &'a Mutex<&'j mut JobBuilder>,
    options: &'a LoadOptions,
    limits: Limits,
    drafts: Vec<Draft>,
    splits: Vec<Splits>,
    warnings: Vec<String>,
}

/// What came of one process. Its splits index its ranks.
pub(super) struct Filled {
    pub ranks: Vec<Rank>,
    pub splits: Vec<Splits>,
    pub warnings: Vec<String>,
}

impl<'a, 'j> Filling<'a, 'j> {
    pub fn new(
        drafts: Vec<Draft>,
        job: &'a Mutex<&'j mut JobBuilder>,
        options: &'a LoadOptions,
        limits: Limits,
    ) -> Self {
        Self { job, options, limits, drafts, splits: Vec::new(), warnings: Vec::new() }
    }

    pub fn finish(self) -> Filled {
        let ranks = self.drafts.into_iter().map(Draft::finish).collect();
        Filled { ranks, splits: self.splits, warnings: self.warnings }
    }

    fn job(&self) -> MutexGuard<'a, &'j mut JobBuilder> {
        self.job.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn drafts_of(&mut self, process: &Process) -> impl Iterator<Item = &mut Draft> {
        let nonce = process.nonce;
        self.drafts.iter_mut().filter(move |draft| draft.profilers.contains(&nonce))
    }

    pub fn add_process(&mut self, process: &Process, places: &Places) {
        if process.damage == Some(Damage::Unreadable) {
            return;
        }
        let only_logged = process.kind == FileKind::Calls;
        let log_path = process.call_log.as_ref().filter(|_| only_logged || self.options.call_log);
        let log = log_path.and_then(|path| {
            let log = call_log::read(path).map_err(|error| self.cannot_read(path, &error)).ok()?;
            let flaws = log.flaw.iter();
            self.warnings
                .extend(flaws.map(|flaw| format!("the call log {} {flaw}", path.display())));
            Some(log)
        });
        let mut damage = (only_logged && log.is_none()).then_some(Damage::Unreadable);
        if !only_logged && let Err(error) = self.add_record(process, places, log.is_none()) {
            self.cannot_read(&process.path, &error);
            damage = log.is_none().then_some(match error {
                RecordError::Inconsistent(_) => Damage::Inconsistent,
                _ => Damage::Unreadable,
            });
        }
        if let Some(log) = log {
            damage = log.flaw.is_some().then_some(Damage::Cut);
            self.add_log(log, places);
        }
        self.drafts_of(process).for_each(|draft| draft.damage = damage.or(draft.damage));
    }

    fn cannot_read(&mut self, path: &Path, error: &RecordError) {
        self.warnings.push(format!("cannot read {}: {error}", path.display()));
    }

    /// Names a communicator, and says whether its list of members is still unknown.
    fn name(&self, comm: CommId, name: Option<String>) -> bool {
        let mut job = self.job();
        let comm = job.comm_mut(comm);
        comm.name = comm.name.take().or(name.map(Into::into));
        comm.ranks.is_empty()
    }

    fn list_members(&self, comm: CommId, members: impl Iterator<Item = u64>) {
        let ranks = members.map(|word| optional::unpack(word).filter(|&rank| rank < MAX_RANKS));
        let mut ranks: Vec<_> = ranks.collect();
        let mut job = self.job();
        let comm = job.comm_mut(comm);
        ranks.truncate(comm.size.unwrap_or(0) as usize);
        if comm.ranks.is_empty() {
            comm.ranks = ranks;
        }
    }

    fn add_record(
        &mut self,
        process: &Process,
        places: &Places,
        with_ops: bool,
    ) -> Result<(), RecordError> {
        let file = RecordFile::open(&process.path)?;
        let image = file.image();
        let mut reader = RingReader::new(&file, self.limits.peer_counts);
        let (mut unrecorded, mut has_new_comms) = (0u64, false);
        let newest = process.comms.last().map_or(0, |comm| comm.serial);
        for (facts, view) in comm_views(image) {
            has_new_comms |= facts.serial > newest;
            let Some(&(draft, index)) = places.get(&facts.serial) else { continue };
            let mut member = self.drafts[draft].rank.members[index].clone();
            let read = self.read_comm(&mut reader, &view, &mut member);
            // A newer communicator may have taken the section meanwhile.
            if view.header.serial.observe() != facts.serial {
                continue;
            }
            let ops = read?.into_iter().filter(|_| with_ops);
            if self.name(member.comm, view.header.name.get()) {
                if CommFacts::has_members(view.header) {
                    file.fetch(view.members)?;
                    self.list_members(member.comm, view.members.iter().map(Wire::get));
                } else if view.header.flags.get() & comm_flags::MEMBERS_IN_ORDER != 0 {
                    self.list_members(member.comm, (0..view.size()).map(Some).map(optional::pack));
                }
            }
            if with_ops {
                let (finished, since) = reader.splits(&view);
                self.splits.push(Splits { rank: draft, member: index, finished, since });
            }
            unrecorded = unrecorded.saturating_add(member.unrecorded);
            let draft = &mut self.drafts[draft];
            draft.rank.members[index] = member;
            draft
                .ops
                .extend(ops.map(|(ticks, op)| (ticks, OpRecord { member: index as u32, ..op })));
        }
        let is_churning = file.is_mapped() && image.header().comms_replaced.observe() > 0;
        if is_churning && self.limits.rows {
            let mut totals = reader.live_totals();
            for (serial, &(draft, index)) in places {
                let member = &mut self.drafts[draft].rank.members[index];
                (member.rows, member.sites) = totals.remove(serial).unwrap_or_default();
            }
        }
        // A live record is current up to now, however long ago its header was first read.
        let header = image.header();
        let now = if process.kind == FileKind::Mapped { &header.heartbeat } else { &header.taken };
        let left_out = if with_ops { header.comms_left_out.get() } else { 0 };
        let lacks_comms =
            with_ops && (left_out > 0 || header.comms_replaced.get() > 0 || has_new_comms);
        for Draft { rank, .. } in self.drafts_of(process) {
            rank.as_of = Time::from_unix_ns(now.get()).max(rank.as_of);
            rank.comms_left_out = rank.comms_left_out.saturating_add(left_out);
            rank.all_comms_listed &= !lacks_comms;
        }
        // The totals are the process's, so they are a rank's only if it has no other.
        let wanted = self.options.op_budget.is_none() && self.drafts_of(process).count() == 1;
        let marks = self.limits.marks;
        for Draft { rank, .. } in self.drafts_of(process).filter(|_| wanted) {
            file.fetch(image.section(Section::History).unwrap_or_default())?;
            let mut history = reader.history();
            rank.history = history.split_off(history.len().saturating_sub(marks));
        }
        self.add_stacks(&file, process, places);
        self.add_links(&file, process, places)?;
        if self.options.samples {
            file.fetch(image.section(Section::Samples).unwrap_or_default())?;
            for (serial, sample) in SampleReader::recent(image) {
                if let Some(&(draft, index)) = places.get(&serial) {
                    self.drafts[draft].rank.members[index].samples.push(sample);
                }
            }
        }
        self.warn_of_losses(&process.path, header, if with_ops { unrecorded } else { 0 });
        Ok(())
    }

    /// Gives the job the network connections that the process's proxy threads drove.
    fn add_links(
        &mut self,
        file: &RecordFile,
        process: &Process,
        places: &Places,
    ) -> Result<(), RecordError> {
        let membership = |facts: &CommFacts| {
            let &(draft, index) = places.get(&facts.serial)?;
            let rank = &self.drafts[draft].rank;
            let (comm, comm_rank, rank) = (rank.members[index].comm, facts.rank, rank.rank);
            Some(links::Membership { id: facts.id, comm, comm_rank, rank })
        };
        let found =
            links::read(file, process.comms.iter().filter_map(membership), self.limits.tight)?;
        if found.some_left_out {
            let path = process.path.display();
            self.warnings.push(format!("{path} lacks network connections that did not fit"));
        }
        self.job().add_links(found.links);
        Ok(())
    }

    /// Gives the process's ranks their stacks, and the job what ended the process.
    fn add_stacks(&mut self, file: &RecordFile, process: &Process, places: &Places) {
        let (alone, mut seen) = (self.drafts.len() == 1, Vec::new());
        for (index, Draft { rank, profilers, ops, .. }) in self.drafts.iter_mut().enumerate() {
            if profilers.contains(&process.nonce) {
                let is_own =
                    |comm: &&CommFacts| places.get(&comm.serial).is_some_and(|at| at.0 == index);
                let thread = process.comms.iter().find(is_own).map(|comm| comm.thread);
                rank.stacks = stacks::stacks(file, thread, alone).or(rank.stacks.take());
                let is_idle = ops.iter().all(|(_, op)| op.state.is_complete());
                seen.extend(stacks::last_words(file.image(), rank, is_idle));
            }
        }
        seen.into_iter().for_each(|observation| self.job().observe(observation));
    }

    /// Fills in a member, and gives its ops with the ticks at which they began.
    fn read_comm(
        &self,
        reader: &mut RingReader<'_>,
        view: &CommView<'_>,
        member: &mut Member,
    ) -> Result<Vec<(u64, OpRecord)>, RecordError> {
        let Limits { last_ops, rows, tight, .. } = self.limits;
        let Ring { mut ops, is_quiet } = reader.read(view, last_ops, member)?;
        if rows {
            reader.totals(view, member)?;
            let ops = ops.iter().map(|(_, op)| op);
            sanity::check_totals(member, view.size(), is_quiet, ops)
                .map_err(RecordError::Inconsistent)?;
        }
        if tight && ops.len() > last_ops.saturating_mul(2) {
            // The oldest unfinished ops are the ones waited in, and all before them have finished.
            let oldest = ops.iter().map(|(_, op)| op).find(|op| !op.call.kind.is_p2p());
            let finished = oldest.map(|op| op.seq).filter(|_| member.all_unfinished_listed);
            member.progress.completed = member.progress.completed.or(finished);
            ops.drain(last_ops..ops.len() - last_ops);
            (member.history, member.all_unfinished_listed) = (History::Window, false);
        }
        Ok(ops)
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
                "destroyed communicators that made room for newer ones; older ones have their counts",
            ),
        ] {
            if count > 0 {
                self.warnings.push(format!("{} lacks {count} {what}", path.display()));
            }
        }
    }

    fn add_log(&mut self, log: CallLog, places: &Places) {
        for comm in log.comms {
            let Some(&(draft, index)) = places.get(&comm.facts.serial) else { continue };
            let id = self.drafts[draft].rank.members[index].comm;
            if self.name(id, comm.name) {
                self.list_members(id, comm.members.into_iter());
            }
            let rank = &mut self.drafts[draft].rank;
            rank.source = Source::CallLog;
            rank.may_be_stale = log.flaw.is_some();
            let member = &mut rank.members[index];
            (member.history, member.p2p_seq_exact) = (History::Whole, true);
            (member.all_unfinished_listed, member.unrecorded) = (true, 0);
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
