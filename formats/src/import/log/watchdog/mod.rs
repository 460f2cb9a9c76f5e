//! The lines that PyTorch's NCCL watchdog prints when an op times out.

mod assemble;
mod nccl2;
mod pairing;
mod runs;

use std::sync::Arc;

use collscope_model::job::{Call, Frame};

pub use runs::jobs;

use super::scan::{after, decimal, decimal_after, launcher_label, torch_rank};
use crate::import::calls::index;
use crate::import::limits::{MAX_FRAMES, MAX_NAME_BYTES};
use crate::import::torch;

const WORK: &str = "WorkNCCL(";
const SOURCE: &str = "ProcessGroupNCCL";
const HEADER: &str = "ProcessGroupNCCL.cpp";
const STACK: &str = "Stack trace of the failed collective:";

/// Who printed a line, as far as its prefixes say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Speaker {
    /// From `[rank15]:`.
    pub global: Option<u32>,
    /// The launcher's task number, which may be a node's.
    pub label: Option<u32>,
    pub host: Option<Arc<str>>,
    pub pid: Option<u32>,
}

/// `[PG ID 4 PG GUID 20(mesh_tp) Rank 1]`, or one of its older forms.
#[derive(Clone, Debug, PartialEq)]
pub struct Tag {
    pub id: Arc<str>,
    pub desc: Option<Arc<str>>,
    pub rank: u32,
}

/// An op that a line describes.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub call: Call,
    /// From `[Rank 1]`: a place in some group.
    pub rank: Option<u32>,
    /// The size of its group, where the op's two sizes show that.
    pub group_size: Option<u32>,
    pub ran_ms: Option<u64>,
    /// The communicator's error, if it did not simply time out.
    pub error: Option<Arc<str>>,
}

/// What one line says.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub speaker: Speaker,
    /// Seconds into the year, on the speaker's clock.
    pub stamp: Option<u64>,
    pub tag: Option<Tag>,
    /// The number of the op that failed, from 1.
    pub failed: Option<u64>,
    /// The op that failed. nccl2 says neither its number nor what it was.
    pub work: Option<Box<Work>>,
    /// The numbers of the last op enqueued and the last completed.
    pub status: Option<(u64, u64)>,
}

/// Collects the reports of one log.
#[derive(Default)]
pub struct Reader {
    pub reports: Vec<Report>,
    /// The report whose stack is being printed, and the frames so far.
    stack: Option<(usize, Vec<Frame>)>,
}

/// Whether the line may end in the middle of a message that matters.
pub fn is_unfinished(line: &str) -> bool {
    if !line.contains(SOURCE) && !line.contains(WORK) || line.contains(nccl2::MARK) {
        return false;
    }
    let Some(start) = line.rfind(HEADER).or_else(|| line.find(WORK)) else {
        return true;
    };
    let message = &line[start..];
    if let Some(work) = after(message, WORK) {
        return !["before timing out", "blocking wait", "exception"]
            .iter()
            .any(|end| work.contains(end));
    }
    status(message).is_none() && !message.contains(STACK)
}

impl Reader {
    pub fn wants_frames(&self) -> bool {
        self.stack.is_some()
    }

    /// Reads a line. Returns false if it holds a message that could not be parsed.
    pub fn line(&mut self, line: &str) -> bool {
        if self.stack.is_some() && self.frame(line) {
            return true;
        }
        if line.contains(nccl2::MARK) {
            self.reports.extend(nccl2::reports(line));
            return true;
        }
        if ![SOURCE, WORK, "enqueued"].iter().any(|mark| line.contains(mark)) {
            return true;
        }
        // Two processes' messages may share a line.
        let mut starts: Vec<usize> = line.match_indices(HEADER).map(|(at, _)| at).skip(1).collect();
        let mut from = 0;
        for start in &mut starts {
            let header = line[from..*start].rfind('[').map_or(*start, |at| from + at);
            let prefix = line[from..header].rfind("[rank").map(|at| from + at);
            (from, *start) = (*start, prefix.filter(|at| header - at < 16).unwrap_or(header));
        }
        let (mut parsed, mut from) = (true, 0);
        for end in starts.into_iter().chain([line.len()]) {
            parsed &= self.message(&line[from..end]);
            from = end;
        }
        parsed
    }

    fn message(&mut self, text: &str) -> bool {
        let anchors = [WORK, "ast enqueued", STACK];
        let Some(anchor) = anchors.iter().filter_map(|anchor| text.find(anchor)).min() else {
            return !text.contains("Watchdog caught collective operation timeout")
                || !text.contains(HEADER);
        };
        let (before, message) = text.split_at(anchor);
        let speaker = speaker(before);
        if message.starts_with(STACK) {
            let mut recent = self.reports.iter().enumerate().rev().take(4096);
            let owner =
                recent.find(|(_, report)| report.work.is_some() && report.speaker == speaker);
            self.stack = owner.map(|(index, _)| (index, Vec::new()));
            return true;
        }
        let mut report = Report {
            speaker,
            stamp: stamp(before),
            tag: tag(before),
            failed: None,
            work: None,
            status: None,
        };
        if let Some(fields) = message.strip_prefix(WORK) {
            let failed = before.contains("timeout")
                || fields.contains("timed out")
                || fields.contains("exception");
            let Some((number, work)) = work(before, fields).filter(|_| failed) else {
                // Before PyTorch 1.11 ops had no number. `console` reads those lines.
                return !failed || fields.starts_with("OpType=");
            };
            (report.failed, report.work) = (Some(number), Some(Box::new(work)));
        } else {
            report.status = status(message);
            let keys = ["at NCCL work:", "at work:", "sequence id:"];
            let failed = keys.iter().find_map(|key| decimal_after(before, key));
            report.failed = failed.and_then(|number| u64::try_from(number).ok());
            if report.status.is_none() || report.tag.is_none() && report.speaker.global.is_none() {
                return !before.contains(HEADER);
            }
        }
        self.reports.push(report);
        true
    }

    /// Takes a line such as `#2 main from train.py:692`. Returns whether it was one.
    fn frame(&mut self, line: &str) -> bool {
        let Some((owner, frames)) = &mut self.stack else { return false };
        let frame = after(line, "#").and_then(decimal).and_then(|(depth, rest)| {
            let (function, place) = rest.split_once(" from ")?;
            let (file, line) = place.rsplit_once(':')?;
            let line = u32::try_from(decimal(line)?.0).ok()?;
            let frame = Frame { function: Some(short(function.trim())), file: short(file), line };
            (depth as usize == frames.len() && frames.len() < MAX_FRAMES).then_some(frame)
        });
        let Some(frame) = frame else {
            self.stack = None;
            return false;
        };
        frames.push(frame);
        if let Some(work) = &mut self.reports[*owner].work {
            work.call.stack = Some(frames[..].into());
        }
        true
    }
}

fn short(text: &str) -> Arc<str> {
    text[..text.floor_char_boundary(MAX_NAME_BYTES)].into()
}

fn speaker(before: &str) -> Speaker {
    let ray = after(before, " pid=").and_then(decimal);
    let address = ray.and_then(|(_, rest)| rest.strip_prefix(", ip=")?.split(')').next());
    // pdsh, which DeepSpeed uses, puts `host: ` before each line.
    let first_word = before.split_once(": ").map(|(word, _)| word).filter(|word| {
        let is_name = word.bytes().all(|c| c.is_ascii_alphanumeric() || b".-".contains(&c));
        is_name && word.contains(|c: char| c.is_ascii_digit()) && word.parse::<u64>().is_err()
    });
    Speaker {
        global: torch_rank(before),
        label: launcher_label(before),
        host: address.or(first_word).map(short),
        pid: ray.and_then(|(pid, _)| u32::try_from(pid).ok()),
    }
}

/// From `[E1206 18:44:12.715 ProcessGroupNCCL.cpp:607]`. Fractions of a second are unreliable.
fn stamp(before: &str) -> Option<u64> {
    let (_, header) = before[..before.rfind(".cpp:")?].rsplit_once('[')?;
    let (date, time) = decimal(header.get(1..)?)?;
    let mut parts = time.split(':').map(|part| u8::try_from(decimal(part)?.0).ok());
    let (month, day) = (u64::try_from(date / 100 % 100).ok()?, u64::try_from(date % 100).ok()?);
    let [hour, minute, second] = [(); 3].map(|()| parts.next().flatten().map(u64::from));
    Some((((month * 31 + day) * 24 + hour?) * 60 + minute?) * 60 + second?)
}

fn tag(before: &str) -> Option<Tag> {
    let (tag, _) = before.rsplit_once("[PG ")?.1.split_once(']')?;
    let (group, rank) = tag.rsplit_once("Rank")?;
    let (id, desc) = match after(group, "GUID").unwrap_or(group).split_once('(') {
        Some((id, desc)) => (id, desc.trim_end().strip_suffix(')')),
        None => (after(group, "GUID").unwrap_or(group), None),
    };
    let desc = desc.filter(|desc| !matches!(*desc, "" | "undefined")).map(short);
    Some(Tag { id: short(id.trim()), desc, rank: index(decimal(rank)?.0)? })
}

fn work(before: &str, fields: &str) -> Option<(u64, Work)> {
    let number = |key| decimal_after(fields, key).and_then(|number| u64::try_from(number).ok());
    let (name, _) = after(fields, "OpType=")?.split_once(',')?;
    let (input, output) = (number("NumelIn="), number("NumelOut="));
    let name = short(name).to_ascii_lowercase();
    let mut call = torch::call::call(&name, input.as_slice(), output.as_slice());
    // The sizes of a batch are unset.
    if name == "coalesced" {
        call.count = None;
    }
    call.timeout_ms = Some(number("Timeout(ms)=")?);
    let rank = before.rsplit_once("[Rank").and_then(|(_, rank)| index(decimal(rank)?.0));
    let error = after(fields, "async exception:").map(|error| short(error.trim()));
    let group_size = match &name[..] {
        "_allgather_base" => shares(output, input),
        "_reduce_scatter_base" => shares(input, output),
        _ => None,
    };
    Some((number("SeqNum=")?, Work { call, rank, group_size, ran_ms: number("ran for"), error }))
}

/// How many ranks' shares make up the whole.
fn shares(whole: Option<u64>, share: Option<u64>) -> Option<u32> {
    let (whole, share) = whole.zip(share)?;
    let ranks = whole.checked_div(share).filter(|_| whole.is_multiple_of(share))?;
    index(ranks.try_into().ok()?)
}

/// The last op enqueued and the last completed. PyTorch prints -1 for none, at times unsigned.
fn status(message: &str) -> Option<(u64, u64)> {
    let number = |key| {
        let value = after(after(message, key)?, "work:")?.trim_start();
        let never = value.starts_with("18446744073709551615");
        if never { Some(0) } else { decimal(value).map(|(number, _)| number.max(0) as u64) }
    };
    number("enqueued").zip(number("completed"))
}
