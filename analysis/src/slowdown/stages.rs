//! Which ranks do the same job, and the stages of a pipeline.

use std::hash::BuildHasher;

use collscope_model::OpKind;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::kinds::CallKind;
use super::numbers::median;
use super::steps::Steps;
use super::timeline::Timeline;
use crate::matching::Matching;
use crate::sorted;

/// A rank's place in a pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// From 0, in the direction in which activations flow.
    pub stage: u32,
    /// Which copy of the pipeline, from 0.
    pub replica: u32,
}

/// The ranks that take part in the steps, grouped by the calls that they make and by their stage.
pub(super) struct Roles {
    /// The ranks of each role.
    pub members: Vec<Vec<usize>>,
    /// By rank.
    pub places: Vec<Option<Place>>,
}

impl Roles {
    pub fn new(matching: &Matching, lines: &[Timeline], kinds: &[CallKind], steps: &Steps) -> Self {
        let mut places = vec![None; lines.len()];
        for (chain, replica) in pipelines(matching, lines, steps).iter().zip(0..) {
            for (&rank, stage) in chain.iter().zip(0..) {
                places[rank] = Some(Place { stage, replica });
            }
        }
        let (mut members, mut indices) = (Vec::<Vec<usize>>::new(), FxHashMap::default());
        let mut used_by = vec![usize::MAX; kinds.len()];
        for &rank in &steps.ranks {
            let used = lines[rank].during(steps.window.clone()).iter().map(|one| one.kind as usize);
            let used = used.filter(|&kind| std::mem::replace(&mut used_by[kind], rank) != rank);
            let role = match places[rank] {
                Some(place) => Ok(place.stage),
                None => Err(FxBuildHasher.hash_one(sorted(used.map(|kind| kinds[kind].site)))),
            };
            let index = *indices.entry(role).or_insert(members.len());
            members.resize_with(members.len().max(index + 1), Vec::new);
            members[index].push(rank);
        }
        Self { members, places }
    }
}

/// The ranks of each pipeline, first stage first. They are chains of like length along which
/// messages pass, and whose last rank works between what it receives and what it sends. An
/// exchange of halos forms a chain too, but there no rank works on a message before it answers.
fn pipelines(matching: &Matching, lines: &[Timeline], steps: &Steps) -> Vec<Vec<usize>> {
    let mut peers = vec![Vec::new(); lines.len()];
    for sequence in (0..matching.sequences.len()).filter(|&s| matching.sequences[s].is_transfer()) {
        if let [one, other] = matching.participants_of(sequence)
            && one.rank != other.rank
            && 2 * one.entries.len() >= steps.window.len()
        {
            peers[one.rank].push(other.rank);
            peers[other.rank].push(one.rank);
        }
    }
    let peers: Vec<Vec<usize>> = peers.into_iter().map(sorted).collect();
    if steps.ranks.iter().any(|&rank| !(1..=2).contains(&peers[rank].len())) {
        return Vec::new();
    }

    let middle = steps.window.start + steps.window.len() as u32 / 2;
    let step_of = |rank: usize| {
        let segments = lines[rank].during(middle..middle + 1).iter();
        segments.map(move |one| (matching.rank(rank).ops[one.op as usize].call.kind, one))
    };
    let sends_first =
        |rank| step_of(rank).find(|one| one.0.is_p2p()).is_some_and(|one| one.0 == OpKind::Send);
    let works_on_input = |rank| {
        // The work that leads up to each send, since the last message went or came.
        let (mut before_sends, mut work, mut all) = (Vec::new(), 0.0, 0.0);
        for (kind, one) in step_of(rank) {
            (work, all) = (work + f64::from(one.work), all + f64::from(one.work));
            match kind {
                OpKind::Send if one.begins => before_sends.push(std::mem::take(&mut work)),
                OpKind::Recv if one.ends => work = 0.0,
                _ => {}
            }
        }
        let sends_later = step_of(rank).rfind(|one| one.0.is_p2p() && one.1.begins);
        let sends_later = sends_later.is_some_and(|one| one.0 == OpKind::Send);
        let usual = before_sends.len() as f64 * median(before_sends.iter().copied());
        !sends_first(rank) && (before_sends.is_empty() || (sends_later && 8.0 * usual > all))
    };

    let mut seen = vec![false; lines.len()];
    let mut chains = Vec::new();
    // Ends first. What is left are rings, as interleaved schedules make.
    let (ends, inner): (Vec<usize>, Vec<usize>) =
        steps.ranks.iter().partition(|&&rank| peers[rank].len() == 1);
    for first in ends.into_iter().chain(inner) {
        let mut chain = Vec::new();
        let mut next = Some(first).filter(|&rank| !seen[rank]);
        while let Some(rank) = next {
            seen[rank] = true;
            chain.push(rank);
            next = peers[rank].iter().copied().find(|&peer| !seen[peer]);
        }
        if chain.first().is_some_and(|&rank| !sends_first(rank)) {
            chain.reverse();
        }
        chains.extend((!chain.is_empty()).then_some(chain));
    }
    let alike = chains.iter().all(|chain| chain.len() == chains[0].len() && chain.len() > 1);
    let staged = chains.iter().filter(|c| sends_first(c[0]) && works_on_input(c[c.len() - 1]));
    if alike && 2 * staged.count() > chains.len() { chains } else { Vec::new() }
}
