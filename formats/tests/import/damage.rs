//! Truncated and corrupt input.

use std::fs;

use collscope_analysis::diagnosis::diagnose;
use collscope_model::Job;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::support::*;

const SAMPLES: &[&str] = &[
    "torch-2.16-gloo/skip_frames/pickle/comm_lib_trace_rank_0",
    "torch-2.16-gloo/p2p_stall/json/comm_lib_trace_rank_2.json",
    "torch-2.9-gloo/subgroup_chain/pickle/comm_lib_trace_rank_2",
    "dialects/cpython-protocol-5.pickle",
    "dialects/torch-nccl-batches.json",
    "dialects/nccl-splits.log",
    "dialects/watchdog-subgroup.log",
    "dialects/rccl-recorder.txt",
    "dialects/rccl.standard.json",
    "logs-synthetic/rccl_clean_exit/binary/run.7003.node0.bin",
];

const TOKENS: &[&[u8]] = &[
    b"-1",
    b"0",
    b"4294967295",
    b"9223372036854775807",
    b"\n",
    b"(",
    b"[",
    b"\xff\xff\xff\x7f",
    "é".as_bytes(),
];

#[derive(Clone, Debug)]
enum Damage {
    Set(Index, u8),
    Insert(Index, &'static [u8]),
    Remove(Index, usize),
    Repeat(Index, usize),
    Cut(Index),
}

fn damage() -> impl Strategy<Value = Damage> {
    let place = any::<Index>;
    prop_oneof![
        3 => (place(), any::<u8>()).prop_map(|(at, byte)| Damage::Set(at, byte)),
        3 => (place(), select(TOKENS)).prop_map(|(at, token)| Damage::Insert(at, token)),
        2 => (place(), 1..200usize).prop_map(|(at, len)| Damage::Remove(at, len)),
        2 => (place(), 1..400usize).prop_map(|(at, len)| Damage::Repeat(at, len)),
        1 => place().prop_map(Damage::Cut),
    ]
}

fn apply(bytes: &mut Vec<u8>, damage: &Damage) {
    let (Damage::Set(at, _)
    | Damage::Insert(at, _)
    | Damage::Remove(at, _)
    | Damage::Repeat(at, _)
    | Damage::Cut(at)) = damage;
    let start = at.index(bytes.len() + 1);
    let span = |len: usize| start..bytes.len().min(start + len);
    let (span, with) = match *damage {
        Damage::Set(_, byte) => (span(1), vec![byte]),
        Damage::Insert(_, token) => (span(0), token.to_vec()),
        Damage::Remove(_, len) => (span(len), Vec::new()),
        Damage::Repeat(_, len) => (span(0), bytes[span(len)].to_vec()),
        Damage::Cut(_) => (start..bytes.len(), Vec::new()),
    };
    bytes.splice(span, with);
}

/// Whatever was read, every index in it is valid and it can be diagnosed.
fn check(job: &Job) {
    for rank in job.ranks() {
        assert!(rank.members.iter().all(|member| (member.comm.0 as usize) < job.comms().len()));
        assert!(rank.ops.iter().all(|op| (op.member as usize) < rank.members.len()));
        assert!(rank.events.iter().all(|event| event.ops_before <= rank.ops.len()));
    }
    assert!(!diagnose(job).to_string().is_empty());
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(config(1000))]

    #[test]
    fn damage_never_panics_or_multiplies(
        sample in select(SAMPLES),
        damages in prop::collection::vec(damage(), 1..6),
        compressed in prop::bool::weighted(0.1),
    ) {
        let mut bytes = if compressed { gzip(&read(sample)) } else { read(sample) };
        damages.iter().for_each(|damage| apply(&mut bytes, damage));
        let folder = Folder::new();
        folder.file("rank_0", &bytes).file("rank_1", read(sample));
        let job = folder.load();
        check(&job);
        prop_assert!(job.records() <= 100);
    }
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn a_truncated_bystander_is_named_and_never_blamed(
        (case, expected) in select(&[
            ("torch-2.16-gloo/skip/pickle", "missing_rank [2]"),
            ("torch-2.16-gloo/skip/json", "missing_rank [2]"),
            ("torch-2.16-gloo/op_mismatch_4/pickle", "mismatch [3]"),
            ("torch-2.9-gloo/skip/pickle", "missing_rank [2]"),
            ("logs-synthetic/rccl_short_rank/text", "missing_rank [0]"),
            ("logs-synthetic/rccl_short_rank/binary", "missing_rank [0]"),
        ][..]),
        cut in any::<Index>(),
    ) {
        let mut bytes = fs::read(&list(&data(case))[1]).unwrap();
        bytes.truncate(cut.index(bytes.len()));
        // A log that is cut between two records is a shorter log, and nothing shows the loss.
        let between_records = bytes.len().is_multiple_of(160) || bytes.ends_with(b"]]");
        prop_assume!(!case.contains("rccl") || !between_records);
        let folder = Folder::new();
        let job = folder.copy(case, |rank| format!("trace_{rank}")).file("trace_1", bytes).load();
        assert_warns(&job, &["trace_1"]);
        prop_assert_eq!(verdict(&job), expected);
    }
}

#[test]
fn a_failed_checksum_discards_the_dump() {
    let mut packed = gzip(&read("torch-2.16-gloo/skip/pickle/comm_lib_trace_rank_1"));
    let checksum = packed.len() - 8;
    packed[checksum] ^= 1;
    let folder = Folder::new();
    let job = folder
        .copy("torch-2.16-gloo/skip/pickle", |rank| format!("t{rank}"))
        .file("t1", packed)
        .load();
    assert_eq!(ops(&job, 1), [""; 0]);
    assert_warns(&job, &["t1", "checksum"]);
}

#[test]
fn a_dump_that_lost_the_op_it_waits_in_is_not_taken_for_idle_or_dead() {
    for case in ["order_deadlock", "subgroup_chain"] {
        let case = format!("torch-2.16-gloo/{case}/pickle");
        let whole = read(&format!("{case}/comm_lib_trace_rank_1"));
        for len in (0..whole.len()).step_by(37) {
            let folder = Folder::new();
            folder.copy(&case, |rank| format!("t{rank}")).file("t1", &whole[..len]);
            assert!(!diagnose(&folder.load()).culprits.contains(&1), "{case} cut at {len}");
        }
    }
}

#[test]
#[ignore = "slow: loads every text sample thousands of times"]
fn no_extreme_number_overflows() {
    for sample in SAMPLES.iter().filter(|name| !name.contains("pickle") && !name.ends_with("bin")) {
        let text = text(sample);
        let folder = Folder::new();
        folder.file("rank_1", &text);
        let mut start = 0;
        for run in text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
            let (before, after) = (&text[..start], &text[start + run.len()..]);
            start += run.len();
            if run[0].is_ascii_digit() && start < 3000 {
                for number in
                    [i64::MAX.into(), i64::MIN.into(), u32::MAX.into(), i128::from(u64::MAX)]
                {
                    check(&folder.file("rank_0", format!("{before}{number}{after}")).load());
                }
            }
        }
    }
}
