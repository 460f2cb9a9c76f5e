//! `demo`, `bench` and `replay` on the GPU backends: on the stand-ins, and without what they need.

#[path = "../../../algos/tests/cuda/standin/build.rs"]
mod standin;

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

fn collscope(libraries: &[&Path], arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
    command.args(arguments.split(' '));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    command
}

/// With the stand-ins for the driver, which has two GPUs, and for NCCL.
fn on_standins(arguments: &str) -> Command {
    let folder = standin::folder();
    collscope(&[&folder, &folder.join("nccl")], arguments)
}

fn finish(command: &mut Command, code: i32) -> Output {
    let output = command.output().unwrap();
    let said = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text)).concat();
    assert_eq!(output.status.code(), Some(code), "{command:?}\n{said}");
    output
}

fn json(command: &mut Command, code: i32) -> Value {
    serde_json::from_slice(&finish(command, code).stdout).unwrap()
}

fn assert_one_line(command: &mut Command, text: &str) {
    let output = finish(command, 2);
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.stdout.is_empty() && said.lines().count() == 1 && said.contains(text), "{said}");
}

fn is_installed(library: &std::ffi::CStr) -> bool {
    // SAFETY: it only loads a system library, if there is one.
    !unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY) }.is_null()
}

#[test]
fn a_missing_driver_device_or_nccl_is_one_line_and_exit_2() {
    for command in ["demo", "bench"] {
        let [cuda, nccl] = ["cuda", "nccl"].map(|backend| format!("{command} --backend {backend}"));
        if !is_installed(c"libcuda.so.1") && !is_installed(c"libcuda.so") {
            assert_one_line(&mut collscope(&[], &cuda), "no NVIDIA driver");
        }
        if !is_installed(c"libnccl.so.2") {
            assert_one_line(&mut collscope(&[&standin::folder()], &nccl), "libnccl.so.2");
        }
        assert_one_line(on_standins(&cuda).env("STANDIN_DEVICES", "0"), "CUDA_ERROR_NO_DEVICE");
        assert_one_line(on_standins(&cuda).env("STANDIN_DRIVER_VERSION", "11080"), "CUDA 11.8");
    }
    assert_one_line(&mut on_standins("bench --backend cuda --ranks 9"), "at most 8 ranks");
}

#[test]
fn bench_checks_its_results_with_ranks_as_processes_and_as_threads() {
    for options in [
        "--backend cuda --ranks 2",
        "--backend cuda --ranks 4 --op allgather --algo ring --dtype bf16",
        "--backend nccl --ranks 2 --op alltoall",
    ] {
        let arguments = format!("bench {options} -b 64 -e 128K -f 2048 -n 1 -w 1 --json");
        let result = json(&mut on_standins(&arguments), 0);
        let wrong: Vec<_> =
            result["rows"].as_array().unwrap().iter().map(|row| &row["wrong"]).collect();
        assert_eq!(wrong, [0, 0], "{options}");
    }
}

#[test]
fn nccl_ranks_meet_although_torchrun_has_restarted_only_one_machine() {
    let dir = tempfile::tempdir().unwrap();
    let ranks = ["0", "1"].map(|rank| {
        let mut bench = on_standins("bench --backend nccl -e 8 -n 1 -w 1");
        bench.envs([("RANK", rank), ("TORCHELASTIC_RESTART_COUNT", rank), ("WORLD_SIZE", "2")]);
        bench.envs([("LOCAL_RANK", "0"), ("LOCAL_WORLD_SIZE", "1")]);
        bench.envs([("TORCHELASTIC_RUN_ID", "job"), ("COLLSCOPE_CONNECT_TIMEOUT", "20s")]);
        bench.env("COLLSCOPE_RENDEZVOUS_DIR", dir.path());
        std::thread::spawn(move || finish(&mut bench, 0))
    });
    ranks.into_iter().for_each(|rank| drop(rank.join().unwrap()));
}

#[test]
fn the_demo_records_every_op_and_its_calls_replay() {
    let dir = tempfile::tempdir().unwrap();
    let mut demo = on_standins("demo --backend cuda --ranks 2 --steps 1 --timeout 60s --out");
    finish(demo.arg(dir.path()).env("COLLSCOPE_CALL_LOG", "true"), 0);
    let report = json(on_standins("report --json").arg(dir.path()), 0);
    assert_eq!([&report["ops"], &report["samples"], &report["dropped"]], [80, 80, 0]);
    let replay = json(on_standins("replay --json --backend cuda").arg(dir.path()), 0);
    assert_eq!([&replay["calls"], &replay["wrong"]], [40, 0]);
}

#[test]
fn a_pytorch_job_replays_with_the_ops_that_each_backend_has() {
    let dumps = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../testdata/torch-2.16-gloo/healthy_all_ops/json");
    for (backend, gpus, calls, skipped) in [("cuda", "1", 6, 5), ("nccl", "4", 11, 0)] {
        let mut replay = on_standins(&format!("replay --json --backend {backend}"));
        let replay = json(replay.arg(&dumps).env("STANDIN_DEVICES", gpus), 0);
        assert_eq!([&replay["calls"], &replay["skipped"], &replay["wrong"]], [calls, skipped, 0]);
    }
}

#[test]
fn the_demos_faults_are_diagnosed() {
    let cases = [
        ("mismatch", "60s", "mismatch"),
        ("kill", "60s", "dead_rank"),
        ("skip", "3s", "missing_rank"),
    ];
    for (fault, timeout, verdict) in cases {
        let dir = tempfile::tempdir().unwrap();
        let options =
            format!("--ranks 3 --steps 1 --fault {fault} --fault-rank 1 --timeout {timeout}");
        finish(on_standins(&format!("demo --backend cuda {options} --out")).arg(dir.path()), 1);
        let analysis = json(on_standins("analyze --json").arg(dir.path()), 1);
        assert_eq!(analysis["verdict"], verdict);
        assert_eq!(analysis["culprits"], serde_json::json!([1]));
    }
}
