use collscope_formats::export::prometheus;
use collscope_model::SizeClass;
use collscope_model::job::{Latency, Row};

use super::*;

fn row(algo: &str) -> Row {
    let buckets = vec![(2_000, 3), (49_920, 1)];
    let phase_ns = [None, None, Some(250)];
    let latency = Latency { count: 4, running_ns: 56_000, buckets, phase_ns, ..Latency::default() };
    let (kind, algo, size_class) = (OpKind::AllReduce, Some(algo.into()), SizeClass::of(4096));
    Row {
        kind,
        algo,
        size_class,
        ops: 500,
        bytes: 500 * 4096,
        samples: 5,
        forced: 2,
        dropped: 1,
        latency,
    }
}

#[test]
fn counts_drops_and_times_are_summed_over_ranks() {
    let job = job("dp", 2, |rank| {
        rank.members[0].rows.push(row("ring"));
        rank.ops.push(op(0, 0, None));
        rank.as_of = at(2_500_000_000);
    });
    let text = written(|out| prometheus::write(&job, out));
    let labels = r#"library="nccl",comm="dp",op="allreduce",algo="ring",size="32KiB""#;
    for line in [
        format!("collscope_ops_total{{{labels}}} 1000"),
        format!("collscope_samples_dropped_total{{{labels}}} 2"),
        format!("collscope_op_duration_seconds_bucket{{{labels},le=\"0.000001\"}} 0"),
        format!("collscope_op_duration_seconds_bucket{{{labels},le=\"0.00003\"}} 6"),
        format!("collscope_op_duration_seconds_bucket{{{labels},le=\"60\"}} 8"),
        format!("collscope_op_duration_seconds_sum{{{labels}}} 0.000112"),
        format!("collscope_op_duration_seconds_count{{{labels}}} 8"),
        format!("collscope_op_phase_seconds_total{{{labels},phase=\"data\"}} 0.0000005"),
        "collscope_ops_unfinished 2".into(),
        "collscope_oldest_unfinished_op_seconds 2.5".into(),
    ] {
        assert!(text.lines().any(|found| found == line), "{line}\n{text}");
    }
}

#[test]
fn labels_are_bounded_and_no_op_goes_uncounted() {
    let rows = (0..1_000).map(|n| row(&format!("{n}{}", "x".repeat(500))));
    let job = job("dp", 1, |rank| rank.members[0].rows.extend(rows.clone()));
    let text = written(|out| prometheus::write(&job, out));
    let counts = text.lines().filter(|line| line.starts_with("collscope_ops_total"));
    let counts: Vec<u64> =
        counts.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert_eq!((counts.len(), counts.iter().sum()), (257, 500_000u64));
    assert!(text.lines().all(|line| line.len() < 250));
}

#[test]
fn user_text_stays_inside_its_label() {
    let job = job(HOSTILE, 1, |rank| rank.members[0].rows.push(row("ring")));
    let text = written(|out| prometheus::write(&job, out));
    assert!(text.contains(r#",comm="a\"b\\c\\n\\u{1b}[2J</script>勾配",op="#), "{text}");
    assert!(text.lines().all(|line| line.starts_with("collscope_") || line.starts_with("# ")));
}

#[test]
fn the_step_time_and_each_ranks_waiting_are_gauges() {
    let job = job("dp", 2, |rank| {
        let work = if rank.rank == 1 { 800_000 } else { 500_000 };
        let step = |n: u64| op(n, n * 1_000_000 + work, Some((n + 1) * 1_000_000));
        rank.ops.extend((0..20).map(step));
    });
    let text = written(|out| prometheus::write(&job, out));
    for line in [
        "collscope_steps_total 20",
        "collscope_step_duration_seconds 0.001",
        "collscope_rank_wait_seconds{rank=\"0\"} 0.0003",
        "collscope_rank_wait_ratio{rank=\"1\"} 0",
    ] {
        assert!(text.lines().any(|found| found == line), "{line}\n{text}");
    }
}
