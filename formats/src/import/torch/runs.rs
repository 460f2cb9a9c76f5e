//! Sorts dumps into runs. A dump carries no run id, so two dumps of one rank, another world size
//! or a much older file are the only signs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use collscope_model::job::{History, JobBuilder, Time};
use rustc_hash::FxHashMap;

use super::dump::Dump;
use crate::import::files::{Pattern, some_paths};

/// A file is left over from an earlier run only if it is older by this much.
const LEFTOVER_AGE: Duration = Duration::from_secs(60);

/// Dumps that belong together, with at most one for each rank and library.
#[derive(Default)]
struct Set {
    dumps: Vec<Dump>,
    by_rank: FxHashMap<u32, Vec<usize>>,
    world_size: Option<u32>,
    /// When its last entry was made.
    latest: Option<Time>,
    modified: Option<SystemTime>,
}

impl Set {
    /// The dump here that takes the same place.
    fn rival(&self, dump: &Dump) -> Option<usize> {
        let same_rank = self.by_rank.get(&dump.rank?)?;
        same_rank.iter().copied().find(|&index| !is_other_backend(&self.dumps[index], dump))
    }

    fn accepts(&self, dump: &Dump) -> bool {
        let same_world = self.world_size.zip(dump.world_size()).is_none_or(|(a, b)| a == b);
        same_world && self.rival(dump).is_none_or(|index| same_process(&self.dumps[index], dump))
    }

    fn add(&mut self, dump: Dump) {
        self.world_size = self.world_size.or(dump.world_size());
        self.latest = self.latest.max(dump.span().map(|span| span.1));
        self.modified = self.modified.max(dump.modified);
        if let Some(index) = self.rival(&dump) {
            if worth(&dump) > worth(&self.dumps[index]) {
                self.dumps[index] = dump;
            }
            return;
        }
        if let Some(rank) = dump.rank {
            self.by_rank.entry(rank).or_default().push(self.dumps.len());
        }
        self.dumps.push(dump);
    }
}

/// The dumps of the newest run. The others are mentioned in a warning.
pub fn newest(mut dumps: Vec<Dump>, job: &mut JobBuilder) -> Vec<Dump> {
    // Files in one folder with names alike go together, unless they cannot.
    dumps.sort_by_key(|dump| Reverse(dump.span().map(|span| span.1)));
    let mut folders: BTreeMap<(Option<PathBuf>, String), Vec<Set>> = BTreeMap::new();
    for dump in dumps {
        let key = (dump.path.parent().map(Path::to_owned), Pattern::of(&dump.path).text);
        let sets = folders.entry(key).or_default();
        let place = sets.iter().position(|set| set.accepts(&dump)).unwrap_or_else(|| {
            sets.push(Set::default());
            sets.len() - 1
        });
        sets[place].add(dump);
    }
    let mut sets: Vec<Set> = folders.into_values().flatten().collect();
    sets.sort_by_key(|set| Reverse((set.latest, set.modified)));

    // The sets that cannot be of the newest run show when an older one ended.
    let (mut run, mut older) = (Set::default(), Vec::new());
    let older_end = first_conflict(&sets);
    for set in sets {
        let distance = |end: Option<Time>| Some(end?.unix_ns().abs_diff(set.latest?.unix_ns()));
        let is_new_rank = set.dumps.iter().all(|dump| run.rival(dump).is_none());
        let nearer_to_older =
            distance(older_end).zip(distance(run.latest)).is_some_and(|(o, n)| o < n);
        if set.dumps.iter().all(|dump| run.accepts(dump)) && !(is_new_rank && nearer_to_older) {
            set.dumps.into_iter().for_each(|dump| run.add(dump));
        } else {
            older.extend(set.dumps);
        }
    }
    let mut dumps = run.dumps;
    older.extend(take_leftovers(&mut dumps));
    if !older.is_empty() {
        let mut paths: Vec<&Path> = older.iter().map(|dump| dump.path.as_path()).collect();
        paths.sort();
        job.warn(format!(
            "using the newest run; left out dumps of older runs: {}",
            some_paths(&paths)
        ));
    }
    dumps
}

/// When the newest set ended that has a rank in common with a newer one, from another process.
fn first_conflict(sets: &[Set]) -> Option<Time> {
    let mut seen: FxHashMap<u32, &Dump> = FxHashMap::default();
    let mut conflicts = |dump| {
        let dump: &Dump = dump;
        let Some(rank) = dump.rank else { return false };
        let newer = *seen.entry(rank).or_insert(dump);
        !std::ptr::eq(newer, dump) && !same_process(newer, dump) && !is_other_backend(newer, dump)
    };
    sets.iter().find(|set| set.dumps.iter().any(&mut conflicts))?.latest
}

/// Takes out the files that an earlier run left where the newest did not overwrite them: those
/// that were written, by their own clock and the file system's, before the newest run's entries.
fn take_leftovers(dumps: &mut Vec<Dump>) -> Vec<Dump> {
    let newest = dumps.iter().max_by_key(|dump| dump.modified);
    let Some((Some(modified), Some((begin, end)))) = newest.map(|d| (d.modified, d.span())) else {
        return Vec::new();
    };
    let length = Duration::from_nanos(end.since(begin));
    let is_leftover = |dump: &mut Dump| {
        let file_age = dump.modified.and_then(|own| modified.duration_since(own).ok());
        let entry_age = dump.span().map(|span| Duration::from_nanos(begin.since(span.1)));
        file_age > Some(length + LEFTOVER_AGE) && entry_age > Some(LEFTOVER_AGE)
    };
    dumps.extract_if(.., is_leftover).collect()
}

/// Whether two dumps of one rank may be of one process. They are if they share an entry.
fn same_process(a: &Dump, b: &Dump) -> bool {
    let (Some(of_a), Some(of_b)) = (a.span(), b.span()) else {
        let lacks_entries = |dump: &Dump| dump.ops.is_empty();
        return lacks_entries(a) && lacks_entries(b) || a.fault.is_some() || b.fault.is_some();
    };
    let (later_start, other) = if of_a.0 >= of_b.0 { (of_a.0, b) } else { (of_b.0, a) };
    other.ops.iter().any(|op| op.begin == Some(later_start))
}

/// Each backend of a process has a recorder of its own.
fn is_other_backend(a: &Dump, b: &Dump) -> bool {
    let overlap = a.span().zip(b.span()).is_none_or(|(a, b)| a.0 <= b.1 && b.0 <= a.1);
    a.library.is_some() && b.library.is_some() && a.library != b.library && overlap
}

/// Of two dumps of one process, the better is whole, later, and has stacks.
fn worth(dump: &Dump) -> impl Ord + use<> {
    let finished = dump.ops.iter().rev().find(|op| op.state.is_complete()).map(|op| op.begin);
    let has_stacks = dump.ops.iter().any(|op| op.call.stack.is_some());
    let whole = dump.history != History::Mentioned;
    (whole, dump.span().map(|span| span.1), finished, has_stacks, dump.modified)
}
