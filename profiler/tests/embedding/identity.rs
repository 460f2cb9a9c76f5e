//! Ranks and runs are told from what the files hold.

use collscope_profiler::CommInfo;

use crate::child::Child;
use crate::support::*;

fn ranks_and_ops(dir: &std::path::Path) -> Vec<(u32, usize)> {
    load(dir).ranks().iter().map(|rank| (rank.rank, rank.ops.len())).collect()
}

#[test]
fn threads_of_one_process_are_ranks_with_their_own_sub_communicators() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[]);
    std::thread::scope(|scope| {
        for rank in 0..4 {
            let profiler = &profiler;
            scope.spawn(move || {
                let world = profiler.communicator(CommInfo::new("nccl", 1, rank, 4)).register();
                let pair = profiler
                    .communicator(CommInfo::new("nccl", 2 + u64::from(rank % 2), rank / 2, 2))
                    .register();
                run_ops(&world, 1);
                run_ops(&pair, rank.into());
            });
        }
    });
    assert_eq!(ranks_and_ops(dir.path()), [(0, 1), (1, 2), (2, 3), (3, 4)]);
    let job = load(dir.path());
    assert_eq!(
        job.comms().iter().find(|comm| &*comm.id == "0x3").unwrap().ranks,
        [Some(1), Some(3)]
    );
}

#[test]
fn two_profilers_in_one_process_are_one_rank() {
    let dir = folder();
    let comms = ["nccl", "mccl"]
        .map(|name| in_dir(dir.path(), &[]).communicator(CommInfo::new(name, 1, 1, 2)).register());
    [0, 1, 1, 0].into_iter().for_each(|index| run_ops(&comms[index], 1));
    let job = load(dir.path());
    let rank = &job.ranks()[0];
    let libraries: Vec<_> =
        rank.ops.iter().map(|op| &*job.comm(rank.member_of(op).comm).library).collect();
    assert_eq!(
        (job.ranks().len(), rank.rank, libraries),
        (1, 1, vec!["nccl", "mccl", "mccl", "nccl"])
    );
}

#[test]
fn members_name_a_rank_that_left_no_record_and_an_id_may_be_used_again() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[]);
    for _ in 0..2 {
        run_ops(
            &profiler.communicator(CommInfo::new("nccl", 1, 1, 2).members(&[40, 48])).register(),
            1,
        );
    }
    let job = load(dir.path());
    assert_eq!(job.comms().iter().map(|comm| &*comm.id).collect::<Vec<_>>(), ["0x1", "0x1#2"]);
    assert_eq!((job.ranks()[0].rank, &job.comms()[0].ranks[..]), (48, &[Some(40), Some(48)][..]));
}

#[test]
fn the_launchers_rank_is_used_unless_several_processes_inherited_it() {
    for (launched, expected) in [(["6", "2"], [(2, 2), (6, 1)]), (["0", "0"], [(0, 1), (1, 2)])] {
        let dir = folder();
        let start = |(place, ops), rank| {
            let launcher =
                [("COLLSCOPE_RANK", rank), ("COLLSCOPE_WORLD_SIZE", "8"), ("COLLSCOPE_JOB", "job")];
            Child::start(
                "idle",
                dir.path(),
                &[&launcher[..], &[("PLACE", place), ("SIZE", "2"), ("OPS", ops)]].concat(),
            )
        };
        let _children = [start(("0", "1"), launched[0]), start(("1", "2"), launched[1])];
        assert_eq!(ranks_and_ops(dir.path()), expected);
    }
}

#[test]
fn a_rank_that_only_the_older_run_had_does_not_join_the_newer() {
    for run_id in ["", "same"] {
        let dir = folder();
        let run = |place, ops| {
            Child::start(
                "idle",
                dir.path(),
                &[("PLACE", place), ("OPS", ops), ("COLLSCOPE_RUN_ID", run_id)],
            )
        };
        let started = std::time::Instant::now();
        drop([run("0", "1"), run("1", "1")]);
        std::thread::sleep(started.elapsed());
        run("0", "7").finish();
        let newest = ranks_and_ops(dir.path());
        assert_eq!(newest, [(0, 7)]);
    }
}

#[test]
fn jobs_that_share_no_communicator_are_different_runs() {
    let dir = folder();
    let run =
        |id, place| Child::start("idle", dir.path(), &[("ID", id), ("PLACE", place), ("OPS", id)]);
    let _children = [run("1", "0"), run("2", "1"), run("1", "2"), run("2", "3")];
    assert_eq!(ranks_and_ops(dir.path()), [(1, 2), (3, 2)]);
}

#[test]
fn a_later_rank_that_made_no_communicator_is_mentioned() {
    let dir = folder();
    let launcher = [("COLLSCOPE_RANK", "0"), ("COLLSCOPE_WORLD_SIZE", "4")];
    Child::start("idle", dir.path(), &launcher).finish();
    assert_eq!(load(dir.path()).warnings(), [""; 0]);
    Child::start("unconnected", dir.path(), &launcher).finish();
    let job = load(dir.path());
    assert!(job.warnings()[0].contains("made no communicator"), "{:?}", job.warnings());
    assert_eq!(job.records(), 5);
}
