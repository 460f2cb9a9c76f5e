//! One rank's part in a lane.

use collscope_model::Job;
use collscope_model::job::{History, Member, OpRecord};

/// One rank's part in a lane.
pub struct Seat<'a> {
    pub lane: usize,
    pub rank: usize,
    /// `None` when the rank belongs to the communicator but its record does not mention it.
    pub member: Option<&'a Member>,
    pub history: History,
    pub(super) records: &'a [OpRecord],
    /// Indices into the rank's ops, by rising position.
    pub ops: Vec<u32>,
    pub(super) shift: u64,
    /// The rank has issued all positions below this.
    pub issued: u64,
    /// It has issued no more than that.
    pub counted: bool,
    /// One past the highest position known to have completed.
    pub completed: u64,
}

impl<'a> Seat<'a> {
    pub(super) fn new(
        job: &'a Job,
        lane: usize,
        rank: usize,
        member: Option<u32>,
        ops: Vec<u32>,
    ) -> Self {
        let record = &job.ranks()[rank];
        let member = member.map(|member| &record.members[member as usize]);
        let mentioned = record.members.iter().all(|member| member.history == History::Mentioned);
        let unlisted = if mentioned { History::Mentioned } else { History::Window };
        let history = member.map_or(unlisted, |member| member.history);
        let records = &record.ops;
        let seq_after = |&op: &u32| records[op as usize].seq.saturating_add(1);
        let last_complete = ops.iter().rfind(|&&op| records[op as usize].state.is_complete());
        Self {
            lane,
            rank,
            member,
            history,
            records,
            shift: 0,
            issued: ops.last().map_or(0, seq_after),
            counted: history == History::Whole
                || (!ops.is_empty() && history != History::Mentioned),
            completed: last_complete.map_or(0, seq_after),
            ops,
        }
    }

    pub(super) fn count(&mut self, issued: Option<u64>) {
        self.issued = self.issued.max(issued.unwrap_or(0));
        self.counted |= issued.is_some();
    }

    pub fn op(&self, index: u32) -> &'a OpRecord {
        &self.records[index as usize]
    }

    pub fn position(&self, op: &OpRecord) -> u64 {
        op.seq.saturating_add(self.shift)
    }

    /// Its ops from a position on.
    pub fn ops_from(&self, position: u64) -> &[u32] {
        let at = |op: &u32| self.position(self.op(*op));
        // Most records have no gaps, so the distance from the last op gives the place at once.
        let back =
            self.ops.last().and_then(|last| usize::try_from(at(last).checked_sub(position)?).ok());
        let Some(back) = back else { return &[] };
        let ops = &self.ops[(self.ops.len() - 1).saturating_sub(back)..];
        if at(&ops[0]) >= position {
            ops
        } else {
            &ops[ops.partition_point(|op| at(op) < position)..]
        }
    }

    /// The index of its op at a position, if the record has it.
    pub fn find(&self, position: u64) -> Option<u32> {
        let found = self.ops_from(position).first().copied();
        found.filter(|&op| self.position(self.op(op)) == position)
    }

    pub fn at(&self, position: u64) -> Option<&'a OpRecord> {
        self.find(position).map(|op| self.op(op))
    }

    pub fn is_closed(&self) -> bool {
        self.member.is_some_and(|member| member.closed)
    }
}
