//! A wrapper around one function, and the state that all wrappers share.

use std::ffi::c_int;

use collscope_profiler::resident::guarded;
use collscope_profiler::{ActiveOp, CallSite, DType, Label, Op, OpKind};

use crate::abi::Handle;
use crate::call::Call;
use crate::callers::Callers;
use crate::comms::{Comm, Comms};
use crate::datatypes::Datatypes;
use crate::functions::Function;
use crate::library::Library;
use crate::process::Process;
use crate::requests::Requests;

pub(crate) struct Mpi {
    pub library: &'static Library,
    pub process: Process,
    pub callers: Callers,
    pub datatypes: Datatypes,
    pub comms: Comms,
    pub requests: Requests,
    /// Messages that a probe has matched.
    pub messages: Requests,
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

impl Wrapper {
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
