//! How the commands take their PATH arguments.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata").join(path)
}

fn analyze(path: &Path, stdin: &[u8]) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
    command.arg("analyze").arg(path);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin).unwrap();
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn nothing_usable_exits_2_with_the_cause_and_what_was_looked_for() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("trace_0"), r#"{"pg_config": {"#).unwrap();
    let (code, stdout, stderr) = analyze(folder.path(), b"");
    assert_eq!((code, stdout.as_str()), (Some(2), ""));
    assert!(stderr.contains("trace_0: damaged PyTorch dump: it is cut short"), "{stderr}");
    assert!(stderr.contains("looked for") && stderr.contains("RCCL_REPLAY_FILE"), "{stderr}");
}

#[test]
fn an_absent_path_exits_2_and_is_named() {
    let (code, _, stderr) = analyze(Path::new("no/such/folder"), b"");
    assert_eq!(code, Some(2));
    assert!(stderr.contains("cannot read no/such/folder: No such file"), "{stderr}");
}

#[test]
fn a_damaged_file_is_named_and_the_rest_is_analysed() {
    let folder = tempfile::tempdir().unwrap();
    for rank in 0..4 {
        let name = format!("comm_lib_trace_rank_{rank}");
        let bytes = fs::read(data("torch-2.16-gloo/skip/pickle").join(&name)).unwrap();
        fs::write(folder.path().join(name), &bytes[..if rank == 0 { 700 } else { bytes.len() }])
            .unwrap();
    }
    let (code, stdout, stderr) = analyze(folder.path(), b"");
    assert_eq!(code, Some(1));
    assert!(stdout.starts_with("missing_rank: rank 2 "), "{stdout}");
    assert!(stderr.starts_with("warning: ") && stderr.contains("rank_0: damaged"), "{stderr}");
}

#[test]
fn a_log_can_come_through_a_pipe() {
    let log = fs::read(data("logs-synthetic/nccl_size_mismatch/ray.log")).unwrap();
    let (code, stdout, stderr) = analyze(Path::new("/dev/stdin"), &log);
    assert_eq!((code, stderr.as_str()), (Some(1), ""));
    assert!(stdout.starts_with("mismatch: rank 2 "), "{stdout}");
}

#[test]
fn a_dash_is_standard_input() {
    let log = fs::read(data("dialects/exception.log.xz")).unwrap();
    let (code, stdout, stderr) = analyze(Path::new("-"), &log);
    assert_eq!((code, stderr.as_str()), (Some(1), ""));
    assert!(stdout.contains("\n  stdin:17: IndexError"), "{stdout}");
}

#[test]
fn a_log_without_ops_has_no_profile() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
    let output = command.arg("report").arg(data("causes-run/exception/job.log")).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8(output.stderr).unwrap().contains("collscope analyze"));
}
