//! `max_run_age` and `max_dir_size`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use crate::support::{Running, Sandbox};

fn start(sandbox: &Sandbox, name: &str, settings: &str, command: &str) -> Running {
    sandbox.start(&format!("RANK=0 WORLD_SIZE=1 COLLSCOPE_RUN_ID={name} {settings} {command}"))
}

/// The ids of the runs in `o`, oldest first.
fn runs(sandbox: &Sandbox) -> Vec<String> {
    let records = collscope_record::reader::files_in(&sandbox.path("o")).unwrap();
    let processes = collscope_record::reader::processes(&records, &mut |_| {});
    processes.into_iter().filter_map(|process| process.run_id).collect()
}

#[test]
fn by_size_good_runs_go_first_and_only_our_files() {
    let sandbox = Sandbox::new();
    let live = start(&sandbox, "live", "", "collscope run --out o -- rank idle");
    live.expect("stuck");
    for (name, part) in [("failed", "die"), ("older", "end"), ("newer", "end")] {
        start(&sandbox, name, "", &format!("collscope run --out o -- rank {part}")).wait();
    }
    assert_eq!(runs(&sandbox), ["live", "failed", "older", "newer"]);
    let files = fs::read_dir(sandbox.path("o")).unwrap();
    let bytes: u64 = files.map(|file| file.unwrap().metadata().unwrap().blocks() * 512).sum();
    let theirs = ["notes.txt", "mine.record", "console-output.log"];
    theirs.iter().for_each(|name| fs::write(sandbox.path("o").join(name), "mine").unwrap());
    let record = sandbox.list("o").into_iter().rfind(|name| name.ends_with(".record")).unwrap();
    fs::copy(sandbox.path("o").join(&record), sandbox.path("kept.record")).unwrap();
    symlink("../kept.record", sandbox.path("o/link.record")).unwrap();
    let tidy = |most: u64| {
        sandbox.run(&format!("COLLSCOPE_MAX_DIR_SIZE={most} collscope run --out o -- true"), 0);
        assert!(sandbox.path("o/link.record").exists());
        fs::rename(sandbox.path("o/link.record"), sandbox.path("link")).unwrap();
        let left = runs(&sandbox);
        fs::rename(sandbox.path("link"), sandbox.path("o/link.record")).unwrap();
        left
    };

    assert_eq!(tidy(bytes - 100_000), ["live", "failed", "newer"]);
    assert_eq!(tidy(bytes * 5 / 8), ["live", "failed"]);
    assert_eq!(tidy(1), ["live"]);
    assert!(theirs.iter().all(|name| sandbox.path("o").join(name).exists()));
    let consoles = sandbox.list("o").into_iter().filter(|name| name.starts_with("console-rank"));
    assert_eq!(consoles.count(), 1);
}

#[test]
fn by_age_a_job_without_run_tidies_too() {
    let sandbox = Sandbox::new();
    start(&sandbox, "old", "COLLSCOPE_DIR=o", "rank end").wait();
    start(&sandbox, "kept", "COLLSCOPE_DIR=o COLLSCOPE_MAX_RUN_AGE=1h", "rank end").wait();
    assert_eq!(runs(&sandbox), ["old", "kept"]);
    start(&sandbox, "new", "COLLSCOPE_DIR=o COLLSCOPE_MAX_RUN_AGE=1us", "rank end").wait();
    assert_eq!(runs(&sandbox), ["new"]);
}

#[test]
fn numbered_folders_go_with_their_runs_and_failed_ones_last_longer() {
    let sandbox = Sandbox::new();
    sandbox.run("collscope run -- true; collscope run -- false; collscope run -- false", 1);
    sandbox.run(
        "touch -d '2 days ago' collscope-run-[12]/*; touch -d '5 days ago' collscope-run-3/*",
        0,
    );
    let (_, err) = sandbox.run("COLLSCOPE_MAX_RUN_AGE=1d collscope run -- true", 0);
    assert!(err.starts_with("collscope: removed 2 old runs\n"), "{err}");
    let mut left = sandbox.list("");
    left.retain(|name| name.starts_with("collscope"));
    assert_eq!(left, ["collscope-run-2", "collscope-run-4"]);
}
