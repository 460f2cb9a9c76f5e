//! Reads a call log.

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustc_hash::FxHashMap;

use super::file::HeaderCopy;
use super::ops::{NameTable, op_state, set_counts};
use super::wall_clock::WallClock;
use super::{CommFacts, RecordError};
use crate::layout::calls::{Entry, parse_outcome};
use crate::layout::{CommHeader, HEADER_WORDS, Names, OP_WORDS, OpArgs, Overlay, TickScale, Wire};
use collscope_model::OpKind;
use collscope_model::job::{Call, Event, EventKind, Numbering, OpRecord, PeerCounts};

/// Calls `each` with the kind, subject and words of every entry. Says whether the log was whole.
fn entries(
    file: &File,
    mut each: impl FnMut(Entry, u32, &[u64]) -> Option<()>,
) -> Result<bool, RecordError> {
    let mut reader = BufReader::with_capacity(1 << 18, file);
    let mut left = file.metadata()?.len().saturating_sub(HEADER_WORDS as u64 * 8) / 8;
    reader.seek(SeekFrom::Start(HEADER_WORDS as u64 * 8))?;
    let mut words = Vec::new();
    let mut next = || {
        let mut bytes = [0; 8];
        match reader.read_exact(&mut bytes) {
            // Its writer trims it on exit.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(0),
            result => result.map(|()| u64::from_le_bytes(bytes)),
        }
    };
    while left > 0 {
        let prefix = next()?;
        let (kind, length, subject) = Entry::parse(prefix);
        if prefix == 0 {
            break;
        }
        let Some(rest) = left.checked_sub(1 + length as u64) else { return Ok(false) };
        left = rest;
        words.clear();
        for _ in 0..length {
            words.push(next()?);
        }
        if kind.is_some_and(|kind| each(kind, subject, &words).is_none()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// What a creation entry holds.
pub(super) struct LoggedComm {
    pub facts: CommFacts,
    pub name: Option<String>,
    /// Global ranks plus one; empty if not given.
    pub members: Vec<u64>,
}

impl LoggedComm {
    fn parse(words: &[u64]) -> Option<Self> {
        let (header, members) = words.get(4..)?.split_at_checked(CommHeader::WORDS)?;
        let header: Vec<AtomicU64> = header.iter().map(|&word| word.into()).collect();
        let header = CommHeader::over(&header)?;
        Some(Self {
            facts: CommFacts::of(header)?,
            name: header.name.get(),
            members: members.to_vec(),
        })
    }
}

/// The communicators in a log.
pub(super) fn comms(path: &Path) -> Result<Vec<CommFacts>, RecordError> {
    let mut comms: Vec<CommFacts> = Vec::new();
    entries(&File::open(path)?, |kind, subject, words| {
        match kind {
            Entry::CommCreate => comms.push(LoggedComm::parse(words)?.facts),
            Entry::GlobalRank => {
                let comm = comms.iter_mut().rfind(|comm| comm.serial == u64::from(subject))?;
                comm.global_rank = u32::try_from(*words.get(2)?)
                    .ok()
                    .filter(|&r| r < collscope_model::job::MAX_RANKS);
            }
            _ => {}
        }
        Some(())
    })?;
    Ok(comms)
}

/// All of a log. Ops and events name their communicator by its serial, in place of a member.
#[derive(Default)]
pub(super) struct CallLog {
    pub comms: Vec<LoggedComm>,
    /// Each with the ticks at which it was logged.
    pub ops: Vec<(u64, OpRecord)>,
    pub events: Vec<(u64, Event)>,
    /// What is missing from it, if anything is.
    pub flaw: Option<String>,
}

pub(super) fn read(path: &Path) -> Result<CallLog, RecordError> {
    let file = File::open(path)?;
    let (header, _) = HeaderCopy::read(&file)?;
    let header = header.get();
    let mut anchors = Vec::new();
    entries(&file, |kind, _, words| {
        if kind == Entry::Anchor {
            anchors.push((*words.first()?, *words.get(1)?));
        }
        Some(())
    })?;
    let mut reader = Reader {
        log: CallLog::default(),
        clock: WallClock::new(TickScale(header.tick_scale.get()), anchors),
        names: NameTable::default(),
        shapes: Vec::new(),
        next_seq: FxHashMap::default(),
        latest: 0,
    };
    let whole = entries(&file, |kind, subject, words| reader.add(kind, subject, words))?;
    let mut log = reader.log;
    let (calls, lost) = (log.ops.len() + log.events.len(), header.calls_lost.get());
    if lost > 0 {
        log.flaw = Some(format!(
            "stops after {calls} calls: it could not grow, and {lost} later calls are lost"
        ));
    } else if !whole || file.metadata()?.len() / 8 < header.used.get() {
        log.flaw = Some(format!("is cut short or corrupt after {calls} calls"));
    }
    Ok(log)
}

/// What ops are numbered in: a communicator, and for sends and receives a direction and a peer.
type Sequence = (u32, Numbering, Option<(OpKind, Option<u32>)>);

struct Reader {
    log: CallLog,
    clock: WallClock,
    names: NameTable,
    /// Each with its communicator's serial.
    shapes: Vec<(u32, Arc<Call>)>,
    next_seq: FxHashMap<Sequence, u64>,
    /// Keeps the ticks in the log's order although threads read the clock before they log.
    latest: u64,
}

impl Reader {
    fn add(&mut self, kind: Entry, subject: u32, words: &[u64]) -> Option<()> {
        let word = |index: usize| words.get(index).copied();
        let event = match kind {
            Entry::Op => return self.add_op(subject, words),
            Entry::Shape => return self.add_shape(subject, words),
            Entry::Name => {
                self.names.0.push(Names::decode(&mut words.iter().copied())?);
                return Some(());
            }
            Entry::Anchor | Entry::GlobalRank => return Some(()),
            Entry::CommCreate => {
                let comm = LoggedComm::parse(words)?;
                let (parent, color, key) =
                    (comm.facts.parent as u32, word(2)? as i64, word(3)? as i64);
                self.log.comms.push(comm);
                match parent {
                    0 => EventKind::CommCreate { member: subject },
                    _ => EventKind::CommSplit {
                        parent,
                        color: Some(color),
                        key,
                        member: Some(subject),
                    },
                }
            }
            Entry::SplitAway => EventKind::CommSplit {
                parent: subject,
                color: None,
                key: word(2)? as i64,
                member: None,
            },
            Entry::CommDestroy => EventKind::CommDestroy { member: subject },
            Entry::Register => {
                EventKind::Register { member: subject, address: word(2)?, bytes: word(3)? }
            }
            Entry::Deregister => EventKind::Deregister { member: subject, address: word(2)? },
            Entry::GroupStart => EventKind::GroupStart { group: subject },
            Entry::GroupEnd => EventKind::GroupEnd { group: subject },
        };
        let (time, thread) = (self.clock.time(word(0)?), Some(word(1)?));
        self.latest = word(0)?.max(self.latest.saturating_add(1));
        self.log.events.push((self.latest, Event { ops_before: 0, time, thread, kind: event }));
        Some(())
    }

    fn add_shape(&mut self, comm: u32, words: &[u64]) -> Option<()> {
        let (&[thread, ref known @ ..], sizes) = words.split_first_chunk::<6>()?;
        let mut args = [0; OP_WORDS];
        args[..known.len()].copy_from_slice(known);
        let args = OpArgs::unpack(args);
        let (send, recv) = sizes.split_at(sizes.len() / 2);
        let sizes =
            (!sizes.is_empty()).then(|| PeerCounts { send: send.to_vec(), recv: recv.to_vec() });
        let mut call = self.names.call(&args, sizes);
        call.thread = Some(thread);
        self.shapes.push((comm, Arc::new(call)));
        Some(())
    }

    fn add_op(&mut self, shape: u32, words: &[u64]) -> Option<()> {
        let (comm, call) = self.shapes.get(shape as usize)?.clone();
        let (&[begin, started, outcome], rest) = words.split_first_chunk()?;
        let transfers = call.kind.is_p2p().then_some((call.kind, call.peer));
        let next = self.next_seq.entry((comm, call.numbering, transfers)).or_default();
        let seq =
            std::mem::replace(next, *next + u64::from(call.numbering != Numbering::Unmatched));
        let outcome = parse_outcome(outcome);
        let (result, completed) = (outcome.map(|o| o.0), outcome.is_some_and(|o| o.1));
        let mut op = OpRecord::new(call, comm, seq, op_state(result, completed, false));
        if let Some(&[op_count, step, group]) = rest.first_chunk() {
            set_counts(&mut op, op_count, step, group);
        }
        op.begin = self.clock.time(begin);
        if let Some((_, _, observed, ticks)) = outcome {
            op.end = self.clock.later(op.begin, begin, begin.saturating_add(ticks));
            op.end_observed = observed;
            match completed {
                true => op.started = self.clock.later(op.begin, begin, started),
                false => op.error_code = started as i32,
            }
        }
        self.latest = begin.max(self.latest.saturating_add(1));
        self.log.ops.push((self.latest, op));
        Some(())
    }
}
