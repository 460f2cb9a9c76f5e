//! What differs between NCCL's releases, and what is safe to ask of each.

use std::env;

use collscope_profiler::Config;

use crate::process;

const ALLGATHERV: &str = "NCCL_ALLGATHERV_ENABLE";

/// Whether to ask this ABI version for kernel events. It may change NCCL's settings to that end.
pub(crate) fn allow_kernel_events(abi: u8, config: &Config) -> bool {
    // From 2.29.2 a broadcast has no task event unless this is 0. NCCL then miscounts its kernels,
    // and `ncclCommDestroy` waits for ever for one that it thinks is still to come.
    if abi < 6 {
        return config.kernel_events;
    }
    process::set_default(c"NCCL_ALLGATHERV_ENABLE", c"0");
    let is_safe = env::var(ALLGATHERV).is_ok_and(|value| value.trim() == "0");
    if config.kernel_events && !is_safe {
        log::warn!("ops are not timed or watched, since that can hang a job unless {ALLGATHERV}=0");
    }
    config.kernel_events && is_safe
}
