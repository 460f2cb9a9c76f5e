//! Reads a rank's line.

use std::sync::Arc;

use collscope_model::OpKind;
use collscope_model::job::{
    Call, Comm, CommId, Frame, History, Liveness, MAX_RANKS, Member, MessageTag, Numbering,
    OpRecord, OpState, Rank, Source, Time,
};

use super::{MARKER, OCCASIONS, Occasion, Position, STATES, WAITS};

/// The most members that one line's `members=` words may stand for.
const MOST_MEMBERS: usize = MAX_RANKS as usize;

fn named<T: Copy>(names: &[(T, &str)], name: &str) -> Option<T> {
    names.iter().find(|&&(_, known)| known == name).map(|&(value, _)| value)
}

fn unescaped(word: &str) -> Option<Arc<str>> {
    let mut pieces = word.split('%');
    let mut bytes = Vec::from(pieces.next()?);
    for piece in pieces {
        let (code, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(code, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    Some(String::from_utf8_lossy(&bytes).into())
}

fn rank_number(word: &str) -> Option<u32> {
    word.parse().ok().filter(|&rank| rank < MAX_RANKS)
}

fn size(word: &str) -> Option<u32> {
    word.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size))
}

impl Position {
    /// Reads a line, whatever a launcher or a log collector has put around it. `None` if it is
    /// not such a line, or is cut or mixed with another.
    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.rsplit_once(MARKER)?.1.split_ascii_whitespace();
        let number = rank_number(words.next()?.strip_prefix("rank=")?)?;
        let occasion = named(&OCCASIONS, words.next()?.strip_prefix("state=")?)?;
        let mut rank = Rank::new(number, Source::PositionLine);
        rank.all_comms_listed = true;
        // An idle rank says when it goes on, and so does `collscope run` for a frozen one.
        rank.may_be_stale = occasion == Occasion::Trouble;
        rank.liveness = match occasion {
            Occasion::Silent => Liveness::Silent,
            Occasion::Exited => Liveness::Exited,
            _ => Liveness::Unknown,
        };
        let mut position =
            Self { occasion, run_id: None, world_size: None, comms: Vec::new(), rank };
        let mut is_in_op = false;
        loop {
            let word = words.next()?;
            let Some((key, value)) = word.split_once('=').filter(|_| !is_end(word)) else {
                position.rank.ops.sort_by_key(|op| op.begin);
                return is_end(word).then_some(position);
            };
            is_in_op = key == "op" || (is_in_op && key != "comm");
            match key {
                "comm" => position.start_comm(value),
                "op" => position.start_op(value),
                _ if is_in_op => position.read_of_op(key, value),
                _ if !position.comms.is_empty() => position.read_of_comm(key, value),
                _ => position.read_of_rank(key, value),
            }?;
        }
    }

    fn read_of_rank(&mut self, key: &str, value: &str) -> Option<()> {
        let time = || Time::from_unix_ns(value.parse::<u64>().ok()?.checked_mul(1000)?);
        match key {
            "of" => self.world_size = Some(size(value)?),
            "run" => self.run_id = Some(unescaped(value)?.to_string()),
            "host" => self.rank.host = Some(unescaped(value)?),
            "pid" => self.rank.pid = Some(value.parse().ok()?),
            "device" => self.rank.device = Some(value.parse().ok()?),
            "since" => self.rank.since = Some(time()?),
            "at" => self.rank.as_of = Some(time()?),
            "more_comms" => self.rank.all_comms_listed = false,
            "more_waits" => self.rank.comms_left_out = 1,
            _ => {}
        }
        Some(())
    }

    fn start_comm(&mut self, value: &str) -> Option<()> {
        let (library, id) = value.rsplit_once(':')?;
        self.comms.push(Comm {
            library: unescaped(library)?,
            id: unescaped(id)?,
            ..Comm::default()
        });
        let mut member = Member::new(CommId(0), None, History::Window);
        (member.all_unfinished_listed, member.p2p_seq_exact) = (true, true);
        member.p2p_enqueued = Some(Vec::new());
        self.rank.members.push(member);
        Some(())
    }

    fn read_of_comm(&mut self, key: &str, value: &str) -> Option<()> {
        let listed: usize = self.comms.iter().map(|comm| comm.ranks.len()).sum();
        let (comm, member) = (self.comms.last_mut()?, self.rank.members.last_mut()?);
        match key {
            "place" => member.comm_rank = Some(rank_number(value)?),
            "size" => comm.size = Some(size(value).filter(|&size| Some(size) > member.comm_rank)?),
            "name" => comm.name = Some(unescaped(value)?),
            "mpi" => comm.mpi_rules = true,
            "members" if listed < MOST_MEMBERS => {
                let (first, step) = value.split_once('+')?;
                let (first, step) = (rank_number(first)?, rank_number(step)?);
                let global = |place: u32| first.checked_add(place.checked_mul(step)?);
                let global = |place| global(place).filter(|&rank| rank < MAX_RANKS);
                comm.ranks = (0..comm.size?).map(global).collect();
            }
            "issued" => member.progress.enqueued = Some(value.parse().ok()?),
            "completed" => member.progress.completed = Some(value.parse().ok()?),
            "p2p" => member.p2p_enqueued = value.split(',').map(peer_counts).collect(),
            "closed" => member.closed = true,
            "error" => member.error = Some(unescaped(value)?),
            "unrecorded" => member.unrecorded = value.parse().ok()?,
            "more_ops" => member.all_unfinished_listed = false,
            _ => {}
        }
        Some(())
    }

    fn start_op(&mut self, kind: &str) -> Option<()> {
        let member = self.rank.members.len().checked_sub(1)? as u32;
        let call = Arc::new(Call::new(kind.parse().unwrap_or(OpKind::Other)));
        self.rank.ops.push(OpRecord::new(call, member, 0, OpState::Unknown));
        Some(())
    }

    fn read_of_op(&mut self, key: &str, value: &str) -> Option<()> {
        let now = self.rank.as_of;
        let ago = || {
            let ns = value.parse::<u64>().ok()?.checked_mul(1000)?;
            Time::from_unix_ns(now?.unix_ns().checked_sub(ns)?)
        };
        let op = self.rank.ops.last_mut()?;
        let call = Arc::make_mut(&mut op.call);
        match key {
            "seq" => op.seq = value.parse().ok()?,
            "is" => op.state = named(&STATES, value).unwrap_or(OpState::Unknown),
            "called" => call.name = Some(unescaped(value)?),
            "count" => call.count = Some(value.parse().ok()?),
            "type" => call.dtype = value.parse().ok(),
            "reduce" => call.reduction = value.parse().ok(),
            "peer" => call.peer = Some(value.parse().ok()?),
            "began" => op.begin = Some(ago()?),
            "started" => op.started = Some(ago()?),
            "ended" => op.end = Some(ago()?),
            "tag" => call.tag = Some(unescaped(value)?),
            "file" => {
                call.stack =
                    Some([Frame { function: None, file: unescaped(value)?, line: 0 }].into());
            }
            "line" => Arc::make_mut(call.stack.as_mut()?)[0].line = value.parse().ok()?,
            "persistent" => call.numbering = Numbering::Persistent(value.parse().ok()?),
            "unmatched" => call.numbering = Numbering::Unmatched,
            "mpi_tag" if value == "any" => call.message_tag = Some(MessageTag::Any),
            "mpi_tag" => call.message_tag = Some(MessageTag::Is(value.parse().ok()?)),
            "nonblocking" => call.nonblocking = true,
            "uneven" => call.uneven = true,
            "limit_ms" => call.timeout_ms = Some(value.parse().ok()?),
            "wait" => op.wait = named(&WAITS, value).unwrap_or_default(),
            "phase" => op.phase = value.parse().ok(),
            "waiting_on" => op.waiting_on = Some(value.parse().ok()?),
            "group" => op.group = value.parse().ok()?,
            "thread" => call.thread = Some(value.parse().ok()?),
            "stream" => call.stream = Some(value.parse().ok()?),
            "code" => op.error_code = value.parse().ok()?,
            _ => {}
        }
        Some(())
    }
}

/// A collector that stores lines as JSON puts `\n"` right after it.
fn is_end(word: &str) -> bool {
    word.strip_prefix("end").is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
}

fn peer_counts(text: &str) -> Option<(u32, u64, u64)> {
    let mut numbers = text.split(':');
    Some((
        rank_number(numbers.next()?)?,
        numbers.next()?.parse().ok()?,
        numbers.next()?.parse().ok()?,
    ))
}
