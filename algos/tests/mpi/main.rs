//! The `mpi` backend, under a real mpirun. Each test runs itself again as the ranks.
//!
//! `TEST_MPIRUN` replaces the launcher's command, for an MPI other than Open MPI.

#![cfg(feature = "mpi")]

mod calls;
mod failures;
mod wrapping;

use std::env;
use std::process::Command;
use std::sync::Mutex;

use collscope_algos::{Backend, Comm, CommBuilder};

const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none \
    --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1 \
    --mca orte_allowed_exit_without_sync 1";
const PASSED: &str = "this rank passed";

/// Runs `body` in each of `ranks` processes.
fn on_ranks(ranks: usize, body: impl FnOnce()) {
    static ONE_JOB: Mutex<()> = Mutex::new(());
    if env::var_os("TEST_IS_RANK").is_some() {
        body();
        return println!("{PASSED}");
    }
    let _turn = ONE_JOB.lock();
    let records = tempfile::tempdir().unwrap();
    let launcher = env::var("TEST_MPIRUN").unwrap_or(OPEN_MPI.into());
    let output = Command::new("timeout")
        .arg("120")
        .args(launcher.split_whitespace())
        .args(["-np", &ranks.to_string()])
        .arg(env::current_exe().unwrap())
        .args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--nocapture",
            "--test-threads=1",
        ])
        .env("TEST_IS_RANK", "1")
        .env("COLLSCOPE_DIR", records.path())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.matches(PASSED).count() == ranks, "{text}");
}

fn builder() -> CommBuilder {
    Comm::builder().backend(Backend::Mpi)
}

fn world() -> Comm {
    builder().connect().unwrap()
}
