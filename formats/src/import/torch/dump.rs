//! One dump file.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use collscope_model::job::{Damage, Frame, History, OpRecord, Time};
use rustc_hash::{FxHashMap, FxHashSet};

use super::batches::{self, Tally};
use super::entries::{Entries, Ids};
use super::sanity;
use super::status::{self, Leftover, Status};
use crate::import::files::File;
use crate::import::limits::{MAX_NAME_BYTES, MAX_RANKS};
use crate::import::plain::{Document, Tree, Value, json, pickle};

/// How a dump is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Pickle,
    Json,
}

/// The global ranks of a group.
type RankList = Arc<[u32]>;

/// What the dumps of a job repeat, kept once. Each lists all ranks of the world, so without this
/// the memory would grow with the square of the ranks.
#[derive(Default)]
pub struct Shared {
    rank_lists: Mutex<FxHashMap<Box<[u8]>, RankList>>,
    stacks: Mutex<FxHashSet<Arc<[Frame]>>>,
}

impl Shared {
    pub(super) fn stack(&self, frames: Arc<[Frame]>) -> Arc<[Frame]> {
        let mut stacks = self.stacks.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = stacks.get(&frames) {
            return known.clone();
        }
        stacks.insert(frames.clone());
        frames
    }

    /// The ranks in a text such as `[0, 1, 2]`.
    fn ranks(&self, text: &[u8]) -> Result<Arc<[u32]>, String> {
        let mut lists = self.rank_lists.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = lists.get(text) {
            return Ok(known.clone());
        }
        let words = text.split(|c| b"[](), ".contains(c)).filter(|word| !word.is_empty());
        let ranks = rank_list(words.map(|word| str::from_utf8(word).ok()?.parse().ok()))?;
        lists.insert(text.into(), ranks.clone());
        Ok(ranks)
    }
}

fn rank_list(ranks: impl Iterator<Item = Option<i64>>) -> Result<Arc<[u32]>, String> {
    let rank = |(place, rank): (usize, Option<i64>)| match rank {
        Some(rank @ 0..) if rank < MAX_RANKS.into() && place < MAX_RANKS as usize => {
            Ok(rank as u32)
        }
        Some(0..) => Err(format!("a group is beyond the limit of {MAX_RANKS} ranks")),
        _ => Err("a group's list of ranks holds something else".to_owned()),
    };
    ranks.enumerate().map(rank).collect()
}

/// A process group, as one rank knows it.
#[derive(Clone, Default)]
pub struct Group {
    pub library: Option<Arc<str>>,
    pub name: Option<Arc<str>>,
    pub desc: Option<Arc<str>>,
    pub pg_id: Option<i64>,
    pub ranks: Option<Arc<[u32]>>,
    pub own_rank: Option<u32>,
    pub tally: Tally,
    pub status: Option<Status>,
}

impl Group {
    /// Whether it is the default group, which every rank is in.
    pub fn is_world(&self) -> bool {
        match (self.desc.as_deref(), self.name.as_deref()) {
            (Some("default_pg"), _) => true,
            (None | Some(""), Some(name)) => name == "0",
            (None, None) => self.pg_id == Some(0),
            _ => false,
        }
    }
}

/// What one file holds. An op's `member` indexes `groups`.
pub struct Dump {
    pub path: PathBuf,
    pub modified: Option<SystemTime>,
    /// Its global rank, once that is known.
    pub rank: Option<u32>,
    pub host: Option<Arc<str>>,
    /// The library of its entries, or the one that its other keys point to.
    pub library: Option<Arc<str>>,
    pub groups: Vec<Group>,
    pub ops: Vec<OpRecord>,
    /// The names of its ops, such as `nccl:send`.
    pub names: FxHashSet<Box<str>>,
    /// `Mentioned` when the file is damaged.
    pub history: History,
    pub leftover: Leftover,
    /// Its ops count as successful only because they were retired.
    pub success_presumed: bool,
    /// Why only a part of it could be read.
    pub fault: Option<String>,
    pub damage: Option<Damage>,
}

impl Dump {
    /// When its first and last entries were made.
    pub fn span(&self) -> Option<(Time, Time)> {
        let first = self.ops.iter().find_map(|op| op.begin)?;
        Some((first, self.ops.iter().rev().find_map(|op| op.begin)?))
    }

    /// Stands for a file that is named as a dump but holds nothing that can be read.
    pub fn unreadable(file: &File) -> Self {
        read(b"", Encoding::Json, file, &Shared::default())
    }

    /// Forgets all but that the rank wrote a dump.
    pub fn discard(&mut self, fault: String) {
        (self.groups, self.ops) = Default::default();
        (self.history, self.fault) = (History::Mentioned, Some(fault));
        (self.leftover, self.library) = (Leftover::Unknown, None);
        self.damage = Some(Damage::Inconsistent);
    }

    pub fn world_size(&self) -> Option<u32> {
        let world = self.groups.iter().filter(|group| group.is_world());
        world.filter_map(|group| Some(group.ranks.as_ref()?.len() as u32)).next()
    }
}

/// A string or a number as a name.
pub(super) fn name(tree: &Tree<'_>, value: Value) -> Option<Arc<str>> {
    if let Value::Int(int) = value {
        return Some(int.to_string().into());
    }
    let bytes = tree.bytes(value)?;
    Some(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAME_BYTES)]).into())
}

/// Reads a dump, or as much of it as comes before the damage.
pub fn read(input: &[u8], encoding: Encoding, file: &File, shared: &Shared) -> Dump {
    let mut entries = Entries::new(shared, input.len());
    let Document { tree, root, mut fault } = match encoding {
        Encoding::Pickle => pickle::read(input, &mut entries),
        Encoding::Json => json::read(input, &mut entries),
    };
    let top = |key: &str| tree.get(root, key.as_bytes()).unwrap_or(Value::None);
    if entries.malformed > 0 {
        let count = entries.malformed;
        fault.get_or_insert(format!("{count} of its entries have no name or sequence number"));
    }
    let groups = groups(&tree, top("pg_config"), &mut entries, shared);
    let mut groups = groups.unwrap_or_else(|why| {
        fault = Some(why);
        entries.ops.clear();
        entries.ids.clear();
        Vec::new()
    });
    if groups.is_empty() && !matches!(top("pg_config"), Value::Dict(_)) {
        fault.get_or_insert("it has no entries and no process groups".into());
    }
    // A rank's counts would frame it where the entries that show what it waits in are lost.
    let statuses = if fault.is_some() { Value::None } else { top("pg_status") };
    let leftover = status::attach(&tree, statuses, &mut groups);
    let has_all_entries = fault.is_none()
        || encoding == Encoding::Json && entries.malformed == 0 && top("entries") != Value::None;

    let Entries { mut ops, mut ids, names, .. } = entries;
    let contradiction = sanity::check_dump(&ops, &ids, &groups).err();
    let is_of =
        |member: u32, library: &str| groups[member as usize].library.as_deref() == Some(library);
    let success_presumed = batches::settle_retired(&mut ops, &ids, is_of);
    let history = if fault.is_some() { History::Mentioned } else { history(&ops, &ids, &groups) };
    let finished_up_to = |member: u32| {
        let legacy =
            history == History::Unfinished && !is_of(member, "gloo") && !is_of(member, "nccl2");
        u64::try_from(groups[member as usize].status.filter(|_| legacy)?.completed).ok()
    };
    batches::resolve(&mut ops, &mut ids, finished_up_to);
    let tallies = batches::number(&mut ops, &ids, groups.len());
    groups.iter_mut().zip(tallies).for_each(|(group, tally)| group.tally = tally);
    if !has_all_entries {
        ops.retain(|op| op.state.is_complete());
    }
    ops.shrink_to_fit();

    let versions = [top("nccl_version"), top("comm_lib_version")];
    let versioned = versions.iter().any(|&value| tree.bytes(value).is_some_and(|v| !v.is_empty()));
    let library = groups.iter().find_map(|group| group.library.clone());
    let damage = if ops.is_empty() { Damage::Unreadable } else { Damage::Cut };
    let mut dump = Dump {
        path: file.path.clone(),
        modified: file.modified,
        // PyTorch writes neither, but other writers of its format may.
        rank: tree.int(top("rank")).and_then(|r| u32::try_from(r).ok()).filter(|&r| r < MAX_RANKS),
        host: name(&tree, top("host")).or_else(|| name(&tree, top("host_name"))),
        library: library.or_else(|| versioned.then(|| "nccl".into())),
        groups,
        ops,
        names,
        history,
        leftover,
        success_presumed,
        damage: fault.is_some().then_some(damage),
        fault,
    };
    if let Some(why) = contradiction {
        dump.discard(why.to_owned());
    }
    dump
}

/// The groups that the entries name, in their order, then the others in `pg_config`.
fn groups(
    tree: &Tree<'_>,
    config: Value,
    entries: &mut Entries<'_>,
    shared: &Shared,
) -> Result<Vec<Group>, String> {
    let named = std::mem::take(&mut entries.groups).into_iter();
    let mut groups: Vec<Group> = named
        .map(|group| Group {
            library: group.library,
            name: group.name,
            desc: group.desc,
            pg_id: group.pg_id,
            own_rank: group.own_rank,
            ..Group::default()
        })
        .collect();
    let mut by_key: FxHashMap<Arc<str>, Vec<usize>> = FxHashMap::default();
    for (index, group) in groups.iter().enumerate() {
        let key = group.name.clone().or_else(|| Some(group.pg_id?.to_string().into()));
        by_key.entry(key.unwrap_or_default()).or_default().push(index);
    }
    for &[key, value] in tree.pairs(config) {
        // Early releases map a group straight to its ranks.
        let listed = tree.get(value, b"ranks").unwrap_or(value);
        let text = tree.bytes(listed);
        entries.spend(64 + text.map_or(0, <[u8]>::len) / 8 + 2 * tree.list(listed).len())?;
        let ranks = match text {
            Some(text) => shared.ranks(text)?,
            None => rank_list(tree.list(listed).iter().map(|&rank| tree.int(rank)))?,
        };
        let ranks = Some(ranks).filter(|ranks| !ranks.is_empty());
        let desc = tree.get(value, b"desc").and_then(|desc| name(tree, desc));
        let key = name(tree, key).unwrap_or_default();
        if key.is_empty() {
            // gloo in torch 2.9 keeps one nameless config, that of the group made last.
            let whole = |ranks: &Arc<[u32]>| ranks.last() == Some(&(ranks.len() as u32 - 1));
            if groups.len() <= 1 && groups.iter().all(Group::is_world) {
                groups.resize(1, Group { name: Some("0".into()), ..Group::default() });
                groups[0].ranks = ranks.filter(whole);
            }
        } else if let Some(named) = by_key.remove(&key) {
            for index in named {
                groups[index].ranks = ranks.clone();
                groups[index].desc = groups[index].desc.take().or(desc.clone());
            }
        } else {
            groups.push(Group { name: Some(key), desc, ranks, ..Group::default() });
        }
    }
    Ok(groups)
}

/// Which of the rank's ops the entries are. Nothing in a dump states it.
fn history(ops: &[OpRecord], ids: &[Ids], groups: &[Group]) -> History {
    let any_status = |test: fn(Status) -> bool| groups.iter().filter_map(|g| g.status).any(test);
    if ops.is_empty() && any_status(|status| status.enqueued > status.completed.max(0)) {
        // The entries were left out, or the recorder was off.
        return History::Mentioned;
    }
    let all_there = ids.iter().zip(0..).all(|(id, place)| id.record.is_none_or(|id| id == place));
    let numbered = ids.iter().all(|id| id.record.is_some());
    match (ops.iter().any(|op| op.state.is_complete()), all_there) {
        (true, true) if numbered => History::Whole,
        (true, _) => History::Window,
        (false, true) if !any_status(|status| status.completed >= 0) && numbered => History::Whole,
        (false, _) => History::Unfinished,
    }
}
