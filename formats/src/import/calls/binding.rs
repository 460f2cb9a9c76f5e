//! Ties pointers that no record introduced to the creations that were logged without one.
//!
//! RCCL logs a split, or an init inside a group, before the communicator has an address. Its ops
//! give its size and the caller's rank, and those are matched against what each creation implies.

use std::sync::Arc;

use collscope_model::job::Call;
use rustc_hash::FxHashMap;

use super::What;
use super::handles::{Local, Origin};
use super::identity::{Key, keys};

/// Splits of splits are resolved one level in each round.
const ROUNDS: usize = 8;
/// Only this many of a process's creations are compared with one pointer.
const CANDIDATES: usize = 256;

/// A rank of a part: its key and its rank in the parent, which order it, then its process and handle.
type Joiner = (i64, Option<u32>, usize, usize);

/// Binds every pointer that can be bound.
pub fn bind(locals: &mut [Local]) {
    let lacks_pointer = |local: &Local| local.handles.iter().any(|handle| !handle.has_pointer);
    for round in 0..2 * ROUNDS {
        let keys: Vec<_> = locals.iter().map(keys).collect();
        size_parts(locals, &keys);
        if !locals.iter().any(lacks_pointer) {
            return;
        }
        let mut first_calls: FxHashMap<&Key, Arc<Call>> = FxHashMap::default();
        for (local, keys) in locals.iter().zip(&keys) {
            for (index, key) in keys.iter().enumerate() {
                if let (Some(key), Some(call)) = (key, first_call(local, index)) {
                    first_calls.entry(key).or_insert_with(|| call.clone());
                }
            }
        }
        let mut pass = |guess| {
            let each = locals.iter_mut().zip(&keys);
            each.fold(false, |bound, (local, keys)| {
                bind_in(local, keys, &first_calls, guess) | bound
            })
        };
        // Guess only when nothing more is certain.
        let bound = round < ROUNDS && pass(false) || pass(true);
        if !bound {
            return;
        }
    }
}

fn first_call(local: &Local, handle: usize) -> Option<&Arc<Call>> {
    match &local.process.records[local.handles[handle].first_collective?].what {
        What::Op(op) => Some(&op.call),
        _ => None,
    }
}

/// Works out the size of each part and its ranks' order, where all of the parent's ranks logged
/// that split.
fn size_parts(locals: &mut [Local], keys: &[Vec<Option<Key>>]) {
    let mut parents: FxHashMap<&Key, Vec<u64>> = FxHashMap::default();
    let mut parts: FxHashMap<&Key, Vec<Joiner>> = FxHashMap::default();
    for (process, local) in locals.iter().enumerate() {
        let mut splits = vec![0; local.handles.len()];
        for (record, subject) in local.process.records.iter().zip(&local.subjects) {
            if let (What::Split { .. }, Some(parent)) = (&record.what, subject) {
                splits[local.resolve(*parent as usize)] += 1;
            }
        }
        for (index, handle) in local.handles.iter().enumerate() {
            let Some(own) = &keys[process][index] else { continue };
            parents.entry(own).or_default().push(splits[index]);
            if let Origin::Split { parent, key, .. } = handle.origin {
                let parent_rank = local.handles[local.resolve(parent)].rank;
                parts.entry(own).or_default().push((key, parent_rank, process, index));
            }
        }
    }
    parents.values_mut().for_each(|splits| splits.sort_unstable());
    for mut part in parts.into_values() {
        let (.., process, index) = part[0];
        let Origin::Split { parent, nth, .. } = locals[process].handles[index].origin else {
            continue;
        };
        let parent = locals[process].resolve(parent);
        let logged = keys[process][parent].as_ref().and_then(|key| parents.get(key));
        let logged = logged.filter(|splits| splits[0] >= nth).map(|splits| splits.len() as u32);
        if logged.is_some() && logged == locals[process].handles[parent].size {
            part.sort_unstable();
            for (&(.., process, index), rank) in part.iter().zip(0..) {
                let handle = &mut locals[process].handles[index];
                handle.size = handle.size.or(Some(part.len() as u32));
                handle.rank = handle.rank.or(Some(rank));
            }
        }
    }
}

/// Returns whether it bound any.
fn bind_in(
    local: &mut Local,
    keys: &[Option<Key>],
    first_calls: &FxHashMap<&Key, Arc<Call>>,
    guess: bool,
) -> bool {
    let mut waiting: Vec<usize> = Vec::new();
    let mut bound = false;
    for index in 0..local.handles.len() {
        let used = local.handles[index].clone();
        if !used.has_pointer && waiting.len() < CANDIDATES {
            waiting.push(index);
        }
        if used.origin != Origin::Unknown || used.same_as.is_some() {
            continue;
        }
        let agree = |a: Option<u32>, b: Option<u32>| a.zip(b).is_none_or(|(a, b)| a == b);
        let mut fitting = waiting.clone();
        fitting.retain(|&made| {
            let made = &local.handles[made];
            agree(made.size, used.size) && agree(made.rank, used.rank)
        });
        // Where the other ranks already know a communicator, its first op tells it from its twins.
        if let (true, Some(own)) = (fitting.len() > 1, first_call(local, index)) {
            let differs = |&made: &usize| {
                let theirs = keys[made].as_ref().and_then(|key| first_calls.get(key));
                theirs
                    .is_some_and(|c| (c.kind, c.count, c.dtype) != (own.kind, own.count, own.dtype))
            };
            if !fitting.iter().all(differs) {
                fitting.retain(|made| !differs(made));
            }
        }
        let Some(&made) = fitting.first().filter(|_| guess || fitting.len() == 1) else { continue };
        waiting.retain(|&other| other != made);
        local.handles[index].same_as = Some(made);
        let handle = &mut local.handles[made];
        (handle.size, handle.rank) = (used.size.or(handle.size), used.rank.or(handle.rank));
        (handle.destroyed, handle.drained) = (used.destroyed, used.drained);
        (handle.has_pointer, handle.guessed) = (true, fitting.len() > 1);
        handle.first_collective = used.first_collective;
        bound = true;
    }
    bound
}
