//! Call sites: how they are named, and the totals of each.

use std::sync::atomic::AtomicU64;

use collscope_model::OpKind;
use collscope_model::job::{CodeAddress, Frame};

use super::Overlay;

/// The first blocks, which lie in the communicator's section.
pub(super) const SITE_HEADS: usize = 128;
/// The line of a name that is an address.
const ADDRESS: u32 = u32::MAX;

/// The totals of one call site, kind and algorithm on one communicator.
#[repr(C)]
pub struct SiteBlock {
    /// See [`SiteBlock::key`]; 0 while the block is unused.
    pub key: AtomicU64,
    /// The offset of the next block with the same head.
    pub next: AtomicU64,
    /// The ops begun.
    pub ops: AtomicU64,
    /// How many of them were timed.
    pub timed: AtomicU64,
    /// Their running times, in nanoseconds.
    pub running: AtomicU64,
    reserved: [AtomicU64; 3],
}

// SAFETY: `repr(C)`, and atomic words alone.
unsafe impl Overlay for SiteBlock {}

impl SiteBlock {
    /// `site | algorithm << 16 | kind << 32`.
    #[inline]
    pub fn key(site: u16, algo: u16, kind: OpKind) -> u64 {
        u64::from(site) | u64::from(algo) << 16 | u64::from(kind.code()) << 32
    }

    /// The arguments of [`SiteBlock::key`] again.
    pub fn parse_key(key: u64) -> (u16, u16, OpKind) {
        let kind = OpKind::from_code((key >> 32) as u8).unwrap_or(OpKind::Other);
        (key as u16, (key >> 16) as u16, kind)
    }

    /// Which of the first blocks this one hangs from.
    #[inline]
    pub fn head(site: u16, kind: OpKind) -> usize {
        (usize::from(site) + 37 * usize::from(kind.code())) % SITE_HEADS
    }
}

/// The text and line of a [name](super::Names) for a place in the source.
pub fn name_source_line(file: &str, line: u32, function: Option<&str>) -> (String, u32) {
    let text = function.map_or_else(|| file.to_owned(), |function| format!("{file}\0{function}"));
    (text, line.min(ADDRESS - 1))
}

/// The text and line of a [name](super::Names) for an address.
pub fn name_address(address: &CodeAddress) -> (String, u32) {
    let CodeAddress { module, build_id, offset } = address;
    (format!("{module}\0{build_id}\0{offset:x}"), ADDRESS)
}

/// The call site that a name stands for, and its address if it is one.
pub fn parse_site(text: &str, line: u32) -> (Frame, Option<CodeAddress>) {
    let mut parts = text.split('\0');
    let (file, second) = (parts.next().unwrap_or_default().into(), parts.next().map(Into::into));
    match parts.next().and_then(|offset| u64::from_str_radix(offset, 16).ok()) {
        Some(offset) if line == ADDRESS => {
            let address =
                CodeAddress { module: file, build_id: second.unwrap_or_default(), offset };
            (address.frame(), Some(address))
        }
        _ => (Frame { function: second, file, line }, None),
    }
}
