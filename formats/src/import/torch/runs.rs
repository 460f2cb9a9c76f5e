//! What dumps show of their runs. A dump carries no run id, so its folder, its world size, its
//! times and a second dump of its rank are the only clues.

use std::path::{Path, PathBuf};

use collscope_model::job::History;
use collscope_model::runs::{self, Clues, Key};
use rustc_hash::FxHashMap;

use super::dump::Dump;
use crate::import::files::{Pattern, unix_ns};

/// How many other dumps of its rank a dump is compared with.
const MOST_RIVALS: usize = 64;

/// The dumps of each run, newest first, with one for each rank and library.
pub fn split(dumps: Vec<Dump>) -> Vec<Vec<Dump>> {
    let names: Vec<(Option<PathBuf>, String)> = dumps
        .iter()
        .map(|dump| (dump.path.parent().map(Path::to_owned), Pattern::of(&dump.path).text))
        .collect();
    // A dump that does not show the world's size goes with the newest beside it that does.
    let mut sizes = FxHashMap::default();
    for (dump, name) in dumps.iter().zip(&names).filter(|(dump, _)| dump.world_size().is_some()) {
        let newest = sizes.entry(name).or_insert((dump.modified, dump.world_size()));
        *newest = (dump.modified, dump.world_size()).max(*newest);
    }
    let clues = dumps.iter().zip(&names).zip(processes(&dumps)).map(|((dump, name), process)| {
        let world_size = dump.world_size().or_else(|| sizes.get(name)?.1);
        let span = dump.span().map(|(first, last)| (first.unix_ns(), last.unix_ns()));
        Clues {
            job: Some(Key::of((name, world_size))),
            places: dump.rank.map(Key::of).zip(process.map(Key::of)).into_iter().collect(),
            world_size,
            span: span.filter(|_| dump.damage.is_none()),
            written: dump.modified.map(unix_ns),
            ..Clues::default()
        }
    });
    let indexes = runs::split(&clues.collect::<Vec<_>>());
    runs::distribute(dumps, &indexes).into_iter().map(without_copies).collect()
}

/// For each dump, the first dump of its process; `None` if it may be of any.
fn processes(dumps: &[Dump]) -> Vec<Option<usize>> {
    let mut processes: Vec<Option<usize>> = Vec::new();
    let mut of_rank = FxHashMap::<Option<u32>, Vec<usize>>::default();
    for (index, dump) in dumps.iter().enumerate() {
        if dump.rank.is_none() || dump.damage.is_some() && dump.span().is_none() {
            processes.push(None);
            continue;
        }
        let rivals = of_rank.entry(dump.rank).or_default();
        let is_same =
            |&&at: &&usize| same_process(&dumps[at], dump) || is_other_backend(&dumps[at], dump);
        let same = rivals.iter().rev().take(MOST_RIVALS).find(is_same);
        processes.push(same.map_or(Some(index), |&at| processes[at]));
        rivals.push(index);
    }
    processes
}

fn without_copies(dumps: Vec<Dump>) -> Vec<Dump> {
    let mut kept: Vec<Dump> = Vec::new();
    let mut of_rank = FxHashMap::<u32, Vec<usize>>::default();
    for dump in dumps {
        if let Some(rivals) = dump.rank.map(|rank| of_rank.entry(rank).or_default()) {
            if let Some(&at) = rivals.iter().find(|&&at| !is_other_backend(&kept[at], &dump)) {
                if worth(&dump) > worth(&kept[at]) {
                    kept[at] = dump;
                }
                continue;
            }
            rivals.push(kept.len());
        }
        kept.push(dump);
    }
    kept
}

/// Whether two dumps of one rank may be of one process. They are if they share an entry.
fn same_process(a: &Dump, b: &Dump) -> bool {
    let (Some(of_a), Some(of_b)) = (a.span(), b.span()) else {
        return a.ops.is_empty() && b.ops.is_empty();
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
