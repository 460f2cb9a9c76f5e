//! The arguments of a call in progress.
//!
//! Arguments are numbered from 0, as in the function's prototype. The methods that follow a pointer
//! check only that it is not null: the wrappers use them where MPI itself would follow it.

use std::ffi::c_int;

/// A call as the preload's stub leaves it on the stack.
#[repr(C)]
pub(crate) struct Frame {
    frame_pointer: usize,
    return_address: usize,
    /// The words past the function's last argument belong to its caller.
    args: [usize; 12],
}

/// Made only by the preload, which passes the address of a live frame.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Call(*mut Frame);

impl Call {
    #[inline(always)]
    pub fn word(self, arg: usize) -> usize {
        // SAFETY: the frame is live.
        unsafe { (&raw const (*self.0).args[arg]).read_volatile() }
    }

    #[inline(always)]
    pub fn int(self, arg: usize) -> c_int {
        self.word(arg) as c_int
    }

    /// Replaces an argument before the call is passed on.
    #[inline(always)]
    pub fn set(self, arg: usize, word: usize) {
        // SAFETY: the frame is live, and a function owns its arguments.
        unsafe { (*self.0).args[arg] = word };
    }

    /// An element of the array, or the one value, that an argument points to.
    #[inline(always)]
    pub fn element<T: Copy>(self, arg: usize, index: usize) -> Option<T> {
        let array = self.word(arg) as *const T;
        // SAFETY: see the module's comment.
        (!array.is_null()).then(|| unsafe { array.add(index).read_volatile() })
    }

    /// Whether the flag that an argument points to is set.
    #[inline(always)]
    pub fn flag(self, arg: usize) -> bool {
        self.element::<c_int>(arg, 0).is_some_and(|flag| flag != 0)
    }

    /// Where on the stack the return address is.
    #[inline(always)]
    pub fn return_slot(self) -> *const usize {
        // SAFETY: the frame is live.
        unsafe { &raw const (*self.0).return_address }
    }

    /// Calls the function at this address with the same arguments.
    #[inline(always)]
    pub fn pass_to(self, function: usize) -> c_int {
        type W = usize;
        type Real = unsafe extern "C-unwind" fn(W, W, W, W, W, W, W, W, W, W, W, W) -> c_int;
        let [a, b, c, d, e, f, g, h, i, j, k, l] = std::array::from_fn(|arg| self.word(arg));
        // SAFETY: it is the function that the program called, and ignores words past its last.
        unsafe { std::mem::transmute::<usize, Real>(function)(a, b, c, d, e, f, g, h, i, j, k, l) }
    }
}
