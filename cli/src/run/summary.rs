//! What `run` prints when the job has ended: a short profile, or what went wrong.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::{Duration, Instant};

use collscope_analysis::diagnosis::{Diagnosis, Verdict, diagnose};
use collscope_model::Job;
use collscope_model::job::Liveness;
use collscope_record::reader::Process;
use collscope_report::table::{self, Column};
use collscope_report::{View, sites, summary, words};

use super::folder::Folder;
use super::{Ending, console, say};

const ROWS: usize = 5;
const WIDTH: usize = 98;
/// How long the first rank's `run` waits for the other ranks to end.
const PEERS: Duration = Duration::from_secs(3);
/// An interrupted job counts as hung if a rank had waited this long. Ranks that were busy die in
/// no particular order, and the first of them is not to blame.
const LONG_WAIT: Duration = Duration::from_secs(2);

/// `printed` is the verdict that was printed while the job ran.
pub fn print(
    folder: &Folder,
    ending: &Ending,
    rank: Option<u32>,
    printed: Option<Verdict>,
    outliving: &[u32],
) {
    let was_stopped = ending.interrupted.is_some() || ending.aborted;
    let has_failed = !ending.status.success() && !was_stopped;
    // Of a pipe that was closed, a shell says nothing either.
    if has_failed && ending.status.signal() != Some(libc::SIGPIPE) {
        let who = rank.map_or("the command".into(), |rank| format!("rank {rank}"));
        say(&format!("{who} {}", console::describe(ending)));
    }
    if !outliving.is_empty() {
        let pids: Vec<String> = outliving.iter().take(8).map(u32::to_string).collect();
        let more = if outliving.len() > pids.len() { " ..." } else { "" };
        say(&format!("the command left processes running: {}{more}", pids.join(" ")));
    }
    let dir = folder.argument();
    let where_to_look = format!("the evidence is saved; to read it: collscope analyze {dir}");
    if printed.is_some() && !ending.status.success() || ending.aborted {
        return printed.into_iter().for_each(|_| say(&where_to_look));
    }
    if !folder.is_first() {
        if has_failed {
            say(&where_to_look);
        }
        return;
    }

    let own = folder.own_processes();
    let job = load_when_ended(folder, &own, !ending.status.success());
    let fault = job.as_ref().and_then(|job| fault(folder, job, ending).map(|fault| (job, fault)));
    match (fault, job.as_ref().filter(|job| job.records() > 0)) {
        (Some((job, diagnosis)), _) if diagnosis.verdict != Verdict::Straggler => {
            let verdict = verdict(folder, job, &diagnosis);
            save_verdict(folder, &verdict);
            say(&format!("{verdict}collscope: {where_to_look}"));
        }
        (_, Some(job)) => {
            say(&format!("{}collscope: for more: collscope report {dir}", profile(job)))
        }
        (_, None) if has_failed => {
            say(&format!("the job made no collective call; its output is in {dir}"))
        }
        (_, None) => say(&format!(
            "no MPI, NCCL or PyTorch call was seen (a statically linked MPI, or an NCCL before \
             2.27, cannot be seen); the output is saved in {dir}"
        )),
    }
}

fn load_when_ended(folder: &Folder, own: &[Process], with_console: bool) -> Option<Job> {
    let start = Instant::now();
    loop {
        let job = folder.load(own, with_console)?;
        let is_running = job.ranks().iter().any(|rank| rank.liveness == Liveness::Alive);
        if !is_running || folder.launcher.is_none() || start.elapsed() > PEERS {
            return Some(job);
        }
        thread::sleep(Duration::from_millis(50).max(start.elapsed() / 2));
    }
}

/// The diagnosis, if it finds a fault that the signal which stopped the job did not cause.
fn fault(folder: &Folder, job: &Job, ending: &Ending) -> Option<Diagnosis> {
    let diagnosis = diagnose(job);
    let had_waited = ending.interrupted.is_none_or(|signalled| {
        let op = |rank, op: usize| job.rank(rank)?.ops.get(op);
        let ops = diagnosis.stuck.iter().filter_map(|stuck| op(stuck.rank, stuck.op));
        let waits = ops.filter_map(|op| op.started.or(op.begin));
        // A frozen rank that the launcher woke has let the others out of their ops.
        let freezes = diagnosis.culprits.iter().filter_map(|&rank| job.rank(rank)?.frozen);
        let woken = freezes.filter(|&(_, until)| until >= signalled).map(|(from, _)| from);
        waits.chain(woken).any(|since| Duration::from_nanos(signalled.since(since)) >= LONG_WAIT)
    });
    // A launcher stops the other ranks when one has failed.
    let failed_first = diagnosis.cause.is_some() && !diagnosis.culprits.is_empty();
    let counts = had_waited || (failed_first && folder.launcher.is_some());
    // A lone process has said for itself why it failed.
    let has_ranks = !job.ranks().is_empty() || !diagnosis.culprits.is_empty();
    (diagnosis.verdict.is_fault() && counts && has_ranks).then_some(diagnosis)
}

/// The verdict as `analyze` gives it, unless it rests on records that may only be on other hosts.
pub fn verdict(folder: &Folder, job: &Job, diagnosis: &Diagnosis) -> String {
    let stacks = collscope_analysis::stacks::group(job, &diagnosis.culprits);
    let size = job.world_size().max(job.comms().iter().filter_map(|comm| comm.size).max());
    let absent = Vec::from_iter((0..size.unwrap_or(0)).filter(|&rank| job.rank(rank).is_none()));
    let has_observed_cause = job
        .observations()
        .iter()
        .any(|seen| seen.rank.is_some_and(|rank| diagnosis.culprits.contains(&rank)));
    if absent.is_empty() || job.ranks().is_empty() || has_observed_cause {
        return format!("{diagnosis}{stacks}");
    }
    let blames_only_known = diagnosis.culprits.iter().all(|&rank| job.rank(rank).is_some());
    let known = match !diagnosis.culprits.is_empty() && blames_only_known {
        true => format!("{diagnosis}{stacks}note: "),
        false => String::new(),
    };
    format!(
        "{known}{} has no record of rank{} {}, which died early or ran on a host that does not share \
         it.\n  For the whole job's verdict, give `collscope analyze` the output of all hosts.\n",
        folder.argument(),
        if absent.len() == 1 { "" } else { "s" },
        collscope_model::text::rank_ranges(&absent, 8),
    )
}

pub fn save_verdict(folder: &Folder, verdict: &str) {
    let _ = fs::write(folder.path.join(format!("verdict-{}.txt", folder.supervisor)), verdict);
}

/// A line of totals, the step time and what slows it, and the costliest call sites, or else ops.
fn profile(job: &Job) -> String {
    let view = View::new(job);
    let mut text = format!("{}, {}", view.ranks(), words::counted(view.profile.totals.ops, "op"));
    if let Some(time) = view.time_per_rank() {
        text += &format!("; {time} in ops per rank");
    }
    for line in summary::lines(&view) {
        text += &format!("\n  {}", table::wrap(&line, 96).replace('\n', "\n  "));
    }
    let sites = sites::rows(&view, ROWS);
    let lines = match sites.is_empty() {
        true if view.profile.rows.is_empty() => Vec::new(),
        true => costliest_rows(&view),
        false => table::lines(&sites::COLUMNS, &sites, WIDTH),
    };
    lines.iter().fold(text + "\n", |text, line| format!("{text}  {line}\n"))
}

fn costliest_rows(view: &View<'_>) -> Vec<String> {
    let titles = ["size", "ops", "p50", "p99", "time"].map(Column::Figure);
    let columns = [&[Column::Words("op"), Column::Text("on")], &titles[..]].concat();
    let rows = view.by_cost().into_iter().take(ROWS).map(|(group, row)| {
        let times = collscope_analysis::stats::quantiles_ns(&row.totals.latency, [0.5, 0.99]);
        vec![
            row.kind.op.to_string(),
            words::group_label(view.job, &view.groups[group]),
            words::size(&row.kind),
            words::count(row.totals.ops),
            words::duration(times.map(|times| times[0])),
            words::duration(times.map(|times| times[1])),
            words::percent(view.profile.share(row)),
        ]
    });
    table::lines(&columns, &rows.collect::<Vec<_>>(), WIDTH)
}
