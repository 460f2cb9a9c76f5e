//! `collscope compare`.

use serde_json::json;

use super::*;

/// Two ranks that work for 10 ms and then reduce, at a call site on this line.
fn write_run(folder: &TempDir, name: &str, line: u32, op_ms: Option<u64>) {
    let lines = (0..60u64).map(|n| {
        let (rank, step, ms) = (n % 2, n / 2, 1_000_000);
        let begin = (step * (10 + op_ms.unwrap_or(0)) + 10) * ms;
        let call = json!({
            "rank": rank, "op": "allreduce", "bytes": 4096, "call_site": format!("/{name}/train.py:{line}"),
            "begin_ns": op_ms.map(|_| begin), "duration_ns": op_ms.map(|op_ms| op_ms * ms),
        });
        format!("{call}\n")
    });
    std::fs::write(folder.path().join(name), lines.collect::<String>()).unwrap();
}

#[test]
fn the_exit_code_gates_on_the_threshold_and_moved_lines_still_pair_up() {
    let folder = TempDir::new().unwrap();
    write_run(&folder, "old", 88, Some(10));
    write_run(&folder, "new", 95, Some(12));
    let [text, _] = ended(&mut collscope(&folder, "compare old new --html page.html"), 1);
    assert!(
        text.starts_with("regressed: the mean step takes 22.0 ms instead of 20.0 ms (+10.0%"),
        "{text}"
    );
    assert!(
        std::fs::read_to_string(folder.path().join("page.html")).unwrap().contains("train.py:95")
    );
    assert!(stdout(&mut collscope(&folder, "compare new old")).starts_with("improved"));

    let found = json(&stdout(&mut collscope(&folder, "compare old new --threshold 12.5% --json")));
    assert_eq!((&found["step_ratio"], &found["regressed"]), (&json!(1.1), &json!(false)));
    let [row] = &found["rows"].as_array().unwrap()[..] else { panic!("{found}") };
    assert_eq!([&row["line"], &row["max_bytes"]], [95, 4096]);
    assert_eq!(row["change_us"], 2000.0);
}

#[test]
fn what_cannot_be_compared_never_passes() {
    let folder = TempDir::new().unwrap();
    write_run(&folder, "old", 88, Some(10));
    write_run(&folder, "untimed", 88, None);
    assert!(ended(&mut collscope(&folder, "compare old untimed"), 3)[0].contains("no times"));
    assert!(refusal(&mut collscope(&folder, "compare old absent")).contains("absent"));
    assert!(
        refusal(&mut collscope(&folder, "compare old old --threshold 0.05"))
            .contains("0.05% or 5%")
    );
    assert!(
        refusal(&mut collscope(&folder, "compare old old --threshold -1%")).contains("from 0 up")
    );
}
