//! Finds the records that contradict themselves, as after a flipped bit.
//!
//! A record has no checksum, since an op could not afford one. But it says most things twice. Each
//! test here holds for a copy that was taken at any moment of a running job.

use collscope_model::SizeClass;
use collscope_model::job::{History, Member, OpRecord};

use crate::layout::{CommView, Ending, OP_WORDS, OpArgs, SlotCopy, Wire, row_index};

/// What is wrong with a ring's ops, given the counts that were read before them.
pub(super) fn check_ring(
    view: &CommView<'_>,
    slots: &[SlotCopy<OP_WORDS>],
    (collectives, transfers): (u64, u64),
) -> Result<(), &'static str> {
    let position = &view.header.position;
    let (head, unrecorded) = (position.head.observe(), position.unrecorded.observe());
    if unrecorded > 0 {
        return Ok(());
    }
    if collectives.saturating_add(transfers) > head {
        return Err("it counts more ops than its ring has taken");
    }
    let newest = view.slots[head.saturating_sub(1) as usize % view.slots.len()].state().ticket();
    // The writer may have gone on, or be filling the slot.
    if head > 0 && newest != head && newest != 0 && position.head.observe() == head {
        return Err("its newest op is not in its ring");
    }
    // The ticket of the last collective, the `seq` of the next, and the other ops since.
    let (mut ticket, mut next, mut others) = (0, 0, 0);
    for slot in slots {
        let args = OpArgs::unpack(slot.args);
        let is_open = slot.state.is_held() || slot.state.has(Ending::KEPT);
        if slot.state.result().is_none() && (!is_open || slot.state.has(Ending::COMPLETED)) {
            return Err("an op has ended with no result");
        }
        if args.kind().is_p2p() || args.has(OpArgs::UNMATCHED | OpArgs::PERSISTENT) {
            others += 1;
            continue;
        }
        let unlisted = (slot.state.ticket() - ticket).saturating_sub(1 + others);
        if args.seq.checked_sub(next).is_none_or(|lost| lost > unlisted) {
            return Err("its ops are not numbered in order");
        }
        (ticket, next, others) = (slot.state.ticket(), args.seq.saturating_add(1), 0);
    }
    if collectives.saturating_sub(next) > head.saturating_sub(ticket + others) {
        return Err("it counts collectives that its ring lacks");
    }
    Ok(())
}

/// Compares a ring that still has every op with the totals, which were counted apart from it.
/// `is_quiet`: no op began while the two were read.
pub(super) fn check_totals<'a>(
    member: &Member,
    size: u32,
    is_quiet: bool,
    ops: impl ExactSizeIterator<Item = &'a OpRecord>,
) -> Result<(), &'static str> {
    let counted = member.rows.iter().fold(0, |sum: u64, row| sum.saturating_add(row.ops));
    if member.history != History::Whole || counted != ops.len() as u64 || !is_quiet {
        return Ok(());
    }
    // Both sides weigh each op's size by its row, so an op that moved to another row shows too.
    let weigh = |kind, class, ops: u64, bytes: u64| {
        (row_index(kind, class) as u64 + 1).wrapping_mul(bytes.wrapping_add(ops << 32))
    };
    let in_rows = member.rows.iter().map(|row| weigh(row.kind, row.size_class, row.ops, row.bytes));
    let in_ring = ops.map(|op| {
        let bytes = op.call.bytes(size).unwrap_or(0);
        weigh(op.call.kind, SizeClass::of(bytes), 1, bytes)
    });
    match in_rows.fold(0, u64::wrapping_add) == in_ring.fold(0, u64::wrapping_add) {
        true => Ok(()),
        false => Err("its ops do not add up to its totals"),
    }
}
