//! MPI's order: the messages between two ranks pair first in, first out for each tag.
//!
//! Records count a pair's messages over all tags. Once a ring has lost the oldest, the two ends are
//! cut where equally many had finished and none was under way, and are paired from there.

use std::collections::BTreeMap;

use collscope_model::job::MessageTag;
use rustc_hash::FxHashMap;

use super::sequence::{Entry, Participant};

/// The ends of each tag's sequence.
type ByTag<'a> = BTreeMap<Option<u32>, Vec<Participant<'a>>>;

/// Splits the ends of one direction of a pair by tag, and says whether they had lost no op.
pub(super) fn split<'a>(pair: &[Participant<'a>]) -> (ByTag<'a>, bool) {
    let finished_first = |end: &Participant| {
        let mut entries = end.entries.clone();
        entries.sort_by_key(|entry| (!end.op(entry).state.is_complete(), entry.op));
        entries
    };
    let mut kept: Vec<Vec<Entry>> = pair.iter().map(finished_first).collect();
    let lost = |end: &Participant| end.issued.saturating_sub(end.entries.len() as u64);
    let most_lost = pair.iter().map(lost).max().unwrap_or(0);
    if let ([one, other], [ones, others]) = (pair, &mut kept[..])
        && most_lost > 0
    {
        for (end, entries) in [(one, &mut *ones), (other, &mut *others)] {
            let finished = entries.partition_point(|entry| end.op(entry).state.is_complete());
            // A send may have been received although nobody has waited for it yet.
            let most = if end.sends { entries.len() } else { finished };
            entries.drain(..(most_lost - lost(end)).min(most as u64) as usize);
        }
        let cut = quiet_point([(one, ones), (other, others)]);
        ones.drain(..cut);
        others.drain(..cut);
    }

    let mut by_tag = ByTag::new();
    for (side, (end, mut entries)) in pair.iter().zip(kept).enumerate() {
        entries.sort_by_key(|entry| entry.op);
        for entry in entries {
            let tag = match end.op(&entry).call.message_tag {
                Some(MessageTag::Any) => continue,
                Some(MessageTag::Is(tag)) => Some(tag),
                None => None,
            };
            let empty = || pair.iter().map(Participant::emptied).collect();
            by_tag.entry(tag).or_insert_with(empty)[side].push(entry.op);
        }
    }
    (by_tag, most_lost == 0)
}

/// How many finished messages to drop from both ends so that the fewest are left without a partner.
/// Only the older half is searched, since a cut near the end could hide the fault.
fn quiet_point(ends: [(&Participant, &[Entry]); 2]) -> usize {
    let finished = ends
        .map(|(end, entries)| entries.partition_point(|entry| end.op(entry).state.is_complete()));
    let mut surplus: FxHashMap<Option<MessageTag>, i64> = FxHashMap::default();
    let mut unpaired = 0;
    let mut add = |side: usize, nth: usize, count: i64| {
        let (end, entries) = ends[side];
        let of_tag = surplus.entry(end.op(&entries[nth]).call.message_tag).or_default();
        unpaired -= of_tag.abs();
        *of_tag += if side == 0 { count } else { -count };
        unpaired += of_tag.abs();
        unpaired
    };
    let all = (0..2).flat_map(|side| (0..ends[side].1.len()).map(move |nth| (side, nth)));
    let mut best = (all.fold(0, |_, (side, nth)| add(side, nth, 1)), 0);
    for nth in 0..finished[0].min(finished[1]) / 2 {
        add(0, nth, -1);
        best = best.min((add(1, nth, -1), nth + 1));
    }
    best.1
}
