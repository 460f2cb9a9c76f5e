//! Opens one file as words.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{Advice as Access, SeekFrom, fadvise, seek};
use rustix::io::Errno;

use super::scratch::Scratch;
use crate::layout::{
    CommHeader, CommView, FileKind, HEADER_WORDS, Header, Image, MAGIC, Overlay, Section,
    StackSection, VERSION, Wire,
};

/// The largest record that is read into memory.
const MAX_BYTES: u64 = 16 << 30;
const TMPFS: u32 = 0x0102_1994;
/// The least that is read at a time, in words.
const PAGE_WORDS: usize = 512;

/// Why a file cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A later release wrote it.
    #[error("it has format version {0}, and this release reads up to {VERSION}; use a newer one")]
    Version(u64),
    /// It is not whole.
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    /// It says two things that cannot both be true.
    #[error("it is corrupt, and none of its ops is believed: {0}")]
    Inconsistent(&'static str),
}

/// Opens a record without the kernel's reading ahead, which would fill memory with its holes.
pub(super) fn open_for_seeking(path: &Path) -> io::Result<File> {
    File::open(path).inspect(|file| _ = fadvise(file, 0, None, Access::Random))
}

/// Whether a file that begins with these bytes is one of ours.
pub fn is_record(first_bytes: &[u8]) -> bool {
    first_bytes.starts_with(&MAGIC)
}

/// Whether an open file is one of ours. It reads no more than its first page from the disk.
pub fn is_record_file(file: &File) -> bool {
    let mut magic = [0; MAGIC.len()];
    let _ = fadvise(file, 0, None, Access::Random);
    let is_ours = file.read_exact_at(&mut magic, 0).is_ok() && is_record(&magic);
    if !is_ours {
        let _ = fadvise(file, 0, None, Access::Normal);
    }
    is_ours
}

/// A file's header, read without mapping it.
pub(super) struct HeaderCopy([AtomicU64; HEADER_WORDS]);

impl HeaderCopy {
    pub fn read(file: &File) -> Result<(Self, FileKind), RecordError> {
        let mut bytes = [0; HEADER_WORDS * 8];
        file.read_exact_at(&mut bytes, 0).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => RecordError::Damaged("it ends inside its header"),
            _ => error.into(),
        })?;
        let words = bytes.as_chunks().0;
        let copy = Self(std::array::from_fn(|index| u64::from_le_bytes(words[index]).into()));
        let header = copy.get();
        if header.magic.get().to_le_bytes() != MAGIC {
            return Err(RecordError::Damaged("it does not begin as a collscope file does"));
        }
        if !(1..=VERSION).contains(&header.version.get()) {
            return Err(RecordError::Version(header.version.get()));
        }
        let kind = FileKind::from_code(header.kind.get());
        Ok((copy, kind.ok_or(RecordError::Damaged("its kind is unknown"))?))
    }

    pub fn get(&self) -> &Header {
        Header::over(&self.0).expect("it has a header's size")
    }
}

/// A record, snapshot or dump. Most of one is rings and tables that a reader may not need, so
/// those must be [fetched](Self::fetch) before they are looked at.
pub(super) enum RecordFile {
    /// A live record is mapped: only that lets a slot be checked after it is read.
    Mapped(MmapRaw),
    Copied(File, Scratch),
}

impl RecordFile {
    pub fn open(path: &Path) -> Result<Self, RecordError> {
        let file = open_for_seeking(path)?;
        let (header, kind) = HeaderCopy::read(&file)?;
        Self::with_header(file, &header, kind)
    }

    pub fn with_header(
        file: File,
        header: &HeaderCopy,
        kind: FileKind,
    ) -> Result<Self, RecordError> {
        let length = file.metadata()?.len();
        if length < HEADER_WORDS as u64 * 8 {
            return Err(RecordError::Damaged("it ends inside its header"));
        }
        if kind == FileKind::Mapped && !is_unsafe_to_map(&file) && holes_are_readable(&file, length)
        {
            let words = MmapOptions::new().len(length as usize).map_raw_read_only(&file)?;
            // Reading ahead would fill memory with the holes.
            let _ = words.advise(Advice::Random);
            return Ok(Self::Mapped(words));
        }
        let used = header.get().used.get().saturating_mul(8).clamp(HEADER_WORDS as u64 * 8, length);
        if used > MAX_BYTES {
            return Err(RecordError::Damaged("it claims more than 16 GiB"));
        }
        let record = Self::Copied(file, Scratch::new(used as usize / 8)?);
        record.copy_outline()?;
        Ok(record)
    }

    /// Copies all but the samples, the history, the stacks, and the communicators' rings and tables.
    fn copy_outline(&self) -> io::Result<()> {
        let words = self.image().words();
        let mut copied = 0;
        let mut need = |range: Range<usize>| {
            if range.end <= copied {
                return Ok(());
            }
            let from = range.start.max(copied);
            copied = range.end.next_multiple_of(PAGE_WORDS).min(words.len());
            self.copy(from..copied)
        };
        need(0..HEADER_WORDS)?;
        let mut at = HEADER_WORDS;
        while at < words.len() {
            need(at..at + 1)?;
            let prefix = words[at].get();
            let (start, end) = (at + 1, at + 1 + (prefix >> 16) as usize);
            let Some(body) = words.get(start..end).filter(|_| prefix != 0) else { break };
            if prefix as u16 == Section::Comm as u16 {
                need(start..end.min(start + CommHeader::WORDS))?;
            } else if prefix as u16 == Section::Names as u16 {
                need(start..end.min(start + 1))?;
                let used = body.first().map_or(0, Wire::get) as usize;
                need(start..end.min((start + 1).saturating_add(used)))?;
            } else if prefix as u16 == Section::Stacks as u16 {
                need(start..end.min(start + StackSection::HEAD_WORDS))?;
            } else if ![Section::Samples, Section::History, Section::Links]
                .map(|kind| kind as u16)
                .contains(&(prefix as u16))
            {
                need(start..start + body.len())?;
            }
            at = end;
        }
        Ok(())
    }

    /// Makes a part of the image readable.
    pub fn fetch<T>(&self, part: &[T]) -> io::Result<()> {
        if part.is_empty() {
            return Ok(());
        }
        let start = (part.as_ptr().addr() - self.words().as_ptr().addr()) / 8;
        self.copy(start..start + size_of_val(part) / 8)
    }

    /// Makes the latest slots of a ring readable.
    pub fn fetch_latest(&self, view: &CommView<'_>, most: usize) -> io::Result<()> {
        view.latest_slots(most).into_iter().try_for_each(|slots| self.fetch(slots))
    }

    /// Copies a range but for its holes, which are most of a table.
    fn copy(&self, range: Range<usize>) -> io::Result<()> {
        let Self::Copied(file, scratch) = self else { return Ok(()) };
        if range.len() <= 4 * PAGE_WORDS {
            return scratch.read(file, range);
        }
        let (mut at, end) = (range.start as u64 * 8, range.end as u64 * 8);
        while at < end {
            let data = match seek(file, SeekFrom::Data(at)) {
                Ok(data) if data < end => data,
                Ok(_) | Err(Errno::NXIO) => break,
                Err(_) => at,
            };
            at = seek(file, SeekFrom::Hole(data)).map_or(end, |hole| hole.clamp(data + 1, end));
            scratch.read(file, data as usize / 8..at.div_ceil(8) as usize)?;
        }
        Ok(())
    }

    fn words(&self) -> &[AtomicU64] {
        match self {
            // SAFETY: the mapping is page-aligned and lives as long as `self`. A file's writer uses
            // atomics too, and readers make only relaxed loads, which read-only memory allows.
            Self::Mapped(map) => unsafe {
                std::slice::from_raw_parts(map.as_ptr().cast(), map.len() / 8)
            },
            Self::Copied(_, scratch) => scratch.words(),
        }
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self, Self::Mapped(_))
    }

    pub fn image(&self) -> Image<'_> {
        Image::new(self.words()).expect("checked when it was opened")
    }
}

/// On tmpfs, reading a hole of a mapping takes room, and raises SIGBUS if there is none.
fn holes_are_readable(file: &File, length: u64) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|system| {
        system.f_type as u32 != TMPFS
            || system.f_blocks == 0
            || system.f_bavail.saturating_mul(system.f_bsize as u64) >= length
    })
}

/// Whether the file is on tmpfs.
pub fn is_in_memory(file: &File) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type as u32 == TMPFS)
}

/// Whether the file is where a write to a mapping can fail, which ends the process with SIGBUS: on
/// a network file system, or on one that cannot reserve blocks.
pub fn is_unsafe_to_map(file: &File) -> bool {
    const MAGICS: [u32; 18] = [
        0x6969,      // NFS
        0x517b,      // SMB
        0xff53_4d42, // CIFS
        0xfe53_4d42, // SMB2
        0x0bd0_0bd0, // Lustre
        0x4750_4653, // GPFS
        0x00c3_6400, // Ceph
        0x6573_5546, // FUSE
        0x0102_1997, // 9p
        0x1983_0326, // BeeGFS
        0x1803_1977, // WekaFS
        0xaad7_aaea, // PanFS
        0x5346_414f, // OpenAFS
        0x6b41_4653, // kAFS
        0x7461_636f, // OCFS2
        0x0116_1970, // GFS2
        0x2003_0528, // OrangeFS
        0x2fc1_2fc1, // ZFS
    ];
    rustix::fs::fstatfs(file).ok().is_none_or(|system| MAGICS.contains(&(system.f_type as u32)))
}
