//! Decides which files make a run.
//!
//! Importers supply [`Clues`] for each part of their input, usually one process. [`split`] joins the
//! parts that name the same job, cuts a job where it was restarted, and then gathers the groups
//! that nothing links but that can only have run together.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

/// Less than this between two parts may be the skew of two hosts' clocks.
const GAP_NS: u64 = 60_000_000_000;

/// Stands for any value in [`Clues`]. It means nothing outside this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl Key {
    /// The key of a value.
    pub fn of(value: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// What one part of the input shows of its run. Times are nanoseconds since the Unix epoch.
#[derive(Clone, Debug, Default)]
pub struct Clues<'a> {
    /// The job's name, or what stands for it, such as a folder. It may have been restarted.
    pub job: Option<Key>,
    /// Ids that the processes of a run share: those of its communicators.
    pub ids: Vec<Key>,
    /// It lists all its ids, so it ran with no such part that `job` and `ids` do not tie it to.
    pub all_ids: bool,
    /// Places, such as a rank, each with its holder. In one run a place has one holder.
    pub places: Vec<(Key, Key)>,
    /// Things, such as a device, that two processes of one run have only side by side.
    pub resources: Vec<Key>,
    /// How many ranks its job had.
    pub world_size: Option<u32>,
    /// Its highest rank.
    pub highest_rank: Option<u32>,
    /// Its first and last moment, on its own clock.
    pub span: Option<(u64, u64)>,
    /// When its file was last written. Only with this can a part be found to be left over.
    pub written: Option<u64>,
    /// Its first and last line in a log.
    pub lines: Option<(&'a Path, (u64, u64))>,
}

/// The runs, newest first, as indexes into `parts`. Of two runs that are as new, the one with the
/// earlier part comes first.
pub fn split(parts: &[Clues<'_>]) -> Vec<Vec<usize>> {
    let mut in_log = FxHashMap::<&Path, usize>::default();
    for (path, _) in parts.iter().filter_map(|part| part.lines) {
        *in_log.entry(path).or_default() += 1;
    }
    let attempts = linked(parts).into_iter().flat_map(|job| cut_at_restarts(parts, job));
    let attempts = attempts.flat_map(|attempt| cut_off_leftovers(parts, attempt));
    let mut groups: Vec<Group> = attempts.map(|own| Group::of(parts, own, &in_log)).collect();
    sort_newest_first(&mut groups);
    let mut runs = gather(groups);
    sort_newest_first(&mut runs);
    runs.iter_mut().for_each(|run| run.parts.sort_unstable());
    runs.into_iter().map(|run| run.parts).collect()
}

/// Shares items out as [`split`] shared their indexes.
pub fn distribute<T>(items: Vec<T>, runs: &[Vec<usize>]) -> Vec<Vec<T>> {
    let mut items: Vec<Option<T>> = items.into_iter().map(Some).collect();
    runs.iter().map(|run| run.iter().filter_map(|&index| items[index].take()).collect()).collect()
}

/// Groups the parts that have one job's name or, without one, share an id directly or through others.
fn linked(parts: &[Clues<'_>]) -> Vec<Vec<usize>> {
    fn root(parents: &mut [usize], mut index: usize) -> usize {
        while parents[index] != index {
            parents[index] = parents[parents[index]];
            index = parents[index];
        }
        index
    }
    let mut parents: Vec<usize> = (0..parts.len()).collect();
    let mut first_with = FxHashMap::default();
    for (index, part) in parts.iter().enumerate() {
        for &link in if part.job.is_some() { part.job.as_slice() } else { &part.ids } {
            let joined = root(&mut parents, index);
            parents[joined] = root(&mut parents, *first_with.entry(link).or_insert(index));
        }
    }
    let mut groups = BTreeMap::<usize, Vec<usize>>::new();
    (0..parts.len())
        .for_each(|index| groups.entry(root(&mut parents, index)).or_default().push(index));
    groups.into_values().collect()
}

/// Splits a job that was started again. Of two parts that clash, the later is of another run, which
/// began at the longest pause between their starts, best one by which all before had ended.
fn cut_at_restarts(parts: &[Clues<'_>], mut job: Vec<usize>) -> Vec<Vec<usize>> {
    let start = |index: usize| {
        let Clues { span, written, lines, .. } = parts[index];
        (span.map(|span| span.0).or(written).unwrap_or(0), lines.map_or(0, |(_, lines)| lines.0))
    };
    job.sort_by_key(|&index| start(index));
    let (mut runs, mut rest) = (Vec::new(), &job[..]);
    while let Some((earlier, later)) = first_clash(parts, rest) {
        let end = |index: &usize| parts[*index].span.map_or(0, |span| span.1);
        let mut ended = rest[..earlier].iter().map(end).max().unwrap_or(0);
        let pauses = (earlier + 1..=later).map(|at| {
            ended = ended.max(end(&rest[at - 1]));
            let (before, now) = (start(rest[at - 1]), start(rest[at]));
            (ended < now.0, now.0 - before.0, now.1.saturating_sub(before.1), at)
        });
        let (run, next) = rest.split_at(pauses.max().map_or(later, |pause| pause.3));
        runs.push(run.to_vec());
        rest = next;
    }
    runs.push(rest.to_vec());
    runs
}

/// The positions in `order` of the first two parts that cannot be of one run.
fn first_clash(parts: &[Clues<'_>], order: &[usize]) -> Option<(usize, usize)> {
    let (mut places, mut resources) = (FxHashMap::default(), FxHashMap::default());
    order.iter().enumerate().find_map(|(at, &index)| {
        let part = &parts[index];
        let displaced = part.places.iter().filter_map(|&(place, holder)| {
            places.insert(place, (holder, at)).filter(|was| was.0 != holder && was.1 != at)
        });
        let displaced = displaced.map(|was| was.1).max();
        let took_turns = |&was: &usize| {
            let other = &parts[order[was]];
            other.span.zip(part.span).is_some_and(|(other, own)| other.1 < own.0)
                && other.ids.iter().all(|id| !part.ids.contains(id))
        };
        let users = part.resources.iter().filter_map(|&resource| resources.insert(resource, at));
        Some((displaced.max(users.filter(took_turns).max())?, at))
    })
}

/// Takes out the files that an earlier run left where the newest did not overwrite them.
fn cut_off_leftovers(parts: &[Clues<'_>], all: Vec<usize>) -> Vec<Vec<usize>> {
    let times = |index: usize| Times { span: parts[index].span, written: parts[index].written };
    let Some(newest) =
        all.iter().map(|&index| times(index)).max_by_key(|t| (t.span.is_some(), t.written))
    else {
        return Vec::new();
    };
    let is_leftover = |&index: &usize| {
        let Times { span, written } = times(index);
        written.is_some() && Times { span: span.or(written.zip(written)), written }.precedes(newest)
    };
    let (leftovers, kept): (Vec<usize>, Vec<usize>) = all.into_iter().partition(is_leftover);
    [kept, leftovers].into_iter().filter(|group| !group.is_empty()).collect()
}

#[derive(Clone, Copy, Default)]
struct Times {
    span: Option<(u64, u64)>,
    written: Option<u64>,
}

impl Times {
    /// Whether it ended well before the other began, by its own clock and by the file system's.
    fn precedes(self, later: Self) -> bool {
        let Some(((_, end), (begin, later_end))) = self.span.zip(later.span) else { return false };
        let long_before = later_end.saturating_sub(begin).saturating_add(GAP_NS);
        let written = self.written.zip(later.written);
        begin.saturating_sub(end) > GAP_NS
            && written.is_none_or(|(own, later)| later.saturating_sub(own) > long_before)
    }

    fn distance(self, other: Self) -> u64 {
        let ends = self.span.zip(other.span).map(|(a, b)| (a.1, b.1));
        ends.or(self.written.zip(other.written)).map_or(0, |(a, b)| a.abs_diff(b))
    }
}

/// Parts that are taken to be of one run, with their clues put together.
#[derive(Clone, Default)]
struct Group<'a> {
    parts: Vec<usize>,
    ids: FxHashSet<Key>,
    all_ids: bool,
    places: FxHashMap<Key, Key>,
    resources: FxHashSet<Key>,
    world_size: Option<u32>,
    highest_rank: Option<u32>,
    times: Times,
    last_start: Option<u64>,
    lines: FxHashMap<&'a Path, (u64, u64)>,
    /// One of its logs holds other parts too.
    shares_logs: bool,
}

fn hull(a: (u64, u64), b: (u64, u64)) -> (u64, u64) {
    (a.0.min(b.0), a.1.max(b.1))
}

fn overlap(a: (u64, u64), b: (u64, u64)) -> bool {
    a.0 <= b.1 && b.0 <= a.1
}

impl<'a> Group<'a> {
    fn of(all: &[Clues<'a>], own: Vec<usize>, in_log: &FxHashMap<&Path, usize>) -> Self {
        let mut group = Self::default();
        for index in own {
            let part = &all[index];
            group.merge(&Self {
                parts: vec![index],
                ids: part.ids.iter().copied().collect(),
                all_ids: part.all_ids,
                places: part.places.iter().copied().collect(),
                resources: part.resources.iter().copied().collect(),
                world_size: part.world_size,
                highest_rank: part.highest_rank,
                times: Times { span: part.span, written: part.written },
                last_start: part.span.map(|span| span.0),
                lines: part.lines.into_iter().collect(),
                shares_logs: part.lines.is_some_and(|(path, _)| in_log[path] > 1),
            });
        }
        group
    }

    fn merge(&mut self, other: &Self) {
        self.parts.extend(&other.parts);
        self.ids.extend(&other.ids);
        self.places.extend(&other.places);
        self.resources.extend(&other.resources);
        self.all_ids |= other.all_ids;
        self.shares_logs |= other.shares_logs;
        self.world_size = self.world_size.or(other.world_size);
        self.highest_rank = self.highest_rank.max(other.highest_rank);
        self.times.span = self.times.span.into_iter().chain(other.times.span).reduce(hull);
        self.times.written = self.times.written.max(other.times.written);
        self.last_start = self.last_start.max(other.last_start);
        for (&path, &lines) in &other.lines {
            self.lines.entry(path).and_modify(|own| *own = hull(*own, lines)).or_insert(lines);
        }
    }

    /// Whether the two ran side by side, where their times or their lines tell.
    fn concurrent(&self, other: &Self) -> Option<bool> {
        let by_lines = other.lines.iter();
        let by_lines = by_lines.filter_map(|(path, &at)| Some(overlap(*self.lines.get(path)?, at)));
        self.times.span.zip(other.times.span).map(|(a, b)| overlap(a, b)).or(by_lines.max())
    }

    fn holds_ranks_of(&self, other: &Self) -> bool {
        self.world_size.is_none_or(|size| {
            other.world_size.is_none_or(|own| own == size) && other.highest_rank < Some(size)
        })
    }

    /// Whether a group that was not linked to this one is of the same run all the same.
    fn admits(&self, other: &Self) -> bool {
        let concurrent = self.concurrent(other);
        let is_free = |(place, holder)| self.places.get(place).is_none_or(|own| own == holder);
        let fits = || {
            self.holds_ranks_of(other)
                && other.holds_ranks_of(self)
                && other.places.iter().all(is_free)
        };
        if self.all_ids && other.all_ids {
            // A job's name may differ from node to node, as torchrun's count of restarts does.
            return concurrent == Some(true) && !self.ids.is_disjoint(&other.ids) && fits();
        }
        let unlinkable = self.ids.is_empty() || other.ids.is_empty();
        let unordered = concurrent.is_none()
            && !(self.shares_logs || other.shares_logs)
            && self.times.distance(other.times) <= GAP_NS;
        let nothing_against = || {
            (unlinkable || unordered)
                && self.resources.is_disjoint(&other.resources)
                && !self.times.precedes(other.times)
                && !other.times.precedes(self.times)
        };
        fits() && (concurrent == Some(true) || nothing_against())
    }
}

fn sort_newest_first(groups: &mut [Group<'_>]) {
    let all_timed = groups.iter().all(|group| group.times.span.is_some());
    groups.sort_by_cached_key(|group| {
        let last_line = group.lines.iter().map(|(&path, lines)| (path, lines.1)).max();
        let when = if all_timed { group.last_start } else { group.times.written };
        (Reverse((when, group.last_start, last_line)), group.parts.iter().copied().min())
    });
}

/// Puts each group, newest first, with the run that is nearest in time among those that admit it.
fn gather(groups: Vec<Group<'_>>) -> Vec<Group<'_>> {
    // A first pass finds how many runs there are, so that an old run's file is not taken for one
    // that the newest lacks.
    let (mut trial, mut runs, mut rest) = (Vec::<Group>::new(), Vec::new(), Vec::new());
    for group in groups {
        if let Some(run) = trial.iter_mut().find(|run| run.admits(&group)) {
            run.merge(&group);
            rest.push(group);
        } else {
            trial.push(group.clone());
            runs.push(group);
        }
    }
    for group in rest {
        let admitting = runs.iter_mut().filter(|run| run.admits(&group));
        match admitting.min_by_key(|run| run.times.distance(group.times)) {
            Some(run) => run.merge(&group),
            None => runs.push(group),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A process with its own records, which lived between two seconds.
    fn process(job: &str, comm: u64, rank: u32, (start, end): (u64, u64)) -> Clues<'static> {
        Clues {
            job: Some(Key::of(job)),
            ids: vec![Key::of(comm)],
            all_ids: true,
            places: vec![(Key::of(rank), Key::of((job, rank, start)))],
            span: Some((start * 1_000_000_000, end * 1_000_000_000)),
            ..Clues::default()
        }
    }

    #[test]
    fn a_restart_that_one_node_did_not_count_is_one_run() {
        let parts = [
            process("job", 7, 0, (0, 50)),
            process("job", 7, 1, (1, 50)),
            process("job-r1", 8, 0, (55, 90)),
            process("job", 8, 1, (56, 90)),
        ];
        assert_eq!(split(&parts), [[2, 3], [0, 1]]);
    }

    #[test]
    fn jobs_side_by_side_stay_apart_even_with_equal_ids() {
        let parts = [("a", 0, 0), ("b", 0, 1), ("a", 1, 2), ("b", 1, 3)];
        let parts = parts.map(|(job, rank, start)| process(job, 1, rank, (start, 50)));
        assert_eq!(split(&parts), [[1, 3], [0, 2]]);
    }

    #[test]
    fn a_slow_start_is_not_taken_for_the_restart() {
        let parts = [(0, (0, 100)), (1, (90, 100)), (0, (101, 200)), (1, (102, 200))];
        assert_eq!(
            split(&parts.map(|(rank, life)| process("job", 1, rank, life))),
            [[2, 3], [0, 1]]
        );
    }
}
