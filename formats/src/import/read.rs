//! Tells each file's format by its content, and reads it.

use std::fmt::Display;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use collscope_model::job::Source;
use collscope_record::reader::is_record;
use rustc_hash::FxHashMap;

use super::calls::Process;
use super::files::{File, Pattern};
use super::limits::MAX_DUMP_BYTES;
use super::log::watchdog::Report;
use super::open::{Content, describe};
use super::plain::pickle::is_pickle;
use super::torch::{self, Dump, Encoding};
use super::{log, rccl};

/// The most files that get a warning each.
const MOST_NAMED: usize = 50;

/// What a file turned out to hold.
#[derive(Default)]
enum Held {
    #[default]
    Unrelated,
    /// Its format is known, but none of it can be used.
    Nothing,
    /// One of collscope's own files, which are read together later.
    Record {
        unread: u64,
    },
    Dump(Box<Dump>),
    Rccl(Box<Process>),
    Log(Vec<Process>, Vec<Report>),
}

/// What came of reading one file.
#[derive(Default)]
pub struct Outcome {
    held: Held,
    /// What is wrong with the file.
    faults: Vec<String>,
}

impl Outcome {
    fn unusable(why: impl Display) -> Self {
        Self { held: Held::Nothing, faults: vec![format!("left out: {why}")] }
    }
}

/// What all the files hold, by format.
#[derive(Default)]
pub struct Found {
    /// Their `bytes` are those still to be read.
    pub records: Vec<File>,
    pub dumps: Vec<Dump>,
    pub rccl: Vec<Process>,
    pub nccl: Vec<Process>,
    pub watchdog: Vec<(File, Vec<Report>)>,
}

/// Reads one file. `buffer` is scratch space, and `advance` is told of the bytes that are done.
pub fn file(
    file: &File,
    shared: &torch::Shared,
    buffer: &mut Vec<u8>,
    advance: &(dyn Fn(u64) + Sync),
) -> Outcome {
    let mut left = file.bytes;
    let mut outcome = match fs::File::open(&file.path) {
        Ok(inner) => {
            let counted = Counted { inner, left: &mut left, advance };
            content(Content::open(counted, file.bytes), file, shared, buffer)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Outcome::default(),
        Err(error) => Outcome::unusable(error),
    };
    match &mut outcome.held {
        Held::Record { unread } => *unread = left,
        _ => advance(left),
    }
    outcome
}

fn content(content: Content, file: &File, shared: &torch::Shared, buffer: &mut Vec<u8>) -> Outcome {
    let head = &content.head[..];
    let encoding = match head.trim_ascii_start() {
        _ if is_pickle(head) => Some(Encoding::Pickle),
        [b'{' | b'[', ..] => Some(Encoding::Json),
        _ => None,
    };
    let rccl = if is_record(head) {
        // A snapshot is written under this name, and renamed once it is whole.
        if !file.named && file.path.extension().is_some_and(|end| end == "tmp") {
            return Outcome { held: Held::Nothing, faults: Vec::new() };
        }
        return match content.compressed {
            true => Outcome::unusable("collscope maps its own files, so decompress it first"),
            false => Outcome { held: Held::Record { unread: 0 }, faults: Vec::new() },
        };
    } else if rccl::binary::is_record(head) {
        rccl::binary::read(content.into_reader(), file)
    } else if let Some(encoding) = encoding.filter(|&kind| torch::has_dump_keys(head, kind)) {
        return dump(content, encoding, file, shared, buffer).unwrap_or_else(Outcome::unusable);
    } else if rccl::text::is_text(head) {
        rccl::text::read(content.into_reader(), file)
    } else if rccl::text::is_json(head) {
        match read_whole(content, file, buffer) {
            Ok(None) => rccl::text::read_json(buffer, file),
            Ok(Some(why)) | Err(why) => return Outcome::unusable(why),
        }
    } else if is_text(head) {
        let log::Log { processes, reports, faults } = log::read(content.into_reader(), file);
        let unrelated = processes.is_empty() && reports.is_empty() && faults.is_empty();
        let held = if unrelated { Held::Unrelated } else { Held::Log(processes, reports) };
        return Outcome { held, faults };
    } else {
        return Outcome::default();
    };
    let faults = rccl.fault.map(|fault| {
        format!("damaged RCCL log: {fault}; {} of its calls were read", rccl.process.records.len())
    });
    Outcome { held: Held::Rccl(Box::new(rccl.process)), faults: Vec::from_iter(faults) }
}

/// A log on a network file system may have holes, so a few NULs do not make a file binary.
fn is_text(head: &[u8]) -> bool {
    !head.contains(&0) || memchr::memmem::find(head, b"NCCL").is_some()
}

/// Reads a file into `buffer`. Returns why its bytes cannot be trusted, if so.
fn read_whole(
    content: Content,
    file: &File,
    buffer: &mut Vec<u8>,
) -> Result<Option<String>, String> {
    let limit = MAX_DUMP_BYTES as u64;
    let mut broken = None;
    buffer.clear();
    if file.bytes <= limit {
        buffer.reserve(file.bytes as usize + 1);
        broken = content.into_reader().take(limit + 1).read_to_end(buffer).err();
    }
    if file.bytes.max(buffer.len() as u64) > limit {
        *buffer = Vec::new();
        return Err(format!("it is beyond the limit of {} MiB for a dump", limit >> 20));
    }
    // What comes before a cut is sound, but a failed checksum puts every byte in doubt.
    Ok(broken.filter(|error| error.kind() != ErrorKind::UnexpectedEof).as_ref().map(describe))
}

fn dump(
    content: Content,
    encoding: Encoding,
    file: &File,
    shared: &torch::Shared,
    buffer: &mut Vec<u8>,
) -> Result<Outcome, String> {
    let untrusted = read_whole(content, file, buffer)?;
    let mut dump = torch::read(buffer, encoding, file, shared);
    if let Some(why) = untrusted {
        dump.discard(why);
    }
    let faults = dump.fault.iter().map(|fault| {
        format!("damaged PyTorch dump: {fault}; {} of its ops were read", dump.ops.len())
    });
    Ok(Outcome { faults: faults.collect(), held: Held::Dump(Box::new(dump)) })
}

/// Sorts what the files hold by format, and warns of the damaged ones.
pub fn sort(files: &[File], outcomes: Vec<Outcome>, warnings: &mut Vec<String>) -> Found {
    // An empty or unreadable file is unrelated, unless it is named like the ranks' files beside it.
    let kin = |file: &File| (file.path.parent().map(Path::to_owned), Pattern::of(&file.path).text);
    let family = |(file, outcome): (&File, &Outcome)| match outcome.held {
        Held::Dump(_) => Some((kin(file), Source::TorchDump)),
        Held::Rccl(_) => Some((kin(file), Source::RcclLog)),
        _ => None,
    };
    let families: FxHashMap<_, _> = files.iter().zip(&outcomes).filter_map(family).collect();
    let is_ours = |file: &File| {
        let ends = [".record", ".dump", ".calls"];
        ends.iter().any(|end| file.path.to_string_lossy().ends_with(end))
    };
    let has_ours = outcomes.iter().any(|outcome| matches!(outcome.held, Held::Record { .. }));

    let mut found = Found::default();
    let mut faults = Vec::new();
    for (file, mut outcome) in files.iter().zip(outcomes) {
        let unreadable = matches!(outcome.held, Held::Unrelated | Held::Nothing);
        let family = unreadable.then(|| families.get(&kin(file))).flatten();
        if family == Some(&Source::TorchDump) {
            // Its rank lived to write it, so it must not pass for one that left no dump.
            found.dumps.push(Dump::unreadable(file));
        }
        match outcome.held {
            Held::Unrelated => {
                if file.named || family.is_some() || has_ours && is_ours(file) {
                    let why = if file.bytes == 0 { "it is empty" } else { "it holds no records" };
                    outcome.faults.push(format!("left out: {why}"));
                }
            }
            Held::Nothing => {}
            Held::Record { unread } => found.records.push(File { bytes: unread, ..file.clone() }),
            Held::Dump(dump) => found.dumps.push(*dump),
            Held::Rccl(process) => found.rccl.push(*process),
            Held::Log(processes, reports) => {
                found.nccl.extend(processes);
                found.watchdog.extend((!reports.is_empty()).then(|| (file.clone(), reports)));
            }
        }
        if !outcome.faults.is_empty() {
            faults.push(format!("{}: {}", file.path.display(), outcome.faults.join("; ")));
        }
    }
    let unnamed = faults.len().saturating_sub(MOST_NAMED);
    warnings.extend(faults.into_iter().take(MOST_NAMED));
    if unnamed > 0 {
        warnings.push(format!("{unnamed} more files are damaged or were left out"));
    }
    found
}

/// Reports what is read, up to the size that the file had when it was found.
struct Counted<'a> {
    inner: fs::File,
    left: &'a mut u64,
    advance: &'a (dyn Fn(u64) + Sync),
}

impl Read for Counted<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(into)?;
        let counted = (len as u64).min(*self.left);
        *self.left -= counted;
        (self.advance)(counted);
        Ok(len)
    }
}
