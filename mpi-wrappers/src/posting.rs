//! What becomes of an op when its call returns: it ends, or is kept under the call's request.

use std::ffi::c_int;

use crate::call::Call;
use crate::requests::{Ending, Pending, Persistent, Request};
use crate::wrapper::Wrapper;

impl Pending {
    #[inline(always)]
    pub fn end_blocking(self, wrapper: &Wrapper, call: Call, status_arg: usize, ending: Ending) {
        let library = wrapper.mpi.library;
        let status = self.is_receive().then(|| library.status(call, status_arg, 0)).flatten();
        self.end(library, status, ending);
    }

    /// Keeps it under the request that its call has returned in the argument `request_arg`.
    #[inline(always)]
    pub fn posted(self, wrapper: &Wrapper, call: Call, request_arg: usize, code: c_int) {
        Request::from(self).posted(wrapper, call, request_arg, code);
    }

    /// The same for the send and the receive of `MPI_Isendrecv`.
    pub fn posted_together(
        both: [Option<Self>; 2],
        wrapper: &Wrapper,
        call: Call,
        request_arg: usize,
        code: c_int,
    ) {
        Request::of_both(both).posted(wrapper, call, request_arg, code);
    }
}

impl Persistent {
    pub fn set_up(self, wrapper: &Wrapper, call: Call, request_arg: usize, code: c_int) {
        Request::from(self).posted(wrapper, call, request_arg, code);
    }
}

impl Request {
    #[inline(always)]
    pub fn posted(self, wrapper: &Wrapper, call: Call, request_arg: usize, code: c_int) {
        let mpi = wrapper.mpi;
        match wrapper.handle_behind(call, request_arg).filter(|_| code == 0) {
            Some(handle) => mpi.requests.insert(mpi.library, handle, self),
            None => self.end(mpi.library, None, Ending::of_call(code, 1)),
        }
    }
}
