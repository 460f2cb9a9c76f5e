//! Random jobs with a fault or none, run, recorded and diagnosed.
//!
//! Some pairs of causes leave identical records, so that no analysis could be right on both. The
//! simulator makes only the first of each pair:
//!
//! - A rank that died without a record, or a lost file. So a file is lost only beside a cause that
//!   leaves its own evidence.
//! - A rank that stopped, or a dump without a time that was taken a little too soon. So an early
//!   dump lacks several ops that another shows as finished, and of a moving job half the dumps do.
//! - A host that stopped, or a device that did, in a log without completions.
//! - A rank that stalled in an op, or whose peer got through a broadcast in its place. So calls
//!   that disagree hang even where one of them need not wait.

mod judge;
mod program;
mod record;
mod run;

use std::collections::{BTreeMap, HashMap};

use collscope_analysis::diagnosis::{Assumption, Diagnosis, Verdict, diagnose};
use collscope_model::Job;
use collscope_model::job::Damage;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use program::{Fault, Program};
use record::{Ending, Observer, Style};
use run::{Conditions, MS, Run};

struct Case {
    program: Program,
    fault: Fault,
    faulty: Vec<usize>,
    depth: usize,
    part_way: bool,
    run: Run,
    observer: Observer,
}

fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

impl Case {
    fn new(seed: u64) -> (Self, Job) {
        use Fault::{Differ, Exit, Extra, Kill, Network, Skip, Slow, Stall, Stop, Swap};
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut program = Program::random(rng);
        let world = program.steps.len();
        let style = pick(
            rng,
            &[Style::Own, Style::Own, Style::Dump, Style::Dump, Style::Unfinished, Style::Log],
        );
        let fault = match style {
            _ if rng.random_bool(0.25) => Fault::None,
            Style::Log => pick(rng, &[Stop, Exit, Differ, Skip, Extra, Swap]),
            _ => pick(rng, &[Stop, Exit, Kill, Stall, Network, Differ, Skip, Extra, Swap, Slow]),
        };
        let several =
            matches!(fault, Stop | Kill | Stall | Slow) && world >= 8 && rng.random_bool(0.3);
        let mut ranks: Vec<usize> =
            (0..=usize::from(several)).map(|_| rng.random_range(0..world)).collect();
        ranks.dedup();
        ranks.retain(|_| fault != Fault::None);
        let strikes =
            ranks.into_iter().filter_map(|rank| Some((rank, program.inject(fault, rank, rng)?)));
        let strikes: Vec<(usize, usize)> = strikes.collect();
        let depth = pick(rng, &[1, 1, 4, 24]);
        let (noisy, part_way) = (rng.random_bool(0.5), fault == Kill && rng.random_bool(0.3));
        let conditions = Conditions { depth, fault, strikes: &strikes, noisy, part_way };
        let run = Run::new(&program, &conditions, rng);

        let faulty: Vec<usize> = strikes.iter().filter(|_| fault != Network).map(|s| s.0).collect();
        let mut observer = Observer {
            style,
            ending: pick(rng, &[Ending::Live, Ending::Killed, Ending::TimedOut, Ending::PeerError]),
            ring: if fault == Slow {
                pick(rng, &[64, 2000, 2000])
            } else {
                pick(rng, &[4, 8, 32, 64, 2000, 2000])
            },
            lost: Vec::new(),
            early: HashMap::new(),
            in_flight: fault == Fault::None && style != Style::Log && rng.random_bool(0.4),
            exits: (0..world).map(|rank| !(fault == Stop && faulty.contains(&rank))).collect(),
        };
        if fault == Kill && style != Style::Own {
            observer.lost.extend(run.deaths.keys());
        }
        let mut case = Self { program, fault, faulty, depth, part_way, run, observer };
        case.damage(rng);
        let job = case.observer.record(&case.program, &case.run, rng);
        (case, job)
    }

    /// Loses some records and takes others early.
    fn damage(&mut self, rng: &mut StdRng) {
        let (world, end) = (self.program.steps.len(), self.run.last_event());
        let timed = self.observer.style == Style::Own;
        if self.observer.in_flight {
            // Dumps without a time show that a job moves only if they are far enough apart.
            let (from, spread) =
                (rng.random_range(0..end / 2), if timed { 20 * MS } else { end / 2 });
            let moment = |rank| {
                from + if timed {
                    rng.random_range(0..spread)
                } else {
                    spread * rank as u64 / world as u64
                }
            };
            self.observer.early = (0..world).zip((0..world).map(moment)).collect();
            if !timed && 2 * (0..world).filter(|&rank| self.is_lapped(rank)).count() < world.max(4)
            {
                (self.observer.in_flight, self.observer.early) = (false, HashMap::new());
            }
            return;
        }
        if timed && self.fault == Fault::Kill && rng.random_bool(0.3) {
            self.observer.lost.extend(self.run.deaths.keys());
        }
        let innocent: Vec<usize> = (0..world).filter(|rank| !self.faulty.contains(rank)).collect();
        let before = self.decidable();
        let kept = self.observer.lost.is_empty();
        let stands = |case: &Self| {
            kept && (case.fault == Fault::None
                || (!before.is_empty() && case.decidable() == before))
        };
        if world > 2 && kept && rng.random_bool(0.3) {
            self.observer.lost =
                (0..rng.random_range(1..=2)).map(|_| pick(rng, &innocent)).collect();
            if !stands(self) {
                self.observer.lost.clear();
            }
        }
        if self.observer.style != Style::Log && rng.random_bool(0.3) {
            let rank = pick(rng, &innocent);
            let ended: Vec<u64> =
                self.run.times[rank].iter().filter_map(|times| times.ended).collect();
            if let Some(last) = ended.last() {
                self.observer.early.insert(rank, rng.random_range(1..=last + 5 * MS));
            }
            let harmless = timed || (stands(self) && self.is_lapped(rank));
            if !harmless {
                self.observer.early.clear();
            }
        }
    }

    /// The verdicts that describe the fault.
    fn verdicts(&self) -> &'static [Verdict] {
        use Verdict::{DeadRank, Deadlock, Mismatch, MissingRank, StalledRank, Straggler};
        match self.fault {
            Fault::Stop | Fault::Exit => &[MissingRank],
            Fault::Kill => &[DeadRank],
            Fault::Stall => &[StalledRank],
            Fault::Slow => &[Straggler],
            Fault::Differ => &[Mismatch],
            _ => &[Mismatch, Deadlock, MissingRank],
        }
    }

    fn describe(&self, seed: u64, diagnosis: &Diagnosis) -> String {
        let Observer { style, ending, ring, lost, early, in_flight, .. } = &self.observer;
        format!(
            "seed {seed}: {:?} on {:?} of {}, depth {}, {style:?} {ending:?}, \
             ring {ring}, lost {lost:?}, early {:?}, in flight {in_flight}\n{diagnosis}",
            self.fault,
            self.faulty,
            self.program.steps.len(),
            self.depth,
            early.keys().take(3).collect::<Vec<_>>(),
        )
    }
}

fn simulate(jobs: u64) {
    let (mut wrong, mut missed) = (Vec::new(), Vec::new());
    // (jobs, decidable, named)
    let mut tally: BTreeMap<Fault, (u32, u32, u32)> = BTreeMap::new();
    for seed in 0..jobs {
        let (case, job) = Case::new(seed);
        let diagnosis = diagnose(&job);
        let innocent =
            diagnosis.culprits.iter().any(|&rank| !case.faulty.contains(&(rank as usize)));
        if innocent || (case.fault == Fault::None && diagnosis.verdict.is_fault()) {
            wrong.push(case.describe(seed, &diagnosis));
        }
        let due = case.decidable();
        let named = due.iter().all(|&rank| diagnosis.culprits.contains(&(rank as u32)))
            && case.verdicts().contains(&diagnosis.verdict);
        let counts = tally.entry(case.fault).or_default();
        counts.0 += 1;
        if !due.is_empty() {
            (counts.1, counts.2) = (counts.1 + 1, counts.2 + u32::from(named));
            missed.extend((!named).then(|| case.describe(seed, &diagnosis)));
        }
    }
    println!("fault      jobs  decidable  named");
    for (fault, (jobs, decidable, named)) in &tally {
        println!("{:<8}{jobs:>7}{decidable:>11}{named:>7}", format!("{fault:?}"));
    }
    let decidable: usize = tally.values().map(|counts| counts.1 as usize).sum();
    println!(
        "{} wrongly blamed; {} of {decidable} decidable faults missed",
        wrong.len(),
        missed.len()
    );
    missed.iter().take(40).for_each(|case| println!("missed, {case}"));
    assert!(wrong.is_empty(), "wrongly blamed:\n{}", wrong[..wrong.len().min(40)].join("\n"));
    assert!(3 * decidable > jobs as usize, "too few faults are decidable to show anything");
    assert!(100 * missed.len() <= decidable, "fewer than 99% of the decidable faults were named");
}

/// Loses or damages any of each job's records, however hard that makes the case.
fn remove_evidence(jobs: u64) {
    let mut wrong = Vec::new();
    for seed in 0..jobs {
        let (case, job) = Case::new(seed);
        let rng = &mut StdRng::seed_from_u64(!seed);
        let (share, hung) = (pick(rng, &[0.1, 0.3, 0.6]), diagnose(&job).verdict.is_fault());
        let (mut job, mut spoilt) = (job.into_builder(), Vec::new());
        job.set_world_size(case.program.steps.len() as u32);
        job.ranks_mut().retain_mut(|rank| {
            let is_faulty = case.faulty.contains(&(rank.rank as usize));
            if !rng.random_bool(if is_faulty { 0.5 } else { share }) {
                return true;
            }
            let damage = pick(rng, &[None, None, Some(Damage::Cut), Some(Damage::Unreadable)]);
            spoilt.push((rank.rank, damage));
            rank.ops.truncate(rng.random_range(0..=rank.ops.len()));
            damage.inspect(|&damage| rank.mark_damaged(damage)).is_some()
        });
        let job = job.finish();
        let diagnosis = diagnose(&job);
        // Only a missing or early file may be held against its rank, and then the output says so.
        let excused = diagnosis.assumptions.contains(&Assumption::MissingFileMeansDead);
        let early = |rank: u32| {
            case.observer.early.contains_key(&(rank as usize))
                && diagnosis.assumptions.contains(&Assumption::DumpIsCurrent)
        };
        let framed = |&rank: &u32| {
            !(case.faulty.contains(&(rank as usize))
                || excused && job.rank(rank).is_none()
                || early(rank))
        };
        if diagnosis.culprits.iter().any(framed) || (hung && diagnosis.verdict == Verdict::Healthy)
        {
            wrong.push(format!("spoilt {spoilt:?}, {}", case.describe(seed, &diagnosis)));
        }
    }
    assert!(
        wrong.is_empty(),
        "{} wrong:\n{}",
        wrong.len(),
        wrong[..wrong.len().min(40)].join("\n")
    );
}

#[test]
fn removing_evidence_frames_nobody_and_hides_no_hang() {
    remove_evidence(100);
}

#[test]
#[ignore = "takes long in a debug build"]
fn removing_evidence_from_ten_thousand_jobs() {
    remove_evidence(10_000);
}

#[test]
fn a_few_hundred_random_jobs() {
    simulate(200);
}

#[test]
#[ignore = "takes long in a debug build"]
fn ten_thousand_random_jobs() {
    simulate(10_000);
}
