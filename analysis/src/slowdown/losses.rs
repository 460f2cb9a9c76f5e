//! Time that is lost with no culprit: to pauses that wander, to uneven work, or to slow transfers.

use rustc_hash::FxHashMap;

use super::even::Even;
use super::numbers::median;
use super::suspects::Baselines;
use super::{Study, cores};
use crate::matching::OpRef;

/// Why time is lost.
#[derive(Clone, Debug, PartialEq)]
pub enum Pattern {
    /// Lone pauses on one rank after another, as a garbage collector makes.
    Pauses,
    /// The work differs between all ranks in every step, as with batches of uneven length.
    UnevenWork,
    /// Most of it is due to this rank, but in bursts.
    Mostly(usize),
    /// Most of it is due to this rank, whose core may just have been slower for a moment.
    SlowCore(usize),
    /// Transfers take longer than is usual for their kind.
    SlowTransfers {
        /// One of the kind that loses the most.
        op: OpRef,
        /// The ranks that have most of that loss, if they are a minority.
        ranks: Vec<usize>,
    },
}

/// A part of the step time that even ranks and steady transfers would not need.
#[derive(Clone, Debug, PartialEq)]
pub struct Loss {
    /// Why it is lost.
    pub pattern: Pattern,
    /// Its share of the step time, from 0 to 1.
    pub share: f64,
}

/// How the work is uneven.
pub(super) fn uneven_work(study: &Study, baselines: &Baselines) -> Pattern {
    let columns = study.table.columns.len();
    let (mut worst, mut totals, mut typical) = (vec![0f64; columns], Vec::new(), Vec::new());
    for (role, rank) in baselines.ranks() {
        let excess = baselines.total_excess(role, rank);
        worst.iter_mut().zip(&excess).for_each(|(worst, own)| *worst = worst.max(*own));
        totals.push((excess.iter().map(|own| own.max(0.0)).sum::<f64>(), rank, role));
        typical.push(median(excess.iter().map(|own| own.abs())));
    }
    let all: f64 = totals.iter().map(|total| total.0).sum();
    let (most, rank, role) =
        totals.iter().copied().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    let others = (all - most) / (totals.len().max(2) - 1) as f64;
    if most > all / 2.0 && cores::explain(study, role, rank, 0) {
        Pattern::SlowCore(rank)
    } else if most > all / 2.0 && most > 5.0 * others {
        Pattern::Mostly(rank)
    } else if 20.0 * median(typical) * (columns as f64) < worst.iter().sum() {
        Pattern::Pauses
    } else {
        Pattern::UnevenWork
    }
}

/// Which transfers are slow.
pub(super) fn slow_transfers(study: &Study, even: &Even) -> Option<Pattern> {
    let mut by_kind = vec![0.0; study.kinds.len()];
    let mut by_rank = FxHashMap::<(u32, usize), (f64, u32)>::default();
    for &rank in &study.steps.ranks {
        for (at, segment) in study.lines[rank].segments.iter().enumerate() {
            let excess = f64::from(segment.transfer - even.transfer(rank, at, segment));
            if excess > 0.0 {
                by_kind[segment.kind as usize] += excess;
                by_rank.entry((segment.kind, rank)).or_insert((0.0, segment.op)).0 += excess;
            }
        }
    }
    let worst = (0..by_kind.len()).max_by(|&a, &b| by_kind[a].total_cmp(&by_kind[b]))? as u32;
    let of = |&rank: &usize| Some((rank, *by_rank.get(&(worst, rank))?));
    let losses: Vec<_> = study.steps.ranks.iter().filter_map(of).collect();
    let &(rank, (most, op)) = losses.iter().max_by(|a, b| a.1.0.total_cmp(&b.1.0))?;
    let mut ranks: Vec<usize> =
        losses.iter().filter(|(_, loss)| loss.0 > most / 4.0).map(|(rank, _)| *rank).collect();
    if 2 * ranks.len() > study.steps.ranks.len() {
        ranks.clear();
    }
    Some(Pattern::SlowTransfers { op: OpRef { rank: rank as _, op: op as _ }, ranks })
}
