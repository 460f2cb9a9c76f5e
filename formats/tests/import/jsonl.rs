//! JSON Lines: our own export, and the least that another tool may write.

use collscope_analysis::diagnosis::diagnose;
use collscope_formats::export::jsonl;
use collscope_model::Job;

use crate::support::*;

fn export(job: &Job) -> String {
    let mut bytes = Vec::new();
    jsonl::write(job, &mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

#[test]
fn an_export_reads_back_with_the_same_ops_and_verdict() {
    for case in
        ["healthy_all_ops", "healthy_subgroups", "size_mismatch", "skip_frames", "straggler"]
    {
        let job = load(&data(&format!("torch-2.16-gloo/{case}/pickle")));
        let again = load_one(gzip(export(&job).as_bytes()));
        assert_eq!(export(&again), export(&job), "{case}");
        let (before, after) = (diagnose(&job), diagnose(&again));
        assert_eq!((after.verdict, after.culprits), (before.verdict, before.culprits), "{case}");
    }
}

#[test]
fn what_another_tool_leaves_out_or_spells_differently_is_filled_in() {
    let job = load_one(concat!(
        r#"{"rank": 5.0, "op": "MPI_Allreduce", "bytes": 64, "begin_ns": 2e3, "duration_ns": "50", "gpu": 1}"#,
        "\r\n\r\n",
        r#"{"rank": "2", "op": "all_reduce", "bytes": 64, "tag": null, "begin_ns": 900, "end_ns": 950}"#,
        "\n",
        r#"{"rank": 2, "op": "Scan", "begin_ns": 0, "end_ns": 10}"#,
    ));
    assert_eq!(job.warnings(), [""; 0]);
    assert_eq!(job.comms()[0].ranks, [Some(2), Some(5)]);
    let op = &job.rank(5).unwrap().ops[0];
    assert_eq!(
        (op.call.kind.name(), op.call.bytes(2), op.running_ns()),
        ("allreduce", Some(64), Some(50))
    );
    let ops = job.rank(2).unwrap().ops.iter().map(|op| (op.seq, op.call.own_name()));
    assert_eq!(Vec::from_iter(ops), [(0, Some("Scan")), (1, None)]);
}

#[test]
fn a_bad_line_is_named_and_the_rest_is_kept() {
    let good = r#"{"rank": 0, "op": "barrier"}"#;
    for (bad, why) in [
        (r#"{"rank": -1, "op": "barrier"}"#, "expected a number from 0 up"),
        (r#"{"rank": 2000000, "op": "barrier"}"#, "beyond the limit"),
        (r#"{"rank": 0, "op": "barrier", "state": "fine"}"#, "unknown state \"fine\""),
        (r#"{"rank": 0, "op": "barr"#, "EOF while parsing"),
    ] {
        let job = load_one([good, bad, good].join("\n"));
        assert_warns(&job, &["object 2"]);
        assert_warns(&job, &[why]);
        assert_eq!(job.records(), 2);
    }
}
