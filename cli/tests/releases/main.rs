//! The command keeps the flags, exit codes and JSON fields of each release in `tests/releases`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde::Deserialize;
use serde_json::Value;

/// What a release did, on the files that it wrote.
#[derive(Deserialize)]
struct Commands {
    flags: BTreeMap<String, String>,
    runs: Vec<Run>,
}

#[derive(Deserialize)]
struct Run {
    arguments: String,
    exit: i32,
    /// Paths of keys, through any arrays.
    fields: Vec<String>,
}

fn releases() -> Vec<(PathBuf, Commands)> {
    let all = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/releases").read_dir().unwrap();
    let folders = all.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let read = |folder: PathBuf| {
        let text = std::fs::read(folder.join("commands.json")).unwrap();
        (folder, serde_json::from_slice(&text).unwrap())
    };
    let releases = Vec::from_iter(folders.map(read));
    assert!(!releases.is_empty());
    releases
}

fn collscope(arguments: &str, dir: &Path) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
    command.args(arguments.split(' ')).env_clear().current_dir(dir).output().unwrap()
}

fn add_fields(value: &Value, path: &str, fields: &mut BTreeSet<String>) {
    fields.insert(path.to_owned());
    match value {
        Value::Array(all) => all.iter().for_each(|item| add_fields(item, path, fields)),
        Value::Object(all) => {
            all.iter().for_each(|(key, item)| add_fields(item, &format!("{path}/{key}"), fields));
        }
        _ => {}
    }
}

#[test]
fn every_flag_is_still_there() {
    for (folder, commands) in releases() {
        for (command, flags) in commands.flags {
            let help = collscope(&format!("{command} --help"), &folder).stdout;
            let help = String::from_utf8(help).unwrap();
            let words = BTreeSet::from_iter(help.split([' ', ',', '\n']));
            let lost = Vec::from_iter(flags.split_whitespace().filter(|it| !words.contains(it)));
            assert!(lost.is_empty(), "{command} has lost {lost:?}");
        }
    }
}

#[test]
fn every_json_field_and_exit_code_is_still_there() {
    for (folder, commands) in releases() {
        let (dir, archive) = (tempfile::tempdir().unwrap(), folder.join("files.tar.gz"));
        let tar = Command::new("tar").arg("-xzf").arg(archive).current_dir(&dir).status();
        assert!(tar.unwrap().success());
        for Run { arguments, exit, fields } in commands.runs {
            let (output, mut found) = (collscope(&arguments, dir.path()), BTreeSet::new());
            assert_eq!(output.status.code(), Some(exit), "{arguments}: {output:?}");
            for value in serde_json::Deserializer::from_slice(&output.stdout).into_iter() {
                add_fields(&value.unwrap(), "", &mut found);
            }
            let lost = Vec::from_iter(fields.iter().filter(|field| !found.contains(*field)));
            assert!(lost.is_empty(), "`{arguments}` has lost {lost:?}");
        }
    }
}
