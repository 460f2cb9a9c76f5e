//! A million small calls, issued directly and replayed: `cargo bench -p collscope-cli --bench replay`.
//!
//! Each workload is recorded once. Then the plain loop and `collscope replay` take turns, both as
//! two processes bound to a core each, under the default settings. The replay's time is that of
//! its calls and their verification; "whole" adds reading, checking, planning and starting.

use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::Instant;
use std::{env, mem};

use anyhow::{Context, Result, ensure};
use collscope_algos::{Comm, ReduceOp};

const CALLS: usize = 1_000_000;
const RANKS: u32 = 2;
const WORKLOAD: &str = "REPLAY_BENCH_WORKLOAD";

/// Each workload's name, and its calls in turn as (gathers, floats from each rank).
const WORKLOADS: [(&str, &[(bool, usize)]); 3] = [
    ("allreduce, 8 B", &[(false, 2)]),
    ("allreduce, 1 KiB", &[(false, 256)]),
    ("mixed, 8 B to 1 KiB", &[(false, 2), (true, 8), (false, 64), (true, 128), (false, 256)]),
];

fn main() -> Result<()> {
    if let Ok(workload) = env::var(WORKLOAD) {
        return issue(WORKLOADS[workload.parse::<usize>()?].1);
    }
    // `cargo test --all-targets` runs this too, without the flag.
    if !env::args().any(|arg| arg == "--bench") {
        return Ok(());
    }
    let rounds = env::var("ROUNDS").map_or(Ok(7), |rounds| rounds.parse()).context("ROUNDS")?;
    ensure!(rounds > 0, "ROUNDS must be at least 1");
    println!(
        "{CALLS} calls on {RANKS} ranks; medians of {rounds} rounds, and the range of the ratio"
    );
    println!("{:<20} {:>9} {:>9} {:>9} {:>6}", "workload", "direct", "replay", "whole", "ratio");
    for (index, (name, _)) in WORKLOADS.iter().enumerate() {
        let log = tempfile::tempdir()?;
        direct(index, Some(log.path()))?;
        let mut columns: [Vec<f64>; 4] = Default::default();
        for _ in 0..rounds {
            let (direct, (replay, whole)) = (direct(index, None)?, replay(log.path())?);
            columns
                .iter_mut()
                .zip([direct, replay, whole, replay / direct])
                .for_each(|(c, v)| c.push(v));
        }
        columns.iter_mut().for_each(|column| column.sort_by(f64::total_cmp));
        let [direct, replay, whole, ratio] = columns.each_ref().map(|column| column[rounds / 2]);
        let (least, most) = (columns[3][0], columns[3][rounds - 1]);
        println!(
            "{name:<20} {direct:>7.3} s {replay:>7.3} s {whole:>7.3} s {ratio:>6.2} ({least:.2} to {most:.2})"
        );
    }
    Ok(())
}

/// One rank of the plain loop. Prints its seconds.
fn issue(calls: &[(bool, usize)]) -> Result<()> {
    bind(env::var("COLLSCOPE_RANK")?.parse()?);
    let comm = Comm::from_env()?;
    let (input, mut output) = (vec![1f32; 256], vec![0f32; 256]);
    comm.barrier()?;
    let start = Instant::now();
    for &(gathers, count) in calls.iter().cycle().take(CALLS) {
        if gathers {
            comm.all_gather(&input[..count], &mut output[..count * RANKS as usize])?;
        } else {
            comm.all_reduce(&input[..count], &mut output[..count], ReduceOp::Sum)?;
        }
    }
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}

/// Binds this process to the `nth` CPU that it may use, as `replay` binds its ranks.
fn bind(nth: usize) {
    // SAFETY: all zeros is the empty set, the sizes are the sets', and each index is within them.
    unsafe {
        let (mut allowed, mut own): (libc::cpu_set_t, libc::cpu_set_t) = mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed);
        let mut cpus =
            (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &allowed));
        if let Some(cpu) = cpus.nth(nth) {
            libc::CPU_SET(cpu, &mut own);
            libc::sched_setaffinity(0, size_of_val(&own), &own);
        }
    }
}

/// The seconds of the slowest rank.
fn direct(workload: usize, log: Option<&Path>) -> Result<f64> {
    let start = |rank: u32| {
        let mut command = Command::new(env::current_exe()?);
        command.env(WORKLOAD, workload.to_string()).env("COLLSCOPE_RANK", rank.to_string());
        command.env("COLLSCOPE_WORLD_SIZE", RANKS.to_string());
        command.env("COLLSCOPE_JOB", format!("replay-bench-{}", process::id()));
        if let Some(log) = log {
            command.env("COLLSCOPE_DIR", log).env("COLLSCOPE_CALL_LOG", "true");
        }
        command.stdout(Stdio::piped()).spawn()
    };
    let ranks = (0..RANKS).map(start).collect::<Result<Vec<_>, _>>()?;
    ranks.into_iter().try_fold(0.0, |slowest: f64, rank| {
        let output = rank.wait_with_output()?;
        ensure!(output.status.success(), "a rank failed");
        Ok(slowest.max(String::from_utf8(output.stdout)?.trim().parse()?))
    })
}

/// The seconds of the slowest rank, and of the whole command.
fn replay(log: &Path) -> Result<(f64, f64)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
    let start = Instant::now();
    let output = command.arg("replay").arg(log).arg("--json").stderr(Stdio::inherit()).output()?;
    let whole = start.elapsed().as_secs_f64();
    ensure!(output.status.success(), "the replay failed");
    let json: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    ensure!(json["calls"] == CALLS + 1 && json["verified"] == true, "the replay left calls out");
    Ok((json["elapsed_us"].as_f64().context("no elapsed_us")? / 1e6, whole))
}
