//! Writes the call log.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread::Thread;
use std::time::Duration;

use collscope_record::layout::calls::{Entry, MAX_LENGTH};
use collscope_record::layout::{FileKind, HEADER_WORDS, Header, Names, OpArgs, Wire};
use parking_lot::Mutex;

use super::disk::{self, Advice};
use super::mapped::{MappedFile, Tampering};
use crate::clock::Clock;
use crate::label::NAMES;
use crate::process::thread_id;
use crate::spin::SpinLock;

const FIRST_STEP_WORDS: usize = (64 << 10) / 8;
const STEP_WORDS: usize = (1 << 20) / 8;
const STEPS_AHEAD: usize = 2;
/// A signal handler may call `exit` on the very thread that is writing an entry.
const PATIENCE: Duration = Duration::from_secs(1);
const SHAPES: usize = 1024;

/// Where an op's start and outcome go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place(std::num::NonZeroUsize);

pub(crate) struct CallLog {
    file: File,
    /// Empty where mapping is not safe; each entry is then a system call.
    words: &'static [AtomicU64],
    writer: SpinLock<Writer>,
    /// Where the resident pages begin, until the log is closed. Locked while the file grows.
    resident: Mutex<Option<usize>>,
    /// The end of the writer's step, beyond which the background thread prepares the next ones.
    wanted: AtomicUsize,
    /// The thread that calls `prepare`.
    helper: OnceLock<Thread>,
    /// Why the log stopped, until the background thread tells the user.
    error: Mutex<Option<io::Error>>,
    mapped: Option<MappedFile>,
}

struct Writer {
    tail: usize,
    /// Entries that end at or before this word fit without growing; 0 once the log has stopped.
    reserved: usize,
    lost: u64,
    closed: bool,
    names: u16,
    shapes: u32,
    /// Recent shapes and their numbers. A miss only repeats a shape.
    recent: Box<[([u64; 7], u32); SHAPES]>,
}

impl CallLog {
    /// Starts a log in an empty file, with the identity in a record's header.
    pub fn new(file: File, mapped: bool, header: &[AtomicU64]) -> io::Result<Self> {
        disk::check_size(FIRST_STEP_WORDS)?;
        let mut words: Vec<u64> = header[..HEADER_WORDS].iter().map(Wire::get).collect();
        words[offset_of!(Header, kind) / 8] = FileKind::Calls as u64;
        words[offset_of!(Header, used) / 8] = HEADER_WORDS as u64;
        let heartbeat = words[offset_of!(Header, heartbeat) / 8];
        write_at(&file, 0, words.into_iter())?;
        // The mapping is as large as the log may ever be, which a limit on addresses cannot spare.
        let sizes = (36..=40).rev().filter(|_| mapped && !disk::addresses_are_limited());
        let map =
            |power: u32| MappedFile::new(file.try_clone().ok()?, 1 << (power - 3), heartbeat).ok();
        let mapped = sizes.into_iter().find_map(map);
        let words = mapped.as_ref().map_or(&[][..], |mapped| mapped.words);
        let (tail, recent) = (HEADER_WORDS, Box::new([([0; 7], 0); SHAPES]));
        let writer =
            Writer { tail, reserved: tail, lost: 0, closed: false, names: 0, shapes: 0, recent };
        Ok(Self {
            file,
            words,
            writer: SpinLock::new(writer),
            resident: Mutex::new(Some(0)),
            wanted: AtomicUsize::new(0),
            helper: OnceLock::new(),
            error: Mutex::default(),
            mapped,
        })
    }

    /// Logs an op before it runs.
    #[inline(always)]
    pub fn begin(
        &self,
        comm: u32,
        args: &OpArgs,
        sizes: Option<(&[usize], &[usize])>,
    ) -> Option<Place> {
        let key = [
            comm.into(),
            thread_id(),
            args.what,
            args.labels,
            args.count,
            args.stream,
            args.timeout_ms,
        ];
        let mixed = key.iter().fold(0u64, |mixed, &word| mixed.rotate_left(9) ^ word);
        let index = (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize % SHAPES;
        let mut writer = self.writer.lock();
        let shape = match &writer.recent[index] {
            (known, shape) if sizes.is_none() && known.iter().zip(&key).all(|(a, b)| a == b) => {
                Some(*shape)
            }
            _ => self.add_shape(&mut writer, &key, index, args, sizes),
        };
        let at = shape.and_then(|shape| {
            match args.op_count == args.seq && args.step | args.group == 0 {
                true => self.append(&mut writer, Entry::Op, shape, 3, [args.begin, 0, 0]),
                false => {
                    let words = [args.begin, 0, 0, args.op_count, args.step, args.group];
                    self.append(&mut writer, Entry::Op, shape, 6, words)
                }
            }
        });
        if at.is_none() {
            self.count_lost(&mut writer);
        }
        std::num::NonZeroUsize::new(at? + 2).map(Place)
    }

    /// Logs how an op ended.
    #[inline]
    pub fn end(&self, place: Place, started_or_code: u64, outcome: u64) {
        let at = place.0.get();
        match self.words.get(at..at + 2) {
            Some(words) => {
                words[0].set(started_or_code);
                words[1].publish(outcome);
            }
            None => drop(write_at(&self.file, at, [started_or_code, outcome].into_iter())),
        }
    }

    /// Logs a call that moves no data.
    pub fn event(&self, kind: Entry, subject: u32, ticks: u64, more: &[u64]) {
        let mut writer = self.writer.lock();
        let words = [ticks, thread_id()].into_iter().chain(more.iter().copied());
        if self.append(&mut writer, kind, subject, 2 + more.len(), words).is_none() {
            self.count_lost(&mut writer);
        }
    }

    pub fn anchor(&self, clock: &Clock) {
        let (ticks, unix_ns) = clock.anchor();
        if let Some(mut writer) = self.writer.try_lock_for(PATIENCE) {
            self.append(&mut writer, Entry::Anchor, 0, 2, [ticks, unix_ns]);
        }
    }

    pub fn is_mapped(&self) -> bool {
        !self.words.is_empty()
    }

    pub fn beat(&self, unix_ns: u64, period_ns: u64) {
        self.set_header(offset_of!(Header, heartbeat_period), period_ns);
        match &self.mapped {
            Some(mapped) => mapped.beat(unix_ns),
            None => self.set_header(offset_of!(Header, heartbeat), unix_ns),
        }
    }

    pub fn tampering(&self) -> Option<Tampering> {
        self.mapped.as_ref()?.inspect()
    }

    pub fn take_error(&self) -> Option<io::Error> {
        self.error.lock().take()
    }

    /// Ends the log, and gives back the room that it did not use.
    pub fn close(&self) {
        let Some(mut writer) = self.writer.try_lock_for(PATIENCE) else { return };
        (writer.reserved, writer.closed) = (0, true);
        *self.resident.lock() = None;
        self.set_header(offset_of!(Header, used), writer.tail as u64);
        self.set_header(offset_of!(Header, exited), 1);
        match &self.mapped {
            Some(mapped) => mapped.cut(writer.tail),
            None => drop(self.file.set_len(writer.tail as u64 * 8)),
        }
    }

    fn set_header(&self, offset: usize, value: u64) {
        match self.words.get(offset / 8) {
            Some(word) => word.publish(value),
            None => drop(write_at(&self.file, offset / 8, [value].into_iter())),
        }
    }

    #[cold]
    fn count_lost(&self, writer: &mut Writer) {
        if !writer.closed {
            writer.lost += 1;
            self.set_header(offset_of!(Header, calls_lost), writer.lost);
        }
    }

    #[cold]
    fn add_shape(
        &self,
        writer: &mut Writer,
        key: &[u64; 7],
        index: usize,
        args: &OpArgs,
        sizes: Option<(&[usize], &[usize])>,
    ) -> Option<u32> {
        while args.label_numbers().iter().any(|&number| number > writer.names) {
            let (text, line) = NAMES.lock().get(writer.names + 1)?;
            self.append(
                writer,
                Entry::Name,
                0,
                1 + text.len().div_ceil(8),
                Names::encode(text, line),
            )?;
            writer.names += 1;
        }
        let (send, recv) =
            sizes.filter(|(send, recv)| send.len() == recv.len()).unwrap_or_default();
        let words =
            key[1..].iter().copied().chain(send.iter().chain(recv).map(|&count| count as u64));
        self.append(writer, Entry::Shape, key[0] as u32, 6 + 2 * send.len(), words)?;
        let shape = writer.shapes;
        writer.shapes += 1;
        if sizes.is_none() {
            writer.recent[index] = (*key, shape);
        }
        Some(shape)
    }

    /// Gives the entry's offset, or `None` if the log has stopped.
    #[inline(always)]
    fn append(
        &self,
        writer: &mut Writer,
        kind: Entry,
        subject: u32,
        length: usize,
        words: impl IntoIterator<Item = u64>,
    ) -> Option<usize> {
        let (at, end) = (writer.tail, writer.tail + 1 + length);
        if end > writer.reserved || length > MAX_LENGTH {
            self.grow(writer, end)?;
        }
        let prefix = kind.prefix(length, subject);
        match self.words.get(at..end) {
            Some(room) => {
                room[1..].iter().zip(words).for_each(|(word, value)| word.set(value));
                room[0].publish(prefix);
            }
            None => self.write_entry(writer, prefix, &mut words.into_iter())?,
        }
        writer.tail = end;
        Some(at)
    }

    #[cold]
    fn write_entry(
        &self,
        writer: &mut Writer,
        prefix: u64,
        words: &mut dyn Iterator<Item = u64>,
    ) -> Option<()> {
        let written = write_at(&self.file, writer.tail, std::iter::once(prefix).chain(words));
        written.map_err(|error| self.stop(writer, error)).ok()
    }

    #[cold]
    fn grow(&self, writer: &mut Writer, end: usize) -> Option<()> {
        if writer.reserved == 0 {
            return None;
        }
        let target = end
            .next_multiple_of(writer.tail.next_power_of_two().clamp(FIRST_STEP_WORDS, STEP_WORDS));
        let too_long = end - writer.tail - 1 > MAX_LENGTH || writer.shapes > u32::MAX - (1 << 20);
        let grown = match self.is_mapped() {
            _ if too_long => Err(io::ErrorKind::FileTooLarge.into()),
            true if target > self.words.len() => Err(io::ErrorKind::FileTooLarge.into()),
            true => self.make_ready(target),
            false => disk::check_size(target),
        };
        grown.map_err(|error| self.stop(writer, error)).ok()?;
        self.wanted.store(target, Relaxed);
        self.helper.get().inspect(|helper| helper.unpark());
        self.set_header(offset_of!(Header, used), writer.tail as u64);
        writer.reserved = target;
        Some(())
    }

    fn make_ready(&self, end: usize) -> io::Result<()> {
        let Some(mapped) = self.mapped.as_ref().filter(|mapped| mapped.len() < end) else {
            return Ok(());
        };
        if !mapped.is_intact() {
            return Err(io::Error::other("its file was truncated or overwritten"));
        }
        let resident = self.resident.lock();
        let start = mapped.len();
        if resident.is_some() && start < end {
            mapped.reserve(start..end)?;
            disk::advise(&self.words[start..end], Advice::AboutToWrite);
        }
        Ok(())
    }

    /// For the background thread: gets the next pages ready, which costs more than the entries
    /// that will fill them, and lets go of the old ones. Errors are left for the writer to meet.
    pub fn prepare(&self) {
        self.helper.get_or_init(std::thread::current);
        let wanted = self.wanted.load(Relaxed);
        if !self.is_mapped() || wanted < STEP_WORDS {
            return;
        }
        let steps =
            (1..=STEPS_AHEAD).map(|steps| (wanted + steps * STEP_WORDS).min(self.words.len()));
        let _ = steps.into_iter().try_for_each(|end| self.make_ready(end));
        let behind = wanted.saturating_sub(2 * STEP_WORDS);
        if let Some(resident) = self.resident.lock().as_mut().filter(|resident| **resident < behind)
        {
            disk::advise(&self.words[*resident..behind], Advice::DoneWith);
            *resident = behind;
        }
    }

    fn stop(&self, writer: &mut Writer, error: io::Error) {
        writer.reserved = 0;
        *self.error.lock() = Some(error);
    }
}

fn write_at(file: &File, at: usize, words: impl Iterator<Item = u64>) -> io::Result<()> {
    let (mut buffer, mut filled, mut offset) = ([[0u8; 8]; HEADER_WORDS], 0, at as u64 * 8);
    for word in words {
        if filled == buffer.len() {
            file.write_all_at(buffer.as_flattened(), offset)?;
            (filled, offset) = (0, offset + size_of_val(&buffer) as u64);
        }
        buffer[filled] = word.to_le_bytes();
        filled += 1;
    }
    file.write_all_at(buffer[..filled].as_flattened(), offset)
}
