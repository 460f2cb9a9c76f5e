//! Removing evidence never makes a culprit of an innocent rank whose own evidence is whole, and
//! never turns a hang into `healthy`.
//!
//! Simulated jobs are written as real files of every format, damaged there, and read through the
//! real importers. `DAMAGE_JOBS` sets how many jobs each format gets, and `DAMAGE_KEEP` names a
//! folder that keeps the files of each wrong answer.

mod job;
mod nccl;
mod own;
mod torch;
mod traces;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use collscope_analysis::diagnosis::{Diagnosis, Verdict, diagnose};
use collscope_formats::import::{self, Options};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use job::{Fault, Job, pick};
use torch::Backend;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Own(own::Kind),
    Dump {
        backend: Backend,
        pickled: bool,
        only_unfinished: bool,
    },
    RcclText,
    RcclBinary,
    /// One file for each rank.
    NcclFiles,
    Kineto,
    JsonFiles {
        numbered: bool,
    },
    /// The rest are one log of all ranks.
    JsonLog {
        numbered: bool,
    },
    Positions,
    NcclLog,
    Watchdog(Backend),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    None,
    /// The file ends at a random byte.
    Cut,
    /// The log has lost its start.
    Beheaded,
    Emptied,
    /// The file, or the rank's lines, are gone.
    Missing,
    /// An earlier run's file lies in its place.
    Leftover,
    /// The ring is shorter than the host may run ahead.
    Wrapped,
    /// The record had no room for a communicator.
    Crowded,
    Flipped,
    NewestFirst,
    /// The whole log follows itself.
    Twice,
    EachLineTwice,
}

impl Format {
    fn is_one_log(self) -> bool {
        matches!(self, Self::JsonLog { .. } | Self::Positions | Self::NcclLog | Self::Watchdog(_))
    }

    fn damages(self) -> &'static [Damage] {
        use Damage::*;
        match self {
            Self::Own(own::Kind::CallLog) => &[Cut, Emptied, Missing, Leftover],
            Self::Own(_) => &[Cut, Emptied, Missing, Leftover, Wrapped, Crowded, Flipped],
            Self::Dump { .. } => &[Cut, Emptied, Missing, Leftover, Wrapped, Wrapped, Flipped],
            Self::RcclText | Self::RcclBinary => &[Cut, Emptied, Missing, Leftover],
            Self::Kineto => &[Cut, Emptied, Missing, Leftover, Flipped],
            Self::NcclFiles | Self::JsonFiles { .. } => {
                &[Cut, Beheaded, Emptied, Missing, Leftover]
            }
            _ => &[Cut, Beheaded, Missing, NewestFirst, Twice, EachLineTwice],
        }
    }

    /// One rank's file, or its lines.
    fn write(self, job: &Job, rank: usize, ring: usize, crowded: bool) -> Vec<u8> {
        let text = |lines: Vec<String>| {
            lines.into_iter().flat_map(|line| (line + "\n").into_bytes()).collect()
        };
        match self {
            Self::Own(kind) => own::file(job, rank, kind, ring, crowded),
            Self::Dump { backend, pickled, only_unfinished } => {
                let dump = torch::dump(job, rank, backend, ring, only_unfinished);
                if pickled { torch::pickle(&dump) } else { dump.to_string().into_bytes() }
            }
            Self::Kineto => traces::kineto(job, rank),
            Self::JsonFiles { numbered } | Self::JsonLog { numbered } => {
                text(traces::json_lines(job, rank, numbered))
            }
            Self::Positions => text(own::position_lines(job, rank)),
            Self::RcclText => nccl::rccl_text(job, rank),
            Self::RcclBinary => nccl::rccl_binary(job, rank),
            Self::NcclFiles | Self::NcclLog => text(nccl::lines(job, rank)),
            Self::Watchdog(backend) => text(torch::timeout_lines(job, rank, backend)),
        }
    }

    fn name(self, job: &Job, rank: usize) -> String {
        match self {
            Self::Own(own::Kind::CallLog) => format!("node-{rank}.calls"),
            Self::Own(_) => format!("node-{rank}.record"),
            Self::Dump { .. } => format!("trace_{rank}"),
            Self::Kineto => format!("node_{}.pt.trace.json", nccl::pid(job, rank)),
            Self::JsonFiles { .. } => format!("ops-{rank}.jsonl"),
            _ => format!("log.{}.node", nccl::pid(job, rank)),
        }
    }

    /// Without the ends of ops, a stuck network and a host that stopped leave the same log.
    fn shows_ends(self) -> bool {
        !matches!(self, Self::RcclText | Self::RcclBinary | Self::NcclFiles | Self::NcclLog)
    }

    /// Whether a file that was cut shows it. A log that ends between two calls is a shorter log.
    fn shows_cuts(self) -> bool {
        matches!(
            self,
            Self::Own(own::Kind::Record | own::Kind::Snapshot) | Self::Dump { .. } | Self::Kineto
        )
    }
}

/// A job's files after some damage.
struct Damaged {
    /// By name, each with whether it is a day old.
    files: BTreeMap<String, (Vec<u8>, bool)>,
    /// The ranks whose own evidence has a loss that nothing shows.
    excused: Vec<usize>,
}

fn damage_files(
    job: &Job,
    format: Format,
    clean: &[Vec<u8>],
    damage: Damage,
    rng: &mut StdRng,
) -> Damaged {
    let mut victims = vec![rng.random_range(0..job.world())];
    match damage {
        Damage::Wrapped if rng.random_bool(0.5) => victims = (0..job.world()).collect(),
        Damage::Flipped => {}
        _ => victims.extend(rng.random_bool(0.3).then(|| rng.random_range(0..job.world()))),
    }
    let earlier = job.earlier(rng);
    let mut files = BTreeMap::new();
    for (rank, clean) in clean.iter().enumerate() {
        let (mut name, mut bytes) = (format.name(job, rank), clean.clone());
        let damage = if victims.contains(&rank) { damage } else { Damage::None };
        let at = rng.random_range(0..bytes.len());
        match damage {
            Damage::Cut => bytes.truncate(at),
            Damage::Beheaded => drop(bytes.drain(..at)),
            Damage::Emptied => bytes.clear(),
            Damage::Missing => continue,
            Damage::Leftover => {
                (name, bytes) =
                    (format.name(&earlier, rank), format.write(&earlier, rank, 64, false));
            }
            Damage::Wrapped => bytes = format.write(job, rank, pick(rng, &[2, 4, 8]), false),
            Damage::Crowded => bytes = format.write(job, rank, 64, true),
            Damage::Flipped => {
                // Most of a record is empty.
                let used: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at] != 0).collect();
                bytes[pick(rng, &used)] ^= 1 << rng.random_range(0..8);
            }
            _ => {}
        }
        files.insert(name, (bytes, damage == Damage::Leftover));
    }
    let is_hidden = match damage {
        Damage::Missing | Damage::Leftover | Damage::Flipped | Damage::Beheaded => true,
        Damage::Cut => !format.shows_cuts(),
        Damage::Emptied => matches!(format, Format::NcclFiles | Format::JsonFiles { .. }),
        _ => false,
    };
    Damaged { files, excused: if is_hidden { victims } else { Vec::new() } }
}

fn damage_log(clean: &[Vec<u8>], damage: Damage, rng: &mut StdRng) -> Damaged {
    let of_rank = clean.iter().enumerate().flat_map(|(rank, text)| {
        text.split_inclusive(|&byte| byte == b'\n')
            .enumerate()
            .map(move |(nth, line)| (nth, rank, line))
    });
    let mut lines: Vec<(usize, usize, &[u8])> = of_rank.collect();
    lines.sort();
    let (at, victim) = (rng.random_range(0..lines.len()), rng.random_range(0..clean.len()));
    let (_, torn_rank, torn) = lines[at];
    let (head, tail) = torn.split_at(rng.random_range(0..torn.len()));
    let mut lost = Vec::new();
    match damage {
        Damage::Cut => lost.extend(lines.splice(at.., [(0, torn_rank, head)])),
        Damage::Beheaded => lost.extend(lines.splice(..=at, [(0, torn_rank, tail)])),
        Damage::Missing => lost.extend(lines.extract_if(.., |line| line.1 == victim)),
        Damage::NewestFirst => lines.reverse(),
        Damage::Twice => lines.extend(lines.clone()),
        Damage::EachLineTwice => lines = lines.iter().flat_map(|&line| [line, line]).collect(),
        _ => {}
    }
    let text = lines.iter().flat_map(|line| line.2).copied().collect();
    let files = BTreeMap::from([("job.log".to_owned(), (text, false))]);
    Damaged { files, excused: lost.iter().map(|line| line.1).collect() }
}

impl Damaged {
    fn save(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        for (name, (bytes, is_old)) in &self.files {
            fs::write(folder.join(name), bytes).unwrap();
            if *is_old {
                let file = fs::File::options().write(true).open(folder.join(name)).unwrap();
                file.set_modified(SystemTime::now() - Duration::from_secs(86_400)).unwrap();
            }
        }
    }

    /// `None` if nothing usable is left.
    fn diagnose(&self) -> Option<Diagnosis> {
        let folder = tempfile::tempdir().unwrap();
        self.save(folder.path());
        let job = import::load(&[folder.path().to_owned()], &Options::for_summary(), &|_, _| {});
        Some(diagnose(&job.ok()?))
    }
}

/// What is wrong with a diagnosis.
fn flaw(
    job: &Job,
    damage: Damage,
    excused: &[usize],
    found: &Diagnosis,
    clean: &Diagnosis,
) -> Option<&'static str> {
    let is_innocent =
        |&rank: &u32| job.faulty() != Some(rank as usize) && !excused.contains(&(rank as usize));
    let loses_nothing =
        matches!(damage, Damage::NewestFirst | Damage::Twice | Damage::EachLineTwice);
    // A flipped bit may make up a rank, which is then nobody's machine.
    let mut culprits = found.culprits.iter().filter(|&&rank| (rank as usize) < job.world());
    if culprits.any(is_innocent) {
        Some("an innocent rank is a culprit")
    } else if job.hangs() && found.verdict == Verdict::Healthy {
        Some("a hang is healthy")
    } else if loses_nothing && (found.verdict, &found.culprits) != (clean.verdict, &clean.culprits)
    {
        Some("the verdict is not the clean log's")
    } else {
        None
    }
}

/// `least_named`: the percentage of the faulty ranks that whole files must name.
fn check(formats: &[Format], jobs: u64, least_named: usize) {
    let jobs = std::env::var("DAMAGE_JOBS").map_or(jobs, |jobs| jobs.parse().unwrap());
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (mut wrong, mut inputs, mut faults, mut named, mut flips, mut framed) =
        (Vec::new(), 0, 0, 0, 0, 0);
    for seed in 0..jobs {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (job, format) = (Job::random(rng, now), formats[seed as usize % formats.len()]);
        if (job.fault == Fault::Network && !format.shows_ends())
            || (format == Format::Kineto && job.fault != Fault::None)
        {
            continue;
        }
        let whole: Vec<Vec<u8>> =
            (0..job.world()).map(|rank| format.write(&job, rank, 64, false)).collect();
        if whole.iter().all(Vec::is_empty) {
            continue;
        }
        let mut clean = None;
        for (nth, &damage) in [Damage::None].iter().chain(format.damages()).enumerate() {
            let damaged = match format.is_one_log() {
                true => damage_log(&whole, damage, rng),
                false => damage_files(&job, format, &whole, damage, rng),
            };
            let Some(found) = damaged.diagnose() else {
                assert_ne!(damage, Damage::None, "seed {seed}: {format:?} cannot be read");
                continue;
            };
            inputs += 1;
            if let (Damage::Flipped, &[rank]) = (damage, &damaged.excused[..]) {
                flips += 1;
                framed += usize::from(
                    job.faulty() != Some(rank) && found.culprits.contains(&(rank as u32)),
                );
            }
            if let (Damage::None, Some(rank), true) = (damage, job.faulty(), job.hangs()) {
                (faults, named) =
                    (faults + 1, named + usize::from(found.culprits == [rank as u32]));
            }
            let clean = clean.get_or_insert_with(|| found.clone());
            if let Some(flaw) = flaw(&job, damage, &damaged.excused, &found, clean) {
                let case = format!("{format:?}-{seed}-{nth}-{damage:?}")
                    .replace(|c: char| " ,:(){}".contains(c), "");
                std::env::var_os("DAMAGE_KEEP")
                    .inspect(|keep| damaged.save(&Path::new(keep).join(&case)));
                wrong.push(format!(
                    "{case}: {flaw}; {:?}, excused {:?}\n{found}",
                    job.fault, damaged.excused
                ));
            }
        }
    }
    println!(
        "{inputs} inputs, {} wrong; whole files name {named} of {faults} faulty ranks",
        wrong.len()
    );
    println!("{framed} of {flips} flipped bits frame their own rank");
    assert!(wrong.is_empty(), "{}", wrong[..wrong.len().min(40)].join("\n"));
    assert!(100 * named >= least_named * faults, "whole files name only {named} of {faults}");
}

#[test]
fn own_files() {
    check(&[own::Kind::Record, own::Kind::Snapshot, own::Kind::CallLog].map(Format::Own), 18, 50);
}

#[test]
fn pytorch_dumps() {
    let dump = |nth: usize| Format::Dump {
        backend: [Backend::Nccl, Backend::Nccl2][nth % 2],
        pickled: (nth / 2).is_multiple_of(2),
        only_unfinished: nth / 4 == 0,
    };
    check(&Vec::from_iter((0..8).map(dump)), 40, 50);
}

#[test]
fn rccl_logs() {
    check(&[Format::RcclText, Format::RcclBinary], 24, 40);
}

#[test]
fn nccl_lines() {
    check(&[Format::NcclFiles, Format::NcclLog], 24, 40);
}

#[test]
fn position_lines() {
    check(&[Format::Positions], 12, 50);
}

#[test]
fn json_lines() {
    let both = |numbered| [Format::JsonFiles { numbered }, Format::JsonLog { numbered }];
    check([true, false].map(both).as_flattened(), 64, 50);
}

#[test]
fn kineto_traces() {
    check(&[Format::Kineto], 100, 0);
}

#[test]
fn watchdog_lines() {
    check(&[Backend::Nccl, Backend::Nccl2].map(Format::Watchdog), 60, 0);
}
