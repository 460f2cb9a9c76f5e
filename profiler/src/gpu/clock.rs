//! Puts a GPU's times on the host's clock.
//!
//! The two clocks drift apart by tens of microseconds a second, and the time between two events is
//! a 32-bit float. So each time is measured from a recent anchor: something that the GPU did on a
//! stream of our own, while we watched for it to happen.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::GpuError;
use super::driver::{Event, Kernel, Mapped, Stream};
use super::log::between;

const REFRESH: Duration = Duration::from_millis(100);
/// An anchor's error is taken to grow by one part in this many of its age.
const DRIFT: u32 = 10_000;
/// How long to watch for a new anchor. A busy GPU can take longer; the old one then serves on.
const PATIENCE: Duration = Duration::from_micros(500);
/// The same when the old one is more than `STALE` old.
const STALE_PATIENCE: Duration = Duration::from_millis(50);
const STALE: Duration = Duration::from_secs(1);

/// Something that the GPU can do at a time that both clocks can tell.
trait Probe {
    fn issue(&self, stream: Stream) -> Result<(), GpuError>;
    fn happened(&self) -> Result<bool, GpuError>;
    /// By the GPU's clock. Both have happened.
    fn ns_after(&self, earlier: &Self) -> Result<i64, GpuError>;
}

impl Probe for Event {
    fn issue(&self, stream: Stream) -> Result<(), GpuError> {
        self.record(stream)
    }

    fn happened(&self) -> Result<bool, GpuError> {
        self.is_done()
    }

    fn ns_after(&self, earlier: &Self) -> Result<i64, GpuError> {
        self.ns_since(earlier)
    }
}

/// A kernel's reading of the GPU's clock.
struct Reading {
    kernel: Kernel,
    time: Mapped<AtomicU64>,
}

impl Probe for Reading {
    fn issue(&self, stream: Stream) -> Result<(), GpuError> {
        self.time.store(0, Relaxed);
        // SAFETY: the kernel takes the address of a word.
        unsafe { self.kernel.launch(stream, (1, 1), &self.time.address_of(&*self.time)) }
    }

    fn happened(&self) -> Result<bool, GpuError> {
        Ok(self.time.load(Acquire) != 0)
    }

    fn ns_after(&self, earlier: &Self) -> Result<i64, GpuError> {
        Ok(between(earlier.time.load(Relaxed), self.time.load(Relaxed)))
    }
}

struct Anchor<P> {
    probe: P,
    /// When `probe` happened, and the most by which that is off.
    at: Option<(Instant, Duration)>,
    next: P,
    /// Whether `next` has been issued.
    awaited: bool,
    tried: Option<Instant>,
}

impl<P: Probe> Anchor<P> {
    fn new(mut make: impl FnMut() -> Result<P, GpuError>) -> Result<Self, GpuError> {
        Ok(Self { probe: make()?, at: None, next: make()?, awaited: false, tried: None })
    }

    /// The best anchor to be had now.
    fn get(&mut self, stream: Stream) -> Option<(&P, Instant)> {
        if self.tried.is_none_or(|tried| tried.elapsed() > REFRESH) {
            // The collector reports a broken device; here it only means no better anchor.
            let _ = self.refresh(stream);
            self.tried = Some(Instant::now());
        }
        Some((&self.probe, self.at?.0))
    }

    fn refresh(&mut self, stream: Stream) -> Result<(), GpuError> {
        // One that happened while we were not watching is of no use.
        let mut not_yet = Instant::now();
        if !self.awaited || self.next.happened()? {
            self.next.issue(stream)?;
        }
        self.awaited = true;
        let fresh = self.at.is_some_and(|(at, _)| at.elapsed() < STALE);
        let deadline = not_yet + if fresh { PATIENCE } else { STALE_PATIENCE };
        loop {
            let now = Instant::now();
            if self.next.happened()? {
                break;
            } else if now > deadline {
                return Ok(());
            }
            not_yet = now;
            thread::yield_now();
        }
        self.awaited = false;
        let error = not_yet.elapsed() / 2;
        let seen = not_yet + error;
        // On a busy host a new anchor is coarse, but it may still show the old one to be worse.
        let is_worse = |(at, old_error): (Instant, Duration)| {
            let foreseen = self.next.ns_after(&self.probe).ok().and_then(|ns| shifted(at, ns));
            let off = foreseen.map(|foreseen| (foreseen - seen).max(seen - foreseen));
            error < old_error + at.elapsed() / DRIFT || off.is_none_or(|off| off > 2 * error)
        };
        if self.at.is_none_or(is_worse) {
            std::mem::swap(&mut self.probe, &mut self.next);
            self.at = Some((seen, error));
        }
        Ok(())
    }
}

pub(super) struct Clock {
    stream: Stream,
    events: Anchor<Event>,
    stamps: Anchor<Reading>,
}

impl Clock {
    pub fn new(stream: Stream, kernel: Kernel) -> Result<Self, GpuError> {
        // SAFETY: it is an atomic integer.
        let reading = || Ok(Reading { kernel, time: unsafe { Mapped::new()? } });
        let (mut events, mut stamps) = (Anchor::new(Event::timed)?, Anchor::new(reading)?);
        // Later, the GPU may be too busy to give a first anchor when one is needed.
        events.refresh(stream)?;
        stamps.refresh(stream)?;
        Ok(Self { stream, events, stamps })
    }

    /// When a finished event happened.
    pub fn of_event(&mut self, event: &Event) -> Option<Instant> {
        let (anchor, at) = self.events.get(self.stream)?;
        shifted(at, event.ns_since(anchor).ok()?)
    }

    /// When the GPU's clock read `stamp`.
    pub fn of_stamp(&mut self, stamp: u64) -> Option<Instant> {
        let (anchor, at) = self.stamps.get(self.stream)?;
        shifted(at, between(anchor.time.load(Relaxed), stamp))
    }
}

fn shifted(at: Instant, ns: i64) -> Option<Instant> {
    let by = Duration::from_nanos(ns.unsigned_abs());
    if ns < 0 { at.checked_sub(by) } else { at.checked_add(by) }
}
