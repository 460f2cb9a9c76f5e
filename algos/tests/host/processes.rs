//! Ranks as real processes, under real signals. Each is this test binary, run again.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use collscope_algos::{Algo, Call, Comm, Error, InPlace, ReduceOp::Sum};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use crate::support::{BRIEF, assert_says};

const SCENARIO: &str = "HOST_TEST_SCENARIO";
/// The test that turns into a rank when it finds a scenario.
const ENTRY: &str = "processes::jobs_side_by_side_never_meet";
const PREFIX: &str = "rank says: ";
/// The promise is a second; the rest is for an overloaded machine, and far below the timeout.
const PROMPT: Duration = Duration::from_secs(10);

fn say(text: impl std::fmt::Debug) {
    println!("\n{PREFIX}{text:?}");
}

/// Sums until something fails, and checks every sum.
fn sum_for_ever(comm: &Comm, timeout: Option<Duration>) -> Result<(), Error> {
    let mut shared = comm.alloc::<u64>(1 << 16)?;
    let mut private = vec![0; 1 << 16];
    for round in 0u64.. {
        let data = if round % 2 == 0 { &mut private[..] } else { shared.as_mut_slice().unwrap() };
        let data = &mut data[..[1, 4096, 1 << 16][round as usize % 3]];
        data.fill(round + u64::from(comm.rank()));
        let call = Call::all_reduce(InPlace, &mut *data, Sum)
            .algo([Algo::Direct, Algo::Ring][round as usize / 6 % 2]);
        let result = comm.run(match timeout.filter(|_| round > 0) {
            Some(timeout) => call.timeout(timeout),
            None => call,
        });
        if let Err(error) = result {
            data.fill(0);
            say(&error);
            // The test now wakes any frozen peer, and closes this input when that has ended.
            std::io::stdin().lines().count();
            assert!(data.iter().all(|&value| value == 0), "a peer wrote after the failure");
            return Ok(());
        }
        let size = u64::from(comm.size());
        assert!(data.iter().all(|&sum| sum == size * round + size * (size - 1) / 2));
        if round == 0 {
            say("running");
        }
    }
    Ok(())
}

/// Rank 0 times out in its second sum, while rank 2 waits in the first for rank 1.
fn fall_behind(comm: &Comm, rank: u32, scenario: &str) -> Result<(), Error> {
    let data = || vec![0u64; 1 << 16];
    let start = || comm.start(data(), |data| Call::all_reduce(InPlace, data, Sum));
    let _early = (rank == 1 && scenario == "frozen behind").then(|| [start(), start()]);
    say("ready");
    std::io::stdin().lines().count();
    if rank != 0 {
        return comm.all_reduce(InPlace, &mut data(), Sum);
    }
    let _first = start();
    say(comm.run(Call::all_reduce(InPlace, &mut data(), Sum).timeout(6 * BRIEF)));
    Ok(())
}

fn act(scenario: &str) -> Result<(), Error> {
    let comm = Comm::from_env()?;
    match (scenario, comm.rank()) {
        ("loop", _) => sum_for_ever(&comm, None)?,
        ("impatient loop", _) => sum_for_ever(&comm, Some(6 * BRIEF))?,
        ("split loop", _) => sum_for_ever(&comm.split("part", Some(0), 0)?.unwrap(), None)?,
        ("exit" | "fork", 1) => {
            comm.barrier()?;
            // SAFETY: the child makes only calls that are safe after a fork.
            if scenario == "fork" && unsafe { libc::fork() } == 0 {
                // SAFETY: as above. It waits for the test to close its input.
                unsafe { libc::_exit(libc::read(0, [0u8].as_mut_ptr().cast(), 1) as i32) }
            }
            process::exit(0);
        }
        ("exit" | "fork", _) => {
            say(comm.barrier());
            comm.barrier()?;
        }
        ("absent behind" | "frozen behind", rank) => fall_behind(&comm, rank, scenario)?,
        ("churn", _) => {
            let mut own = comm.alloc::<u8>(1)?;
            for _ in 0..100 {
                let part = comm.split("", Some(0), 0)?.unwrap();
                part.all_gather(InPlace, &mut vec![0u8; 1 << 20])?;
                own = part.alloc(1 << 20)?;
                own.as_mut_slice().unwrap().fill(1);
            }
            comm.barrier()?;
            say(shared_bytes() / own.len() as u64);
            comm.barrier()?;
        }
        (number, _) => {
            let mut total = [number.parse::<u32>().unwrap()];
            comm.all_reduce(InPlace, &mut total, Sum)?;
            say(total[0]);
        }
    }
    Ok(())
}

/// The memory that the communicator's file holds.
fn shared_bytes() -> u64 {
    use std::os::unix::fs::MetadataExt;
    let files = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_ours =
        |fd: &_| fs::read_link(fd).is_ok_and(|to| to.to_string_lossy().contains("memfd:collscope"));
    let file = fs::metadata(files.into_iter().find(is_ours).unwrap()).unwrap();
    assert_eq!(file.mode() & 0o777, 0o600);
    file.blocks() * 512
}

struct Rank {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Rank {
    fn next(&mut self) -> String {
        let said = self.lines.find_map(|line| Some(line.unwrap().strip_prefix(PREFIX)?.to_owned()));
        said.expect("the rank ended in silence")
    }

    fn signal(&self, signal: i32) {
        // SAFETY: takes no pointers, and the child has not been reaped.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    fn assert_ends_well(&mut self) {
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        // The harness shows it if the test fails.
        eprint!("{}", std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap());
    }
}

struct Job {
    name: String,
    size: u32,
    profiled: bool,
    dir: TempDir,
}

impl Job {
    fn new(size: u32, profiled: bool) -> Self {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let name = format!("test-{}-{}", process::id(), JOBS.fetch_add(1, Relaxed));
        Self { name, size, profiled, dir: TempDir::new().unwrap() }
    }

    fn start_rank(&self, rank: u32, scenario: &str) -> Rank {
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--exact", ENTRY, "--nocapture"])
            .env(SCENARIO, scenario)
            .envs(
                [("COLLSCOPE_RANK", rank), ("COLLSCOPE_WORLD_SIZE", self.size)]
                    .map(|(k, v)| (k, v.to_string())),
            )
            .envs([("COLLSCOPE_JOB", &*self.name), ("COLLSCOPE_TIMEOUT", "60s")])
            .env("COLLSCOPE_ENABLE", self.profiled.to_string())
            .env("COLLSCOPE_DIR", self.dir.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Rank { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    fn start(&self, scenario: &str) -> Vec<Rank> {
        (0..self.size).map(|rank| self.start_rank(rank, scenario)).collect()
    }

    /// Starts a loop, and takes one rank out of the list at a random moment of it.
    fn pick_victim(&self, scenario: &str, rng: &mut StdRng) -> (usize, Rank, Vec<Rank>) {
        let mut ranks = self.start(scenario);
        ranks.iter_mut().for_each(|rank| assert_eq!(rank.next(), "\"running\""));
        thread::sleep(Duration::from_micros(rng.next_u64() % 30_000));
        let index = rng.next_u32() as usize % ranks.len();
        (index, ranks.remove(index), ranks)
    }
}

/// What all these ranks say next, which must be the same.
fn common_word(ranks: &mut [Rank]) -> String {
    let words: Vec<String> = ranks.iter_mut().map(Rank::next).collect();
    assert!(words.iter().all(|word| *word == words[0]), "{words:?}");
    words[0].clone()
}

#[test]
fn jobs_side_by_side_never_meet() {
    if let Ok(scenario) = env::var(SCENARIO) {
        return act(&scenario).unwrap_or_else(say);
    }
    let jobs = [Job::new(3, true), Job::new(3, false)];
    let (mut ones, mut tens) = (jobs[0].start("1"), jobs[1].start("10"));
    assert_eq!([common_word(&mut ones), common_word(&mut tens)], ["3", "30"]);
    ones.iter_mut().chain(&mut tens).for_each(Rank::assert_ends_well);
}

fn kill_at_random(rounds: u32) {
    let mut rng = StdRng::seed_from_u64(4);
    for round in 0..rounds {
        let job = Job::new(2 + round % 3, round % 2 == 0);
        let scenario = if round % 4 == 3 { "split loop" } else { "loop" };
        let (index, victim, mut others) = job.pick_victim(scenario, &mut rng);
        let killed = Instant::now();
        // It is not reaped yet, so the others must see through a zombie.
        victim.signal(libc::SIGKILL);
        assert_says(
            common_word(&mut others),
            &["PeerLost", &format!("rank {index} died or exited")],
        );
        assert!(killed.elapsed() < PROMPT);
        others.iter_mut().for_each(Rank::assert_ends_well);
    }
}

#[test]
fn a_killed_rank_fails_the_others_promptly() {
    kill_at_random(6);
}

#[test]
#[ignore = "slow"]
fn a_killed_rank_fails_the_others_at_any_moment() {
    kill_at_random(60);
}

#[test]
fn a_rank_that_exits_fails_only_the_ops_that_it_missed() {
    // A forked child, such as a data loader, must not pass for the rank.
    for scenario in ["exit", "fork"] {
        let job = Job::new(3, true);
        let mut ranks = job.start(scenario);
        let _leaver = ranks.remove(1);
        assert_eq!(common_word(&mut ranks), "Ok(())");
        assert_says(common_word(&mut ranks), &["barrier #1", "rank 1 died or exited"]);
    }
}

fn freeze_at_random(seed: u64) {
    let job = Job::new(3, seed.is_multiple_of(2));
    let (index, mut victim, mut others) =
        job.pick_victim("impatient loop", &mut StdRng::seed_from_u64(seed));
    victim.signal(libc::SIGSTOP);
    let error = common_word(&mut others);
    assert_says(&error, &["Timeout", &format!(": rank {index} ")]);
    // Thawed, it must neither take the others' reused buffers for data nor write to them.
    victim.signal(libc::SIGCONT);
    assert_eq!(victim.next(), error);
    victim.assert_ends_well();
    others.iter_mut().for_each(Rank::assert_ends_well);
}

#[test]
fn a_frozen_rank_is_named_and_does_no_harm_when_it_thaws() {
    thread::scope(|scope| {
        (0..4).for_each(|seed| drop(scope.spawn(move || freeze_at_random(seed))))
    });
}

#[test]
fn a_rank_that_is_held_up_in_an_earlier_op_is_not_blamed() {
    for (scenario, blame) in [
        ("absent behind", ": rank 1 never called it"),
        ("frozen behind", ": rank 1 entered it but did not finish"),
    ] {
        let job = Job::new(3, false);
        let mut ranks = job.start(scenario);
        common_word(&mut ranks);
        ranks[1].signal(libc::SIGSTOP);
        [2, 0].into_iter().for_each(|rank| drop(ranks[rank].child.stdin.take()));
        assert_says(ranks[0].next(), &["Timeout", "allreduce #1", blame]);
    }
}

#[test]
fn a_rank_killed_while_connecting_leaves_nothing_behind() {
    let job = Job::new(3, false);
    let (root, mut guest) = (job.start_rank(0, "1"), job.start_rank(1, "1"));
    let maps = format!("/proc/{}/maps", guest.child.id());
    // It maps the file's header, and then the segment, as it joins.
    while fs::read_to_string(&maps).unwrap().matches("memfd:collscope").count() < 2 {
        thread::sleep(Duration::from_millis(5));
    }
    root.signal(libc::SIGKILL);
    assert_says(guest.next(), &["PeerLost", "rank 0 died or exited"]);
    drop(root);
    assert_eq!(common_word(&mut job.start("2")), "6");
}

#[test]
fn dropped_communicators_and_buffers_give_their_memory_back() {
    let job = Job::new(2, false);
    let mebibytes: u64 = job.start("churn")[0].next().parse().unwrap();
    assert!((2..=3).contains(&mebibytes), "{mebibytes} MiB");
}
