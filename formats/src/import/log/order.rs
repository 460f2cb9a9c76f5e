//! Puts right the logs that a log service saved newest first, or with its lines twice.

use rustc_hash::{FxHashMap, FxHashSet};

use super::watchdog::Report;
use crate::import::calls::{Ending, Init, Process, Record, What};

/// Repairs what was read from one log, and says what was wrong with it.
pub fn repair(processes: &mut [Process], reports: &mut [Report]) -> Vec<String> {
    let mut faults = Vec::new();
    let votes = processes.iter().map(|process| direction(&process.records));
    if votes.sum::<i64>() + direction_of_reports(reports) < 0 {
        reports.reverse();
        processes.iter_mut().for_each(reverse);
        faults.push("its newest lines come first, so it was read backwards".to_owned());
    }
    let repeats: Vec<bool> = processes.iter_mut().filter_map(remove_repeats).collect();
    if repeats.contains(&false) {
        faults.push(
            "it has some of NCCL's lines twice, so the calls cannot be counted: give one copy of \
             the job's output"
                .to_owned(),
        );
    } else if !repeats.is_empty() {
        faults.push("it has NCCL's lines twice, and each was read once".to_owned());
    }
    faults
}

/// Positive if the calls are in the order in which they were made, negative if in the reverse.
fn direction(records: &[Record]) -> i64 {
    let mut last: FxHashMap<u64, &What> = FxHashMap::default();
    let (mut counts, mut lives) = (0i64, 0i64);
    for Record { what, .. } in records {
        let comm = match what {
            What::Op(op) => op.comm,
            What::Init(init) => init.comm.unwrap_or(0),
            What::Destroy { comm, .. } => *comm,
            _ => continue,
        };
        match (last.insert(comm, what), what) {
            (Some(What::Op(before)), What::Op(op)) => {
                counts += op.op_count.cmp(&before.op_count) as i64
            }
            (Some(What::Init(_)), What::Op(_)) | (Some(What::Op(_)), What::Destroy { .. }) => {
                lives += 1
            }
            (Some(What::Op(_)), What::Init(_)) | (Some(What::Destroy { .. }), What::Op(_)) => {
                lives -= 1
            }
            (Some(What::Init(before)), What::Init(init)) if before.id == init.id => {
                lives += i64::from(before.unfinished) - i64::from(init.unfinished);
            }
            _ => {}
        }
    }
    counts.signum() + lives.signum()
}

/// The same for watchdog lines: a process's times rise, and an op's line precedes its group's.
fn direction_of_reports(reports: &[Report]) -> i64 {
    let mut last = FxHashMap::default();
    let named = reports.iter().filter(|report| report.speaker.global.is_some());
    let votes = named.filter_map(|report| {
        let before: &Report = last.insert(report.speaker.global, report)?;
        let by_time = report.stamp.zip(before.stamp).map_or(0, |(now, then)| now.cmp(&then) as i64);
        let is_op = |report: &Report| i64::from(report.work.is_some() && report.tag.is_none());
        let same_op = before.failed.is_some() && before.failed == report.failed;
        let stamped = report.stamp.is_some() == before.stamp.is_some();
        Some(if by_time == 0 && same_op && stamped {
            is_op(before) - is_op(report)
        } else {
            by_time
        })
    });
    votes.sum::<i64>().signum()
}

fn reverse(process: &mut Process) {
    process.records.reverse();
    process.lines = process.lines.map(|(first, last)| (u64::MAX - last, u64::MAX - first));
    // What was not read is its start, so no call has a known position.
    if process.ending == Ending::Cut {
        process.records.retain(|record| matches!(record.what, What::Init(_)));
    }
}

/// If a communicator is made twice, says whether the second copy of the calls could be taken out.
fn remove_repeats(process: &mut Process) -> Option<bool> {
    let records = &mut process.records;
    let has_id = |record: &Record| matches!(&record.what, What::Init(init) if init.id.is_some());
    let first = records.iter().position(has_id)?;
    let again = records[first + 1..].iter().position(|record| *record == records[first])? + 1;
    if records.iter().zip(&records[again..]).all(|(a, b)| a == b) && records.len() >= 2 * again {
        // The whole log follows itself.
        if again > 1 || records.iter().all(has_id) {
            records.truncate(again);
            return Some(true);
        }
    }
    if records.len().is_multiple_of(2) && records.chunks(2).all(|pair| pair[0] == pair[1]) {
        *records = records.iter().step_by(2).cloned().collect();
        return Some(true);
    }
    let is_made_again = |live: &mut FxHashSet<_>, init: &Init| {
        init.id.is_some()
            && !init.unfinished
            && !live.insert((init.comm, init.id, init.split.map(|split| split.count)))
    };
    let mut live = FxHashSet::default();
    let repeated = records.iter().any(|record| match &record.what {
        What::Init(init) => is_made_again(&mut live, init),
        What::Destroy { comm, .. } | What::Abort { comm } => {
            live.retain(|made| made.0 != Some(*comm));
            false
        }
        _ => false,
    });
    repeated.then(|| {
        records.truncate(first + 1);
        process.ending = Ending::Cut;
        false
    })
}
