//! Loads, diagnoses and exports the input as one rank's file, or as several if it holds the separator.

#![no_main]

use std::mem::offset_of;
use std::{fs, io};

use collscope_formats::export::{jsonl, perfetto, prometheus, torch};
use collscope_formats::import::{self, Options};
use collscope_record::layout::{Header, MAGIC};

const SEPARATOR: &[u8] = b"<FILE>";
/// A record is large and nearly empty. After this mark come only its words in use, each as its
/// index in 4 bytes and its value in 8.
const SPARSE: &[u8] = b"<SPARSE>";

fn expand(file: &[u8]) -> Vec<u8> {
    let Some(words) = file.strip_prefix(SPARSE) else { return file.to_vec() };
    let mut bytes = vec![0; size_of::<Header>()];
    for word in words.as_chunks::<12>().0 {
        let at = 8 * (u32::from_le_bytes(*word.first_chunk().unwrap()) as usize % (1 << 17));
        bytes.resize(bytes.len().max(at + 8), 0);
        bytes[at..at + 8].copy_from_slice(&word[4..]);
    }
    bytes
}

/// Marks one of our own files as ended, since a heartbeat that looks recent would be watched for a while.
fn ended(mut bytes: Vec<u8>) -> Vec<u8> {
    if bytes.starts_with(&MAGIC) && bytes.len() >= size_of::<Header>() {
        bytes[offset_of!(Header, exited)] = 1;
    }
    bytes
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let (mut rest, mut paths) = (input, Vec::new());
    for rank in 0..4 {
        let end = rest.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        paths.push(folder.path().join(format!("rank_{rank}")));
        fs::write(&paths[rank], ended(expand(&rest[..end.unwrap_or(rest.len())]))).unwrap();
        let Some(end) = end else { break };
        rest = &rest[end + SEPARATOR.len()..];
    }
    let mut options = Options { judged_runs: 4, ..Options::for_summary() };
    options.records.samples = true;
    if let Ok(job) = import::load(&paths, &options, &|_, _| {}) {
        collscope_analysis::diagnosis::diagnose(&job).to_string();
        jsonl::write(&job, &mut io::sink()).unwrap();
        perfetto::write(&job, &mut io::sink()).unwrap();
        prometheus::write(&job, &mut io::sink()).unwrap();
        job.ranks().first().map(|rank| torch::Dumps::new(&job).pickle(rank));
    }
});
