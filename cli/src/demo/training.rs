//! One rank's training loop, shaped like sharded data parallelism over twelve layers.

use anyhow::Result;
use collscope_algos::{Call, Comm, DType, Label, OpKind, ReduceOp};

use super::fault::{self, Fault, Injection};
use crate::launch::Rank;
use crate::output::Exit;
use collscope_replay::memory::{Buffers, Memory};
use collscope_replay::pattern::{PERIOD, Pattern};

#[derive(Clone, Copy)]
pub enum Op {
    /// Gathers a layer of this many weights, of which each rank holds a part.
    Gather(usize),
    /// Sums this many values.
    Sum(usize, &'static str),
}

/// Three blocks of a normalisation, attention, a projection and a feed-forward layer.
const LAYERS: [usize; 12] =
    [256, 16_384, 4_096, LARGEST, 256, 16_384, 4_096, LARGEST, 256, 16_384, 4_096, LARGEST];
const LARGEST: usize = 65_536;
/// The gradient allreduce at which a fault is committed.
const FAULTY_OP: usize = 17;

/// The forward pass, the loss, the backward pass and the optimizer.
pub const STEP: [Op; 40] = {
    let mut ops = [Op::Sum(1, "loss"); 40];
    let mut layer = 0;
    while layer < LAYERS.len() {
        ops[layer] = Op::Gather(LAYERS[layer]);
        ops[36 - 2 * layer] = Op::Gather(LAYERS[layer]);
        ops[37 - 2 * layer] = Op::Sum(LAYERS[layer], "gradients");
        layer += 1;
    }
    ops[13] = Op::Sum(2, "tokens");
    ops[38] = Op::Sum(1, "gradient norm");
    ops[39] = Op::Sum(16, "metrics");
    ops
};

pub fn train(rank: &Rank, library: &str, steps: u64, injection: Option<Injection>) -> Result<Exit> {
    let comm = &rank.comm;
    let own_fault = injection.filter(|i| i.rank == comm.rank()).map(|injection| injection.fault);
    let other = if library.trim().eq_ignore_ascii_case("ccl") { "nccl" } else { "ccl" };
    let second = Comm::builder().profiler(comm.profiler()).library(other).name("sampling");
    let second = injection.filter(|i| i.fault == Fault::Deadlock).map(|_| rank.connect(second));
    let second = second.transpose()?;
    let mut model = Model::new(comm)?;
    let mut wrong = 0;
    for step in 0..steps {
        comm.recorder().set_step(step);
        for (place, mut op) in STEP.into_iter().enumerate() {
            let now = injection.filter(|i| i.step == step && place == FAULTY_OP);
            match (own_fault, now, op) {
                (Some(Fault::Slow), ..) => fault::dawdle(),
                (Some(Fault::Kill), Some(_), _) => fault::die(),
                (Some(Fault::Skip), Some(_), _) => {
                    fault::stay_away(comm);
                    return Ok(Exit::Fault);
                }
                (Some(Fault::Mismatch), Some(_), Op::Sum(count, tag)) => {
                    op = Op::Sum(count / 2, tag)
                }
                _ => {}
            }
            let tokens = second.as_ref().zip(now);
            if let (Some((second, injection)), Some(_)) = (tokens, own_fault) {
                share_tokens(second, injection.rank)?;
            }
            // No op has the data of the one before, or of itself a step earlier.
            let first = 4 * (((step % PERIOD as u64) as usize * STEP.len() + place) % PERIOD);
            let found = model.run(op, first)?;
            if found > 0 && wrong == 0 {
                log::error!(
                    "rank {}: {found} wrong elements in op {place} of step {step}",
                    comm.rank()
                );
            }
            wrong += found;
            if let (Some((second, injection)), None) = (tokens, own_fault) {
                share_tokens(second, injection.rank)?;
            }
        }
    }
    Ok(if wrong == 0 { Exit::Done } else { Exit::Fault })
}

/// The other library's call, from a root that `early` must wait for.
fn share_tokens(comm: &Comm, early: u32) -> Result<()> {
    let (mine, mut all) = ([1f32; 8], vec![0f32; 8 * comm.size() as usize]);
    let call = if comm.supports(OpKind::Broadcast, DType::F32, ReduceOp::Sum) {
        Call::broadcast(&mine, &mut all[..8], (early + 1) % comm.size())
    } else {
        Call::all_gather(&mine, &mut all)
    };
    comm.run(call.tag(Label::new("sampled tokens")))?;
    Ok(comm.synchronize()?)
}

struct Model<'a> {
    comm: &'a Comm,
    values: Memory,
    result: Memory,
    /// Every rank's values, and their sum.
    parts: Vec<Pattern>,
    sum: Pattern,
}

impl<'a> Model<'a> {
    fn new(comm: &'a Comm) -> Result<Self> {
        let ranks = comm.size();
        let part = |rank| Pattern::input(DType::F32, Some(ReduceOp::Sum), rank, ranks);
        let parts: Vec<_> = (0..ranks).map(part).collect();
        let len = LARGEST + 4 * PERIOD + ranks as usize;
        let memory = || Memory::new(comm, Buffers::usual(comm), DType::F32, len);
        let (mut values, result) = (memory()?, memory()?);
        values.write(0..len, |bytes| parts[comm.rank() as usize].fill(bytes))?;
        let sum = Pattern::reduced(DType::F32, ReduceOp::Sum, ranks);
        Ok(Self { comm, values, result, parts, sum })
    }

    /// Runs the op on the values from `first` on, and counts the wrong elements of its result.
    fn run(&mut self, op: Op, first: usize) -> Result<u64> {
        let (count, expected) = match op {
            Op::Gather(weights) => (weights.div_ceil(self.parts.len()), self.parts.as_slice()),
            Op::Sum(count, _) => (count, std::slice::from_ref(&self.sum)),
        };
        let all = 0..count * expected.len();
        let (input, output) =
            (self.values.input(first..first + count), self.result.output(all.clone()));
        match op {
            Op::Gather(_) => {
                self.comm.run(Call::all_gather(input, output).tag(Label::new("weights")))?
            }
            Op::Sum(_, tag) => {
                self.comm
                    .run(Call::all_reduce(input, output, ReduceOp::Sum).tag(Label::new(tag)))?;
            }
        }
        self.comm.synchronize()?;
        let result = self.result.read(all)?;
        let parts = result.chunks(count * DType::F32.size()).zip(expected);
        Ok(parts.map(|(bytes, pattern)| pattern.wrong(bytes, first)).sum())
    }
}
