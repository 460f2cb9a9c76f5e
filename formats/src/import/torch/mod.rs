//! PyTorch's Flight Recorder dumps.
//!
//! A file is read into a [`Dump`], which is one rank's view. The dumps then get their ranks
//! (`identity`), the newest run is picked (`runs`) and its dumps become a job (`assemble`).

mod assemble;
mod batches;
pub mod call;
mod dump;
mod entries;
mod fields;
mod identity;
mod runs;
mod status;

pub use dump::{Dump, Encoding, Shared, read};

use collscope_model::Job;
use collscope_model::job::JobBuilder;

/// Whether the first bytes of a pickle or of JSON hold a key that only a dump has.
pub fn has_dump_keys(head: &[u8], encoding: Encoding) -> bool {
    ["pg_config", "pg_status", "profiling_name", "collective_seq_id"].iter().any(|key| {
        let key = if encoding == Encoding::Json { format!("\"{key}\"") } else { key.to_string() };
        memchr::memmem::find(head, key.as_bytes()).is_some()
    })
}

/// The newest run among the dumps.
pub fn job(mut dumps: Vec<Dump>) -> Job {
    let mut job = JobBuilder::default();
    identity::assign_ranks(&mut dumps, &mut job);
    let dumps = runs::newest(dumps, &mut job);
    assemble::add(dumps, &mut job);
    job.finish()
}
