//! A place where the waits end, and the ranks that it points to.

use collscope_model::job::{OpRecord, Rank, Time};

use super::shift::Shift;
use crate::clocks::nanoseconds;
use crate::finding::Assumption;
use crate::matching::Argument;

/// The kinds of root. The verdict table says what each one means, and how much it weighs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RootKind {
    /// A log without completions ends where the ranks' calls are in crossed orders.
    CrossedOrder,
    /// The same, where timeouts say more of what happened.
    CrossedOrderTimedOut,
    /// Calls are in crossed orders, but the ranks went on.
    RiskyOrder,
    /// Ranks made different calls at one position.
    CallsDiffer,
    /// The same, but the op completed and the ranks stayed in step.
    CallsDifferSilently,
    /// Heartbeats stopped before the others' wait became a hang.
    Died,
    /// Heartbeats stopped while other ranks ran, and went on only as the job was ended.
    Froze,
    /// The library's errors name a rank whose heartbeat stopped.
    DiedNamed,
    /// A heartbeat stopped too shortly before the trouble to show which came first.
    DiedSuddenly,
    /// The library's errors name a rank that left no record.
    LostPeer,
    /// A rank dropped the op and ended.
    EndedInOp,
    /// A rank dropped the op and went on.
    Dropped,
    /// Nothing holds up the op but ranks that left no record.
    NoRecord,
    /// A rank has long been in an op that its peers finished.
    Stalled,
    /// The same by a record without times, where the peers have come to wait for the rank.
    StalledUntimed,
    /// The same, by a record that may be a few ops out of date.
    StalledIfCurrent,
    /// The same, but a rank that is unaccounted for may have left the op half done.
    StalledOrLost,
    /// The op failed on some ranks, and its peers finished it.
    FailedAlone,
    /// Awaited ranks are in no op.
    Absent,
    /// The same, by records that may be a few ops out of date.
    AbsentIfCurrent,
    /// A few ranks made a call that most did not.
    ExtraCall,
    /// The records fit both `Absent` and `ExtraCall`.
    AbsentOrExtra,
    /// Ranks wait for any one of several, and these are the ones that are in no op.
    AbsentAmongOthers,
    /// A rank posted its part of an op, and has not called the library since.
    NoProgress,
    /// Ranks came only after an op had timed out, or were busy with other ops.
    CameLate,
    /// A rank shut down, and its peers' ops failed at once.
    LeftEarly,
    /// Ranks wait for each other.
    Cycle,
    /// The same, through waits for any one of several ranks or through doubtful records.
    LooseCycle,
    /// All ranks entered the op, and wait for nothing older.
    AllEntered,
    /// All ranks entered the op, but some other op may be what holds them.
    AllEnteredAmongOthers,
    /// The waits end at ranks of which too little is known.
    Unseen,
}

/// The ranks that one op waits for and that are inside the next.
#[derive(Clone)]
pub struct Link {
    pub awaited_by: usize,
    pub inside: usize,
    pub ranks: Vec<usize>,
}

/// One rank's op at the position where ranks differ.
pub type Vote<'a> = (usize, &'a OpRecord);

/// How the calls at one position differ.
pub enum Difference<'a> {
    /// In one argument. The groups of ranks that agree, the largest first.
    Argument(Argument, Vec<Vec<Vote<'a>>>),
    /// In an all-to-all's sizes per peer, as (sender, sent, receiver, expected) in global ranks.
    Pairs(Vec<(u32, u64, u32, u64)>),
    /// In the elements that an all-to-all sends and expects in all.
    Totals(u128, u128),
}

/// The first disagreement in one sequence.
pub struct Disagreement<'a> {
    pub sequence: usize,
    /// An op of the largest side.
    pub sample: Vote<'a>,
    pub difference: Difference<'a>,
    /// The op completed on every rank that made it.
    pub completed: bool,
}

/// A stretch in which a rank's process did not run, on its own clock.
#[derive(Clone, Copy)]
pub struct Freeze {
    pub rank: usize,
    pub from: Time,
    pub until: Time,
}

impl Freeze {
    pub fn length(&self) -> i64 {
        nanoseconds(self.until) - nanoseconds(self.from)
    }

    /// Whether a time is before it rather than after. Its edges are known only to a heartbeat.
    pub fn follows(&self, time: Time) -> bool {
        nanoseconds(time) < nanoseconds(self.from) + self.length() / 2
    }

    /// The last op that its rank began before it, if the record still has that.
    pub fn last_op<'a>(&self, record: &'a Rank) -> Option<&'a OpRecord> {
        record.ops.iter().rfind(|op| op.begin.is_some_and(|begin| self.follows(begin)))
    }
}

/// What a root is about.
pub enum Subject<'a> {
    /// An op of the graph.
    Op(usize),
    /// A cycle, from its smallest link on.
    Cycle(Vec<Link>),
    Calls(Disagreement<'a>),
    /// Never empty.
    Freezes(Vec<Freeze>),
}

pub struct Root<'a> {
    pub kind: RootKind,
    pub subject: Subject<'a>,
    /// The global ranks that it points to, sorted.
    pub ranks: Vec<u32>,
    /// All of them are at fault. If not, the records cannot choose between them.
    pub decided: bool,
    /// Other global ranks that may have a part in it.
    pub bystanders: Vec<u32>,
    /// What finding it took for granted.
    pub assumptions: Vec<Assumption>,
    /// The calls that one rank seems to have left out or put in.
    pub shift: Option<Shift<'a>>,
}

impl<'a> Root<'a> {
    pub fn new(kind: RootKind, subject: Subject<'a>, ranks: Vec<u32>, decided: bool) -> Self {
        let (bystanders, assumptions, shift) = Default::default();
        Self { kind, subject, ranks, decided, bystanders, assumptions, shift }
    }

    pub fn at_op(kind: RootKind, id: usize, ranks: Vec<u32>, decided: bool) -> Self {
        Self::new(kind, Subject::Op(id), ranks, decided)
    }

    pub fn assuming(mut self, assumptions: impl IntoIterator<Item = Assumption>) -> Self {
        self.assumptions.extend(assumptions);
        self
    }
}

/// Whether `most` ranks outvote `fewer`, even if lost records were to side with those.
pub fn outvotes(most: usize, fewer: usize, lost: usize) -> bool {
    most > fewer && most >= fewer + lost
}
