//! How far a rank got in a group, from its entries and its status, and what those cannot show.

use collscope_model::job::{CommId, History, Member, Progress};

use super::batches::Numbers;
use super::dump::{Dump, Group};
use super::status::{Leftover, Status};

/// What all the dumps together tell of a group's statuses.
#[derive(Default)]
pub struct Statuses {
    /// They hold op ids, which count from 0, and not sequence numbers, which count from 1.
    pub hold_op_ids: bool,
    has_entries: bool,
    has_p2p: bool,
    /// The fewest ops that a rank's status shows as enqueued, and the most as completed.
    least_enqueued: Option<i64>,
    most_completed: i64,
    /// Op ids with their sequence numbers. A split takes an op id and no number, so the two drift.
    known_ops: Vec<(u64, u64)>,
}

/// Whether a group shows that its library's statuses hold op ids.
pub fn shows_op_ids(group: &Group) -> bool {
    let last = group.tally.ends.map(|ends| ends[1]);
    let is_op_id = |status: Status| {
        let number = u64::try_from(status.enqueued).ok();
        number == Some(0)
            || last.is_some_and(|last| number == last.op_id && number != Some(last.seq))
    };
    group.tally.zero_based || group.status.is_some_and(is_op_id)
}

impl Statuses {
    pub fn note(&mut self, group: &Group) {
        self.has_entries |= group.tally.seen;
        self.has_p2p |= group.tally.has_p2p;
        if let Some(status) = group.status {
            let least = self.least_enqueued.unwrap_or(i64::MAX);
            self.least_enqueued = Some(least.min(status.enqueued));
            self.most_completed = self.most_completed.max(status.completed);
        }
        for Numbers { seq, op_id, .. } in group.tally.ends.into_iter().flatten() {
            if let Some(op_id) = op_id
                && let Err(at) = self.known_ops.binary_search_by_key(&op_id, |known| known.0)
            {
                self.known_ops.insert(at, (op_id, seq));
            }
        }
    }

    /// Whether they count collectives. They hold the number of the last op of any kind, so sends
    /// and receives spoil them; one rank finishing what another never began betrays those.
    fn count_collectives(&self) -> bool {
        let consistent = self.least_enqueued.is_none_or(|least| least >= self.most_completed);
        !self.has_p2p && (self.has_entries || consistent)
    }

    /// How many collectives there are up to the op with this number in a status.
    fn collectives_up_to(&self, number: i64) -> u64 {
        let Ok(number) = u64::try_from(number) else { return 0 };
        if !self.hold_op_ids {
            return number;
        }
        let next = self.known_ops.partition_point(|known| known.0 < number);
        let nearest = self.known_ops.get(next).or(self.known_ops.last());
        let &(op_id, seq) = nearest.unwrap_or(&(0, 1));
        seq.saturating_add(number).saturating_sub(op_id)
    }

    /// Whether an entry comes right after the last op that a status shows as completed.
    fn is_next(&self, entry: Numbers, status: Status) -> bool {
        let Numbers { seq, other, op_id } = entry;
        if self.hold_op_ids {
            return op_id.is_some_and(|id| id <= status.completed.saturating_add(1).max(0) as u64);
        }
        // The op before it was of its own kind, or the latest of the other.
        let done = status.completed.max(0) as u64;
        done + 1 == seq || done > other && done >= seq || done == other && other > 0
    }
}

/// A rank's part in a group.
pub fn member(
    dump: &Dump,
    group: &Group,
    comm: CommId,
    place: Option<u32>,
    all: &Statuses,
) -> Member {
    let (tally, status) = (group.tally, group.status);
    let never_used = !tally.seen && status.is_none() && dump.leftover == Leftover::None;
    let is_whole = match dump.history {
        History::Whole => true,
        History::Mentioned => false,
        _ => never_used || dump.history == History::Window && tally.from_first,
    };
    // The ring overwrites unfinished entries too, and then only the status shows them.
    let all_listed = match (status, tally.ends) {
        _ if is_whole || tally.any_completed && dump.history == History::Window => Some(true),
        (Some(status), Some([first, _])) => Some(status.is_idle() || all.is_next(first, status)),
        (Some(status), None) => Some(status.is_idle()),
        (None, None) if dump.leftover == Leftover::Idle => Some(true),
        (None, None) if dump.leftover == Leftover::Busy => Some(false),
        (None, _) => tally.from_first.then_some(true),
    };
    let history = match dump.history {
        _ if is_whole => History::Whole,
        History::Unfinished if all_listed == Some(false) => History::Window,
        history => history,
    };

    let counted = status.filter(|_| all.count_collectives());
    let by_status = counted.map(|s| [s.enqueued, s.completed].map(|n| all.collectives_up_to(n)));
    let (status_enqueued, status_completed) = by_status.map(|[e, c]| (e, c)).unzip();
    let (enqueued, completed) = match dump.history {
        _ if is_whole => (Some(tally.enqueued), Some(tally.completed.unwrap_or(0))),
        _ if !tally.seen || dump.history == History::Mentioned => {
            (status_enqueued, status_completed)
        }
        _ => {
            // Without finished entries, a later op may have overtaken the last that is listed.
            let later = status_enqueued.filter(|_| dump.history == History::Unfinished);
            let enqueued = tally.enqueued.max(later.unwrap_or(0));
            let before_first = tally.oldest_unfinished.unwrap_or(enqueued);
            let by_entries = (all_listed == Some(true)).then_some(before_first);
            (Some(enqueued), tally.completed.or(by_entries).or(status_completed))
        }
    };
    Member {
        progress: Progress { enqueued, completed },
        all_unfinished_listed: all_listed == Some(true),
        // Only the older NCCL backend gives a batch an entry of its own.
        batches_unmarked: matches!(group.library.as_deref(), Some("nccl2" | "gloo")),
        ..Member::new(comm, place, history)
    }
}
