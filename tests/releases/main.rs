//! The two promises: a program written against a release keeps working, and the files that a
//! release wrote open, whole, in every later one.
//!
//! Each release has a folder here, which never changes. `cli/tests/releases` holds the command to the
//! flags and JSON fields in that folder's `commands.json`.

#![cfg(feature = "comm")]

#[path = "v0.1.0/program.rs"]
#[allow(clippy::all, reason = "it was written before later lints")]
#[rustfmt::skip]
mod v0_1_0;

use std::path::Path;
use std::process::Command;

use collscope::{DType, OpKind};
use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_formats::import::{self, Options};
use collscope_model::Job;

fn load(dir: &Path, call_log: bool) -> Job {
    let mut options = Options::default();
    (options.records.call_log, options.records.samples) = (call_log, true);
    let job = import::load(&[dir.into()], &options, &|_, _| ()).unwrap();
    assert_eq!((job.warnings(), job.run_id()), (&[][..], Some("v0.1.0")));
    job
}

/// What the program of 0.1.0 leaves, whichever release it was built with.
fn check_files_of_0_1_0(dir: &Path) {
    for call_log in [false, true] {
        let job = load(&dir.join("embedding"), call_log);
        let rank = &job.ranks()[0];
        let kinds = Vec::from_iter(rank.ops.iter().map(|op| op.call.kind));
        assert_eq!(kinds, [OpKind::AllReduce, OpKind::Barrier, OpKind::Send, OpKind::Recv]);
        let (op, call) = (&rank.ops[0], &rank.ops[0].call);
        assert_eq!((call.count, call.dtype, op.step), (Some(100), Some(DType::BF16), Some(9)));
        assert_eq!((call.algo.as_deref(), call.tag.as_deref()), (Some("ring"), Some("grads")));
        assert!(call.stack.as_ref().unwrap()[0].file.ends_with("program.rs"));
        assert_eq!((rank.device, job.comms()[0].label()), (Some(3), "dp"));
        assert_eq!((rank.members[0].rows.len(), rank.members[0].samples.len()), (4, 4));

        let job = load(&dir.join("healthy"), call_log);
        assert_eq!((job.ranks().len(), job.comms().len(), job.records()), (3, 3, 21));
        assert_eq!(diagnose(&job).verdict, Verdict::Healthy);

        let diagnosis = diagnose(&load(&dir.join("hung"), call_log));
        assert_eq!((diagnosis.verdict, diagnosis.culprits), (Verdict::MissingRank, vec![1]));
    }
}

#[test]
fn a_program_written_against_0_1_0_still_works() {
    let dir = tempfile::tempdir().unwrap();
    v0_1_0::main(dir.path()).unwrap();
    check_files_of_0_1_0(dir.path());
}

#[test]
fn the_files_that_0_1_0_wrote_open_whole() {
    let dir = tempfile::tempdir().unwrap();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases/v0.1.0/files.tar.gz");
    let tar = Command::new("tar").arg("-xzf").arg(archive).current_dir(&dir).status();
    assert!(tar.unwrap().success());
    check_files_of_0_1_0(dir.path());
}
