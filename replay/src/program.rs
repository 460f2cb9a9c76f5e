//! What the planner hands to the ranks. It names no source and no backend.

use std::collections::HashMap;

use collscope_model::{DType, OpKind, ReduceOp};
use serde::{Deserialize, Serialize};

/// How many different starts an input has, and how far apart they are in bytes. Successive calls
/// take turns, so that a result left over from an earlier call is a wrong one.
pub const TURNS: u8 = 8;
pub const LINE: u64 = 64;

/// One rank's calls.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// The library in the replay's own records.
    pub library: String,
    /// This rank's communicators. The first holds all ranks, and is there from the start.
    pub comms: Vec<CommSpec>,
    /// The distinct things that it does.
    pub actions: Vec<Action>,
    /// The splits that come before the clock starts.
    pub opening: Vec<Split>,
    pub steps: Vec<Step>,
    /// One for each batch of steps, or none to run back to back.
    pub pauses: Vec<Pause>,
}

/// A communicator.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct CommSpec {
    pub name: String,
    /// The replay's rank at each place.
    pub members: Vec<u32>,
    /// This rank's place.
    pub place: u32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Call(Shape),
    Split(Split),
    Destroy(usize),
}

/// `parent` and `child` index [`Program::comms`]. A part that the log never uses has no `child`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Split {
    pub parent: usize,
    pub color: Option<u32>,
    pub key: i64,
    pub child: Option<usize>,
}

/// An index into [`Program::actions`], the input's turn, and whether it is the last of its batch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step(pub u32, pub u8, pub bool);

/// How many nanoseconds a batch waits, counted from the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pause {
    AfterEnd(u64),
    /// For sources that do not say when a call ended.
    AfterBegin(u64),
}

/// A call that moves data, with nothing left unknown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// An index into [`Program::comms`].
    pub comm: usize,
    #[serde(with = "by_name")]
    pub kind: OpKind,
    #[serde(with = "by_name")]
    pub dtype: DType,
    /// `Sum` for ops that do not reduce.
    #[serde(with = "by_name")]
    pub reduction: ReduceOp,
    /// As [`OpKind`] describes it.
    pub count: u64,
    /// The root, or the other end of a transfer; else 0.
    pub peer: u32,
    pub parts: Option<Parts>,
    pub grouped: bool,
    pub algo: Option<String>,
    pub tag: Option<String>,
    /// Its size in the results, which is the same on all its ranks.
    pub bytes: u64,
    /// How long this rank's calls of this shape took in the source.
    pub recorded: Timed,
}

/// One rank's side of an all-to-all-v, in elements for each peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Parts {
    pub send: Vec<u64>,
    pub recv: Vec<u64>,
    /// Where in the peer's input this rank's part begins.
    pub from: Vec<u64>,
}

/// Calls, and their total time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timed {
    pub calls: u64,
    pub ns: u64,
}

impl Timed {
    #[inline]
    pub fn add(&mut self, calls: u64, ns: u64) {
        (self.calls, self.ns) = (self.calls + calls, self.ns.saturating_add(ns));
    }

    pub fn mean_ns(self) -> Option<f64> {
        (self.calls > 0).then(|| self.ns as f64 / self.calls as f64)
    }
}

/// Which input a call reads: one serves all calls that only move bytes.
pub type Filling = Option<(DType, ReduceOp)>;

impl Shape {
    pub fn filling(&self) -> Filling {
        self.kind.reduces().then_some((self.dtype, self.reduction))
    }

    /// The bytes that this rank puts in and takes out. Absurd sizes saturate.
    pub fn buffers(&self, comm: &CommSpec) -> (u64, u64) {
        let (size, root) = (comm.members.len() as u64, u64::from(comm.place == self.peer));
        let (input, output) = match self.kind {
            OpKind::AllGather => (1, size),
            OpKind::ReduceScatter => (size, 1),
            OpKind::AllToAll => (size, size),
            OpKind::Broadcast => (root, 1),
            OpKind::Reduce => (1, root),
            OpKind::Gather => (1, root * size),
            OpKind::Scatter => (root * size, 1),
            OpKind::Send => (1, 0),
            OpKind::Recv => (0, 1),
            _ => (1, 1),
        };
        let (input, output) = match &self.parts {
            Some(parts) => (total(&parts.send), total(&parts.recv)),
            None => (self.count.saturating_mul(input), self.count.saturating_mul(output)),
        };
        let bytes = |elements: u64| elements.saturating_mul(self.dtype.size() as u64);
        (bytes(input), bytes(output))
    }
}

pub fn total(counts: &[u64]) -> u64 {
    counts.iter().fold(0, |sum, &count| sum.saturating_add(count))
}

/// The buffers that a program needs: an input for each filling, as large as its largest call,
/// and an output for the largest batch.
pub struct Demand {
    pub inputs: HashMap<Filling, u64>,
    pub output: u64,
}

impl Demand {
    pub fn of(program: &Program) -> Self {
        let lines = |bytes: u64| bytes.checked_next_multiple_of(LINE).unwrap_or(u64::MAX);
        let mut inputs = HashMap::new();
        let output_of = |action: &Action| {
            let Action::Call(shape) = action else { return 0 };
            let (input, output) = shape.buffers(&program.comms[shape.comm]);
            let most: &mut u64 = inputs.entry(shape.filling()).or_default();
            *most = lines(input).saturating_add(u64::from(TURNS) * LINE).max(*most);
            lines(output)
        };
        let outputs: Vec<u64> = program.actions.iter().map(output_of).collect();
        let batch = |steps: &[Step]| {
            steps.iter().fold(0u64, |sum, step| sum.saturating_add(outputs[step.0 as usize]))
        };
        let output = program.steps.split_inclusive(|step| step.2).map(batch).max().unwrap_or(0);
        Self { inputs, output }
    }

    pub fn bytes(&self) -> u64 {
        self.inputs.values().fold(self.output, |sum, &input| sum.saturating_add(input))
    }
}

/// The vocabulary has names, and no serde.
pub mod by_name {
    use std::fmt::Display;
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub fn deserialize<'de, D, T>(from: D) -> Result<T, D::Error>
    where
        D: Deserializer<'de>,
        T: FromStr<Err: Display>,
    {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}
