//! The calls that take requests: waits, tests, starts, cancels and frees.

use std::ffi::c_int;

use collscope_profiler::{Moment, Waiting};
use smallvec::SmallVec;

use crate::abi::{Handle, StatusBuffer};
use crate::call::Call;
use crate::functions::{Action, Completes};
use crate::requests::{Ending, Request};
use crate::transfers::want_status;
use crate::wrapper::Wrapper;

/// Up to this many requests in a call need no allocation.
const FEW: usize = 8;

/// A request of ours among a call's. Completion overwrites the handle, so this is noted before.
#[derive(Clone, Copy)]
struct Noted {
    index: usize,
    handle: Handle,
    serial: u64,
}

struct Wait<'a> {
    wrapper: &'a Wrapper,
    call: Call,
    completes: Completes,
    /// It is a test.
    polls: bool,
}

pub(crate) extern "C-unwind" fn wait_or_test(wrapper: &Wrapper, call: Call) -> c_int {
    let wait = match wrapper.function.action {
        Action::Wait(completes) => Wait { wrapper, call, completes, polls: false },
        Action::Test(completes) => Wait { wrapper, call, completes, polls: true },
        _ => unreachable!("by its handler"),
    };
    // These stay where they are until the call has returned.
    let mut statuses = SmallVec::<[StatusBuffer; FEW]>::new();
    let noted = std::cell::RefCell::new(SmallVec::<[Noted; FEW]>::new());
    wrapper.around(
        call,
        |_| wait.begin(&mut noted.borrow_mut(), &mut statuses),
        |since, code| wait.end(&noted.borrow(), since, code),
    )
}

impl Wait<'_> {
    fn requests_arg(&self) -> usize {
        (self.completes != Completes::One).into()
    }

    fn status_arg(&self) -> usize {
        match self.completes {
            Completes::One => 1 + usize::from(self.polls),
            Completes::All => 2 + usize::from(self.polls),
            Completes::Any => 3 + usize::from(self.polls),
            Completes::Some => 4,
        }
    }

    fn handle(&self, index: usize) -> Option<Handle> {
        self.wrapper.mpi.library.abi.handle_at(self.call, self.requests_arg(), index)
    }

    #[inline(always)]
    fn begin(
        &self,
        noted: &mut SmallVec<[Noted; FEW]>,
        statuses: &mut SmallVec<[StatusBuffer; FEW]>,
    ) -> Option<Moment> {
        let count =
            if self.completes == Completes::One { 1 } else { self.call.int(0).try_into().ok()? };
        let (how, status_count) = match self.completes {
            Completes::One | Completes::All => (Waiting::Blocked, count),
            Completes::Any => (Waiting::ForAny, 1),
            Completes::Some => (Waiting::ForAny, count),
        };
        let (how, now) = (if self.polls { Waiting::Polling } else { how }, Moment::now());
        let (mut table, mut needs_status) = (self.wrapper.mpi.requests.lock(), false);
        for index in 0..count {
            let handle = self.handle(index)?;
            if let Some(request) = table.get(handle) {
                request.wait(how, now);
                needs_status |= request.needs_status();
                noted.push(Noted { index, handle, serial: request.serial() });
            }
        }
        drop(table);
        if needs_status {
            statuses.reserve(status_count);
            want_status(self.wrapper, self.call, self.status_arg(), statuses.as_mut_ptr());
        }
        (!noted.is_empty()).then_some(now)
    }

    /// Calls `each` with every noted request that has completed, and the index of its status.
    #[inline(always)]
    fn completed(&self, noted: &[Noted], code: c_int, mut each: impl FnMut(Noted, usize)) {
        let call = self.call;
        // After an error, only a request whose handle is gone is sure to have completed.
        let mut each = |it: Noted, status| {
            if code == 0 || self.handle(it.index) != Some(it.handle) {
                each(it, status);
            }
        };
        let at = |index: Option<c_int>| {
            let index = usize::try_from(index?).ok()?;
            noted.binary_search_by_key(&index, |it| it.index).ok().map(|found| noted[found])
        };
        match self.completes {
            Completes::Some => {
                let count = call.element::<c_int>(2, 0).unwrap_or(0).clamp(0, call.int(0));
                for status in 0..count as usize {
                    at(call.element(3, status)).into_iter().for_each(|it| each(it, status));
                }
            }
            _ if self.polls && code == 0 && !call.flag(self.status_arg() - 1) => {}
            Completes::Any => at(call.element(2, 0)).into_iter().for_each(|it| each(it, 0)),
            Completes::One | Completes::All => noted.iter().for_each(|&it| each(it, it.index)),
        }
    }

    #[inline(always)]
    fn end(&self, noted: &[Noted], since: Moment, code: c_int) {
        let mpi = self.wrapper.mpi;
        let (mut done, mut table) = (SmallVec::<[(Request, usize); FEW]>::new(), None);
        self.completed(noted, code, |it, status| {
            let table = table.get_or_insert_with(|| mpi.requests.lock());
            if let Some(request) = table.take_completed(it.handle, it.serial) {
                done.push((request, status));
            }
        });
        if !self.polls && done.len() < noted.len() {
            let table = table.get_or_insert_with(|| mpi.requests.lock());
            for it in noted {
                let request = table.get(it.handle).filter(|request| request.serial() == it.serial);
                request.into_iter().for_each(Request::stop_waiting);
            }
        }
        drop(table);
        if done.is_empty() {
            return;
        }
        let sharers = done.iter().map(|(request, _)| request.op_count()).sum();
        let ending = Ending { code, since: Some(since), now: Moment::now(), sharers };
        let has_many = matches!(self.completes, Completes::All | Completes::Some);
        for (request, index) in done.drain(..) {
            let status = mpi.library.status(self.call, self.status_arg(), index);
            // Where a call has many statuses, each says whether the error is its own.
            let own = status.filter(|_| code != 0 && has_many).map_or(code, |status| status.error);
            request.end(mpi.library, status, Ending { code: own, ..ending });
        }
    }
}

/// Open MPI may give a request a new handle as it starts it, so it is taken out and put back.
pub(crate) extern "C-unwind" fn start(wrapper: &Wrapper, call: Call) -> c_int {
    let (mpi, all) = (wrapper.mpi, wrapper.function.action == Action::Start { all: true });
    let handle = |index| mpi.library.abi.handle_at(call, all.into(), index);
    wrapper.around(
        call,
        |site| {
            let count = if all { call.int(0).try_into().ok()? } else { 1 };
            let start = |index| {
                let mut request = mpi.requests.lock().remove(handle(index)?)?;
                request.start(&mpi.process, site);
                Some((index, request))
            };
            Some((0..count).filter_map(start).collect::<SmallVec<[_; 2]>>())
        },
        |started, _| {
            for (index, request) in started {
                mpi.requests.insert(mpi.library, handle(index).unwrap_or(0), request);
            }
        },
    )
}

pub(crate) extern "C-unwind" fn cancel(wrapper: &Wrapper, call: Call) -> c_int {
    let note =
        |_| wrapper.mpi.requests.lock().get(wrapper.handle_behind(call, 0)?).map(Request::cancel);
    wrapper.around(call, note, |(), _| {})
}

pub(crate) extern "C-unwind" fn free(wrapper: &Wrapper, call: Call) -> c_int {
    let mpi = wrapper.mpi;
    wrapper.around(
        call,
        |_| mpi.requests.lock().remove(wrapper.handle_behind(call, 0)?),
        |request, _| request.end_unwaited(mpi.library),
    )
}

/// It polls a request, and leaves it for a later wait to complete.
pub(crate) extern "C-unwind" fn get_status(wrapper: &Wrapper, call: Call) -> c_int {
    wrapper.around(call, Some, |_, code| {
        match wrapper.mpi.requests.lock().get(wrapper.handle(call, 0)) {
            Some(request) if code == 0 && !call.flag(1) => {
                request.wait(Waiting::Polling, Moment::now())
            }
            Some(request) => request.stop_waiting(),
            None => {}
        }
    })
}
