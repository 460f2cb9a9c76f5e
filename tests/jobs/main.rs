//! Whole jobs: processes that use only the public API, then their files, then the verdict.

#![cfg(feature = "comm")]

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, process, thread};

use collscope::{Call, Comm, Error, InPlace, ReduceOp};
use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_analysis::stats::profile;
use collscope_formats::import::{self, Options};
use collscope_model::Job;

const RANKS: u32 = 4;
const STEPS: u64 = 12;
const FAULTY_RANK: u32 = 2;
const FAULTY_STEP: u64 = 7;
const ENDED: &str = "this rank has ended its loop";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// The rank stays out of its pair's allreduce, and so holds up the world.
    Absent,
    WrongSize,
    Crash,
}

/// Each step reduces within pairs, and then over the world.
fn train(world: &Comm, pair: &Comm, fault: Fault) -> Result<(), Error> {
    for step in 0..STEPS {
        world.profiler().set_step(step);
        let mut values = vec![1.0f32; 64];
        match fault {
            _ if (world.rank(), step) != (FAULTY_RANK, FAULTY_STEP) => {}
            Fault::None => {}
            Fault::Absent => return Ok(()),
            Fault::WrongSize => values.push(1.0),
            Fault::Crash => process::abort(),
        }
        let is_stuck = matches!(fault, Fault::Absent | Fault::WrongSize) && step == FAULTY_STEP;
        let timeout = Duration::from_secs(if is_stuck { 2 } else { 120 });
        for comm in [pair, world] {
            comm.run(Call::all_reduce(InPlace, &mut values, ReduceOp::Sum).timeout(timeout))?;
        }
        assert!(values.iter().all(|&value| value == 8.0));
    }
    Ok(())
}

fn be_rank(fault: Fault) -> ! {
    let world = Comm::from_env().unwrap();
    let pair = world.split("pair", Some(world.rank() / 2), 0).unwrap().unwrap();
    // The peers of a faulty rank get errors, which their records show.
    let _ = train(&world, &pair, fault);
    world.profiler().flush();
    println!("{ENDED}");
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    process::exit(0)
}

fn start(rank: u32, dir: &Path, settings: &[(&str, &str)]) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env_clear().envs(settings.iter().copied()).current_dir(dir);
    command.env("COLLSCOPE_RANK", rank.to_string()).env("COLLSCOPE_WORLD_SIZE", RANKS.to_string());
    command.env("COLLSCOPE_JOB", dir.file_name().unwrap()).env("COLLSCOPE_DIR", dir.join("job"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
}

/// Runs the calling test again as each rank, and reads what they leave.
fn run(fault: Fault, settings: &[(&str, &str)]) -> Job {
    if env::var_os("COLLSCOPE_RANK").is_some() {
        be_rank(fault);
    }
    let dir = tempfile::tempdir().unwrap();
    let mut ranks = Vec::from_iter((0..RANKS).map(|rank| start(rank, dir.path(), settings)));
    for rank in &mut ranks {
        let mut lines = BufReader::new(rank.stdout.as_mut().unwrap()).lines();
        lines.find(|line| line.as_ref().unwrap().ends_with(ENDED));
    }
    ranks.iter_mut().for_each(|rank| drop(rank.stdin.take()));
    let failed = ranks.iter_mut().map(|rank| rank.wait().unwrap()).filter(|end| !end.success());
    assert_eq!(failed.count(), usize::from(fault == Fault::Crash));
    let mut options = Options::default();
    options.records.samples = true;
    import::load(&[dir.path().join("job")], &options, &|_, _| ()).unwrap()
}

fn assert_blamed(job: &Job, verdict: Verdict) {
    let diagnosis = diagnose(job);
    let found = (diagnosis.verdict, &diagnosis.culprits[..]);
    assert_eq!(found, (verdict, &[FAULTY_RANK][..]), "{diagnosis}");
}

#[test]
fn all_ranks_trace_the_same_ops_and_every_op_is_counted() {
    let job = run(Fault::None, &[("COLLSCOPE_SAMPLING_WEIGHT", "5")]);
    assert!(matches!(diagnose(&job).verdict, Verdict::Healthy | Verdict::Straggler));
    assert_eq!(profile(&job).totals.ops, 2 * STEPS * u64::from(RANKS));
    let mut traced = BTreeMap::<u64, u32>::new();
    let members = job.ranks().iter().flat_map(|rank| &rank.members);
    members.flat_map(|it| &it.samples).for_each(|it| *traced.entry(it.seq).or_default() += 1);
    assert_eq!(traced, [0, 5, 10].map(|seq| (seq, 2 * RANKS)).into());
}

#[test]
fn a_rank_that_stays_away_is_named_and_not_its_partner() {
    assert_blamed(&run(Fault::Absent, &[]), Verdict::MissingRank);
}

#[test]
fn it_is_named_from_snapshots_too() {
    let job = run(Fault::Absent, &[("COLLSCOPE_RECORD_MODE", "snapshot")]);
    assert_blamed(&job, Verdict::MissingRank);
}

#[test]
fn a_rank_that_crashes_is_named() {
    assert_blamed(&run(Fault::Crash, &[]), Verdict::DeadRank);
}

#[test]
fn of_two_ranks_that_disagree_both_are_named() {
    let diagnosis = diagnose(&run(Fault::WrongSize, &[]));
    let named = [&diagnosis.culprits[..], &diagnosis.suspects].concat();
    assert_eq!((diagnosis.verdict, named), (Verdict::Mismatch, vec![2, 3]), "{diagnosis}");
}
