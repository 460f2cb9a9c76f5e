//! NCCL's strings.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;

/// One of NCCL's C strings, or null.
#[derive(Clone, Copy)]
pub(crate) struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    /// # Safety
    /// `string` is null, or a C string that lasts for `'a`.
    #[inline]
    pub unsafe fn new(string: *const c_char) -> Self {
        Self(string, PhantomData)
    }

    #[inline]
    pub fn address(self) -> usize {
        self.0.addr()
    }

    pub fn bytes(self) -> &'a [u8] {
        // SAFETY: as promised to `new`.
        if self.0.is_null() { &[] } else { unsafe { CStr::from_ptr(self.0) }.to_bytes() }
    }
}
