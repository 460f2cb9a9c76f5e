//! Input, output and the exit code are the job's.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::ptr::{null, null_mut};

use crate::support::{Sandbox, is_running, wait_until};

#[test]
fn input_output_and_the_exit_code_pass_through_and_are_saved() {
    let sandbox = Sandbox::new();
    let job = "sh -c 'read a; printf \"$a\"; echo oops >&2; exit 7'";
    let (out, err) = sandbox.run(&format!("echo typed | collscope run -- {job}"), 7);
    assert_eq!(out, "typed");
    assert!(err.starts_with("oops\ncollscope: the command exited with code 7\n"), "{err}");
    let saved = sandbox.console("collscope-run-1");
    assert!(saved.contains("typed\n") && saved.contains("oops\n"), "{saved}");
    assert!(saved.ends_with(") exited with code 7\n"), "{saved}");
}

#[test]
fn two_streams_into_one_file_keep_their_order() {
    let job = "sh -c 'for i in $(seq 200); do echo $i; echo $i >&2; done'";
    let (out, _) = Sandbox::new().run(&format!("collscope run -- {job} 2>&1"), 0);
    assert!(out.starts_with(&(1..=200).map(|n| format!("{n}\n{n}\n")).collect::<String>()));
}

#[test]
fn a_flood_passes_whole() {
    let sandbox = Sandbox::new();
    let job = "sh -c 'yes | head -c 4000000; head -c 4000000 /dev/zero'";
    let (out, _) =
        sandbox.run(&format!("collscope run --out o -- {job} | cksum; {job} | cksum"), 0);
    assert_eq!(out.lines().next(), out.lines().nth(1));
    assert!(sandbox.console("o").len() > 8_000_000);
}

#[test]
fn a_reader_that_leaves_ends_the_job_as_it_would_have() {
    let (out, _) =
        Sandbox::new().run("(collscope run -- yes; echo $? >code) | head -1; cat code", 0);
    assert_eq!(out, "y\n141\n");
}

#[test]
fn a_full_disk_for_the_output_does_not_stop_the_job() {
    let sandbox = Sandbox::new();
    sandbox.run("collscope run --out o -- seq 100000 >/dev/full", 0);
    assert!(sandbox.console("o").contains("\n100000\n"));
}

#[test]
fn a_process_that_outlives_the_command_keeps_its_output() {
    let sandbox = Sandbox::new();
    let daemon = "(until test -e go; do sleep 0.05; done; echo later) & echo $! >pid";
    let mut job = sandbox.start(&format!("exec collscope run -- sh -c '{daemon}'"));
    assert!(job.wait().success());
    let pid = fs::read_to_string(sandbox.path("pid")).unwrap();
    assert!(is_running(&pid) && job.err().contains(&format!("running: {}", pid.trim())));
    fs::write(sandbox.path("go"), "").unwrap();
    job.expect("later");
}

#[test]
fn on_a_terminal_the_job_has_one_and_gets_ctrl_c_once() {
    let sandbox = Sandbox::new();
    let (mut ours, mut theirs) = (0, 0);
    let size = libc::winsize { ws_row: 33, ws_col: 111, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the pointers are to locals or null, and the two descriptors are new.
    let (mut keyboard, terminal) = unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), &size), 0);
        (File::from_raw_fd(ours), File::from_raw_fd(theirs))
    };
    let script = "trap 'echo INT >>signals' INT; stty size <&1; read line; echo \"got $line\"
                  until test -e signals; do sleep 0.05; done; sleep 0.5; exit 3";
    fs::write(sandbox.path("job"), script).unwrap();
    let mut command = sandbox.command("exec collscope run -- sh job");
    let copy = || terminal.try_clone().unwrap();
    command.stdin(copy()).stdout(copy()).stderr(copy());
    let take_terminal = || {
        // SAFETY: neither call takes a pointer.
        unsafe { [libc::setsid(), libc::ioctl(0, libc::TIOCSCTTY, 0)] };
        Ok(())
    };
    // SAFETY: the closure makes two system calls.
    let mut child = unsafe { command.pre_exec(take_terminal) }.spawn().unwrap();

    let mut screen = String::new();
    for (shown, typed) in [("33 111\r\n", "hello\n"), ("got hello\r\n", "\x03")] {
        wait_until(shown, || {
            let mut chunk = [0; 256];
            let length = keyboard.read(&mut chunk).unwrap();
            screen += &String::from_utf8_lossy(&chunk[..length]);
            screen.contains(shown)
        });
        keyboard.write_all(typed.as_bytes()).unwrap();
    }
    assert_eq!(child.wait().unwrap().code(), Some(3));
    assert_eq!(fs::read_to_string(sandbox.path("signals")).unwrap(), "INT\n");
}
