//! Opens one file as words.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

use crate::layout::{FileKind, HEADER_WORDS, Header, Image, MAGIC, Overlay, VERSION, Wire};

/// The largest record that is read into memory.
const MAX_BYTES: u64 = 16 << 30;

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

/// A record, snapshot or dump.
pub(super) enum RecordFile {
    /// Its writer may be at work, and only a mapping lets a slot be checked after it is read.
    Mapped(MmapRaw),
    Copied(Vec<AtomicU64>),
}

impl RecordFile {
    pub fn open(path: &Path) -> Result<Self, RecordError> {
        let file = File::open(path)?;
        let (header, kind) = HeaderCopy::read(&file)?;
        let length = file.metadata()?.len();
        if kind == FileKind::Mapped && !is_unsafe_to_map(&file) {
            let map = MmapOptions::new().len(length as usize).map_raw_read_only(&file)?;
            if map.len() >= HEADER_WORDS * 8 {
                return Ok(Self::Mapped(map));
            }
        }
        let used = header.get().used.get().saturating_mul(8).max(HEADER_WORDS as u64 * 8);
        if used.min(length) > MAX_BYTES {
            return Err(RecordError::Damaged("it claims more than 16 GiB"));
        }
        let mut words = Vec::with_capacity(used.min(length) as usize / 8);
        let (mut reader, mut chunk) = (file.take(used), Vec::new());
        while reader.by_ref().take(1 << 16).read_to_end(&mut chunk)? > 0 {
            words
                .extend(chunk.as_chunks().0.iter().map(|&w| AtomicU64::new(u64::from_le_bytes(w))));
            chunk.clear();
        }
        if words.len() < HEADER_WORDS {
            return Err(RecordError::Damaged("it ends inside its header"));
        }
        Ok(Self::Copied(words))
    }

    pub fn image(&self) -> Image<'_> {
        let words = match self {
            // SAFETY: the mapping is page-aligned and lives as long as `self`. Its writer uses
            // atomics too, and readers make only relaxed loads, which read-only memory allows.
            Self::Mapped(map) => unsafe {
                std::slice::from_raw_parts(map.as_ptr().cast(), map.len() / 8)
            },
            Self::Copied(words) => words.as_slice(),
        };
        Image::new(words).expect("checked when it was opened")
    }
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
    // SAFETY: all zeros is a valid `statfs`, and the call only writes to it.
    let (status, stat) = unsafe {
        let mut stat: libc::statfs = std::mem::zeroed();
        (libc::fstatfs(file.as_raw_fd(), &mut stat), stat)
    };
    status != 0 || MAGICS.contains(&(stat.f_type as u32))
}
