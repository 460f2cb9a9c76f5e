//! gloo's ops, from their issue until they are seen to end.
//!
//! | An op ends | When |
//! |---|---|
//! | In `Work.wait` | Python waits for it. A send or a receive ends no sooner |
//! | In a callback on its future | C++ waits for it, as DDP's reducer does, or it runs behind other work |
//! | In [`poll`], with no duration | Neither came, perhaps because a thread holds the GIL |

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::time::Duration;

use collscope_profiler::{
    ActiveOp, CallSite, DType, Moment, Op, OpKind, Waiting, WorkResult, resident,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::call_sites::Caller;
use crate::cpython::{self, Args, Object, Owned, Raised, attr, function};
use crate::work::NativeWork;
use crate::{Session, session};

/// An op that is found complete this soon after its issue has only just ended.
const JUST_ENDED_NS: u64 = 200_000;
/// How many polls pass between two looks at whether the program still has a transfer's `Work`.
const POLLS_PER_LOOK: u32 = 20;

/// What Python says of its `Work` class.
struct WorkClass {
    class: Owned,
    wait: Owned,
    /// gloo has `get_future_result`, whose callbacks run once the op is marked complete.
    has_result_futures: bool,
    has_gil: bool,
}

static WORK: OnceLock<WorkClass> = OnceLock::new();

#[derive(Default)]
pub struct Ops {
    /// By the `id` of the `Work`.
    in_flight: FxHashMap<usize, InFlight>,
    /// The call sites whose latest op was waited for at once, so that their next needs no callback.
    waited_at_once: FxHashSet<CallSite>,
    /// The callbacks that have yet to run.
    callbacks: usize,
    sweep_is_due: bool,
    /// The interpreter is about to shut down.
    closed: bool,
}

struct InFlight {
    /// `None` once it has ended, until the GIL is at hand to release the `Work`.
    op: Option<ActiveOp>,
    kind: OpKind,
    group: usize,
    site: Option<CallSite>,
    work: Owned,
    native: Option<NativeWork>,
    issued_ns: u64,
    /// For a collective, the polls that found it complete. For a transfer, all since its issue.
    polls: u32,
}

impl InFlight {
    fn outcome(&self) -> Option<bool> {
        // SAFETY: `self` keeps the Python object.
        self.native.and_then(|native| unsafe { native.outcome() })
    }

    fn fail(mut self, message: &str) {
        let timed_out = ["Timed out", "timed out"].iter().any(|words| message.contains(words));
        let result = if timed_out { WorkResult::Timeout } else { WorkResult::CommError };
        self.op.take().map(|op| op.fail_with(result, 0, message));
    }

    fn finish(mut self) {
        let Some(mut op) = self.op.take() else { return };
        if self.kind == OpKind::Recv {
            let work = &self.work;
            let source = || attr!(work._source_rank)?.call(&[]).ok()?.as_int()?.try_into().ok();
            op.received(source(), 0, None);
        }
        match self.kind.is_p2p() {
            true => op.finish_wait(None, Moment::now(), 1),
            false => drop(op.finish()),
        }
    }
}

impl Session {
    fn take(&self, work: &Object) -> Option<InFlight> {
        self.ops.lock().in_flight.remove(&work.id())
    }

    fn begin(&self, group: usize, op: Op<'_>, caller: Caller) -> Option<ActiveOp> {
        let op = caller.site.map_or(op.no_call_site(), |site| op.call_site(site));
        let op = self.tag.lock().map_or(op, |tag| op.tag(tag));
        Some(self.groups.lock().get_mut(group)?.as_mut()?.gloo.as_mut()?.begin_exclusive(op))
    }

    fn watch(
        &self,
        group: usize,
        kind: OpKind,
        site: Option<CallSite>,
        op: ActiveOp,
        work: &Object,
        native: Option<NativeWork>,
    ) {
        let (op, work, issued_ns) = (Some(op), work.keep(), self.profiler.now_ns());
        let id = work.id();
        let entry = InFlight { op, kind, group, site, work, native, issued_ns, polls: 0 };
        let _replaced = self.ops.lock().in_flight.insert(id, entry);
    }
}

pub fn issued(args: Args<'_>) -> Option<Owned> {
    let (group, kind) = (args.int(0)? as usize, OpKind::from_code(args.int(1)? as u8)?);
    record(group, kind, session()?.dtypes.measure(args.get(2)?)?, args.int(3)?, args.get(4)?);
    None
}

/// Records an op that has just been issued, and watches for its end.
pub fn record(
    group: usize,
    kind: OpKind,
    (count, dtype): (usize, DType),
    peer: i64,
    work: &Object,
) -> Option<()> {
    let (session, class, op) = (session()?, WORK.get()?, Op::new(kind, count, dtype));
    let op = match u32::try_from(peer) {
        Ok(peer) if kind.is_p2p() || kind.has_root() => op.peer(peer),
        _ if kind.is_p2p() => op.unmatched(),
        _ => op,
    };
    // gloo's transfers are posted and then waited for, as MPI's nonblocking ones are.
    let op = if kind.is_p2p() { op.mpi(0).nonblocking() } else { op };
    let caller = session.call_sites.caller();
    let op = session.begin(group, op, caller)?;
    if work.is_none() {
        op.finish_observed();
        return None;
    }
    let is_plain = class.has_gil && attr!(work.__class__)?.id() == class.class.id();
    // SAFETY: checked above.
    let native = (is_plain && !kind.is_p2p()).then(|| unsafe { NativeWork::of(work) }).flatten();
    // A callback keeps one of gloo's two threads waiting for the GIL, so it is not used lightly.
    let would_time_it = || {
        let mut ops = session.ops.lock();
        let will_be_waited_for = caller.site.is_some_and(|site| ops.waited_at_once.remove(&site));
        class.has_result_futures && op.is_traced() && !will_be_waited_for && ops.callbacks == 0
    };
    let is_wanted =
        !caller.waits_in_python || (!kind.is_p2p() && (native.is_none() || would_time_it()));
    session.watch(group, kind, caller.site, op, work, native);
    if is_wanted
        && add_callback(session, class, work).is_none()
        && !caller.waits_in_python
        && !kind.is_p2p()
    {
        // Nothing may tell of its end, which must not pass for a hang. Its result is unknown.
        session.take(work);
    }
    None
}

fn add_callback(session: &Session, class: &WorkClass, work: &Object) -> Option<()> {
    let result = || attr!(work.get_future_result)?.call(&[]).ok();
    let future = class.has_result_futures.then(result).flatten();
    let future = future.or_else(|| attr!(work.get_future)?.call(&[]).ok())?;
    let (add, callback) =
        (attr!(future.add_done_callback)?, function!(c"done", done).bind(Some(work))?);
    session.ops.lock().callbacks += 1;
    add.call(&[&callback]).inspect_err(|_| session.ops.lock().callbacks -= 1).ok().map(drop)
}

/// The future of the `Work` that this is bound to has its value.
fn done(args: Args<'_>) -> Option<Owned> {
    let (session, work, future) = (session()?, args.own?, args.get(0)?);
    if let Some(entry) = session.take(work) {
        let is_failure = |value: &Owned| {
            WORK.get().is_some_and(|class| class.has_result_futures)
                && value.as_int().is_some_and(|code| code != 0)
        };
        let may_have_failed = entry.outcome() != Some(true);
        match may_have_failed.then(|| attr!(future.value)).flatten().map(|value| value.call(&[])) {
            Some(Err(raised)) => entry.fail(&raised.message()),
            Some(Ok(value)) if is_failure(&value) => fail_with_own_error(entry),
            _ => entry.finish(),
        }
    }
    let mut ops = session.ops.lock();
    ops.callbacks = ops.callbacks.saturating_sub(1);
    None
}

/// Only `wait` tells the error of a collective, and returns at once when there is one.
fn fail_with_own_error(entry: InFlight) {
    let class = WORK.get().filter(|_| entry.outcome() == Some(false));
    let raised = class.and_then(|class| class.wait.call(&[&entry.work]).err());
    entry.fail(&raised.map(|raised| raised.message()).unwrap_or_default());
}

pub fn watch_waits(args: Args<'_>) -> Option<Owned> {
    let (class, wait) = (args.get(0)?.keep(), args.get(1)?.keep());
    let (has_result_futures, has_gil) = (args.int(2)? != 0, args.int(3)? != 0);
    let class = WORK.get_or_init(|| WorkClass { class, wait, has_result_futures, has_gil });
    function!(c"wait", wait_for).bind(Some(&class.wait))?.as_method()
}

/// `Work.wait`, for every backend.
fn wait_for(args: Args<'_>) -> Result<Owned, Raised> {
    let waiting = session().zip(args.get(0)).and_then(|(session, work)| {
        let mut ops = session.ops.lock();
        let entry = ops.in_flight.get_mut(&work.id())?;
        if entry.kind.is_p2p() {
            entry.op.as_mut()?.wait(Waiting::Blocked, Moment::now());
        } else if session.profiler.now_ns().saturating_sub(entry.issued_ns) <= JUST_ENDED_NS {
            let site = entry.site;
            ops.waited_at_once.extend(site);
        } else if entry.outcome() == Some(true) {
            entry.op.take().map(ActiveOp::finish_observed);
        }
        Some((session, work))
    });
    let result = args.own.expect("it is bound to PyTorch's own").call_with(args);
    if let Some((session, work)) = waiting {
        // A wait with a limit of its own may give up while the collective goes on.
        let goes_on = |_: &Raised| {
            let ops = session.ops.lock();
            ops.in_flight
                .get(&work.id())
                .is_some_and(|own| own.native.is_some() && own.outcome().is_none())
        };
        match &result {
            Ok(_) => session.take(work).map(InFlight::finish),
            Err(raised) if goes_on(raised) => None,
            Err(raised) => session.take(work).map(|entry| entry.fail(&raised.message())),
        };
    }
    result
}

/// `monitored_barrier` has no `Work`, so any object stands for it.
pub fn begin_barrier(args: Args<'_>) -> Option<Owned> {
    let (session, group, token) = (session()?, args.int(0)? as usize, args.get(1)?);
    let limit = args.int(2).map(|ms| ahead_of(Duration::from_millis(ms as u64)));
    let limit = limit.map(|limit| limit.min(session.profiler.config().timeout));
    let op = limit.map_or(Op::barrier(), |limit| Op::barrier().timeout(limit));
    let op = session.begin(group, op, session.call_sites.caller())?;
    session.watch(group, OpKind::Barrier, None, op, token, None);
    None
}

pub fn end_barrier(args: Args<'_>) -> Option<Owned> {
    let (entry, error) = (session()?.take(args.get(0)?)?, args.get(1)?);
    match error.is_none() {
        true => entry.finish(),
        false => entry.fail(&error.to_text().unwrap_or_default()),
    }
    None
}

/// Ends the ops of a group that have completed unseen. It runs on the watchdog's thread, without
/// the GIL.
pub fn poll(session: &Session, group: usize) {
    let Some(mut ops) = session.ops.try_lock() else { return };
    let mut is_due = false;
    for entry in ops.in_flight.values_mut().filter(|entry| entry.group == group) {
        let outcome = entry.outcome();
        entry.polls += u32::from(outcome.is_some() || entry.kind.is_p2p());
        // The first poll leaves it to a waiter or a callback, which know when it ended.
        if outcome == Some(true) && entry.polls > 1 {
            entry.op.take().map(ActiveOp::finish_observed);
        }
        is_due |= match entry.kind.is_p2p() {
            true => entry.polls.is_multiple_of(POLLS_PER_LOOK),
            false => entry.polls > 1,
        };
    }
    if is_due && !ops.sweep_is_due && !ops.closed {
        ops.sweep_is_due = cpython::call_soon(sweep);
    }
}

/// Releases the `Work`s, and so the tensors, that nobody will wait for.
extern "C" fn sweep(_: *mut c_void) -> c_int {
    let sweep = |session: &Session| {
        let (ended, transfers): (Vec<_>, Vec<_>) = {
            let mut ops = session.ops.lock();
            ops.sweep_is_due = false;
            let ended =
                ops.in_flight.extract_if(|_, entry| entry.polls > 1 && !entry.kind.is_p2p());
            let ended = ended.map(|(_, entry)| entry).collect();
            (
                ended,
                ops.in_flight.iter().filter(|(_, e)| e.kind.is_p2p()).map(|(&id, _)| id).collect(),
            )
        };
        ended.into_iter().filter(|entry| entry.op.is_some()).for_each(fail_with_own_error);
        for id in transfers {
            let work = session.ops.lock().in_flight.get(&id).map(|entry| entry.work.keep());
            // The entry and `work` are two references.
            let _unwanted =
                work.filter(|work| work.references() <= 2).map(|work| session.take(&work));
        }
    };
    resident::guarded(|| session().map(sweep));
    0
}

/// Stops watching the ops of a group, or of all. Those that have not ended get an unknown result.
pub fn let_go(session: &Session, group: Option<usize>) {
    let is_meant = |_: &usize, entry: &mut InFlight| group.is_none_or(|group| group == entry.group);
    let entries: Vec<_> = session.ops.lock().in_flight.extract_if(is_meant).collect();
    for (_, mut entry) in entries {
        match entry.outcome() {
            Some(true) => drop(entry.op.take().map(ActiveOp::finish_observed)),
            Some(false) => fail_with_own_error(entry),
            // gloo completes the future, which is all that DDP waits for, before the `Work`.
            None if has_value(&entry) => drop(entry.op.take().map(ActiveOp::finish_observed)),
            // PyTorch lets gloo finish it, or it was a transfer that nobody waited for.
            None => {}
        }
    }
}

/// Whether the future of a collective has a result, and no error.
fn has_value(entry: &InFlight) -> bool {
    let value = |work: &Object| {
        let future = attr!(work.get_future)?.call(&[]).ok()?;
        attr!(future.done)?.call(&[]).ok()?.as_int().filter(|&is_done| is_done != 0)?;
        attr!(future.value)?.call(&[]).ok()
    };
    !entry.kind.is_p2p() && value(&entry.work).is_some()
}

/// Gives the number of callbacks that have yet to run. With a true argument it lets go of all ops.
pub fn settle(args: Args<'_>) -> Option<Owned> {
    let session = session()?;
    if args.int(0)? != 0 {
        session.ops.lock().closed = true;
        let_go(session, None);
    }
    let callbacks = session.ops.lock().callbacks;
    Owned::int(callbacks as i64)
}

/// When an op counts as overdue, if PyTorch gives it up after `theirs`: early enough that every
/// rank's stack is saved before the job ends.
pub fn ahead_of(theirs: Duration) -> Duration {
    let margin = (theirs / 10).clamp(Duration::from_secs(3), Duration::from_secs(30));
    theirs.saturating_sub(margin).max(theirs / 2)
}
