//! A second profiler plugin beside ours, since NCCL loads only one.
//!
//! It has its own mask, contexts and handles, and gets just the events that NCCL would send it.
//! NCCL keeps one handle for an event. Where only one plugin returned a handle, that is the one: a
//! pointer has no tag, so it is the second plugin's. Otherwise NCCL gets the number of a pair.

use std::collections::VecDeque;
use std::ffi::{CStr, CString, c_int, c_void};
use std::hash::BuildHasher;
use std::sync::atomic::AtomicI32;
use std::sync::{LazyLock, Once};

use collscope_record::layout::LinkKey;
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::descriptor::{self, Descriptor, DescriptorCopy};
use crate::handle::{Handle, SERIAL_MASK, Tag};
use crate::handler;
use crate::interface::{InitArguments, InitV4, InitV5, NAME, Plugin, StartEvent};
use crate::release::Mask;

/// NCCL names a parent after its stop. A pair is kept until this many more have been made, and for
/// as long as its op is in flight or its graph may be replayed.
const PAIRS_KEPT: usize = 1 << 14;
/// NCCL has this many steps of one proxy op under way at most.
const STEPS: u32 = 8;

/// The second plugin may keep the address and change it at any time, as it may with NCCL's.
static ITS_MASK: AtomicI32 = AtomicI32::new(0);
static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy)]
struct Second {
    library: *mut c_void,
    version: u8,
    /// In v4 its `init` is of another type.
    plugin: &'static Plugin<InitV5>,
    nccl_mask: Mask,
}

// SAFETY: a library's handle and functions may be used on any thread.
unsafe impl Send for Second {}

/// Our handle and the second plugin's.
#[derive(Clone, Copy)]
struct Both {
    ours: Handle,
    its: Handle,
}

struct Pair {
    both: Both,
    context: Handle,
    /// Children may name it after its stop.
    is_parent: bool,
}

#[derive(Default)]
struct State {
    second: Option<Second>,
    /// The communicators that keep it loaded.
    users: usize,
    our_mask: u64,
    /// What we last made NCCL's mask.
    joint_mask: u64,
    contexts: FxHashMap<Handle, Both>,
    pairs: FxHashMap<Handle, Pair>,
    oldest_first: VecDeque<Handle>,
    made: u64,
}

impl Second {
    /// Looks for it as NCCL would.
    fn load(name: &str, newest: u8, nccl_mask: Mask) -> Result<Self, String> {
        let open = |name: String| {
            let name = CString::new(name).map_err(|error| error.to_string())?;
            // SAFETY: the user asked for this library to be run in the process.
            let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
            if !library.is_null() {
                return Ok(library);
            }
            // SAFETY: after a failure `dlerror` gives a C string.
            Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned())
        };
        let short = |error| open(format!("libnccl-profiler-{name}.so")).map_err(|_| error);
        let library = open(name.to_owned()).or_else(short)?;
        let found = (4..=newest).rev().find_map(|version| {
            let symbol = CString::new(format!("ncclProfiler_v{version}")).ok()?;
            // SAFETY: a symbol of this name is NCCL's `ncclProfiler_t`. It is not used once the
            // library is closed.
            let plugin =
                unsafe { libc::dlsym(library, symbol.as_ptr()).cast::<Plugin<_>>().as_ref() };
            Some(Self { library, version, plugin: plugin?, nccl_mask })
        });
        match found {
            Some(second) if second.plugin.name() != NAME => Ok(second),
            _ => {
                // SAFETY: nothing of it is kept.
                unsafe { libc::dlclose(library) };
                let lacks = format!("it has none of the profiler ABIs v4 to v{newest}");
                Err(if found.is_some() { "it is collscope itself".to_owned() } else { lacks })
            }
        }
    }

    /// The types of event that its ABI has.
    fn known_events(&self) -> u64 {
        [0xff, 0xfff, 0x7fff, 0xffff][usize::from(self.version) - 4]
    }

    /// Its context, unless it failed.
    ///
    /// # Safety
    /// The arguments are NCCL's.
    unsafe fn init(&self, arguments: &InitArguments) -> Option<Handle> {
        let &InitArguments { id, name, nodes, size, rank, log } = arguments;
        let (mut context, mask) = (Handle::NULL, ITS_MASK.as_ptr());
        // SAFETY: this is the type of `init` in its version.
        let result = unsafe {
            if self.version == 4 {
                let init = std::mem::transmute::<InitV5, InitV4>(self.plugin.init);
                init(&mut context, mask, name, id, nodes, size, rank, log)
            } else {
                (self.plugin.init)(&mut context, id, mask, name, nodes, size, rank, log)
            }
        };
        (result == 0).then_some(context)
    }
}

impl State {
    /// Passes a change of the second plugin's mask on to NCCL, and gives the mask that holds for
    /// that plugin. An operator's mask overrides both plugins'.
    fn its_mask(&mut self, second: &Second) -> u64 {
        let (nccl, its) = (second.nccl_mask.get(), Mask(&ITS_MASK).get() & second.known_events());
        if nccl != self.joint_mask {
            return nccl;
        }
        if self.joint_mask != self.our_mask | its {
            self.joint_mask = self.our_mask | its;
            second.nccl_mask.set(self.joint_mask);
        }
        its
    }

    /// With PXN the context is another process's, of a communicator that this one is in too.
    fn context(&self, context: Handle) -> Both {
        self.contexts.get(&context).copied().unwrap_or_else(|| {
            let local = self.contexts.iter().find(|(known, _)| known.number() == context.number());
            let its = local.map_or(context, |(_, both)| both.its);
            Both { ours: context.with_tag(Tag::Context), its }
        })
    }

    fn split(&self, handle: Handle) -> Both {
        let none = Both { ours: Handle::NULL, its: Handle::NULL };
        if handle.is_pointer() {
            Both { its: handle, ..none }
        } else if handle.is(Tag::Pair) {
            self.pairs.get(&handle).map_or(none, |pair| pair.both)
        } else {
            Both { ours: handle, ..none }
        }
    }

    /// The handle of a pair, by 36 bits of a number. It says of its op what our own handle does.
    fn pair_handle(number: u64, pair: &Pair) -> Handle {
        let handle = Handle::new(Tag::Pair, (number >> 24) as usize, 0, number & SERIAL_MASK);
        handle.describing(pair.both.ours.facts())
    }

    fn forget_old_pairs(&mut self) {
        for _ in 0..self.oldest_first.len().saturating_sub(PAIRS_KEPT).min(2) {
            let Some(oldest) = self.oldest_first.pop_front() else { return };
            if self.pairs.get(&oldest).is_some_and(|pair| handler::is_in_flight(pair.both.ours)) {
                self.oldest_first.push_back(oldest);
            } else {
                self.pairs.remove(&oldest);
            }
        }
    }

    fn release(&mut self) {
        self.users -= 1;
        if let Some(second) = self.second.take_if(|_| self.users == 0) {
            *self = Self { made: self.made, ..Self::default() };
            // SAFETY: NCCL too unloads a plugin with the last communicator.
            unsafe { libc::dlclose(second.library) };
        }
    }
}

/// Tells the second plugin of a new communicator, and gives the context for NCCL to keep.
///
/// # Safety
/// The arguments are those of NCCL's `init` of this version.
pub(crate) unsafe fn open(
    name: &str,
    version: u8,
    arguments: &InitArguments,
    (ours, our_mask): (Handle, u64),
    nccl_mask: Mask,
) -> Option<Handle> {
    let mut state = STATE.lock();
    let loaded = state.second.map_or_else(|| Second::load(name, version, nccl_mask), Ok);
    let second = loaded.inspect_err(|error| warn_once(name, error)).ok()?;
    (state.second, state.users) = (Some(second), state.users + 1);
    drop(state);
    // SAFETY: as the caller promises.
    let its = unsafe { second.init(arguments) };
    let mut state = STATE.lock();
    (state.our_mask, state.joint_mask) = (our_mask, nccl_mask.get());
    state.its_mask(&second);
    let Some(its) = its else {
        warn_once(name, "its init failed");
        state.release();
        return None;
    };
    state.made += 1;
    let unprofiled =
        Handle::new(Tag::Context, state.made as usize, 0, LinkKey::short_id(arguments.id));
    let context =
        if ours.is(Tag::Context) { ours } else { unprofiled }.with_tag(Tag::SharedContext);
    state.contexts.insert(context, Both { ours, its });
    Some(context)
}

/// What both plugins have asked for; 0 without a second one.
pub(crate) fn joint_mask() -> u64 {
    STATE.lock().joint_mask
}

fn warn_once(name: &str, why: &str) {
    static WARN: Once = Once::new();
    WARN.call_once(|| log::warn!("nccl_second_plugin {name:?} is left out: {why}"));
}

/// Ends the second plugin's part in a communicator, and gives our own context.
pub(crate) fn close(context: Handle) -> Option<Handle> {
    let mut state = STATE.lock();
    let (second, both) = (state.second?, state.contexts.remove(&context)?);
    state.pairs.retain(|_, pair| pair.context != context);
    drop(state);
    if both.its != Handle::NULL {
        // SAFETY: it is the context that this plugin gave.
        unsafe { (second.plugin.finalize)(both.its) };
    }
    STATE.lock().release();
    Some(both.ours)
}

/// Starts an event in both plugins, and gives the handle for NCCL to keep.
///
/// # Safety
/// `raw` is null, or a descriptor of this version.
pub(crate) unsafe fn start<const VERSION: u8>(
    context: Handle,
    raw: *const Descriptor,
    start_ours: StartEvent,
) -> Option<Handle> {
    // SAFETY: the copies are of that descriptor, and each plugin gets only handles of its own in
    // them, but for the parent of another process's op, which NCCL too would pass on.
    unsafe {
        let kind = Some(descriptor::kind::<VERSION>(raw)).filter(|&kind| kind != 0)?;
        let [mut ours, mut its] = [DescriptorCopy::of::<VERSION>(raw); 2];
        let parent = *ours.parent();

        let mut state = STATE.lock();
        let (second, contexts) = (state.second?, state.context(context));
        let is_sent = descriptor::is_sent(kind, state.its_mask(&second));
        if !ours.is_foreign(kind) {
            Both { ours: *ours.parent(), its: *its.parent() } = state.split(parent);
        }
        if VERSION > 4
            && let (Some(our_launch), Some(its_launch)) = (ours.launch(kind), its.launch(kind))
        {
            let launch = state.split(*our_launch);
            (*our_launch, *its_launch) = (launch.ours, launch.its);
            if second.version == 4 {
                *its.parent() = launch.its;
            }
        }
        drop(state);

        let mut both = Both { ours: Handle::NULL, its: Handle::NULL };
        start_ours(contexts.ours, &mut both.ours, ours.as_ptr());
        if is_sent && kind & second.known_events() != 0 {
            (second.plugin.start_event)(contexts.its, &mut both.its, its.as_ptr());
        }
        if both.its == Handle::NULL {
            return Some(both.ours);
        } else if both.ours == Handle::NULL && both.its.is_pointer() {
            return Some(both.its);
        }

        let step = ours.step(kind);
        let is_parent = step.is_none() && kind != descriptor::KERNEL_CH;
        let (pair, mut state) = (Pair { both, context, is_parent }, STATE.lock());
        state.made += 1;
        // A step that is started again takes the place of the one that will never stop.
        let number = step.map_or(state.made, |step| FxBuildHasher.hash_one((parent, step % STEPS)));
        let handle = State::pair_handle(number, &pair);
        state.pairs.insert(handle, pair);
        if step.is_none() && !ours.is_captured_call(kind) {
            state.oldest_first.push_back(handle);
            state.forget_old_pairs();
        }
        Some(handle)
    }
}

/// Passes a state on to the second plugin, and gives our own handle.
///
/// # Safety
/// The arguments are those of NCCL's `recordEventState`.
pub(crate) unsafe fn record_state(
    handle: Handle,
    state: c_int,
    args: *const u64,
) -> Option<Handle> {
    let (second, both) = {
        let state = STATE.lock();
        (state.second?, state.split(handle))
    };
    if both.its != Handle::NULL {
        // SAFETY: it is a handle that this plugin gave.
        unsafe { (second.plugin.record_event_state)(both.its, state, args) };
    }
    Some(both.ours)
}

/// Passes a stop on to the second plugin, and gives our own handle.
pub(crate) fn stop(handle: Handle) -> Option<Handle> {
    let mut state = STATE.lock();
    let (second, both) = (state.second?, state.split(handle));
    if state.pairs.get(&handle).is_some_and(|pair| !pair.is_parent) {
        state.pairs.remove(&handle);
    }
    drop(state);
    if both.its != Handle::NULL {
        // SAFETY: it is a handle that this plugin gave.
        unsafe { (second.plugin.stop_event)(both.its) };
    }
    Some(both.ours)
}
