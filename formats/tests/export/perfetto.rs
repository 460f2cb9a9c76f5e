use std::collections::BTreeMap;

use collscope_formats::export::perfetto;
use collscope_model::{Phase, Sample};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;

/// A slice's depth, name, start and end in nanoseconds.
type Slice = (usize, String, u64, u64);

/// The slices of each track, by rank and track name. Panics unless they nest.
fn tracks(job: &Job) -> BTreeMap<(u64, String), Vec<Slice>> {
    let trace: Value = serde_json::from_str(&written(|out| perfetto::write(job, out))).unwrap();
    let mut names = BTreeMap::new();
    let mut tracks: BTreeMap<_, Vec<Slice>> = BTreeMap::new();
    for event in trace["traceEvents"].as_array().unwrap() {
        let [pid, tid] = ["pid", "tid"].map(|key| event[key].as_u64().unwrap());
        if event["name"] == "thread_name" {
            let name = event["args"]["name"].as_str().unwrap().to_owned();
            assert!(names.insert(tid, name).is_none(), "two tracks have the id {tid}");
        } else if event["ph"] == "X" {
            let [start, length] =
                ["ts", "dur"].map(|key| (event[key].as_f64().unwrap() * 1e3).round() as u64);
            let track = tracks.entry((pid, names[&tid].clone())).or_default();
            let around: Vec<_> = track.iter().filter(|slice| slice.3 > start).collect();
            assert!(
                around.iter().all(|slice| slice.2 <= start && start + length <= slice.3),
                "{event}"
            );
            track.push((
                around.len(),
                event["name"].as_str().unwrap().into(),
                start,
                start + length,
            ));
        }
    }
    tracks
}

fn sample(seq: u64, begin_ns: u64, running_ns: u64, phases: &[(Phase, u64, u64)]) -> Sample {
    let mut sample = Sample::blank("nccl".into(), OpKind::AllReduce);
    (sample.seq, sample.begin_unix_ns, sample.running_ns) = (seq, EPOCH_NS + begin_ns, running_ns);
    for &(phase, start, end) in phases {
        sample.set_phase(phase, start, end, end - start);
    }
    sample
}

fn slices(expected: &[(usize, &str, u64, u64)]) -> Vec<Slice> {
    expected.iter().map(|&(depth, name, start, end)| (depth, name.into(), start, end)).collect()
}

#[test]
fn phases_nest_even_when_data_starts_before_control_ends() {
    let phases = [(Phase::Ctrl, 10, 60), (Phase::BufReg, 20, 30), (Phase::Data, 50, 90)];
    let job = job(HOSTILE, 1, |rank| {
        // The ring has lost the first op, whose sample is still there.
        rank.members[0].samples = vec![sample(0, 0, 7, &[]), sample(1, 100, 100, &phases)];
        rank.ops.push(op(1, 100, Some(200)));
    });
    let expected = slices(&[
        (0, "allreduce", 0, 7),
        (0, "allreduce", 100, 200),
        (1, "ctrl", 110, 160),
        (2, "buf_reg", 120, 130),
        (2, "data", 150, 160),
        (1, "data", 160, 190),
    ]);
    assert_eq!(tracks(&job), BTreeMap::from([((0, format!("nccl {HOSTILE}")), expected)]));
}

#[test]
fn an_unfinished_op_runs_to_the_end_and_a_concurrent_one_gets_a_track() {
    let tracks = tracks(&job("dp", 2, |rank| {
        rank.ops = vec![op(0, 0, None), op(1, 10, Some(20)), op(2, 30, None)];
        rank.as_of = at(5_000);
    }));
    let stuck = slices(&[
        (0, "allreduce (unfinished)", 0, 6_000),
        (1, "allreduce (unfinished)", 30, 6_000),
    ]);
    assert_eq!(tracks[&(1, "nccl dp".into())], stuck);
    assert_eq!(tracks[&(1, "nccl dp (concurrent 1)".into())], slices(&[(0, "allreduce", 10, 20)]));
}

#[test]
fn every_op_of_an_imported_job_is_drawn_with_or_without_times() {
    for name in ["torch-2.16-gloo/subgroup_chain/pickle", "logs-synthetic/nccl_short_rank"] {
        let job = case(name);
        assert_eq!(tracks(&job).values().map(Vec::len).sum::<usize>(), job.records(), "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_ops_and_phases_nest(
        ops in prop::collection::vec(
            (0u64..200, prop::option::of(0u64..60), prop::array::uniform3((0u64..50, 0u64..50))),
            1..12,
        ),
    ) {
        let job = job("dp", 1, |rank| {
            for (&(begin, length, phases), seq) in ops.iter().zip(0..) {
                rank.ops.push(op(seq, begin, length.map(|length| begin + length)));
                let phases: Vec<_> = Phase::ALL.iter().zip(phases).map(|(&p, (at, n))| (p, at, at + n)).collect();
                rank.members[0].samples.extend(length.map(|length| sample(seq, begin, length, &phases)));
            }
        });
        let tracks = tracks(&job);
        let drawn = tracks.values().flatten().filter(|slice| slice.1.starts_with("allreduce"));
        prop_assert_eq!(drawn.count(), ops.len());
    }
}
