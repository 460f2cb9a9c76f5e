//! The generated inputs, and what each call must make of them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use collscope_algos::{Comm, DType, OpKind};
use collscope_model::text;

use crate::memory::{Buffers, Memory};
use crate::pattern::Pattern;
use crate::program::{CommSpec, Demand, Filling, LINE, Shape};

/// A rank's inputs, which are written once, and its output. Every range is in bytes.
pub struct Data {
    pub inputs: Memory,
    pub output: Memory,
    starts: HashMap<Filling, usize>,
}

impl Data {
    pub fn new(world: &Comm, buffers: Buffers, demand: &Demand) -> Result<Self> {
        let allocate = |bytes: u64| {
            let needed = || format!("the rank needs {} for buffers", text::bytes(demand.bytes()));
            let bytes = isize::try_from(bytes).with_context(needed)?;
            Memory::new(world, buffers, DType::U8, bytes as usize).with_context(needed)
        };
        // Allocating may be a collective, so a rank that fails one still joins the other.
        let (inputs, output) = (allocate(demand.bytes() - demand.output), allocate(demand.output));
        let (mut inputs, output) = (inputs?, output?);
        let (mut starts, mut start) = (HashMap::new(), 0);
        for (&filling, &bytes) in &demand.inputs {
            let pattern = input(filling, world.rank(), world.size());
            inputs.write(start..start + bytes as usize, |bytes| pattern.fill(bytes))?;
            starts.insert(filling, start);
            start += bytes as usize;
        }
        Ok(Self { inputs, output, starts })
    }

    /// Where the input of a call begins, at its first turn.
    pub fn start(&self, shape: &Shape) -> usize {
        self.starts[&shape.filling()]
    }
}

fn input(filling: Filling, rank: u32, ranks: u32) -> Pattern {
    let (dtype, reduction) = filling.unzip();
    Pattern::input(dtype.unwrap_or(DType::U8), reduction, rank, ranks)
}

/// A stretch of a result: so many bytes of a pattern, from one of its elements on.
struct Piece {
    pattern: usize,
    first: usize,
    bytes: usize,
}

/// A call's right result.
pub struct Expected {
    pieces: Vec<Piece>,
    /// The pattern's elements from one turn to the next.
    stride: usize,
}

/// The patterns that results are made of.
pub struct Patterns {
    ranks: u32,
    all: Vec<Pattern>,
    /// By a communicator's index for a reduction, else by the rank whose input it is.
    index: HashMap<(Filling, usize), usize>,
}

impl Patterns {
    pub fn new(ranks: u32) -> Self {
        Self { ranks, all: Vec::new(), index: HashMap::new() }
    }

    pub fn expect(&mut self, shape: &Shape, comm: &CommSpec) -> Expected {
        let (filling, element) = (shape.filling(), shape.dtype.size());
        let (count, output) = (shape.count as usize, shape.buffers(comm).1 as usize);
        let (place, peer, size) = (comm.place as usize, shape.peer as usize, comm.members.len());
        let scatters =
            matches!(shape.kind, OpKind::ReduceScatter | OpKind::Scatter | OpKind::AllToAll);
        let first = if scatters { place * count } else { 0 };
        let ranks = self.ranks;
        if let Some((dtype, reduction)) = filling {
            let make = || Pattern::reduced_over(dtype, reduction, &comm.members, ranks);
            let piece =
                Piece { pattern: self.find((filling, shape.comm), make), first, bytes: output };
            return Expected { pieces: vec![piece], stride: LINE as usize / element };
        }
        let senders = match shape.kind {
            _ if output == 0 => 0..0,
            OpKind::Broadcast | OpKind::Scatter | OpKind::Recv => peer..peer + 1,
            _ => 0..size,
        };
        let piece = |sender: usize| {
            let part =
                shape.parts.as_ref().map(|p| (p.from[sender] as usize, p.recv[sender] as usize));
            let ((first, count), rank) = (part.unwrap_or((first, count)), comm.members[sender]);
            let pattern = self.find((None, rank as usize), || input(None, rank, ranks));
            Piece { pattern, first: first * element, bytes: count * element }
        };
        Expected { pieces: senders.map(piece).collect(), stride: LINE as usize }
    }

    fn find(&mut self, key: (Filling, usize), make: impl FnOnce() -> Pattern) -> usize {
        *self.index.entry(key).or_insert_with(|| {
            self.all.push(make());
            self.all.len() - 1
        })
    }

    #[inline]
    pub fn is_right(&self, mut result: &[u8], expected: &Expected, turn: u8) -> bool {
        let shift = usize::from(turn) * expected.stride;
        expected.pieces.iter().all(|piece| {
            let found = result.split_off(..piece.bytes).expect("the pieces make up the result");
            self.all[piece.pattern].wrong(found, piece.first + shift) == 0
        })
    }
}

#[cfg(test)]
mod tests {
    use collscope_algos::ReduceOp;

    use super::*;
    use crate::program::Timed;

    #[test]
    fn a_result_that_is_changed_stale_swapped_or_unwritten_is_wrong() {
        let comm = CommSpec { name: String::new(), members: vec![2, 0], place: 1 };
        let shape = Shape {
            comm: 0,
            kind: OpKind::AllGather,
            dtype: DType::F32,
            reduction: ReduceOp::Sum,
            count: 3,
            peer: 0,
            parts: None,
            grouped: false,
            algo: None,
            tag: None,
            bytes: 24,
            recorded: Timed::default(),
        };
        let second_turn = |rank| {
            let mut bytes = [0; LINE as usize + 12];
            input(None, rank, 3).fill(&mut bytes);
            bytes[LINE as usize..].to_vec()
        };
        let mut patterns = Patterns::new(3);
        let expected = patterns.expect(&shape, &comm);
        let mut result = [second_turn(2), second_turn(0)].concat();
        assert!(patterns.is_right(&result, &expected, 1));
        assert!(!patterns.is_right(&result, &expected, 0));
        assert!(!patterns.is_right(&[second_turn(0), second_turn(2)].concat(), &expected, 1));
        assert!(!patterns.is_right(&[0; 24], &expected, 1));
        result[23] ^= 1;
        assert!(!patterns.is_right(&result, &expected, 1));
    }
}
