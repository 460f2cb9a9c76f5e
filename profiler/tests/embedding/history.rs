//! The history of steps, which outlasts the ring.

use crate::support::*;

#[test]
fn steps_that_have_left_the_ring_stay_in_the_history() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("buffer_size", "8")]);
    let comm = comm(&profiler);
    let history = || load(dir.path()).ranks()[0].history.clone();
    for step in 0..6 {
        profiler.set_step(step);
        run_ops(&comm, 4);
        let seen = || history().last().is_some_and(|mark| mark.ops == 4 * (step + 1));
        wait_until("the watchdog has seen the step", seen);
    }
    let history = history();
    let begun: Vec<_> = history.iter().filter_map(|mark| Some((mark.step?, mark.ops))).collect();
    assert_eq!(begun, [(0, 0), (1, 4), (2, 8), (3, 12), (4, 16), (5, 20)]);
    assert_eq!(load(dir.path()).records(), 8);
    let (first, last) = (history[0], history[history.len() - 1]);
    assert!(!last.estimated && (1..last.time.since(first.time)).contains(&last.in_ops_ns));
}
