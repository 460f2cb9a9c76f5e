//! Times a case on all ranks.

use std::time::Instant;

use anyhow::Result;
use collscope_algos::{Call, Comm, DType, Label, OpKind, ReduceOp};

use super::case::Case;
use collscope_replay::memory::{Buffers, Memory};

pub const BATCHES: usize = 11;
/// A rank tells the others its batches' times and its wrong elements, each as two f32's bits.
const SHARED: usize = 2 * (BATCHES + 1);

/// What all ranks found for one case.
pub struct Measured {
    /// The median, over batches, of the slowest rank's mean.
    pub time_us: f64,
    /// Wrong elements on all ranks.
    pub wrong: u64,
}

pub struct Timer<'a> {
    comm: &'a Comm,
    mine: Memory,
    all: Memory,
    tag: Label,
}

impl<'a> Timer<'a> {
    pub fn new(comm: &'a Comm) -> Result<Self> {
        let memory = |len| Memory::new(comm, Buffers::usual(comm), DType::F32, len);
        let (mine, all) = (memory(SHARED)?, memory(SHARED * comm.size() as usize)?);
        Ok(Self { comm, mine, all, tag: Label::new("bench bookkeeping") })
    }

    /// Times batches of `calls` each, after `warmup` calls.
    pub fn measure(&mut self, case: &mut Case, calls: u64, warmup: u64) -> Result<Measured> {
        case.reset()?;
        if warmup > 0 {
            case.run(warmup)?;
            case.reset()?;
        }
        let mut found = [0; BATCHES + 1];
        for ns in &mut found[..BATCHES] {
            self.line_up()?;
            let start = Instant::now();
            case.run(calls)?;
            *ns = start.elapsed().as_nanos() as u64;
        }
        // In place, each call took the last one's result as its input.
        if case.is_in_place() {
            case.reset()?;
            case.run(1)?;
        }
        found[BATCHES] = case.wrong()?;

        let all = self.share(found)?;
        let column = |index| all.iter().skip(index).step_by(found.len()).copied();
        let mut slowest: Vec<u64> = (0..BATCHES).filter_map(|batch| column(batch).max()).collect();
        slowest.sort_unstable();
        let time_us = slowest[BATCHES / 2] as f64 / 1e3 / calls as f64;
        Ok(Measured { time_us, wrong: column(BATCHES).sum() })
    }

    fn line_up(&mut self) -> Result<()> {
        if self.comm.supports(OpKind::Barrier, DType::U8, ReduceOp::Sum) {
            self.comm.run(Call::barrier().tag(self.tag))?;
            return Ok(self.comm.synchronize()?);
        }
        self.share(Default::default()).map(drop)
    }

    /// Every rank's numbers, one rank after another. All backends can gather f32.
    fn share(&mut self, numbers: [u64; BATCHES + 1]) -> Result<Vec<u64>> {
        let (mine, all) = (0..SHARED, 0..SHARED * self.comm.size() as usize);
        let numbers = numbers.map(u64::to_le_bytes);
        self.mine.write(mine.clone(), |bytes| bytes.copy_from_slice(numbers.as_flattened()))?;
        let call = Call::all_gather(self.mine.input(mine), self.all.output(all.clone()));
        self.comm.run(call.tag(self.tag))?;
        self.comm.synchronize()?;
        Ok(self.all.read(all)?.as_chunks().0.iter().map(|&n| u64::from_le_bytes(n)).collect())
    }
}
