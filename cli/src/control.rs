//! `collscope dump` and `collscope set`: requests to a live job, through its control file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use collscope_model::job::Liveness;
use collscope_model::text::printable;
use collscope_record::control::{Control, NetworkPace, Start};
use collscope_record::layout::FileKind;
use collscope_record::reader::{self, Process};

use crate::output::{Exit, print};

/// How long the ranks have to answer.
const PATIENCE: Duration = Duration::from_secs(15);
/// How far ahead a change of weight is placed, so that every rank hears of it in time.
const NOTICE: Duration = Duration::from_secs(1);
/// On a network file system, ranks see a change this much later, and also poll less often.
const NETWORK_DELAY: Duration = Duration::from_secs(4);

/// Ask every rank of a live job to dump its flight record. The job goes on.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  collscope dump records && collscope analyze records")]
pub struct DumpArgs {
    /// The job's `dir`
    dir: PathBuf,
}

/// Change the sampling weight of a live job, on all its ranks at the same op.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  collscope set records --weight 100                 trace one op in 100
  collscope set records --library mccl --weight 0    stop tracing one library")]
pub struct SetArgs {
    /// The job's `dir`
    dir: PathBuf,
    /// Change only this library's weight
    #[arg(long, value_name = "NAME")]
    library: Option<String>,
    /// Trace one op in N; 0 or less traces none
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    weight: i64,
}

pub fn dump(args: DumpArgs) -> Result<Exit> {
    let live = live_processes(&args.dir)?;
    let serial = request(&args.dir, |control| control.request_dump(false))?;
    let answered = wait_for(&live, serial);
    let (dumped, failed): (Vec<_>, Vec<_>) =
        answered.iter().partition(|process| process.dump_done >= serial);
    for process in &failed {
        log::warn!("{} could not write its dump; its log says why", describe(process));
    }
    print(&format!(
        "{} of {} processes dumped, to {} unless their dump_file says otherwise\n",
        dumped.len(),
        live.len(),
        args.dir.display()
    ))?;
    Ok(if dumped.len() == live.len() { Exit::Done } else { Exit::Fault })
}

pub fn set(args: SetArgs) -> Result<Exit> {
    let library = args.library.as_deref().map(str::trim);
    let before = live_processes(&args.dir)?;
    let earlier = counts(&before, library);
    if let (Some(library), true) = (library, earlier.is_empty()) {
        let comms = before.iter().flat_map(|process| &process.comms);
        let known: std::collections::BTreeSet<&str> = comms.map(|comm| &*comm.library).collect();
        let known = Vec::from_iter(known).join(", ");
        bail!("the job has no communicator of the library {library:?}; it has: {known}");
    }
    // A second look gives each communicator's rate. Snapshots are fresh only after a request.
    let networked = before.iter().any(|process| process.kind == FileKind::Snapshot);
    let look = || {
        if networked {
            wait_for(&before, request(&args.dir, Control::request_refresh)?);
        }
        anyhow::Ok((Instant::now(), counts(&reread(&before), library)))
    };
    let (start, first) = look()?;
    std::thread::sleep(Duration::from_millis(250));
    let (end, second) = look()?;
    let notice =
        if networked { NETWORK_DELAY + poll_period(&before) } else { NOTICE } + end.elapsed();
    let ahead = notice.div_duration_f64(end - start);
    let from = second.iter().map(|(comm, now)| {
        let then = first.get(comm).unwrap_or(&[0; 2]);
        let margin = |which: usize| (now[which].saturating_sub(then[which]) as f64 * ahead) as u64;
        // A job that is between steps may issue a burst before its ranks have heard.
        let counts = [0, 1].map(|which| now[which].saturating_add(margin(which).max(256)));
        Start { library: comm.0.clone(), id: comm.1, counts }
    });
    let from: Vec<Start> = from.collect();

    let change = |control: &mut Control| control.request_weight(library, args.weight, from.clone());
    let answered = wait_for(&before, request(&args.dir, change)?);
    let (what, weight) = (library.map_or("every library".into(), printable), args.weight);
    let mut text = format!(
        "weight {weight} for {what}: {} of {} processes have it\n",
        answered.len(),
        before.len()
    );
    for Start { id, counts: [count, _], .. } in from.iter().take(8) {
        text += &format!("  communicator {id:#x} changes at count {count}\n");
    }
    if from.len() > 8 {
        text += &format!("  and {} more communicators\n", from.len() - 8);
    }
    print(&text)?;
    Ok(if answered.len() == before.len() { Exit::Done } else { Exit::Fault })
}

/// How often the ranks read the control file, at the slowest.
fn poll_period(processes: &[Process]) -> Duration {
    let sizes = processes.iter().flat_map(|process| &process.comms).map(|comm| comm.size);
    NetworkPace::of_job(sizes.fold(processes.len() as u32, u32::max)).poll()
}

/// The highest counts on each live communicator, over its ranks.
fn counts(processes: &[Process], library: Option<&str>) -> BTreeMap<(String, u64), [u64; 2]> {
    let key = collscope_profiler::library_key;
    let comms = processes.iter().flat_map(|process| &process.comms).filter(|comm| !comm.closed);
    let mut highest = BTreeMap::<_, [u64; 2]>::new();
    for comm in
        comms.filter(|comm| library.is_none_or(|library| key(library) == key(&comm.library)))
    {
        let counts = highest.entry((key(&comm.library), comm.id)).or_default();
        *counts = [0, 1].map(|which| counts[which].max(comm.counts[which]));
    }
    highest
}

fn live_processes(dir: &Path) -> Result<Vec<Process>> {
    let files = reader::files_in(dir).with_context(|| format!("cannot read {}", dir.display()))?;
    let mut processes = reader::processes(&files, &mut |warning| log::warn!("{warning}"));
    if processes.is_empty() {
        bail!("{} holds no collscope record; give the job's `dir`", dir.display());
    }
    reader::judge_liveness(&mut processes);
    let Some(first_live) = processes.iter().find(|process| process.liveness == Liveness::Alive)
    else {
        bail!(
            "no process is running in {0}; `collscope analyze {0}` reads what they left",
            dir.display()
        );
    };
    let start_ns = first_live.start_ns;
    for process in
        processes.iter().filter(|p| p.liveness == Liveness::Silent && p.as_of_ns >= start_ns)
    {
        log::warn!(
            "{} is dead or frozen and will not answer; its record is still there",
            describe(process)
        );
    }
    processes.retain(|process| process.liveness == Liveness::Alive);
    Ok(processes)
}

fn reread(processes: &[Process]) -> Vec<Process> {
    let files: Vec<PathBuf> = processes.iter().map(|process| process.path.clone()).collect();
    reader::processes(&files, &mut |_| {})
}

fn request(dir: &Path, change: impl FnOnce(&mut Control)) -> Result<u64> {
    let control = Control::update(dir, change);
    Ok(control
        .with_context(|| format!("cannot write the control file in {}", dir.display()))?
        .serial())
}

/// The processes that carried out a request in time. The others are named in warnings.
fn wait_for(processes: &[Process], serial: u64) -> Vec<Process> {
    let start = Instant::now();
    let (mut answered, mut waiting) = (Vec::new(), processes.to_vec());
    while !waiting.is_empty() && start.elapsed() < PATIENCE + poll_period(processes) {
        std::thread::sleep(Duration::from_millis(50));
        for process in reread(&std::mem::take(&mut waiting)) {
            match process.liveness {
                _ if process.control_done == serial => answered.push(process),
                Liveness::Exited => log::warn!("{} exited before it answered", describe(&process)),
                _ if process.control_done > serial && !was_ahead(processes, &process, serial) => {
                    answered.push(process)
                }
                _ => waiting.push(process),
            }
        }
    }
    waiting.iter().for_each(|process| log::warn!("{} did not answer", describe(process)));
    answered
}

/// A control file that was deleted numbers its requests from 1 again.
fn was_ahead(before: &[Process], process: &Process, serial: u64) -> bool {
    before.iter().any(|earlier| earlier.nonce == process.nonce && earlier.control_done > serial)
}

fn describe(process: &Process) -> String {
    format!("process {} on {}", process.pid, process.host.as_deref().unwrap_or("an unknown host"))
}
