//! Samples and statistics, as C reads them.

use std::ffi::{c_char, c_void};

use collscope_profiler::resident::{self, guarded};
use collscope_profiler::{OpStats, Phase, Sample};

use super::codes::*;
use super::comm::collscope_comm;
use super::ffi::{self, lasting};

/// The time that an op spent in one phase. All is 0 for a phase that it never entered.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct collscope_phase_time {
    /// When the phase was first entered, from the op's begin.
    pub start_ns: u64,
    /// When it was last left, from the op's begin.
    pub end_ns: u64,
    /// The sum over all the times that it was entered.
    pub total_ns: u64,
}

/// One traced op. Its strings live as long as the process. What is not known is null or -1.
#[repr(C)]
pub struct collscope_sample {
    /// `sizeof(collscope_sample)`.
    pub struct_size: u32,
    pub result: collscope_result,
    pub kind: collscope_kind,
    pub dtype: collscope_dtype,
    pub timer: collscope_timer,
    /// Traced on request although the rule did not choose it. Left out of the statistics.
    pub forced: bool,
    /// This rank's place in the communicator.
    pub rank: u32,
    pub comm_id: u64,
    pub library: *const c_char,
    pub comm_name: *const c_char,
    pub algo: *const c_char,
    pub tag: *const c_char,
    /// As "file:line".
    pub call_site: *const c_char,
    pub global_rank: i64,
    pub device: i64,
    /// The root or the peer.
    pub peer: i64,
    pub step: i64,
    pub count: u64,
    /// The bytes of the larger buffer.
    pub bytes: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// See `collscope_op_seq`.
    pub seq: u64,
    /// The library's own count, else `seq`.
    pub op_count: u64,
    /// The count that the sampling rule saw.
    pub sample_count: u64,
    /// When it began, since the Unix epoch.
    pub begin_unix_ns: u64,
    /// From its begin until it started to run.
    pub queued_ns: u64,
    /// From then until it ended.
    pub running_ns: u64,
    /// By `collscope_phase`.
    pub phases: [collscope_phase_time; 3],
}

/// The totals for one communicator, kind of op, algorithm and class of sizes.
#[repr(C)]
pub struct collscope_stats {
    /// `sizeof(collscope_stats)`.
    pub struct_size: u32,
    pub rank: u32,
    pub comm_id: u64,
    pub library: *const c_char,
    pub algo: *const c_char,
    pub kind: collscope_kind,
    /// The ops have more than half this many bytes, up to this many.
    pub max_bytes: u64,
    /// Exactly how many ops began, and how many bytes they had.
    pub ops: u64,
    pub bytes: u64,
    /// How many the rule chose, how many more were forced, and how many samples were lost.
    pub samples: u64,
    pub forced: u64,
    pub dropped: u64,
    /// Running times, within 1%; 0 with no sample.
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    pub mean_ns: u64,
    pub mean_queued_ns: u64,
    /// By `collscope_phase`.
    pub mean_phase_ns: [u64; 3],
}

fn by_phase<T>(value: impl Fn(Phase) -> T) -> [T; 3] {
    std::array::from_fn(|code| value(Phase::ALL[code]))
}

pub fn sample_for_c(sample: &Sample) -> collscope_sample {
    let or_unknown = |value: Option<u32>| value.map_or(-1, i64::from);
    let phase = |phase| {
        let time = sample.phase(phase).unwrap_or_default();
        collscope_phase_time {
            start_ns: time.start_ns,
            end_ns: time.end_ns,
            total_ns: time.total_ns,
        }
    };
    collscope_sample {
        struct_size: size_of::<collscope_sample>() as u32,
        result: result_code(sample.result),
        kind: sample.kind.code(),
        dtype: sample.dtype.code(),
        timer: sample.timer.code(),
        forced: sample.forced,
        rank: sample.rank,
        comm_id: sample.comm_id,
        library: lasting(Some(&sample.library)),
        comm_name: lasting(sample.comm_name.as_deref()),
        algo: lasting(sample.algo.as_deref()),
        tag: lasting(sample.tag.as_deref()),
        call_site: lasting(sample.call_site.as_deref()),
        global_rank: or_unknown(sample.global_rank),
        device: or_unknown(sample.device),
        peer: or_unknown(sample.peer),
        step: sample.step.map_or(-1, |step| step as i64),
        count: sample.count,
        bytes: sample.bytes,
        bytes_sent: sample.bytes_sent,
        bytes_received: sample.bytes_received,
        seq: sample.seq,
        op_count: sample.op_count,
        sample_count: sample.sample_count,
        begin_unix_ns: sample.begin_unix_ns,
        queued_ns: sample.queued_ns,
        running_ns: sample.running_ns,
        phases: by_phase(phase),
    }
}

fn stats_for_c(stats: &OpStats) -> collscope_stats {
    let quantile = |quantile| stats.quantile_ns(quantile).unwrap_or(0);
    collscope_stats {
        struct_size: size_of::<collscope_stats>() as u32,
        rank: stats.rank(),
        comm_id: stats.comm_id(),
        library: lasting(Some(stats.library())),
        algo: lasting(stats.algo()),
        kind: stats.kind().code(),
        max_bytes: stats.max_bytes(),
        ops: stats.ops(),
        bytes: stats.bytes(),
        samples: stats.samples(),
        forced: stats.forced(),
        dropped: stats.dropped(),
        p50_ns: quantile(0.5),
        p90_ns: quantile(0.9),
        p99_ns: quantile(0.99),
        max_ns: quantile(1.0),
        mean_ns: stats.mean_ns().unwrap_or(0),
        mean_queued_ns: stats.mean_queued_ns().unwrap_or(0),
        mean_phase_ns: by_phase(|phase| stats.mean_phase_ns(phase).unwrap_or(0)),
    }
}

/// Fills `sample` with the communicator's traced op that ended last, and says whether the process
/// still holds one. It reads all recent samples, so it is for tests and not for every op.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_last_sample(
    comm: *const collscope_comm,
    sample: *mut collscope_sample,
) -> bool {
    let read = || {
        // SAFETY: the header's rules.
        let comm = unsafe { comm.as_ref() }?;
        let snapshot = comm.inner.profiler().snapshot();
        let is_own = |sample: &&Sample| comm.key.is(&sample.library, sample.comm_id, sample.rank);
        let last = sample_for_c(snapshot.samples().iter().rfind(is_own)?);
        // SAFETY: likewise.
        Some(unsafe { ffi::write_struct(sample, &last, "collscope_sample") })
    };
    guarded(read).flatten().unwrap_or(false)
}

/// Calls `visit`, on this thread, with each of the process's recent samples, oldest first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_each_sample(
    visit: Option<unsafe extern "C" fn(user: *mut c_void, sample: *const collscope_sample)>,
    user: *mut c_void,
) {
    let Some(visit) = visit else { return };
    // SAFETY: the caller's own function, with its own pointer.
    let each = |sample: &Sample| unsafe { visit(user, &sample_for_c(sample)) };
    guarded(|| resident::profiler().snapshot().samples().iter().for_each(each));
}

/// Calls `visit`, on this thread, with each row of the process's statistics.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_each_stats(
    visit: Option<unsafe extern "C" fn(user: *mut c_void, stats: *const collscope_stats)>,
    user: *mut c_void,
) {
    let Some(visit) = visit else { return };
    // SAFETY: the caller's own function, with its own pointer.
    let each = |stats: &OpStats| unsafe { visit(user, &stats_for_c(stats)) };
    guarded(|| resident::profiler().snapshot().stats().iter().for_each(each));
}
