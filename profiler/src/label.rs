//! Gives strings and call sites small numbers, so that an op stores no text.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicUsize};

use collscope_record::layout::parse_site;

use crate::spin::SpinLock;

pub(crate) const MAX_BYTES: usize = 255;
const SITES: usize = 4096;
const MAX_LABELS: usize = u16::MAX as usize - SITES;
const PROBES: usize = 16;

pub(crate) struct Names {
    /// Name `n` is at `n - 1`: its text, and its line if it is a call site.
    list: Vec<(&'static str, u32)>,
    /// All but Rust's own call sites.
    labels: BTreeMap<(&'static str, u32), u16>,
}

pub(crate) static NAMES: SpinLock<Names> =
    SpinLock::new(Names { list: Vec::new(), labels: BTreeMap::new() });

impl Names {
    /// Makes room for every call site, whose first use is on the op's path.
    pub fn reserve(&mut self) {
        let sites = self.list.len() - self.labels.len();
        self.list.reserve(SITES - sites + 1);
    }

    pub fn get(&self, number: u16) -> Option<(&'static str, u32)> {
        self.list.get(usize::from(number).checked_sub(1)?).copied()
    }

    fn add(&mut self, text: &'static str, line: u32) -> u16 {
        self.list.push((text, line));
        self.list.len() as u16
    }
}

/// The number of a name, or 0 if it is empty or there are too many.
pub(crate) fn intern(text: &str, line: u32) -> u16 {
    let mut names = NAMES.lock();
    let known: &BTreeMap<(&str, u32), u16> = &names.labels;
    if let Some(&number) = known.get(&(text, line)) {
        return number;
    }
    if text.is_empty() || names.labels.len() == MAX_LABELS {
        return 0;
    }
    let text = &*Box::leak(Box::<str>::from(text));
    let number = names.add(text, line);
    names.labels.insert((text, line), number);
    names.reserve();
    number
}

/// As much of a path's end as a name may hold.
pub(crate) fn tail(file: &str) -> &str {
    &file[file.ceil_char_boundary(file.len().saturating_sub(MAX_BYTES))..]
}

/// The name of an algorithm, or a tag. Make each once, ahead of the ops that carry it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Label(pub(crate) u16);

impl Label {
    /// Interns the text for the life of the process; equal texts give equal labels.
    ///
    /// Text beyond 255 bytes is cut. After about 60,000 different labels, further ones are empty.
    pub fn new(text: &str) -> Self {
        Self(intern(&text[..text.floor_char_boundary(MAX_BYTES)], 0))
    }

    /// Its number, for a caller in another language.
    #[doc(hidden)]
    #[inline]
    pub fn number(self) -> u16 {
        self.0
    }

    /// The one that has this number.
    #[doc(hidden)]
    #[inline]
    pub fn from_number(number: u16) -> Self {
        Self(number)
    }

    /// Its text.
    pub fn as_str(self) -> &'static str {
        NAMES.lock().get(self.0).map_or("", |(text, _)| text)
    }
}

impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Label").field(&self.as_str()).finish()
    }
}

struct Site {
    address: AtomicUsize,
    number: AtomicU16,
}

static SITE_TABLE: [Site; SITES] =
    [const { Site { address: AtomicUsize::new(0), number: AtomicU16::new(0) } }; SITES];

/// The number of a call site, or 0 if there are too many.
#[inline(always)]
pub(crate) fn site_number(location: &'static Location<'static>) -> u16 {
    let address = std::ptr::from_ref(location).addr();
    let home = address / size_of::<Location<'_>>() % SITES;
    match SITE_TABLE[home].address.load(Acquire) == address {
        true => SITE_TABLE[home].number.load(Relaxed),
        false => find_site(location, address, home),
    }
}

#[cold]
fn find_site(location: &'static Location<'static>, address: usize, home: usize) -> u16 {
    for site in (0..PROBES).map(|step| &SITE_TABLE[(home + step * step) % SITES]) {
        if site.address.load(Acquire) == 0 {
            let mut names = NAMES.lock();
            if site.address.load(Relaxed) == 0 {
                site.number.store(names.add(tail(location.file()), location.line()), Relaxed);
                site.address.store(address, Release);
            }
        }
        if site.address.load(Acquire) == address {
            return site.number.load(Relaxed);
        }
    }
    0
}

/// A call site as `file:line`, or a label.
pub(crate) fn describe(number: u16) -> Option<String> {
    let (text, line) = NAMES.lock().get(number)?;
    Some(parse_site(text, line).0.place())
}
