//! Turns stored arguments into the calls and states of a `Job`.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::layout::OpArgs;
use collscope_model::job::{Call, Frame, OpRecord, OpState, PeerCounts};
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

    pub fn call(&self, args: &OpArgs, peer_counts: Option<PeerCounts>) -> Call {
        let [algo, tag, site] = args.label_numbers();
        let sum =
            |counts: &PeerCounts| counts.recv.iter().fold(0, |sum: u64, &n| sum.saturating_add(n));
        let frame = |(file, line)| Arc::from([Frame { function: None, file, line }]);
        let mut call = Call::new(args.kind());
        call.count = Some(args.count);
        call.recv_count = peer_counts.as_ref().map(sum);
        call.peer_counts = peer_counts.map(Box::new);
        call.dtype = args.dtype().filter(|_| call.kind != OpKind::Barrier);
        call.reduction = args.reduction();
        call.peer = args.peer();
        call.algo = self.label(algo);
        *(if call.kind == OpKind::Other { &mut call.name } else { &mut call.tag }) =
            self.label(tag);
        call.stack = self.get(site).map(frame);
        call.stream = (args.what & OpArgs::HAS_STREAM != 0).then_some(args.stream);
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

/// Sets the numbers that rings and call logs store alike.
pub(super) fn set_counts(op: &mut OpRecord, op_count: u64, step: u64, group: u64) {
    op.op_count = Some(op_count).filter(|&count| count != op.seq);
    op.step = step.checked_sub(1).map(|step| step as u32);
    op.group = group as u32;
}
