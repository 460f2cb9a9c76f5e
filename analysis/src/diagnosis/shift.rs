//! Recognising that one rank's calls are another's with some left out or put in.

use std::hash::{Hash, Hasher};

use collscope_model::job::{Call, OpRecord};
use rustc_hash::{FxHashMap, FxHasher};

use super::index::{Index, Seat};
use super::terms::Terms;
use super::words;

/// The longest run of skipped or extra calls that is looked for.
const LONGEST: usize = 64;

/// Calls that one of two seats made and the other did not.
pub(super) struct Shift<'a> {
    /// The odd seat lacks them. If not, it alone made them.
    pub skipped: bool,
    calls: usize,
    /// The first of them, and the rank that made it.
    first: (usize, &'a OpRecord),
}

impl<'a> Shift<'a> {
    /// The smallest shift, at or before a position, after which `odd` agrees with `usual` again.
    /// Call sites find a shift among calls of equal size; where ranks use different sites as a
    /// matter of course, the arguments alone are tried.
    pub fn find(odd: &Seat<'a>, usual: &Seat<'a>, by: u64) -> Option<Self> {
        let start = run_start(odd)?.max(run_start(usual)?);
        let seats = [odd, usual];
        let ops = seats.map(|seat| seat.ops_from(start));
        let last = usize::try_from(by.checked_sub(start)?).ok()?;
        [true, false].into_iter().find_map(|with_sites| {
            let keys = [0, 1].map(|side| keys(seats[side], ops[side], with_sites));
            // In a loop a skip looks like an extra call too; the rank with fewer calls skipped.
            let sides = if odd.issued <= usual.issued { [1, 0] } else { [0, 1] };
            let mut tries = (1..=LONGEST).flat_map(|calls| sides.map(|longer| (calls, longer)));
            tries.find_map(|(calls, longer)| {
                let at =
                    insertion(&keys[longer], &keys[1 - longer], calls).filter(|&at| at <= last)?;
                let first = (seats[longer].rank, seats[longer].op(ops[longer][at]));
                Some(Self { skipped: longer == 1, calls, first })
            })
        })
    }

    /// What the odd ranks did.
    pub fn describe(&self, index: &Index, odd: &[u32]) -> Vec<String> {
        let (rank, op) = self.first;
        let what = match (self.skipped, self.calls) {
            (true, 1) => "skipped".to_owned(),
            (true, calls) => format!("skipped {calls} calls from"),
            (false, 1) => "made an extra call,".to_owned(),
            (false, calls) => format!("made {calls} extra calls from"),
        };
        let (number, call) = (index.rank(rank).number_of(op), words::call(index, rank, op));
        let line = format!(
            "it seems that {} {what} #{number}: {call}{}",
            words::ranks(odd),
            words::site(op)
        );
        [line].into_iter().chain(words::callers(op)).collect()
    }
}

/// Where the seat's last unbroken run of positions starts.
fn run_start(seat: &Seat) -> Option<u64> {
    let positions = seat.ops.iter().rev().map(|&op| seat.position(seat.op(op)));
    positions
        .reduce(|start, earlier| if earlier.saturating_add(1) == start { earlier } else { start })
}

fn keys(seat: &Seat, ops: &[u32], with_sites: bool) -> Vec<u64> {
    let mut known: FxHashMap<*const Call, u64> = FxHashMap::default();
    let key = |call: &Call| {
        let mut hasher = FxHasher::default();
        Terms::of(call).hash(&mut hasher);
        if with_sites {
            (&call.tag, &call.stack).hash(&mut hasher);
        }
        hasher.finish()
    };
    let calls = ops.iter().map(|&op| &*seat.op(op).call);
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
