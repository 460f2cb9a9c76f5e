//! How an explanation is said. Nothing is decided here.

use collscope_model::job::{Observation, ObservationKind, SIGNALS};

use super::{Basis, CauseKind, Explanation};
use crate::{sorted, words};

/// How many lines of evidence the text quotes. The JSON has more.
const QUOTED: usize = 3;
/// How much of each.
const QUOTED_BYTES: usize = 400;

/// What to record, for a log that does not show why its job failed.
pub const RECORD_NEXT_TIME: &str = "run the job under `collscope run`, which records each rank's ops, \
    stack and exit; or set TORCH_FR_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and keep the \
    standard error of every node";

/// The explanation in one line.
pub fn summary(found: &Explanation<'_>) -> String {
    let lead = found.evidence[0];
    let who = who(found, &found.culprits);
    match found.basis {
        Basis::Failed => format!("{who} {}", deed(lead, found.culprits.len().max(1))),
        Basis::FailedEverywhere => {
            format!("the ranks failed alike, so none stands out: each {}", deed(lead, 1))
        }
        Basis::Left if found.culprits.is_empty() => {
            format!(
                "{} {}, and the log does not say why",
                self::who(found, &found.suspects),
                deed(lead, 1)
            )
        }
        Basis::Left => {
            format!("{who} {} while the job was running, and did not say why", deed(lead, 1))
        }
        Basis::Stopped if found.kind == CauseKind::Scheduler => {
            "the scheduler ended the job".into()
        }
        Basis::Stopped => "the job was stopped from outside".into(),
        Basis::Link => "the network failed between ranks".into(),
        Basis::CallsDiffer if found.culprits.is_empty() => "ranks made different calls".into(),
        Basis::CallsDiffer => format!("{who} made a different call from the other ranks"),
        Basis::NeverMet if found.culprits.is_empty() => "the ranks never all connected".into(),
        Basis::NeverMet => format!("the other ranks waited in vain for {who} to connect"),
        Basis::Named => format!("{who} never reached a barrier, and the log does not say why"),
        Basis::HostVanished => format!(
            "ranks lost their connections to {}, which printed nothing more",
            lead.host.as_deref().unwrap_or("a host")
        ),
        Basis::Library => "the communication library failed".into(),
        Basis::Silence if found.suspects.is_empty() => {
            "the job failed, and the log does not say why".into()
        }
        Basis::Silence => format!(
            "the log does not say why the job failed, but {} printed nothing while the others waited",
            self::who(found, &found.suspects)
        ),
    }
}

/// Ranks, with the host and process of a single one.
fn who(found: &Explanation<'_>, ranks: &[u32]) -> String {
    let about: Vec<&&Observation> =
        found.evidence.iter().filter(|seen| seen.rank == ranks.first().copied()).collect();
    let is_one = ranks.len() == 1 || ranks.is_empty() && found.basis == Basis::Failed;
    let host = about.iter().find_map(|seen| seen.host.as_deref()).map(str::to_owned);
    let pid = about.iter().find_map(|seen| seen.pid).map(|pid| format!("pid {pid}"));
    let place: Vec<String> = host.into_iter().chain(pid).filter(|_| is_one).collect();
    let name = if ranks.is_empty() { "a process".to_owned() } else { words::ranks(ranks) };
    if place.is_empty() { name } else { format!("{name} ({})", place.join(", ")) }
}

fn deed(seen: &Observation, count: usize) -> String {
    match seen.kind {
        ObservationKind::GpuOutOfMemory => "ran out of GPU memory".into(),
        ObservationKind::HostOutOfMemory => "ran out of host memory".into(),
        ObservationKind::SharedMemory => "ran out of shared memory".into(),
        ObservationKind::GpuError => "had a GPU error".into(),
        ObservationKind::Exit(code) => format!("exited with code {code}"),
        ObservationKind::Died => "ended".into(),
        ObservationKind::Signal(number) => {
            let name = SIGNALS
                .iter()
                .find(|signal| signal.0 == number)
                .map(|signal| format!(" ({})", signal.1));
            format!(
                "{} killed by signal {number}{}",
                words::agree(count, "was", "were"),
                name.unwrap_or_default()
            )
        }
        _ => "raised an error".into(),
    }
}

/// The lines that show it, each after its place.
pub fn quotes(found: &Explanation<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    let mut quoted: Vec<&Observation> = Vec::new();
    for &seen in &found.evidence {
        let is_new = |other: &&Observation| match seen.kind {
            ObservationKind::Exit(_) if other.rank == seen.rank => false,
            _ if seen.kind.is_ending() && other.kind.is_waiting() => false,
            ObservationKind::Exception => other.text != seen.text,
            ObservationKind::Mismatch | ObservationKind::Timeout => {
                other.kind != seen.kind || other.call != seen.call
            }
            _ => other.kind != seen.kind || other.pid.is_none() && seen.pid.is_some(),
        };
        if quoted.len() == QUOTED || !quoted.iter().all(is_new) {
            continue;
        }
        quoted.push(seen);
        let file = seen.file.as_ref().map(|file| file.display().to_string()).unwrap_or_default();
        let line = seen.line.map(|line| format!(":{line}")).unwrap_or_default();
        let text = &seen.text[..seen.text.floor_char_boundary(QUOTED_BYTES)];
        lines.push(format!(
            "{file}{line}: {text}{}",
            if text.len() < seen.text.len() { "..." } else { "" }
        ));
        lines.extend(seen.raised_at.as_ref().map(|frame| {
            let function = frame.function.as_ref().map(|name| format!(" in {name}"));
            format!("  raised at {}{}", frame.place(), function.unwrap_or_default())
        }));
    }
    lines
}

/// The ranks that only suffered from it.
pub fn victims(found: &Explanation<'_>) -> Vec<String> {
    let of_kind = |kind| {
        sorted(found.victims.iter().filter(|victim| victim.1 == kind).map(|victim| victim.0))
    };
    let groups = [
        (of_kind(ObservationKind::Timeout), "timed out", "timed out"),
        (of_kind(ObservationKind::PeerLost), "lost a connection", "lost a connection"),
        (of_kind(ObservationKind::Blocked), "was blocked", "were blocked"),
        (found.stopped.clone(), "was stopped by its launcher", "were stopped by their launcher"),
    ];
    let groups = groups.iter().filter(|group| !group.0.is_empty());
    let groups: Vec<String> = groups
        .map(|(ranks, one, many)| {
            format!("{} {}", words::ranks(ranks), words::agree(ranks.len(), one, many))
        })
        .collect();
    let lead = if found.basis == Basis::Silence { "" } else { "as a result, " };
    Vec::from_iter((!groups.is_empty()).then(|| format!("{lead}{}", groups.join("; "))))
}

/// The one thing to do next.
pub fn advice(found: &Explanation<'_>) -> &'static str {
    let lead = found.evidence[0];
    let by_kind = match (found.kind, lead.kind) {
        (CauseKind::OutOfMemory, _) => {
            "lower the batch size or the sequence length, or checkpoint activations; if one rank alone ran out, look for an oversized batch or another process on its GPU"
        }
        (CauseKind::HostOutOfMemory, _) => {
            "ask for more memory (Slurm's --mem, the pod's limit), or use fewer loader workers and load checkpoints on one rank per host"
        }
        (CauseKind::SharedMemory, _) => {
            "enlarge /dev/shm: docker run --shm-size=16g, or in Kubernetes an emptyDir with medium: Memory"
        }
        (CauseKind::GpuError, _) => {
            "run again with CUDA_LAUNCH_BLOCKING=1 to find the kernel; if it stays with one host, look for Xid lines in that host's dmesg"
        }
        (_, ObservationKind::LibraryError) => {
            "run again with NCCL_DEBUG=WARN, which prints the error behind this one"
        }
        (CauseKind::Exception, _) if found.basis == Basis::FailedEverywhere => {
            "fix this error in the program or its settings; one rank is enough to reproduce it"
        }
        (CauseKind::Exception, _) => "fix this error; the other ranks' errors will go with it",
        (_, ObservationKind::Signal(9)) => {
            "SIGKILL is most often the kernel's answer to a lack of memory: look for \"Killed process\" in that host's dmesg, or at the job's memory limit"
        }
        (_, ObservationKind::Signal(7)) => {
            "check that /dev/shm is not full, and that no mapped file was truncated"
        }
        (_, ObservationKind::Signal(4..=8 | 11)) => {
            "read its stack; if none was saved, run again with PYTHONFAULTHANDLER=1 for Python, or with `ulimit -c unlimited` and open the core in gdb"
        }
        (CauseKind::Signal, _) => {
            "find what sent the signal: a user, a closed terminal, a timeout, or the eviction of a pod"
        }
        (CauseKind::Scheduler, _) => {
            "see why with `sacct -j JOB -o state,reason`, and resume from the last checkpoint"
        }
        (CauseKind::Network, _) => {
            "check the ports and cables of the hosts at both ends (ibstat, the switch's error counters), then test the pair with ib_write_bw"
        }
        (CauseKind::Mismatch, _) => {
            "find the branch or the tensor shape that depends on the rank or its data, just before this call"
        }
        (CauseKind::Rendezvous, _) => {
            "check that every process started, with the same MASTER_ADDR, MASTER_PORT and world size, and that each host can reach that address"
        }
        (_, ObservationKind::Exit(0)) => {
            "give every rank the same number of steps, or use DistributedDataParallel's join()"
        }
        (_, ObservationKind::Unreachable) => {
            "see whether that host was preempted or rebooted, and read its own log"
        }
        (_, ObservationKind::Exit(_)) if found.basis == Basis::Left => {
            "read that rank's own output, and look for where the program exits with this code"
        }
        _ => RECORD_NEXT_TIME,
    };
    lead.advice.unwrap_or(by_kind)
}

/// Why these ranks are suspects, when the failure names no rank.
pub fn awaited(ranks: &[u32]) -> Option<String> {
    let who = words::ranks(ranks);
    (!ranks.is_empty()).then(|| format!("when the job ended, others were waiting for {who}"))
}
