//! Tells each file's format by its content, and reads it.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use rustc_hash::FxHashSet;

use super::files::{File, Pattern};
use super::limits::MAX_DUMP_BYTES;
use super::open::{Content, describe};
use super::plain::pickle::is_pickle;
use super::torch::{self, Dump, Encoding};

/// The most files that get a warning each.
const MOST_NAMED: usize = 50;

/// What a file turned out to hold.
#[derive(Default)]
enum Held {
    #[default]
    Unrelated,
    /// Its format is known, but none of it can be used.
    Nothing,
    Dump(Box<Dump>),
}

/// What came of reading one file.
#[derive(Default)]
pub struct Outcome {
    held: Held,
    /// What is wrong with the file.
    faults: Vec<String>,
}

impl Outcome {
    fn unusable(why: impl std::fmt::Display) -> Self {
        Self { held: Held::Nothing, faults: vec![format!("left out: {why}")] }
    }
}

/// What all the files hold, by format.
#[derive(Default)]
pub struct Found {
    pub dumps: Vec<Dump>,
}

/// Reads one file. `buffer` is scratch space, and `advance` is told of every byte of the file.
pub fn file(
    file: &File,
    shared: &torch::Shared,
    buffer: &mut Vec<u8>,
    advance: &(dyn Fn(u64) + Sync),
) -> Outcome {
    let mut left = file.bytes;
    let outcome = match fs::File::open(&file.path) {
        Ok(inner) => {
            let counted = Counted { inner, left: &mut left, advance };
            content(Content::open(counted, file.bytes), file, shared, buffer)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Outcome::default(),
        Err(error) => Outcome::unusable(error),
    };
    advance(left);
    outcome
}

fn content(content: Content, file: &File, shared: &torch::Shared, buffer: &mut Vec<u8>) -> Outcome {
    let head = &content.head[..];
    let encoding = match head.trim_ascii_start() {
        _ if is_pickle(head) => Some(Encoding::Pickle),
        [b'{' | b'[', ..] => Some(Encoding::Json),
        _ => None,
    };
    if let Some(encoding) = encoding.filter(|&encoding| torch::has_dump_keys(head, encoding)) {
        return dump(content, encoding, file, shared, buffer);
    }
    Outcome::default()
}

fn dump(
    content: Content,
    encoding: Encoding,
    file: &File,
    shared: &torch::Shared,
    buffer: &mut Vec<u8>,
) -> Outcome {
    let limit = MAX_DUMP_BYTES as u64;
    let mut broken = None;
    buffer.clear();
    if file.bytes <= limit {
        buffer.reserve(file.bytes as usize + 1);
        broken = content.into_reader().take(limit + 1).read_to_end(buffer).err();
    }
    if file.bytes.max(buffer.len() as u64) > limit {
        *buffer = Vec::new();
        return Outcome::unusable(format!(
            "it is beyond the limit of {} MiB for a dump",
            limit >> 20
        ));
    }
    let mut dump = torch::read(buffer, encoding, file, shared);
    if let Some(error) = broken.filter(|error| error.kind() != ErrorKind::UnexpectedEof) {
        // A failed checksum puts every byte in doubt.
        dump.discard(describe(&error));
    }
    let faults = dump.fault.iter().map(|fault| {
        format!("damaged PyTorch dump: {fault}; {} of its ops were read", dump.ops.len())
    });
    Outcome { faults: faults.collect(), held: Held::Dump(Box::new(dump)) }
}

/// Sorts what the files hold by format, and warns of the damaged ones.
pub fn sort(files: &[File], outcomes: Vec<Outcome>, warnings: &mut Vec<String>) -> Found {
    // An empty or unreadable file is unrelated, unless it is named like the dumps beside it.
    let kin = |file: &File| (file.path.parent().map(Path::to_owned), Pattern::of(&file.path).text);
    let per_rank = files.iter().zip(&outcomes).filter(|(_, o)| matches!(o.held, Held::Dump(_)));
    let families: FxHashSet<_> = per_rank.map(|(file, _)| kin(file)).collect();

    let mut found = Found::default();
    let mut faults = Vec::new();
    for (file, mut outcome) in files.iter().zip(outcomes) {
        match outcome.held {
            Held::Unrelated if file.named || families.contains(&kin(file)) => {
                let why = if file.bytes == 0 { "it is empty" } else { "it holds no records" };
                outcome.faults.push(format!("left out: {why}"));
            }
            Held::Unrelated | Held::Nothing => {}
            Held::Dump(dump) => found.dumps.push(*dump),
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
