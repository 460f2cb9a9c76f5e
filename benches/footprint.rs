//! What the profiler costs a process besides its ops: idle, over a long job, and how soon the
//! watchdog notices a timeout.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use collscope::{CommInfo, Communicator, Config, DType, Label, Op, OpKind, Phase, Profiler};

const MIB: f64 = (1 << 20) as f64;
const IDLE: Duration = Duration::from_secs(20);
const SOAK_OPS: u64 = 100_000_000;

fn resident_mib() -> f64 {
    let status = fs::read_to_string("/proc/self/status").expect("/proc");
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).expect("VmRSS");
    line.trim_end_matches("kB").trim().parse::<f64>().expect("a size") / 1024.0
}

/// The time on a core of all the process's threads.
fn cpu_time() -> Duration {
    let of_thread = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        stat.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    };
    fs::read_dir("/proc/self/task").expect("/proc").flatten().filter_map(of_thread).sum()
}

fn disk_mib(dir: &Path) -> f64 {
    let files = dir.read_dir().expect("the record's folder").flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.len() as f64 / MIB).sum()
}

fn idle(comm: &Communicator, resident_before: f64) {
    // Enough ops to fill the ring and the recent samples.
    (0..20_000).for_each(|_| _ = comm.begin(Op::all_reduce(1024, DType::F32)).finish());
    let before = cpu_time();
    sleep(IDLE);
    let share = 100.0 * (cpu_time() - before).div_duration_f64(IDLE);
    let (total, added) = (resident_mib(), resident_mib() - resident_before);
    println!(
        "idle: {share:.2}% of a core; {added:.1} MiB added, {total:.1} MiB for the whole process"
    );
}

/// Every op is sampled, with phases, over 3 kinds, 2 algorithms and 24 size classes.
fn soak(comm: &Communicator, dir: &Path) {
    let kinds = [OpKind::AllReduce, OpKind::AllGather, OpKind::ReduceScatter];
    let algos = ["ring", "direct"].map(Label::new);
    for n in 1..=SOAK_OPS {
        let op = Op::new(kinds[n as usize % 3], 1 << (n / 6 % 24), DType::F32);
        let mut op = comm.begin(op.algo(algos[n as usize % 2]));
        op.start_phase(Phase::Data);
        op.finish();
        if n.is_multiple_of(SOAK_OPS / 5) {
            let (millions, resident, disk) = (n / 1_000_000, resident_mib(), disk_mib(dir));
            println!(
                "soak: {millions:>3} million ops, {resident:.1} MiB resident, {disk:.1} MiB on disk"
            );
        }
    }
    let snapshot = comm.profiler().snapshot();
    let (ops, dropped) =
        snapshot.stats().iter().fold((0, 0), |sum, row| (sum.0 + row.ops(), sum.1 + row.dropped()));
    assert_eq!(ops, comm.next_seq(), "every op is counted");
    println!("soak: {dropped} samples dropped");
}

fn watchdog(comm: &Communicator) {
    // The first op stays overdue, so that the rest are not logged and dumped one by one.
    let first = comm.begin(Op::barrier().timeout(Duration::from_millis(1)));
    let delay = |millis: u64| {
        let (start, timeout) = (Instant::now(), Duration::from_millis(millis));
        let op = comm.begin(Op::barrier().timeout(timeout));
        while op.result().is_none() {
            sleep(Duration::from_micros(200));
        }
        start.elapsed().saturating_sub(timeout)
    };
    let longest = (20..80).map(delay).max().unwrap_or_default();
    println!("watchdog: noticed 60 timeouts at most {} ms late", longest.as_millis());
    first.finish();
}

fn main() {
    if !std::env::args().any(|arg| arg == "--bench") {
        return;
    }
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a folder for the record");
    let mut config = Config::default();
    config.dir = Some(dir.path().to_owned());
    let resident_before = resident_mib();
    let comm = Profiler::new(config).communicator(CommInfo::new("nccl", 1, 0, 8)).register();
    idle(&comm, resident_before);
    soak(&comm, dir.path());
    watchdog(&comm);
}
