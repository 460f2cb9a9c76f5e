//! NCCL's functions, found at run time.
//!
//! cudarc gives the types. Its loader is not used, since it never tries `libnccl.so.2`, which is
//! the only name that NCCL has in a Python environment or a run-time container.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

pub(super) use cudarc::nccl::sys::{ncclComm_t as RawComm, ncclUniqueId as UniqueId};

use crate::cuda::unavailable;
use crate::{Backend, Error, ErrorKind};

/// The first with `ncclCommSplit`.
const OLDEST: c_int = 21_800;

// Results, types and reductions are plain integers here: a newer NCCL has more of each.
type Code = c_int;
type Stream = *mut c_void;

macro_rules! functions {
    ($($field:ident = $name:literal: fn($($argument:ty),*) -> $result:ty;)+) => {
        pub(crate) struct Library {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Library {
            /// # Safety
            ///
            /// The handle must be that of an NCCL, which stays loaded.
            unsafe fn resolve(handle: *mut c_void) -> Result<Self, &'static CStr> {
                Ok(Self {$($field: {
                    // SAFETY: the caller's promise, and the type is the one in nccl.h.
                    let found = unsafe {
                        std::mem::transmute::<
                            *mut c_void,
                            Option<unsafe extern "C" fn($($argument),*) -> $result>,
                        >(libc::dlsym(handle, $name.as_ptr()))
                    };
                    found.ok_or($name)?
                },)+})
            }
        }
    };
}

functions! {
    version = c"ncclGetVersion": fn(*mut c_int) -> Code;
    error_string = c"ncclGetErrorString": fn(Code) -> *const c_char;
    last_error = c"ncclGetLastError": fn(RawComm) -> *const c_char;
    unique_id = c"ncclGetUniqueId": fn(*mut UniqueId) -> Code;
    init_rank = c"ncclCommInitRank": fn(*mut RawComm, c_int, UniqueId, c_int) -> Code;
    split = c"ncclCommSplit": fn(RawComm, c_int, c_int, *mut RawComm, *mut c_void) -> Code;
    destroy = c"ncclCommDestroy": fn(RawComm) -> Code;
    abort = c"ncclCommAbort": fn(RawComm) -> Code;
    async_error = c"ncclCommGetAsyncError": fn(RawComm, *mut Code) -> Code;
    group_start = c"ncclGroupStart": fn() -> Code;
    group_end = c"ncclGroupEnd": fn() -> Code;
    all_reduce = c"ncclAllReduce": fn(u64, u64, usize, c_int, c_int, RawComm, Stream) -> Code;
    reduce_scatter = c"ncclReduceScatter": fn(u64, u64, usize, c_int, c_int, RawComm, Stream) -> Code;
    reduce = c"ncclReduce": fn(u64, u64, usize, c_int, c_int, c_int, RawComm, Stream) -> Code;
    all_gather = c"ncclAllGather": fn(u64, u64, usize, c_int, RawComm, Stream) -> Code;
    broadcast = c"ncclBroadcast": fn(u64, u64, usize, c_int, c_int, RawComm, Stream) -> Code;
    send = c"ncclSend": fn(u64, usize, c_int, c_int, RawComm, Stream) -> Code;
    recv = c"ncclRecv": fn(u64, usize, c_int, c_int, RawComm, Stream) -> Code;
}

impl Library {
    pub fn get() -> Result<&'static Self, Error> {
        static LIBRARY: OnceLock<Result<Library, Error>> = OnceLock::new();
        let load = || Self::load().map_err(|why| unavailable(Backend::Nccl, why));
        LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self, String> {
        // The versioned name comes first, so that we share an NCCL that is loaded already.
        // SAFETY: loading NCCL runs only its own initialisers.
        let open = |name: &CStr| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        let mut handle = open(c"libnccl.so.2");
        if handle.is_null() {
            // SAFETY: the call before failed, so there is a message.
            let why = unsafe { text(libc::dlerror()) };
            handle = open(c"libnccl.so");
            if handle.is_null() {
                return Err(format!("install NCCL, or add its folder to LD_LIBRARY_PATH ({why})"));
            }
        }
        let too_old = |why| format!("it needs NCCL 2.18 or later, but this one {why}");
        // SAFETY: the handle is never closed.
        let library = unsafe { Self::resolve(handle) };
        let library =
            library.map_err(|name| too_old(format!("lacks {}", name.to_string_lossy())))?;
        let mut version = 0;
        // SAFETY: the pointer is valid.
        unsafe { (library.version)(&mut version) };
        if version < OLDEST { Err(too_old(format!("is version {version}"))) } else { Ok(library) }
    }

    #[inline]
    pub(super) fn check(&self, what: &str, code: Code) -> Result<(), Error> {
        if code == 0 { Ok(()) } else { Err(self.describe(what, code)) }
    }

    #[cold]
    fn describe(&self, what: &str, code: Code) -> Error {
        // SAFETY: both return strings that NCCL keeps, and the second ignores its argument.
        let (meaning, detail) = unsafe {
            (text((self.error_string)(code)), text((self.last_error)(std::ptr::null_mut())))
        };
        let separator = if detail.is_empty() { "" } else { ": " };
        let message = format!("{what}: NCCL error {code}, {meaning}{separator}{detail}");
        Error::new(ErrorKind::System, message)
    }

    pub(super) fn new_unique_id(&self) -> Result<[u8; 128], Error> {
        let mut id = UniqueId { internal: [0; 128] };
        // SAFETY: the pointer is valid.
        self.check("ncclGetUniqueId", unsafe { (self.unique_id)(&mut id) })?;
        Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]))
    }
}

/// A C string as one line.
///
/// # Safety
///
/// The pointer must be null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    let string = unsafe { CStr::from_ptr(string) }.to_string_lossy();
    string.split_whitespace().collect::<Vec<_>>().join(" ")
}
