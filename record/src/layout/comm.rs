//! A communicator's section.

use std::sync::atomic::AtomicU64;

use super::sites::SITE_HEADS;
use super::{Overlay, ROW_TABLE_WORDS, RowBlock, SiteBlock, Slot, SlotCopy, Text, Wire};
use collscope_model::job::{MAX_RANKS, PeerCounts};
use collscope_model::{DType, OpKind, ReduceOp};

/// The words of arguments in a slot.
pub const OP_WORDS: usize = 11;

/// A slot of the ring as it lies in a file: two cache lines.
pub type OpSlot = Slot<AtomicU64, OP_WORDS>;

// SAFETY: `Slot` is `repr(C)`, and these are atomic words alone.
unsafe impl Overlay for OpSlot {}

/// The bits of [`CommHeader::flags`].
pub mod comm_flags {
    /// Sampling is stratified.
    pub const STRATIFIED: u64 = 1;
    /// The list of members is filled in.
    pub const HAS_MEMBERS: u64 = 2;
    /// MPI's rules hold.
    pub const MPI_RULES: u64 = 4;
    /// Each rank's place is its global rank, so the list of members is left empty.
    pub const MEMBERS_IN_ORDER: u64 = 8;
}

/// What changes with every op, in one cache line.
#[repr(C)]
pub struct Position {
    /// The ticket of the newest op in the ring.
    pub head: AtomicU64,
    /// The collectives begun.
    pub collectives: AtomicU64,
    /// The count on which the last collective was sampled.
    pub collective_count: AtomicU64,
    /// The highest count on which a send or receive was sampled.
    pub p2p_count: AtomicU64,
    /// Ops that found the ring full of unfinished ones.
    pub unrecorded: AtomicU64,
    /// The words ever written to the ring of sizes per peer.
    pub peer_words: AtomicU64,
    reserved: [AtomicU64; 2],
}

/// The start of a communicator's section. Numbers that may be absent are stored plus one.
#[repr(C)]
pub struct CommHeader {
    /// Where its ops have got to.
    pub position: Position,
    /// Its number in the process, from 1; 0 while the section is being filled.
    pub serial: AtomicU64,
    /// The id that all its ranks share.
    pub id: AtomicU64,
    /// This rank's place in it.
    pub rank: AtomicU64,
    /// How many ranks it has.
    pub size: AtomicU64,
    /// This rank's global rank, plus one.
    pub global_rank: AtomicU64,
    /// Its device, plus one.
    pub device: AtomicU64,
    /// The thread that registered it.
    pub thread: AtomicU64,
    /// The serial of the communicator that it was split from.
    pub parent: AtomicU64,
    /// When it was registered, in ticks.
    pub created: AtomicU64,
    /// When it was destroyed, in ticks.
    pub closed: AtomicU64,
    /// See [`comm_flags`].
    pub flags: AtomicU64,
    /// The sampling weight in force.
    pub weight: AtomicU64,
    /// 1 if it had failed, or had an unfinished op, when the watchdog last looked.
    pub unfinished: AtomicU64,
    /// The slots in its ring.
    pub capacity: AtomicU64,
    /// The size of its table of rows, which grows with the kinds of op.
    pub row_words: AtomicU64,
    /// The splits of it that this rank has finished.
    pub splits: AtomicU64,
    /// When the split that this rank is in began, in ticks; else 0.
    pub splitting: AtomicU64,
    /// Rises by one before it takes over a destroyed communicator's totals, and by one after.
    pub inheriting: AtomicU64,
    reserved: [AtomicU64; 5],
    /// The code of an [`Unwatched`](collscope_model::job::Unwatched), or 0.
    pub unwatched: AtomicU64,
    /// The library that owns it.
    pub library: Text<8>,
    /// Its name.
    pub name: Text<16>,
    /// Its first error.
    pub error: Text<48>,
}

// SAFETY: `repr(C)`, and atomic words alone.
unsafe impl Overlay for CommHeader {}

/// The parts of a communicator's section.
///
/// ```text
/// CommHeader | slots | rows | sends and receives per peer | sizes per peer | members | call sites
/// ```
#[derive(Clone, Copy)]
pub struct CommView<'a> {
    /// Its header.
    pub header: &'a CommHeader,
    /// Its ring.
    pub slots: &'a [OpSlot],
    /// The first row of each kind and size class: see [`row_index`](super::row_index).
    pub rows: &'a [RowBlock],
    /// For each peer, the sends and then the receives begun.
    pub p2p: &'a [AtomicU64],
    /// A ring of the sizes per peer of recent all-to-all-vs.
    pub peer_sizes: &'a [AtomicU64],
    /// The global rank of each rank, plus one.
    pub members: &'a [AtomicU64],
    /// The first totals of the call sites: see [`SiteBlock::head`]. The first release wrote none.
    pub sites: &'a [SiteBlock],
}

impl<'a> CommView<'a> {
    /// The size of the section for a ring of `capacity` slots and `size` ranks.
    pub fn words(capacity: usize, size: usize) -> usize {
        Self::per_peer_words(capacity, size).end + SITE_HEADS * SiteBlock::WORDS
    }

    /// Where the tables that have words for each peer are in such a section.
    pub fn per_peer_words(capacity: usize, size: usize) -> std::ops::Range<usize> {
        let start = CommHeader::WORDS + capacity * OpSlot::WORDS + ROW_TABLE_WORDS;
        start..start + 3 * size + Self::peer_size_words(size)
    }

    fn peer_size_words(size: usize) -> usize {
        (8 * size).max(2048)
    }

    /// `None` if the header's capacity and size do not fit the section.
    pub fn new(body: &'a [AtomicU64]) -> Option<Self> {
        let header = CommHeader::over(body)?;
        let size = header.size.get();
        let size = (1..=u64::from(MAX_RANKS)).contains(&size).then_some(size as usize)?;
        let capacity = usize::try_from(header.capacity.get()).ok().filter(|&slots| slots > 0)?;
        let rest = &body[CommHeader::WORDS..];
        let slots = OpSlot::array(rest, capacity)?;
        let (rows, rest) =
            rest[capacity * OpSlot::WORDS..].split_at_checked(header.row_words.get() as usize)?;
        let rows = RowBlock::array(rows, rows.len() / RowBlock::WORDS)?;
        let (p2p, rest) = rest.split_at_checked(2 * size)?;
        let (peer_sizes, rest) = rest.split_at_checked(Self::peer_size_words(size))?;
        let (members, rest) = rest.split_at_checked(size)?;
        let sites = SiteBlock::array(rest, SITE_HEADS).unwrap_or_default();
        Some(Self { header, slots, rows, p2p, peer_sizes, members, sites })
    }

    /// How many ranks it has.
    #[inline]
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Stores an op's sizes per peer, and returns their place for [`OpArgs::peer_sizes`].
    /// Only one thread at a time may.
    pub fn push_peer_sizes(&self, send: &[usize], recv: &[usize]) -> u64 {
        let size = self.members.len();
        if send.len() != size || recv.len() != size {
            return 0;
        }
        let written = &self.header.position.peer_words;
        let start = written.get();
        written.set(start + 2 * size as u64);
        for (word, &count) in self.peer_words_from(start).zip(send.iter().chain(recv)) {
            word.publish(count as u64);
        }
        start + 1
    }

    /// The sizes at a place, unless later ones have replaced them.
    pub fn read_peer_sizes(&self, place: u64) -> Option<PeerCounts> {
        let start = place.checked_sub(1)?;
        let intact = || {
            let since = self.header.position.peer_words.observe().wrapping_sub(start);
            since <= self.peer_sizes.len() as u64
        };
        if !intact() {
            return None;
        }
        let mut words = self.peer_words_from(start).map(Wire::observe);
        let send = words.by_ref().take(self.members.len()).collect();
        let recv = words.take(self.members.len()).collect();
        intact().then_some(PeerCounts { send, recv })
    }

    fn peer_words_from(&self, start: u64) -> impl Iterator<Item = &'a AtomicU64> {
        let (before, after) = self.peer_sizes.split_at(start as usize % self.peer_sizes.len());
        after.iter().chain(before)
    }

    /// The `most` slots that were tried last, in two parts.
    pub(crate) fn latest_slots(&self, most: usize) -> [&'a [OpSlot]; 2] {
        let head = self.header.position.head.observe() as usize;
        let (newer, older) = self.slots.split_at(head % self.slots.len());
        let most = most.min(head).min(self.slots.len());
        let from_older = most.saturating_sub(newer.len());
        [&newer[newer.len().saturating_sub(most)..], &older[older.len() - from_older..]]
    }

    /// The ops in the ring, oldest first: the last `most`, and any older one that is unfinished or
    /// kept. Ops that begin during the call are left out, so the newest ops have no gaps.
    pub fn read_ops(&self, most: usize) -> Vec<SlotCopy<OP_WORDS>> {
        self.read_ops_among(most, usize::MAX)
    }

    /// Like [`read_ops`](Self::read_ops), but looks only at the `searched` latest slots.
    pub(crate) fn read_ops_among(&self, most: usize, searched: usize) -> Vec<SlotCopy<OP_WORDS>> {
        let mut ops = Vec::new();
        // A fast writer can replace the whole ring while this thread is descheduled.
        for _ in 0..4 {
            let head = self.header.position.head.observe();
            let (newer, older) = self.slots.split_at(head as usize % self.slots.len());
            let newest_first = newer.iter().rev().chain(older.iter().rev());
            ops.clear();
            for (age, slot) in newest_first.enumerate().take(searched.min(head as usize)) {
                let state = slot.state();
                if age < most || state.is_held() || state.has(super::Ending::KEPT) {
                    ops.extend(slot.read().filter(|op| op.state.ticket() <= head));
                }
            }
            if head == 0 || ops.first().is_some_and(|op| op.state.ticket() == head) {
                break;
            }
        }
        ops.sort_unstable_by_key(|op| op.state.ticket());
        ops
    }
}

/// The arguments of an op.
///
/// ```text
/// 0 what: kind, dtype << 8, (reduction + 1) << 16, flags << 24, (peer + 1) << 32
/// 1 labels: algorithm, tag << 16, call site << 32
/// 2 count   3 stream   4 timeout in ms   5 seq   6 op count   7 begin
/// 8 step + 1   9 group   10 place of its sizes per peer
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpArgs {
    /// See [`OpArgs::what`].
    pub what: u64,
    /// The numbers of its names.
    pub labels: u64,
    /// Its element count.
    pub count: u64,
    /// Its stream, if `HAS_STREAM`. If `MPI`: its thread's number << 32, and its tag if `HAS_TAG`
    /// or the `seq` of the op that set it up if `PERSISTENT`.
    pub stream: u64,
    /// How long it was given.
    pub timeout_ms: u64,
    /// Its position: see [`OpRecord::seq`](collscope_model::job::OpRecord::seq).
    pub seq: u64,
    /// The library's own op count, else `seq`.
    pub op_count: u64,
    /// When it began, in ticks.
    pub begin: u64,
    /// The training step plus one.
    pub step: u64,
    /// Its group.
    pub group: u64,
    /// See [`CommView::push_peer_sizes`].
    pub peer_sizes: u64,
}

impl OpArgs {
    /// The bit of `what` that says that `stream` is set.
    pub const HAS_STREAM: u64 = 1 << 24;
    /// It has a message tag.
    pub const HAS_TAG: u64 = 1 << 25;
    /// The program waits for it apart from the call, and then it has a start.
    pub const NONBLOCKING: u64 = 1 << 26;
    /// Its count may differ from its peers'.
    pub const UNEVEN: u64 = 1 << 27;
    /// No op of another rank has its number.
    pub const UNMATCHED: u64 = 1 << 28;
    /// It is a start of a persistent collective, and `seq` counts those starts.
    pub const PERSISTENT: u64 = 1 << 29;
    /// MPI's rules hold.
    pub const MPI: u64 = 1 << 30;
    /// It starts or ends the library, so its time is no part of the job's.
    pub const SETUP: u64 = 1 << 31;
    /// The tag of a receive that takes any.
    pub const ANY_TAG: u32 = u32::MAX;

    /// Whether `what` has any of these bits.
    #[inline]
    pub fn has(&self, flags: u64) -> bool {
        self.what & flags != 0
    }

    /// Packs what an op does.
    #[inline]
    pub fn what(kind: OpKind, dtype: DType, reduction: Option<ReduceOp>, peer: Option<u32>) -> u64 {
        let reduction = reduction.map_or(0, |reduction| u64::from(reduction.code()) + 1);
        let peer = peer.map_or(0, |peer| u64::from(peer.saturating_add(1)));
        u64::from(kind.code()) | u64::from(dtype.code()) << 8 | reduction << 16 | peer << 32
    }

    /// Packs the numbers of its names.
    #[inline]
    pub fn labels(algo: u16, tag: u16, site: u16) -> u64 {
        u64::from(algo) | u64::from(tag) << 16 | u64::from(site) << 32
    }

    /// As words.
    #[inline]
    pub fn pack(&self) -> [u64; OP_WORDS] {
        let Self { what, labels, count, stream, timeout_ms, seq, op_count, begin, .. } = *self;
        let Self { step, group, peer_sizes, .. } = *self;
        [what, labels, count, stream, timeout_ms, seq, op_count, begin, step, group, peer_sizes]
    }

    /// From words.
    #[inline]
    pub fn unpack(words: [u64; OP_WORDS]) -> Self {
        let [what, labels, count, stream, timeout_ms, seq, op_count, begin, rest @ ..] = words;
        let [step, group, peer_sizes] = rest;
        Self {
            what,
            labels,
            count,
            stream,
            timeout_ms,
            seq,
            op_count,
            begin,
            step,
            group,
            peer_sizes,
        }
    }

    /// What it does.
    #[inline]
    pub fn kind(&self) -> OpKind {
        OpKind::from_code(self.what as u8).unwrap_or(OpKind::Other)
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> Option<DType> {
        DType::from_code((self.what >> 8) as u8)
    }

    /// How it reduces.
    pub fn reduction(&self) -> Option<ReduceOp> {
        ReduceOp::from_code(((self.what >> 16) as u8).checked_sub(1)?)
    }

    /// Its root or peer.
    #[inline]
    pub fn peer(&self) -> Option<u32> {
        ((self.what >> 32) as u32).checked_sub(1)
    }

    /// The numbers of its algorithm, tag and call site.
    #[inline]
    pub fn label_numbers(&self) -> [u16; 3] {
        [0, 16, 32].map(|shift| (self.labels >> shift) as u16)
    }
}
