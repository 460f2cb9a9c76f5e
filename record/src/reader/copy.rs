//! Writes a snapshot or dump of a live record.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;

use zerocopy::IntoBytes;

use crate::layout::{
    CommHeader, CommView, FileKind, HEADER_WORDS, Header, Image, Names, OpSlot, Overlay,
    SampleRing, Section, SiteBlock, StackSection, Wire, comm_flags,
};

const PAGE_WORDS: usize = 512;

/// Copies a record that may be changing into an empty file, leaving out torn slots.
/// Empty pages become holes.
pub fn write_copy(
    image: Image<'_>,
    kind: FileKind,
    beat_ns: u64,
    most_samples: usize,
    file: &File,
) -> io::Result<()> {
    let taken = super::unix_now_ns();
    // Names and blocks are written before what refers to them, so they are copied after it.
    let mut copied = Vec::new();
    let mut buffer = Vec::new();
    for (at, body) in image.sections(Section::Comm) {
        copy_comm(body, &mut buffer);
        write_words(file, at, &buffer)?;
        copied.push(at..at + body.len());
    }
    for (at, body) in image.sections(Section::Samples) {
        buffer.resize(body.len(), 0);
        SampleRing::new(body).inspect(|ring| ring.copy_to(&mut buffer, most_samples));
        write_words(file, at, &buffer)?;
        copied.push(at..at + body.len());
    }
    for (at, body) in image.sections(Section::Names) {
        copy_words(Names(body).used(), &mut buffer);
        // A name that came meanwhile was not copied.
        let length = buffer.len() as u64;
        buffer.first_mut().into_iter().for_each(|used| *used = length - 1);
        write_words(file, at, &buffer)?;
        copied.push(at..at + body.len());
    }
    for (at, body) in image.sections(Section::Stacks) {
        copy_words(StackSection::new(body).map_or(body, StackSection::used), &mut buffer);
        write_words(file, at, &buffer)?;
        copied.push(at..at + body.len());
    }
    let used = (image.header().used.observe() as usize).min(image.words().len());
    copied.sort_unstable_by_key(|range| range.start);
    copied.push(used..used);
    let mut at = HEADER_WORDS;
    for range in copied {
        copy_words(&image.words()[at.min(range.start)..range.start], &mut buffer);
        write_words(file, at, &buffer)?;
        at = range.end;
    }

    copy_words(&image.words()[..HEADER_WORDS], &mut buffer);
    for (offset, value) in [
        (offset_of!(Header, kind), kind as u64),
        (offset_of!(Header, used), used as u64),
        (offset_of!(Header, taken), taken),
        (offset_of!(Header, heartbeat), taken),
        (offset_of!(Header, heartbeat_period), beat_ns),
    ] {
        buffer[offset / 8] = value;
    }
    write_words(file, 0, &buffer)?;
    file.set_len(used as u64 * 8)
}

fn copy_words(words: &[AtomicU64], out: &mut Vec<u64>) {
    out.clear();
    out.extend(words.iter().map(Wire::observe));
}

fn copy_comm(body: &[AtomicU64], out: &mut Vec<u64>) {
    let serial = CommHeader::over(body).map_or(0, |header| header.serial.observe());
    out.clear();
    out.resize(body.len(), 0);
    let Some(view) = CommView::new(body).filter(|_| serial != 0) else { return };
    let copy = |out: &mut [u64], range: std::ops::Range<usize>| {
        range.for_each(|index| out[index] = body[index].observe());
    };
    // What counts ops comes before the ops, so that it never tells of one that the copy lacks.
    let ring_end = CommHeader::WORDS + view.slots.len() * OpSlot::WORDS;
    let p2p_end = ring_end + crate::layout::ROW_TABLE_WORDS + view.p2p.len();
    copy(out, 0..CommHeader::WORDS);
    copy(out, ring_end..p2p_end);
    for op in view.read_ops(usize::MAX) {
        let index = (op.state.ticket() - 1) as usize % view.slots.len();
        let slot = &mut out[CommHeader::WORDS + index * OpSlot::WORDS..];
        slot.iter_mut().zip(op.words()).for_each(|(word, value)| *word = value);
        out[offset_of!(CommHeader, position.head) / 8] = op.state.ticket();
    }
    // Words that were never written may be a hole, and on tmpfs it takes room to read one.
    let sizes = (view.header.position.peer_words.observe() as usize).min(view.peer_sizes.len());
    let members = p2p_end + view.peer_sizes.len();
    let sites = members + view.members.len();
    copy(out, p2p_end..p2p_end + sizes);
    if view.header.flags.get() & comm_flags::HAS_MEMBERS != 0 {
        copy(out, members..sites);
    }
    copy(out, sites..sites + view.sites.len() * SiteBlock::WORDS);
    out[offset_of!(CommHeader, position.peer_words) / 8] =
        view.header.position.peer_words.observe();
    if view.header.serial.observe() != serial {
        out.fill(0);
    }
}

fn write_words(file: &File, mut at: usize, words: &[u64]) -> io::Result<()> {
    let pages: Vec<bool> =
        words.chunks(PAGE_WORDS).map(|page| page.iter().any(|&w| w != 0)).collect();
    let mut rest = words;
    for run in pages.chunk_by(|a, b| a == b) {
        let (now, later) = rest.split_at((run.len() * PAGE_WORDS).min(rest.len()));
        if run[0] {
            file.write_all_at(now.as_bytes(), at as u64 * 8)?;
        }
        (at, rest) = (at + now.len(), later);
    }
    Ok(())
}
