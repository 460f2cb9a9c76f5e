//! Compressed files and archives give what their folder gives.

use std::io::{Cursor, Write};

use collscope_analysis::diagnosis::diagnose;
use collscope_formats::import::Error;

use crate::support::*;

type Files = Vec<(String, Vec<u8>)>;

fn files_of(case: &str) -> Files {
    let file = |path: std::path::PathBuf| {
        (format!("job/{}", path.file_name().unwrap().display()), std::fs::read(path).unwrap())
    };
    list(&data(case)).into_iter().map(file).collect()
}

fn tar(files: &Files) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, &content[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

fn zip(files: &Files) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in files {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn zstd(content: &[u8]) -> Vec<u8> {
    zstd::encode_all(content, 1).unwrap()
}

#[track_caller]
fn assert_refused(name: &str, content: Vec<u8>, words: &str) {
    let Err(Error::NothingUsable { warnings, .. }) =
        try_load(Folder::new().file(name, content).path())
    else {
        panic!("the input was used");
    };
    assert!(warnings.iter().any(|warning| warning.contains(words)), "{warnings:?}");
}

#[test]
fn every_compression_gives_the_same_log() {
    let log = read("causes-run/exception/job.log");
    let (first, second) = log.split_at(700);
    let in_frames = [zstd(first), zstd(second)].concat();
    for content in [gzip(&log), in_frames, read("dialects/exception.log.xz")] {
        assert_eq!(verdict(&load_one(content)), "dead_rank [2]");
    }
}

#[test]
fn an_archive_gives_what_its_folder_gives() {
    let case = "torch-2.16-gloo/wrapped/pickle";
    let (files, folder) = (files_of(case), load(&data(case)));
    let nested = zip(&vec![("inner.tar.zst".into(), zstd(&tar(&files)))]);
    for (name, content) in
        [("a.tar.gz", gzip(&tar(&files))), ("a.zip", zip(&files)), ("b.zip", nested)]
    {
        let job = Folder::new().file(name, content).load();
        assert_eq!((all_ops(&job), verdict(&job)), (all_ops(&folder), verdict(&folder)), "{name}");
        assert_eq!(job.warnings(), folder.warnings());
    }
}

#[test]
fn evidence_names_the_file_in_the_archive() {
    let files = vec![("../../job.log".into(), read("causes-run/exception/job.log"))];
    let folder = Folder::new();
    let cause = diagnose(&folder.file("logs.zip", zip(&files)).load()).cause.unwrap();
    let expected = folder.path().join("logs.zip/job.log");
    assert_eq!(cause.evidence[0].file.as_deref(), expected.to_str());
}

#[test]
fn a_warning_names_the_record_in_the_archive() {
    let log = ("job.log".into(), read("causes-run/exception/job.log"));
    let files = vec![log, ("a b.record".into(), b"COLLSCOP".to_vec())];
    assert_warns(&Folder::new().file("job.tar", tar(&files)).load(), &["job.tar/a b.record: "]);
}

#[test]
fn a_rank_whose_file_a_cut_archive_lost_is_not_blamed() {
    let files = files_of("torch-2.16-gloo/wrapped/pickle");
    let kept = tar(&files[..files.len() - 1].to_vec()).len() - 1024;
    let job = Folder::new().file("a.tar", &tar(&files)[..kept + 100]).load();
    assert_warns(&job, &["damaged archive"]);
    assert!(diagnose(&job).culprits.iter().all(|&rank| rank == 1) && job.unattributed_files() > 0);
}

#[test]
fn a_checkpoint_is_not_unpacked() {
    let files = vec![("job.log".into(), read("causes-run/exception/job.log"))];
    assert!(try_load(Folder::new().file("model.pt", zip(&files)).path()).is_err());
}

#[test]
fn archives_beyond_the_limits_are_refused() {
    let log = read("causes-run/exception/job.log");
    let nest = |content| tar(&vec![("a.tar".into(), content)]);
    assert_refused("a.tar", nest(nest(nest(nest(log)))), "nested beyond the limit of 3");
    // Each file is within the limit, and all together are beyond it.
    let zeros = zstd(&tar(&vec![("zeros".into(), vec![0; 30 << 20])]));
    let files = (0..8).map(|index| (format!("{index}.tar.zst"), zeros.clone())).collect();
    assert_refused("a.tar", tar(&files), "expands beyond the limit");
}
