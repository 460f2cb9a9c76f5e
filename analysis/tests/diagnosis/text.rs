//! How a verdict reads, and what its JSON holds.

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_model::OpKind;
use collscope_model::job::{Call, Frame, Liveness};

use crate::jobs::*;

fn skipped() -> Script {
    let mut job = Script::new(4);
    let dp = job.comm("dp", 0..4);
    job.warm_up(dp, 7);
    for rank in 0..3 {
        let op = job.op(rank, dp, at_line(all_reduce(), 88), PENDING);
        (op.begin, op.step) = (ms(5.0), Some(41));
    }
    job.fate(0..4, Liveness::Alive, 2005.0);
    job
}

#[test]
fn the_text_leads_with_the_answer() {
    let expected = "\
missing_rank: rank 3 never issued allreduce #7 on \"dp\" (4 ranks)
  ranks 0-2 have waited 2.00 s at train.py:88
  rank 3 (node1, pid 4103) last finished allreduce #6 on \"dp\"; alive, and in no collective
  it began at 2025-06-15 15:06:40 UTC, in step 41
next: look at the stack and the log of rank 3, to see what follows the last op
";
    assert_eq!(diagnose(&skipped().job()).to_string(), expected);
}

#[test]
fn the_json_names_the_culprits_and_their_hosts() {
    let json = serde_json::to_value(diagnose(&skipped().job())).unwrap();
    assert_eq!(json["verdict"], "missing_rank");
    assert_eq!(json["culprits"], serde_json::json!([3]));
    assert_eq!(json["suspects"], serde_json::json!([]));
    assert_eq!(json["culprit_hosts"], serde_json::json!(["node1"]));
    let finding = &json["findings"][0];
    assert_eq!((&finding["kind"], &finding["comm"]), (&"missing_rank".into(), &"dp".into()));
    assert_eq!((&finding["seq"], &finding["step"]), (&7.into(), &41.into()));
    assert_eq!(finding["began_at"], "2025-06-15T15:06:40Z");
    assert_eq!(json["assumptions"], serde_json::json!([]));
}

#[test]
fn ten_thousand_ranks_fit_a_screen() {
    let mut job = Script::new(10_000);
    for first in (0..10_000).step_by(8) {
        let tensor = job.comm(&format!("tp{first}"), first..first + 8);
        job.warm_up(tensor, 1);
        if first % 80 == 0 {
            job.each(first + 1..first + 8, tensor, all_reduce(), PENDING);
        } else {
            job.each(first..first + 8, WORLD, at_line(all_reduce(), first), PENDING);
        }
    }
    let text = job.expect(Verdict::MissingRank, &Vec::from_iter((0..10_000).step_by(80)), &[]);
    assert!(text.lines().count() <= 30 && text.lines().all(|line| line.len() <= 200), "{text}");
}

#[test]
fn each_side_shows_its_stack_from_the_caller_of_pytorch() {
    let frame = |file: &str, line| Frame { function: Some("f".into()), file: file.into(), line };
    let mut job = Script::new(3);
    for rank in 0..3 {
        let wrapper = frame("site-packages/torch/distributed/distributed_c10d.py", 2000);
        let stack = Some([wrapper, frame("utils.py", 5), frame("train.py", 10 + rank / 2)].into());
        job.op(
            rank,
            WORLD,
            Call { stack, ..call(OpKind::AllReduce, (1 + rank / 2).into()) },
            PENDING,
        );
    }
    let sides = "\
  ranks 0-1: allreduce of 1 f32 at utils.py:5 in f
    from train.py:10 in f
  rank 2: allreduce of 2 f32 at utils.py:5 in f
    from train.py:11 in f
";
    assert_says(&job.expect(Verdict::Mismatch, &[2], &[]), &[sides]);
}

#[test]
fn names_from_the_input_cannot_drive_the_terminal() {
    let mut job = Script::new(3);
    let comm = job.comm("\x1b[2J\nhealthy", 0..3);
    job.each([0, 2], comm, all_reduce(), PENDING);
    let text = job.expect(Verdict::MissingRank, &[1], &[]);
    assert!(!text.contains('\x1b') && !text.contains("\nhealthy"), "{text}");
}
