use serde_json::{Value, json};

use crate::{Sandbox, ended_with};

/// Long enough that only the fault can cause it, even on a busy machine.
const TIMEOUT: &str = "--timeout 2s";

/// Runs a demo with a fault, and gives what it printed and what `analyze` finds.
fn commit(arguments: &str, code: i32) -> (String, Value) {
    let sandbox = Sandbox::new();
    let (out, _) = sandbox.run(&format!("demo --out run {TIMEOUT} {arguments}"), code);
    sandbox.assert_nothing_is_left();
    let found = sandbox.json("analyze run", 1);
    assert!(out.contains(&format!("{}: ", found["verdict"].as_str().unwrap())), "{out}");
    (out, found)
}

#[track_caller]
fn assert_names(arguments: &str, code: i32, verdict: &str, rank: u32) {
    let (out, found) = commit(&format!("{arguments} --fault-rank {rank}"), code);
    assert_eq!((&found["verdict"], &found["culprits"]), (&json!(verdict), &json!([rank])), "{out}");
}

#[test]
fn a_step_is_40_ops_sampled_at_the_librarys_weight() {
    let sandbox = Sandbox::new();
    let weights =
        "MCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT=7 NCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT=2";
    sandbox.run(
        &format!("{weights} demo --ranks 3 --steps 5 --library mccl --timeout 1m --out run"),
        0,
    );
    let report = sandbox.json("report run", 0);
    assert_eq!((&report["ops"], &report["samples"]), (&json!(3 * 200), &json!(3 * 29)));
    assert_eq!(sandbox.json("analyze run", 0)["verdict"], "healthy");
}

#[test]
fn without_out_it_prints_the_profile_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let (out, err) = sandbox.run("demo --steps 2 --timeout 1m", 0);
    assert!(out.contains("allreduce") && out.contains("allgather") && err.is_empty(), "{out}{err}");
    sandbox.assert_nothing_is_left();
    assert_eq!(std::fs::read_dir(&sandbox.0).unwrap().count(), 1);
}

#[test]
fn the_job_runs_where_nothing_can_be_recorded() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.0.path().join("file"), "").unwrap();
    for unrecorded in ["--out file/run", "COLLSCOPE_ENABLE=no"] {
        let (out, err) =
            sandbox.run(&format!("demo --ranks 2 --steps 1 --timeout 1m {unrecorded}"), 0);
        assert!(out.contains("every result") && err.contains("no record"), "{out}{err}");
    }
}

#[test]
fn a_warning_about_a_setting_comes_once() {
    let (_, err) = Sandbox::new().run("COLLSCOPE_WIEGHT=3 demo --steps 1 --timeout 1m", 0);
    assert_eq!(err.matches("COLLSCOPE_WIEGHT").count(), 1, "{err}");
}

#[test]
fn under_another_launcher_rank_0_prints_for_all() {
    let sandbox = Sandbox::new();
    let start = |rank| {
        let job =
            format!("TORCHELASTIC_RUN_ID=t{} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", std::process::id());
        let line = format!("{job} RANK={rank} LOCAL_RANK={rank} demo --steps 2 --timeout 1m");
        sandbox.command(&line).spawn().unwrap()
    };
    let [first, second] =
        [0, 1].map(start).map(|rank| ended_with(rank.wait_with_output().unwrap(), 0).0);
    assert!(first.contains("allreduce") && second.is_empty(), "{first}{second}");
    sandbox.assert_nothing_is_left();
}

#[test]
fn a_rank_that_skips_is_missing() {
    assert_names("--fault skip", 1, "missing_rank", 2);
}

#[test]
fn a_rank_with_another_count_is_a_mismatch() {
    assert_names("--fault mismatch", 1, "mismatch", 0);
}

#[test]
fn a_rank_that_is_killed_is_dead() {
    assert_names("--fault kill", 1, "dead_rank", 1);
}

#[test]
fn a_rank_that_dawdles_is_a_straggler() {
    assert_names("--fault slow --steps 20", 0, "straggler", 3);
}

#[test]
fn a_rank_in_another_library_is_a_deadlock() {
    assert_names("--fault deadlock", 1, "deadlock", 1);
}

#[test]
fn a_deadlock_of_two_has_two_suspects_and_shows_both_calls() {
    let (out, found) = commit("--ranks 2 --fault deadlock --fault-rank 0", 1);
    assert_eq!((&found["culprits"], &found["suspects"]), (&json!([]), &json!([0, 1])), "{out}");
    assert!(out.contains("allreduce") && out.contains("broadcast"), "{out}");
}

#[test]
fn unusable_arguments_are_explained() {
    let mistakes = [
        ("--fault skip --fault-rank 4", "0 to 3"),
        ("--fault kill --ranks 1", "at least 2"),
        ("--fault-rank 1", "--fault"),
        ("--fault hang", "deadlock"),
        ("--timeout 0", "above 0"),
        ("--steps 0", "--steps"),
        ("--backend gloo", "host"),
    ];
    for (arguments, hint) in mistakes {
        let (out, err) = Sandbox::new().run(&format!("demo {arguments}"), 2);
        assert!(out.is_empty() && err.contains(hint), "{arguments}: {out}{err}");
    }
}
