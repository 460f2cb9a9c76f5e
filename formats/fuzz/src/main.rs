//! Loads and diagnoses the input as one rank's file, or as several if it holds the separator.

#![no_main]

use std::fs;

const SEPARATOR: &[u8] = b"<FILE>";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let mut rest = input;
    for rank in 0..4 {
        let end = rest.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        fs::write(folder.path().join(format!("rank_{rank}")), &rest[..end.unwrap_or(rest.len())])
            .unwrap();
        let Some(end) = end else { break };
        rest = &rest[end + SEPARATOR.len()..];
    }
    let paths = [folder.path().to_owned()];
    if let Ok(job) = collscope_formats::import::load(&paths, &Default::default(), &|_, _| {}) {
        collscope_analysis::diagnosis::diagnose(&job).to_string();
    }
});
