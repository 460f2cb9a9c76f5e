//! Puts each rank's calls, splits and destructions in order, and rehearses them.

use collscope_model::Job;
use collscope_model::job::{CommId, EventKind, History, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::layout::{Layout, Membership};
use super::selection::Selection;

/// One rank's part in a split.
#[derive(Clone, Copy, Debug)]
pub struct SplitCall {
    /// An index into [`Order::splits`].
    pub split: usize,
    pub parent: CommId,
    pub color: Option<u32>,
    pub key: i64,
    pub child: Option<CommId>,
}

/// What a rank finishes before it goes on.
#[derive(Clone, Copy, Debug)]
pub enum Item {
    /// The ops of its record from the first index up to the second: one, or a group.
    Batch(u32, u32),
    /// An index into [`Order::split_calls`].
    Split(u32),
    Destroy(CommId),
}

#[derive(Default)]
pub struct Order {
    /// By rank.
    pub items: Vec<Vec<Item>>,
    pub split_calls: Vec<SplitCall>,
    /// How many ranks take part in each split.
    splits: Vec<u32>,
    /// The communicators that those splits make.
    pub children: FxHashSet<CommId>,
}

impl Order {
    /// With `lifetimes`, communicators are split and destroyed where the log has that.
    pub fn new(job: &Job, layout: &Layout, lifetimes: bool) -> Self {
        let mut order = Self::default();
        // The split call of each (rank, event).
        let mut split_calls = FxHashMap::default();
        if lifetimes {
            let logged = logged_splits(job);
            for (parent, memberships) in layout.whole() {
                order.add_splits(job, layout, (parent, memberships), &logged, &mut split_calls);
            }
        }
        for (rank, record) in job.ranks().iter().enumerate() {
            let events = record.events.iter().enumerate().filter(|_| lifetimes);
            let events = events.filter_map(|(at, event)| match event.kind {
                EventKind::CommDestroy { member } => {
                    Some((event.ops_before, Item::Destroy(record.members[member as usize].comm)))
                }
                _ => Some((event.ops_before, Item::Split(*split_calls.get(&(rank, at))?))),
            });
            order.items.push(interleave(record, events));
        }
        order
    }

    /// Adds the splits of one parent, up to the first that the records do not bear out.
    fn add_splits(
        &mut self,
        job: &Job,
        layout: &Layout,
        (parent, memberships): (CommId, &[Membership]),
        logged: &FxHashMap<(usize, u32), Vec<usize>>,
        by_event: &mut FxHashMap<(usize, usize), u32>,
    ) {
        for nth in 0.. {
            let split = self.splits.len();
            let split_call = |membership: &Membership| {
                membership.member_in(job).filter(|member| member.history == History::Whole)?;
                let at = *logged.get(&(membership.rank, membership.member?))?.get(nth)?;
                let record = &job.ranks()[membership.rank];
                let EventKind::CommSplit { color, key, member, .. } = record.events[at].kind else {
                    return None;
                };
                let color = color.map(u32::try_from).transpose().ok()?;
                let child = member.map(|member| record.members[member as usize].comm);
                Some((at, SplitCall { split, parent, color, key, child }))
            };
            let Some(split_calls) = memberships.iter().map(split_call).collect::<Option<Vec<_>>>()
            else {
                return;
            };
            let mut parts: FxHashMap<u32, Vec<(i64, usize)>> = FxHashMap::default();
            for (place, (_, split_call)) in split_calls.iter().enumerate() {
                if let Some(color) = split_call.color {
                    parts.entry(color).or_default().push((split_call.key, place));
                }
            }
            let borne_out = parts.values_mut().all(|part| {
                part.sort_unstable();
                let child = split_calls[part[0].1].1.child;
                let ranks = part.iter().map(|&(_, place)| memberships[place].rank);
                let holds = |child| {
                    layout.memberships(child).is_ok_and(|own| own.iter().map(|s| s.rank).eq(ranks))
                        && !self.children.contains(&child)
                };
                part.iter().all(|&(_, place)| split_calls[place].1.child == child)
                    && child.is_none_or(holds)
            });
            if !borne_out || split_calls.iter().any(|(_, w)| w.color.is_none() && w.child.is_some())
            {
                return;
            }
            for (membership, (event, split_call)) in memberships.iter().zip(split_calls) {
                by_event.insert((membership.rank, event), self.split_calls.len() as u32);
                self.children.extend(split_call.child);
                self.split_calls.push(split_call);
            }
            self.splits.push(memberships.len() as u32);
        }
    }

    /// Runs the ranks on paper. Says which planned ops take place, and whether all went through.
    pub fn rehearse(&self, job: &Job, selection: &Selection) -> (Vec<bool>, bool) {
        let first_split = selection.all.len();
        let calls = selection.all.iter().map(|planned| planned.calls);
        let mut absent: Vec<u32> = calls.chain(self.splits.iter().copied()).collect();
        let mut waiting: FxHashMap<usize, Vec<usize>> = FxHashMap::default();
        // Each rank's next item, and how many planned ops it waits in.
        let mut cursors = vec![(0, 0); self.items.len()];
        let mut awake: Vec<usize> = (0..self.items.len()).collect();
        while let Some(rank) = awake.pop() {
            while let (0, Some(&item)) = (cursors[rank].1, self.items[rank].get(cursors[rank].0)) {
                cursors[rank].0 += 1;
                let (ops, split) = match item {
                    Item::Batch(first, end) => (first as usize..end as usize, None),
                    Item::Split(split_call) => {
                        (0..0, Some(first_split + self.split_calls[split_call as usize].split))
                    }
                    Item::Destroy(_) => continue,
                };
                let entered = selection.of[rank][ops].iter().flatten().map(|&met| met as usize);
                for met in entered.chain(split) {
                    absent[met] -= 1;
                    if absent[met] > 0 {
                        cursors[rank].1 += 1;
                        waiting.entry(met).or_default().push(rank);
                        continue;
                    }
                    for other in waiting.remove(&met).unwrap_or_default() {
                        cursors[other].1 -= 1;
                        awake.extend((cursors[other].1 == 0).then_some(other));
                    }
                }
            }
        }
        let through = absent.iter().all(|&absent| absent == 0) && self.uses_live_comms(job);
        (absent[..first_split].iter().map(|&absent| absent == 0).collect(), through)
    }

    /// Whether every communicator is used only between its split and its destruction.
    fn uses_live_comms(&self, job: &Job) -> bool {
        job.ranks().iter().zip(&self.items).all(|(record, items)| {
            let comms = record.members.iter().map(|member| member.comm);
            let mut live: FxHashSet<CommId> =
                comms.filter(|c| !self.children.contains(c)).collect();
            items.iter().all(|item| match *item {
                Item::Batch(first, end) => (record.ops[first as usize..end as usize].iter())
                    .all(|op| live.contains(&record.member_of(op).comm)),
                Item::Split(split_call) => {
                    let SplitCall { parent, child, .. } = self.split_calls[split_call as usize];
                    live.contains(&parent) && child.is_none_or(|child| live.insert(child))
                }
                Item::Destroy(comm) => live.remove(&comm),
            })
        })
    }
}

/// For each (rank, member), the events in which it was split.
fn logged_splits(job: &Job) -> FxHashMap<(usize, u32), Vec<usize>> {
    let mut logged: FxHashMap<_, Vec<usize>> = FxHashMap::default();
    for (rank, record) in job.ranks().iter().enumerate() {
        for (at, event) in record.events.iter().enumerate() {
            if let EventKind::CommSplit { parent, .. } = event.kind {
                logged.entry((rank, parent)).or_default().push(at);
            }
        }
    }
    logged
}

/// An event in the middle of a group comes after it.
fn interleave(record: &Rank, events: impl Iterator<Item = (usize, Item)>) -> Vec<Item> {
    let (mut items, mut events, mut first) = (Vec::new(), events.peekable(), 0);
    for batch in record.ops.chunk_by(|a, b| a.group != 0 && a.group == b.group) {
        while let Some((_, item)) = events.next_if(|&(before, _)| before <= first) {
            items.push(item);
        }
        items.push(Item::Batch(first as u32, (first + batch.len()) as u32));
        first += batch.len();
    }
    items.extend(events.map(|(_, item)| item));
    items
}
