//! Follows one process's communicator pointers, which are used again once they are freed.

use rustc_hash::FxHashMap;

use super::{Ending, Init, Process, What};

/// Where a communicator came from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// No record made it.
    Unknown,
    /// An init call, with the id if the log has it.
    Init(Option<u64>),
    /// The `nth` split of the handle `parent`.
    Split { parent: usize, nth: u64, color: i64, key: i64 },
}

/// One communicator, as one process holds it.
#[derive(Clone, Debug)]
pub struct Handle {
    pub origin: Origin,
    pub size: Option<u32>,
    pub rank: Option<u32>,
    pub device: Option<u32>,
    /// The record that first mentions it.
    pub first_record: usize,
    pub first_collective: Option<usize>,
    /// A record gave its pointer. RCCL often logs a creation before there is one.
    pub has_pointer: bool,
    /// It has turned out to be this other handle.
    pub same_as: Option<usize>,
    /// It had to be picked among communicators that look alike.
    pub guessed: bool,
    /// Its creation began and never ended.
    pub unfinished: bool,
    /// Its first logged op was not its first.
    pub head_missing: bool,
    pub destroyed: bool,
    /// Its destruction is known to have returned, which it does only once all ops are over.
    pub drained: bool,
    has_ops: bool,
    splits: u64,
}

/// A process with its pointers resolved.
pub struct Local {
    pub process: Process,
    pub handles: Vec<Handle>,
    /// For each record, the handle that it is about. For a split, that is the parent.
    pub subjects: Vec<Option<u32>>,
}

impl Local {
    pub fn resolve(&self, handle: usize) -> usize {
        self.handles[handle].same_as.unwrap_or(handle)
    }
}

#[derive(Default)]
struct Follower {
    handles: Vec<Handle>,
    live: FxHashMap<u64, usize>,
    /// Creations that still lack a pointer, by id, size and rank.
    announced: FxHashMap<(Option<u64>, u32, u32), usize>,
    /// How often a parent has given a part of each color, for logs that do not count its splits.
    parts: FxHashMap<(usize, i64), u64>,
    record: usize,
}

impl Follower {
    fn add(&mut self, origin: Origin, pointer: Option<u64>) -> usize {
        self.handles.push(Handle {
            origin,
            size: None,
            rank: None,
            device: None,
            first_record: self.record,
            first_collective: None,
            has_pointer: pointer.is_some(),
            same_as: None,
            guessed: false,
            unfinished: false,
            head_missing: false,
            destroyed: false,
            drained: false,
            has_ops: false,
            splits: 0,
        });
        self.live.extend(pointer.map(|pointer| (pointer, self.handles.len() - 1)));
        self.handles.len() - 1
    }

    fn at(&mut self, pointer: u64) -> usize {
        let live = self.live.get(&pointer).copied();
        live.unwrap_or_else(|| self.add(Origin::Unknown, Some(pointer)))
    }

    fn init(&mut self, init: &Init) -> usize {
        let key = (init.id, init.size, init.rank);
        let begun = init.comm.and_then(|pointer| self.live.get(&pointer)).copied();
        let begun = begun.filter(|&index| {
            let handle = &self.handles[index];
            let same = (handle.size, handle.rank) == (Some(init.size), Some(init.rank));
            let same_id = init.id.is_some() && handle.origin == Origin::Init(init.id);
            same && (handle.unfinished && !init.unfinished || same_id && !handle.has_ops)
        });
        let announced = || self.announced.remove(&key).filter(|_| init.comm.is_some());
        let index = begun.or_else(announced).unwrap_or_else(|| {
            let origin = init.split.map_or(Origin::Init(init.id), |split| {
                let parent = self.at(split.parent);
                let seen = self.parts.entry((parent, split.color)).or_default();
                *seen += 1;
                let nth = split.count.unwrap_or(*seen);
                Origin::Split { parent, nth, color: split.color, key: split.key }
            });
            self.add(origin, None)
        });
        match init.comm {
            Some(pointer) => self.live.insert(pointer, index),
            None => self.announced.insert(key, index),
        };
        let handle = &mut self.handles[index];
        (handle.size, handle.rank) =
            (Some(init.size), Some(init.rank).filter(|&rank| rank < init.size));
        handle.device = init.device.or(handle.device);
        handle.has_pointer |= init.comm.is_some();
        handle.unfinished = init.unfinished;
        index
    }

    fn step(&mut self, what: &What) -> Option<usize> {
        Some(match *what {
            What::Init(ref init) => self.init(init),
            What::Op(ref op) => {
                let mut index = self.at(op.comm);
                // The pointer was freed and used again without a word.
                let differs = |known: Option<u32>, now: Option<u32>| {
                    known.zip(now).is_some_and(|(a, b)| a != b)
                };
                if differs(self.handles[index].size, op.size)
                    || differs(self.handles[index].rank, op.rank)
                {
                    index = self.add(Origin::Unknown, Some(op.comm));
                }
                let handle = &mut self.handles[index];
                if !handle.has_ops && handle.origin == Origin::Unknown {
                    handle.head_missing = op.op_count > Some(0);
                }
                if !op.call.kind.is_p2p() {
                    handle.first_collective.get_or_insert(self.record);
                }
                (handle.size, handle.rank) = (handle.size.or(op.size), handle.rank.or(op.rank));
                handle.device = handle.device.or(op.device);
                (handle.has_ops, handle.unfinished) = (true, false);
                index
            }
            What::Split { parent, color, key, child } => {
                let parent = self.at(parent);
                self.handles[parent].splits += 1;
                if let Some(color) = color {
                    let nth = self.handles[parent].splits;
                    let part = self.add(Origin::Split { parent, nth, color, key }, child);
                    self.handles[part].device = self.handles[parent].device;
                }
                parent
            }
            What::Destroy { comm, .. } | What::Abort { comm } => {
                let index = self.live.remove(&comm)?;
                self.handles[index].destroyed = matches!(what, What::Destroy { .. });
                index
            }
            What::Register { comm, .. } | What::Deregister { comm, .. } => self.at(comm),
            What::GroupStart | What::GroupEnd | What::Other(_) => return None,
        })
    }
}

/// Finds out which communicator each of the process's records is about.
pub fn follow(process: Process) -> Local {
    let mut follower = Follower::default();
    let mut subjects = Vec::with_capacity(process.records.len());
    for (index, record) in process.records.iter().enumerate() {
        follower.record = index;
        let subject = follower.step(&record.what);
        subjects.push(subject.map(|handle| handle as u32));
        if let (Some(handle), What::Destroy { returned, .. }) = (subject, &record.what) {
            let next = process.records.get(index + 1);
            let went_on = next.is_some_and(|next| next.thread == record.thread);
            follower.handles[handle].drained =
                *returned || went_on || process.ending == Ending::Exited;
        }
    }
    Local { process, handles: follower.handles, subjects }
}
