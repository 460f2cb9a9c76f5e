//! The limits on what is read. All are far above real use; `docs/inputs.md` lists them.

pub use collscope_model::job::MAX_RANKS;

/// Bytes in one PyTorch dump, after decompression.
pub const MAX_DUMP_BYTES: usize = 256 << 20;
/// Entries in one PyTorch dump.
pub const MAX_ENTRIES: usize = 2_000_000;
/// Values of one PyTorch dump that are held at once.
pub const MAX_VALUES: usize = 4_000_000;
/// Levels of nesting in a pickle or in JSON.
pub const MAX_NESTING: usize = 64;
/// Frames kept of one call stack; the outermost ones are dropped.
pub const MAX_FRAMES: usize = 512;
/// Bytes kept of a name.
pub const MAX_NAME_BYTES: usize = 1024;
/// Bytes in one line of a log. Of a longer line only the end is read.
pub const MAX_LINE_BYTES: usize = 1 << 20;
/// Calls in one log file.
pub const MAX_CALLS: usize = 20_000_000;
/// Ranks of all communicators together, as the files declare them.
pub const MAX_MEMBERSHIPS: usize = 32 << 20;
/// Lines about failures that are kept of one log, after repeats are dropped.
pub const MAX_MENTIONS: usize = 200_000;
/// Bytes kept of such a line.
pub const MAX_QUOTE_BYTES: usize = 1024;
/// Archives within archives, the outermost included.
pub const MAX_ARCHIVE_DEPTH: u32 = 3;
/// Files unpacked from all archives together.
pub const MAX_UNPACKED_FILES: u64 = 200_000;
/// Bytes unpacked from all archives together.
pub const MAX_UNPACKED_BYTES: u64 = 32 << 30;
/// Bytes of memory that an xz file may ask for. zstd's own limit is the same.
pub const MAX_WINDOW_BYTES: u32 = 128 << 20;
/// How many times its size a compressed file or an archive may expand to, beyond [`FREE_EXPANSION_BYTES`].
pub const MAX_EXPANSION: u64 = 500;
/// What any such file may expand to.
pub const FREE_EXPANSION_BYTES: u64 = 64 << 20;
