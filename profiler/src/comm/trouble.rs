//! A communicator's failures, and the library's callbacks for them.

use std::cell::RefCell;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use collscope_model::text::{self, printable};
use collscope_record::layout::{Ending, OP_WORDS, OpArgs, SlotCopy};
use parking_lot::{Mutex, ReentrantMutex};

use super::CommState;
use super::options::{AbortFn, PollFn};
use crate::{Failure, OpKind, WorkResult, label};

type OpCopy = SlotCopy<OP_WORDS>;

/// A failure that the watchdog has yet to act on.
pub(crate) struct Incident {
    pub failure: Failure,
    /// The line for the log.
    pub report: String,
}

/// A callback that can be taken away, even from inside itself, and is then not running elsewhere.
struct Callback<F: ?Sized>(ReentrantMutex<RefCell<Option<Arc<F>>>>);

impl<F: ?Sized> Callback<F> {
    fn new(callback: Option<Arc<F>>) -> Self {
        Self(ReentrantMutex::new(RefCell::new(callback)))
    }

    /// Calls it, and puts it back if it is still wanted and did not panic.
    fn with<T>(&self, is_wanted: impl Fn() -> bool, call: impl FnOnce(&F) -> T) -> Option<T> {
        let held = self.0.lock();
        let callback = held.take()?;
        let result = call(&callback);
        held.replace(Some(callback).filter(|_| is_wanted()));
        Some(result)
    }
}

pub(crate) struct Trouble {
    first: Mutex<Option<Failure>>,
    incident: Mutex<Option<Incident>>,
    failed: AtomicBool,
    /// An op failed with a communication error, or one was reported.
    has_error: AtomicBool,
    /// An asynchronous error was reported, which no op survives.
    broken: AtomicBool,
    op_has_failed: AtomicBool,
    forgotten: AtomicBool,
    on_abort: Callback<AbortFn>,
    poll_errors: Callback<PollFn>,
}

impl Trouble {
    pub fn new(on_abort: Option<Arc<AbortFn>>, poll_errors: Option<Arc<PollFn>>) -> Self {
        Self {
            first: Mutex::default(),
            incident: Mutex::default(),
            failed: AtomicBool::default(),
            has_error: AtomicBool::default(),
            broken: AtomicBool::default(),
            op_has_failed: AtomicBool::default(),
            forgotten: AtomicBool::default(),
            on_abort: Callback::new(on_abort),
            poll_errors: Callback::new(poll_errors),
        }
    }

    pub fn forget_callbacks(&self) {
        self.forgotten.store(true, Relaxed);
        drop(self.poll_errors.0.lock().take());
        drop(self.on_abort.0.lock().take());
    }

    pub fn abort(&self, failure: &Failure) {
        self.on_abort.with(|| false, |abort| abort(failure));
    }

    pub fn take_incident(&self) -> Option<Incident> {
        self.incident.lock().take()
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Acquire)
    }

    pub fn is_broken(&self) -> bool {
        self.broken.load(Acquire)
    }
}

impl CommState {
    pub fn failure(&self) -> Option<Failure> {
        self.trouble.first.lock().clone()
    }

    /// The result of an op that is past its time: an error comes before the clock.
    pub fn overdue_result(&self) -> WorkResult {
        if self.trouble.has_error.load(Acquire) {
            WorkResult::CommError
        } else {
            WorkResult::Timeout
        }
    }

    /// Asks the library for an asynchronous error.
    pub fn poll_errors(&self) {
        let trouble = &self.trouble;
        if !trouble.is_broken()
            && let Some(Some((code, message))) =
                trouble.poll_errors.with(|| !trouble.forgotten.load(Relaxed), |poll| poll())
        {
            self.report_error(code, &message);
        }
    }

    pub fn report_error(&self, code: i32, message: &str) {
        self.trouble.has_error.store(true, Release);
        let mut unfinished = self.view.read_ops(0);
        unfinished.retain(|op| op.state.is_held());
        self.fail(WorkResult::CommError, code, message, unfinished.first());
        self.trouble.broken.store(true, Release);
        for op in &unfinished {
            let ticket = op.state.ticket();
            let _ = self.view.slots[(ticket - 1) as usize % self.view.slots.len()]
                .decide(ticket, WorkResult::CommError);
        }
    }

    /// The library failed an op. Says whether it is the first.
    pub fn op_failed(
        &self,
        result: WorkResult,
        code: i32,
        message: &str,
        op: Option<OpCopy>,
    ) -> bool {
        if result == WorkResult::CommError {
            self.trouble.has_error.store(true, Release);
        }
        self.fail(result, code, message, op.as_ref());
        !self.trouble.op_has_failed.swap(true, Relaxed)
    }

    /// The watchdog found an op past its time, and `decide` tries to make that its result.
    /// Only the first failure is acted on, since the rest follow from it, unless the communicator
    /// has `recovered`: all ops that timed out before have finished.
    pub fn op_timed_out(&self, op: &OpCopy, recovered: bool, decide: impl FnOnce() -> bool) {
        // Whoever sees the op's result and asks for the failure waits here until it is set.
        let mut first = self.trouble.first.lock();
        if decide() && (first.is_none() || (recovered && !self.trouble.op_has_failed.load(Relaxed)))
        {
            self.note(&mut first, WorkResult::Timeout, 0, "", Some(op));
        }
    }

    fn fail(&self, result: WorkResult, code: i32, cause: &str, op: Option<&OpCopy>) {
        let mut first = self.trouble.first.lock();
        if first.is_none() || self.has_recovered() {
            self.note(&mut first, result, code, cause, op);
        }
    }

    /// Its only failures were timeouts, and all those ops have finished since.
    pub fn has_recovered(&self) -> bool {
        let is_overdue =
            |op: &OpCopy| op.state.is_held() && op.state.result() == Some(WorkResult::Timeout);
        !self.trouble.op_has_failed.load(Relaxed)
            && !self.trouble.is_broken()
            && !self.view.read_ops(0).iter().any(is_overdue)
    }

    fn note(
        &self,
        first: &mut Option<Failure>,
        result: WorkResult,
        code: i32,
        cause: &str,
        op: Option<&OpCopy>,
    ) {
        let what = op.map(|op| self.describe_op(op));
        let message = match (result, op, what.as_deref()) {
            (WorkResult::Timeout, Some(op), Some(what)) => {
                let (args, clock) = (OpArgs::unpack(op.args), &self.recorder.clock);
                let since = if args.has(OpArgs::NONBLOCKING) { op.started } else { args.begin };
                let waited = clock.scale.ns(clock.ticks().saturating_sub(since));
                let limit = args.timeout_ms.saturating_mul(1_000_000);
                // A library may fail an op at once, for a timeout that came before it.
                let how = if waited < limit / 2 { "was given up" } else { "timed out" };
                let [waited, limit] = [waited, limit].map(text::duration);
                format!("{what} {how} after {waited} (limit {limit})")
            }
            (WorkResult::Timeout, ..) => "an op timed out".to_owned(),
            (_, _, Some(what)) => format!("{what} failed with code {code}"),
            _ => format!("failed with code {code} between ops"),
        };
        let message =
            if cause.is_empty() { message } else { format!("{message}: {}", printable(cause)) };
        let failure = Failure {
            result,
            code,
            message: if cause.is_empty() { &message } else { cause }.into(),
        };
        if result == WorkResult::CommError {
            self.view.header.error.set(&failure.message);
        }
        let kind = if result == WorkResult::Timeout { "timeout" } else { "communication error" };
        let name = self
            .info
            .name
            .as_ref()
            .map_or(format!("{:#x}", self.info.id), |name| format!("{name:?}"));
        let (library, rank) = (printable(&self.info.library), self.global_rank());
        let report = format!(
            "{kind} on rank {rank}, {library} communicator {name}: {message}; {}",
            self.last_ops()
        );
        first.get_or_insert_with(|| failure.clone());
        self.trouble.incident.lock().get_or_insert(Incident { failure, report });
        self.trouble.failed.store(true, Release);
        self.recorder.watchdog.wake();
    }

    fn describe_op(&self, op: &OpCopy) -> String {
        let args = OpArgs::unpack(op.args);
        let [_, tag, site] = args.label_numbers().map(label::describe);
        let mut text = short_name(&args);
        let is_other = args.kind() == OpKind::Other;
        let has_data = args.kind() != OpKind::Barrier && !(is_other && args.count == 0);
        if let Some(dtype) = args.dtype().filter(|_| has_data) {
            let _ = write!(text, " of {} {dtype}", args.count);
        }
        let _ = tag.filter(|_| !is_other).map(|tag| write!(text, " tagged {tag:?}"));
        let _ = site.map(|site| write!(text, " at {}", printable(&site)));
        let _ = op.phase().map(|phase| write!(text, " in its {phase} phase"));
        let _ = op
            .waiting_on()
            .map(|rank| write!(text, ", waiting on the communicator's rank {rank},"));
        text
    }

    fn last_ops(&self) -> String {
        let ops = self.view.read_ops(usize::MAX);
        let name = |op: Option<&OpCopy>| {
            op.map_or("none".into(), |op| short_name(&OpArgs::unpack(op.args)))
        };
        let completed = ops.iter().rfind(|op| op.state.has(Ending::COMPLETED));
        format!("last enqueued: {}, last completed: {}", name(ops.last()), name(completed))
    }
}

fn short_name(args: &OpArgs) -> String {
    match (args.kind(), args.peer()) {
        (OpKind::Send, Some(peer)) => format!("send #{} to {peer}", args.seq),
        (OpKind::Recv, Some(peer)) => format!("recv #{} from {peer}", args.seq),
        (OpKind::Recv, None) => "recv from any rank".to_owned(),
        (OpKind::Other, _) => {
            let tag = label::describe(args.label_numbers()[1]);
            format!("{} #{}", printable(tag.as_deref().unwrap_or("op")), args.seq)
        }
        (kind, _) => format!("{kind} #{}", args.seq),
    }
}
