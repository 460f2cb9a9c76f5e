//! What differs between NCCL's releases, and what is safe to ask of each.

use std::env;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use collscope_config::{Config, Origin};
use collscope_model::job::Unwatched;

use crate::descriptor::{COLL, KERNEL_CH, KERNEL_PHASE, P2P, PROXY_OP, PROXY_STEP};
use crate::process;

/// NCCL's release, as told by the newest ABI that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Release {
    V2_27,
    V2_28,
    /// And 2.30.
    V2_29,
    /// And later.
    V2_31,
}

impl Release {
    pub const fn of_abi(version: u8) -> Self {
        match version {
            ..=4 => Self::V2_27,
            5 => Self::V2_28,
            6 => Self::V2_29,
            7.. => Self::V2_31,
        }
    }

    /// The GPU and the host each count kernels, and a kernel's events come when the counts match.
    /// These releases miscount a send to the rank itself, and a replay after another call.
    pub fn miscounts(self) -> bool {
        self < Self::V2_31
    }
}

/// NCCL's mask of the events to send: one for the process, which an operator may overwrite.
#[derive(Clone, Copy)]
pub(crate) struct Mask(pub &'static AtomicI32);

impl Mask {
    #[inline(always)]
    pub fn get(self) -> u64 {
        u64::from(self.0.load(Relaxed) as u32)
    }

    pub fn set(self, mask: u64) {
        self.0.store(mask as i32, Relaxed);
    }
}

/// What the plugin asks of NCCL.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub release: Release,
    pub mask: u64,
    /// Why it leaves out kernel events, if it does.
    pub unwatched: Option<Unwatched>,
}

impl Request {
    /// It may change NCCL's settings, to make kernel events safe.
    pub fn new(release: Release, config: &Config) -> Self {
        let unwatched = why_no_kernel_events(release, config);
        let timed = unwatched.is_none();
        let phased = timed && release >= Release::V2_31 && config.weight_for("nccl") > 0;
        let network = PROXY_OP | PROXY_STEP;
        let optional =
            [(timed, KERNEL_CH), (phased, KERNEL_PHASE), (config.network_events, network)];
        let mask = optional.iter().filter(|bits| bits.0).fold(COLL | P2P, |all, bits| all | bits.1);
        Self { release, mask, unwatched }
    }
}

fn why_no_kernel_events(release: Release, config: &Config) -> Option<Unwatched> {
    // From 2.29.2 a broadcast has no task event unless this is 0. NCCL then miscounts its kernels,
    // and `ncclCommDestroy` waits for ever for one that it thinks is still to come.
    let hides_broadcasts = release >= Release::V2_29 && {
        process::set_default(c"NCCL_ALLGATHERV_ENABLE", c"0");
        !env::var("NCCL_ALLGATHERV_ENABLE").is_ok_and(|value| value.trim() == "0")
    };
    if !config.kernel_events {
        Some(Unwatched::KernelEventsOff)
    } else if hides_broadcasts {
        Some(Unwatched::Broadcast)
    } else {
        // 2.27's proxy thread fails on the kernel events of a large batch of sends and receives.
        let is_asked_for = config.origin("kernel_events") != Origin::Default;
        (release == Release::V2_27 && !is_asked_for).then_some(Unwatched::KernelEventsUnsafe)
    }
}
