//! Turns one log's lines into mentions of processes.

use std::sync::Arc;

use collscope_model::job::{Observation, ObservationKind, Outcome};
use rustc_hash::FxHashMap;

use super::patterns::{Meaning, Pattern};
use super::speaker::{Prefix, Who};
use super::template::{self, Field, Fields};
use super::traceback::{self, Traceback};
use super::{Mention, table};
use crate::import::limits::{MAX_MENTIONS, MAX_QUOTE_BYTES, MAX_RANKS};

/// How many lines are read after one that matters, for what may belong to it.
const CONTEXT_LINES: u64 = 32;
/// How many lines are read at the start, to tell whether the text is a job's log at all.
const OPENING_LINES: u64 = 256;
/// After this many lines of progress, the program has survived the error before them.
const PROGRESS_LINES: u32 = 2;
/// The same after this many of its own lines, whatever they say.
const CHATTER_LINES: u32 = 24;
/// The same after this many lines of anything, none of which tells of a failure.
const QUIET_LINES: u64 = 2000;
/// Of one process's lines of one kind, so many of the first and as many of the last are kept.
const KEPT_REPEATS: usize = 4;

/// What one speaker is in the middle of.
#[derive(Default)]
struct Stream {
    /// The process that its lines are about.
    subject: Option<Who>,
    traceback: Option<Traceback>,
    ignores_next: bool,
    /// The kind of its last exception, and whether the next was raised while handling that.
    last_exception: Option<(ObservationKind, bool)>,
}

/// One message, and where it stands.
struct Line<'a> {
    number: u64,
    prefix: &'a Prefix,
    message: &'a str,
}

/// Collects what one log says of failures.
#[derive(Default)]
pub struct Reader {
    mentions: Vec<Mention>,
    /// For each process and kind of line: how many there were, and where the kept ones are.
    repeats: FxHashMap<(Who, Meaning), (usize, Vec<usize>)>,
    streams: FxHashMap<Who, Stream>,
    /// The last line that mattered.
    last_line: u64,
    /// The last line that told of a failure, and its process.
    last_failure: Option<(u64, Who)>,
    /// The errors that the program may have survived, and how much progress has followed the last.
    undecided: Vec<usize>,
    progress: u32,
    /// How many lines of the program's own have followed it.
    chatter: u32,
    /// The first line that looks like a job at work.
    first_progress: Option<Mention>,
    /// Lines were left out, for the limit.
    pub is_full: bool,
}

impl Reader {
    /// Whether this line matters even if it has none of the table's phrases.
    pub fn wants(&self, number: u64) -> bool {
        self.is_near(number) || self.first_progress.is_none() && number <= OPENING_LINES
    }

    fn is_near(&self, number: u64) -> bool {
        self.last_line > 0 && number <= self.last_line + CONTEXT_LINES
    }

    pub fn line(&mut self, number: u64, line: &str) {
        if !self.is_near(number) && !self.streams.is_empty() {
            self.streams = FxHashMap::default();
        }
        let (mut prefix, mut rest) = Prefix::strip(line);
        // Another rank's line may follow a progress bar, or half a line, with no break.
        let mut from = 0;
        while let Some(start) = rest[from..].find('[').map(|start| from + start) {
            from = start + 1;
            if !["rank", "E", "F"].iter().any(|word| rest[from..].starts_with(word)) {
                continue;
            }
            let mut next = Prefix::from(prefix.who.node());
            let after = next.extend(&rest[start..]);
            if next.who.rank.is_some()
                || after.len() < rest.len() - start
                    && rest[start..rest.len() - after.len()].contains(".cpp:")
            {
                self.message(&Line { number, prefix: &prefix, message: &rest[..start] });
                (prefix, rest, from) = (next, after, 0);
            }
        }
        self.message(&Line { number, prefix: &prefix, message: rest });
    }

    /// The mentions in the order of their lines. `lines` is how many the log has.
    pub fn finish(mut self, lines: u64) -> Vec<Mention> {
        let is_quiet = self.last_failure.as_ref().is_some_and(|last| lines > last.0 + QUIET_LINES);
        let ends_in_progress = self.progress > 0
            && self.undecided.last().map(|&last| self.mentions[last].line())
                == self.last_failure.as_ref().map(|last| last.0);
        if is_quiet || ends_in_progress {
            self.survive();
        }
        if self.mentions.is_empty() {
            self.mentions.extend(self.first_progress);
        }
        self.mentions.sort_by_key(Mention::line);
        self.mentions
    }

    fn message(&mut self, line: &Line<'_>) {
        if line.message.trim().is_empty() {
            return;
        }
        let mut stream = self.streams.remove(&line.prefix.who).unwrap_or_default();
        self.read(line, &mut stream);
        let is_busy = stream.subject.is_some() || stream.traceback.is_some();
        if is_busy || stream.ignores_next || stream.last_exception.is_some() {
            self.streams.insert(line.prefix.who.clone(), stream);
        }
    }

    fn read(&mut self, line: &Line<'_>, stream: &mut Stream) {
        if let Some(mut traceback) = Traceback::started_by(line.message) {
            traceback.ignored = std::mem::take(&mut stream.ignores_next) || line.prefix.is_warning;
            (stream.traceback, self.last_line) = (Some(traceback), line.number);
            return;
        }
        let indented = stream.traceback.as_ref().map_or(line.message, |t| t.strip(line.message));
        let message = indented.trim();
        let line = &Line { message, ..*line };
        if let Some(frame) = traceback::frame(message) {
            stream.traceback.get_or_insert_default().enter(frame);
            self.last_line = line.number;
            return;
        }
        // A traceback quotes source code, which may hold any words.
        let is_source = stream.traceback.is_some()
            && (indented.starts_with("    ") || message.starts_with('│'));
        if is_source || message.starts_with("frame #") {
            return;
        }
        let after_frames = stream.traceback.as_ref().is_some_and(|t| t.frame.is_some());
        if traceback::is_exception(message, after_frames) {
            return self.exception(line, stream, table::lookup(message, true));
        }
        match table::lookup(message, self.is_near(line.number)) {
            Some((pattern, fields)) => self.row(line, stream, pattern, &fields),
            None if indented.starts_with([' ', '\t']) => {}
            None => {
                stream.subject = None;
                self.ordinary(line);
            }
        }
    }

    fn exception(
        &mut self,
        line: &Line<'_>,
        stream: &mut Stream,
        found: Option<(&'static Pattern, Fields<'_>)>,
    ) {
        self.last_line = line.number;
        let traceback = stream.traceback.take();
        if traceback.as_ref().is_some_and(|traceback| traceback.ignored) || line.prefix.is_warning {
            return;
        }
        // What a rank says of a process that it started is its own error.
        let is_rank = line.prefix.is_uncaught;
        let found = found.filter(|found| !is_rank || found.0.meaning != Meaning::Ended);
        let (pattern, fields) = found.unzip();
        let fields = fields.unwrap_or_default();
        let mut kind = match pattern {
            Some(Pattern { meaning: Meaning::Says(kind), .. }) => *kind,
            Some(pattern) => return self.row(line, stream, pattern, &fields),
            None => ObservationKind::Exception,
        };
        if let (Some((handled, true)), ObservationKind::Exception) = (stream.last_exception, kind) {
            kind = if handled.is_waiting() { handled } else { kind };
        }
        stream.last_exception = Some((kind, false));
        let subject = stream.subject.take();
        // A launcher shows a worker's traceback only if that ended the worker.
        let outcome = if is_rank || subject.is_some() { Outcome::Fatal } else { Outcome::Unknown };
        let who = subject.unwrap_or_else(|| line.prefix.who.clone());
        let who = who.or(&Who::named_in(&fields));
        let mut mention = mention(line, who, Meaning::Says(kind), kind, &fields);
        mention.observation.outcome = outcome;
        mention.observation.advice = pattern.and_then(|pattern| pattern.advice);
        mention.observation.raised_at = traceback.and_then(|traceback| traceback.frame);
        self.push(mention);
    }

    fn row(
        &mut self,
        line: &Line<'_>,
        stream: &mut Stream,
        pattern: &Pattern,
        fields: &Fields<'_>,
    ) {
        let (speaker, named) = (&line.prefix.who, Who::named_in(fields));
        let signal = fields.text(Field::Signal).and_then(template::signal);
        let ending = signal.map(ObservationKind::Signal).or(fields.number(Field::Code).map(ending));
        let kind = match pattern.meaning {
            Meaning::Says(kind)
            | Meaning::Dies(kind)
            | Meaning::Warns(kind)
            | Meaning::Reports(kind) => kind,
            Meaning::Crashes | Meaning::Ended | Meaning::EndedFirst => {
                ending.unwrap_or(ObservationKind::Died)
            }
            Meaning::Joins | Meaning::HasAddress | Meaning::Launches => ObservationKind::Started,
            Meaning::Introduces | Meaning::Ignores | Meaning::Chains | Meaning::Harmless => {
                self.last_line = line.number;
                return self.announce(line, stream, pattern.meaning, named);
            }
        };
        let is_own =
            !matches!(pattern.meaning, Meaning::Reports(_) | Meaning::Ended | Meaning::EndedFirst);
        let mut who = match &stream.subject {
            Some(subject) if is_own => subject.clone().or(&named),
            Some(subject) if pattern.meaning == Meaning::Ended => named.or(subject),
            _ if is_own => speaker.clone().or(&named),
            // srun and mpirun name processes on any host; other launchers, those beside them.
            _ if named.host.is_some() || named.task.is_some() => named,
            _ => named.or(&speaker.node()),
        };
        stream.subject =
            stream.subject.take().and((pattern.meaning == Meaning::Ended).then(|| who.clone()));
        if let Some((node, size)) =
            fields.number::<u32>(Field::Node).zip(fields.number(Field::Size))
        {
            who.rank = node.checked_mul(size).filter(|&rank| rank < MAX_RANKS);
            who.local = Some(0);
        }
        let mut mention = mention(line, who, pattern.meaning, kind, fields);
        mention.observation.advice = pattern.advice;
        let terminates = ["terminated with exception", "what():"];
        mention.observation.outcome = match pattern.meaning {
            Meaning::Says(_) if terminates.iter().any(|words| line.message.contains(words)) => {
                Outcome::Fatal
            }
            Meaning::Says(_) if line.prefix.is_warning || line.message.contains("WARNING") => {
                Outcome::Survived
            }
            Meaning::Says(_) => Outcome::Unknown,
            Meaning::Warns(_) => Outcome::Survived,
            _ => Outcome::Fatal,
        };
        if kind != ObservationKind::Started {
            self.last_line = line.number;
        }
        match fields.text(Field::Tasks) {
            Some(tasks) => numbers(tasks).take(MAX_MENTIONS).for_each(|task| {
                let who = Who { task: Some(task), ..mention.who.clone() };
                self.push(Mention { who, ..mention.clone() });
            }),
            None => self.push(mention),
        }
    }

    /// A line that only tells how to read the next ones.
    fn announce(&mut self, line: &Line<'_>, stream: &mut Stream, meaning: Meaning, named: Who) {
        match meaning {
            Meaning::Introduces if named == Who::default() => {
                let last = self.last_failure.as_ref().filter(|last| line.number <= last.0 + 3);
                let is_nameless = line.prefix.who == line.prefix.who.node();
                stream.subject = last.filter(|_| is_nameless).map(|last| last.1.clone());
            }
            Meaning::Introduces => {
                let node = line.prefix.who.node();
                let host = node.host.clone().filter(|_| named.pid.is_none());
                let subject = named.or(stream.subject.as_ref().unwrap_or(&node));
                stream.subject = Some(Who { host: host.or(subject.host.clone()), ..subject });
            }
            Meaning::Ignores => stream.ignores_next = true,
            Meaning::Chains => stream.last_exception.iter_mut().for_each(|last| last.1 = true),
            _ => {}
        }
    }

    /// A line of the program's own.
    fn ordinary(&mut self, line: &Line<'_>) {
        if self.undecided.is_empty() && self.first_progress.is_some() {
            return;
        }
        self.chatter += u32::from(!line.message.contains("NCCL"));
        if self.chatter >= CHATTER_LINES {
            self.survive();
        }
        if !is_progress(line.message) {
            return;
        }
        let kind = ObservationKind::Started;
        self.first_progress.get_or_insert_with(|| {
            mention(line, Who::default(), Meaning::Says(kind), kind, &Fields::default())
        });
        self.progress += 1;
        if self.progress >= PROGRESS_LINES {
            self.survive();
        }
    }

    fn survive(&mut self) {
        for index in self.undecided.drain(..) {
            let outcome = &mut self.mentions[index].observation.outcome;
            *outcome = if *outcome == Outcome::Unknown { Outcome::Survived } else { *outcome };
        }
    }

    fn push(&mut self, mut mention: Mention) {
        let Observation { kind, outcome, .. } = mention.observation;
        if kind != ObservationKind::Started {
            if self.last_failure.as_ref().is_some_and(|last| mention.line() > last.0 + QUIET_LINES)
            {
                self.survive();
            }
            self.last_failure = Some((mention.line(), mention.who.clone()));
        }
        // The room that is left is for the lines that can be a cause.
        let limit =
            if kind.is_error() || kind.is_ending() { MAX_MENTIONS } else { MAX_MENTIONS / 4 * 3 };
        if self.mentions.len() >= limit {
            self.is_full = true;
            return;
        }
        let (count, slots) =
            self.repeats.entry((mention.who.clone(), mention.meaning)).or_default();
        // A warning of a lost peer is common as a job shuts down, but then it is not repeated.
        if kind == ObservationKind::PeerLost
            && outcome == Outcome::Survived
            && *count >= KEPT_REPEATS
        {
            mention.observation.outcome = Outcome::Unknown;
        }
        let slot = match slots.len() < 2 * KEPT_REPEATS {
            true => {
                slots.push(self.mentions.len());
                self.mentions.push(mention);
                self.mentions.len() - 1
            }
            false => {
                let slot = slots[KEPT_REPEATS + *count % KEPT_REPEATS];
                self.mentions[slot] = mention;
                slot
            }
        };
        *count += 1;
        // A job prints progress that it had buffered as it ends, so a timeout stands regardless.
        let may_pass = !matches!(kind, ObservationKind::Started | ObservationKind::Timeout);
        if outcome == Outcome::Unknown && may_pass && self.undecided.len() < MAX_MENTIONS {
            self.undecided.push(slot);
            (self.progress, self.chatter) = (0, 0);
        }
    }
}

fn mention(
    line: &Line<'_>,
    who: Who,
    meaning: Meaning,
    kind: ObservationKind,
    fields: &Fields<'_>,
) -> Mention {
    let quote = |text: &str| Arc::<str>::from(&text[..text.floor_char_boundary(MAX_QUOTE_BYTES)]);
    let mut observation = Observation::new(kind, quote(line.message));
    observation.line = Some(line.number);
    let repeats =
        line.message.rsplit_once("[repeated ").and_then(|(_, ray)| ray.split_once("x across"));
    observation.hidden_repeats = repeats.and_then(|(count, _)| count.parse().ok()).unwrap_or(0);
    // A fingerprint ends with figures that are each process's own.
    let call = fields.text(Field::Call).and_then(|call| call.split(", PythonGcCounts").next());
    observation.call = call.map(quote);
    Mention {
        who,
        meaning,
        observation,
        stamp: line.prefix.stamp,
        id: fields.number(Field::Id).or(line.prefix.logger),
        size: fields.number(Field::Size).filter(|_| fields.text(Field::Node).is_none()),
        bus: fields.text(Field::Bus).and_then(bus),
        peer: fields.text(Field::Peer).map(quote),
        absent: fields.text(Field::Absent).map(quote),
    }
}

/// The kernel's `0000:a1:00` is NCCL's `a1000`, which ends in the function's digit.
fn bus(text: &str) -> Option<u64> {
    let digits = u64::from_str_radix(&text.replace(':', ""), 16).ok()?;
    Some(if text.contains(':') { digits } else { digits >> 4 })
}

/// Python shows a signal as a negative code, which a launcher that exits with it turns into a byte.
/// A shell shows it as 128 more than its number.
fn ending(code: i32) -> ObservationKind {
    match code {
        -64..0 => ObservationKind::Signal(-code),
        130 | 132 | 134..=137 | 139 | 143 => ObservationKind::Signal(code - 128),
        245 | 247 | 249 | 250 => ObservationKind::Signal(256 - code),
        _ => ObservationKind::Exit(code),
    }
}

/// The numbers in a list such as `0-2, 5`.
pub fn numbers(list: &str) -> impl Iterator<Item = u32> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse::<u32>().ok()?.min(MAX_RANKS - 1))
    };
    list.split([',', ' ']).filter_map(range).flatten()
}

/// Whether a line looks like that of a program that is getting on with its work.
fn is_progress(message: &str) -> bool {
    const COUNTED: [&str; 7] = ["step", "iter", "epoch", "loss", "batch", "it/s", "s/it"];
    const FINAL: [&str; 4] = ["finished", "done", "destroy complete", "training complete"];
    let text = message[..message.floor_char_boundary(256)].to_ascii_lowercase();
    let has = |words: &[&str]| {
        let starts_word = |at: usize| !text[..at].ends_with(|c: char| c.is_ascii_alphabetic());
        words.iter().any(|word| text.match_indices(word).any(|(at, _)| starts_word(at)))
    };
    let is_launcher = text.starts_with("srun") || text.starts_with("slurm");
    !is_launcher && (has(&FINAL) || has(&COUNTED) && text.contains(|c: char| c.is_ascii_digit()))
}
