//! One op at one size: its buffers' layout, its call and its right result.

use std::ops::Range;

use anyhow::Result;
use collscope_algos::{Algo, Call, CallGroup, Comm, DType, Error, InPlace, OpKind, ReduceOp};

use collscope_replay::memory::Memory;
use collscope_replay::pattern::Pattern;

/// No pattern has this element, in any type.
const UNWRITTEN: u8 = 0x7f;

/// What is measured. `Send` stands for a send to the next rank with a receive from the previous.
#[derive(Clone, Copy)]
pub struct Spec {
    pub kind: OpKind,
    pub dtype: DType,
    pub reduction: ReduceOp,
    pub root: u32,
    pub algo: Option<Algo>,
    pub rewrite_input: bool,
}

impl Spec {
    /// Whether the op can run in one buffer.
    pub fn has_in_place(&self) -> bool {
        !matches!(self.kind, OpKind::Send | OpKind::Barrier | OpKind::AllToAll)
    }

    /// The op's count when its larger buffer has at most `bytes`.
    pub fn count(&self, bytes: u64, ranks: u32) -> usize {
        (bytes / self.kind.bytes(1, self.dtype, ranks)) as usize
    }

    fn input_of(&self, rank: u32, ranks: u32) -> Pattern {
        Pattern::input(self.dtype, self.kind.reduces().then_some(self.reduction), rank, ranks)
    }
}

pub struct Case<'a> {
    comm: &'a Comm,
    spec: Spec,
    count: usize,
    /// `None` in place, where the input lies in `output`.
    input: Option<&'a mut Memory>,
    output: &'a mut Memory,
    /// The elements that hold the input and the result, and those given as the call's output.
    reads: Range<usize>,
    writes: Range<usize>,
    given: Range<usize>,
    pattern: Pattern,
}

impl<'a> Case<'a> {
    pub fn new(
        comm: &'a Comm,
        spec: Spec,
        count: usize,
        input: Option<&'a mut Memory>,
        output: &'a mut Memory,
    ) -> Self {
        let (rank, all) = (comm.rank() as usize, 0..count * comm.size() as usize);
        let own = if input.is_none() { rank * count..(rank + 1) * count } else { 0..count };
        let (reads, writes) = match spec.kind {
            OpKind::AllGather | OpKind::Gather => (own, all),
            OpKind::ReduceScatter | OpKind::Scatter => (all, own),
            OpKind::AllToAll => (all.clone(), all),
            _ => (0..count, 0..count),
        };
        let given = if input.is_none() { 0..reads.end.max(writes.end) } else { writes.clone() };
        let pattern = spec.input_of(comm.rank(), comm.size());
        Self { comm, spec, count, input, output, reads, writes, given, pattern }
    }

    pub fn is_in_place(&self) -> bool {
        self.input.is_none()
    }

    /// Spoils the output and writes the input.
    pub fn reset(&mut self) -> Result<()> {
        self.output.write(self.writes.clone(), |bytes| bytes.fill(UNWRITTEN))?;
        let input = self.input.as_deref_mut().unwrap_or(self.output);
        input.write(self.reads.clone(), |bytes| self.pattern.fill(bytes))
    }

    /// Makes the call `times` times, and waits for the last.
    pub fn run(&mut self, times: u64) -> Result<(), Error> {
        for _ in 0..times {
            if self.spec.rewrite_input {
                let input = self.input.as_deref_mut().unwrap_or(self.output);
                self.pattern.rewrite(input.on_host(self.reads.clone()).unwrap_or_default());
            }
            self.call()?;
        }
        self.comm.synchronize()
    }

    #[inline]
    fn call(&mut self) -> Result<(), Error> {
        let (comm, Spec { kind, reduction, root, algo, .. }) = (self.comm, self.spec);
        let input = self.input.as_ref().map_or(InPlace.into(), |m| m.input(self.reads.clone()));
        let output = self.output.output(self.given.clone());
        let call = match kind {
            OpKind::AllReduce => Call::all_reduce(input, output, reduction),
            OpKind::AllGather => Call::all_gather(input, output),
            OpKind::ReduceScatter => Call::reduce_scatter(input, output, reduction),
            OpKind::Broadcast => Call::broadcast(input, output, root),
            OpKind::Reduce => Call::reduce(input, output, reduction, root),
            OpKind::Gather => Call::gather(input, output, root),
            OpKind::Scatter => Call::scatter(input, output, root),
            OpKind::AllToAll => Call::all_to_all(input, output),
            OpKind::Send => {
                let send = Call::send(input, (comm.rank() + 1) % comm.size()).algo(algo);
                let recv = Call::recv(output, previous(comm)).algo(algo);
                return CallGroup::new().with(comm, send).with(comm, recv).run();
            }
            _ => Call::barrier(),
        };
        comm.run(call.algo(algo))
    }

    /// How many elements of this rank's result are wrong.
    pub fn wrong(&self) -> Result<u64> {
        let (Spec { kind, dtype, reduction, root, .. }, count) = (self.spec, self.count);
        let (rank, ranks) = (self.comm.rank(), self.comm.size());
        if count == 0 || (matches!(kind, OpKind::Reduce | OpKind::Gather) && rank != root) {
            return Ok(0);
        }
        let takes_a_part =
            matches!(kind, OpKind::ReduceScatter | OpKind::Scatter | OpKind::AllToAll);
        let first = if takes_a_part { rank as usize * count } else { 0 };
        let expected = |part| match kind {
            _ if kind.reduces() => Pattern::reduced(dtype, reduction, ranks),
            OpKind::Broadcast | OpKind::Scatter => self.spec.input_of(root, ranks),
            OpKind::Send => self.spec.input_of(previous(self.comm), ranks),
            _ => self.spec.input_of(part, ranks),
        };
        let result = self.output.read(self.writes.clone())?;
        let parts = result.chunks(count * dtype.size()).zip(0..);
        Ok(parts.map(|(bytes, part)| expected(part).wrong(bytes, first)).sum())
    }
}

fn previous(comm: &Comm) -> u32 {
    (comm.rank() + comm.size() - 1) % comm.size()
}
