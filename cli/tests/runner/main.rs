//! `config`, `bench` and `demo`, as a user runs them.

mod bench;
mod config;
mod demo;
mod interrupts;

use std::process::{Command, Output, Stdio};
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

/// A working folder, with a folder for temporary files whose path marks the processes started.
struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("tmp")).unwrap();
        Self(folder)
    }

    /// A command line, which may begin with variables.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
        command.current_dir(&self.0).env_clear().env("TMPDIR", self.0.path().join("tmp"));
        command.env("HOME", self.0.path()).envs(env::vars_os().filter(|(name, _)| name == "PATH"));
        for word in line.split_whitespace() {
            match word.split_once('=') {
                Some((name, value)) => command.env(name, value),
                None => command.arg(word),
            };
        }
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Standard output and standard error of a command that must end with this code.
    #[track_caller]
    fn run(&self, line: &str, code: i32) -> (String, String) {
        ended_with(self.command(line).output().unwrap(), code)
    }

    #[track_caller]
    fn json(&self, line: &str, code: i32) -> Value {
        let json: Value =
            serde_json::from_str(&self.run(&format!("{line} --json"), code).0).unwrap();
        assert_eq!(json["schema"], 1);
        json
    }

    /// The id and environment of each live process that was started from here.
    fn processes(&self) -> Vec<(i32, String)> {
        let mark = format!("TMPDIR={}/tmp\0", self.0.path().display());
        let all = fs::read_dir("/proc").unwrap().filter_map(|entry| {
            let path = entry.ok()?.path();
            let environ =
                String::from_utf8_lossy(&fs::read(path.join("environ")).ok()?).into_owned();
            Some((path.file_name()?.to_str()?.parse().ok()?, environ))
        });
        all.filter(|(_, environ)| environ.contains(&mark)).collect()
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(self.processes(), []);
        assert_eq!(fs::read_dir(self.0.path().join("tmp")).unwrap().count(), 0);
    }
}

#[track_caller]
fn ended_with(output: Output, code: i32) -> (String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{out}\n{err}");
    (out, err)
}
