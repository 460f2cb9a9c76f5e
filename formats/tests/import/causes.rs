//! From a console log to the cause of a failure.

use std::path::PathBuf;

use collscope_analysis::diagnosis::diagnose;
use collscope_formats::import::{self, Options};
use collscope_model::Job;
use serde_json::{Value, json};

use crate::support::*;

const CLOSED: &str =
    "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer [10.0.0.1]:70";
const TIMED_OUT: &str =
    "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 8000ms for recv operation to complete";
const OOM: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.";

fn traceback(prefix: &str, error: &str) -> String {
    let lines = [
        "Traceback (most recent call last):",
        "  File \"train.py\", line 9, in main",
        "    step()",
        error,
    ];
    lines.map(|line| format!("{prefix}{line}\n")).concat()
}

fn raises(rank: u32, error: &str) -> String {
    traceback(&format!("[rank{rank}]: "), error)
}

fn all_raise(ranks: impl IntoIterator<Item = u32>, error: &str) -> String {
    ranks.into_iter().map(|rank| raises(rank, error)).collect()
}

/// What torchrun prints when `local` of a node's two workers is the first to end.
fn torchrun(host: &str, base: u32, local: u32, code: i32) -> String {
    let (rank, pid, other) = (base + local, 71 + local, 72 - local);
    format!(
        "Sending process {other} closing signal SIGTERM\n\
         failed (exitcode: {code}) local_rank: {local} (pid: {pid}) of binary: python\n\
         Root Cause (first observed failure):\n[0]:\n  host      : {host}\n  \
         rank      : {rank} (local_rank: {local})\n  exitcode  : {code} (pid: {pid})\n=====\n"
    )
}

fn answer(job: &Job) -> Value {
    serde_json::to_value(diagnose(job)).unwrap()
}

/// The cause's kind and the culprits, and the suspects if there are any.
fn told(job: &Job) -> String {
    let answer = answer(job);
    let (kind, culprits) =
        (answer["cause"]["kind"].as_str().unwrap_or("none"), &answer["culprits"]);
    let suspects = (answer["suspects"] != json!([])).then(|| format!(" or {}", answer["suspects"]));
    format!("{kind} {culprits}{}", suspects.unwrap_or_default())
}

fn tell(log: impl AsRef<[u8]>) -> String {
    told(&Folder::new().file("job.log", log).load())
}

fn cases() -> Vec<(Vec<PathBuf>, Value)> {
    let folders = ["causes-run", "causes-written"].into_iter().flat_map(|suite| list(&data(suite)));
    let case = |folder: PathBuf| {
        let expect: Value =
            serde_json::from_slice(&std::fs::read(folder.join("cause.json")).unwrap()).unwrap();
        let inputs = expect["inputs"].as_array().unwrap().iter();
        (inputs.map(|input| folder.join(input.as_str().unwrap())).collect(), expect)
    };
    folders.map(case).collect()
}

fn blames_an_innocent(answer: &Value, expect: &Value) -> bool {
    let innocent = expect["innocent"].as_array().unwrap();
    answer["culprits"].as_array().unwrap().iter().any(|rank| innocent.contains(rank))
}

fn is_right(answer: &Value, expect: &Value) -> bool {
    // A rank that only its silence gives away may be the sole suspect.
    let by_silence = expect["cause"] == "unknown" && answer["culprits"] == json!([]);
    let named = &answer[if by_silence { "suspects" } else { "culprits" }];
    let evidence = answer["cause"]["evidence"].as_array().map_or(&[][..], Vec::as_slice);
    let is_shown =
        |words: &str| evidence.iter().any(|line| line["text"].as_str().unwrap().contains(words));
    answer["cause"]["kind"] == expect["cause"]
        && (expect["culprits"] == json!([]) || *named == expect["culprits"])
        && expect["evidence"].as_str().is_none_or(is_shown)
        && !blames_an_innocent(answer, expect)
}

#[test]
fn every_case_gets_its_cause() {
    assert!(cases().len() >= 63);
    let wrong = cases().into_iter().filter_map(|(inputs, expect)| {
        let job = import::load(&inputs, &Options::default(), &|_, _| {}).unwrap();
        (!is_right(&answer(&job), &expect))
            .then(|| format!("{inputs:?}: {}\n{}", told(&job), diagnose(&job)))
    });
    assert_eq!(wrong.inspect(|wrong| eprintln!("{wrong}")).count(), 0);
}

#[test]
fn colours_line_ends_time_stamps_and_progress_bars_change_nothing() {
    let disguises: [fn(&str) -> String; 3] = [
        |line| format!("\x1b[31m{line}\x1b[0m\r\n"),
        |line| format!("2026-03-11T17:57:09.855212259Z {line}\n"),
        |line| {
            format!(
                "{}{line}\n",
                if line.starts_with("[rank") { "\r 45%|####5     | 9/20" } else { "" }
            )
        },
    ];
    for (inputs, _) in cases().into_iter().filter(|case| case.0.len() == 1) {
        let log = std::fs::read_to_string(&inputs[0]).unwrap();
        let plain = tell(&log);
        for (index, disguise) in disguises.iter().enumerate() {
            assert_eq!(
                tell(log.lines().map(disguise).collect::<String>()),
                plain,
                "{inputs:?} {index}"
            );
        }
    }
}

#[test]
fn the_text_leads_with_the_rank_and_its_own_words() {
    let path = data("causes-run/exception/job.log");
    let text = diagnose(&load(&path)).to_string().replace(path.to_str().unwrap(), "job.log");
    assert_eq!(
        text,
        "dead_rank: rank 2 (node1, pid 23054) raised an error
  job.log:17: IndexError: Target 17 is out of bounds.
    raised at /job/train.py:55 in main
  as a result, ranks 1,3 lost a connection; rank 0 was stopped by its launcher
next: fix this error; the other ranks' errors will go with it
"
    );
}

#[test]
fn a_hole_in_a_log_does_not_hide_it() {
    assert_eq!(tell("\0\0\0\n".to_owned() + &raises(1, OOM)), "out_of_memory [1]");
}

#[test]
fn text_from_a_log_cannot_steer_the_terminal() {
    let text = diagnose(&load_one(raises(1, "KeyError: a\x07b\u{202e}c\x1b]0;d"))).to_string();
    assert!(text.contains("KeyError: a\\u{7}b\\u{202e}c") && !text.contains('\x1b'), "{text}");
}

#[test]
fn lines_are_numbered_as_in_an_editor_however_much_is_skipped() {
    let noise = "step 1 loss 2.5\r 50%|#####     |\n\n".repeat(20_000);
    let evidence = &answer(&load_one(noise + &raises(1, OOM)))["cause"]["evidence"][0];
    assert_eq!((&evidence["line"], &evidence["rank"]), (&json!(40_004), &json!(1)));
}

#[test]
fn interleaved_tracebacks_keep_their_speakers() {
    let (cause, victim) = (raises(1, "my.pkg.BadBatch: 7"), raises(0, CLOSED));
    let pairs = || victim.lines().zip(cause.lines());
    assert_eq!(
        tell(pairs().map(|(a, b)| format!("{a}\n{b}\n")).collect::<String>()),
        "exception [1]"
    );
    assert_eq!(
        tell(pairs().map(|(a, b)| format!("{a}{b}\n")).collect::<String>()),
        "exception [1]"
    );
}

#[test]
fn each_launcher_names_the_speaker() {
    for prefix in [
        " {}: ",
        "[1,{}]<stderr>:",
        "[{}] ",
        "(VllmWorker rank={} pid=9{}) ",
        "(A pid=9{}) [rank{}]: ",
    ] {
        let says = |rank: u32, error| traceback(&prefix.replace("{}", &rank.to_string()), error);
        assert_eq!(
            tell(says(0, CLOSED) + &says(2, OOM) + &says(1, CLOSED)),
            "out_of_memory [2]",
            "{prefix}"
        );
    }
}

#[test]
fn a_local_rank_is_counted_from_its_nodes_first() {
    let log = traceback("[default1]:", "KeyError: 'a'") + &torchrun("n2", 2, 1, 1);
    assert_eq!(tell(log), "exception [3]");
    let cut = all_raise([8, 9], CLOSED)
        + "failed (exitcode: -11) local_rank: 2 (pid: 7) of binary: python\n";
    assert_eq!(tell(cut), "signal []");
}

#[test]
fn a_task_that_runs_torchrun_is_no_rank() {
    let oom = "slurmstepd: error: Detected 1 oom_kill event in StepId=8.0.\nsrun: error: n2: task 1: Out Of Memory\n";
    assert_eq!(
        tell(torchrun("n2", 2, 1, -9) + &all_raise([0, 1], CLOSED) + oom),
        "host_out_of_memory [3]"
    );
}

#[test]
fn a_place_in_a_subgroup_is_no_rank() {
    let log =
        raises(4, "RuntimeError: [Rank 0]: Rank 1 failed to pass monitoredBarrier in 3000 ms");
    assert_eq!(tell(log), "unknown []");
}

#[test]
fn pods_with_the_same_pids_are_kept_apart() {
    let folder = Folder::new();
    folder.file("pod-a.log", all_raise([0, 1], CLOSED) + &torchrun("a", 0, 0, 1));
    folder.file("pod-b.log", torchrun("b", 2, 1, -9));
    assert_eq!(told(&folder.load()), "signal [3]");
    assert_eq!(answer(&folder.load())["culprit_hosts"], json!(["b"]));
}

#[test]
fn a_file_named_for_a_rank_speaks_for_it() {
    let folder = Folder::new();
    for (rank, error) in [CLOSED, "KeyError: 'a'", CLOSED].into_iter().enumerate() {
        folder.file(&format!("rank{rank}.err"), traceback("", error));
    }
    folder.file("train.py", "raise RuntimeError('CUDA out of memory')\n");
    assert_eq!(told(&folder.load()), "exception [1]");
}

#[test]
fn the_first_exit_is_only_a_suspect_when_tracebacks_have_no_rank() {
    let log = traceback("", "KeyError: 'a'") + &traceback("", CLOSED) + &torchrun("n1", 0, 0, 1);
    assert_eq!(tell(log), "exception [] or [0]");
}

#[test]
fn an_error_after_a_timeout_is_a_victims() {
    assert_eq!(tell(all_raise([0, 1, 3], TIMED_OUT) + &raises(1, OOM)), "unknown [] or [2]");
    let chained = "\nDuring handling of the above exception, another exception occurred:\n\n";
    assert_eq!(
        tell(traceback("", CLOSED) + chained + &traceback("", "KeyError: 'a'")),
        "unknown []"
    );
}

#[test]
fn one_error_on_most_ranks_blames_none_unless_others_waited() {
    assert_eq!(tell(all_raise([0, 1, 3], OOM)), "out_of_memory []");
    assert_eq!(tell(all_raise([0, 1, 3], OOM) + &raises(2, CLOSED)), "out_of_memory [0,1,3]");
}

#[test]
fn a_failure_before_the_time_limit_is_the_cause() {
    let limit = "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2025-03-30T23:58:00 DUE TO TIME LIMIT ***\n";
    assert_eq!(tell(raises(1, OOM) + limit), "out_of_memory [1]");
    assert_eq!(
        tell(limit.to_owned() + &raises(1, "OSError: interrupted") + &torchrun("n1", 0, 1, -9)),
        "scheduler []"
    );
}

#[test]
fn ray_names_the_worker_behind_a_drivers_traceback() {
    let log = init_line(41, 0, 2, 7)
        + &init_line(41, 1, 2, 7)
        + &traceback(
            "",
            "ray.exceptions.RayTaskError(KeyError): ray::Worker.step() (pid=42, ip=10.0.0.2, repr=<W>)",
        )
        + "  File \"worker.py\", line 3, in step\n    batch['a']\nKeyError: 'a'\n";
    assert_eq!(tell(log), "exception [1]");
}

#[test]
fn of_two_attempts_the_later_is_explained_and_the_first_is_named() {
    let banner = "Setting OMP_NUM_THREADS environment variable for each process to be 1\n";
    let attempt =
        |rank, error| banner.to_owned() + &raises(rank, error) + &torchrun("n1", 0, rank, 1);
    let job = load_one(attempt(0, "KeyError: 'a'") + &attempt(1, OOM));
    assert_eq!(told(&job), "out_of_memory [1]");
    assert_warns(&job, &["The first attempt failed at line 5: KeyError"]);
}

#[test]
fn a_log_with_no_cause_says_what_to_record() {
    let folder = Folder::new();
    let text =
        diagnose(&folder.file("job.out", "step 1 loss 2.5\nstep 2 loss 2.4\n").load()).to_string();
    assert!(
        text.starts_with("inconclusive: the log shows no failure")
            && text.contains("collscope run"),
        "{text}"
    );
}

#[test]
fn a_log_and_dumps_give_one_verdict() {
    let folder = Folder::new();
    folder.copy("torch-2.16-gloo/wrapped/pickle", |rank| format!("trace_{rank}"));
    assert_eq!(verdict(&folder.load()), "missing_rank [1]");
    folder.file("job.log", all_raise([0, 2], TIMED_OUT));
    assert_eq!(
        (verdict(&folder.load()), told(&folder.load())),
        ("missing_rank [1]".into(), "unknown [1]".into())
    );
    folder.file("job.log", raises(1, OOM) + &all_raise([0, 2], TIMED_OUT));
    assert_eq!(
        (verdict(&folder.load()), told(&folder.load())),
        ("dead_rank [1]".into(), "out_of_memory [1]".into())
    );
    folder.file("job.log", torchrun("n1", 0, 1, -9));
    assert_eq!(
        (verdict(&folder.load()), told(&folder.load())),
        ("dead_rank [1]".into(), "signal [1]".into())
    );
    // The dumps name the rank that the log cannot.
    folder.file("job.log", traceback("", OOM) + &all_raise([0, 2], TIMED_OUT));
    assert_eq!(told(&folder.load()), "out_of_memory [1]");
}

#[test]
fn the_kernels_log_names_a_gpu_by_its_address() {
    let folder = Folder::new();
    let inits: String = (0..3).map(|rank| init_line(41, rank, 3, 7)).collect();
    folder.file("job.log", inits + &all_raise([0, 1], TIMED_OUT));
    folder.file(
        "messages",
        "Mar  9 01:33:03 h kernel: [31.6] NVRM: Xid (PCI:0000:02:00): 79, pid='<unknown>'\n",
    );
    assert_eq!(told(&folder.load()), "gpu_error [2]");
}

#[test]
fn a_hardware_error_outranks_the_failed_kernels_of_its_peers() {
    let log = raises(0, "RuntimeError: CUDA error: unspecified launch failure")
        + &raises(1, "RuntimeError: CUDA error: uncorrectable ECC error encountered");
    assert_eq!(tell(log), "gpu_error [1] or [0]");
}

#[test]
fn ranks_whose_lines_ray_hid_are_not_taken_for_silent_or_sound() {
    let hidden = |error: &str| format!("{error} [repeated 2x across cluster]");
    assert_eq!(tell(all_raise([0, 3], TIMED_OUT) + &raises(2, &hidden(TIMED_OUT))), "unknown []");
    assert_eq!(tell(raises(3, &hidden(OOM))), "out_of_memory []");
}

#[test]
fn a_warning_of_a_lost_store_is_a_failure_only_if_it_goes_on() {
    let line = "[rank1]:[W612 10:00:00.1 ProcessGroupNCCL.cpp:1] Failed to check the \"should dump\" flag on TCPStore\n";
    assert_eq!([tell(line), tell(line.repeat(30))], ["none []", "unknown [] or [0]"]);
}

#[test]
fn a_traceback_in_a_box_is_read_and_its_source_is_not() {
    let log = "2: ╭──── Traceback (most recent call last) ────╮\n2: │ /srv/train.py:8 in main   │\n\
        2: │ ❱ 8 │ if 'CUDA out of memory' in str(e): │\n2: ╰────╯\n2: BadBatch: 7\n";
    assert_eq!(tell(log), "exception [2]");
}

#[test]
fn a_program_that_logs_the_jobs_output_hides_no_error() {
    assert_eq!(tell(traceback("INFO:runner:[rank1]: ", OOM)), "out_of_memory [1]");
}

#[test]
fn a_traceback_is_harmless_once_the_program_has_printed_much_more() {
    let caught = traceback("", "ImportError: no fused kernels");
    assert_eq!(
        [tell(&caught), tell(caught + &"[7/90] 2.31\n".repeat(30))],
        ["exception []", "none []"]
    );
}

#[test]
fn a_launchers_own_error_is_no_cause() {
    let log = torchrun("n1", 0, 1, 3) + &traceback("", "RuntimeError: the job failed");
    assert_eq!(tell(log), "unknown [1]");
}

#[test]
fn an_error_without_a_rank_makes_a_suspect_of_the_rank_that_never_waited() {
    let error = traceback("", "KeyError: 'label'");
    assert_eq!(tell(error.clone() + &all_raise([0, 1, 3], TIMED_OUT)), "exception [] or [2]");
    assert_eq!(tell(error + &all_raise([0, 7], TIMED_OUT)), "exception []");
}
