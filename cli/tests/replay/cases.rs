//! The logs and dumps in `testdata`.

use std::fs;

use serde_json::{Value, json};

use crate::{Folder, assert_has, figures};

/// Each input of each case whose only right verdict is this one.
fn inputs(folder: &Folder, set: &str, verdict: &str) -> Vec<String> {
    let mut inputs = Vec::new();
    for case in fs::read_dir(folder.path("cases").join(set)).unwrap() {
        let case = case.unwrap();
        let Ok(expect) = fs::read(case.path().join("expect.json")) else { continue };
        let expect: Value = serde_json::from_slice(&expect).unwrap();
        if expect["verdicts"] == json!([verdict]) {
            let path = |input: &Value| {
                format!("cases/{set}/{}/{}", case.file_name().display(), input.as_str().unwrap())
            };
            inputs.extend(expect["inputs"].as_array().unwrap().iter().map(path));
        }
    }
    assert!(!inputs.is_empty());
    inputs
}

fn every_call_of_the_healthy_cases_replays(set: &str) {
    let folder = Folder::new();
    for input in inputs(&folder, set, "healthy") {
        let most = folder.load(&input).ranks().iter().map(|rank| rank.ops.len()).max().unwrap();
        let json = folder.json(&format!("replay {input}"), 0);
        assert_eq!(figures(&json), [most as u64, 0, 0], "{input}");
        assert_eq!((&json["verdict"], &json["verified"]), (&json!("healthy"), &json!(true)));
    }
}

#[test]
fn the_clean_nccl_and_rccl_logs_replay() {
    every_call_of_the_healthy_cases_replays("logs-synthetic");
}

#[test]
fn the_healthy_dumps_of_torch_2_16_replay() {
    every_call_of_the_healthy_cases_replays("torch-2.16-gloo");
}

#[test]
fn the_healthy_dumps_of_torch_2_9_replay() {
    every_call_of_the_healthy_cases_replays("torch-2.9-gloo");
}

#[test]
fn what_a_dump_lacks_is_said() {
    let (out, _) = Folder::new().run("replay cases/torch-2.16-gloo/healthy_all_ops/pickle", 0);
    assert_has(&out, "replayed 11 calls on 4 ranks (host)");
    for words in ["assumed sum", "assumed rank 0", "only the totals", "has no durations"] {
        assert_has(&out, words);
    }
}

#[test]
fn calls_that_agree_replay_although_nothing_shows_that_they_finished() {
    let json = Folder::new().json("replay cases/logs-synthetic/nccl_cut_off/plain.log", 0);
    assert!(matches!(figures(&json), [(1..), 0, 0]));
}

#[test]
fn faulty_logs_are_refused_with_the_diagnosis() {
    let folder = Folder::new();
    for (input, verdict) in [
        ("logs-synthetic/nccl_size_mismatch/plain.log", "mismatch"),
        ("logs-synthetic/rccl_size_mismatch/binary", "mismatch"),
        ("logs-synthetic/rccl_short_rank/text", "missing_rank"),
        ("torch-2.16-gloo/order_deadlock/json", "deadlock"),
        ("torch-2.16-gloo/p2p_stall/json", "missing_rank"),
        ("torch-2.16-gloo/wrapped/json", "missing_rank"),
    ] {
        let (out, err) = folder.run(&format!("replay cases/{input} --out never"), 1);
        assert!(out.starts_with(verdict), "{out}");
        assert_has(err, "--reproduce");
        let json = folder.json(&format!("replay cases/{input} --check"), 1);
        assert_eq!((&json["verdict"], &json["calls"]), (&json!(verdict), &json!(0)));
    }
    assert!(!folder.path("never").exists());
}

#[test]
fn a_reproduced_fault_gets_the_verdict_of_the_original() {
    for case in ["op_mismatch_4", "skip", "order_deadlock", "subgroup_chain"] {
        let (folder, input) = (Folder::new(), format!("cases/torch-2.16-gloo/{case}/json"));
        let json = folder.json(&format!("replay {input} --reproduce --timeout 2s --out again"), 1);
        assert!(!json["failures"].as_array().unwrap().is_empty());
        let [first, again] =
            [&input, "again"].map(|path| folder.json(&format!("analyze {path}"), 1));
        for field in ["verdict", "culprits"] {
            assert_eq!(again[field], first[field], "{case}: {again:#}");
        }
    }
}

#[test]
fn check_cannot_tell_without_every_ranks_calls() {
    let (folder, input) = (Folder::new(), "cases/torch-2.16-gloo/missing_dump/json");
    assert_eq!(folder.json(&format!("replay {input} --check"), 3)["verdict"], "inconclusive");
    assert_has(
        folder.run(&format!("replay {input}"), 2).1,
        "has 4 ranks, but the log has the calls of only 3",
    );
}
