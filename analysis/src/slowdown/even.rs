//! The times that the job would have had with even ranks and steady transfers.
//!
//! Work can only be moved, so each piece of it takes its mean over the steps and over the ranks of
//! its role, and each role is then scaled to the mean of all ranks. A slow transfer is a fault, so
//! each takes the median of its kind.

use rustc_hash::FxHashMap;

use super::arrivals::NONE;
use super::kinds::CallKind;
use super::numbers::{median, share};
use super::stages::Roles;
use super::steps::{Origin, Steps};
use super::timeline::{Segment, Timeline};

/// How many of a kind's transfers its median is taken of, at most.
const MOST_TRANSFERS: usize = 4096;

/// One piece of a step: the n-th segment of some call site, on the ranks of one role.
#[derive(Default)]
struct Piece {
    role: usize,
    count: f64,
    work: f64,
}

/// The transfers of one kind: every `stride`-th of them.
struct Transfers {
    /// How many to pass over before the next.
    skip: usize,
    stride: usize,
    kept: Vec<f32>,
}

impl Transfers {
    fn add(&mut self, transfer: f32) {
        if self.skip > 0 {
            self.skip -= 1;
            return;
        }
        self.kept.push(transfer);
        self.skip = self.stride - 1;
        if self.kept.len() == MOST_TRANSFERS {
            // Three, so that the choice does not fall in with ranks or ops in powers of two.
            (self.kept, self.stride) =
                (self.kept.iter().copied().step_by(3).collect(), 3 * self.stride);
        }
    }
}

pub(super) struct Even {
    /// By rank: its first segment in the window, and from there each one's piece and transfer kind.
    indices: Vec<(usize, Vec<[u32; 2]>)>,
    /// By piece: its mean, as it is and with the roles scaled.
    work: Vec<[f32; 2]>,
    transfers: Vec<f32>,
}

impl Even {
    pub fn new(lines: &[Timeline], kinds: &[CallKind], steps: &Steps, roles: &Roles) -> Self {
        let mut site_indices = FxHashMap::default();
        let mut site_of = |site| {
            let next = site_indices.len();
            *site_indices.entry(site).or_insert(next)
        };
        let sites: Vec<usize> = kinds.iter().map(|kind| site_of(kind.site)).collect();
        let mut indices = vec![(0, Vec::new()); lines.len()];
        let (mut pieces, mut transfers) = (Vec::<Piece>::new(), Vec::<Transfers>::new());
        // By kind of call, or by piece for a call of which too little is known, and by its ending.
        let mut transfer_indices = vec![[NONE; 4]; kinds.len()];
        // By site, and by whether an op begins: the rank and step last seen, how often, and the pieces.
        let mut seen = vec![((usize::MAX, 0), 0, Vec::<u32>::new()); 2 * kinds.len()];
        for (role, ranks) in roles.members.iter().enumerate() {
            let first_piece = pieces.len() as u32;
            for &rank in ranks {
                let range = lines[rank].range(steps.window.clone());
                let mut after_end = false;
                let index = |segment: &Segment| {
                    let shape = 2 * sites[segment.kind as usize] + usize::from(segment.begins);
                    let (step, nth, known) = &mut seen[shape];
                    if known.first().is_some_and(|&piece| piece < first_piece) {
                        known.clear();
                    }
                    let again = *step == (rank, segment.step) && steps.origin != Origin::Slices;
                    (*step, *nth) = ((rank, segment.step), if again { *nth + 1 } else { 0 });
                    if *nth == known.len() {
                        known.push(pieces.len() as u32);
                        pieces.push(Piece { role, ..Piece::default() });
                        transfer_indices.push([NONE; 4]);
                    }
                    let piece = known[*nth];
                    pieces[piece as usize].count += 1.0;
                    pieces[piece as usize].work += f64::from(segment.work);

                    // Of ops that end together, the first has all the transfer time.
                    let follows =
                        std::mem::replace(&mut after_end, segment.ends) && !segment.begins;
                    let kind = kinds[segment.kind as usize];
                    let is_known = kind.size.is_some() || kind.named;
                    let row =
                        if is_known { segment.kind as usize } else { kinds.len() + piece as usize };
                    let ending = 2 * usize::from(segment.ends) + usize::from(follows);
                    let transfer = &mut transfer_indices[row][ending];
                    if *transfer == NONE {
                        *transfer = transfers.len() as u32;
                        transfers.push(Transfers { skip: 0, stride: 1, kept: Vec::new() });
                    }
                    transfers[*transfer as usize].add(segment.transfer);
                    [piece, *transfer]
                };
                indices[rank] =
                    (range.start, lines[rank].segments[range].iter().map(index).collect());
            }
        }

        let mut by_role = vec![0.0; roles.members.len()];
        pieces.iter().for_each(|piece| by_role[piece.role] += piece.work);
        let per_rank = share(by_role.iter().sum(), steps.ranks.len() as f64);
        let means = |piece: &Piece| {
            let scale =
                share(per_rank * roles.members[piece.role].len() as f64, by_role[piece.role]);
            [1.0, scale].map(|scale| (scale * piece.work / piece.count) as f32)
        };
        let middle = |all: &Transfers| median(all.kept.iter().map(|&ns| f64::from(ns))) as f32;
        let (work, transfers) = (pieces.iter().map(means), transfers.iter().map(middle));
        Self { indices, work: work.collect(), transfers: transfers.collect() }
    }

    fn indices(&self, rank: usize, at: usize) -> Option<&[u32; 2]> {
        let (first, indices) = &self.indices[rank];
        indices.get(at.wrapping_sub(*first))
    }

    /// A segment's work, evened out within its role, or across roles too.
    pub fn work(&self, rank: usize, at: usize, segment: &Segment, across_roles: bool) -> f32 {
        let even = |[piece, _]: &[u32; 2]| self.work[*piece as usize][usize::from(across_roles)];
        self.indices(rank, at).map_or(segment.work, even)
    }

    /// A segment's transfer, as is usual for its kind.
    pub fn transfer(&self, rank: usize, at: usize, segment: &Segment) -> f32 {
        self.indices(rank, at).map_or(segment.transfer, |[_, kind]| self.transfers[*kind as usize])
    }
}
