//! Ties the line that describes a failed op to the line that names its group.
//!
//! The two share only the op's number. Each group has a watchdog thread and numbers of its own, so
//! one process may report the same number in several groups, with the lines in any order.

use rustc_hash::FxHashMap;

use super::{Report, Tag, Work};

/// What one process reported under one number.
#[derive(Default)]
struct Number<'a> {
    /// The first group to report it.
    tag: Option<&'a Tag>,
    /// The ops whose lines name no group.
    bare: Vec<&'a Work>,
    /// How many of those have been followed by a group's line.
    claimed: usize,
}

/// The failed ops of one process.
#[derive(Default)]
pub struct Failures<'a> {
    numbers: FxHashMap<u64, Number<'a>>,
    /// By number and group: the op, and whether one line gave all three.
    works: FxHashMap<(u64, &'a str), (Option<&'a Work>, bool)>,
}

/// How many lines of one number are kept. A process has far fewer groups.
const MOST_BARE: usize = 64;

impl<'a> Failures<'a> {
    pub fn new(reports: impl Iterator<Item = &'a Report>) -> Self {
        let mut failures = Self::default();
        reports.for_each(|report| failures.add(report));
        failures
    }

    fn add(&mut self, report: &'a Report) {
        let Some(failed) = report.failed else { return };
        let (number, work) = (self.numbers.entry(failed).or_default(), report.work.as_deref());
        let Some(tag) = &report.tag else {
            let is_new = |work: &&Work| !number.bare.iter().any(|&known| repeats(known, work));
            let new = work.filter(is_new).filter(|_| number.bare.len() < MOST_BARE);
            return number.bare.extend(new);
        };
        number.tag.get_or_insert(tag);
        let known = self.works.entry((failed, &tag.id)).or_insert_with(|| {
            // With two ops waiting for their groups' lines, either may be this one's.
            let preceding = agreed(&number.bare[number.claimed..]);
            number.claimed = if preceding.is_some() { number.bare.len() } else { number.claimed };
            (preceding, false)
        });
        if work.is_some() && !known.1 {
            *known = (work, true);
        }
    }

    /// The group that a line which names none is about. If several have its number, their own
    /// lines stand for it, so any will do.
    pub fn tag(&self, number: u64) -> Option<&'a Tag> {
        self.numbers.get(&number)?.tag
    }

    /// The op that failed, with its stack if any line has that.
    pub fn work(&self, number: u64, tag: Option<&'a Tag>) -> Option<&'a Work> {
        let bare = &self.numbers.get(&number)?.bare;
        let work = match tag {
            Some(tag) => self.works.get(&(number, &*tag.id))?.0.or_else(|| agreed(bare)),
            None => bare.first().copied(),
        }?;
        let with_stack = bare.iter().find(|bare| bare.call.stack.is_some() && alike(bare, work));
        Some(with_stack.copied().unwrap_or(work))
    }
}

/// Whether two lines may describe one op.
pub fn alike(one: &Work, other: &Work) -> bool {
    (one.call.kind, one.call.count) == (other.call.kind, other.call.count)
}

/// Whether a line adds nothing to an earlier one, as when the exception is printed again.
fn repeats(known: &Work, new: &Work) -> bool {
    let adds_stack = known.call.stack.is_none() && new.call.stack.is_some();
    alike(known, new) && known.ran_ms == new.ran_ms && !adds_stack
}

/// The op that all these lines describe.
fn agreed<'a>(works: &[&'a Work]) -> Option<&'a Work> {
    works.first().copied().filter(|first| works.iter().all(|work| alike(first, work)))
}
