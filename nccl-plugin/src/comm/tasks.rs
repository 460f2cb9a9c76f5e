//! Begins an op for each task that NCCL launches.

use collscope_model::job::Unwatched;
use collscope_profiler::{ActiveOp, DType, Op, OpKind, resident};

use super::{Comm, Origin};
use crate::batch;
use crate::descriptor::{Collective, KERNEL_PHASE, PROXY_OP, Task};
use crate::flight::Report;
use crate::handle::{Call, Handle, OpFacts, Tag};
use crate::kernel::{CHANNELS, Expected};
use crate::names::TypeByte;

/// What is known of a task beside its op.
#[derive(Clone, Copy)]
struct Issue {
    origin: Origin,
    launch: Handle,
    /// Holds for an op outside any group of the application's.
    batch: Handle,
    /// `None` if no channel will report, and nothing else shows when it has ended.
    expected: Option<Expected>,
    is_p2p: bool,
    symmetric: bool,
    user_tag: u64,
}

impl Comm {
    /// What every task does first. False if the task is not to be recorded.
    #[inline(always)]
    fn take_task(&mut self, origin: Origin) -> bool {
        self.withdraw_provisional();
        self.check_mask();
        if origin.call.captured != self.latest_call_was_captured {
            self.graph_and_eager_calls_mixed();
        }
        if origin.call.captured {
            return self.counts_replays();
        }
        self.open_call.clear();
        true
    }

    #[inline(always)]
    pub fn collective(
        &mut self,
        task: &Task,
        origin: Origin,
        collective: &Collective<'_>,
    ) -> Option<Handle> {
        let &Collective { seq, root, algo, protocol, symmetric } = collective;
        if task.kind.is_p2p() || !self.take_task(origin) {
            return None;
        }
        if self.sequence.repeats(task.kind, seq) {
            // v4 does not say what is a replay, but NCCL gives an uncounted one no new number.
            let is_same_launch = task.launch == self.last.0 && task.launch.is(Tag::Launch);
            if !self.counts_replays() || is_same_launch {
                return self.last.1;
            }
        } else if self.sequence.skips(task.kind, seq) {
            self.collectives_skipped();
        }
        let (count, dtype) = as_called(task, origin.call);
        let op = Op::new(task.kind, count, dtype);
        let op = if task.kind.has_root() { op.peer(root) } else { op };
        let mut op = op.op_count(seq).sample_count(self.sequence.advance(task.kind, seq));
        if let Some(label) = self.algos.label(algo, protocol) {
            op = op.algo(label);
        }
        let expected = match task.channels {
            _ if symmetric && origin.call.captured => None,
            channels @ 1..=CHANNELS => Some(Expected::Exactly(channels)),
            // One symmetric kernel runs a group's ops, and reports as the first of them.
            _ if symmetric => Some(Expected::Nothing),
            _ => Some(Expected::Unknown),
        };
        let (launch, batch, user_tag) = (task.launch, Handle::NULL, task.user_tag);
        let issue = Issue { origin, launch, batch, expected, is_p2p: false, symmetric, user_tag };
        self.last = (launch, self.issue(op, issue));
        self.last.1
    }

    #[inline(never)]
    pub fn transfer(&mut self, task: &Task, origin: Origin, peer: u32) -> Option<Handle> {
        if peer >= self.size || !self.take_task(origin) {
            return None;
        }
        let op = match task.kind {
            OpKind::Send => Op::send(task.count, task.dtype, peer),
            OpKind::Recv => Op::recv(task.count, task.dtype, peer),
            _ => return None,
        };
        let miscounts = self.request.release.miscounts();
        if miscounts && peer == self.rank && self.unwatched.is_none() {
            self.last_watched = task.launch;
            self.stop_watching(Unwatched::SelfSend);
        }
        let expected = Some(match task.channels {
            // These releases report only the channels that carry data to another rank.
            _ if miscounts && (task.count == 0 || peer == self.rank) => Expected::Nothing,
            channels @ 1..=CHANNELS if miscounts => Expected::AtMost(channels),
            _ if miscounts => Expected::Unknown,
            channels @ 1..=CHANNELS => Expected::Exactly(channels),
            _ => Expected::Nothing,
        });
        let (launch, user_tag, symmetric) = (task.launch, task.user_tag, false);
        let issue =
            Issue { origin, launch, batch: launch, expected, is_p2p: true, symmetric, user_tag };
        self.issue(op, issue)
    }

    #[inline(always)]
    fn issue(&mut self, op: Op<'_>, issue: Issue) -> Option<Handle> {
        let Origin { call, stream } = issue.origin;
        let op = stream.map_or(op, |stream| op.stream(stream)).no_call_site();
        let is_plain = self.is_plain && call.group == 0 && issue.batch == Handle::NULL;
        if let Some(expected) = issue.expected
            && is_plain
            && !issue.symmetric
            && issue.user_tag == 0
            && !resident::has_outer_layer()
            // Room is made first, since that also frees slots in the record's ring.
            && self.flight.admit(issue.launch)
        {
            return Some(self.flight.add(
                expected,
                Report::Times,
                #[inline(always)]
                || self.recorder.begin_exclusive(op),
            ));
        }
        // Passing on copies lets the usual case keep them out of memory.
        self.issue_unusual(&{ op }, &{ issue })
    }

    #[inline(never)]
    fn issue_unusual(&mut self, op: &Op<'_>, issue: &Issue) -> Option<Handle> {
        let tag = (issue.user_tag != 0).then(|| self.user_tags.label(issue.user_tag)).flatten();
        let op = self.unless_ops_were_missed(tag.map_or(*op, |tag| op.tag(tag)));
        let op = resident::within_outer_call(&self.recorder, op);
        let batch = match issue.origin.call.group {
            0 => issue.batch,
            group => Handle::new(Tag::UserGroup, 0, 0, group),
        };
        // A miscount makes that launch's own events early, never late. So it can still be seen to
        // hang, though not to end.
        let is_doubted = issue.launch == self.last_watched && issue.launch != Handle::NULL;
        let expected = issue.expected.filter(|_| self.unwatched.is_none() || is_doubted);
        if issue.expected.is_none() {
            self.recorder.set_unwatched(Unwatched::UnreportedKernels);
        }
        let is_admitted = expected.is_some() && self.flight.admit(issue.launch);
        let is_timed = !is_doubted && expected.is_some_and(|it| it != Expected::Nothing);
        let mut op =
            batch::begin(batch, &self.recorder, &if is_timed { op } else { op.untraced() });
        let facts = self.facts(&op, issue, is_timed);
        let handle = match expected {
            Some(expected) if is_admitted => {
                let report = match (is_doubted, facts.phased) {
                    (true, _) => Report::Nothing,
                    (_, true) => Report::TimesAndPhases,
                    _ => Report::Times,
                };
                self.flight.add(expected, report, || op)
            }
            // Dropped, it is recorded as issued, with an unknown result.
            Some(_) => {
                op.drop_sample();
                self.flight.overflow()
            }
            None if self.request.mask & PROXY_OP != 0 => Handle::new(Tag::Unwatched, 0, 0, 0),
            None => return None,
        };
        Some(handle.describing(facts))
    }

    fn facts(&self, op: &ActiveOp, issue: &Issue, is_timed: bool) -> OpFacts {
        // The network can be timed even where the kernel cannot.
        let traced = if is_timed { op.is_traced() } else { self.recorder.would_trace(op.seq()) };
        // In other kernels the first phase ends before any peer is waited for.
        let phased = op.is_traced() && issue.symmetric && self.request.mask & KERNEL_PHASE != 0;
        OpFacts { traced, phased, is_p2p: issue.is_p2p, seq: op.seq() }
    }
}

/// NCCL turns what it only copies into bytes. The call still has the application's type.
#[inline(always)]
fn as_called(task: &Task, call: Call) -> (usize, DType) {
    if task.dtype == DType::I8 && call.dtype != TypeByte::default() {
        let dtype = call.dtype.dtype();
        if task.count.is_multiple_of(dtype.size()) {
            return (task.count / dtype.size(), dtype);
        }
    }
    (task.count, task.dtype)
}
