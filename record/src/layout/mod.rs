//! The layout of record files, shared by their writer and their readers.
//!
//! A file is an array of little-endian 64-bit words: a [`Header`], then sections. Other processes
//! read it while it is written, so every word is an atomic. Offsets count words from the start of
//! the file, and 0 means none.
//!
//! ```text
//! Header | kind, length | body ... | kind, length | body ... | 0
//! ```

pub mod calls;
mod comm;
mod header;
mod history;
mod links;
mod names;
mod ring;
mod rows;
mod samples;
mod sites;
mod stacks;
mod words;

pub use comm::{CommHeader, CommView, OP_WORDS, OpArgs, OpSlot, Position, comm_flags};
pub use header::{Anchors, FileKind, HEADER_WORDS, Header, MAGIC, TickScale, VERSION};
pub use history::{MarkWords, Marks};
pub use links::{LinkBlock, LinkKey, LinkTable};
pub use names::Names;
pub use ring::{Cursor, Ending, Polled, Slot, SlotCopy, State};
pub use rows::{
    BUCKET_PAGE_WORDS, LatencyBlock, ROW_TABLE_WORDS, RowBlock, bucket_floor, bucket_of, row_index,
};
pub use samples::{PhaseTicks, SampleRing, SampleWords};
pub use sites::{SiteBlock, name_address, name_source_line, parse_site};
pub use stacks::{LastWords, SavedStack, SiteName, StackKind, StackSection};
pub use words::{Image, Overlay, Text, Wire, Word, optional};

#[cfg(target_endian = "big")]
compile_error!("record files are little-endian");

/// What a section holds. Readers skip kinds that they do not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Section {
    /// Nothing; it aligns the next section.
    Padding = 1,
    /// [`Anchors`].
    Anchors = 2,
    /// [`Names`].
    Names = 3,
    /// [`SampleRing`].
    Samples = 4,
    /// A communicator: [`CommView`].
    Comm = 5,
    /// A row, a call site's totals, a latency block or a page of buckets, reached by its offset.
    Block = 6,
    /// [`StackSection`].
    Stacks = 10,
    /// [`LastWords`].
    LastWords = 11,
    /// [`Marks`].
    History = 12,
    /// [`LinkTable`].
    Links = 13,
}

impl Section {
    /// The word that precedes a body of this many words.
    pub const fn prefix(self, words: usize) -> u64 {
        self as u64 | (words as u64) << 16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sizes_of_version_1_do_not_change() {
        let sizes = [Header::WORDS, CommHeader::WORDS, OpSlot::WORDS, RowBlock::WORDS];
        assert_eq!(sizes, [128, 104, 16, 8]);
        assert_eq!([LatencyBlock::WORDS, Anchors::WORDS, SampleRing::ENTRY_WORDS], [52, 515, 24]);
    }
}
