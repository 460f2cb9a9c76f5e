//! Jobs whose ranks' calls end unevenly, as `analyze` and `replay` see them.

use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{mem, thread};

use collscope_algos::{Call, Comm, InPlace};
use collscope_model::{DType, OpKind, WorkResult};
use collscope_profiler::{CommInfo, Communicator, Label, Op, Profiler};
use serde_json::{Value, json};

use crate::{Folder, assert_has, figures};

const BRIEF: Duration = Duration::from_millis(400);

fn three_ranks(profiler: &Profiler) -> [Communicator; 3] {
    [0, 1, 2].map(|rank| profiler.communicator(CommInfo::new("nccl", 1, rank, 3)).register())
}

#[track_caller]
fn assert_blames(json: &Value, verdict: &str, rank: u32) {
    assert_eq!((&json["verdict"], &json["culprits"]), (&json!(verdict), &json!([rank])), "{json}");
}

#[test]
fn a_job_that_is_caught_between_calls_replays_what_all_ranks_have() {
    let folder = Folder::new();
    let profiler = folder.profiler();
    let comms = three_ranks(&profiler);
    for comm in &comms {
        (0..5).for_each(|_| _ = comm.begin(Op::barrier()).finish());
    }
    comms[1..].iter().for_each(|comm| mem::forget(comm.begin(Op::barrier())));
    // A dump stands still, so the test's own speed does not turn this into a hang.
    std::fs::rename(profiler.dump().unwrap(), folder.path("caught.dump")).unwrap();
    assert_eq!(figures(&folder.json("replay caught.dump", 0)), [5, 1, 0]);
}

#[test]
fn a_job_that_is_interrupted_replays() {
    let folder = Folder::new();
    for attempt in 0..3 {
        let mut demo =
            folder.command(&format!("demo --steps 1000000 --timeout 1m --out {attempt}"));
        let mut demo = demo.env("COLLSCOPE_CALL_LOG", "true").spawn().unwrap();
        let ops = || {
            let output = folder.command(&format!("report {attempt} --json")).output().unwrap();
            serde_json::from_slice::<Value>(&output.stdout).ok()?["ops"].as_u64()
        };
        while ops() < Some(400) {
            thread::sleep(Duration::from_millis(20));
        }
        // SAFETY: it signals a child that has not been waited for.
        unsafe { libc::kill(demo.id() as i32, libc::SIGINT) };
        demo.wait().unwrap();
        assert_eq!(folder.json(&format!("replay {attempt} --check"), 0)["verdict"], "healthy");
    }
}

#[test]
fn calls_that_follow_a_timeout_put_no_blame_on_the_ranks_that_waited() {
    let (folder, given_up) = (Folder::new(), Barrier::new(3));
    folder.record(3, |world| {
        world.barrier().unwrap();
        let barrier = || world.run(Call::barrier().timeout(BRIEF));
        if world.rank() != 1 {
            barrier().unwrap_err();
        }
        given_up.wait();
        // Rank 1 comes at last, and rank 2 tries twice more.
        (0..world.rank()).for_each(|_| _ = barrier().unwrap_err());
    });
    assert_blames(&folder.json("replay job --check", 1), "missing_rank", 1);
    folder.run("replay job --reproduce --timeout 400ms --out again", 1);
    assert_blames(&folder.json("analyze again", 1), "missing_rank", 1);
}

#[test]
fn ranks_that_reach_a_call_after_it_has_failed_with_an_error_still_made_it() {
    for verdict in ["mismatch", "missing_rank"] {
        let (folder, failed) = (Folder::new(), Barrier::new(4));
        folder.record(4, |world| {
            world.barrier().unwrap();
            let (rank, count) = (world.rank(), if world.rank() == 0 { 1 } else { 2 });
            let call = || world.broadcast(InPlace, &mut vec![0u8; count], 0).unwrap_err();
            if rank == 0 && verdict == "missing_rank" {
                drop(world);
                failed.wait();
            } else if rank < 2 {
                call();
                failed.wait();
            } else {
                failed.wait();
                // The second is a retry, which says nothing of the fault.
                (1..rank).for_each(|_| _ = call());
            }
        });
        let check = folder.json("replay job --check", 1);
        assert_blames(&check, verdict, 0);
        assert_eq!(check["findings"].as_array().unwrap().len(), 1, "{check}");
        folder.run("replay job --reproduce --timeout 400ms --out again", 1);
        assert_blames(&folder.json("analyze again", 1), verdict, 0);
    }
}

#[test]
fn a_call_of_no_known_kind_that_follows_a_failure_is_listed_by_its_own_name() {
    let folder = Folder::new();
    let profiler = folder.profiler();
    let comms = three_ranks(&profiler);
    comms.iter().for_each(|comm| _ = comm.begin(Op::barrier()).finish());
    for op in [0, 2].map(|rank| comms[rank].begin(Op::barrier())) {
        op.fail_with(WorkResult::Timeout, 0, "gave up");
    }
    comms[2].begin(Op::new(OpKind::Other, 0, DType::U8).tag(Label::new("shrink"))).finish();
    drop((comms, profiler));
    let replay = folder.json("replay job --check", 1);
    assert_eq!(replay["skips"][1]["op"], "shrink", "{replay}");
    assert_has(&replay["skips"][1]["reason"], "after the job's first failure");
}

#[test]
fn a_call_that_all_ranks_refused_is_no_fault() {
    let folder = Folder::new();
    folder.record(3, |world| {
        world.broadcast(InPlace, &mut [0u8], 99).unwrap_err();
        world.barrier().unwrap();
        world.broadcast(InPlace, &mut [0u8], 99).unwrap_err();
    });
    assert_eq!(folder.json("analyze job", 0)["verdict"], "healthy");
    assert_eq!(figures(&folder.json("replay job", 0)), [1, 2, 0]);
}

#[test]
fn a_call_that_one_rank_refused_is_a_mismatch() {
    let folder = Folder::new();
    folder.record(3, |world| {
        world.broadcast(InPlace, &mut [0u8], if world.rank() == 1 { 99 } else { 0 }).unwrap_err();
    });
    assert_blames(&folder.json("analyze job", 1), "mismatch", 1);
}

#[test]
fn a_rank_that_stays_away_from_a_split_is_named_while_the_others_wait_and_afterwards() {
    let folder = Folder::new();
    folder.record(3, |world| {
        world.split("first", Some(0), 0).unwrap();
        if world.rank() != 1 {
            world.split("second", Some(0), 0).unwrap_err();
            return;
        }
        let start = Instant::now();
        while folder.command("analyze job").output().unwrap().status.code() != Some(1) {
            assert!(start.elapsed() < Duration::from_secs(60));
            thread::sleep(Duration::from_millis(100));
        }
        let live = folder.json("analyze job", 1);
        assert_blames(&live, "missing_rank", 1);
        assert_has(&live["findings"][0]["summary"], "never issued split");
    });
    assert_blames(&folder.json("analyze job", 1), "missing_rank", 1);
}

#[test]
fn a_restart_that_cannot_connect_is_the_newest_run() {
    let folder = Folder::new();
    folder.run("demo --ranks 3 --steps 1 --timeout 1m --out job", 0);
    let profiler = folder.profiler();
    let place = folder.path("restart").display().to_string();
    let builder = Comm::builder().profiler(&profiler).connect_timeout(BRIEF).rendezvous(place);
    thread::scope(|scope| {
        for rank in 0..2 {
            let builder = builder.clone().rank(rank, 3);
            scope.spawn(|| builder.connect().unwrap_err());
        }
    });
    drop((builder, profiler));
    let json = folder.json("analyze job", 1);
    assert_blames(&json, "dead_rank", 2);
    assert_has(&json["warnings"], "1 older run");
    assert_eq!(json["findings"][0]["comm_name"], "world");
}
