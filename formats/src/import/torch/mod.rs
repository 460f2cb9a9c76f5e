//! PyTorch's Flight Recorder dumps.
//!
//! A file is read into a [`Dump`], which is one rank's view. The dumps then get their ranks
//! (`identity`), are sorted into runs (`runs`), and each run's become a job (`assemble`).

mod assemble;
mod batches;
pub mod call;
mod dump;
mod entries;
mod fields;
mod identity;
mod progress;
mod runs;
mod sanity;
mod status;

use collscope_model::Job;
use collscope_model::job::JobBuilder;

use super::files::File;
use super::importer::{Importer, Input, Reading};
use super::plain::pickle::is_pickle;
use dump::{Dump, Encoding, Shared};

#[derive(Default)]
pub struct Dumps {
    shared: Shared,
}

impl Importer for Dumps {
    type Held = Dump;

    const LOOKS_FOR: &'static [&'static str] =
        &["PyTorch Flight Recorder dumps, pickle or JSON (set TORCH_FR_DUMP_TEMP_FILE)"];

    fn detect(&self, head: &[u8]) -> bool {
        let quote = match head.trim_ascii_start() {
            _ if is_pickle(head) => "",
            _ if super::kineto::is_trace(head) => return false,
            [b'{' | b'[', ..] => "\"",
            _ => return false,
        };
        // Keys that only a dump has.
        ["pg_config", "pg_status", "profiling_name", "collective_seq_id"].iter().any(|key| {
            memchr::memmem::find(head, format!("{quote}{key}{quote}").as_bytes()).is_some()
        })
    }

    fn read(&self, input: Input<'_>) -> Reading<Dump> {
        let file = input.file;
        let (bytes, untrusted) = match input.whole() {
            Ok(whole) => whole,
            Err(why) => return Reading::unusable(why),
        };
        let encoding = if is_pickle(bytes) { Encoding::Pickle } else { Encoding::Json };
        let mut dump = dump::read(bytes, encoding, file, &self.shared);
        if let Some(why) = untrusted {
            dump.discard(why);
        }
        let fault = dump.fault.as_ref().map(|fault| {
            format!("damaged PyTorch dump: {fault}; {} of its ops were read", dump.ops.len())
        });
        Reading::of(dump, fault)
    }

    fn unreadable(&self, file: &File, has_namesake: bool) -> Option<Dump> {
        has_namesake.then(|| Dump::unreadable(file))
    }

    fn assemble(&self, files: Vec<(File, Dump)>) -> Vec<Job> {
        let mut dumps: Vec<Dump> = files.into_iter().map(|(_, dump)| dump).collect();
        identity::assign_ranks(&mut dumps);
        let job = |mut dumps: Vec<Dump>| {
            let mut job = JobBuilder::default();
            identity::warn_of_unknown_ranks(&dumps, &mut job);
            sanity::check_against_peers(&mut dumps, &mut job);
            assemble::add(dumps, &mut job);
            job.finish()
        };
        runs::split(dumps).into_iter().map(job).collect()
    }
}
