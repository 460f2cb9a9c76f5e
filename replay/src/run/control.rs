//! What the ranks tell each other around a replay, on a communicator that leaves no record.

use std::time::Duration;

use anyhow::Result;
use collscope_algos::{Call, Comm, DType, OpKind, ReduceOp};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A rank may load a long log, or replay for days after another has finished. One that dies is
/// noticed by the backend or the launcher.
const PATIENCE: Duration = Duration::from_secs(365 * 24 * 3600);

pub struct Control<'a>(pub &'a Comm);

impl Control<'_> {
    pub fn leads(&self) -> bool {
        self.0.rank() == 0
    }

    /// Waits for all ranks, and says whether all agree to go on.
    pub fn all(&self, own: bool) -> Result<bool> {
        let mut votes = vec![0u8; self.0.size() as usize];
        self.run(Call::all_gather(&[u8::from(own)], &mut votes))?;
        Ok(votes.iter().all(|&vote| vote == 1))
    }

    /// Gives each rank its own of rank 0's `values`.
    pub fn deal<T: Serialize + DeserializeOwned>(&self, values: Vec<T>) -> Result<T> {
        let mut values = values.into_iter();
        let mut own = values.next();
        for rank in 1..self.0.size() {
            own = own.or(self.pass(0, rank, values.next())?);
        }
        Ok(own.expect("rank 0 has a value for every rank"))
    }

    /// Gives rank 0 every rank's value, and the others none.
    pub fn collect<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let mut own = Some(own);
        let mut all = Vec::from_iter(own.take_if(|_| self.leads()));
        for rank in 1..self.0.size() {
            all.extend(self.pass(rank, 0, own.take_if(|_| rank == self.0.rank()))?);
        }
        Ok(all)
    }

    /// Takes a value from one rank to another. Every rank calls it.
    fn pass<T: Serialize + DeserializeOwned>(
        &self,
        from: u32,
        to: u32,
        value: Option<T>,
    ) -> Result<Option<T>> {
        let rank = self.0.rank();
        let has_transfers = self.0.supports(OpKind::Send, DType::U8, ReduceOp::Sum);
        if has_transfers && rank != from && rank != to {
            return Ok(None);
        }
        let carry = |input: &[u8], output: &mut [u8]| match has_transfers {
            true if rank == from => self.run(Call::send(input, to)),
            true => self.run(Call::recv(output, from)),
            false => self.run(Call::broadcast(input, output, from)),
        };
        let sent = value.as_ref().map(serde_json::to_vec).transpose()?.unwrap_or_default();
        let mut length = (sent.len() as u64).to_le_bytes();
        carry(&length.clone(), &mut length)?;
        let mut received = vec![0; u64::from_le_bytes(length) as usize];
        carry(&sent, &mut received)?;
        Ok((rank == to).then(|| serde_json::from_slice(&received)).transpose()?)
    }

    fn run(&self, call: Call<'_>) -> Result<()> {
        self.0.run(call.timeout(PATIENCE))?;
        Ok(self.0.synchronize()?)
    }
}
