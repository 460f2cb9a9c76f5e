//! Dumps on request, and the control file.

use collscope_profiler::CommInfo;
use collscope_record::control::{Control, Start};

use crate::child::Child;
use crate::support::*;

#[test]
fn the_template_can_change_and_its_folders_are_created() {
    let dir = folder();
    let profiler = in_memory(&[("dump_file", &format!("{}/first", dir.path().display()))]);
    let comm = profiler.communicator(CommInfo::new("nccl", 1, 0, 2).global_rank(17)).register();
    run_ops(&comm, 2);
    assert_eq!(profiler.dump().unwrap(), dir.path().join("first"));
    assert!(profiler.set_dump_file("{rnak}").unwrap_err().to_string().contains("rnak"));
    profiler
        .set_dump_file(&format!("{}/a/{{host}}/r{{rank}}-{{pid}}", dir.path().display()))
        .unwrap();
    run_ops(&comm, 1);
    let path = profiler.dump().unwrap();
    let job = read(std::slice::from_ref(&path));
    let host = job.ranks()[0].host.as_deref().unwrap();
    assert_eq!(path, dir.path().join(format!("a/{host}/r17-{}", std::process::id())));
    assert_eq!(
        (job.records(), job.ranks()[0].rank, job.ranks()[0].members[0].samples.len()),
        (3, 17, 3)
    );
    assert_eq!(path.parent().unwrap().read_dir().unwrap().count(), 1);
    wait_for_log(&format!("rank 17 dumped its record to {}", path.display()));
}

#[test]
fn the_first_and_the_latest_dumps_are_kept() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("max_dumps", "3")]);
    let paths: Vec<_> = (0..6).map(|_| profiler.dump().unwrap()).collect();
    assert_eq!(files(dir.path(), "dump"), [0, 4, 5].map(|index| paths[index].clone()));
}

#[test]
fn without_a_dir_a_dump_goes_to_the_cache_folder() {
    let home = folder();
    let vars = [
        ("COLLSCOPE_DIR", ""),
        ("HOME", home.path().to_str().unwrap()),
        ("COLLSCOPE_TIMEOUT", "50ms"),
        ("OPS", "0"),
    ];
    let _child = Child::start("stuck", home.path(), &vars);
    wait_until("it has dumped", || files(&home.path().join(".cache/collscope"), "dump").len() == 1);
}

#[test]
fn a_write_to_the_pipe_dumps_and_the_job_goes_on() {
    let dir = folder();
    let stem = dir.path().join("pipes/dump-");
    let child = Child::start(
        "idle",
        dir.path(),
        &[("COLLSCOPE_DUMP_PIPE", stem.to_str().unwrap()), ("PLACE", "2")],
    );
    let pipe = dir.path().join("pipes/dump-2.pipe");
    for dumps in 1..=2 {
        std::fs::write(&pipe, "now\n").unwrap();
        wait_until("it has dumped", || files(dir.path(), "dump").len() == dumps);
    }
    assert!(child.finish().0.success() && !pipe.exists());
}

#[test]
fn the_log_says_why_the_pipe_is_off() {
    let dir = folder();
    std::fs::write(dir.path().join("taken0.pipe"), "mine").unwrap();
    drop(comm(&in_memory(&[("dump_pipe", dir.path().join("taken").to_str().unwrap())])));
    assert!(
        wait_for_log("taken0.pipe").ends_with("is off: something that is not a pipe has that name")
    );
    assert_eq!(std::fs::read_to_string(dir.path().join("taken0.pipe")).unwrap(), "mine");
}

#[test]
fn a_weight_changes_at_the_stated_count_and_an_earlier_runs_requests_are_ignored() {
    let dir = folder();
    let stale = |control: &mut Control| {
        control.request_weight(None, 0, vec![]);
        control.request_dump(true);
    };
    Control::update(dir.path(), stale).unwrap();
    let profiler = in_dir(dir.path(), &[]);
    let [nccl, mccl] =
        ["nccl", "mccl"].map(|name| profiler.communicator(CommInfo::new(name, 1, 0, 2)).register());
    let from = [("nccl", 9000), ("mccl", 300)].map(|(name, count)| Start {
        library: collscope_profiler::library_key(name),
        id: 1,
        counts: [count, 0],
    });
    Control::update(dir.path(), |control| control.request_weight(Some("MCCL"), 50, from.into()))
        .unwrap();
    wait_until("it has the change", || mccl.weight_at(300) == 50);
    let later = profiler.communicator(CommInfo::new("mccl", 2, 0, 2)).register();
    assert_eq!([mccl.weight_at(299), nccl.weight_at(300), later.weight_at(0)], [1, 1, 50]);
    assert_eq!(files(dir.path(), "dump").len(), 0);
}

#[test]
fn snapshots_follow_a_running_job_at_their_interval() {
    let dir = folder();
    let vars = [("COLLSCOPE_RECORD_MODE", "snapshot"), ("COLLSCOPE_SNAPSHOT_INTERVAL", "100ms")];
    let _child = Child::start("paced", dir.path(), &vars);
    let mut seen = std::collections::BTreeSet::new();
    wait_until("three snapshots were seen", || {
        let job = load(dir.path());
        assert_eq!(job.warnings(), [""; 0]);
        seen.insert(job.records());
        seen.len() > 3
    });
}

#[test]
fn fields_that_are_set_in_code_are_checked_when_the_profiler_starts() {
    let mut config = config(&[]);
    (config.allreduce_algo, config.dump_file) = (Some("Ring".into()), Some("{bogus}".into()));
    let profiler = collscope_profiler::Profiler::builder(config).build();
    assert_eq!(profiler.config().allreduce_algo.as_deref(), Some("ring"));
    assert_eq!((&profiler.config().dump_file, logged("\"{bogus}\"").len()), (&None, 1));
}
