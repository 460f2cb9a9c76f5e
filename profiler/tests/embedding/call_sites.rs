//! Each call site has exact counts and sampled times of its own.

use collscope_profiler::CallSite;

use crate::support::*;

#[test]
fn every_site_is_counted_exactly_although_the_ring_has_forgotten_its_ops() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("buffer_size", "8")]);
    let comm = comm(&profiler);
    // More sites than the table has heads.
    for line in 1..=300 {
        let site = CallSite::with_function("solver.c", line, "step");
        (0..line).for_each(|_| _ = comm.begin(allreduce().call_site(site)).finish());
    }
    comm.begin(allreduce().no_call_site()).finish();

    let job = load(dir.path());
    let sites = &job.ranks()[0].members[0].sites;
    assert_eq!(sites.len(), 300);
    for site in sites {
        let frame = &site.call.stack.as_ref().unwrap()[0];
        assert_eq!((&*frame.file, frame.function.as_deref()), ("solver.c", Some("step")));
        assert_eq!([site.ops, site.timed], [u64::from(frame.line); 2]);
        assert!(site.running_ns > 0);
    }
}
