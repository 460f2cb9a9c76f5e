//! Hands each file to the first importer that knows its format, and warns of the damaged ones.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use collscope_model::Job;
use collscope_record::layout::MAGIC;
use collscope_record::reader::is_record_file;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::archive::{self, Unpacker};
use super::files::{File, Pattern, Stored};
use super::importer::{Importer, Input, Reading};
use super::open::{Allowance, Content};

/// The most files that get a warning each.
const MOST_NAMED: usize = 50;

/// An [`Importer`] of any type, with what it has read so far.
pub trait Format: Sync {
    fn looks_for(&self) -> &'static [&'static str];
    fn reads_late(&self) -> bool;
    fn detect(&self, head: &[u8]) -> bool;
    /// Keeps what the file with this index holds.
    fn read(&self, index: usize, input: Input<'_>) -> Reading<()>;
    /// Whether it takes the file for one of its own.
    fn claim_unreadable(&self, index: usize, file: &File, has_namesake: bool) -> bool;
    fn assemble(&self, files: &[File]) -> Vec<Job>;
}

struct Collecting<I: Importer> {
    importer: I,
    held: Mutex<Vec<(usize, I::Held)>>,
}

pub fn format<'a>(importer: impl Importer + 'a) -> Box<dyn Format + 'a> {
    Box::new(Collecting { importer, held: Mutex::default() })
}

impl<I: Importer> Collecting<I> {
    fn keep(&self, index: usize, held: I::Held) {
        self.held.lock().unwrap_or_else(PoisonError::into_inner).push((index, held));
    }
}

impl<I: Importer> Format for Collecting<I> {
    fn looks_for(&self) -> &'static [&'static str] {
        I::LOOKS_FOR
    }

    fn reads_late(&self) -> bool {
        I::READS_LATE
    }

    fn detect(&self, head: &[u8]) -> bool {
        self.importer.detect(head)
    }

    fn read(&self, index: usize, input: Input<'_>) -> Reading<()> {
        let Reading { held, faults } = self.importer.read(input);
        Reading { held: held.map(|held| self.keep(index, held)), faults }
    }

    fn claim_unreadable(&self, index: usize, file: &File, has_namesake: bool) -> bool {
        self.importer.unreadable(file, has_namesake).map(|held| self.keep(index, held)).is_some()
    }

    fn assemble(&self, files: &[File]) -> Vec<Job> {
        let mut held =
            std::mem::take(&mut *self.held.lock().unwrap_or_else(PoisonError::into_inner));
        if held.is_empty() {
            return Vec::new();
        }
        held.sort_by_key(|(index, _)| (&files[*index].path, *index));
        self.importer.assemble(held.into_iter().map(|(i, held)| (files[i].clone(), held)).collect())
    }
}

/// What came of one file.
#[derive(Default)]
struct Outcome {
    /// The format that holds something of it.
    format: Option<usize>,
    faults: Vec<String>,
    /// The files that were in it, if it is an archive.
    unpacked: Option<Vec<File>>,
}

/// The jobs in the files, in the order of the formats. What archives hold is added to `files`.
/// `advance` is told of the bytes that are done.
pub fn jobs(
    files: &mut Vec<File>,
    unpacker: &Unpacker,
    formats: &[Box<dyn Format + '_>],
    advance: &(dyn Fn(u64) + Sync),
    warnings: &mut Vec<String>,
) -> Vec<Job> {
    let mut outcomes: Vec<Outcome> = Vec::new();
    while outcomes.len() < files.len() {
        let done = outcomes.len();
        // The progress is that of the files that were given.
        let advance: &(dyn Fn(u64) + Sync) = if done == 0 { advance } else { &|_| {} };
        let unread = files.par_iter().enumerate().skip(done);
        outcomes.par_extend(unread.map_init(Vec::new, |buffer, (index, file)| {
            one(index, file, formats, unpacker, buffer, advance)
        }));
        for unpacked in outcomes[done..].iter_mut().filter_map(|o| o.unpacked.as_mut()) {
            files.append(unpacked);
        }
    }
    let files = &files[..];
    offer_unreadable(files, formats, &mut outcomes);

    let faulty = || files.iter().zip(&outcomes).filter(|(_, outcome)| !outcome.faults.is_empty());
    for (file, outcome) in faulty().take(MOST_NAMED) {
        warnings.push(format!("{}: {}", file.path.display(), outcome.faults.join("; ")));
    }
    if let unnamed @ 1.. = faulty().count().saturating_sub(MOST_NAMED) {
        warnings.push(format!("{unnamed} more files are damaged or were left out"));
    }
    formats.iter().flat_map(|format| format.assemble(files)).collect()
}

fn one(
    index: usize,
    file: &File,
    formats: &[Box<dyn Format + '_>],
    unpacker: &Unpacker,
    buffer: &mut Vec<u8>,
    advance: &(dyn Fn(u64) + Sync),
) -> Outcome {
    let mut left = file.bytes;
    let mut unpacked = None;
    let allowance = match &file.stored {
        Stored::Unpacked { allowance, .. } => allowance.clone(),
        _ => Allowance::default(),
    };
    let outermost = (!matches!(file.stored, Stored::Unpacked { .. })).then_some(&allowance);
    outermost.inspect(|allowance| allowance.store(file.bytes));
    let (format, reading) = match file.open() {
        Ok(inner) => {
            let counted = Counted { inner, read: 0, outermost, left: &mut left, advance };
            // Our own records are sparse and may be thousands, so no more of one is read here.
            let is_record = file.bytes > 0 && is_record_file(&counted.inner);
            let content = Content::open(
                counted.take(if is_record { MAGIC.len() as u64 } else { u64::MAX }),
                &allowance,
            );
            let format = formats.iter().position(|format| format.detect(&content.head));
            // A file that is read late is opened again by name, so it must be a plain one.
            let is_late = format.is_some_and(|at| formats[at].reads_late());
            let packing = archive::packing(file, &content, is_late);
            match format {
                _ if let Some(packing) = packing => {
                    let (files, fault) = unpacker.unpack(packing, file, content, &allowance);
                    unpacked = Some(files);
                    (None, Reading { held: None, faults: Vec::from_iter(fault) })
                }
                Some(at) => (Some(at), formats[at].read(index, Input { file, content, buffer })),
                None => (None, Reading::unrelated()),
            }
        }
        Err(error) if error.kind() == ErrorKind::NotFound => (None, Reading::unrelated()),
        Err(error) => (None, Reading::unusable(error)),
    };
    let format = reading.held.and(format);
    if format.is_some_and(|at| formats[at].reads_late()) {
        left = left.saturating_sub(late_bytes(file));
    }
    advance(left);
    Outcome { format, faults: reading.faults, unpacked }
}

/// The share of a file's progress that is left to an importer which reads it late.
pub fn late_bytes(file: &File) -> u64 {
    file.bytes.saturating_sub(super::open::HEAD_BYTES * 2)
}

/// An empty or unreadable file is unrelated, unless it is named like the ranks' files.
fn offer_unreadable(files: &[File], formats: &[Box<dyn Format + '_>], outcomes: &mut [Outcome]) {
    if outcomes.iter().all(|outcome| outcome.format.is_some()) {
        return;
    }
    let name = |file: &File| (file.path.parent().map(Path::to_owned), Pattern::of(&file.path).text);
    let read = || files.iter().zip(&*outcomes).filter_map(|(file, o)| Some((o.format?, file)));
    let names: FxHashSet<_> = read().map(|(format, file)| (format, name(file))).collect();
    let present: FxHashSet<usize> = read().map(|(format, _)| format).collect();
    for (index, (file, outcome)) in files.iter().zip(outcomes).enumerate() {
        if outcome.format.is_some() || outcome.unpacked.is_some() {
            continue;
        }
        let claimed = (0..formats.len())
            .filter(|at| present.contains(at))
            .any(|at| formats[at].claim_unreadable(index, file, names.contains(&(at, name(file)))));
        if outcome.faults.is_empty() && (claimed || file.named) {
            let why = if file.bytes == 0 { "it is empty" } else { "it holds no records" };
            outcome.faults.push(format!("left out: {why}"));
        }
    }
}

/// Reports what is read, up to the size that the file had when it was found.
struct Counted<'a> {
    inner: fs::File,
    read: u64,
    /// The allowance that this file's size earns.
    outermost: Option<&'a Allowance>,
    left: &'a mut u64,
    advance: &'a (dyn Fn(u64) + Sync),
}

impl Read for Counted<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(into)?;
        self.read += len as u64;
        self.outermost.inspect(|allowance| allowance.store(self.read));
        let counted = (len as u64).min(*self.left);
        *self.left -= counted;
        (self.advance)(counted);
        Ok(len)
    }
}
