//! Where a replay differs from its source: what it assumed, and what it left out.

use std::collections::{BTreeMap, BTreeSet};

use collscope_model::job::Call;
use serde::{Deserialize, Serialize};

/// Calls on each of the source's ranks.
type Counts = BTreeMap<u32, u64>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Deviations {
    /// Sentences for the user.
    pub notes: BTreeSet<String>,
    /// Calls that move data, by reason and op.
    skipped: BTreeMap<String, BTreeMap<String, Counts>>,
    /// Calls that move none, by name.
    ignored: BTreeMap<String, Counts>,
}

/// Calls that were not replayed.
#[derive(Debug, PartialEq, Serialize)]
pub struct Omission<'a> {
    pub op: &'a str,
    pub reason: &'a str,
    /// On the rank that has most.
    pub calls: u64,
    pub ranks: Vec<u32>,
}

impl Deviations {
    pub fn note(&mut self, note: impl AsRef<str>) {
        if !self.notes.contains(note.as_ref()) {
            self.notes.insert(note.as_ref().to_owned());
        }
    }

    pub fn skip(&mut self, rank: u32, op: &str, reason: &str, calls: u64) {
        *slot(slot(&mut self.skipped, reason), op).entry(rank).or_default() += calls;
    }

    /// A call of no known kind is listed by the name that its source gives it.
    pub fn skip_call(&mut self, rank: u32, call: &Call, reason: &str) {
        self.skip(rank, call.own_name().unwrap_or(call.kind.name()), reason, 1);
    }

    pub fn ignore(&mut self, rank: u32, name: &str) {
        *slot(&mut self.ignored, name).entry(rank).or_default() += 1;
    }

    /// Adds what a rank noted while it ran.
    pub fn absorb(&mut self, other: Self, rank: u32) {
        other.skips().iter().for_each(|skip| self.skip(rank, skip.op, skip.reason, skip.calls));
        self.notes.extend(other.notes);
    }

    /// The skipped calls of the rank that has most.
    pub fn skipped(&self) -> u64 {
        let mut totals = Counts::new();
        for (&rank, calls) in self.skipped.values().flat_map(BTreeMap::values).flatten() {
            *totals.entry(rank).or_default() += calls;
        }
        totals.into_values().max().unwrap_or(0)
    }

    pub fn skips(&self) -> Vec<Omission<'_>> {
        self.skipped.iter().flat_map(|(reason, ops)| omissions(reason, ops)).collect()
    }

    pub fn ignored(&self) -> Vec<Omission<'_>> {
        omissions("moves no data", &self.ignored).collect()
    }
}

fn omissions<'a>(
    reason: &'a str,
    ops: &'a BTreeMap<String, Counts>,
) -> impl Iterator<Item = Omission<'a>> {
    ops.iter().map(move |(op, counts)| Omission {
        op,
        reason,
        calls: counts.values().copied().max().unwrap_or(0),
        ranks: counts.keys().copied().collect(),
    })
}

/// `entry`, without a copy of the key for each of a million calls.
fn slot<'a, T: Default>(map: &'a mut BTreeMap<String, T>, key: &str) -> &'a mut T {
    if !map.contains_key(key) {
        map.insert(key.to_owned(), T::default());
    }
    map.get_mut(key).expect("it was just added")
}
