//! Recognising that one rank's calls are another's with some left out or put in.

use std::hash::{Hash, Hasher};

use collscope_model::job::{Call, Comm, OpRecord};
use rustc_hash::{FxHashMap, FxHasher};

use crate::matching::{CallArgs, Entry, Participant};

/// The longest run of skipped or extra calls that is looked for.
const LONGEST: usize = 64;
/// How many roots are examined for such a run; the text shows no more than these.
pub const EXAMINED: usize = 8;

/// Calls that one of two ranks made and the other did not.
#[derive(Clone, Copy)]
pub struct Shift<'a> {
    /// The odd rank lacks them. If not, it alone made them.
    pub skipped: bool,
    pub calls: usize,
    /// The first of them, and the rank that made it.
    pub first: (usize, &'a OpRecord),
}

impl<'a> Shift<'a> {
    /// The smallest shift, at or before a position, after which `odd` agrees with `usual` again.
    /// Call sites find a shift among calls of equal size; where ranks use different sites as a
    /// matter of course, the arguments alone are tried.
    pub fn find(
        comm: &Comm,
        odd: &Participant<'a>,
        usual: &Participant<'a>,
        by: u64,
    ) -> Option<Self> {
        let start = run_start(odd)?.max(run_start(usual)?);
        let pair = [odd, usual];
        let entries = pair.map(|participant| participant.entries_from(start));
        let last = usize::try_from(by.checked_sub(start)?).ok()?;
        [true, false].into_iter().find_map(|with_sites| {
            let keys = [0, 1].map(|side| keys(comm, pair[side], entries[side], with_sites));
            // In a loop a skip looks like an extra call too; the rank with fewer calls skipped.
            let sides = if odd.issued <= usual.issued { [1, 0] } else { [0, 1] };
            let mut tries = (1..=LONGEST).flat_map(|calls| sides.map(|longer| (calls, longer)));
            tries.find_map(|(calls, longer)| {
                let at =
                    insertion(&keys[longer], &keys[1 - longer], calls).filter(|&at| at <= last)?;
                let first = (pair[longer].rank, pair[longer].op(&entries[longer][at]));
                Some(Self { skipped: longer == 1, calls, first })
            })
        })
    }
}

/// Where a participant's last unbroken run of positions starts.
fn run_start(participant: &Participant) -> Option<u64> {
    let positions = participant.entries.iter().rev().map(|entry| entry.position);
    positions
        .reduce(|start, earlier| if earlier.saturating_add(1) == start { earlier } else { start })
}

fn keys(comm: &Comm, participant: &Participant, entries: &[Entry], with_sites: bool) -> Vec<u64> {
    let mut known: FxHashMap<*const Call, u64> = FxHashMap::default();
    let key = |call: &Call| {
        let mut hasher = FxHasher::default();
        CallArgs::of(call, comm).hash(&mut hasher);
        if with_sites {
            (&call.tag, &call.stack).hash(&mut hasher);
        }
        hasher.finish()
    };
    let calls = entries.iter().map(|entry| &*participant.op(entry).call);
    calls.map(|call| *known.entry(call).or_insert_with(|| key(call))).collect()
}

/// The first index at which the two differ, if `longer` less `calls` there agrees with `shorter`
/// from then on, as far as both go.
fn insertion(longer: &[u64], shorter: &[u64], calls: usize) -> Option<usize> {
    let end = shorter.len().min(longer.len().checked_sub(calls)?);
    let agreeing = (0..end).rev().take_while(|&at| shorter[at] == longer[at + calls]).count();
    let start = end - agreeing;
    let at = (start..end).find(|&at| shorter[at] != longer[at])?;
    (at == 0 || shorter[at - 1] == longer[at - 1]).then_some(at)
}
