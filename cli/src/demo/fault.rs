//! The faults that one rank can commit.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use collscope_algos::Comm;

/// What the slow rank loses before each op.
const DELAY: Duration = Duration::from_millis(1);
/// Late enough that the records have some history.
const FAULTY_STEP: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Fault {
    /// It stops calling, and stays alive
    Skip,
    /// It calls an allreduce with another count
    Mismatch,
    /// It enters another library's broadcast before the allreduce, and the others after
    Deadlock,
    /// It dies by SIGKILL
    Kill,
    /// It comes late to every op
    Slow,
}

/// A fault, who commits it and when.
#[derive(Clone, Copy)]
pub struct Injection {
    pub fault: Fault,
    pub rank: u32,
    pub step: u64,
}

impl Injection {
    pub fn new(fault: Fault, rank: Option<u32>, ranks: u32, steps: u64) -> Result<Self> {
        ensure!(ranks > 1, "a fault needs at least 2 ranks");
        let rank = rank.unwrap_or(ranks - 1);
        ensure!(rank < ranks, "--fault-rank {rank}: the ranks are 0 to {}", ranks - 1);
        Ok(Self { fault, rank, step: FAULTY_STEP.min(steps / 2) })
    }
}

pub fn dawdle() {
    thread::sleep(DELAY);
}

pub fn die() {
    // SAFETY: takes no pointers.
    unsafe { libc::raise(libc::SIGKILL) };
}

/// Stays alive, in no collective, until the others have given up and dumped.
pub fn stay_away(comm: &Comm) {
    // Not every backend tells a rank that its peers have timed out.
    let limit = comm.recorder().timeout().mul_f64(1.5) + Duration::from_secs(2);
    let since = Instant::now();
    while comm.failure().is_none() && since.elapsed() < limit {
        thread::sleep(Duration::from_millis(20));
    }
    thread::sleep(Duration::from_millis(300));
    if comm.failure().is_none() {
        // An orderly end would wait for the peers.
        comm.abort("it left the training loop");
    }
}
