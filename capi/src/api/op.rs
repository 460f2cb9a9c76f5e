//! An op, from its begin to its end.

use std::ffi::c_char;

use collscope_profiler::resident::guarded;
use collscope_profiler::{ActiveOp, Label, Phase, Timer, Timing, WorkResult};

use super::codes::*;
use super::comm::collscope_comm;
use super::op_args::{collscope_label, collscope_op_args};
use super::samples::collscope_phase_time;
use super::{ffi, handles};

/// An op in flight. It may be copied and passed to another thread, but only one thread at a time
/// may use it. 0, or an op that has ended, makes every call do nothing.
pub type collscope_op = u64;

/// Times that something other than the host's clock measured.
#[repr(C)]
pub struct collscope_timing {
    /// `sizeof(collscope_timing)`.
    pub struct_size: u32,
    pub timer: collscope_timer,
    /// When the op started to run, on the clock of `collscope_now_ns`.
    pub started_ns: u64,
    pub running_ns: u64,
    /// By `collscope_phase`. Only `start_ns`, from `started_ns`, and `total_ns` are read, and a
    /// phase whose total is 0 is left out.
    pub phases: [collscope_phase_time; 3],
}

#[inline(always)]
fn update(op: collscope_op, call: impl FnOnce(&mut ActiveOp)) {
    // SAFETY: one thread at a time uses an op, as its type says.
    guarded(|| unsafe { handles::with_op(op, call) });
}

#[inline(always)]
fn end(op: collscope_op, call: impl FnOnce(ActiveOp) -> WorkResult) -> Option<collscope_result> {
    // SAFETY: as in `update`.
    guarded(|| unsafe { handles::take_op(op) }.map(call)).flatten().map(result_code)
}

/// Records an op and decides whether to trace it. Call it where the op is issued, in the same order
/// on every rank. It allocates nothing and makes no system call, unless the call log is on.
/// Gives 0 if the op is not recorded. End any other with one of the functions below.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_op_begin(
    comm: *const collscope_comm,
    args: *const collscope_op_args,
) -> collscope_op {
    // SAFETY: the header's rules. The whole struct is read only if it is that large.
    unsafe {
        let Some(comm) = comm.as_ref() else { return 0 };
        if ffi::stated_size(args) < size_of::<collscope_op_args>() || !(*args).is_common() {
            return begin_any(comm, args);
        }
        let begin = match (*args).kind {
            COLLSCOPE_ALLREDUCE => begin_common::<COLLSCOPE_ALLREDUCE>,
            COLLSCOPE_ALLGATHER => begin_common::<COLLSCOPE_ALLGATHER>,
            COLLSCOPE_REDUCE_SCATTER => begin_common::<COLLSCOPE_REDUCE_SCATTER>,
            COLLSCOPE_BROADCAST => begin_common::<COLLSCOPE_BROADCAST>,
            COLLSCOPE_REDUCE => begin_common::<COLLSCOPE_REDUCE>,
            COLLSCOPE_GATHER => begin_common::<COLLSCOPE_GATHER>,
            COLLSCOPE_SCATTER => begin_common::<COLLSCOPE_SCATTER>,
            COLLSCOPE_ALLTOALL => begin_common::<COLLSCOPE_ALLTOALL>,
            COLLSCOPE_BARRIER => begin_common::<COLLSCOPE_BARRIER>,
            COLLSCOPE_SEND => begin_common::<COLLSCOPE_SEND>,
            COLLSCOPE_RECV => begin_common::<COLLSCOPE_RECV>,
            _ => return begin_any(comm, args),
        };
        begin(comm, &*args)
    }
}

/// One copy for each kind, so that what the kind decides costs nothing, as at a call site in Rust.
#[inline(never)]
extern "C" fn begin_common<const KIND: u8>(comm: &collscope_comm, args: &collscope_op_args) -> u64 {
    guarded(|| comm.handles.insert(comm.inner.begin(args.common_op(KIND, comm)))).unwrap_or(0)
}

#[inline(never)]
unsafe fn begin_any(comm: &collscope_comm, args: *const collscope_op_args) -> collscope_op {
    let begin = || {
        // SAFETY: the header's rules.
        let args = unsafe { ffi::read_struct(args, "collscope_op_args") }?;
        // SAFETY: likewise.
        let op = match unsafe { args.op(comm) } {
            (op, Some(group)) => group.begin(&comm.inner, op),
            (op, None) => comm.inner.begin(op),
        };
        Some(comm.handles.insert(op))
    };
    guarded(begin).flatten().unwrap_or(0)
}

/// The op leaves the queue and starts to run. Without this call it runs from its begin.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_started(op: collscope_op) {
    update(op, ActiveOp::started);
}

/// The op enters a phase, unless it is in it. Only a traced op reads the clock, but the record of
/// any op shows where it hung.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_start_phase(op: collscope_op, phase: collscope_phase) {
    Phase::from_code(phase).inspect(|&phase| update(op, |op| op.start_phase(phase)));
}

/// The op leaves a phase, if it is in it. Its end closes those that are open.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_end_phase(op: collscope_op, phase: collscope_phase) {
    Phase::from_code(phase).inspect(|&phase| update(op, |op| op.end_phase(phase)));
}

/// The op waits for this rank of the communicator. A diagnosis follows these from rank to rank.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_waiting_on(op: collscope_op, rank: u32) {
    update(op, |op| op.waiting_on(rank));
}

/// The op waits for no rank any more.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_not_waiting(op: collscope_op) {
    update(op, ActiveOp::not_waiting);
}

/// Names an algorithm that is chosen after the begin. The op's sample and its record show it; the
/// statistics are split only by the algorithm that the begin gave.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_set_algo(op: collscope_op, algo: collscope_label) {
    update(op, |op| op.set_algo(Label::from_number(algo)));
}

/// The op's times cannot be measured, so its sample counts as dropped.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_drop_sample(op: collscope_op) {
    update(op, ActiveOp::drop_sample);
}

/// The op's position from 0 among the communicator's collectives; for a send or receive, among
/// those with its peer in its direction.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_seq(op: collscope_op) -> u64 {
    let mut seq = 0;
    update(op, |op| seq = op.seq());
    seq
}

/// The result that a timeout or a reported error has given the op, or `COLLSCOPE_PENDING`.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_result(op: collscope_op) -> collscope_result {
    let mut result = None;
    update(op, |op| result = op.result());
    result.map_or(COLLSCOPE_PENDING, result_code)
}

/// Ends the op. The result is `COLLSCOPE_SUCCESS` unless it was set before: an op that has timed
/// out stays so, and is recorded as having finished late.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_finish(op: collscope_op) -> collscope_result {
    end(op, ActiveOp::finish).unwrap_or(COLLSCOPE_SUCCESS)
}

/// As `collscope_op_finish`, with times that a device measured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_op_finish_timed(
    op: collscope_op,
    timing: *const collscope_timing,
) -> collscope_result {
    let finish = |op: ActiveOp| {
        // SAFETY: the header's rules.
        let Some(given) = (unsafe { ffi::read_struct(timing, "collscope_timing") }) else {
            return op.finish_observed();
        };
        let timer = Timer::from_code(given.timer).unwrap_or(Timer::Host);
        let whole = Timing::new(timer, given.started_ns, given.running_ns);
        let phases = Phase::ALL.iter().zip(given.phases).filter(|(_, time)| time.total_ns != 0);
        op.finish_timed(phases.fold(whole, |timing, (&phase, time)| {
            timing.phase(phase, time.start_ns, time.total_ns)
        }))
    };
    end(op, finish).unwrap_or(COLLSCOPE_SUCCESS)
}

/// As `collscope_op_finish`, for an op that ended at some unknown moment. It gets no duration.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_finish_observed(op: collscope_op) -> collscope_result {
    end(op, ActiveOp::finish_observed).unwrap_or(COLLSCOPE_SUCCESS)
}

/// Ends the op with a result, the library's error code and a message, which may be null. The first
/// `COLLSCOPE_TIMEOUT` or `COLLSCOPE_COMM_ERROR` on a communicator is logged and dumped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_op_fail(
    op: collscope_op,
    result: collscope_result,
    code: i32,
    message: *const c_char,
) -> collscope_result {
    let known = u8::try_from(result).ok().and_then(WorkResult::from_code);
    // SAFETY: the header's rules.
    let message = unsafe { ffi::text(message) }.unwrap_or_default();
    end(op, |op| op.fail_with(known.unwrap_or(WorkResult::CommError), code, &message))
        .unwrap_or(result)
}

/// Ends an op that was turned down for its arguments. The communicator has not failed, and nothing
/// is logged or dumped.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_refuse(op: collscope_op, code: i32) -> collscope_result {
    end(op, |op| op.refuse(code)).unwrap_or(COLLSCOPE_COMM_ERROR)
}

/// Gives the op up. It stays unfinished in the record, and is no longer watched.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_op_abandon(op: collscope_op) {
    // SAFETY: as in `update`.
    guarded(|| unsafe { handles::take_op(op) }.map(ActiveOp::abandon));
}
