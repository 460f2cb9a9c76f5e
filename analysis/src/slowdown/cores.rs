//! Tells a core that is slower for a moment from a rank that is at fault.
//!
//! A core that shares its hardware with another program runs at down to half its speed, for seconds
//! at a time. That slows every part of a rank's work, where a fault in the program slows one part.

use std::iter::zip;

use super::Study;

/// How many times as long work can take on a shared core.
const MOST_SLOWDOWN: f64 = 2.0;
/// A core that has cost more than this is worth naming, whatever the reason.
const MOST_LOST_NS: f64 = 1e9;
/// The least share of the work that the parts beside the slowest must have, to be compared.
const LEAST_REST: f64 = 0.01;
/// How much of the rank's relative slowdown those parts must show too.
const ALIKE: f64 = 0.25;

/// Whether a rank's excess over its role, from a column on, is brief and spread over all its work.
pub(super) fn explain(study: &Study, role: usize, rank: usize, from: usize) -> bool {
    let table = &study.table;
    let columns = from..table.columns.len();
    let total = |rank: usize| table.total(columns.clone(), |at| table.work[rank][at].into());
    let peers = study.roles.members[role].iter().filter(|&&peer| peer != rank);
    let mut peers: Vec<(f64, usize)> = peers.map(|&peer| (total(peer), peer)).collect();
    if peers.is_empty() {
        return false;
    }
    let middle = (peers.len() - 1) / 2;
    let (usual, peer) = *peers.select_nth_unstable_by(middle, |a, b| a.0.total_cmp(&b.0)).1;
    if total(rank) - usual > MOST_LOST_NS {
        return false;
    }

    let steps = study.held_steps(columns.clone());
    let [own, theirs] = [rank, peer].map(|rank| {
        let mut by_kind = vec![0.0; study.kinds.len()];
        for segment in study.lines[rank].during(steps.clone()) {
            by_kind[segment.kind as usize] += f64::from(segment.work);
        }
        by_kind
    });
    let slowest = zip(&own, &theirs).max_by(|a, b| (a.0 - a.1).total_cmp(&(b.0 - b.1)));
    let Some((own_slowest, their_slowest)) = slowest else { return false };
    let (own, theirs): (f64, f64) = (own.iter().sum(), theirs.iter().sum());
    let (own_rest, their_rest) = (own - own_slowest, theirs - their_slowest);
    (theirs..MOST_SLOWDOWN * theirs).contains(&own)
        && their_rest >= LEAST_REST * theirs
        && own_rest / their_rest - 1.0 >= ALIKE * (own / theirs - 1.0)
}
