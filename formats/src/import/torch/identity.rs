//! Which rank wrote a dump. The file does not say, but its groups rule most ranks out, and its
//! path usually holds the number.

use std::path::Path;

use collscope_model::job::JobBuilder;
use rustc_hash::{FxHashMap, FxHashSet};

use super::dump::Dump;
use crate::import::files::{Pattern, some_paths};
use crate::import::limits::MAX_RANKS;

/// A rank's place in a group's list.
pub fn place_in(ranks: &[u32], rank: u32) -> Option<u32> {
    let sorted = ranks.binary_search(&rank).ok();
    sorted.or_else(|| ranks.iter().position(|&listed| listed == rank)).map(|place| place as u32)
}

/// Gives each dump its rank, where anything tells it.
pub fn assign_ranks(dumps: &mut [Dump]) {
    let patterns: Vec<Pattern> = dumps.iter().map(|dump| Pattern::of(&dump.path)).collect();
    let mut alike: FxHashMap<&str, Vec<usize>> = FxHashMap::default();
    for (index, dump) in dumps.iter_mut().enumerate() {
        dump.rank = dump.rank.or_else(|| rank_by_content(dump));
        alike.entry(&patterns[index].text).or_default().push(index);
    }
    for indices in alike.values() {
        let pattern = &patterns[indices[0]];
        // Of the numbers in the path, the rank is the one that is called so, or else the one that
        // fits the most dumps and differs the most.
        let score = |&place: &usize| {
            let fitting =
                indices.iter().filter_map(|&i| fit(&dumps[i], patterns[i].numbers[place]));
            let ranks: Vec<u32> = fitting.collect();
            let distinct = ranks.iter().collect::<FxHashSet<_>>().len();
            let in_name = pattern.is_in_file_name(place);
            let usable = !ranks.is_empty() && (in_name || distinct > 1 || pattern.is_rank(place));
            let all_fit = ranks.len() == indices.len();
            let called_rank = pattern.is_rank(place) && (distinct > 1 || indices.len() == 1);
            usable.then_some((
                all_fit && called_rank,
                all_fit && in_name && distinct > 1,
                distinct,
                place,
            ))
        };
        let Some((.., place)) = (0..pattern.numbers.len()).filter_map(|p| score(&p)).max() else {
            continue;
        };
        for &index in indices {
            let dump = &mut dumps[index];
            dump.rank = dump.rank.or(fit(dump, patterns[index].numbers[place]));
        }
    }
}

pub fn warn_of_unknown_ranks(dumps: &[Dump], job: &mut JobBuilder) {
    let unknown = dumps.iter().filter(|dump| dump.rank.is_none());
    let unknown: Vec<&Path> = unknown.map(|dump| dump.path.as_path()).collect();
    if !unknown.is_empty() {
        job.warn(format!(
            "cannot tell which rank wrote {}: end each dump's name with its global rank",
            some_paths(&unknown)
        ));
    }
}

/// The number as the dump's rank, if its content allows that.
fn fit(dump: &Dump, number: u64) -> Option<u32> {
    let rank = u32::try_from(number).ok().filter(|&rank| rank < MAX_RANKS)?;
    let mut lists = dump.groups.iter().filter(|group| group.tally.seen || group.is_world());
    let member =
        lists.all(|group| group.ranks.as_ref().is_none_or(|r| place_in(r, rank).is_some()));
    (member && dump.rank.is_none_or(|known| known == rank)).then_some(rank)
}

/// The one rank that the dump's groups, or its sends and receives, leave possible.
fn rank_by_content(dump: &Dump) -> Option<u32> {
    let by_transfer = dump
        .groups
        .iter()
        .find_map(|group| group.ranks.as_ref()?.get(group.own_rank? as usize).copied());
    // Only a group that the rank has used is sure to be its own.
    let used = dump.groups.iter().filter(|group| group.tally.seen || group.status.is_some());
    let lists: Vec<&[u32]> = used.filter_map(|group| group.ranks.as_deref()).take(64).collect();
    by_transfer.or_else(|| {
        let smallest = lists.iter().min_by_key(|list| list.len()).filter(|l| l.len() <= 256)?;
        let in_all = |&&rank: &&u32| lists.iter().all(|list| place_in(list, rank).is_some());
        let mut possible = smallest.iter().filter(in_all);
        possible.next().copied().filter(|_| possible.next().is_none())
    })
}
