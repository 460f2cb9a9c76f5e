//! Damaged files never panic the reader, and never hide the others.

use std::path::PathBuf;

use collscope_analysis::diagnosis::diagnose;
use proptest::prelude::*;

use crate::formats::sample_files;
use crate::support::*;

fn damaged(source: &PathBuf, change: impl FnOnce(&mut Vec<u8>)) -> (tempfile::TempDir, PathBuf) {
    let (dir, mut bytes) = (folder(), std::fs::read(source).unwrap());
    change(&mut bytes);
    let path = dir.path().join("damaged");
    std::fs::write(&path, bytes).unwrap();
    (dir, path)
}

#[test]
fn a_later_version_and_a_cut_file_are_named_with_their_cause() {
    let samples = sample_files();
    let record = &files(samples.path(), "record")[0];
    let (_dir, newer) = damaged(record, |bytes| bytes[8] = 2);
    let (_dir, cut) = damaged(record, |bytes| bytes.truncate(5000));
    let job = read(&[newer.clone(), cut.clone(), record.clone()]);
    assert_eq!(job.ranks().len(), 1);
    let expected = format!(
        "cannot read {}: it has format version 2, and this release reads up to 1",
        newer.display()
    );
    assert!(job.warnings()[0].starts_with(&expected), "{:?}", job.warnings());
    assert!(
        job.warnings()[1].starts_with(&format!("cannot read {}: it is damaged", cut.display()))
    );
}

#[test]
fn any_damage_gives_at_most_a_warning() {
    let samples = sample_files();
    let sources = ["record", "dump", "calls"].map(|ending| files(samples.path(), ending).remove(0));
    let value =
        prop_oneof![0..300u64, any::<u64>(), Just(u64::MAX), (0..64u32).prop_map(|bit| 1 << bit)];
    let damage = (
        0..3usize,
        prop::collection::vec((any::<prop::sample::Index>(), value), 1..12),
        any::<prop::sample::Index>(),
    );
    // Most of a record is empty, so the damage goes to the words in use.
    let in_use = sources.each_ref().map(|source| {
        let bytes = std::fs::read(source).unwrap();
        bytes
            .chunks(8)
            .enumerate()
            .skip(3)
            .filter(|(_, word)| word != &[0; 8])
            .map(|(at, _)| at * 8)
            .collect::<Vec<_>>()
    });
    let cases = std::env::var("DAMAGE_CASES").map_or(200, |cases| cases.parse().unwrap());
    proptest!(seeded(cases), |((kind, changes, cut) in damage)| {
        let (_dir, path) = damaged(&sources[kind], |bytes| {
            for (at, value) in &changes {
                bytes[*at.get(&in_use[kind])..][..8].copy_from_slice(&value.to_le_bytes());
            }
            // A heartbeat that looks recent would be watched for a while.
            bytes[std::mem::offset_of!(collscope_record::layout::Header, exited)] = 1;
            if changes.len() % 4 == 0 {
                bytes.truncate(*cut.get(&in_use[kind]) + 3);
            }
        });
        let job = read(&[path]);
        prop_assert!(job.records() <= 8 && job.ranks().len() <= 2);
        prop_assert!(!diagnose(&job).to_string().is_empty());
    });
}
