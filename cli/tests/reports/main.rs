//! `collscope report` and `collscope export`, run as a user runs them.

mod compare;
mod export;
mod report;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

/// Runs in `folder`, with none of the caller's settings.
fn collscope(folder: &TempDir, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
    command.env_clear().current_dir(folder).args(arguments.split(' '));
    command
}

/// An empty folder but for `dumps`, a copy of one of the PyTorch cases.
fn folder_with(case: &str) -> TempDir {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata/torch-2.16-gloo");
    let folder = TempDir::new().unwrap();
    std::fs::create_dir(folder.path().join("dumps")).unwrap();
    for file in files_in(&cases.join(case).join("pickle")) {
        std::fs::copy(&file, folder.path().join("dumps").join(file.file_name().unwrap())).unwrap();
    }
    folder
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn ended(command: &mut Command, code: i32) -> [String; 2] {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{command:?}\n{stdout}\n{stderr}");
    [stdout, stderr]
}

/// The standard output of a command that succeeds.
fn stdout(command: &mut Command) -> String {
    let [stdout, _] = ended(command, 0);
    stdout
}

/// The standard error of a command that cannot use its arguments.
fn refusal(command: &mut Command) -> String {
    let [_, stderr] = ended(command, 2);
    stderr
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// A child that does not outlive a failed test.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
