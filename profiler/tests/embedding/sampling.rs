//! What the profiler says and writes about sampling. The invariants are in the top-level `tests`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use collscope_profiler::CommInfo;

use crate::support::*;

#[test]
fn only_a_supplied_counter_that_never_advances_draws_a_warning_and_only_one() {
    let profiler = in_memory(&[("sampling_weight", "100")]);
    for (id, step) in [(0x57111, 0), (0x57222, 1)] {
        let counter = Arc::new(AtomicU64::new(0));
        let builder = profiler.communicator(CommInfo::new("mccl", id, 0, 2));
        let comm = builder.sample_counter(counter.clone()).register();
        for _ in 0..2000 {
            comm.begin(allreduce()).finish();
            counter.fetch_add(step, std::sync::atomic::Ordering::Relaxed);
        }
    }
    drop(profiler);
    let warnings = logged("0x57111 has stayed at 0");
    assert!(warnings.len() == 1 && warnings[0].contains("every op is traced"), "{warnings:?}");
    assert!(logged("0x57222").is_empty());
}

#[test]
fn a_disabled_profiler_records_nothing_and_writes_nothing() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("enable", "no")]);
    assert!(!comm(&profiler).begin(allreduce().force_trace()).is_traced());
    assert!(profiler.snapshot().stats().is_empty() && profiler.dump().is_err());
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}
