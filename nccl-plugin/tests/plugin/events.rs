//! Compares what the stand-in sends with what real NCCL releases sent.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::{env, fs};

use crate::host::{Run, event_log};

/// Each event of rank 0's calls and launches in order, with the channels that reported for it.
/// Handles, threads and times are left out, and so is the protocol, which NCCL's tuning picks.
pub fn outline(log: &str) -> Vec<String> {
    let (mut events, mut tasks) = (Vec::<String>::new(), HashMap::new());
    let mut channels = BTreeMap::<usize, Vec<&str>>::new();
    for line in log.lines().take_while(|line| !line.starts_with("# Rank 1")) {
        let words: Vec<&str> = line.split_whitespace().collect();
        let [_, "start", handle, parent, ref event @ ..] = words[..] else { continue };
        if event[0] == "KernelCh" {
            let task = tasks[parent.trim_start_matches("parent=")];
            channels.entry(task).or_default().push(event[1]);
        } else {
            tasks.insert(handle, events.len());
            let known = event.iter().filter(|word| !word.starts_with("RING/"));
            events.push(known.copied().collect::<Vec<_>>().join(" "));
        }
    }
    for (task, mut channels) in channels {
        channels.sort_unstable();
        events[task] += &format!(" -> {}", channels.join(" "));
    }
    events
}

/// A log begins with the release and the program: `# NCCL 2.30.7: ... job 'b[sr]' RANKS STEPS`.
/// Gives how many were compared. Those of a job that a rank left are not.
fn compare_logs_in(folder: &Path) -> usize {
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let logs = files.filter(|path| path.extension().is_some_and(|it| it == "txt"));
    let compare = |path: &Path| {
        let real = fs::read_to_string(path).unwrap();
        let head = real.lines().next().filter(|head| !head.contains("JOB_STOP_AT"))?;
        let (release, calls) = (head.split('.').nth(1)?, head.split('\'').nth(1)?);
        let (graph, steps) =
            (if head.contains("JOB_GRAPH=1") { "G" } else { "" }, head.rsplit(' ').next()?);
        let run = Run::new().with("EVENT_LOG", "events");
        let _rank = run.start_job(event_log(), &format!("{release} 0 {graph}{calls} {steps}"));
        let played = fs::read_to_string(run.path().join("events")).unwrap();
        assert_eq!(outline(&played), outline(&real), "{}", path.display());
        Some(())
    };
    logs.filter_map(|path| compare(&path)).count()
}

#[test]
#[ignore = "needs OUTSIDE_CASES"]
fn the_stand_in_sends_what_nccls_host_code_sent_on_a_faked_gpu() {
    let cases = env::var_os("OUTSIDE_CASES").expect("OUTSIDE_CASES names the folder");
    assert_eq!(compare_logs_in(&Path::new(&cases).join("nccl-events")), 7);
}
