//! Job logs, in which NCCL's and PyTorch's lines lie among everything else that the job printed.

mod nccl;
mod nccl_body;
mod order;
mod position;
mod scan;
mod tail;
mod watchdog;

use std::io::Read;
use std::sync::LazyLock;

use collscope_model::Job;
use collscope_model::job::Source;
use collscope_record::position::{MARKER as POSITION, Position};
use memchr::memmem;

use super::calls::{self, Process};
use super::console::{self, Consoles};
use super::files::File;
use super::importer::{Importer, Input, Reading};
use super::limits::{MAX_CALLS, MAX_LINE_BYTES, MAX_MENTIONS};
use super::lines::{self, Next};
use super::needles::Needles;
use super::open;
use tail::Tail;

/// The most lines that one message may have been wrapped into.
const MOST_PIECES: usize = 8;
/// A line is taken to be wrapped only if it is this long or shorter.
const WIDEST_WRAP: usize = 1024;
/// The most position lines that are read from one log: a few for each rank of the largest jobs.
const MAX_POSITIONS: usize = 1 << 19;

/// What every line of NCCL's or of PyTorch's watchdog holds.
const MARKERS: [&str; 2] = ["NCCL", "opCount"];

/// The markers, that of a position line, and then the phrases of the lines that tell of failures.
static NEEDLES: LazyLock<Needles> =
    LazyLock::new(|| Needles::new(MARKERS.into_iter().chain([POSITION]).chain(console::phrases())));

pub struct Logs<'a> {
    /// Where the lines that tell of failures go. They join the job once its ranks are known.
    pub consoles: &'a Consoles,
}

impl Importer for Logs<'_> {
    type Held = Log;

    const LOOKS_FOR: &'static [&'static str] = &[
        "a job's console output, with its standard error (or run it under `collscope run`)",
        "logs with the `collscope-position` lines of ranks that share no folder",
        "logs with PyTorch's \"Watchdog caught collective operation timeout\" lines",
        "logs with NCCL's calls (set NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,COLL)",
    ];

    /// A log on a network file system may have holes, so a few NULs do not make a file binary.
    fn detect(&self, head: &[u8]) -> bool {
        let marks = ["NCCL", POSITION, "Traceback (most recent call last):\n", "(exitcode: "];
        !head.contains(&0) || marks.iter().any(|mark| memmem::find(head, mark.as_bytes()).is_some())
    }

    fn read(&self, input: Input<'_>) -> Reading<Log> {
        let (mut log, faults) = read(input.content.into_reader(), input.file);
        let has_mentions = self.consoles.add(input.file, std::mem::take(&mut log.mentions));
        let unrelated = log.processes.is_empty() && log.reports.is_empty() && faults.is_empty();
        let unrelated = unrelated && !has_mentions;
        let unrelated = unrelated && log.positions.is_empty();
        if unrelated { Reading::unrelated() } else { Reading::of(log, faults) }
    }

    fn assemble(&self, files: Vec<(File, Log)>) -> Vec<Job> {
        let (mut processes, mut reports, mut positions) = (Vec::new(), Vec::new(), Vec::new());
        for (file, log) in files {
            processes.extend(log.processes);
            positions.extend(log.positions);
            reports.extend((!log.reports.is_empty()).then_some((file, log.reports)));
        }
        let calls = calls::jobs(processes, Source::NcclLog);
        position::jobs(positions).into_iter().chain(calls).chain(watchdog::jobs(reports)).collect()
    }
}

/// What a log holds.
pub struct Log {
    processes: Vec<Process>,
    reports: Vec<watchdog::Report>,
    positions: Vec<Position>,
    mentions: Vec<console::Mention>,
}

/// The lines that could not be parsed.
#[derive(Default)]
struct Unparsed {
    count: u64,
    first_line: u64,
}

impl Unparsed {
    fn note(&mut self, line: u64) {
        if self.count == 0 {
            self.first_line = line;
        }
        self.count += 1;
    }
}

/// A message that may go on in the next line.
struct Held {
    text: String,
    number: u64,
    first_len: usize,
    pieces: usize,
}

struct Reader<'a> {
    nccl: nccl::Reader<'a>,
    watchdog: watchdog::Reader,
    held: Option<Held>,
    /// The width at which lines were seen to wrap.
    width: Option<usize>,
    unparsed: Unparsed,
    deduplicated: bool,
    tail: Tail,
}

/// Reads a text that may be a log, and says what is wrong with it.
fn read(text: impl Read, file: &File) -> (Log, Vec<String>) {
    let mut reader = Reader {
        nccl: nccl::Reader::new(file),
        watchdog: watchdog::Reader::default(),
        held: None,
        width: None,
        unparsed: Unparsed::default(),
        deduplicated: false,
        tail: Tail::default(),
    };
    let (mut full, mut positions) = (false, Vec::new());
    let mut console = console::is_console(file).then(console::Reader::default);
    let end = lines::scan(text, &NEEDLES, |number, line, needles| {
        if needles.iter().any(|found| found.1 == MARKERS.len()) && positions.len() < MAX_POSITIONS {
            positions.extend(Position::parse(&lines::plain(line)));
            let goes_on = console.as_ref().is_some_and(|console| console.wants(number));
            return if goes_on { Next::Line } else { Next::Needle };
        }
        let is_marked = needles.iter().any(|found| found.1 < MARKERS.len());
        reader.line(number, line, is_marked && !(needles.len() == 1 && is_chatter(line)));
        if let Some(console) = &mut console
            && (console.wants(number) || needles.iter().any(|found| found.1 >= MARKERS.len()))
        {
            console.line(number, &lines::plain(line));
        }
        full = reader.nccl.calls() + reader.watchdog.reports.len() >= MAX_CALLS;
        let goes_on = reader.held.is_some() || reader.watchdog.wants_frames();
        match goes_on || console.as_ref().is_some_and(|console| console.wants(number)) {
            _ if full => Next::Stop,
            true => Next::Line,
            false => Next::Needle,
        }
    });
    let unfinished = reader.held.as_ref().is_some_and(|held| nccl::is_unfinished(&held.text));
    let cut = end.unterminated
        && (unfinished || reader.tail.is_short() || reader.nccl.is_cut_prefix(&reader.tail.line));
    reader.release();

    let mut faults = Vec::new();
    if full {
        faults.push(format!("only the first {MAX_CALLS} calls were read, which is the limit"));
    }
    let broken = end.error.as_ref().map(open::describe).or(cut.then(|| "it is cut short".into()));
    faults.extend(broken.map(|why| format!("damaged log: {why}")));
    let mut processes = reader.nccl.finish(!faults.is_empty());
    faults.extend(order::repair(&mut processes, &mut reader.watchdog.reports));
    if end.too_long > 0 {
        let count = end.too_long;
        faults.push(format!(
            "of {count} lines longer than {MAX_LINE_BYTES} bytes only the end was read"
        ));
    }
    if let Unparsed { count: count @ 1.., first_line } = reader.unparsed {
        faults.push(format!(
            "{count} of NCCL's or PyTorch's lines could not be parsed, the first near line {first_line}"
        ));
    }
    if reader.deduplicated {
        faults.push("Ray hid repeated lines, so ranks are missing: set RAY_DEDUP_LOGS=0".into());
    }
    if console.as_ref().is_some_and(|console| console.is_full) {
        faults.push(format!(
            "only {MAX_MENTIONS} of its lines about failures were read, which is the limit"
        ));
    }
    let mentions = console.map(|console| console.finish(end.lines)).unwrap_or_default();
    let reports = reader.watchdog.reports;
    // A long line, or a torn end, is of no interest in a file that is no log.
    if processes.is_empty()
        && reports.is_empty()
        && mentions.is_empty()
        && reader.unparsed.count == 0
        && end.error.is_none()
    {
        faults.clear();
    }
    (Log { positions, processes, reports, mentions }, faults)
}

impl Reader<'_> {
    fn line(&mut self, number: u64, bytes: &[u8], marked: bool) {
        self.tail.push(bytes);
        if !marked && self.held.is_none() && !self.watchdog.wants_frames() {
            return;
        }
        let line = lines::plain(bytes);
        if let Some(mut held) = self.held.take() {
            if !starts_message(&line)
                && line.len() <= held.first_len + 1
                && held.pieces < MOST_PIECES
            {
                let was_whole = is_whole(&held.text);
                held.text.push_str(&line);
                held.pieces += 1;
                // Wrapping may have dropped a space at the end of either line.
                if line.len() + 1 >= held.first_len {
                    self.held = Some(held);
                    return;
                }
                if is_whole(&held.text) {
                    if !was_whole {
                        self.width = Some(held.first_len);
                    }
                    return self.message(&held.text, held.number);
                }
                held.text.truncate(held.text.len() - line.len());
            }
            self.message(&held.text, held.number);
        }
        let may_go_on = self.width == Some(line.len()) || !is_whole(&line);
        if marked && may_go_on && line.len() <= WIDEST_WRAP {
            let first_len = line.len();
            self.held = Some(Held { text: line.into_owned(), number, first_len, pieces: 1 });
        } else {
            self.message(&line, number);
        }
    }

    fn release(&mut self) {
        if let Some(held) = self.held.take() {
            self.message(&held.text, held.number);
        }
    }

    fn message(&mut self, text: &str, number: u64) {
        let repeated = text.contains("x across cluster]");
        let before = (self.nccl.calls(), self.watchdog.reports.len());
        let parsed = self.nccl.line(text, number, repeated) & self.watchdog.line(text);
        self.deduplicated |= repeated && before != (self.nccl.calls(), self.watchdog.reports.len());
        if !parsed {
            self.unparsed.note(number);
        }
    }
}

/// Whether it is one of NCCL's many lines about channels and settings, given that it has no marker
/// but NCCL's name. A large job prints millions as it starts.
fn is_chatter(line: &[u8]) -> bool {
    /// A shorter message may be the start of one that was wrapped.
    const SHORTEST: usize = 32;
    static FINDERS: LazyLock<[memmem::Finder; 2]> =
        LazyLock::new(|| ["] NCCL INFO ", "comm"].map(memmem::Finder::new));
    let [level, comm] = &*FINDERS;
    let Some(body) = level.find(line).map(|at| &line[at + level.needle().len()..]) else {
        return false;
    };
    body.len() >= SHORTEST
        && !body.starts_with(b"Bootstrap")
        && !body.starts_with(b"nccl")
        && comm.find(body).is_none()
}

fn starts_message(line: &str) -> bool {
    ["NCCL INFO", "NCCL CALL", "ProcessGroupNCCL.cpp"].iter().any(|mark| line.contains(mark))
}

fn is_whole(text: &str) -> bool {
    !nccl::is_unfinished(text) && !watchdog::is_unfinished(text)
}
