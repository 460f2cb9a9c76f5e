//! A wrapper around one function, and the state that all wrappers share.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use collscope_profiler::resident::{self, guarded};
use collscope_profiler::{ActiveOp, CallSite, DType, Label, Op, OpKind, Profiler};

use crate::abi::Handle;
use crate::call::Call;
use crate::callers::Callers;
use crate::collectives::Collective;
use crate::comms::{Comm, Comms};
use crate::datatypes::Datatypes;
use crate::functions::{Action, Form, Function};
use crate::library::{Find, Library};
use crate::requests::Requests;
use crate::{collectives, constructors, narrowing, probes, transfers, waits, world};

pub(crate) struct Mpi {
    pub library: &'static Library,
    pub profiler: &'static Profiler,
    pub callers: Callers,
    pub datatypes: Datatypes,
    pub comms: Comms,
    pub requests: Requests,
    /// Messages that a probe has matched.
    pub messages: Requests,
    /// Several threads may be inside MPI at once.
    pub thread_multiple: AtomicBool,
}

impl Mpi {
    /// The number of the calling thread, if others may be inside MPI too.
    #[inline(always)]
    pub fn thread(&self) -> Option<u32> {
        static THREADS: AtomicU32 = AtomicU32::new(0);
        thread_local!(static NUMBER: Cell<u32> = Cell::new(THREADS.fetch_add(1, Relaxed)));
        self.thread_multiple.load(Relaxed).then(|| NUMBER.get())
    }
}

pub(crate) type Handler<T = Wrapper> = extern "C-unwind" fn(&T, Call) -> c_int;

/// What the preload calls: anything that starts with its handler.
#[repr(C)]
pub(crate) struct Entry {
    handler: Handler<Entry>,
}

impl Entry {
    /// # Safety
    /// `T` is `repr(C)`, and starts with a `Handler<T>`.
    pub unsafe fn leak<T>(wrapper: T) -> *const Self {
        Box::into_raw(Box::new(wrapper)).cast()
    }
}

#[repr(C)]
pub(crate) struct Wrapper {
    pub handler: Handler,
    pub real: usize,
    pub mpi: &'static Mpi,
    pub function: Function,
    /// The function's name, unless the op's kind says it all.
    pub algo: Label,
    /// The name of an op that has no kind of its own.
    pub name: Label,
}

/// `real` is 0 if the process has no such function.
pub(crate) fn for_function(name: &str, real: usize, find: Find) -> Option<*const Entry> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    let library = LIBRARY.get_or_init(|| Library::detect(find)).as_ref()?;
    let (prefix, short) = name.split_once('_')?;
    if real == 0 {
        return narrowing::stand_in(library, short);
    }
    let wrapper = Wrapper::new(library, short, real)?;
    let own = library.symbol(&format!("P{name}")).is_some_and(|at| library.addresses.contains(&at));
    if prefix.starts_with('M') && own && !library.addresses.contains(&real) {
        // Another tool wraps it. The call is recorded when that tool makes it by its `PMPI_` name.
        wrapper.mpi.callers.add_tool(real);
        return None;
    }
    // SAFETY: a wrapper starts with its handler.
    Some(unsafe { Entry::leak(wrapper) })
}

impl Wrapper {
    /// `name` is what follows `MPI_`. `None` if profiling is off.
    pub fn new(library: &'static Library, name: &str, real: usize) -> Option<Self> {
        static MPI: OnceLock<Option<Mpi>> = OnceLock::new();
        let start = || {
            Some(Mpi {
                library,
                profiler: resident::for_unmodified_program("MPI", 0)?,
                callers: Callers::new(library.addresses.clone()),
                datatypes: Datatypes::new(),
                comms: Comms::new(),
                requests: Requests::default(),
                messages: Requests::default(),
                thread_multiple: AtomicBool::new(true),
            })
        };
        let (mpi, function) = (MPI.get_or_init(start).as_ref()?, Function::parse(name)?);
        let handler: Handler = match (function.action, function.form) {
            (Action::Collective(Collective::AllReduce), Form::Blocking) => collectives::allreduce,
            (Action::Collective(_), Form::Blocking) => collectives::blocking,
            (Action::Collective(_), Form::Nonblocking) => collectives::nonblocking,
            (Action::Collective(_), Form::Persistent) => collectives::persistent,
            (Action::Transfer(_), Form::Blocking) => transfers::blocking,
            (Action::Transfer(_), Form::Nonblocking) => transfers::nonblocking,
            (Action::Transfer(_), Form::Persistent) => transfers::persistent,
            (Action::Exchange { .. }, _) => transfers::exchange,
            (Action::Probe { .. }, Form::Blocking) => probes::blocking,
            (Action::Probe { .. }, _) => probes::polling,
            (Action::MatchedReceive, _) => probes::receive_matched,
            (Action::Wait(_) | Action::Test(_), _) => waits::wait_or_test,
            (Action::Start { .. }, _) => waits::start,
            (Action::Cancel, _) => waits::cancel,
            (Action::FreeRequest, _) => waits::free,
            (Action::GetStatus, _) => waits::get_status,
            (Action::Construct { .. }, _) => constructors::construct,
            (Action::FreeComm, _) => constructors::free,
            (Action::Init, _) => world::init,
            (Action::Finalize, _) => world::finalize,
        };
        let is_plain = match function.action {
            _ if function.form != Form::Blocking => false,
            Action::Collective(collective) => collective.is_named_by_its_kind(),
            Action::Transfer(_) => matches!(function.base, "send" | "recv"),
            Action::Init | Action::Finalize => true,
            _ => false,
        };
        let algo =
            if is_plain { String::new() } else { format!("MPI_{}", name.trim_end_matches("_c")) };
        let name = match function.action {
            Action::Probe { .. } => "probe",
            Action::Init => "init",
            _ => function.base,
        };
        Some(Self { handler, real, mpi, function, algo: Label::new(&algo), name: Label::new(name) })
    }

    /// Passes the call on between two steps of ours, the second of which gets MPI's return code. It
    /// only passes it on if MPI itself made it, or the first step gives `None`.
    ///
    /// An error handler may throw through the real function, so that part catches nothing.
    #[inline(always)]
    pub fn around<T>(
        &self,
        call: Call,
        before: impl FnOnce(CallSite) -> Option<T>,
        after: impl FnOnce(T, c_int),
    ) -> c_int {
        let mut begun = None;
        guarded(
            #[inline(always)]
            || begun = self.mpi.callers.site(call).and_then(before),
        );
        let code = call.pass_to(self.real);
        guarded(
            #[inline(always)]
            || begun.take().map(|begun| after(begun, code)),
        );
        code
    }

    #[inline(always)]
    pub fn handle(&self, call: Call, arg: usize) -> Handle {
        self.mpi.library.abi.handle(call, arg)
    }

    /// The handle in the variable that an argument points to.
    #[inline(always)]
    pub fn handle_behind(&self, call: Call, arg: usize) -> Option<Handle> {
        self.mpi.library.abi.handle_at(call, arg, 0)
    }

    /// The communicator that an argument names. Use it only before the real call.
    #[inline(always)]
    pub fn comm(&self, call: Call, arg: usize) -> Option<&Comm> {
        self.mpi.comms.get(self.mpi.library, self.handle(call, arg))
    }

    /// `None` if it is negative, which MPI will refuse.
    #[inline(always)]
    pub fn count(&self, call: Call, arg: usize) -> Option<u64> {
        let count = if self.function.large { call.word(arg) as i64 } else { call.int(arg).into() };
        count.try_into().ok()
    }

    /// The data that a count, and the datatype in the next argument, describe.
    #[inline(always)]
    pub fn data(&self, call: Call, count: usize) -> Option<(usize, DType)> {
        let datatype = self.handle(call, count + 1);
        Some(self.mpi.datatypes.elements(self.mpi.library, self.count(call, count)?, datatype))
    }

    /// An op that moves no data of the program's, and goes by the function's name.
    pub fn named_op(&self, site: CallSite) -> Op<'static> {
        Op::new(OpKind::Other, 0, DType::U8).tag(self.name).algo(self.algo).call_site(site)
    }
}

/// Ends the op of a blocking call. An error code is the program's to handle, and fails nothing else.
#[inline(always)]
pub(crate) fn end(op: ActiveOp, code: c_int) {
    let _ = if code == 0 { op.finish() } else { op.refuse(code) };
}
