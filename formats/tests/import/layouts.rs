//! Finding files, telling ranks and runs apart, and combining kinds of file.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};

use collscope_formats::import::{self, Error, Options};
use collscope_model::job::Source;

use crate::support::*;

const SKIP: &str = "torch-2.16-gloo/skip/pickle";

#[test]
fn the_rank_is_found_wherever_the_path_has_it() {
    let layouts: [fn(usize) -> String; 9] = [
        |rank| format!("_dump_{rank}"),
        |rank| format!("trace_{rank:04}.pkl"),
        |rank| format!("node{}/trace_{rank}", rank / 2),
        |rank| format!("rank{rank}_node{}_pid{}", rank / 2, 4000 + rank),
        |rank| format!("trace_{rank}_node{}", rank / 2),
        |rank| format!("gpu-{}_trace_{rank}", ["a", "b"][rank / 2]),
        |rank| format!("attempt_1/{rank}/trace.pickle"),
        |rank| format!("rank_{rank}/trace_v2"),
        |rank| format!("node{}/local_rank_{}_global_{rank}", rank / 2, rank % 2),
    ];
    for layout in layouts {
        let job = Folder::new().copy(SKIP, layout).load();
        assert_eq!(verdict(&job), "missing_rank [2]", "{}", layout(3));
        assert_eq!((job.ranks().len(), job.warnings()), (4, &[][..]), "{}", layout(3));
    }
}

#[test]
fn content_gives_the_rank_when_the_name_does_not() {
    let name = |rank: usize| ["d", "c", "b", "a"][rank].to_owned();
    let job = Folder::new().copy("torch-2.16-gloo/p2p_stall/pickle", name).load();
    assert_eq!(verdict(&job), "missing_rank [1]");

    let job = Folder::new().copy(SKIP, name).load();
    assert!(job.ranks().iter().all(|rank| !rank.identified));
    assert_warns(&job, &["cannot tell which rank"]);
}

#[test]
fn unrelated_files_pipes_and_link_loops_are_passed_over() {
    let folder = Folder::new();
    folder.copy(SKIP, |rank| format!("dumps/trace_{rank}"));
    folder.file("notes.txt", "NCCL hung again").file("config.json", r#"{"version": 1}"#);
    folder.file("model.pkl", b"\x80\x02cos\nsystem\n.").file("weights.bin", [0; 4096]);
    symlink(folder.path(), folder.path().join("dumps/up")).unwrap();
    symlink("dumps", folder.path().join("latest")).unwrap();
    symlink("gone", folder.path().join("dangling")).unwrap();
    assert!(Command::new("mkfifo").arg(folder.path().join("0.pipe")).status().unwrap().success());
    let job = folder.load();
    assert_eq!((job.ranks().len(), job.warnings()), (4, &[][..]));
}

#[test]
fn nothing_usable_says_what_was_looked_for() {
    let folder = Folder::new();
    let message = try_load(folder.file("notes.txt", "hello").path()).unwrap_err().to_string();
    for words in ["1 file", "Flight Recorder", "NCCL_DEBUG", "RCCL", "Watchdog", "COLLSCOPE_DIR"] {
        assert!(message.contains(words), "{message}");
    }
    assert!(matches!(try_load(&folder.path().join("absent")), Err(Error::Unreadable { .. })));
}

#[test]
fn progress_reaches_the_total() {
    let (most, total) = (AtomicU64::new(0), AtomicU64::new(0));
    let progress = |done, all| {
        most.fetch_max(done, Ordering::Relaxed);
        total.store(all, Ordering::Relaxed);
    };
    import::load(&[data(SKIP), data(SKIP)], &Options::default(), &progress).unwrap();
    assert_eq!((most.into_inner(), total.into_inner()), (6355, 6355));
}

/// A dump of one op, made `hours` into the day.
fn dump_at(hours: u64, name: &str) -> String {
    let mut entries = [entry(0, name, (1, 0), "completed")];
    entries[0]["time_created_ns"] = (1_700_000_000_000_000_000 + hours * 3_600_000_000_000).into();
    dump(&entries).to_string()
}

#[test]
fn of_several_runs_of_dumps_the_newest_is_used() {
    let folder = Folder::new();
    for rank in 0..2 {
        folder.file(&format!("a/node{rank}/trace_{rank}"), dump_at(2, "broadcast"));
        folder.file(&format!("b/node{rank}/trace_{rank}"), dump_at(1, "all_reduce"));
    }
    let job = folder.load();
    assert_eq!(all_ops(&job), [["0 broadcast#0 8 f32 done"]; 2]);
    assert_warns(&job, &["1 older run", "b/node0/trace_0"]);

    // An older run's file must not stand in for one that the newest run lacks.
    std::fs::remove_file(folder.path().join("a/node1/trace_1")).unwrap();
    assert_eq!(folder.load().ranks().len(), 1);
}

#[test]
fn a_leftover_dump_is_told_from_a_skewed_clock() {
    let folder = Folder::new();
    folder.file("trace_0", dump_at(30, "all_reduce")).file("trace_1", dump_at(1, "all_reduce"));
    assert_eq!(folder.load().ranks().len(), 2);
    let job = folder.make_a_day_old("trace_1").load();
    assert_eq!(job.ranks().len(), 1);
    assert_warns(&job, &["1 older run", "trace_1"]);
}

#[test]
fn of_two_dumps_of_one_process_the_later_is_used() {
    let entries = [0, 1].map(|n| entry(n, "all_reduce", (n + 1, 0), "completed"));
    let folder = Folder::new();
    folder.file("late/trace_0", dump(&entries).to_string());
    let job = folder.file("soon/trace_0", dump(&entries[..1]).to_string()).load();
    assert_eq!((job.records(), job.warnings()), (2, &[][..]));
}

#[test]
fn of_several_runs_in_logs_the_newest_is_used() {
    let (old, new) = (nccl_log(100, 0xa, &[3, 2, 3]), nccl_log(200, 0xb, &[4, 5, 5]));
    let restarted = load_one(old.clone() + &new);
    let folder = Folder::new();
    let apart = folder.file("z.out", &old).make_a_day_old("z.out").file("a.out", &new).load();
    // In a container, a restarted job gets the same pids.
    let start =
        (100..103).map(|pid| format!("h:{pid}:{pid} [0] NCCL INFO Bootstrap : Using eth0\n"));
    let same_pids = load_one(old + &start.collect::<String>() + &nccl_log(100, 0xb, &[4, 5, 5]));
    for job in [restarted, apart, same_pids] {
        assert_eq!((job.records(), verdict(&job)), (14, "missing_rank [0]".into()));
        assert_warns(&job, &["newest run", "1 older run"]);
    }
}

#[test]
fn a_log_may_be_split_by_process_or_rotated() {
    let log = nccl_log(100, 0xa, &[3, 2, 3]);
    let by_process = Folder::new();
    for pid in 100..103 {
        let own = log.split_inclusive('\n').filter(|line| line.starts_with(&format!("h:{pid}")));
        by_process.file(&format!("nccl.h.{pid}.log"), own.collect::<String>());
    }
    let lines: Vec<&str> = log.split_inclusive('\n').collect();
    let rotated = Folder::new();
    rotated
        .file("job.log.1.gz", gzip(lines[..7].concat().as_bytes()))
        .file("job.log", lines[7..].concat());
    for job in [by_process.load(), rotated.load()] {
        assert_eq!((all_ops(&job), job.warnings()), (all_ops(&load_one(&log)), &[][..]));
    }
}

#[test]
fn logs_beside_dumps_add_hosts_timeouts_and_ranks() {
    let mut waiting = dump(&[entry(0, "all_reduce", (1, 0), "scheduled")]);
    waiting["pg_config"]["0"]["ranks"] = "[0, 1, 2]".into();
    let mut log = nccl_log(100, 0xa, &[0, 0, 0]);
    log.extend((0..3).map(|r| {
        timeout_lines(r, "1206 18:44", 1, if r == 2 { "BROADCAST" } else { "ALLREDUCE" }, 8)
    }));
    let folder = Folder::new();
    folder.file("trace_0", waiting.to_string()).file("trace_1", waiting.to_string());
    let job = folder.file("job.log", log).load();
    assert_eq!(ops(&job, 0), ["0 allreduce#0 8 f32 timeout"]);
    assert_eq!(job.rank(2).unwrap().source, Source::TorchWatchdog);
    assert_eq!((job.ranks()[1].host.as_deref(), job.ranks()[1].pid), (Some("h"), Some(101)));
    assert_eq!((verdict(&job), job.warnings()), ("mismatch [2]".into(), &[][..]));
}

#[test]
fn an_old_log_does_not_change_the_dumps_beside_it() {
    let folder = Folder::new();
    folder.copy(SKIP, |rank| format!("trace_{rank}"));
    folder.file("old.log", timeout_lines(2, "1206 18:44", 900, "ALLREDUCE", 8));
    let job = folder.make_a_day_old("old.log").load();
    assert_eq!(all_ops(&job), all_ops(&load(&data(SKIP))));
    assert_warns(&job, &["old.log", "1 older run"]);
}

#[test]
fn watchdog_lines_mark_the_call_in_nccls_lines() {
    let mut log = nccl_log(100, 0xa, &[2, 2]);
    log.extend((0..2).map(|rank| timeout_lines(rank, "1206 18:44", 2, "ALLREDUCE", 101)));
    let job = load_one(log);
    assert_eq!(
        ops(&job, 1),
        ["0xa allreduce#0 100 f32 sum done", "0xa allreduce#1 101 f32 sum timeout"]
    );
    assert_eq!(verdict(&job), "all_stuck []");
}

#[test]
fn a_log_that_is_newest_first_or_there_twice_reads_as_the_clean_one() {
    for case in ["nccl_short_rank", "nccl_size_mismatch", "nccl_clean_exit", "watchdog_op_mismatch"]
    {
        let log = text(&format!("logs-synthetic/{case}/plain.log"));
        let lines = || log.split_inclusive('\n');
        let clean = load_one(&log);
        for (form, text) in [
            ("backwards", lines().rev().collect()),
            ("twice", log.repeat(2)),
            ("each line twice", lines().flat_map(|line| [line, line]).collect()),
        ] {
            let job = load_one(text);
            assert_eq!(
                (all_ops(&job), verdict(&job)),
                (all_ops(&clean), verdict(&clean)),
                "{case} {form}"
            );
        }
    }
}

#[test]
fn a_log_with_only_some_lines_twice_says_so_and_blames_nobody() {
    let log = nccl_log(100, 0xa, &[3, 3, 3]);
    let again: String = log.split_inclusive('\n').take(7).collect();
    let job = load_one(log + &again);
    assert_eq!(verdict(&job), "inconclusive []");
    assert_warns(&job, &["twice"]);
}
