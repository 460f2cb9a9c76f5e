//! What a format implements in order to be read.

use std::fmt::Display;
use std::io::{ErrorKind, Read};

use collscope_model::Job;

use super::files::File;
use super::limits::MAX_DUMP_BYTES;
use super::open::{Content, describe};

/// Reads one format. A new one is added to the list in [`super::load`].
pub trait Importer: Sync {
    /// What one file holds.
    type Held: Send;

    /// The files that it reads and how to get them, for a user who has given none.
    const LOOKS_FOR: &'static [&'static str];

    /// `assemble` reads the files, and reports its own progress.
    const READS_LATE: bool = false;

    /// Whether a file that begins with these bytes is of this format. They are decompressed, and
    /// text is UTF-8.
    fn detect(&self, head: &[u8]) -> bool;

    /// Reads one file, as far as it is whole. Several threads call this at once.
    fn read(&self, input: Input<'_>) -> Reading<Self::Held>;

    /// What stands for a file that nothing could be read from, if its name shows that it is one
    /// rank's. That rank lived to write it, so it must not pass for one that left no file.
    /// `has_namesake`: a file of this format lies beside it, with a name that differs in numbers.
    fn unreadable(&self, _file: &File, _has_namesake: bool) -> Option<Self::Held> {
        None
    }

    /// Makes a job of each run, and of each kind of record that the files hold, the kind that
    /// tells the most first. The files are in the order of their paths, and there is at least one.
    fn assemble(&self, files: Vec<(File, Self::Held)>) -> Vec<Job>;
}

/// An open file.
pub struct Input<'a> {
    pub file: &'a File,
    pub content: Content<'a>,
    /// Scratch space, which the thread keeps from file to file.
    pub buffer: &'a mut Vec<u8>,
}

impl<'a> Input<'a> {
    /// All the bytes, for a format that is not read as a stream, and why they cannot be trusted,
    /// if so.
    pub fn whole(self) -> Result<(&'a [u8], Option<String>), String> {
        let Self { file, content, buffer } = self;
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
        let broken = broken.filter(|error| error.kind() != ErrorKind::UnexpectedEof);
        Ok((buffer, broken.as_ref().map(describe)))
    }
}

/// What came of reading one file. With neither part, the file is unrelated to the job.
pub struct Reading<T> {
    pub held: Option<T>,
    /// What is wrong with the file. Each is shown after its path.
    pub faults: Vec<String>,
}

impl<T> Reading<T> {
    pub fn of(held: T, faults: impl IntoIterator<Item = String>) -> Self {
        Self { held: Some(held), faults: faults.into_iter().collect() }
    }

    pub fn unrelated() -> Self {
        Self { held: None, faults: Vec::new() }
    }

    /// Its format is known, but none of it can be used.
    pub fn unusable(why: impl Display) -> Self {
        Self { held: None, faults: vec![format!("left out: {why}")] }
    }
}
