//! Reads the network connections of one record.

use collscope_model::job::{CommId, Link, Traffic};
use rustc_hash::FxHashMap;

use super::RecordError;
use super::file::RecordFile;
use crate::layout::{LinkBlock, LinkKey, LinkTable, Overlay, Section, Wire};

/// Of a huge job, a process with more connections than this keeps only those in an unfinished op.
const MOST_WHEN_TIGHT: usize = 256;

/// The process's part in a communicator. A process relays only for ranks of its own communicators.
pub(super) struct Membership {
    pub id: u64,
    pub comm: CommId,
    pub comm_rank: u32,
    /// Its global rank.
    pub rank: u32,
}

#[derive(Default)]
pub(super) struct Found {
    pub links: Vec<Link>,
    pub some_left_out: bool,
}

pub(super) fn read(
    file: &RecordFile,
    memberships: impl Iterator<Item = Membership>,
    tight: bool,
) -> Result<Found, RecordError> {
    let body = file.image().section(Section::Links).unwrap_or_default();
    let Some(table) = LinkTable::new(body) else { return Ok(Found::default()) };
    file.fetch(&body[..LinkBlock::WORDS])?;
    let used = table.blocks.len().min(table.used.observe() as usize);
    file.fetch(&body[LinkBlock::WORDS..LinkTable::words(used)])?;
    let mut by_id = FxHashMap::<u64, Vec<Membership>>::default();
    memberships.for_each(|own| by_id.entry(LinkKey::short_id(own.id)).or_default().push(own));
    let link = |block: &LinkBlock| {
        let key = block.key()?;
        let memberships = by_id.get(&key.comm)?;
        let is_own = memberships.iter().any(|own| own.comm_rank == key.rank());
        let &Membership { comm, rank, .. } = memberships.last()?;
        Some(Link {
            comm,
            rank: key.rank(),
            peer: key.peer(),
            is_send: key.is_send(),
            is_p2p: key.is_p2p(),
            channel: key.channel(),
            relay: (!is_own).then_some(rank),
            progress: block.progress(),
            traffic: Traffic {
                bytes: block.bytes.get(),
                timed_ops: block.timed_ops.get(),
                timed_steps: block.timed_steps.get(),
                timed_bytes: block.timed_bytes.get(),
                wire_ns: block.wire_ns.get(),
                recent_rate: block.recent_rate.get(),
            },
        })
    };
    let is_open = |link: &Link| link.progress.is_some_and(|op| !op.is_complete());
    let links = table.blocks[..used].iter().filter_map(link);
    let links = links.filter(|link| !tight || used <= MOST_WHEN_TIGHT || is_open(link)).collect();
    Ok(Found { links, some_left_out: table.left_out.get() > 0 })
}
