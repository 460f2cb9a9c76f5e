//! Keeps the process alive when a file that it has mapped is truncated.
//!
//! The kernel answers a touch beyond a file's end with SIGBUS. Our handler then puts anonymous pages
//! in the mapping's place, and the instruction runs again. Any other SIGBUS goes to the handler that
//! was there before.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{iter, mem, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// A mapping that the handler knows. Entries are used again but never freed, so it needs no lock.
#[derive(Default)]
struct Entry {
    taken: AtomicBool,
    start: AtomicUsize,
    len: AtomicUsize,
    detached: AtomicBool,
    next: AtomicPtr<Entry>,
}

static ENTRIES: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());

fn entries() -> impl Iterator<Item = &'static Entry> {
    // SAFETY: each link is null or a leaked box, which is only ever shared.
    let follow = |link: &AtomicPtr<Entry>| unsafe { link.load(Acquire).as_ref() };
    iter::successors(follow(&ENTRIES), move |entry| follow(&entry.next))
}

impl Entry {
    fn addresses(&self) -> Range<usize> {
        let (len, start) = (self.len.load(Acquire), self.start.load(Relaxed));
        start..start + len
    }

    fn detach(&self) -> bool {
        // SAFETY: the promise that was made to `Guard::new`.
        !self.detached.swap(true, SeqCst) && unsafe { replace_pages(self.addresses()) }
    }
}

/// Protects one mapping for as long as it lives.
pub(super) struct Guard(&'static Entry);

impl Guard {
    /// # Safety
    /// The addresses are a mapping that outlives the guard, and whose words may turn to zeros.
    pub unsafe fn new(addresses: Range<usize>) -> Self {
        let entry = entries().find(|entry| !entry.taken.swap(true, Acquire)).unwrap_or_else(|| {
            let entry = &*Box::leak(Box::new(Entry { taken: true.into(), ..Entry::default() }));
            ENTRIES.update(AcqRel, Acquire, |first| {
                entry.next.store(first, Relaxed);
                ptr::from_ref(entry).cast_mut()
            });
            entry
        });
        entry.detached.store(false, Relaxed);
        entry.start.store(addresses.start, Relaxed);
        entry.len.store(addresses.len(), Release);
        // The first call may look it up, which a handler must not do.
        rustix::param::page_size();
        keep_handler_first();
        Self(entry)
    }

    /// Parts the mapping from its file, unless it is parted already. It then reads as zeros.
    pub fn detach(&self) {
        self.0.detach();
    }

    pub fn is_detached(&self) -> bool {
        self.0.detached.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.len.store(0, Release);
        self.0.taken.store(false, Release);
    }
}

/// Whether this thread blocks SIGBUS, as in a program that takes its signals with `sigwait`. The
/// kernel then ends the process at a fault, whatever the handler.
pub(crate) fn is_blocked() -> bool {
    // SAFETY: zeros are a valid set, and the call only writes to it.
    unsafe {
        let mut blocked: libc::sigset_t = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut blocked);
        libc::sigismember(&blocked, libc::SIGBUS) == 1
    }
}

/// Puts anonymous zeros at these addresses, and says whether that worked.
///
/// # Safety
/// They are whole pages of a mapping of ours, whose contents may be lost.
pub(super) unsafe fn replace_pages(addresses: Range<usize>) -> bool {
    let (start, access) = (addresses.start as *mut c_void, ProtFlags::READ | ProtFlags::WRITE);
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: the caller's promise.
    unsafe { mmap_anonymous(start, addresses.len(), access, flags) }.is_ok()
}

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// A handler that came after ours may pass signals on to it. So each time that we go first again,
/// it is with another function, or the two would call each other for ever.
const HANDLERS: [Handler; 8] = [
    handle::<0>,
    handle::<1>,
    handle::<2>,
    handle::<3>,
    handle::<4>,
    handle::<5>,
    handle::<6>,
    handle::<7>,
];

/// For each of them once it is installed: its address, and the action that it took the place of.
static INSTALLED: [OnceLock<(usize, libc::sigaction)>; HANDLERS.len()] =
    [const { OnceLock::new() }; HANDLERS.len()];

/// Installs our handler, unless it is the current one. Open MPI, UCX and Python's `faulthandler`
/// install theirs at any time, so the watchdog calls this again and again.
pub(super) fn keep_handler_first() {
    // SAFETY: zeros are a valid action, and the call only writes to it.
    let current = unsafe {
        let mut current: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut current);
        current
    };
    if INSTALLED.iter().filter_map(OnceLock::get).any(|ours| ours.0 == current.sa_sigaction) {
        return;
    }
    let _no_fork = crate::process::delay_forks();
    let Some((place, handler)) = INSTALLED.iter().zip(HANDLERS).find(|it| it.0.get().is_none())
    else {
        return;
    };
    let mut ours = current;
    ours.sa_sigaction = place.get_or_init(|| (handler as usize, current)).0;
    ours.sa_flags = (current.sa_flags | libc::SA_SIGINFO | libc::SA_ONSTACK) & !libc::SA_RESETHAND;
    // SAFETY: the handler has the type that the flags announce, and makes only system calls.
    unsafe { libc::sigaction(libc::SIGBUS, &ours, ptr::null_mut()) };
}

unsafe extern "C" fn handle<const NTH: usize>(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: the kernel's `info` is valid, and has an address if it has this code.
    let fault = unsafe {
        info.as_ref().filter(|info| info.si_code == libc::BUS_ADRERR).map(|info| info.si_addr())
    };
    if fault.is_some_and(|address| repair(address.addr())) {
        return;
    }
    let Some((_, earlier)) = INSTALLED[NTH].get() else { return };
    // SAFETY: the earlier handler is called as its flags say, with the kernel's arguments.
    unsafe {
        let was_sent = info.as_ref().is_none_or(|info| info.si_code <= 0);
        match earlier.sa_sigaction {
            libc::SIG_IGN if was_sent => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            handler => {
                if earlier.sa_flags & libc::SA_RESETHAND != 0 {
                    libc::signal(signal, libc::SIG_DFL);
                }
                if earlier.sa_flags & libc::SA_SIGINFO != 0 {
                    mem::transmute::<usize, Handler>(handler)(signal, info, context);
                } else {
                    mem::transmute::<usize, unsafe extern "C" fn(c_int)>(handler)(signal);
                }
            }
        }
    }
}

/// Says whether the address is in one of our mappings, and can be touched now.
fn repair(address: usize) -> bool {
    let Some(entry) = entries().find(|entry| entry.addresses().contains(&address)) else {
        return false;
    };
    // Another thread may be replacing the mapping, or the kernel may refuse so many pages at once.
    let page = rustix::param::page_size();
    let start = address / page * page;
    // SAFETY: the promise that was made to `Guard::new`.
    entry.detach() || unsafe { replace_pages(start..start + page) }
}
