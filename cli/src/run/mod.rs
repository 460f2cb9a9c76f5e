//! `collscope run`: profiles an unmodified program, and stays out of its way.
//!
//! | Module | Job |
//! |---|---|
//! | `environment` | The variables that load collscope into the job |
//! | `folder` | The job's folder, and which of the files in it are this job's |
//! | `console` | Passes the job's output on, and saves it |
//! | `signals`, `processes` | Pass signals on, and end a hung job |
//! | `hangs` | Prints the verdict when an op times out |
//! | `silent_ranks` | Prints the position of a killed rank, where hosts share no folder |
//! | `summary` | What is printed at the end |

mod console;
mod environment;
mod folder;
mod hangs;
mod processes;
mod signals;
mod silent_ranks;
mod summary;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitStatus};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use collscope_config::{Config, Launcher};
use collscope_model::job::Time;
use collscope_model::text::printable;
use collscope_record::reader::unix_now_ns;

use crate::output::Exit;
use crate::paths::Parts;
use console::Console;
use folder::Folder;
use hangs::Hangs;
use processes::Processes;
use signals::Signals;
use silent_ranks::SilentRanks;

/// How soon a request to end a hung job is noticed. Signals and exits are noticed at once.
const TICK: Duration = Duration::from_millis(200);

/// Commands that start ranks. Inside another launcher, such a command is no rank itself.
const LAUNCHERS: [&str; 9] = [
    "mpirun",
    "mpiexec",
    "srun",
    "torchrun",
    "torch.distributed",
    "deepspeed",
    "accelerate",
    "horovodrun",
    "prterun",
];

const EXAMPLES: &str = "\
Examples:
  collscope run -- mpirun -np 4 ./app
  collscope run -- torchrun --nproc-per-node 8 train.py
  collscope run --timeout 2m --abort-on-hang -- mpirun -np 4 ./app
  srun collscope run --out /scratch/records -- ./app

Input, output, signals and the exit code are the job's. The code is 1 if --abort-on-hang ended it.";

/// Profile an unmodified MPI, NCCL or PyTorch job, and name the guilty rank if it hangs.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The folder for the records and the console output [default: a new collscope-run-N]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// How long one op may take before the job counts as hung [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    timeout: Option<String>,
    /// End a hung job once the evidence and the verdict are saved
    #[arg(long)]
    abort_on_hang: bool,
    /// The program or its launcher, with its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn timeout(text: &str) -> Result<String, String> {
    match collscope_config::parse_duration(text)? {
        Duration::ZERO => Err("expected a time above 0".to_owned()),
        _ => Ok(text.to_owned()),
    }
}

/// How the command ended.
#[derive(Clone, Copy)]
struct Ending {
    pid: u32,
    status: ExitStatus,
    /// When a signal first told it to stop.
    interrupted: Option<Time>,
    /// `--abort-on-hang` ended it.
    aborted: bool,
}

/// Returns only if the job cannot be started. Otherwise the process ends as the job did.
pub fn run(args: Args) -> Result<Exit> {
    let config = Config::from_env()?;
    config.warnings().iter().for_each(|warning| log::warn!("{warning}"));
    let parts = Parts::find()?;
    let launcher = Launcher::detect();
    let rank = launcher.as_ref().map(|found| found.rank).filter(|_| !starts_ranks(&args.command));
    let folder = Arc::new(Folder::create(args.out.as_deref(), &config, launcher)?);
    folder.remove_old_runs(&config);

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    environment::set(&mut command, &parts, &folder, args.timeout.as_deref());
    // Before any thread starts, so that all inherit the mask.
    let mut signals = Signals::block();
    signals.unblock_in(&mut command);
    let console = Console::connect(&mut command, &folder, rank)?;
    let hangs = Hangs::new(folder.clone(), args.abort_on_hang);
    let mut job = match Processes::start(command) {
        Ok(job) => job,
        Err(error) => {
            console.discard();
            folder.remove_if_new();
            cannot_start(&args.command[0], &error)
        }
    };
    signals.witness(&mut job);
    let hangs = hangs.watch().context("cannot start a thread")?;
    let silent = config.position_lines.then(|| SilentRanks::watch(folder.clone(), console.saver()));
    let silent = silent.transpose().context("cannot start a thread")?;

    let ending = supervise(&mut job, &mut signals, &console, &hangs);
    let told = hangs.stop();
    let outlived = job.outliving();
    // Whatever is slow here, such as a reader of the output, a signal must still end the process.
    let (finishing, finished) = mpsc::channel::<()>();
    thread::spawn(move || {
        console.finish(&ending, || {
            // Ranks that hung have given their own positions.
            let silent = silent.filter(|_| !ending.aborted);
            silent.into_iter().for_each(|silent| silent.finish(!ending.status.success()));
        });
        summary::print(&folder, &ending, rank, told, &outlived);
        drop(finishing);
    });
    signals.wait_unless_interrupted(&finished);
    drop(signals);
    match (ending.aborted, ending.status.signal()) {
        (true, _) => process::exit(Exit::Fault as i32),
        (false, Some(signal)) => signals::die_by(signal),
        (false, None) => process::exit(ending.status.code().unwrap_or(Exit::Fault as i32)),
    }
}

fn supervise(
    job: &mut Processes,
    signals: &mut Signals,
    console: &Console,
    hangs: &hangs::Watching,
) -> Ending {
    let (pid, mut interrupted) = (job.pid(), None);
    loop {
        let signal = signals.next(TICK);
        // A signal to the whole group may end the command before it is seen here.
        if signal.is_some_and(signals::asks_to_stop) && interrupted.is_none() {
            interrupted = Time::from_unix_ns(unix_now_ns());
            console.note(pid, "was told to stop");
        }
        match signal {
            Some(libc::SIGCHLD) | None => {}
            // The job may have asked for the size before the pseudo-terminal had the new one.
            Some(libc::SIGWINCH) if console.resize() => job.signal(libc::SIGWINCH),
            Some(signal) => signals.forward(signal, job),
        }
        if let Some(status) = job.reap() {
            return Ending { pid, status, interrupted, aborted: false };
        }
        if hangs.should_abort() {
            console.note(pid, "was told to stop, because the job hung");
            return Ending { pid, status: job.end_all(), interrupted, aborted: true };
        }
    }
}

fn starts_ranks(command: &[OsString]) -> bool {
    let mut names = command.iter().filter_map(|word| Path::new(word).file_name()?.to_str());
    names.any(|name| {
        let rest = |launcher: &&str| name.strip_prefix(*launcher);
        LAUNCHERS.iter().filter_map(rest).any(|rest| rest.is_empty() || rest.starts_with('.'))
    })
}

/// Exits with the code that a shell would give.
fn cannot_start(program: &OsString, error: &io::Error) -> ! {
    let program = program.to_string_lossy();
    if error.kind() != ErrorKind::NotFound {
        log::error!("cannot run {program}: {error}");
        process::exit(126);
    }
    let hint = match (program.contains('/'), Path::new(&*program).is_file()) {
        (true, true) => "; it exists, so its interpreter is missing".to_owned(),
        (false, true) => format!("; for the one in this folder, write ./{program}"),
        (_, false) if program.contains(' ') => "; give each argument as a word of its own".into(),
        (_, false) => String::new(),
    };
    log::error!("cannot run {program}: command not found{hint}");
    process::exit(127)
}

/// Prints on standard error, in one write, so that it does not mix with the job's output.
fn say(message: &str) {
    let lines: Vec<_> = message.lines().map(printable).collect();
    let _ = io::stderr().write_all(format!("collscope: {}\n", lines.join("\n")).as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_is_known_by_its_name_anywhere_in_the_command() {
        let starts = |line: &str| starts_ranks(&Vec::from_iter(line.split(' ').map(Into::into)));
        assert!(starts("/usr/bin/mpirun.openmpi -np 2 ./app"));
        assert!(starts("python -m torch.distributed.run train.py"));
        assert!(!starts("python train.py --deepspeed deepspeed_config"));
    }
}
