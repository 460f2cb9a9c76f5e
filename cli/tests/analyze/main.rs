//! `collscope analyze`, run as a user would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata").join(path)
}

fn analyze(path: &Path, flags: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
    let output = command.arg("analyze").arg(path).args(flags).output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

/// The JSON answer, once its exit code is seen to go with its verdict.
fn answer(path: &Path) -> Value {
    let (code, stdout) = analyze(path, &["--json"]);
    let answer: Value = serde_json::from_str(&stdout).unwrap();
    let expected = match answer["verdict"].as_str().unwrap() {
        "healthy" | "running" => 0,
        "inconclusive" => 3,
        _ => 1,
    };
    assert_eq!(code, Some(expected), "{answer}");
    answer
}

#[test]
fn every_case_gets_its_known_answer() {
    let mut inputs = 0;
    for set in
        ["torch-2.16-gloo", "torch-2.9-gloo", "logs-synthetic", "short-rings", "torch-behaviour"]
    {
        for case in fs::read_dir(data(set)).unwrap().map(|entry| entry.unwrap().path()) {
            let expect: Value =
                serde_json::from_slice(&fs::read(case.join("expect.json")).unwrap()).unwrap();
            for input in expect["inputs"].as_array().unwrap() {
                let answer = answer(&case.join(input.as_str().unwrap()));
                let context = format!("{} {input}: {answer:#}", case.display());
                assert!(
                    expect["verdicts"].as_array().unwrap().contains(&answer["verdict"]),
                    "{context}"
                );
                assert_eq!(answer["culprits"], expect["culprits"], "{context}");
                assert!(
                    expect.get("suspects").is_none_or(|all| *all == answer["suspects"]),
                    "{context}"
                );
                inputs += 1;
            }
        }
    }
    assert!(inputs > 100, "only {inputs} inputs were found");
}

#[test]
fn the_json_has_the_promised_fields() {
    let answer = answer(&data("logs-synthetic/nccl_size_mismatch/plain.log"));
    assert_eq!(answer["schema"], 1);
    assert_eq!(answer["culprit_hosts"], json!(["node0"]));
    assert_eq!(answer["warnings"], json!([]));
    assert_eq!(answer["ranks"][2], json!({"rank": 2, "host": "node0", "pid": 902, "device": 2}));
    assert_eq!(answer["findings"][0]["culprits"], json!([2]));

    let answer = self::answer(&data("torch-2.16-gloo/skip/json"));
    assert_eq!(answer["records"], 27);
    assert_eq!(answer["ranks"][0], json!({"rank": 0, "host": null, "pid": null, "device": null}));
}

#[test]
fn the_text_leads_with_the_answer_and_shows_the_stack() {
    let (code, text) = analyze(&data("torch-2.16-gloo/skip_frames/pickle"), &[]);
    assert_eq!(code, Some(1));
    let lines: Vec<&str> = text.lines().take(3).collect();
    assert_eq!(
        lines,
        [
            "missing_rank: rank 1 never issued allreduce #4 on \"default_pg\" (4 ranks)",
            "  ranks 0,2-3 wait in it at train.py:10 in ar",
            "    from train.py:40 in skip",
        ]
    );
}

#[test]
fn an_inconclusive_answer_says_what_to_record() {
    let (code, text) = analyze(&data("logs-synthetic/nccl_cut_off/plain.log"), &[]);
    assert_eq!(code, Some(3));
    assert!(text.starts_with("inconclusive: ") && text.contains("NCCL_PROFILER_PLUGIN"), "{text}");
}

#[test]
fn an_earlier_run_that_failed_is_pointed_out_listed_and_picked() {
    let folder = tempfile::tempdir().unwrap();
    for (case, name, day) in [("skip", "first", "17"), ("healthy", "second", "18")] {
        fs::create_dir(folder.path().join(name)).unwrap();
        for file in data(&format!("torch-2.16-gloo/{case}/json")).read_dir().unwrap() {
            let (file, time) = (file.unwrap(), "_ns\":");
            let dump = fs::read_to_string(file.path()).unwrap();
            let dump = dump.replace(&format!("{time}17"), &format!("{time}{day}"));
            fs::write(folder.path().join(name).join(file.file_name()), dump).unwrap();
        }
    }
    let (code, text) = analyze(folder.path(), &[]);
    assert!(code == Some(0) && text.starts_with("healthy"), "{text}");
    assert!(text.contains("An earlier run failed: missing_rank (rank 2)"), "{text}");
    assert!(text.contains("`--run 1`"), "{text}");
    let runs = &answer(folder.path())["runs"];
    assert_eq!((&runs[0]["culprits"], &runs[1]["chosen"]), (&json!([2]), &json!(true)));

    let (code, text) = analyze(folder.path(), &["--run", "1"]);
    assert!(code == Some(1) && text.starts_with("missing_rank"), "{text}");
    let (code, list) = analyze(folder.path(), &["--list-runs"]);
    let rows: Vec<&str> = list.lines().skip(1).collect();
    assert!(code == Some(0) && rows[0].contains("first/") && rows[1].contains("healthy"), "{list}");
    assert_eq!(analyze(folder.path(), &["--run", "3"]).0, Some(2));
}
