//! `pg_status`: the last op that each group enqueued and completed.
//!
//! It is keyed by `pg_id`, which only entries tie to a group's name. A dump of unfinished entries
//! has none for most groups, so the ids must be matched in another way.

use rustc_hash::{FxHashMap, FxHashSet};

use super::dump::Group;
use crate::import::plain::{Tree, Value};

/// One group's status; -1 stands for never.
#[derive(Clone, Copy)]
pub struct Status {
    pub enqueued: i64,
    pub completed: i64,
}

impl Status {
    /// Whether the last op that was enqueued has completed. A group with sends and receives may
    /// have any two numbers while it has not.
    pub fn is_idle(self) -> bool {
        self.enqueued == self.completed
    }
}

/// The statuses that could not be tied to a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leftover {
    None,
    /// None of them has an unfinished op.
    Idle,
    /// One has an unfinished op.
    Busy,
    /// The dump has no statuses, or not all can be read.
    Unknown,
}

/// Gives each group its status, where that is certain.
pub fn attach(tree: &Tree<'_>, statuses: Value, groups: &mut [Group]) -> Leftover {
    let parse = |&[id, status]: &[Value; 2]| {
        let field = |key: &str| tree.int(tree.get(status, key.as_bytes())?);
        let enqueued = field("last_enqueued_collective")?;
        let completed = field("last_completed_collective")?;
        Some((tree.int(id)?, Status { enqueued, completed }))
    };
    let mut by_id: FxHashMap<i64, Status> = tree.pairs(statuses).iter().filter_map(parse).collect();
    let complete = matches!(statuses, Value::Dict(_)) && by_id.len() == tree.pairs(statuses).len();

    let taken: FxHashSet<i64> = groups.iter().filter_map(|group| group.pg_id).collect();
    let mut free: Vec<i64> = by_id.keys().copied().filter(|id| !taken.contains(id)).collect();
    free.sort_unstable();
    // The default group is made first.
    let world = groups.iter_mut().find(|group| group.is_world() && group.pg_id.is_none());
    if let Some(world) = world.filter(|_| !taken.contains(&0)) {
        world.pg_id = Some(0);
        free.retain(|&id| id != 0);
    }
    match_in_order(groups, &free);

    for group in groups.iter_mut() {
        group.status = group.pg_id.and_then(|id| by_id.remove(&id));
    }
    match complete {
        false => Leftover::Unknown,
        true if by_id.is_empty() => Leftover::None,
        true if by_id.values().all(|status| status.is_idle()) => Leftover::Idle,
        true => Leftover::Busy,
    }
}

/// Ids and numeric names both count groups as they are made, so they have the same order. Between
/// two groups whose ids are known, the others match if there are as many ids as names.
fn match_in_order(groups: &mut [Group], free: &[i64]) {
    let number = |group: &Group| group.name.as_ref()?.parse::<u64>().ok();
    let mut open: Vec<&mut Group> = groups.iter_mut().collect();
    if open.iter().any(|group| number(group).is_none()) {
        // Hashed names have no order.
        open.retain(|group| group.pg_id.is_none());
        if let ([group], [id]) = (&mut open[..], free) {
            group.pg_id = Some(*id);
        }
        return;
    }
    open.sort_by_key(|group| number(group));
    let mut low = -1;
    for stretch in open.split_inclusive_mut(|group| group.pg_id.is_some()) {
        let high = stretch.last().and_then(|group| group.pg_id);
        let unknown = stretch.len() - usize::from(high.is_some());
        let from = free.partition_point(|&id| id <= low);
        let to = high.map_or(free.len(), |high| free.partition_point(|&id| id < high));
        let every_id_is_named =
            high.and_then(|high| high.checked_sub(low)) == Some(unknown as i64 + 1);
        for (place, group) in stretch[..unknown].iter_mut().enumerate() {
            if every_id_is_named {
                group.pg_id = Some(low + 1 + place as i64);
            } else if to.checked_sub(from) == Some(unknown) {
                group.pg_id = Some(free[from + place]);
            }
        }
        low = high.unwrap_or(low);
    }
}
