//! Who made a call: which line of the program, or MPI itself.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use collscope_profiler::CallSite;
use collscope_profiler::resident::LoadedFile;
use parking_lot::Mutex;

use crate::call::Call;

const ENTRIES: usize = 8192;
const PROBES: usize = 16;
/// A binding whose frame is larger than this many words is unwound on every call.
const LONGEST_HOP: usize = 512;
/// On aarch64 a saved return address may be signed in its upper bits.
const ADDRESS_BITS: usize = if cfg!(target_arch = "aarch64") { (1 << 48) - 1 } else { usize::MAX };

/// What a return address belongs to.
#[derive(Clone, Copy)]
enum Caller {
    Program(CallSite),
    /// MPI calls its own functions, as for MPI-IO. The program did not, so they are not recorded.
    Mpi,
    /// A language binding or another tool. Its own return address is this many words up the stack,
    /// or 0 if that is not known.
    Binding(usize),
}

#[derive(Default)]
struct Entry {
    address: AtomicUsize,
    caller: OnceLock<Caller>,
}

pub(crate) struct Callers {
    entries: Box<[Entry; ENTRIES]>,
    mpi: Range<usize>,
    tools: Mutex<Vec<usize>>,
}

impl Callers {
    pub fn new(mpi: Range<usize>) -> Self {
        let entries = Box::from_iter((0..ENTRIES).map(|_| Entry::default()));
        let entries = entries.try_into().unwrap_or_else(|_| unreachable!("it has that length"));
        Self { entries, mpi, tools: Mutex::default() }
    }

    /// Notes a function of another tool that stands between the program and MPI.
    pub fn add_tool(&self, function: usize) {
        self.tools.lock().push(function);
    }

    /// The program's call site, or `None` if MPI made the call.
    #[inline(always)]
    pub fn site(&self, call: Call) -> Option<CallSite> {
        match self.known(return_address(call.return_slot())) {
            Some(Caller::Program(site)) => Some(site),
            Some(Caller::Mpi) => None,
            caller => self.past_bindings(call, caller),
        }
    }

    #[inline(never)]
    fn past_bindings(&self, call: Call, mut caller: Option<Caller>) -> Option<CallSite> {
        let mut slot = call.return_slot();
        loop {
            match caller {
                Some(Caller::Program(site)) => return Some(site),
                Some(Caller::Binding(hop)) if hop != 0 => slot = slot.wrapping_add(hop),
                // Also where a binding's frame has changed its size, and a hop found no address.
                _ => return self.learn(call),
            }
            caller = self.known(return_address(slot));
        }
    }

    #[inline(always)]
    fn probe(&self, address: usize) -> impl Iterator<Item = &Entry> {
        let home = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - ENTRIES.ilog2());
        (0..PROBES).map(move |step| &self.entries[(home + step) % ENTRIES])
    }

    #[inline(always)]
    fn known(&self, address: usize) -> Option<Caller> {
        self.probe(address)
            .find(|entry| entry.address.load(Relaxed) == address)?
            .caller
            .get()
            .copied()
    }

    fn remember(&self, address: usize, caller: Caller) {
        let claim = |entry: &&Entry| {
            let before = entry.address.compare_exchange(0, address, Relaxed, Relaxed);
            before.is_ok() || before == Err(address)
        };
        self.probe(address).find(claim).map(|entry| entry.caller.set(caller));
    }

    /// Looks the caller up in the loaded files, and unwinds the stack if it is a binding.
    #[cold]
    fn learn(&self, call: Call) -> Option<CallSite> {
        let mut slot = call.return_slot();
        let mut address = return_address(slot);
        let mut module = LoadedFile::at(address);
        if module.as_ref().is_some_and(|module| self.is_mpi(module)) {
            self.remember(address, Caller::Mpi);
            return None;
        }
        if module.as_ref().is_some_and(|module| self.is_binding(module)) {
            let first = address;
            for (outer, stack) in
                backtrace().into_iter().skip_while(|frame| frame.0 != first).skip(1)
            {
                let hops =
                    (stack.saturating_sub(slot as usize) / size_of::<usize>()).min(LONGEST_HOP);
                let hop = (1..hops).rfind(|&hop| return_address(slot.wrapping_add(hop)) == outer);
                self.remember(address, Caller::Binding(hop.unwrap_or(0)));
                (address, module) = (outer, LoadedFile::at(outer));
                slot = slot.wrapping_add(hop.unwrap_or(0));
                if !module.as_ref().is_some_and(|module| self.is_binding(module)) {
                    break;
                }
            }
        }
        // Code that was made at run time is in no file.
        let in_no_file = || CallSite::new("", 0);
        let site = module.map_or_else(in_no_file, |it| CallSite::at_address(&it.place));
        self.remember(address, Caller::Program(site));
        Some(site)
    }

    fn is_mpi(&self, module: &LoadedFile) -> bool {
        // A function of MPI's that ends in a jump to another seems to have been called from here.
        let is_ours = module.addresses.contains(&(backtrace as *const () as usize));
        let components = ["mca_", "libmca_", "libompi"];
        module.addresses == self.mpi
            || is_ours
            || components.iter().any(|start| module.name().starts_with(start))
    }

    fn is_binding(&self, module: &LoadedFile) -> bool {
        let bindings = ["libmpi_", "libmpich", "libmpifort", "libmpicxx", "libcollscope"];
        bindings.iter().any(|start| module.name().starts_with(start))
            || self.tools.lock().iter().any(|function| module.addresses.contains(function))
    }
}

#[inline(always)]
fn return_address(slot: *const usize) -> usize {
    // SAFETY: the slot is in this thread's stack, within a few frames that are live.
    let word = unsafe { slot.read_volatile() };
    word & ADDRESS_BITS
}

/// The innermost return addresses, each with the stack pointer of the frame that it returns to.
fn backtrace() -> Vec<(usize, usize)> {
    type Step = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
    unsafe extern "C" {
        fn _Unwind_Backtrace(step: Step, frames: *mut c_void) -> c_int;
        fn _Unwind_GetIP(context: *mut c_void) -> usize;
        fn _Unwind_GetCFA(context: *mut c_void) -> usize;
    }
    unsafe extern "C" fn step(context: *mut c_void, frames: *mut c_void) -> c_int {
        // SAFETY: the unwinder gives a valid context, and `frames` is the list below.
        unsafe {
            let frames = &mut *frames.cast::<Vec<(usize, usize)>>();
            frames.push((_Unwind_GetIP(context), _Unwind_GetCFA(context)));
            (frames.len() == 48).into()
        }
    }
    let mut frames = Vec::<(usize, usize)>::new();
    // SAFETY: the callback gets the type that it expects.
    unsafe { _Unwind_Backtrace(step, (&raw mut frames).cast()) };
    frames
}
