//! What to do next.

use collscope_model::Job;
use collscope_model::job::Source;

use super::lines;
use crate::diagnosis::graph::Graph;
use crate::diagnosis::roots::{Link, RootKind as Kind, Subject};
use crate::diagnosis::table::Conclusion;
use crate::finding::{Finding, Verdict};
use crate::words;

/// The one thing to do first about a cause.
pub fn next_action(graph: &Graph, found: &Conclusion) -> Option<String> {
    let matching = graph.matching;
    let named = if found.culprits.is_empty() { &found.suspects } else { &found.culprits };
    let (who, records) = (words::ranks(named), lines::records(matching, named));
    let left = records
        .iter()
        .any(|&rank| graph.ranks.has_finalized(rank) || lines::exited_first(graph, rank));
    let has_other_tag = |link: &Link| lines::other_tag(matching, &graph.ops[link.inside]).is_some();
    let other_tag =
        matches!(&found.root.subject, Subject::Cycle(links) if links.iter().any(has_other_tag));
    Some(match (found.verdict, found.root.kind) {
        (_, Kind::AbsentOrExtra | Kind::ExtraCall) => {
            "find the branch or the loop bound that lets only some ranks reach this call".to_owned()
        }
        (_, Kind::Dropped) => format!("find the early return or error on {who} that drops the op"),
        (_, Kind::Froze) => {
            format!(
                "find what stopped {who}: a signal, a debugger, a paused container, or swapping"
            )
        }
        (_, Kind::NoProgress) => {
            format!("see what {who} does between posting the op and waiting for it")
        }
        (Verdict::MissingRank, _) if left => {
            format!(
                "find what made {who} leave early: a branch, a loop bound or an error in its log"
            )
        }
        (Verdict::MissingRank, _) => match crate::stacks::shared_line(matching.job, named) {
            Some(line) => format!("find what keeps {who} in {line}"),
            None => {
                format!("look at the stack and the log of {who}, to see what follows the last op")
            }
        },
        (Verdict::Mismatch, _) => {
            "compare the calls above, and find what makes them depend on the rank".to_owned()
        }
        (Verdict::Deadlock, _) if other_tag => {
            "compare the tags of the send and the receive above".to_owned()
        }
        (Verdict::Deadlock, _) => {
            "make all ranks issue the calls above in one order, or issue them without blocking"
                .to_owned()
        }
        (Verdict::DeadRank, _) => {
            format!("read the log of {who}, and the kernel's log there for an out-of-memory kill")
        }
        (Verdict::StalledRank, _) => format!("check the device and the network link of {who}"),
        (Verdict::AllStuck, _) if named.is_empty() => {
            "check the network, and the library's own warnings".to_owned()
        }
        (Verdict::AllStuck, _) => {
            format!("check the network and the library's own warnings, starting at {who}")
        }
        _ => return None,
    })
}

/// The verdict where the ranks that the evidence points to have no numbers.
pub fn nameless(job: &Job) -> Finding {
    let summary = "the input does not say which rank is which".to_owned();
    Finding::new(Verdict::Inconclusive, summary).with(what_to_record(job))
}

/// What to record next time, so that the answer is certain.
pub fn what_to_record(job: &Job) -> Vec<String> {
    const PLUGIN: &str = "run with NCCL_PROFILER_PLUGIN=libnccl_profiler_collscope.so and \
                          COLLSCOPE_DIR set, which records when each op ends";
    const DUMPS: &str = "for PyTorch, set TORCH_FR_BUFFER_SIZE=2000 and keep every rank's dump";
    let members = job.ranks().iter().flat_map(|rank| &rank.members);
    let unwatched = crate::sorted(members.filter_map(|member| member.unwatched));
    if !unwatched.is_empty() {
        return unwatched.iter().rev().map(ToString::to_string).collect();
    }
    let lines = job.ranks().iter().flat_map(|rank| match rank.source {
        Source::NcclLog if !rank.identified => {
            &["set NCCL_DEBUG_SUBSYS=INIT,COLL, so that the log names its ranks", PLUGIN][..]
        }
        Source::NcclLog | Source::RcclLog | Source::TorchWatchdog => &[PLUGIN, DUMPS],
        Source::TorchDump => {
            &["dump all ranks once the job has stopped, and keep every file", PLUGIN]
        }
        _ => &["set COLLSCOPE_DIR on every rank, keep all its files, and let a hang reach its \
                timeout"],
    });
    let mut advice: Vec<&str> = Vec::new();
    for line in lines {
        if !advice.contains(line) {
            advice.push(line);
        }
    }
    advice.into_iter().map(|line| format!("next time: {line}")).collect()
}
