//! What does not fit the machine or the launcher.

use std::process::Stdio;

use serde_json::Value;

use crate::{Folder, assert_has, ended_with, figures};

#[test]
fn one_group_of_a_job_that_is_too_large_runs_alone() {
    let folder = Folder::new();
    folder.nccl_log(2000, 64, |rank| vec![(0xa000, rank, 2000), (0xb000 + rank / 8, rank % 8, 8)]);
    let (_, err) = folder.run("replay job.log", 2);
    assert_has(&err, "needs 2000 ranks");
    assert_has(&err, "0xb001: 8 ranks");
    assert_has(folder.run("replay job.log --check", 0).0, "would replay 2 calls on 2,000 ranks");
    assert_eq!(folder.json("replay job.log --check", 0)["comms"].as_array().unwrap().len(), 251);

    let json = folder.json("replay job.log --comm B07d", 0);
    assert_eq!(figures(&json), [1, 0, 0]);
    assert_eq!(json["verdict"], "healthy");
    assert_eq!(json["source_ranks"], Value::from_iter(1000..1008));
    assert_has(folder.run("replay job.log --comm tp", 2).1, "no such communicator");
}

#[test]
fn a_log_that_needs_too_much_memory_is_refused_with_the_amount() {
    let folder = Folder::new();
    folder.nccl_log(2, 1 << 46, |rank| vec![(0xa000, rank, 2)]);
    assert_has(folder.run("replay job.log --out never", 2).1, "needs 1.0 PiB of memory");
    folder.nccl_log(2, 1 << 62, |rank| vec![(0xa000, rank, 2)]);
    assert_has(folder.run("replay job.log", 2).1, "EiB of memory");
    assert!(!folder.path("never").exists());
}

/// Starts `size` copies as srun would, and returns rank 0's output. The others must be silent.
fn under_srun(folder: &Folder, size: u32, line: &str, code: i32) -> (String, String) {
    let start = |rank: u32| {
        let mut command = folder.command(line);
        command.env("SLURM_JOB_ID", std::process::id().to_string()).env("SLURM_STEP_ID", "0");
        command.env("SLURM_PROCID", rank.to_string()).env("SLURM_STEP_NUM_TASKS", size.to_string());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    let mut outputs = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap());
    let first = outputs.next().unwrap();
    outputs.for_each(|other| assert_eq!(ended_with(other, 0, line), Default::default()));
    ended_with(first, code, line)
}

#[test]
fn under_a_launcher_rank_0_speaks_for_all() {
    let (folder, logs) = (Folder::new(), "cases/logs-synthetic");
    let clean = format!("replay {logs}/rccl_clean_exit/binary");
    assert_has(under_srun(&folder, 3, &clean, 0).0, "replayed 13 calls on 3 ranks");
    assert_has(under_srun(&folder, 2, &clean, 2).1, "needs 3 ranks, but the launcher started 2");
    assert_has(under_srun(&folder, 2, &format!("{clean} --check"), 0).0, "healthy");
    assert_has(
        under_srun(&folder, 3, &format!("replay {logs}/rccl_size_mismatch/text"), 1).0,
        "mismatch",
    );
    assert_has(under_srun(&folder, 2, "replay nowhere", 2).1, "nowhere");
}

#[test]
fn an_algorithm_that_no_call_could_use_is_refused() {
    let folder = Folder::new();
    folder.nccl_log(2, 4, |rank| vec![(0xa000, rank, 2)]);
    assert_has(folder.run("replay job.log --algo bruck", 2).1, "none of the log's ops (allreduce)");
}
