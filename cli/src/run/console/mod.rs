//! Passes the job's output on, byte for byte, and saves a copy.
//!
//! Where the output is a terminal the job gets a pseudo-terminal, so that it keeps its colours,
//! progress bars and line buffering. Its input and its controlling terminal stay the real ones.

mod saved;
mod terminal;

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};

use anyhow::{Context, Result};

use super::Ending;
use super::folder::Folder;
use saved::Saved;

/// More than a pipe holds, so all that the command wrote before it ended.
const MOST_AFTER_END: usize = 2 << 20;

pub struct Console {
    saved: Arc<Mutex<Saved>>,
    /// `rank 3`, or `the command` where it is no rank.
    speaker: String,
    host: String,
    /// Each pseudo-terminal, and the real one that it stands for.
    terminals: Vec<(File, File)>,
    /// Dropped when the command has ended.
    running: Option<io::PipeWriter>,
    copiers: Vec<JoinHandle<()>>,
}

impl Console {
    /// Takes over the command's standard output and standard error.
    pub fn connect(command: &mut Command, folder: &Folder, rank: Option<u32>) -> Result<Self> {
        let host = collscope_profiler::resident::host_name();
        let label = rank.map_or(String::new(), |rank| format!("-rank{rank}"));
        let stem = folder.path.join(format!("console{label}-{host}-{}", folder.supervisor));
        let saved = Saved::create(stem)
            .with_context(|| format!("cannot write to {}", folder.path.display()))?;
        let (ended, running) = io::pipe()?;
        let mut console = Self {
            saved: Arc::new(Mutex::new(saved)),
            speaker: rank.map_or("the command".into(), |rank| format!("rank {rank}")),
            host,
            terminals: Vec::new(),
            running: Some(running),
            copiers: Vec::new(),
        };
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let identity = |file: &File| file.metadata().map(|file| (file.dev(), file.ino()));
        // With one channel for both, their order is kept.
        let are_one = identity(&stdout)? == identity(&stderr)?;
        let errors = console.channel_to(stderr, true, ended.try_clone()?)?;
        let output =
            if are_one { errors.try_clone()? } else { console.channel_to(stdout, false, ended)? };
        command.stdout(output).stderr(errors);
        Ok(console)
    }

    /// Gives the end that the job writes to.
    fn channel_to(&mut self, to: File, is_stderr: bool, ended: io::PipeReader) -> Result<OwnedFd> {
        let terminal = to.is_terminal().then(|| terminal::open_like(&to).ok()).flatten();
        let (from, job_end) = match terminal {
            Some((from, job_end)) => {
                self.terminals.push((from.try_clone()?, to.try_clone()?));
                (from, job_end)
            }
            None => io::pipe().map(|(from, end)| (File::from(OwnedFd::from(from)), end.into()))?,
        };
        let copier = Copier { from, to, is_stderr, ended, saved: self.saved.clone() };
        self.copiers.push(thread::Builder::new().spawn(|| copier.run())?);
        Ok(job_end)
    }

    /// Follows the real terminal's size, and says whether there is one.
    pub fn resize(&self) -> bool {
        self.terminals.iter().for_each(|(pseudo, real)| terminal::copy_size(real, pseudo));
        !self.terminals.is_empty()
    }

    /// Adds what became of the command to the saved copy, in the words that `analyze` reads.
    pub fn note(&self, pid: u32, what: &str) {
        let line = format!("collscope: {} (host {}, pid {pid}) {what}\n", self.speaker, self.host);
        self.saver()(&line);
    }

    /// What adds a line to the saved copy, from any thread.
    pub fn saver(&self) -> impl Fn(&str) + Send + 'static {
        let saved = self.saved.clone();
        move |line| saved.lock().expect("no writer panics").add(line.as_bytes())
    }

    /// Passes on what is left, calls `last_words`, and notes how the command ended.
    pub fn finish(mut self, ending: &Ending, last_words: impl FnOnce()) {
        self.running = None;
        self.copiers.drain(..).for_each(|copier| drop(copier.join()));
        last_words();
        self.note(ending.pid, &describe(ending));
    }

    /// Removes the saved copy of a command that never started.
    pub fn discard(self) {
        self.saved.lock().expect("no writer panics").remove();
    }
}

/// Such as `exited with code 1` or `was killed by signal 9`.
pub fn describe(ending: &Ending) -> String {
    match ending.status.signal() {
        Some(signal) => format!("was killed by signal {signal}"),
        None => format!("exited with code {}", ending.status.code().unwrap_or_default()),
    }
}

struct Copier {
    from: File,
    to: File,
    is_stderr: bool,
    ended: io::PipeReader,
    saved: Arc<Mutex<Saved>>,
}

impl Copier {
    fn run(mut self) {
        let mut buffer = vec![0; 1 << 16];
        // The two streams are saved in whole lines, so that one does not cut the other's.
        let mut unfinished_line = Vec::new();
        let mut after_end = 0;
        let has_writers = loop {
            let [readable, ended] =
                wait_for([self.from.as_fd(), self.ended.as_fd()], PollFlags::IN);
            if ended && (!readable || after_end > MOST_AFTER_END) {
                break true;
            }
            let chunk = match self.from.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                // A pseudo-terminal ends with an error.
                Ok(0) | Err(_) => break false,
                Ok(length) => &buffer[..length],
            };
            after_end += if ended { chunk.len() } else { 0 };
            self.save(chunk, &mut unfinished_line);
            // Closing this end gives the job the SIGPIPE that it would have had.
            if self.pass_on(chunk).is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
                break false;
            }
        };
        if !unfinished_line.is_empty() {
            self.save(b"\n", &mut unfinished_line);
            // What `run` prints next starts on a line of its own.
            let _ = self.is_stderr.then(|| self.pass_on(b"\n"));
        }
        if has_writers {
            // Processes that the command left running must not die of SIGPIPE when this one ends.
            let mut cat = Command::new("cat");
            super::signals::unblock_all_in(&mut cat);
            let _ = cat.stdin(self.from).stdout(self.to).stderr(Stdio::null()).spawn();
        }
    }

    fn save(&self, chunk: &[u8], unfinished_line: &mut Vec<u8>) {
        unfinished_line.extend_from_slice(chunk);
        let last_break = chunk.iter().rposition(|&byte| byte == b'\n');
        let whole = match last_break {
            Some(at) => unfinished_line.len() - chunk.len() + at + 1,
            // A progress bar may go on for ever without one.
            None if unfinished_line.len() > 1 << 16 => unfinished_line.len() - 1,
            None => return,
        };
        self.saved.lock().expect("no writer panics").add(&unfinished_line[..whole]);
        unfinished_line.drain(..whole);
    }

    fn pass_on(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.to.write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(length) => bytes = &bytes[length..],
                // mpirun makes its input non-blocking, and on a terminal that is our output too.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    wait_for([self.to.as_fd()], PollFlags::OUT);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Waits until one of them is ready or closed, and says which are.
fn wait_for<const N: usize>(files: [BorrowedFd<'_>; N], events: PollFlags) -> [bool; N] {
    let mut polled = files.map(|file| PollFd::from_borrowed_fd(file, events));
    let _ = poll(&mut polled, None);
    polled.map(|file| !file.revents().is_empty())
}
