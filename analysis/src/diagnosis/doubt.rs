//! When a rank's absence from a record without times is no evidence that it was absent.

use collscope_model::job::History;
use rustc_hash::FxHashMap;

use super::graph::{Meeting, Role, has_left};
use super::hang::{Hang, Stall};
use super::index::is_unreported;
use super::scene::View;

/// How many calls a host is taken to get ahead of its device at most.
pub(super) const RUN_AHEAD: usize = 128;

impl Hang<'_, '_, '_> {
    /// Withdraws the charge against missing ranks whose records may mislead.
    pub fn cast_doubt(&mut self) {
        let scene = self.scene;
        if scene.view == View::Rehearsed {
            return;
        }
        self.moving = self.was_moving();
        let missing = self.graph.ranks(Role::Missing);
        let mut unclear = FxHashMap::default();
        let mut lanes_with_strangers = FxHashMap::default();
        for &rank in &missing {
            let id = self.graph.awaited_by[rank][0];
            let meeting = &self.graph.meetings[id];
            if scene.index.rank(rank).as_of.is_some() || has_left(scene, rank, meeting) {
                continue;
            }
            if self.moving
                || *unclear
                    .entry(id)
                    .or_insert_with(|| self.is_ragged(meeting) || self.is_uncounted(meeting))
                || (missing.len() > 1
                    && self.may_wait_for_a_stranger(rank, &mut lanes_with_strangers))
            {
                self.graph.roles[rank] = Role::Obscure;
            }
        }
    }

    /// Dumps of a job that was moving end all over the place; in a hang, most agree.
    fn was_moving(&self) -> bool {
        let ranks = &self.scene.ranks;
        let barely = ranks.iter().filter(|stance| stance.behind && stance.barely_behind).count();
        let behind = ranks.iter().filter(|stance| stance.behind).count() - barely;
        let passed = behind + self.stalls(Stall::Untimed).map(|stall| stall.1.len()).sum::<usize>();
        let waiting = self.graph.ranks(Role::Waiting).len();
        let (half, quarter) = (ranks.len().div_ceil(2), ranks.len().div_ceil(4));
        self.scene.trouble.is_none()
            && (behind >= waiting.min(quarter).max(2)
                || passed >= half.max(3)
                || (behind > 0 && passed >= quarter.max(3)))
    }

    /// The same for logs without completions: the ranks ahead did not come to rest together.
    fn is_ragged(&self, meeting: &Meeting) -> bool {
        let ahead = self.scene.index.seats_of(meeting.lane).iter().map(|seat| seat.issued);
        let mut ends: Vec<u64> = ahead.filter(|&issued| issued > meeting.position).collect();
        ends.sort_unstable();
        let together = ends.chunk_by(|a, b| a == b).map(<[u64]>::len).max().unwrap_or(0);
        meeting.is_deduced() && 2 * together <= ends.len()
    }

    /// A dump of unfinished ops, without counts, looks the same whether its rank never issued an op
    /// or has finished it. If most of an op's ranks look so, they may have left the others in it.
    fn is_uncounted(&self, meeting: &Meeting) -> bool {
        let index = self.scene.index;
        let seats = meeting.blockers.iter().filter_map(|&rank| index.seat_in(meeting.lane, rank));
        let blank = seats.filter(|seat| !seat.counted && seat.history == History::Unfinished);
        let idle = blank.filter(|seat| self.graph.waits[seat.rank].is_empty());
        2 * idle.count() > index.seats_of(meeting.lane).len()
    }

    /// In a log, a rank that is held up by one without a record looks as if it had simply stopped.
    fn may_wait_for_a_stranger(&self, rank: usize, known: &mut FxHashMap<usize, bool>) -> bool {
        let index = self.scene.index;
        let latest = index.rank(rank).ops.iter().rev().take(RUN_AHEAD);
        latest.take_while(|op| is_unreported(op.state)).any(|op| {
            let Some(seat) = index.seat_of(rank, op).map(|seat| &index.seats[seat]) else {
                return false;
            };
            *known.entry(seat.lane).or_insert_with(|| !index.strangers(seat.lane).0.is_empty())
        })
    }
}
