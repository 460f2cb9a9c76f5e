//! Ranks gathered by where they are, so that thousands take a few lines.

use collscope_analysis::stats::Position;
use collscope_model::Job;
use rustc_hash::FxHashMap;

use super::words;

/// Ranks that are in the same op, or last issued the same one, and whose processes fared alike.
pub struct Place<'a> {
    /// The position of the first of them.
    pub position: Position<'a>,
    /// That position in words.
    pub words: String,
    /// The ranks, in order.
    pub ranks: Vec<u32>,
    /// The longest that one of them has waited.
    pub waited_ns: Option<u64>,
    /// The other ranks that they wait on, in order.
    pub awaited: Vec<u32>,
}

/// Every rank's place, in the order of their first ranks. Ranks that `apart` picks share a place
/// only with each other.
pub fn places(job: &Job, apart: impl Fn(u32) -> bool) -> Vec<Place<'_>> {
    let mut places: Vec<Place<'_>> = Vec::new();
    let mut index = FxHashMap::default();
    for rank in job.ranks() {
        let position = Position::of(rank);
        // By its words, so that communicators of one name that keep in step share a line.
        let words = words::position(job, &position);
        let site = position.op().and_then(words::call_site);
        let key = (words.clone(), site, rank.liveness, apart(rank.rank));
        let at = *index.entry(key).or_insert_with(|| {
            places.push(Place {
                position,
                words,
                ranks: Vec::new(),
                waited_ns: None,
                awaited: Vec::new(),
            });
            places.len() - 1
        });
        let place = &mut places[at];
        place.ranks.push(rank.rank);
        place.waited_ns = place.waited_ns.max(position.waited_ns());
        place.awaited.extend(position.inside().and_then(|op| words::awaited(job, rank, op)));
    }
    for Place { ranks, awaited, .. } in &mut places {
        awaited.sort_unstable();
        awaited.dedup();
        awaited.retain(|rank| ranks.binary_search(rank).is_err());
    }
    places
}
