//! Finds the dumps that contradict themselves or their peers, as after a flipped bit.

use collscope_model::job::{JobBuilder, OpRecord};
use rustc_hash::FxHashMap;

use super::dump::{Dump, Group};
use super::entries::Ids;

/// How many of the usual names a rare one is compared with. PyTorch has far fewer.
const MOST_NAMES: usize = 256;

/// What is wrong with a dump's entries, before its batches are resolved.
pub fn check_dump(ops: &[OpRecord], ids: &[Ids], groups: &[Group]) -> Result<(), &'static str> {
    let mut last: Vec<Option<Ids>> = vec![None; groups.len()];
    for (op, &now) in ops.iter().zip(ids) {
        let group = &groups[op.member as usize];
        if op.end.is_some() && !op.state.is_complete() {
            return Err("an entry has the time of its end, but is not completed");
        }
        let Some(before) = last[op.member as usize].replace(now) else { continue };
        let position = |ids: Ids| ids.collective.saturating_add(ids.p2p);
        // A group may be destroyed, and another made under its name.
        if position(now) <= 1 && now.op.is_some_and(|op| op <= 1 && Some(op) <= before.op) {
            continue;
        }
        if now.collective < before.collective || now.p2p < before.p2p && op.call.kind.is_p2p() {
            return Err("its entries are not numbered in order");
        }
        // In gloo every op has one entry, and takes one op id.
        let op_ids = now.op.zip(before.op).map(|(now, before)| now.saturating_sub(before));
        let taken = (now.collective - before.collective).max(now.p2p.saturating_sub(before.p2p));
        if group.library.as_deref() == Some("gloo")
            && op_ids.is_some_and(|ids| taken > ids || taken == 0)
        {
            return Err("its entries' numbers disagree with their op ids");
        }
    }
    Ok(())
}

/// Discards the dumps that differ from most others in what no program could make differ.
pub fn check_against_peers(dumps: &mut [Dump], job: &mut JobBuilder) {
    let world = |dump: &Dump| {
        let group = dump.groups.iter().find(|group| group.desc.as_deref() == Some("default_pg"))?;
        Some((group.name.clone()?, group.ranks.clone()))
    };
    let usual_name = majority(dumps.iter().filter_map(|dump| Some(world(dump)?.0)));
    // The dumps share one copy of each list.
    let usual_ranks = majority(dumps.iter().filter_map(|dump| Some(world(dump)?.1?.as_ptr())));
    let is_whole_world = |ranks: &[u32]| ranks.iter().zip(0..).all(|(&rank, place)| rank == place);
    let mut users = FxHashMap::<Box<str>, usize>::default();
    dumps
        .iter()
        .flat_map(|dump| &dump.names)
        .for_each(|name| *users.entry(name.clone()).or_default() += 1);
    let common = users.iter().filter(|(_, users)| **users > 1).map(|(name, _)| &**name);
    let common: Vec<&str> = common.take(MOST_NAMES).collect();
    // No two ops have names that differ in one bit, and all or none name their library.
    let is_garbled = |name: &str| {
        let is_corrupt_form_of = |usual: &&str| {
            differ_in_one_bit(name, usual) || usual.contains(':') && !name.contains(':')
        };
        users[name] == 1 && (!name.is_ascii() || common.iter().any(is_corrupt_form_of))
    };
    for dump in dumps {
        let (name, ranks) = world(dump).unzip();
        let why = if name.is_some() && usual_name.is_some() && name != usual_name {
            "its default group has another name than its peers'"
        } else if ranks
            .flatten()
            .is_some_and(|r| Some(r.as_ptr()) != usual_ranks && !is_whole_world(&r))
        {
            "its default group has other ranks than its peers'"
        } else if dump.names.iter().any(|name| is_garbled(name)) {
            "a name in it is garbled"
        } else {
            continue;
        };
        job.warn(format!("{}: damaged PyTorch dump: {why}", dump.path.display()));
        dump.discard(why.to_owned());
    }
}

/// The value that more than half have.
pub fn majority<T: PartialEq + Clone>(values: impl Iterator<Item = T> + Clone) -> Option<T> {
    let mut lead: (Option<T>, usize) = (None, 0);
    for value in values.clone() {
        match &lead {
            (_, 0) => lead = (Some(value), 1),
            (leader, _) if leader.as_ref() == Some(&value) => lead.1 += 1,
            _ => lead.1 -= 1,
        }
    }
    lead.0.filter(|leader| {
        2 * values.clone().filter(|value| value == leader).count() > values.count()
    })
}

fn differ_in_one_bit(a: &str, b: &str) -> bool {
    a.len() == b.len()
        && a.bytes().zip(b.bytes()).map(|(a, b)| (a ^ b).count_ones()).sum::<u32>() == 1
}
