//! Finds the real MPI functions, and `libcollscope.so`.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use libc::{RTLD_LAZY, RTLD_NEXT, RTLD_NOLOAD};

const LIBRARY: &CStr = c"libcollscope.so";
const WRAP: &CStr = c"collscope_mpi_wrap_v1";

type Find = unsafe extern "C" fn(*const c_char) -> *mut c_void;
type Wrap = unsafe extern "C" fn(*const c_char, *mut c_void, Find) -> *mut c_void;

/// The definition of a symbol that the program would get without the preload, or null.
pub fn find(name: &CStr) -> *mut c_void {
    let foreign = |found: &*mut c_void| !found.is_null() && file_of(*found) != own_file();
    // SAFETY: the name is a C string.
    let next = Some(unsafe { libc::dlsym(RTLD_NEXT, name.as_ptr()) }).filter(foreign);
    // An MPI that a Python extension needs is not in the global scope.
    let local = || loaded_files().iter().map(|file| symbol_in(file, name)).find(foreign);
    next.or_else(local).unwrap_or(null_mut())
}

/// The wrapper for a function, or null if its calls should only be passed on.
pub fn wrapper(name: &CStr, real: *mut c_void) -> *mut c_void {
    unsafe extern "C" fn find_for_wrappers(name: *const c_char) -> *mut c_void {
        // SAFETY: the wrappers pass a C string.
        find(unsafe { CStr::from_ptr(name) })
    }
    static FOUND: OnceLock<Option<Wrap>> = OnceLock::new();
    // SAFETY: the symbol's version fixes its type.
    FOUND
        .get_or_init(load)
        .map_or(null_mut(), |wrap| unsafe { wrap(name.as_ptr(), real, find_for_wrappers) })
}

/// A copy that the program has loaded comes first, so that the process has one profiler.
fn load() -> Option<Wrap> {
    let own = Path::new(OsStr::from_bytes(own_file()?.to_bytes()));
    let own = own.canonicalize().unwrap_or_else(|_| own.to_owned());
    let beside = own.with_file_name(OsStr::from_bytes(LIBRARY.to_bytes()));
    let beside = CString::new(beside.into_os_string().into_vec()).ok()?;
    let mut wrap = symbol_in(LIBRARY, WRAP);
    // SAFETY: the names are C strings, and the symbol's version fixes its type.
    unsafe {
        if wrap.is_null() {
            let library = libc::dlopen(beside.as_ptr(), RTLD_LAZY);
            wrap = if library.is_null() { library } else { libc::dlsym(library, WRAP.as_ptr()) };
        }
        if wrap.is_null() {
            let why = libc::dlerror().as_ref().map_or(c"", |why| CStr::from_ptr(why));
            crate::warn(format_args!("MPI calls are not recorded: {}", why.to_string_lossy()));
        }
        std::mem::transmute::<*mut c_void, Option<Wrap>>(wrap)
    }
}

/// Looks in a loaded file and those that it needs. A file that has the symbol stays loaded.
fn symbol_in(file: &CStr, name: &CStr) -> *mut c_void {
    // SAFETY: the names are C strings, and the handle is closed at most once.
    unsafe {
        let handle = libc::dlopen(file.as_ptr(), RTLD_LAZY | RTLD_NOLOAD);
        if handle.is_null() {
            return handle;
        }
        let found = libc::dlsym(handle, name.as_ptr());
        if found.is_null() {
            libc::dlclose(handle);
        }
        found
    }
}

/// The shared libraries of the process.
fn loaded_files() -> Vec<CString> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader gives a valid record, and `all` is the list below.
        let (name, all) =
            unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *all.cast::<Vec<CString>>()) };
        all.extend((!name.is_empty()).then(|| name.to_owned()));
        0
    }
    let mut all = Vec::<CString>::new();
    // SAFETY: the callback gets the type that it expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

fn own_file() -> Option<&'static CStr> {
    file_of(own_file as *mut c_void)
}

fn file_of(address: *mut c_void) -> Option<&'static CStr> {
    // SAFETY: zeros are a valid `Dl_info`, and the name lives as long as its file is loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
    }
}
