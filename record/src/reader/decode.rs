//! Reads the ops, rows and samples of one record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustc_hash::{FxHashMap, FxHashSet};

use super::file::RecordFile;
use super::ops::{Calls, NameTable, op_state, set_counts, wait_for};
use super::wall_clock::WallClock;
use super::{CommFacts, RecordError, sanity, totals};
use crate::layout::{
    BUCKET_PAGE_WORDS, CommView, Ending, Image, LatencyBlock, MarkWords, Marks, Names, OP_WORDS,
    OpArgs, Overlay, RowBlock, SampleRing, SampleWords, Section, SiteBlock, SlotCopy, Wire,
    bucket_floor, comm_flags, optional, row_index,
};
use collscope_model::job::{
    History, Latency, Mark, Member, Numbering, OpRecord, OpState, Row, SiteRow, Time, Unwatched,
    Wait,
};
use collscope_model::{DType, OpKind, Phase, Sample, SizeClass, Timer, WorkResult};

pub(super) fn comm_views(image: Image<'_>) -> impl Iterator<Item = (CommFacts, CommView<'_>)> {
    let views = image.sections(Section::Comm).filter_map(|(_, body)| CommView::new(body));
    views.filter_map(|view| Some((CommFacts::of(view.header)?, view)))
}

pub(super) fn name_table(image: Image<'_>) -> NameTable {
    NameTable(image.section(Section::Names).map(|body| Names(body).read()).unwrap_or_default())
}

/// One page of the counts per peer.
const PEERS_AT_A_TIME: usize = 256;

/// The ops that were read of one ring.
pub(super) struct Ring {
    /// Each with the ticks at which it began.
    pub ops: Vec<(u64, OpRecord)>,
    /// The counts, which were read first, tell of all of them.
    pub is_quiet: bool,
}

/// Reads the rings of one record.
pub(super) struct RingReader<'a> {
    file: &'a RecordFile,
    image: Image<'a>,
    clock: WallClock,
    names: NameTable,
    calls: Calls,
    /// How many more counts per peer may be kept. They grow with the square of a job's size.
    peer_budget: usize,
}

impl<'a> RingReader<'a> {
    fn can_afford(&mut self, words: usize) -> bool {
        self.peer_budget.checked_sub(words).map(|left| self.peer_budget = left).is_some()
    }

    pub fn new(file: &'a RecordFile, peer_budget: usize) -> Self {
        let image = file.image();
        Self {
            file,
            image,
            clock: WallClock::of(image),
            names: name_table(image),
            calls: Calls::default(),
            peer_budget,
        }
    }

    /// Gives a member its totals.
    pub fn totals(&self, view: &CommView<'_>, member: &mut Member) -> Result<(), RecordError> {
        self.file.fetch(view.rows)?;
        self.file.fetch(view.sites)?;
        (member.rows, member.sites) = (rows(self.image, view, &self.names), self.sites(view));
        Ok(())
    }

    /// The totals of all communicators at one moment, by serial. The record must be mapped.
    pub fn live_totals(&self) -> FxHashMap<u64, (Vec<Row>, Vec<SiteRow>)> {
        totals::of_all(self.image, |view| (rows(self.image, view, &self.names), self.sites(view)))
    }

    /// The sends and receives begun with each peer that has any.
    fn transfers(
        &self,
        view: &CommView<'_>,
        collectives: u64,
    ) -> Result<BTreeMap<u32, [u64; 2]>, RecordError> {
        let position = &view.header.position;
        let begun = position.head.observe().saturating_add(position.unrecorded.observe());
        let (mut counts, mut found) = (BTreeMap::new(), collectives);
        // The table has room for every peer, so it is read only as far as ops are unaccounted for.
        for (words, first) in
            view.p2p.chunks(2 * PEERS_AT_A_TIME).zip((0..).step_by(PEERS_AT_A_TIME))
        {
            if found >= begun && view.size() as usize > PEERS_AT_A_TIME {
                break;
            }
            self.file.fetch(words)?;
            for ([sends, receives], peer) in words.as_chunks().0.iter().zip(first..) {
                let pair = [sends.observe(), receives.observe()];
                if pair != [0, 0] {
                    found = found.saturating_add(pair[0]).saturating_add(pair[1]);
                    counts.insert(peer, pair);
                }
            }
        }
        Ok(counts)
    }

    /// The last `most` ops, and the older ones that are unfinished.
    fn slots(
        &self,
        view: &CommView<'_>,
        most: usize,
    ) -> Result<Vec<SlotCopy<OP_WORDS>>, RecordError> {
        // Where the watchdog saw no unfinished op and none is among the latest, the search is spared.
        if most < view.slots.len() && view.header.unfinished.observe() == 0 {
            self.file.fetch_latest(view, most)?;
            let latest = view.read_ops_among(most, most);
            if latest.len() == most && latest.iter().all(|op| op.state.has(Ending::COMPLETED)) {
                return Ok(latest);
            }
        }
        self.file.fetch_latest(view, usize::MAX)?;
        Ok(view.read_ops(most))
    }

    fn sites(&self, view: &CommView<'_>) -> Vec<SiteRow> {
        // A damaged file could point at one block again and again.
        let mut seen = FxHashSet::default();
        let mut sites = Vec::new();
        for head in view.sites {
            let mut next = Some(head);
            while let Some(block) = next
                && let key @ 1.. = block.key.observe()
            {
                let (site, algo, kind) = SiteBlock::parse_key(key);
                let (timed, running_ns) = (block.timed.observe(), block.running.get());
                let call = Arc::new(self.names.call_at(kind, algo, site));
                sites.push(SiteRow { call, ops: block.ops.get(), timed, running_ns });
                let offset = block.next.observe();
                next = self.image.at(offset).filter(|_| seen.insert(offset));
            }
        }
        sites
    }

    /// The process's totals over its whole run. The first release wrote none.
    pub fn history(&self) -> Vec<Mark> {
        let marks = self.image.section(Section::History).and_then(Marks::over).map(Marks::read);
        let decode = |mark: MarkWords| {
            let (time, in_ops_ns) =
                (self.clock.time(mark.ticks)?, self.clock.scale.ns(mark.in_ops));
            let (step, ops, estimated) = (mark.step.checked_sub(1), mark.ops, mark.estimated);
            Some(Mark { time, step, ops, in_ops_ns, estimated })
        };
        marks.into_iter().flatten().filter_map(decode).collect()
    }

    /// How long before the record's last sign of life some ticks were.
    fn quiet_ns(&self, ticks: u64) -> u64 {
        let then = self.clock.time(ticks).map_or(0, Time::unix_ns);
        self.image.header().heartbeat.get().saturating_sub(then)
    }

    /// How many splits the rank has finished, and when the one that it is in began.
    pub fn splits(&self, view: &CommView<'_>) -> (u64, Option<Time>) {
        let (finished, since) = (view.header.splits.observe(), view.header.splitting.get());
        (finished, self.clock.time(since).filter(|_| since != 0))
    }

    /// Fills in a member, and gives its last `most` ops and the older ones that are unfinished.
    pub fn read(
        &mut self,
        view: &CommView<'_>,
        most: usize,
        member: &mut Member,
    ) -> Result<Ring, RecordError> {
        let header = view.header;
        member.closed = header.closed.observe() != 0;
        // Counts are read before the ring, so they never tell of an op that it lacks.
        let mut collectives = header.position.collectives.observe();
        let mut p2p = self.transfers(view, collectives)?;
        let slots = self.slots(view, most)?;
        let transfers = p2p.values().flatten().fold(0, |sum: u64, &n| sum.saturating_add(n));
        let counted = collectives.saturating_add(transfers);
        sanity::check_ring(view, &slots, (collectives, transfers))
            .map_err(RecordError::Inconsistent)?;
        let has_sizes = slots.iter().any(|slot| OpArgs::unpack(slot.args).peer_sizes != 0)
            && self.peer_budget >= 2 * view.size() as usize;
        if has_sizes {
            self.file.fetch(view.peer_sizes)?;
        }
        let newest_name =
            slots.iter().flat_map(|slot| OpArgs::unpack(slot.args).label_numbers()).max();
        if usize::from(newest_name.unwrap_or(0)) > self.names.0.len() {
            self.names = name_table(self.image);
        }

        let mut ops = Vec::with_capacity(slots.len());
        let (mut latest, mut numbered) = (0, 0);
        for slot in slots {
            let args = OpArgs::unpack(slot.args);
            let sizes = (has_sizes && self.peer_budget >= 2 * view.size() as usize)
                .then(|| view.read_peer_sizes(args.peer_sizes))
                .flatten()
                .filter(|_| self.can_afford(2 * view.size() as usize));
            let call = self.calls.get(&self.names, &args, sizes);
            let started =
                slot.started != 0 || slot.phase().is_some() || slot.waiting_on().is_some();
            let state = op_state(slot.state.result(), slot.state.has(Ending::COMPLETED), started);
            let next = args.seq.saturating_add(1);
            let in_order = call.numbering == Numbering::InOrder;
            numbered += u64::from(in_order);
            match (call.kind, call.peer) {
                _ if !in_order => {}
                (OpKind::Send | OpKind::Recv, Some(peer)) => {
                    let count =
                        &mut p2p.entry(peer).or_default()[usize::from(call.kind == OpKind::Recv)];
                    *count = next.max(*count);
                }
                (OpKind::Send | OpKind::Recv, None) => {}
                _ => {
                    collectives = collectives.max(next);
                    let completed = state.is_complete().then_some(next);
                    member.progress.completed = member.progress.completed.max(completed);
                }
            }
            let mut op = OpRecord::new(call, 0, args.seq, state);
            set_counts(&mut op, args.op_count, args.step, args.group);
            if !state.is_complete() {
                (op.phase, op.waiting_on) = (slot.phase(), slot.waiting_on());
                op.wait = wait_for(&slot, |ticks| self.quiet_ns(ticks));
            }
            if op.wait == Wait::Posted && slot.state.is_held() {
                // A wait for it that timed out has since been ended by another op.
                op.state = OpState::Pending;
            }
            op.error_code = slot.error_code();
            op.begin = self.clock.time(args.begin);
            op.started = self.clock.later(op.begin, args.begin, slot.started);
            op.end = self.clock.later(op.begin, args.begin, slot.end);
            op.end_observed = slot.state.has(Ending::OBSERVED);
            latest = args.begin.max(latest);
            ops.push((latest, op));
        }

        let issued =
            p2p.values().flatten().fold(collectives, |sum, &count| sum.saturating_add(count));
        member.history = if issued == numbered { History::Whole } else { History::Window };
        if member.history == History::Whole {
            member.progress.completed.get_or_insert(0);
        }
        member.progress.enqueued = Some(collectives);
        member.p2p_seq_exact = true;
        // The ring steps over an unfinished op, and never overwrites it.
        member.unrecorded = header.position.unrecorded.get();
        member.all_unfinished_listed = member.unrecorded == 0;
        let affordable = self.can_afford(3 * p2p.len());
        member.p2p_enqueued =
            affordable.then(|| p2p.into_iter().map(|(peer, [s, r])| (peer, s, r)).collect());
        member.unwatched = Unwatched::from_code(header.unwatched.get());
        if member.unwatched == Some(Unwatched::OpsMissed) {
            (member.history, member.all_unfinished_listed) = (History::Mentioned, false);
            (member.progress, member.p2p_enqueued) = (Default::default(), None);
        }
        member.error = header.error.get().map(Into::into);
        member.sampling_weight = header.weight.get();
        member.stratified = header.flags.get() & comm_flags::STRATIFIED != 0;
        Ok(Ring { is_quiet: counted == ops.len() as u64, ops })
    }
}

/// The rows of every communicator in a record.
pub fn read_rows(image: Image<'_>) -> Vec<(CommFacts, Vec<Row>)> {
    let names = name_table(image);
    let all = totals::of_all(image, |view| (CommFacts::of(view.header), rows(image, view, &names)));
    let mut all: Vec<_> =
        all.into_values().filter_map(|(facts, rows)| Some((facts?, rows))).collect();
    all.sort_by_key(|(facts, _)| facts.serial);
    all
}

fn rows(image: Image<'_>, view: &CommView<'_>, names: &NameTable) -> Vec<Row> {
    let classes = || (0..).map_while(SizeClass::from_code);
    // A damaged file could point at one block again and again.
    let mut seen = FxHashSet::default();
    let mut block = |offset: &AtomicU64| {
        let offset = offset.observe();
        image.from(offset).filter(|_| seen.insert(offset))
    };
    let mut rows = Vec::new();
    for (kind, size_class) in OpKind::ALL.iter().flat_map(|&k| classes().map(move |c| (k, c))) {
        let mut next = view.rows.get(row_index(kind, size_class));
        // A live record's row may be cleared meanwhile, so its `algo` is read once.
        while let Some(row) = next
            && let Some(algo) = row.algo.observe().checked_sub(1)
        {
            let stored = block(&row.latency).and_then(LatencyBlock::over);
            // From the last count to change to the first, so that a live row adds up.
            let latency = stored.map(|stored| latency(stored, &mut block)).unwrap_or_default();
            let (dropped, samples, forced) =
                (row.dropped.observe(), row.samples.observe(), row.forced.observe());
            let (ops, bytes) = (row.ops.get(), row.bytes.get());
            let algo = names.label(algo as u16);
            if ops != 0 {
                rows.push(Row {
                    kind,
                    algo,
                    size_class,
                    ops,
                    bytes,
                    samples,
                    forced,
                    dropped,
                    latency,
                });
            }
            next = block(&row.next).and_then(RowBlock::over);
        }
    }
    rows
}

fn latency<'a>(
    stored: &LatencyBlock,
    block: &mut impl FnMut(&AtomicU64) -> Option<&'a [AtomicU64]>,
) -> Latency {
    let count = stored.count.observe();
    let mut buckets = Vec::new();
    for (page, offset) in stored.pages.iter().enumerate() {
        let counts = block(offset).into_iter().flatten().take(BUCKET_PAGE_WORDS).map(Wire::get);
        let numbered = counts.zip(page * BUCKET_PAGE_WORDS..).filter(|&(ops, _)| ops != 0);
        buckets.extend(numbered.map(|(ops, bucket)| (bucket_floor(bucket), ops)));
    }
    if count == 0 || buckets.is_empty() {
        return Latency::default();
    }
    let phase = |index: usize| {
        (stored.phases_seen.get() >> index & 1 != 0).then(|| stored.phases[index].get())
    };
    Latency {
        count,
        bytes: stored.bytes.get(),
        running_ns: stored.running.get(),
        queued_ns: stored.queued.get(),
        min_ns: stored.min.get().min(stored.max.get()),
        max_ns: stored.max.get(),
        phase_ns: [0, 1, 2].map(phase),
        buckets,
    }
}

/// Gives stored samples their names and times, as they were when it was made.
pub struct SampleReader {
    clock: WallClock,
    names: NameTable,
    /// Each with its name.
    comms: FxHashMap<u64, (CommFacts, Option<Arc<str>>)>,
    launcher_rank: Option<u32>,
}

impl SampleReader {
    /// Reads what samples refer to.
    pub fn new(image: Image<'_>) -> Self {
        let named = |(facts, view): (CommFacts, CommView<'_>)| {
            (facts.serial, (facts, view.header.name.get().map(Into::into)))
        };
        Self {
            clock: WallClock::of(image),
            names: name_table(image),
            comms: comm_views(image).map(named).collect(),
            launcher_rank: optional::unpack(image.header().launcher_rank.get()),
        }
    }

    /// The samples in a record's ring, oldest first, each with its communicator's serial.
    pub fn recent(image: Image<'_>) -> Vec<(u64, Sample)> {
        let Some(ring) = image.section(Section::Samples).and_then(SampleRing::new) else {
            return Vec::new();
        };
        let range = ring.range();
        let reader = Self::new(image);
        let decode =
            |number| ring.get(number).and_then(|words| Some((words.comm, reader.decode(&words)?)));
        range.filter_map(decode).collect()
    }

    fn args(words: &SampleWords) -> OpArgs {
        OpArgs { what: words.what, labels: words.labels, ..OpArgs::unpack([0; OP_WORDS]) }
    }

    /// `None` if its communicator is not in the record.
    pub fn decode(&self, words: &SampleWords) -> Option<Sample> {
        let (comm, name) = self.comms.get(&words.comm)?;
        let args = Self::args(words);
        let [algo, tag, site] = args.label_numbers();
        let since = |ticks: u64, earlier: u64| self.clock.scale.ns(ticks.saturating_sub(earlier));
        let mut sample = Sample::blank(comm.library.clone(), args.kind());
        (sample.comm_id, sample.rank, sample.device) = (comm.id, comm.rank, comm.device);
        (sample.comm_name, sample.call_site) = (name.clone(), self.names.place(site));
        sample.global_rank = comm.global_rank.or(self.launcher_rank);
        (sample.algo, sample.tag) = (self.names.label(algo), self.names.label(tag));
        (sample.dtype, sample.count) = (args.dtype().unwrap_or(DType::U8), words.count);
        sample.peer = args.peer();
        sample.bytes = sample.kind.bytes(sample.count, sample.dtype, comm.size);
        (sample.bytes_sent, sample.bytes_received) = traffic(&sample, words.recv_count);
        (sample.seq, sample.op_count, sample.sample_count) =
            (words.seq, words.op_count, words.sample_count);
        sample.step = words.step.checked_sub(1);
        sample.result = WorkResult::from_code(words.outcome as u8).unwrap_or(WorkResult::Unknown);
        sample.timer = Timer::from_code((words.outcome >> 8) as u8).unwrap_or(Timer::Host);
        sample.forced = words.outcome >> 16 & 1 != 0;
        sample.begin_unix_ns = self.clock.time(words.begin).map_or(0, |time| time.unix_ns());
        sample.queued_ns = since(words.started, words.begin);
        sample.running_ns = since(words.end, words.started);
        for (&phase, ticks) in Phase::ALL.iter().zip(words.phases).filter(|(_, t)| t.first != 0) {
            let (start, end) = (since(ticks.first, words.begin), since(ticks.last, words.begin));
            sample.set_phase(phase, start, end, since(ticks.total, 0));
        }
        Some(sample)
    }
}

/// The bytes of an op's input and output on one rank.
fn traffic(sample: &Sample, recv_count: u64) -> (u64, u64) {
    let bytes = |count: u64| count.saturating_mul(sample.dtype.size() as u64);
    let (part, whole) = (bytes(sample.count), sample.bytes);
    let at_root = |bytes: u64| if sample.peer == Some(sample.rank) { bytes } else { 0 };
    match sample.kind {
        OpKind::AllGather => (part, whole),
        OpKind::ReduceScatter => (whole, part),
        OpKind::Broadcast => (at_root(whole), whole),
        OpKind::Reduce | OpKind::Gather => (part, at_root(whole)),
        OpKind::Scatter => (at_root(whole), part),
        OpKind::AllToAllV => (part, bytes(recv_count)),
        OpKind::Send => (part, 0),
        OpKind::Recv => (0, part),
        _ => (whole, whole),
    }
}
