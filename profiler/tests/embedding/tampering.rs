//! Whatever is done to a live record or call log, the job goes on.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use collscope_profiler::WorkResult;

use crate::child::Child;
use crate::support::*;

fn open(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

/// Does this to a file of a working process, which must end well and warn once.
fn survives(ending: &str, vars: &[(&str, &str)], tamper: impl Fn(&Path)) {
    let dir = folder();
    let fatal = [("COLLSCOPE_CALL_LOG", "1"), ("COLLSCOPE_ON_TIMEOUT", "abort_process")];
    let child = Child::start("working", dir.path(), &[&fatal, vars].concat());
    tamper(&files(dir.path(), ending)[0]);
    let (status, log) = child.finish();
    assert!(status.success(), "{status}: {log}");
    assert!(log.lines().count() == 1 && log.contains("truncated or overwritten"), "{log}");
}

#[test]
fn a_truncated_file_kills_nothing() {
    for (ending, pause_us) in [("record", "0"), ("record", "20000"), ("calls", "0")] {
        for bytes in [0, 2000] {
            survives(ending, &[("PAUSE_US", pause_us)], |path| open(path).set_len(bytes).unwrap());
        }
    }
}

#[test]
fn a_file_that_is_copied_over_kills_nothing() {
    // Its op in flight is long overdue, by the reckoning of the process that finds it.
    let other = folder();
    Child::start("stuck", other.path(), &[("COLLSCOPE_CALL_LOG", "1")]).kill();
    for ending in ["record", "calls"] {
        let source = &files(other.path(), ending)[0];
        let bytes = fs::read(source).unwrap();
        for pause in [("PAUSE_US", "0"), ("PAUSE_US", "20000")] {
            survives(ending, &[pause], |path| _ = fs::copy(source, path).unwrap());
            survives(ending, &[pause], |path| open(path).write_all_at(&bytes, 0).unwrap());
        }
    }
}

#[test]
fn a_handler_that_the_host_installs_later_changes_nothing() {
    survives("record", &[("HANDLER", "1")], |path| open(path).set_len(0).unwrap());
}

#[test]
fn a_program_that_blocks_every_signal_is_not_killed_either() {
    for ending in ["record", "calls"] {
        let dir = folder();
        let vars = [("BLOCK_SIGNALS", "1"), ("COLLSCOPE_CALL_LOG", "1")];
        let child = Child::start("working", dir.path(), &vars);
        open(&files(dir.path(), ending)[0]).set_len(0).unwrap();
        let (status, log) = child.finish();
        assert!(status.success(), "{status}: {log}");
    }
}

#[test]
fn the_hosts_own_bus_error_still_reaches_its_handler_and_ends_it() {
    for (vars, expected) in [(&[][..], ""), (&[("HANDLER", "1")], "the host's handler\n")] {
        let dir = folder();
        let (status, log) = Child::start("own fault", dir.path(), vars).finish();
        assert_eq!(status.signal(), Some(libc::SIGBUS));
        assert!(log.starts_with(expected) && log.matches("handler").count() <= 1, "{log}");
    }
}

#[test]
fn ops_are_still_watched_afterwards_but_no_dump_pretends_to_have_them() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[]);
    let comm = comm(&profiler);
    run_ops(&comm, 5);
    open(&files(dir.path(), "record")[0]).set_len(0).unwrap();
    run_ops(&comm, 5);
    let op = comm.begin(allreduce().timeout(std::time::Duration::from_millis(1)));
    wait_until("it times out", || op.result() == Some(WorkResult::Timeout));
    assert!(profiler.dump().unwrap_err().to_string().contains("truncated or overwritten"));
}
