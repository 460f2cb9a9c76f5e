//! Events that are missing, late, repeated, unknown or stale, and a host that comes and goes.

use collscope_analysis::diagnosis::Verdict;
use collscope_model::OpKind;
use collscope_model::job::{Job, OpRecord, OpState};
use collscope_record::reader;

use crate::host::{Run, SUCCESS, VERSIONS, assert_about, assert_verdict, total};

fn ops_on<'a>(job: &'a Job, name: &str) -> Vec<&'a OpRecord> {
    let ops = job.ranks().iter().flat_map(|rank| rank.ops.iter().map(move |op| (rank, op)));
    let named = ops.filter(|(rank, op)| job.comm(rank.member_of(op).comm).label() == name);
    named.map(|(_, op)| op).collect()
}

#[test]
fn stale_handles_touch_no_other_op() {
    for version in VERSIONS {
        let run = Run::new();
        run.host(&format!("-v {version} -S stale"));
        let job = run.job();
        let states = |name| ops_on(&job, name).iter().map(|op| op.state).collect::<Vec<_>>();
        let is_done = |name| states(name).iter().map(|&state| state == SUCCESS).collect::<Vec<_>>();
        assert_eq!((is_done("old"), is_done("fresh")), (vec![true, false], vec![false]));
        assert_eq!(states("keeper"), [SUCCESS]);
    }
}

#[test]
fn ops_with_lost_events_end_without_a_duration_and_are_counted() {
    for version in [5, 6, 7] {
        let run = Run::new();
        let job = run.ranks(&format!("-v {version} -S lossy -k 20"), (0, ""));
        assert_verdict(&job, Verdict::Healthy, &[]);
        let rank = &job.ranks()[0];
        assert_eq!(rank.ops.len(), 160);
        for step in rank.ops.chunks(8) {
            assert!(step[..4].iter().all(|op| op.state == SUCCESS && op.running_ns().is_none()));
            step[4..].iter().for_each(|op| assert_about(op.running_ns(), 100_000));
        }
        assert_eq!([total(rank, |row| row.latency.count), total(rank, |row| row.dropped)], [80; 2]);
    }
}

#[test]
fn kernels_that_overlap_and_report_from_two_threads_keep_their_durations() {
    let run = Run::new();
    run.host("-S overlap -k 300");
    let rank = run.only_rank();
    assert_eq!(rank.ops.len(), 600);
    rank.ops.iter().for_each(|op| assert_about(op.running_ns(), 100_000));
}

#[test]
fn ops_that_never_end_take_bounded_memory_and_the_oldest_is_kept() {
    let peak = |ops: u64| {
        let run = Run::new();
        let printed = run.host(&format!("-S flood -k {ops} -s 999999 -w 1200"));
        let rank = run.only_rank();
        assert_eq!((rank.ops[0].seq, rank.ops[0].state), (0, OpState::Pending));
        assert_eq!(total(&rank, |row| row.ops), ops);
        printed.number("peak_rss_kib")
    };
    assert!(peak(60_000) < peak(10_000) + 2048);
}

#[test]
fn recording_resumes_after_a_flood_of_ops_without_events() {
    let run = Run::new();
    run.host("-S flood -k 10000");
    let rank = run.only_rank();
    let last = rank.ops.last().unwrap();
    assert_eq!((last.call.kind, last.seq), (OpKind::AllGather, 10_099));
    assert_about(last.running_ns(), 100_000);
    assert_eq!(total(&rank, |row| row.latency.count + row.dropped), 10_100);
}

#[test]
fn random_events_on_four_threads_leave_another_communicator_sound() {
    for (version, seed, kernel_events) in [(4, 10, true), (7, 20, true), (5, 30, false)] {
        let run = Run::new().with("COLLSCOPE_KERNEL_EVENTS", &kernel_events.to_string());
        run.host(&format!(
            "COLLSCOPE_NETWORK_EVENTS=true -v {version} -S chaos -k 30000 -c {seed} -l"
        ));
        let job = run.job();
        assert!(job.records() > 1000);
        let ops = ops_on(&job, "bystander");
        assert_eq!(ops.len(), 10);
        assert!(ops.iter().all(|op| (op.state == SUCCESS) == kernel_events));
    }
}

#[test]
fn reloading_leaks_nothing_and_keeps_one_record() {
    let run = Run::new().with("COLLSCOPE_BUFFER_SIZE", "16");
    let printed = run.host("-S reload -k 300");
    // A flush's thread may still be ending.
    assert!(printed.number("more_threads") <= 2 && printed.number("more_files") <= 1);
    assert!(printed.number("more_kib") < 1024, "{} KiB more", printed.number("more_kib"));
    assert_eq!(reader::files_in(&run.path().join("out")).unwrap().len(), 1);
    let job = run.job();
    let (rank, last) = (&job.ranks()[0], job.ranks()[0].ops.last().unwrap());
    assert_eq!(*job.comm(rank.member_of(last).comm).id, format!("{:#x}", 0xc0ffee + 299));
}

#[test]
fn destroyed_communicators_give_their_memory_back_in_a_record_that_is_not_mapped() {
    let run = Run::new().with("COLLSCOPE_RECORD_MODE", "snapshot");
    // The second half's 20 communicators fill 256 KiB of ring each.
    let more_kib =
        run.host("COLLSCOPE_SAMPLING_WEIGHT=0 -S reload -k 40 -x 2048").number("more_kib");
    assert!(more_kib < 2560, "{more_kib} KiB more");
    assert_eq!(total(&run.only_rank(), |row| row.ops), 40 * 2049);
}

#[test]
fn a_forked_child_keeps_out_of_its_parents_record() {
    let run = Run::new();
    run.host("-S forks");
    let job = run.job();
    assert_verdict(&job, Verdict::Healthy, &[]);
    let [parent, child] = job.ranks() else { panic!("{} ranks", job.ranks().len()) };
    assert!(parent.pid != child.pid && parent.ops.len() == 1 && child.ops.len() == 1);
}

#[test]
fn finalize_flushes_a_snapshot_while_the_process_lives_on() {
    let run = Run::new().with("COLLSCOPE_RECORD_MODE", "snapshot");
    let _process = run.start("COLLSCOPE_SNAPSHOT_INTERVAL=1h -S reload -k 1");
    crate::host::eventually("the snapshot has the op", || run.job().records() == 1);
}
