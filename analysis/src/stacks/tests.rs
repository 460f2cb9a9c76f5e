use collscope_model::job::{CodeAddress, Frame, JobBuilder, Rank, Source, Stacks, Time};

use super::*;

const TORCH: &str = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py";

fn python(function: &str, file: &str, line: u32) -> StackFrame {
    let frame = Frame { function: Some(function.into()), file: file.into(), line };
    StackFrame { frame, address: None }
}

fn native(function: &str, module: &str, line: u32) -> StackFrame {
    let address = CodeAddress { module: module.into(), build_id: "".into(), offset: line.into() };
    StackFrame { address: Some(address.into()), ..python(function, "a.c", line) }
}

fn job(threads: impl Fn(u32) -> Vec<(ThreadRole, Vec<StackFrame>)>, size: u32) -> Job {
    let mut job = JobBuilder::default();
    for number in 0..size {
        let threads = threads(number).into_iter();
        let threads = threads.map(|(role, frames)| Stack { role, thread: None, frames }).collect();
        let stacks = Stacks { taken: Time::from_unix_ns(1).unwrap(), outdated: false, threads };
        job.add_rank(Rank { stacks: Some(stacks), ..Rank::new(number, Source::Collscope) });
    }
    job.finish()
}

fn waiting() -> Vec<StackFrame> {
    vec![python("all_reduce", TORCH, 9), python("main", "train.py", 140)]
}

#[test]
fn the_odd_rank_comes_first_with_the_users_frames_before_the_libraries() {
    let reading = vec![
        native("read", "/lib/libc.so.6", 1),
        native("ffi_call", "/lib/libffi.so.8", 2),
        python("read_shard", "data\x1b.py", 88),
        python("main", "train.py", 138),
    ];
    let own = |rank| vec![(ThreadRole::Main, if rank == 3 { reading.clone() } else { waiting() })];
    assert_eq!(
        group(&job(own, 1024), &[]).to_string(),
        "stacks, the odd ones first:
  rank 3 is in read_shard, data\\u{1b}.py:88
    from main, train.py:138
    library: read, a.c:1
  ranks 0-2,4-1023 are in main, train.py:140
    library: all_reduce, torch/distributed/distributed_c10d.py:9
"
    );
}

#[test]
fn between_two_ranks_the_culprit_is_the_odd_one() {
    let job = job(|rank| vec![(ThreadRole::Main, vec![python("main", "t.py", rank + 1)])], 2);
    assert_eq!(group(&job, &[1]).0[0].ranks, [1]);
}

#[test]
fn ranks_that_spin_in_a_library_or_in_one_function_are_alike() {
    let own = |rank: u32| {
        let mut frames = vec![native("poll", "/lib/libopen-pal.so.40", rank); rank as usize];
        frames.push(native("main", "/app", 30));
        let looping = vec![native("solve", "/app", rank), native("main", "/app", 29)];
        vec![(ThreadRole::Main, if rank < 2 { looping } else { frames })]
    };
    let ranks: Vec<_> = group(&job(own, 5), &[]).0.into_iter().map(|group| group.ranks).collect();
    assert_eq!(ranks, [vec![0, 1], vec![2, 3, 4]]);
}

#[test]
fn only_a_worker_that_runs_the_users_code_is_printed() {
    let own = |rank| {
        let inherited = python("_bootstrap", "/lib/python3.9/multiprocessing/process.py", 3);
        let mut worker = vec![python("_worker_loop", TORCH, 5), inherited, python("m", "t.py", 1)];
        if rank == 1 {
            worker.insert(0, python("read_shard", "data.py", 88));
        }
        vec![(ThreadRole::Main, waiting()), (ThreadRole::Worker, worker)]
    };
    let groups = group(&job(own, 3), &[]);
    let text = groups.to_string();
    assert!(text.contains(":\n  a worker process of rank 1 is in read_shard, data.py:88\n  ranks"));
    assert_eq!((groups.0.len(), text.matches("worker process").count()), (3, 1));
}

#[test]
fn a_workers_line_stands_for_a_rank_that_waits_for_its_loader() {
    let line = |library: &str| {
        let main = vec![python("next", library, 1), python("main", "train.py", 138)];
        let worker = vec![python("read_shard", "data.py", 88)];
        let own = |rank| match rank {
            1 => vec![(ThreadRole::Main, main.clone()), (ThreadRole::Worker, worker.clone())],
            _ => vec![(ThreadRole::Main, waiting())],
        };
        shared_line(&job(own, 3), &[1]).unwrap().to_string()
    };
    assert_eq!(line("/site-packages/torch/utils/data/dataloader.py"), "read_shard, data.py:88");
    assert_eq!(line(TORCH), "main, train.py:138");
}

#[test]
fn the_largest_group_is_printed_however_many_odd_ones_there_are() {
    let job = job(|rank| vec![(ThreadRole::Main, vec![python("f", "t.py", rank.min(20) + 1)])], 99);
    let text = group(&job, &[]).to_string();
    assert!(text.contains("ranks 20-98 are in f, t.py:21\n  and 15 more"), "{text}");
}
