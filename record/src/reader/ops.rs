//! Turns stored arguments into the calls and states of a `Job`.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::layout::{OP_WORDS, OpArgs, Polled, SlotCopy, parse_site};
use collscope_model::job::{Call, MessageTag, Numbering, OpRecord, OpState, PeerCounts, Wait};
use collscope_model::{OpKind, WorkResult};

/// A process's labels and call sites, by number.
#[derive(Debug, Default)]
pub(super) struct NameTable(pub Vec<(Arc<str>, u32)>);

impl NameTable {
    fn get(&self, number: u16) -> Option<(Arc<str>, u32)> {
        let known = self.0.get(usize::from(number).checked_sub(1)?).cloned();
        // The file's room for names may have run out; numbers still tell them apart.
        Some(known.unwrap_or_else(|| (format!("#{number}").into(), 0)))
    }

    pub fn label(&self, number: u16) -> Option<Arc<str>> {
        self.get(number).map(|(text, _)| text)
    }

    /// A call site as one line of text.
    pub fn place(&self, number: u16) -> Option<Arc<str>> {
        self.get(number).map(|(text, line)| parse_site(&text, line).0.place().into())
    }

    /// A call of which only the kind, the algorithm and the site are known.
    pub fn call_at(&self, kind: OpKind, algo: u16, site: u16) -> Call {
        let (frame, address) = self.get(site).map(|(text, line)| parse_site(&text, line)).unzip();
        Call {
            algo: self.label(algo),
            stack: frame.map(|frame| Arc::from([frame])),
            return_address: address.flatten().map(Arc::new),
            ..Call::new(kind)
        }
    }

    pub fn call(&self, args: &OpArgs, peer_counts: Option<PeerCounts>) -> Call {
        let [algo, tag, site] = args.label_numbers();
        let sum =
            |counts: &PeerCounts| counts.recv.iter().fold(0, |sum: u64, &n| sum.saturating_add(n));
        let mut call = self.call_at(args.kind(), algo, site);
        call.count = Some(args.count);
        call.recv_count = peer_counts.as_ref().map(sum);
        call.peer_counts = peer_counts.map(Box::new);
        call.dtype = args.dtype().filter(|_| call.kind != OpKind::Barrier);
        call.reduction = args.reduction();
        call.peer = args.peer();
        *(if call.kind == OpKind::Other { &mut call.name } else { &mut call.tag }) =
            self.label(tag);
        let low = args.stream as u32;
        call.message_tag = args.has(OpArgs::HAS_TAG).then_some(match low {
            OpArgs::ANY_TAG => MessageTag::Any,
            tag => MessageTag::Is(tag),
        });
        if args.has(OpArgs::UNMATCHED) {
            call.numbering = Numbering::Unmatched;
        } else if args.has(OpArgs::PERSISTENT) {
            call.numbering = Numbering::Persistent(low);
        }
        (call.nonblocking, call.uneven) = (args.has(OpArgs::NONBLOCKING), args.has(OpArgs::UNEVEN));
        call.thread = args.has(OpArgs::MPI).then_some(args.stream >> 32);
        call.stream = args.has(OpArgs::HAS_STREAM).then_some(args.stream);
        call.timeout_ms = Some(args.timeout_ms);
        call
    }
}

/// Shares one `Call` among the ops that have the same arguments.
#[derive(Default)]
pub(super) struct Calls(FxHashMap<[u64; 5], Arc<Call>>);

impl Calls {
    pub fn get(
        &mut self,
        names: &NameTable,
        args: &OpArgs,
        sizes: Option<PeerCounts>,
    ) -> Arc<Call> {
        if sizes.is_some() {
            return Arc::new(names.call(args, sizes));
        }
        let key = [args.what, args.labels, args.count, args.stream, args.timeout_ms];
        self.0.entry(key).or_insert_with(|| Arc::new(names.call(args, None))).clone()
    }
}

pub(super) fn op_state(result: Option<WorkResult>, completed: bool, started: bool) -> OpState {
    match result {
        Some(WorkResult::Timeout) if completed => OpState::Late,
        Some(result) => OpState::Ended(result),
        None if started => OpState::Started,
        None => OpState::Pending,
    }
}

/// Whether the program waits for an unfinished op. `quiet_ns` says how long ago some ticks were.
pub(super) fn wait_for(slot: &SlotCopy<OP_WORDS>, quiet_ns: impl Fn(u64) -> u64) -> Wait {
    let args = OpArgs::unpack(slot.args);
    match slot.polled {
        _ if !args.has(OpArgs::MPI) => Wait::Unstated,
        _ if !args.has(OpArgs::NONBLOCKING) => Wait::Blocked,
        _ if slot.started == 0 => Wait::Posted,
        Polled::No => Wait::Blocked,
        Polled::BlockedOnAny => Wait::AnyOf,
        // A rank still polls if it has done so for far longer than it has paused.
        Polled::At(last) if quiet_ns(last) < quiet_ns(slot.started) / 4 => Wait::AnyOf,
        Polled::At(_) => Wait::Posted,
    }
}

/// Sets the numbers that rings and call logs store alike.
pub(super) fn set_counts(op: &mut OpRecord, op_count: u64, step: u64, group: u64) {
    op.op_count = Some(op_count).filter(|&count| count != op.seq);
    op.step = step.checked_sub(1).map(|step| step as u32);
    op.group = group as u32;
}
