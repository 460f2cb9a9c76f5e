//! Finds NCCL's lines in a log, and which process wrote each.
//!
//! Processes write without a lock, so a line may hold two prefixes, with one body orphaned on a
//! later line.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::nccl_body::{self, Body};
use super::scan::{after, after_last, decimal, hex, launcher_label, places, torch_rank};
use crate::import::calls::{self, Calls, Ending, Process, Record, What};
use crate::import::files::File;
use crate::import::limits::MAX_RANKS;
use crate::import::lines;

/// `host:pid:tid [device]`.
#[derive(Clone, Copy)]
struct Prefix<'a> {
    host: &'a str,
    pid: u32,
    thread: u64,
    device: Option<u32>,
}

/// A prefix, once its process is known.
#[derive(Clone, Copy)]
struct Writer {
    process: usize,
    thread: Option<u64>,
    device: Option<u32>,
}

/// Collects the processes of one log.
pub struct Reader<'a> {
    file: &'a File,
    processes: Vec<Process>,
    /// The processes that have each pid now, on any host.
    by_pid: FxHashMap<u32, FxHashMap<Arc<str>, usize>>,
    /// The processes that have used each communicator pointer.
    users: FxHashMap<u64, FxHashSet<usize>>,
    /// The prefixes whose bodies are still to come.
    waiting: VecDeque<Writer>,
    shared: Calls,
    calls: usize,
    /// Ray has hidden some process's calls.
    hidden: bool,
    /// All that stood before `NCCL` on the last of its lines.
    last_prefix: String,
}

/// Whether the line ends in the middle of one of NCCL's messages.
pub fn is_unfinished(line: &str) -> bool {
    match after_last(line, "NCCL INFO") {
        Some(body) => nccl_body::is_unfinished(body),
        None => after_last(line.trim_end(), " NCCL").is_some_and(|rest| " INFO".starts_with(rest)),
    }
}

/// The prefix that ends the text, and what comes before it.
fn prefix(text: &str) -> Option<(&str, Prefix<'_>)> {
    let mut text = text.trim_end();
    let mut device = None;
    if let Some((before, number)) = text.strip_suffix(']').and_then(|text| text.rsplit_once('[')) {
        device = calls::index(decimal(number)?.0);
        text = before.trim_end();
    }
    let (text, thread) = text.rsplit_once(':')?;
    let (text, pid) = text.rsplit_once(':')?;
    let before = text.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || "._-".contains(c));
    let mut host = &text[before.len()..];
    // A colour code that has lost its escape byte.
    if let (true, Some((_, rest))) = (before.ends_with(['[', ';']), decimal(host)) {
        host = rest.strip_prefix('m').unwrap_or(host);
    }
    let (pid, thread) = (pid.parse().ok()?, thread.parse().ok()?);
    (1..=255).contains(&host.len()).then_some((before, Prefix { host, pid, thread, device }))
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a File) -> Self {
        let (processes, by_pid, users, waiting, shared) = Default::default();
        Self {
            file,
            processes,
            by_pid,
            users,
            waiting,
            shared,
            calls: 0,
            hidden: false,
            last_prefix: String::new(),
        }
    }

    /// How many calls have been read.
    pub fn calls(&self) -> usize {
        self.calls
    }

    /// Whether a last line that has no line break is the start of a known process's prefix.
    pub fn is_cut_prefix(&self, line: &[u8]) -> bool {
        let line = lines::plain(line);
        let shape = |text: &str| text.trim_start().replace(|c: char| c.is_ascii_digit(), "");
        if !self.processes.is_empty() && shape(&self.last_prefix).starts_with(&shape(&line)) {
            return true;
        }
        let mut hosts = self.processes.iter().filter_map(|process| process.host.as_deref());
        let last_word = line.rsplit(' ').next().unwrap_or_default();
        line.trim_end().ends_with("NCCL INFO")
            || !line.contains("NCCL ")
                && hosts.any(|host| {
                    after(&line, host).is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
                        || !last_word.is_empty() && host.starts_with(last_word)
                })
    }

    /// The processes. With `cut`, the log has lost its end.
    pub fn finish(mut self, cut: bool) -> Vec<Process> {
        for process in &mut self.processes {
            let destroyed =
                matches!(process.records.last(), Some(Record { what: What::Destroy { .. }, .. }));
            if cut && !destroyed || self.hidden {
                process.ending = Ending::Cut;
            }
        }
        self.processes.retain(|process| !process.records.is_empty());
        self.processes
    }

    /// Reads a line. Returns false if it holds a call that could not be parsed.
    pub fn line(&mut self, line: &str, number: u64, repeated: bool) -> bool {
        let is_anchor = |&start: &usize| {
            let level = line[start + 4..].trim_start_matches(' ');
            level.starts_with("INFO") || level.starts_with("CALL")
        };
        let mut parsed = true;
        // The writer of the text from `start` on, and whether that is a `NCCL CALL` line.
        let (mut owner, mut start) = (None, 0);
        for anchor in places(line, "NCCL").filter(is_anchor) {
            let Some((before, prefix)) = line.get(start..anchor).and_then(prefix) else { continue };
            let level = line[anchor + 4..].trim_start_matches(' ');
            let Some(process) = self.process(prefix, &level[4..], number) else { return false };
            if owner.is_none() {
                line[..anchor].clone_into(&mut self.last_prefix);
                let label = torch_rank(before).or_else(|| launcher_label(line));
                self.processes[process].label = self.processes[process].label.or(label);
            }
            // Whatever is glued to the front of the host's name belongs to the text before.
            let host = self.processes[process].host.as_deref().unwrap_or_default();
            let glued = prefix.host.len().saturating_sub(host.len());
            parsed &= self.body(owner, &line[start..start + before.len() + glued], repeated);
            let writer = Writer { process, thread: Some(prefix.thread), device: prefix.device };
            owner = Some((writer, level.starts_with("CALL")));
            start = line.len() - level.len() + 4;
        }
        parsed & self.body(owner, &line[start..], repeated)
    }

    /// The process with this prefix. `body` shows when a restarted job has got the same pid again.
    fn process(&mut self, prefix: Prefix<'_>, body: &str, number: u64) -> Option<usize> {
        let hosts = self.by_pid.entry(prefix.pid).or_default();
        // Other output, such as `loss 2.31`, may be glued to the front of a known host.
        let glued = || {
            let ends = (1..prefix.host.len())
                .filter(|&at| prefix.host.as_bytes()[at - 1].is_ascii_hexdigit());
            let mut ends = ends.filter(|_| prefix.host.starts_with(|c: char| c.is_ascii_digit()));
            ends.find_map(|at| {
                hosts
                    .get(&prefix.host[at..])
                    .filter(|_| !prefix.host.as_bytes()[at].is_ascii_digit())
            })
        };
        let known = hosts.get(prefix.host).or_else(glued).copied();
        let starts = body.trim_start().starts_with("Bootstrap") && body.contains("Using");
        let known = known.filter(|&known| !starts || self.processes[known].records.is_empty());
        let index = known.unwrap_or(self.processes.len());
        if known.is_none() {
            if index >= MAX_RANKS as usize {
                return None;
            }
            let host: Arc<str> = prefix.host.into();
            hosts.insert(host.clone(), index);
            let (host, pid) = (Some(host), Some(prefix.pid));
            self.processes.push(Process { host, pid, ..Process::new(self.file) });
        }
        let lines = &mut self.processes[index].lines;
        *lines = Some((lines.map_or(number, |lines| lines.0), number));
        Some(index)
    }

    fn body(&mut self, owner: Option<(Writer, bool)>, body: &str, repeated: bool) -> bool {
        let writer = match owner {
            Some((writer, true)) => {
                self.api_call(writer, body.trim_start());
                return true;
            }
            Some((writer, false)) if body.trim().is_empty() => {
                self.waiting.push_back(writer);
                self.waiting.drain(..self.waiting.len().saturating_sub(1024));
                return true;
            }
            Some((writer, false)) => self.true_writer(writer, body),
            None => match self.adopter(body) {
                Ok(writer) => writer,
                Err(is_harmless) => return is_harmless,
            },
        };
        match nccl_body::parse(body, writer.device, writer.thread, &mut self.shared) {
            Body::Call(what) => {
                self.hidden |= repeated && matches!(what, What::Op(_));
                self.push(writer, what);
            }
            Body::Irrelevant => {}
            Body::Garbled => {
                // Calls are matched by their position, which is lost from here on.
                self.processes[writer.process].ending = Ending::Cut;
                return false;
            }
        }
        true
    }

    /// After two prefixes in a row, the body is the second's unless only the first knows its pointer.
    fn true_writer(&mut self, writer: Writer, body: &str) -> Writer {
        let Some(waiting) = self.waiting.back_mut() else { return writer };
        match pointer(body).and_then(|comm| self.users.get(&comm)) {
            Some(users) if users.contains(&waiting.process) && !users.contains(&writer.process) => {
                std::mem::replace(waiting, writer)
            }
            _ => writer,
        }
    }

    /// The writer of a body that has no prefix. The error says whether it is no call at all.
    fn adopter(&mut self, body: &str) -> Result<Writer, bool> {
        let is_op = body.contains("opCount ") && body.contains("sendbuff ");
        if !is_op && (self.waiting.is_empty() || !body.contains("comm 0x")) {
            // It may be the body of a waiting prefix, but not one that matters.
            return Err(true);
        }
        let users = pointer(body).and_then(|comm| self.users.get(&comm));
        let knows = |writer: &Writer| users.is_some_and(|users| users.contains(&writer.process));
        let only_user =
            users.filter(|users| users.len() == 1).and_then(|users| users.iter().next());
        let adopter = match (self.waiting.iter().position(knows), only_user) {
            (Some(place), _) => self.waiting.remove(place),
            (None, Some(&process)) if is_op => Some(Writer { process, thread: None, device: None }),
            (None, _) => self.waiting.pop_front(),
        };
        adopter.ok_or_else(|| {
            let users = pointer(body).and_then(|comm| self.users.remove(&comm));
            users.into_iter().flatten().for_each(|user| self.processes[user].ending = Ending::Cut);
            false
        })
    }

    /// A `NCCL CALL` line. The ops among them have their own lines as well.
    fn api_call(&mut self, writer: Writer, body: &str) {
        let process = &mut self.processes[writer.process];
        let what = match body.split_once('(') {
            Some(("ncclGroupStart", _)) => What::GroupStart,
            Some(("ncclGroupEnd", _)) => What::GroupEnd,
            Some(("ncclCommInitRank", arguments)) => {
                // Before release 2.16, only this line has the communicator's id.
                let mut arguments = arguments.split(',').map(|argument| Some(hex(argument)?.0));
                let (comm, id) = (arguments.next().flatten(), arguments.nth(1).flatten());
                for record in process.records.iter_mut().rev().take(256) {
                    if let What::Init(init) = &mut record.what
                        && init.comm == comm
                    {
                        init.id = init.id.or(id);
                        break;
                    }
                }
                return;
            }
            _ => return,
        };
        process.shows_groups = true;
        self.push(writer, what);
    }

    fn push(&mut self, writer: Writer, what: What) {
        let comm = match &what {
            What::Op(op) => Some(op.comm),
            What::Init(init) => init.comm,
            _ => None,
        };
        if let Some(comm) = comm {
            self.users.entry(comm).or_default().insert(writer.process);
        }
        self.calls += 1;
        let process = &mut self.processes[writer.process];
        if process.ending != Ending::Cut {
            process.records.push(Record { time: None, thread: writer.thread, what });
        }
    }
}

fn pointer(body: &str) -> Option<u64> {
    Some(hex(after(body, "comm 0x")?)?.0)
}
