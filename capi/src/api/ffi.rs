//! What crosses the boundary: strings, structs that may grow, and errors.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use parking_lot::Mutex;

/// The caller's own pointer, which its callbacks get back on other threads.
#[derive(Clone, Copy)]
pub struct UserData(pub *mut c_void);

// SAFETY: it is never read here, and the header says on which threads each callback runs.
unsafe impl Send for UserData {}
// SAFETY: as for `Send`.
unsafe impl Sync for UserData {}

impl UserData {
    /// A closure that names the field would capture the bare pointer.
    pub fn get(self) -> *mut c_void {
        self.0
    }
}

/// # Safety
/// `text` is null or ends in NUL, and lives for `'a`.
pub unsafe fn text<'a>(text: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
}

/// # Safety
/// `items` is null, or points to `length` items that live for `'a`.
#[inline]
pub unsafe fn items<'a, T>(items: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if items.is_null() { &[] } else { unsafe { slice::from_raw_parts(items, length) } }
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

/// A copy that lives as long as the process. For names, of which there are few.
pub fn lasting(text: Option<&str>) -> *const c_char {
    static TEXTS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let Some(text) = text else { return ptr::null() };
    let mut texts = TEXTS.lock();
    let known = texts.get(text).copied().unwrap_or_else(|| {
        let with_nul = String::leak(format!("{text}\0"));
        texts.insert(&with_nul[..text.len()]);
        with_nul
    });
    known.as_ptr().cast()
}

/// The size that a struct states in its first field; 0 for null.
///
/// # Safety
/// `given` is null, or points to a struct that begins with its size.
#[inline]
pub unsafe fn stated_size<T>(given: *const T) -> usize {
    // SAFETY: the caller's promise.
    unsafe { given.cast::<u32>().as_ref() }.map_or(0, |&size| size as usize)
}

/// Copies the caller's struct. Fields that an older header lacks are zero.
///
/// # Safety
/// As for [`stated_size`], and zeros are a valid `T`.
pub unsafe fn read_struct<T>(given: *const T, name: &str) -> Option<T> {
    // SAFETY: the caller's promise.
    let size = unsafe { stated_size(given) };
    if size < size_of::<u32>() {
        return (!given.is_null()).then(|| unsized_struct(name)).and(None);
    }
    let mut copy = MaybeUninit::<T>::zeroed();
    // SAFETY: both have that many bytes, and the rest may be zero.
    unsafe {
        ptr::copy_nonoverlapping(
            given.cast::<u8>(),
            copy.as_mut_ptr().cast(),
            size.min(size_of::<T>()),
        );
        Some(copy.assume_init())
    }
}

/// Fills as much of the caller's struct as it has, except its size. Says whether it had one.
///
/// # Safety
/// As for [`stated_size`], and it may be written.
pub unsafe fn write_struct<T>(out: *mut T, value: &T, name: &str) -> bool {
    // SAFETY: the caller's promise.
    let size = unsafe { stated_size(out) }.min(size_of::<T>());
    let Some(rest) = size.checked_sub(size_of::<u32>()) else {
        (!out.is_null()).then(|| unsized_struct(name));
        return false;
    };
    // SAFETY: both have `size` bytes.
    unsafe {
        let from = ptr::from_ref(value).cast::<u8>().add(size_of::<u32>());
        ptr::copy_nonoverlapping(from, out.cast::<u8>().add(size_of::<u32>()), rest);
    }
    true
}

#[cold]
fn unsized_struct(name: &str) {
    static WARNED: std::sync::Once = std::sync::Once::new();
    let message = format!("a {name} is ignored: set its struct_size to sizeof({name})");
    collscope_profiler::resident::profiler();
    WARNED.call_once(|| log::warn!("{message}"));
    set_last_error(&message);
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static LAST_TEXT: RefCell<CString> = RefCell::default();
}

/// A copy that lives until this thread asks for the next.
pub fn until_next_call(text: &str) -> *const c_char {
    let keep = |last: &RefCell<CString>| {
        last.replace(c_string(text));
        last.borrow().as_ptr()
    };
    LAST_TEXT.try_with(keep).unwrap_or_default()
}

pub fn set_last_error(message: &str) {
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(message)));
}

/// The value, or `None` with the error kept for `collscope_last_error`.
pub fn or_last_error<T>(result: Result<T, impl ToString>) -> Option<T> {
    result.map_err(|error| set_last_error(&error.to_string())).ok()
}

/// Why this thread's last failed call failed, or `""`. It is valid until the thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(ptr::from_ref(&0))
}
